"""A script's trials from earlier plans, which stand while nothing that it read has changed."""

import time
from pathlib import Path

from msgspec import Struct

from tfmem.files import plain_temporary_root
from tfmem.job.protocol import Job, Measurement
from tfmem.launch import inputs
from tfmem.launch.cache import Entry
from tfmem.launch.progress import Progress
from tfmem.planning.subject import Trial
from tfmem.simulator.file_shield import Look


class _Kept(Struct):
    looks: list[Look]
    fingerprint: str
    trial: Trial
    measured: Measurement


class KeptTrials:
    def __init__(self) -> None:
        self._started = time.time_ns()

    def _entry(self, job: Job) -> Entry:
        return Entry(job, Progress(), inputs.surroundings(), checks_its_inputs=True)

    def find(self, job: Job) -> tuple[Trial, Measurement] | None:
        kept = self._entry(job).fetch_record(_Kept)
        is_good = kept and inputs.fingerprint(kept.looks) == kept.fingerprint
        return (kept.trial, kept.measured) if kept and is_good else None

    def keep(
        self, job: Job, trial: Trial, measured: Measurement, looks: list[Look], folder: Path
    ) -> None:
        """`folder` is the trial's own. One that did not see all of the script is not kept."""
        own = (folder, folder.resolve(), Path(plain_temporary_root(), "tfmem-"))
        looks = inputs.outside(looks, ("/dev/", "/proc/", "/sys/", *map(str, own)))
        if not trial.verdict.gaps and (found := inputs.fingerprint(looks, self._started)):
            self._entry(job).store_record("simulated", _Kept(looks, found, trial, measured))
