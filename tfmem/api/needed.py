"""After an OOM or a swap on a simulated card, a second run that finds the peak it was heading for.

A larger card would give another answer, as XLA rematerialises to the size of the card it sees.
"""

from pathlib import Path

from msgspec.structs import replace

from tfmem.analysis.assembly import capture_of_run
from tfmem.analysis.groups import fullest_device
from tfmem.capture.records import Capture
from tfmem.capture.store import Draft
from tfmem.errors import TfmemError
from tfmem.job.protocol import Job, Measurement, Notes, Unmeasured
from tfmem.launch.launcher import Launcher


def with_needed(capture: Capture, job: Job, launcher: Launcher) -> Capture:
    ran_out, device = capture.outcome == "out_of_memory", fullest_device(capture)
    if not (ran_out or device.swaps_to_host) or job.kind != "simulated" or device.refused_constants:
        return capture
    what = "ran out of memory" if ran_out else "swapped to the host"
    launcher.progress.note(f"It {what}. Running it again, to find how much it needs.")
    target = replace(job.target, device="simulated")
    again = replace(job, target=target, unbounded=True, quiet=True)
    try:
        with Draft(launcher.draft.destination.parent, Path(capture.title).name) as draft:
            with launcher.beside(draft, launcher.progress).start(again) as worker:
                answer = worker.expect(Measurement, Unmeasured)
            if isinstance(answer, Unmeasured) or answer.outcome == "out_of_memory":
                return capture
            whole = capture_of_run(Notes(worker.job, answer), draft.path)
    except TfmemError as error:
        launcher.progress.note(f"What it needs is unknown. {error}")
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
    )
