"""What `plan` finds. Sizes are in bytes and for one card; None is unknown."""

from typing import Literal

from msgspec import Struct, field

from tfmem.capture.records import DeviceKind, ModelFacts
from tfmem.capture.verdicts import Verdict
from tfmem.capture.workload import Workload

HEADROOM = 0.1  # of the largest batch: peaks vary by 2%, and a real context is not known
_UNTRIED = Verdict("unknown")


class Bucket(Struct, frozen=True):
    longest: int
    batch_size: int


class AtBatch(Struct, frozen=True):
    """How the batch that was asked about, or else a script's own, fares on one card."""

    batch_size: int
    verdict: Verdict
    needed_bytes: int | None


class Row(Struct, kw_only=True):
    """The limits of one model on one card at one length."""

    model: str
    card: str
    seq_length: int
    max_batch: int = 0  # on each card
    verdict: Verdict = _UNTRIED  # of that batch
    recommended_batch: int = 0
    sure_batch: int | None = 0  # with any of XLA's algorithms and any context; None if unknown
    why_unsure: str | None = None
    max_tokens: int | None = None  # in a batch of any length up to seq_length
    recommended_tokens: int | None = None
    max_length: int | None = None  # in generation: the longest context, at the batch below
    max_length_batch: int | None = None
    fixed_bytes: int | None = None
    per_sample_bytes: int | None = None
    limited_by: Literal["memory", "op", "tfmem", "data"] = "memory"
    reason: str | None = None  # what alone does not fit, or the op's complaint
    kind: DeviceKind
    gpus: int = 1
    sharding: str = "replicate"
    memory_policy: str | None = None
    pool_bytes: int | None = None
    memory_limit_bytes: int | None = None
    context_bytes: int | None = None
    peak_bytes: list[int] = field(default_factory=list)  # on each card, at max_batch
    asked_peak_bytes: int | None = None  # at the batch that was asked about, if it fitted
    samples_per_second: float | None = None  # at the recommended batch; never simulated
    buckets: list[Bucket] | None = None
    facts: ModelFacts = field(default_factory=ModelFacts)
    invented_ops: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # why a script may need more than was measured
    fails_at: int | None = None  # of a script: the least batch that failed or needs too much
    cached: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    at_batch: AtBatch | None = None
    # The rest are for the plan's other searches, and are not in its JSON.
    asked_verdict: Verdict = _UNTRIED  # of the batch that was asked about, or else of one sample
    compared_at: int | None = None  # that batch, or the one at which remedies are compared
    is_goal: bool = True  # whether remedies should reach it
    needed_bytes: int | None = None  # at that batch, whether it fits or not
    is_compiled: bool = False
    reach: float = 1.0  # how near the largest batch came to the one whose need would fill the pool

    @property
    def replicas(self) -> int:
        return 1 if self.sharding == "tensor" else self.gpus

    @property
    def is_in_doubt(self) -> bool:
        """Whether there is more to doubt than that the largest batch fills the pool, as most do."""
        is_settled = self.verdict.has_only("context_size") and bool(self.sure_batch)
        return self.verdict.is_unknown and not is_settled


class Edit(Struct, frozen=True, kw_only=True):
    """A line for a script, to go before the one with this number unless it `replaces` something."""

    file: str
    line: int
    code: str  # with its indent
    replaces: str | None = None


class RemedyResult(Struct, frozen=True, kw_only=True):
    id: str
    peak_bytes: int | None  # at the workload's batch; None if that did not fit
    max_batch: int | None  # None if it could not be tried
    helps: bool
    note: str | None = None
    needed_bytes: int | None = None  # at that batch; of a script, whether it fits or not
    verdict: Verdict | None = None  # of its largest batch
    sure_batch: int | None = None  # as in a row
    edits: list[Edit] = field(default_factory=list)


class Combination(Struct, frozen=True, kw_only=True):
    batch_size: int
    reached: bool
    remedies: list[str]
    gradient_accumulation: int = 1
    peak_bytes: int | None = None
    verdict: Verdict | None = None  # if it was reached
    edits: list[Edit] = field(default_factory=list)


class SmallestCard(Struct, frozen=True, kw_only=True):
    model: str
    seq_length: int
    batch_size: int
    card: str | None  # None if no card of the catalogue holds it
    verdict: Verdict


class Answers(Struct, kw_only=True):
    """Filled in as the answers come, so that what was found outlasts an interruption."""

    workload: Workload
    script: list[str] | None = None  # its words on tfmem's command line, with the flags for it
    asked_batch: int | None = None
    process_limit: str | None = None
    rows: list[Row] = field(default_factory=list)
    remedies: list[RemedyResult] = field(default_factory=list)
    combination: Combination | None = None
    smallest_cards: list[SmallestCard] = field(default_factory=list)
    complete: bool = False


def with_headroom(limit: int) -> int:
    return max(int(limit * (1 - HEADROOM)), min(limit, 1))
