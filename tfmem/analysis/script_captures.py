"""Captures of scripts that ran out of memory, were killed, or went unmeasured."""

import contextlib
import os
from pathlib import Path

import msgspec

from tfmem.analysis.assembly import capture_of_run
from tfmem.analysis.growth import find_growth
from tfmem.capture.records import NOT_TRACED, Capture, Device, FailedHook, Tensor
from tfmem.capture.scripts import Sample, ScriptFacts
from tfmem.errors import BugError, UsageError
from tfmem.job.protocol import Job, Notes
from tfmem.logs.explanation import analyse


def capture_of_script(notes: Notes, folder: Path) -> Capture:
    try:
        return capture_of_run(notes, folder)
    except BugError:
        if not (notes.measured.failed_hooks and notes.measured.script):
            raise
        # The hook that failed has left the trace incomplete, and the verdict will name it.
        return capture_of_unmeasured(notes.job, notes.measured.script, notes.measured.failed_hooks)


def with_post_mortem(capture: Capture, log: Path) -> Capture:
    """Adds what `explain` makes of the log, which ends with the script's traceback."""
    if capture.script and capture.outcome != "ok":
        with log.open("rb") as file, contextlib.suppress(UsageError):
            analysis = analyse([(log.name, file)])
            if analysis.cause not in ("none", "harmless_warning"):
                script = capture.script
                script.cause, script.cause_text = analysis.cause, analysis.summary
                here = f"{Path.cwd()}{os.sep}"  # Python names a script by its whole path
                script.user_line = analysis.user_line and analysis.user_line.removeprefix(here)
    return capture


def capture_of_unmeasured(job: Job, script: ScriptFacts, failed_hooks: list[FailedHook]) -> Capture:
    """Of a script that left the card to a child, or that tfmem failed to measure."""
    name = job.target.simulated_card.name if job.kind == "simulated" else job.kind.upper()
    label = "CPU:0" if job.kind == "cpu" else "GPU:0"
    return Capture(
        title=job.workload.model,
        script=script,
        devices=[Device(kind=job.kind, name=name, label=label, peak_bytes=0)],
        outcome="failed" if script.exit_status else "ok",
        failed_hooks=failed_hooks,
    )


def has_samples(path: Path) -> bool:
    return path.exists() and path.read_bytes().count(b"\n") > 1


def capture_of_samples(path: Path, exit_status: int | None = None) -> Capture:
    """All that is left of a run that was killed. Its last line may be cut short."""
    first, *lines = path.read_bytes().split(b"\n")
    try:
        capture = msgspec.json.decode(first, type=Capture)
        samples = [msgspec.json.decode(line, type=Sample) for line in lines[:-1]]
    except msgspec.DecodeError:
        raise UsageError(f"{path} is damaged or is not from tfmem. Run the script again.") from None
    if capture.script is None or not capture.devices:
        raise UsageError(f"{path} is not from `tfmem run`. Name a capture's folder.")
    samples = [each for each in samples if each.training] or samples
    script = capture.script
    script.exit_status, script.samples, script.leaks = exit_status, samples, find_growth(samples)
    script.steps = samples[-1].step if samples and samples[-1].training else 0
    if not samples:
        raise UsageError(
            f"{capture.title} was stopped before its first step, so nothing was measured."
        )
    peak = max(each.peak_bytes for each in samples)
    whole = Tensor(category="unattributed", op=NOT_TRACED, bytes=peak, requested_bytes=peak)
    device = msgspec.structs.replace(capture.devices[0], peak_bytes=peak, tensors=[whole])
    return msgspec.structs.replace(capture, devices=[device])
