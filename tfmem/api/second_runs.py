"""Second runs on a simulated card, which settle what the first has left open."""

import contextlib
from pathlib import Path

from msgspec.structs import replace

from tfmem.analysis.assembly import capture_of_run
from tfmem.analysis.groups import fullest_device
from tfmem.analysis.verdict import verdict_of
from tfmem.api.saving import publish
from tfmem.capture.records import Capture
from tfmem.capture.store import Draft
from tfmem.errors import TfmemError
from tfmem.job.protocol import Job, Measurement, Notes, Unmeasured
from tfmem.launch.launcher import Launcher


def settled(capture: Capture, job: Job, launcher: Launcher) -> Capture:
    try:
        return _with_needed(_with_any_context(capture, job, launcher), job, launcher)
    except KeyboardInterrupt:  # the first run has its verdict all the same
        publish(capture, launcher.draft, launcher.progress)
        raise


def _again(job: Job, title: str, launcher: Launcher) -> Capture | None:
    with Draft(launcher.draft.destination.parent, Path(title).name) as draft:
        with launcher.beside(draft, launcher.progress).start(replace(job, quiet=True)) as worker:
            answer = worker.expect(Measurement, Unmeasured)
        if isinstance(answer, Unmeasured) or answer.outcome == "out_of_memory":
            return None
        return capture_of_run(Notes(worker.job, answer), draft.path)


def _with_any_context(capture: Capture, job: Job, launcher: Launcher) -> Capture:
    """Near the limit on PyTorch, whose pool would make do with less beside a larger context."""
    if capture.backend != "torch" or not verdict_of(capture).has_only("context_size"):
        return capture
    launcher.progress.note("It only just fits. Running it again, with the largest known context.")
    with contextlib.suppress(TfmemError):
        cramped = replace(job, target=job.target.with_largest_context)
        if (other := _again(cramped, capture.title, launcher)) and verdict_of(other).fits:
            return replace(capture, devices=[replace(d, context_margin=0) for d in capture.devices])
    return capture


def _with_needed(capture: Capture, job: Job, launcher: Launcher) -> Capture:
    """After an OOM or a swap, finds the peak that it was heading for.

    A larger card would give another answer, as XLA rematerialises to the size of the card it sees.
    """
    ran_out, device = capture.outcome == "out_of_memory", fullest_device(capture)
    if not (ran_out or device.swaps_to_host) or job.kind != "simulated" or device.refused_constants:
        return capture
    what = "ran out of memory" if ran_out else "swapped to the host"
    launcher.progress.note(f"It {what}. Running it again, to find how much it needs.")
    target = replace(job.target, device="simulated")
    try:
        whole = _again(replace(job, target=target, unbounded=True), capture.title, launcher)
    except TfmemError as error:
        launcher.progress.note(f"What it needs is unknown. {error}")
        return capture
    if not whole:
        launcher.progress.note(
            "What it needs is unknown, as it also failed with a far larger pool."
        )
        return capture
    if not ran_out and fullest_device(whole).peak_bytes <= (device.limit_bytes or 0):
        return capture
    needs = {
        each.label: replace(each, pool_bytes=None, process_bytes=None, limit_bytes=None)
        for each in whole.devices
    }
    if capture.script and whole.script:
        capture.script.needed_phases = whole.script.phases
        capture.script.needed_is_whole = whole.script.complete
        capture.script.clues = whole.script.clues
        capture.script.batch_size = whole.script.batch_size
    return replace(
        capture,
        devices=[replace(each, needed=needs.get(each.label)) for each in capture.devices],
        sources=capture.sources | whole.sources,
        model=whole.model,
        # The first run may have ended before anything was compiled.
        compiled=whole.compiled or capture.compiled,
        step_compiled=whole.step_compiled or capture.step_compiled,
    )
