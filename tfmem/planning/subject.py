"""What the searches ask of a model or a script, and what a trial of either tells."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from tfmem.analysis.autotuning import Scratch
from tfmem.analysis.verdict import Evidence, evidence_of, judge
from tfmem.capture.plans import Edit, Row
from tfmem.capture.records import Capture
from tfmem.capture.verdicts import Verdict
from tfmem.job.protocol import Job
from tfmem.job.target import Target

WITHIN = 0.05  # how near a slow search comes to the limit, and so the least gain that counts


class Trial(NamedTuple):
    """One run at one batch."""

    verdict: Verdict
    peaks: Sequence[int] = ()  # on each device, if it ran to its end
    refused: int | None = None  # what XLA asked for in all, if it did not get it
    error: str | None = None  # of an op or of the script, where memory was not the cause
    pool: int | None = None  # if the run has shown it
    samples: int | None = None  # beyond which a larger batch would be the same
    scratch: Scratch | None = None
    needed_with_any_context: int | None = None  # what the simulated pool has to hold for that
    why_unsure: str | None = None  # why the scratch had to be assumed
    convolves: bool = False  # under XLA
    invented_ops: Sequence[str] = ()
    seconds: float | None = None

    @property
    def need(self) -> int | None:
        return max(self.peaks, default=self.refused)

    @property
    def holds(self) -> bool:
        """Whether a search may answer with this batch.

        One that fitted by a race would make the answer differ from one search to the next.
        """
        verdict = self.verdict
        return not (verdict.does_not_fit or verdict.has("script_failed", "swaps_to_host"))


def trial_of(capture: Capture) -> Trial:
    evidence, ranges = evidence_of(capture), [d.peak_range for d in capture.devices if d.peak_range]
    return Trial(
        judge(evidence),
        peaks=[device.peak_bytes for device in capture.devices] if capture.outcome == "ok" else (),
        scratch=evidence.scratch,
        needed_with_any_context=evidence.needed_with_any_context,
        why_unsure=next((each.why_unknown for each in ranges if each.why_unknown), None),
        convolves=any(each.largest_convolution for each in ranges),
        invented_ops=capture.invented_ops,
    )


def too_large_for_an_op(error: str | None) -> Trial:
    return Trial(judge(Evidence(misfit="failed")), error=error)


OUT_OF_MEMORY = Trial(judge(Evidence(misfit="out_of_memory")))


class Glance(NamedTuple):
    """What is quickly known of a subject at one batch. A size that is not known is 0."""

    room: int
    length: int = 0
    need: int | None = None
    fixed: int = 0  # what is live between its steps
    optimizer: int = 0


class Wanted(Struct, frozen=True):
    """What to find beside the largest batch."""

    batch: int | None = None  # that was asked about
    compares: bool = False  # remedies will be compared, at that batch or else at one to choose
    buckets: bool = False
    rival: Row | None = None  # that a remedy is to beat, for which a rougher search will do


class Subject(Protocol):
    """A model or a script, on one card and with one set of remedies."""

    job: Job

    def rows(self, wanted: Wanted) -> Iterator[Row]:
        """Its limits, at each length if it has several."""

    def glance(self, batch: int) -> Glance: ...
    def trial(self, batch: int, length: int) -> Trial: ...
    def on(self, target: Target) -> "Subject": ...
    def open_remedies(self) -> list[str]:
        """The remedies that bear on it and are not in it already, after a glance or its rows."""

    def with_remedies(self, names: Sequence[str], parts: int) -> "Subject":
        """Raises a TfmemError that says why, if one cannot be tried."""

    def edits(self, names: Sequence[str], parts: int) -> list[Edit]: ...
