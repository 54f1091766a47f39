"""Making a capture: from a worker's answer with its trace and log."""

import bisect
import shutil
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from tfmem.analysis.attribution import Attribution, Context, attribute
from tfmem.analysis.autotuning import (
    most_with_guess,
    range_on_torch,
    simulated_range,
    without_trials,
)
from tfmem.analysis.generation import kinds_of_tensor
from tfmem.analysis.timeline import pool_reach
from tfmem.analysis.torch_attribution import attribute_history
from tfmem.capture.layout import LOG_FILE, NOTES_FILE, PROFILE_FOLDER, SNAPSHOT_FILE
from tfmem.capture.records import (
    NOT_TRACED,
    Capture,
    Device,
    Failure,
    Outcome,
    PeakRange,
    Phase,
    Tensor,
)
from tfmem.errors import BugError, UsageError
from tfmem.files import write_whole
from tfmem.job.protocol import Measurement, Notes
from tfmem.logs.incidents import Scan
from tfmem.structs import encode
from tfmem.traces.allocator_log import count_refusals, first_failure, pool_regions, scan_log
from tfmem.traces.torch_snapshot import CardHistory, find_snapshots, read_snapshots
from tfmem.traces.xplane import Event, Trace, find_traces, read_trace

_CPU_ALLOCATOR = "bfc_cpu_allocator_for_gpu"
_TENSORFLOWS_OWN_BYTES = 4096  # what a device may take as it opens, before any trace
_STEPS = ("training", "inference", "generation", "forward", "backward", "update")
_CAUGHT_IN = "the script"  # as the phase of a failure that it went on from
_SHOWN_AS = {"setup": "load", **dict.fromkeys(["forward", "backward", "update"], "training")}


def capture_of_run(notes: Notes, folder: Path) -> Capture:
    """Saves a worker's notes in the folder that has its trace and log, and analyses all three."""
    write_whole(folder / NOTES_FILE, encode(notes))
    job, measured, kind = notes.job, notes.measured, notes.job.kind
    on_torch, log = measured.backend == "torch", scan_log(folder / LOG_FILE)
    histories = _own_histories(folder) if on_torch else {}
    trace, regions = Trace() if on_torch else _own_trace(measured, folder), pool_regions(log)
    outcome, failure = _ending(notes, log)
    devices = []
    for index, reading in enumerate(measured.devices):
        allocator = _CPU_ALLOCATOR if kind == "cpu" else f"GPU_{index}_bfc"
        context = Context(
            measured.phases,
            measured.layer_classes,
            [] if reading.pool_bytes else regions[allocator],
            on_jax=measured.backend == "jax",
            op_by_op=bool(measured.script and measured.script.peaks_eagerly),
            only_update_compiled=not (measured.step_compiled or measured.calls_compiled),
            label=reading.label,
            origins=measured.origins,
            kinds=kinds_of_tensor(job.workload, measured.model),
        )
        trials = take_trials_out(trace, allocator) if kind == "gpu" else None
        history = histories.get(0 if index < reading.ranks else index)
        events, found = _attributed(notes, index, history or (trace, allocator), context)
        _raise_script_phases(measured, found, events)
        fields = msgspec.structs.asdict(reading)
        del fields["refusals"], fields["refused"]
        fields["pinned_pool_bytes"] = max(history.held, default=None) if history else None
        if kind == "simulated":
            fields["name"] = job.target.simulated_card.name
        if found and trials and trials >= reading.peak_bytes:
            fields["peak_bytes"] = found.peak.live
        if context.regions:
            fields["pool_bytes"] = context.regions[-1].pool_bytes
        if kind == "simulated" and not on_torch:
            fields["reach_bytes"] = pool_reach(events, context.regions, reading.pool_bytes)
        device = Device(
            kind=kind,
            **fields,
            phases=_phases(measured, index, found, events),
            layer_classes=measured.origins.keras_3_classes,
            steady_peak_bytes=_steady_peak(measured, found, events),
        )
        device = with_attribution(device, found)
        if outcome == "ok" and kind != "cpu":
            if kind == "simulated" and on_torch:
                spread = range_on_torch(device, measured.engines)
            elif kind == "simulated":
                ordered = measured.step_compiled or job.workload.mode == "load"
                spread = simulated_range(device, measured.engines, trace.programs, events, ordered)
            else:
                counted = max(reading.peak_bytes, device.peak_bytes)
                spread = PeakRange(low=device.peak_bytes, high=counted, trials=trials)
            if spread.high is not None:
                guessed = most_with_guess(spread.low, measured.guessed_workspace)
                high = max(spread.high, min(guessed, device.limit_bytes or guessed))
                spread = msgspec.structs.replace(spread, high=high)
            device = msgspec.structs.replace(device, peak_range=spread)
        devices.append(device)
    if measured.script:  # a script need not use every card that it can see
        devices = [device for device in devices if device.peak_bytes] or devices[:1]
    as_run = msgspec.structs.replace(job.workload, **measured.model.compiled_with)
    files = {frame.file for each in devices for tensor in each.tensors for frame in tensor.stack}
    return Capture(
        title=job.workload.model if measured.script else job.workload.title,
        backend=measured.backend,
        sources={file: text for file, text in measured.origins.sources.items() if file in files},
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        versions=measured.versions,
        workload=None if measured.script else as_run,
        script=measured.script,
        model=measured.model,
        memory_policy=None if kind == "cpu" else measured.memory_policy,
        grows_by_default=on_torch or (job.target.grows_by_default and measured.backend != "jax"),
        memory_limit_bytes=measured.memory_limit_bytes,
        compiled=measured.compiled,
        step_compiled=measured.step_compiled and job.workload.mode != "load",
        failed_hooks=measured.failed_hooks,
        asked_card=job.target.card if kind == "cpu" else None,
        python=job.target.python,
        outcome=outcome,
        failure=failure,
        devices=devices,
        invented_ops=measured.invented_ops,
        workspace_assumed="cuDNN" in measured.assumed_workspaces,
        other_workspaces=[name for name in measured.assumed_workspaces if name != "cuDNN"],
        guessed_workspace=measured.guessed_workspace,
    )


def count_failures(notes: Notes, log: Scan) -> int:
    """The allocations that were refused. On a real card, cuDNN's trials on PyTorch catch some."""
    told = sum(each.refusals for each in notes.measured.devices)
    return count_refusals(log) + (told if notes.job.kind == "simulated" else 0)


def _ending(notes: Notes, log: Scan) -> tuple[Outcome, Failure | None]:
    measured = notes.measured
    outcome, script = measured.outcome, measured.script
    if script and outcome != "out_of_memory" and (refusals := count_failures(notes, log)):
        script.failed_allocations = refusals  # it caught them, or never waited for their results
        outcome, failure = "out_of_memory", first_failure(log, _CAUGHT_IN, "")
    elif measured.error is not None:
        phase = measured.failed_in or _last_phase(measured)
        failure = first_failure(log, _SHOWN_AS.get(phase, phase), measured.error)
    else:
        return outcome, None
    for refused in [each.refused for each in measured.devices if each.refused][:1]:
        failure = msgspec.structs.replace(failure, **msgspec.structs.asdict(refused))
    return outcome, failure


def _last_phase(measured: Measurement) -> str:
    """On PyTorch, a step's stretch is ended as its error passes, and so is not the last."""
    steps = [each.name for each in measured.phases[-2:] if each.name in _STEPS]
    return (steps if measured.backend == "torch" and steps else [measured.phases[-1].name])[-1]


def _attributed(
    notes: Notes, index: int, source: CardHistory | tuple[Trace, str], context: Context
) -> tuple[list[Event], Attribution | None]:
    measured = notes.measured
    if isinstance(source, CardHistory):
        return attribute_history(source, context) if source.live else ([], None)
    trace, allocator = source
    events = trace.events[allocator]
    readable = any(event.live and event.bytes and event.address for event in events)
    traceable = not (notes.job.kind == "gpu" and measured.script and measured.script.allocator)
    used = measured.phases[-1].peak_bytes[index] > _TENSORFLOWS_OWN_BYTES
    if used and traceable and not readable:
        raise BugError(f"TensorFlow's trace has no events of {allocator} that it can read")
    return events, attribute(trace, allocator, context) if readable else None


def _own_histories(folder: Path) -> dict[int, CardHistory]:
    """Reads PyTorch's, and keeps only the part that has the peak, for its memory viewer."""
    parts = find_snapshots(folder / PROFILE_FOLDER)
    try:
        histories = read_snapshots(*parts)
    except UsageError as error:
        raise BugError(f"it cannot read PyTorch's history: {error}") from None
    for fullest in sorted(histories.values(), key=lambda each: max(each.live, default=0))[-1:]:
        peak = fullest.live.index(max(fullest.live)) if fullest.live else -1
        shutil.copyfile(parts[bisect.bisect(fullest.part_ends, peak)], folder / SNAPSHOT_FILE)
    shutil.rmtree(folder / PROFILE_FOLDER, ignore_errors=True)  # which is of no use to TensorBoard
    return histories


def take_trials_out(trace: Trace, allocator: str) -> int | None:
    trace.events[allocator], peak = without_trials(trace.events[allocator])
    return peak


def _raise_script_phases(
    measured: Measurement, found: Attribution | None, events: list[Event]
) -> None:
    """JAX's count of the peak cannot be reset, so it tells nothing of a later, lower phase."""
    for reading, stretch in zip(measured.phases, found.phase_events if found else [], strict=False):
        if measured.script and reading.script_phase is not None:
            phase = measured.script.phases[reading.script_phase]
            phase.peak_bytes = max([phase.peak_bytes, *(events[index].live for index in stretch)])


def _steady_peak(
    measured: Measurement, found: Attribution | None, events: list[Event]
) -> int | None:
    """The peak of the steps that came after a first of their kind, and traced nothing."""
    seen, peaks = set(), []
    for reading, stretch in zip(measured.phases, found.phase_events if found else [], strict=False):
        if reading.name in _STEPS and stretch:
            if reading.name in seen and not reading.ops and reading.completed:
                peaks.append(max(events[index].live for index in stretch))
            seen.add(reading.name)
    return max(peaks, default=None)


def _own_trace(measured: Measurement, folder: Path) -> Trace:
    try:
        trace = read_trace(*find_traces(folder / PROFILE_FOLDER))
    except UsageError:
        raise BugError("TensorFlow's trace is empty, or in a format that it cannot read") from None
    if len(trace.phases) != len(measured.phases):
        marks = f"{len(trace.phases)} of the {len(measured.phases)} marks that it made"
        raise BugError(f"TensorFlow's trace has {marks}")
    return trace


def _phases(
    measured: Measurement, device: int, found: Attribution | None, events: list[Event]
) -> list[Phase]:
    """One phase for each name. Placing the inputs is too slight to be shown as one."""
    phases: dict[str, Phase] = {}
    stretches = found.phase_events if found else []
    for index, reading in enumerate(measured.phases):
        name = _SHOWN_AS.get(reading.name, reading.name)
        if reading.name == "setup" and phases.keys() - {"load"}:  # what a script does between steps
            name = list(phases)[-1]
        if name == "inputs" and reading.completed:
            continue
        live, earlier = reading.live_bytes[device], phases.get(name)
        peak = first = None
        if index < len(stretches):
            peak = max([live, *(events[event].live for event in stretches[index])])
            first = stretches[index].start
        if earlier and earlier.peak_bytes is not None:
            peak, first = max(peak or 0, earlier.peak_bytes), earlier.first_event
        phases[name] = Phase(
            name=name,
            live_bytes=live,
            peak_bytes=peak,
            first_event=first,
            completed=reading.completed,
        )
    return list(phases.values())


def with_attribution(device: Device, found: Attribution | None) -> Device:
    tensors = found.tensors if found else []
    # TensorFlow's own count of the peak stands, should the trace have missed any of it.
    missed = device.peak_bytes - sum(tensor.bytes for tensor in tensors)
    if missed > 0:
        extra = Tensor(category="unattributed", op=NOT_TRACED, bytes=missed, requested_bytes=missed)
        tensors = [*tensors, extra]
    device = msgspec.structs.replace(device, tensors=tensors)
    if found is None:
        return device
    return msgspec.structs.replace(
        device,
        peak_bytes=max(device.peak_bytes, found.peak.live),
        # TensorFlow 2.22 can overrun a limit of an odd number of MiB.
        limit_bytes=device.limit_bytes
        or max(found.peak.limit, device.pool_bytes or 0, found.peak.live),
        fragmentation=found.peak.fragmentation,
        timeline=found.timeline,
        swaps_to_host=found.swaps_to_host,
        most_held=found.most_held,
    )
