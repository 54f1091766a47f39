"""Making a capture from a trace or a snapshot that tfmem did not record."""

import re
from pathlib import Path

import msgspec

from tfmem.analysis.assembly import take_trials_out, with_attribution
from tfmem.analysis.attribution import Context, attribute
from tfmem.analysis.torch_attribution import attribute_history
from tfmem.capture.records import Capture, Device, PeakRange
from tfmem.errors import UsageError
from tfmem.traces.torch_snapshot import read_snapshots
from tfmem.traces.xplane import Trace, read_trace


def capture_of_traces(title: str, paths: list[Path]) -> Capture:
    """One profiler session that tfmem did not record: a file for each host."""
    traces = [read_trace(path) for path in paths]
    devices = []
    for trace in traces:
        cards = [name for name in trace.events if re.match(r"GPU_\d+_", name)]
        for allocator in sorted(cards or trace.events, key=lambda name: (len(name), name)):
            trials = take_trials_out(trace, allocator) if cards else None
            found = attribute(trace, allocator, Context())
            lifetime = trace.lifetime_peaks.get(allocator)
            high = max(found.peak.live, trials or 0, lifetime or 0)
            label = f"GPU:{allocator.split('_')[1]}" if cards else allocator
            device = Device(
                kind="gpu" if cards else "cpu",
                name=f"{label} of {trace.host}" if len(traces) > 1 else label,
                label=label,
                peak_bytes=found.peak.live,
                peak_range=PeakRange(low=found.peak.live, high=high, trials=trials)
                if cards
                else None,
                lifetime_peak_bytes=lifetime,
            )
            devices.append(with_attribution(device, found))
    if not devices:
        raise UsageError(f"{title} has no memory events. {_why_no_events(traces)}")
    return Capture(title=title, devices=devices)


def capture_of_snapshot(path: Path) -> Capture:
    """A memory snapshot of PyTorch's, whose frames are all that tells what each block is."""
    devices = []
    for place, history in read_snapshots(path).items():
        if history.live:
            history.phase_ends, history.phase_names = [], []
            found, label = attribute_history(history, Context())[1], f"GPU:{place}"
            device = Device(
                kind="gpu",
                name=label,
                label=label,
                peak_bytes=found.peak.live,
                pool_bytes=max(history.pool),
                pinned_pool_bytes=max(history.held),
            )
            devices.append(
                msgspec.structs.replace(device, tensors=found.tensors, timeline=found.timeline)
            )
    if not devices:
        raise UsageError(
            f"{path} has no allocations. Call torch.cuda.memory._record_memory_history() before "
            "the steps, and save the snapshot while it is still on."
        )
    return Capture(title=path.name, devices=devices, backend="torch", grows_by_default=True)


def _why_no_events(traces: list[Trace]) -> str:
    if not any(trace.other_events for trace in traces):
        return (
            "It has no other events either: no op ran while the profiler was on, or "
            "host_tracer_level was 0. Profile a few steps with the default options."
        )
    return (
        "Likely reasons: it ran on the CPU without TF_CPU_ALLOCATOR_USE_BFC=true; "
        "TF_GPU_ALLOCATOR=cuda_malloc_async was set; host_tracer_level was below 2; or "
        "TensorFlow was older than 2.2. Put that right and profile again."
    )
