"""What nvidia-smi shows of a process: its context, its idle pool and its live tensors."""

from collections.abc import Iterator

from tfmem.analysis.groups import fullest_device, total_if_known
from tfmem.capture.records import Capture, Device
from tfmem.render import wording
from tfmem.render.blocks import Block
from tfmem.units import format_mib, format_size

_PARTS = ("context", "idle pool", "live tensors")


def picture(capture: Capture, with_table: bool = True) -> Iterator[Block]:
    """At the peak, under each policy. The parts add up."""
    device = fullest_device(capture)
    if device.kind == "cpu" or (device.limit_bytes or device.pool_bytes) is None:
        if why := _why(capture, device):
            yield Block("text", why)
        return
    pools = {"greedy": device.greedy_pool_bytes}
    if capture.backend == "torch":
        pools = {"PyTorch": device.pool_bytes}
    elif capture.memory_policy:
        pools[capture.memory_policy] = device.pool_bytes
    bars, rows, live = {}, [["", *_PARTS, "nvidia-smi"]], device.peak_bytes
    for policy, pool in pools.items():
        sizes = (device.context_bytes, None if pool is None else max(0, pool - live), live)
        bars[policy] = {name: size for name, size in zip(_PARTS, sizes, strict=True) if size}
        rows.append([policy, *map(format_mib, (*sizes, total_if_known(sizes)))])
    yield Block("heading", "What nvidia-smi shows at the peak", tag=wording.provenance(capture))
    yield Block("bars", data=bars, rows=[] if with_table else [[row[-1] for row in rows[1:]]])
    if with_table:
        yield Block("table", rows=rows)
    if why := _why(capture, device):
        yield Block("text" if with_table else "note", why)
    if with_table:
        yield Block("note", " ".join(wording.caveats(capture, device)))


def _why(capture: Capture, device: Device) -> str:
    if capture.outcome != "ok" or capture.is_foreign:
        return ""
    loading = [each for each in device.phases if each.name in ("load", "quantizing")]
    if capture.script or not loading:  # a script's model may be built as late as its first step
        return _why_more(capture, device)
    loaded = format_size(loading[-1].live_bytes)
    return f"The model takes {loaded} once loaded. {_why_more(capture, device)}"


def _why_more(capture: Capture, device: Device) -> str:
    pool = device.greedy_pool_bytes
    is_growing = capture.memory_policy == "growth" and not capture.memory_limit_bytes
    if capture.backend == "torch":
        return f"PyTorch reserves {format_size(device.pool_bytes)}, and keeps what it has freed."
    if capture.grows_by_default and is_growing and device.process_bytes:
        return (
            f"nvidia-smi shows {format_size(device.process_bytes)}, as "
            "TF_FORCE_GPU_ALLOW_GROWTH=true is set here and the pool grows only as it is needed."
        )
    if capture.script and capture.script.own_settings and device.process_bytes:
        return (
            f"With its own device settings, nvidia-smi shows {format_size(device.process_bytes)}."
        )
    if pool is None and device.kind == "gpu" and device.process_bytes:
        return f"nvidia-smi shows {format_size(device.process_bytes)}."
    if pool is None:
        return "On a GPU, nvidia-smi would show nearly the whole card unless growth is on."
    if capture.memory_limit_bytes:
        if device.process_bytes is None:
            return f"The limit is a hard cap of {format_mib(pool)}, with the context on top."
        return (
            f"nvidia-smi shows {format_size(device.process_bytes)}: a pool of "
            f"{format_mib(device.pool_bytes)} under the limit's hard cap, with the context on top."
        )
    when = "Without TF_FORCE_GPU_ALLOW_GROWTH" if capture.grows_by_default else "By default"
    return (
        f"{when} {capture.framework} takes a greedy pool of {format_size(pool)} whatever the "
        "model, and nvidia-smi counts all of it."
    )
