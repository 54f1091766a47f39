"""Trying each remedy, and finding the cheapest set of them that reaches a batch."""

from collections.abc import Collection, Sequence

from tfmem.capture.plans import Combination, RemedyResult, Row, with_headroom
from tfmem.errors import TfmemError
from tfmem.job.remedies import ACCUMULATION, DEFAULT_PARTS
from tfmem.planning.subject import WITHIN, Subject, Wanted


class RemedySearch:
    def __init__(self, subject: Subject, plain: Row, names: Collection[str]) -> None:
        assert plain.compared_at
        self._subject, self._plain, self._batch = subject, plain, plain.compared_at
        self.names = chosen_remedies(subject, names)
        self._results: dict[str, RemedyResult] = {}

    def try_one(self, name: str) -> RemedyResult:
        plain = self._plain
        try:
            changed = self._subject.with_remedies([name], DEFAULT_PARTS)
            [row] = changed.rows(Wanted(batch=self._batch, rival=plain))
        except TfmemError as error:
            note = str(error)
            result = RemedyResult(id=name, peak_bytes=None, max_batch=None, helps=False, note=note)
        else:
            need, before = row.needed_bytes, plain.needed_bytes
            is_lower = bool(need and before and need < before * (1 - WITHIN))
            result = RemedyResult(
                id=name,
                peak_bytes=row.asked_peak_bytes,
                needed_bytes=need,
                max_batch=row.max_batch,
                sure_batch=row.sure_batch,
                verdict=row.verdict,
                helps=is_lower or row.max_batch > plain.max_batch * (1 + WITHIN),
                note=row.reason,
                edits=self._subject.edits([name], DEFAULT_PARTS),
            )
        return self._results.setdefault(name, result)

    def best_combination(self, was_asked: bool) -> Combination:
        """The cheapest set that reaches the batch: one if one will do, or else added in order."""
        plain, batch = self._plain, self._batch
        if plain.max_batch >= batch or plain.limited_by == "data":
            verdict = plain.asked_verdict if was_asked else plain.verdict
            peak = plain.needed_bytes
            return Combination(
                batch_size=batch, reached=True, remedies=[], peak_bytes=peak, verdict=verdict
            )
        usable = [name for name in self.names if self._may_help(self._results[name])]
        alone = [[name] for name in usable if self._may_do_alone(self._results[name])]
        for names in [*alone, *(usable[:count] for count in range(2, len(usable) + 1))]:
            if found := self._reach(names):
                for name in names[:-1] if len(names) > 2 else []:
                    found = self._reach([each for each in found.remedies if each != name]) or found
                return found
        return Combination(batch_size=batch, reached=False, remedies=usable)

    def _may_help(self, result: RemedyResult) -> bool:
        # Where nothing fits with or without it, and no need is known, neither is its worth.
        is_untold = result.max_batch == self._plain.max_batch == 0 and not result.needed_bytes
        return result.helps or is_untold

    def _may_do_alone(self, result: RemedyResult) -> bool:
        is_near = (result.max_batch or 0) * (1 + WITHIN) >= self._batch
        has_room = 0 < (result.needed_bytes or 0) <= (self._plain.pool_bytes or 0)
        return result.id == ACCUMULATION or is_near or has_room

    def _reach(self, names: Sequence[str]) -> Combination | None:
        parts = 1
        if ACCUMULATION in names:
            result = self._results[ACCUMULATION]
            largest = min(
                with_headroom(result.max_batch or 0), result.sure_batch or result.max_batch or 0
            )
            parts = parts_for(self._batch, largest // DEFAULT_PARTS)
        return combination_of(self._subject, names, parts, self._batch, self._plain.seq_length)


def chosen_remedies(subject: Subject, names: Collection[str]) -> list[str]:
    wanted = {*names, *(["noxla"] if "xla" in names else [])}
    return [name for name in subject.open_remedies() if name in wanted]


def combination_of(
    subject: Subject, names: Sequence[str], parts: int, batch: int, length: int
) -> Combination | None:
    """Runs a batch with these remedies. It is None if that does not fit, or cannot be tried."""
    try:
        trial = (subject.with_remedies(names, parts) if names else subject).trial(batch, length)
    except TfmemError:
        return None
    if not trial.holds:
        return None
    return Combination(
        batch_size=batch,
        reached=True,
        remedies=list(names),
        gradient_accumulation=parts,
        peak_bytes=trial.need,
        verdict=trial.verdict,
        edits=subject.edits(names, parts),
    )


def parts_for(batch: int, part: int) -> int:
    """The fewest parts of at most this size, and if one is near, a number that divides evenly."""
    fewest = max(2, -(-batch // max(part, 1)))
    return next((parts for parts in range(fewest, 2 * fewest) if batch % parts == 0), fewest)
