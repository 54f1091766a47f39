"""The report of `diagnose`, `run` and `report`: the answer, one picture, then the detail."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import msgspec

from tfmem.analysis import comparison, findings, groups
from tfmem.analysis.generation import cache_copies, holds_copies
from tfmem.analysis.verdict import verdict_of
from tfmem.capture.layout import PAGE_FILE
from tfmem.capture.records import CATEGORIES, Capture, Category, Device, Tensor
from tfmem.capture.store import Run
from tfmem.render import wording
from tfmem.render.blocks import Block
from tfmem.render.next_command import next_command
from tfmem.render.script_wording import phase_rows, script_notes
from tfmem.render.source_lines import annotated_sources, top_lines
from tfmem.text import printable
from tfmem.units import format_count, format_mib, format_share, format_size

_LARGEST = 5  # layers and tensors, where there is no explorer to list them all
_MOST_PHASES = 12


def memory_blocks(runs: Sequence[Run]) -> Iterator[Block]:
    """The short form, for a terminal. A comparison ends with what explains the difference."""
    captures = [run.capture for run in runs]
    if len(runs) == 1:
        yield from (*_one(captures[0], explore=False), *_files(runs), *next_command(captures[0]))
        return
    for capture in captures:
        yield from (*_answer(capture), *_findings(capture))
    yield from (*_files(runs), *_side_by_side(captures))
    yield Block("answer", comparison.explain_difference(captures))


def memory_page(runs: Sequence[Run]) -> str:
    from tfmem.render.html import as_page

    captures, blocks = [run.capture for run in runs], []
    titles = comparison.distinct_titles(captures)
    if len(runs) > 1:
        blocks += [
            Block("answer", comparison.explain_difference(captures)),
            *_side_by_side(captures),
        ]
    for title, capture in zip(titles, captures, strict=True):
        if len(runs) > 1:
            blocks.append(Block("title", title))
        made = [f"{name} {version}" for name, version in capture.versions.items()]
        blocks += _one(capture, explore=True)
        blocks.append(Block("note", " \u00b7 ".join([*made, capture.created or ""])))
    return as_page(" against ".join(titles), blocks)


def _answer(capture: Capture) -> Iterator[Block]:
    verdict = verdict_of(capture)
    yield Block("answer", wording.answer(capture, verdict), tag=verdict.word)
    if cause := findings.main_cause(capture):
        yield Block("item", cause.text, tag=cause.id)
    error = capture.script and capture.script.error
    if error and error.code and verdict.has("script_failed"):
        yield Block("code", error.code)
    yield Block("note", f"({wording.setup(capture)}{wording.measured_on(capture.versions)})")
    if figures := wording.three_figures(capture):
        yield Block("text", figures)
    if capture.cached:
        yield Block("note", f"Cached from {capture.created}; --nocache measures afresh.")


def _findings(capture: Capture) -> list[Block]:
    """All but the main cause, which comes with the answer."""
    cause = findings.main_cause(capture)
    return [Block("item", e.text, tag=e.id) for e in findings.find(capture) if e != cause]


def _one(capture: Capture, explore: bool) -> Iterator[Block]:
    device, source = groups.fullest_device(capture), wording.provenance(capture)
    yield from (*_answer(capture), *_process(capture, device, source))
    if len(capture.devices) > 1:
        yield Block(
            "heading", f"Each device; the rest is of {device.label}, the fullest", tag=source
        )
        yield Block("table", rows=_each_device(capture))
    telling = groups.telling_device(capture)
    if capture.script and (phases := capture.script.telling_phases):
        unbounded = ", had there been room" if capture.script.needed_phases else ""
        yield Block("heading", f"Live tensors, by phase{unbounded}", tag=source)
        yield Block("table", rows=phase_rows(phases, None if explore else _MOST_PHASES), names=3)
    elif stages := wording.stages(capture, device):
        yield Block("heading", "Live tensors", tag=source)
        yield Block("table", rows=[["when", "size"], *([n, format_mib(s)] for n, s in stages)])
    if frozen := wording.frozen_weights(capture):
        yield Block("text", frozen)
    yield from _generation(capture, telling, source)
    yield from _peak(capture, telling, explore)
    if found := _findings(capture):
        yield from (Block("heading", "Findings", tag=source), *found)
    yield from (Block("text", note) for note in script_notes(capture))
    if advice := wording.paste_line(capture):
        yield from (Block("heading", advice[0]), Block("code", advice[1]))
    if explore:
        yield from next_command(capture)
        if sources := list(annotated_sources(capture, telling)):
            yield from (Block("heading", "The peak, by line of your code", tag=source), *sources)
        yield _explorer(telling, source)
        for other in (each for each in capture.devices if each is not device):
            inside = [*_peak(capture, other, explore), _explorer(other, source)]
            yield Block("fold", other.name if capture.is_foreign else other.label, data=inside)


def _process(capture: Capture, device: Device, source: str) -> Iterator[Block]:
    """What the process holds at its peak under each policy. The parts add up."""
    if device.kind == "cpu" or (device.limit_bytes or device.pool_bytes) is None:
        return
    pools = {"greedy": device.greedy_pool_bytes}
    if capture.memory_policy:
        pools[capture.memory_policy] = device.pool_bytes
    names, live = ("context", "idle pool", "live tensors"), device.peak_bytes
    bars, rows = {}, [["", *names, "nvidia-smi"]]
    for policy, pool in pools.items():
        sizes = (device.context_bytes, None if pool is None else max(0, pool - live), live)
        bars[policy] = {name: size for name, size in zip(names, sizes, strict=True) if size}
        rows.append([policy, *map(format_mib, (*sizes, _total(sizes)))])
    yield Block("heading", "What nvidia-smi shows at the peak", tag=source)
    yield from (Block("bars", data=bars), Block("table", rows=rows))
    yield Block("note", " ".join(wording.caveats(capture, device)))


def _generation(capture: Capture, device: Device, source: str) -> Iterator[Block]:
    if not device.most_held:
        return
    rows = [["", "most at once"], ["KV cache", format_size(capture.model.kv_cache_bytes)]]
    if holds_copies(capture, device):
        name = f"with its copies, {cache_copies(capture, device):.1f} in all"
        rows.append([name, format_size(device.most_held["kv_cache"])])
    logits = device.most_held.get("prompt_logits")
    rows.append(["the prompt's logits", "never held" if logits == 0 else format_size(logits)])
    yield from (Block("heading", "Generation", tag=source), Block("table", rows=rows))


def _total(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))


def _peak(capture: Capture, device: Device, explore: bool) -> Iterator[Block]:
    if not device.peak_bytes or device.timeline is None:
        return
    parts, peak = {name: size for name, size in device.peak.items() if size}, device.peak_bytes
    slack = Counter[str]()
    for tensor in device.tensors:
        slack[tensor.category] += tensor.bytes - tensor.requested_bytes
    heading = "that it was heading for " if any(device is d.needed for d in capture.devices) else ""
    heading = f"The peak of {format_mib(peak)} {heading}is made of"
    yield Block("heading", heading, tag=wording.provenance(capture))
    if explore:
        yield Block("bars", data={"peak": parts})
    rows = [
        [n, format_mib(s), format_share(s, peak), format_mib(slack[n])] for n, s in parts.items()
    ]
    yield Block("table", rows=[["category", "size", "share", "of it slack"], *rows])
    note = f"Slack, {format_size(slack.total())} in all, is what the allocator added to requests."
    if device.fragmentation is not None:
        note += f" Of the idle pool, {device.fragmentation:.0%} lay outside its largest gap."
    yield Block("note", f"{note} {wording.op_order(capture)}".strip())
    columns = ("weights", "activations", "in all")
    rows = [[block, *_split(sizes)] for block, sizes in groups.by_block(device).items()]
    yield Block("table", rows=[["block", *columns], *rows])
    if explore:
        return
    yield from top_lines(capture, device)
    layers = groups.layer_groups(device)[:_LARGEST]
    rows = [[_tail(each.path, 33), str(len(each.members)), *_split(each.sizes)] for each in layers]
    yield Block("table", rows=[["layer", "count", *columns], *rows])
    rows = [["largest tensors, by op", "", "shape", "asked for"]]
    for tensor in device.tensors[:_LARGEST]:
        shape = _shape(tensor) + (f" x{tensor.count}" if tensor.count > 1 else "")
        rows.append([tensor.op, tensor.category, shape, format_mib(tensor.requested_bytes)])
    room = 78 - sum(max(len(row[column]) for row in rows) + 2 for column in (1, 2, 3))
    yield Block("table", rows=[[_tail(row[0], max(room, 22)), *row[1:]] for row in rows], names=3)


def _split(sizes: Counter[Category]) -> Iterator[str]:
    return map(format_mib, (sizes["weights"], sizes["activations"], sizes.total()))


def _tail(path: str, width: int) -> str:
    """The end of a path, which is the part that tells it from others."""
    return path if len(path) <= width else "..." + path[3 - width :]


def _shape(tensor: Tensor) -> str:
    known = tensor.shape is not None
    return f"{tensor.dtype}[{','.join(map(str, tensor.shape or ()))}]" if known else "unknown"


def _explorer(device: Device, source: str) -> Block:
    """What report.js draws: the timeline, the flame graph, the layers and the tensors."""
    stacks = {stack: n for n, stack in enumerate(dict.fromkeys(t.stack for t in device.tensors))}
    tensors = [
        [t.bytes, t.bytes - t.requested_bytes, t.count, t.category, t.op, _shape(t), *places]
        for t in device.tensors
        for places in [(t.layer or groups.NO_LAYER, stacks[t.stack])]
    ]
    phases = [[p.name, p.first_event] for p in device.phases if p.first_event is not None]
    timeline = msgspec.to_builtins(device.timeline)
    data = {"peak": device.peak_bytes, "timeline": timeline, "phases": phases, "tensors": tensors}
    data["stacks"] = [
        [f"{each.function} ({PurePath(each.file).name}:{each.line})" for each in stack]
        for stack in stacks
    ]
    return Block("explorer", tag=source, data=data)


def _each_device(capture: Capture) -> list[list[str]]:
    rows, figures = [["device", "weights + optimizer", "peak", "pool", "nvidia-smi"]], []
    for device in capture.devices:
        fixed = None if capture.is_foreign else device.peak["weights"] + device.peak["optimizer"]
        figures.append((fixed, device.peak_bytes, device.pool_bytes, device.process_bytes))
        rows.append(
            [device.name if capture.is_foreign else device.label, *map(format_mib, figures[-1])]
        )
    return [*rows, ["in all", *(format_mib(_total(each)) for each in zip(*figures, strict=True))]]


def _side_by_side(captures: Sequence[Capture]) -> Iterator[Block]:
    peaks = [groups.fullest_device(capture).peak for capture in captures]
    counts = [capture.model.parameters for capture in captures]
    rows = [
        ["", *comparison.distinct_titles(captures)],
        ["figures are", *map(wording.provenance, captures)],
        ["parameters", *(format_count(count) if count else "unknown" for count in counts)],
    ]
    for category in CATEGORIES:
        if any(peak[category] for peak in peaks):
            rows.append([category, *(format_mib(peak[category]) for peak in peaks)])
    rows.append(["peak"])
    for capture in captures:
        size = format_mib(groups.fullest_device(capture).peak_bytes)
        verdict = verdict_of(capture)
        least = "over " if verdict.does_not_fit else "at least " if verdict.gaps else ""
        rows[-1].append(least + size)
    drivers = [comparison.drivers(capture) for capture in captures]
    for name, _ in sum(drivers, Counter[str]()).most_common():
        if name in comparison.WORTH_A_ROW:
            rows.append([f"of which {name}", *(format_mib(parts[name]) for parts in drivers)])
    yield from (Block("heading", "Side by side, at the peak"), Block("table", rows=rows))


def _files(runs: Sequence[Run]) -> Iterator[Block]:
    if pages := [run.capture_dir / PAGE_FILE for run in runs if run.capture_dir]:
        yield Block("heading", "Saved with a page that has the timeline and every layer:")
        yield from (Block("code", printable(str(page))) for page in pages)
    if folders := [printable(shlex.quote(str(run.profile_dir))) for run in runs if run.profile_dir]:
        yield Block("heading", "To see it in TensorBoard, under Profile > Memory Profile:")
        yield from (Block("code", f"tensorboard --logdir {folder}") for folder in folders)
