"""The answer to "does it fit?". Only analysis/verdict.py makes one."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

Word = Literal["fits", "does_not_fit", "unknown"]
ReasonId = Literal[
    "out_of_memory", "too_large_for_an_op", "will_run_out", "no_room_for_constants",
    "script_failed", "ended_early", "not_reached", "steps_asked", "hook_failed",
    "unmeasured_process", "tensorflow_takes_card", "batches_unseen", "memory_grows",
    "uncomputed_values", "xla_scratch", "swaps_to_host", "threads_overlap", "other_device",
    "foreign_trace", "card_size", "guessed_workspace", "context_size", "uncollected",
]  # fmt: skip

# It ran, but so near the limit that only a smaller batch is sure to fit a real card.
UNSURE: tuple[ReasonId, ...] = ("xla_scratch", "context_size")
# With any of these, a part of the workload went unmeasured, and not by the user's own choice.
_GAPS: tuple[ReasonId, ...] = (
    "script_failed", "ended_early", "not_reached", "hook_failed", "unmeasured_process",
    "tensorflow_takes_card", "batches_unseen", "memory_grows",
)  # fmt: skip


class Reason(Struct, frozen=True):
    id: ReasonId
    clause: str  # that can stand inside a sentence
    advice: str = ""  # a sentence on what would settle it

    @property
    def text(self) -> str:
        opening = self.clause if self.clause.startswith("tfmem") else _capitalised(self.clause)
        return f"{opening.rstrip('.')}. {self.advice}".strip()


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


class Verdict(Struct, frozen=True):
    word: Word
    reasons: tuple[Reason, ...] = ()

    @property
    def fits(self) -> bool:
        return self.word == "fits"

    @property
    def does_not_fit(self) -> bool:
        return self.word == "does_not_fit"

    @property
    def is_unknown(self) -> bool:
        return self.word == "unknown"

    @property
    def gaps(self) -> list[Reason]:
        """The reasons for which the peak that was measured may not be the workload's."""
        return [reason for reason in self.reasons if reason.id in _GAPS]

    def has(self, *ids: ReasonId) -> bool:
        return any(reason.id in ids for reason in self.reasons)

    def has_only(self, id: ReasonId) -> bool:
        return [reason.id for reason in self.reasons] == [id]

    def as_json(self) -> dict[str, object]:
        reasons = [{"id": reason.id, "text": reason.text} for reason in self.reasons]
        return {"verdict": self.word, "verdict_reasons": reasons}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda each: (each.does_not_fit, each.is_unknown))
