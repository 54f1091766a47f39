"""The largest batch that fits, in as few trials as can be.

Where a subject can be run with no bound on the pool, such runs tell what a batch needs, and so
where to look. Only a run with the real pool counts as fitting.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tfmem.capture.plans import Row, with_headroom
from tfmem.capture.verdicts import UNSURE, ReasonId, Verdict
from tfmem.planning.subject import OUT_OF_MEMORY, Trial
from tfmem.units import MIB

BOLDEST_LEAP = 64  # times the largest batch that has fitted
ROUGH = 0.25  # the share by which an answer may fall short, where each trial takes a minute

_BOLDEST_BOUNDED_LEAP = 32  # where a leap that falls beyond the pool tells nothing of the need
_LONGEST_STRIDE = 1 / 12  # of the batch that failed: past this the line was far out
_PAST_REMATERIALISING = 2.2  # times the pool: short of this XLA holds the need down to the card
# Of the estimate, for each trial of a sure batch. A smaller batch leaves room to try hungrier
# algorithms, so the need can stay just above the pool for a long way.
_SHARES = (0.97, 0.9, 0.75, 0.6, 0.5, 0.5, 0.25, 0.25)
_NEAR_THE_LIMIT: tuple[ReasonId, ...] = (
    *UNSURE,
    "threads_overlap",
    "card_size",
    "guessed_workspace",
    "uncollected",
)


@dataclass(kw_only=True)
class BatchSearch:
    run: Callable[[int], Trial]
    room: int  # the most that can be live
    most: int  # the largest batch that may be tried
    fixed: int = 0  # what is live with no batch
    within: float = 0.0  # the share by which the answer may fall short, where trials are slow
    at_once: int = 1
    is_compiled: bool = False
    size: Callable[[int], Trial] | None = None  # a run with no bound on the pool
    examine: Callable[[int], Trial] | None = None  # a slower run that sizes XLA's scratch
    with_largest_context: Callable[[int], Trial] | None = None  # on PyTorch, which may make do
    needs: dict[int, int] = field(default_factory=dict)
    tried: dict[int, Trial] = field(default_factory=dict)  # with the real pool
    errors: dict[int, Trial] = field(default_factory=dict)  # of which memory was not the cause
    _examined: dict[int, Trial] = field(default_factory=dict)

    def note(self, batch: int, trial: Trial) -> None:
        self.room, self.most = trial.pool or self.room, min(self.most, trial.samples or self.most)
        if trial.error is not None:
            self.errors[batch] = trial
        if trial.need and (trial.holds or trial.need > self.room):
            self.needs.setdefault(min(batch, self.most), trial.need)

    def need_at(self, batch: int) -> int | None:
        batch = min(batch, self.most)
        if batch not in self.needs and batch not in self.errors:
            if self.size:
                self.note(batch, self.size(batch))
            elif batch < self.fails:
                self.try_batches(batch)
        return self.needs.get(min(batch, self.most))

    def try_batches(self, *batches: int) -> None:
        untried = [batch for batch in batches if batch not in self.tried]
        with ThreadPoolExecutor(self.at_once) as pool:
            found = list(pool.map(self.run, untried))
        for batch, trial in zip(untried, found, strict=True):
            self.tried[batch] = trial
            self.note(batch, trial)

    @property
    def base(self) -> int:
        return min([self.fixed, *self.needs.values()])

    @property
    def fails(self) -> int:
        """The least batch that is known not to fit, or that is beyond the largest to try."""
        failed = [batch for batch, trial in self.tried.items() if not trial.holds]
        beyond = sorted(each for each in self.needs.items() if each[1] > self.room)
        too_large = [batch for batch, _ in beyond if batch not in self.tried]
        if beyond and not self.is_compiled:
            # Past this, a step fits only by swapping to the host, and then not in every run.
            too_large.append(int(self._crossing((0, self.base), beyond[0]) or self.most) + 1)
        return min([self.most + 1, *failed, *too_large, *self.errors])

    @property
    def fits(self) -> int:
        held = (batch for batch, trial in self.tried.items() if trial.holds)
        return max((batch for batch in held if batch < self.fails), default=0)

    @property
    def _shy(self) -> float:
        """The share of the estimate to aim for, which leaves room for the order of ops."""
        return 1 - self.within / 2

    @property
    def reach(self) -> float:
        """How near the estimate the answer came, as fragmentation may stop it short."""
        estimate = self._estimate()
        is_bound = 0 < self.fits < self.most and estimate
        return min(self.fits / estimate, self._shy) if is_bound else self._shy

    @property
    def _is_held_down(self) -> bool:
        """Whether a rough search has fitted twice near the pool, where XLA keeps the need flat."""
        near = (self.base + self.room) / 2
        return self.within >= ROUGH and sum(near < n <= self.room for n in self.needs.values()) > 1

    def _above(self, batch: int) -> int:
        return max(batch + 1, int(batch * (1 + self.within)))

    def _estimate(self) -> float:
        """Where the need reaches the pool."""
        points = sorted(self.needs.items())
        below = [(0, self.base), *(each for each in points if each[1] <= self.room)]
        above = [each for each in points if each[1] > self.room]
        if above:
            # Near the pool XLA may hold the need flat. The line from the base is then the guide.
            lows = [below[0], below[-1]] if self.is_compiled else below[-1:]
            estimate = max(self._crossing(low, above[0]) or 0 for low in lows)
            if self.is_compiled and below[2:] and below[-1][0] in self.tried:
                # Far past the pool its need soars, so that line falls short again and again.
                onward = self._crossing(below[-2], below[-1]) or math.inf
                return max(estimate, min(onward, math.sqrt(below[-1][0] * above[0][0])))
            return estimate
        high = below[-1]
        low = next((each for each in reversed(below) if each[0] <= high[0] * 0.75), below[0])
        leap = BOLDEST_LEAP if self.size else _BOLDEST_BOUNDED_LEAP
        return min(self._crossing(low, high) or math.inf, high[0] * leap)

    def _crossing(self, low: tuple[int, int], high: tuple[int, int]) -> float | None:
        if high[1] - low[1] < MIB / 16:
            return None
        return high[0] + (self.room - high[1]) * (high[0] - low[0]) / (high[1] - low[1])

    def _close_in(self) -> None:
        """Sizes larger batches until one is near enough to the answer to predict it."""
        while (largest := max(self.needs)) < self.fails - 1 and self.needs[largest] <= self.room:
            estimate = self._estimate()
            if not self.is_compiled and estimate < largest * (8 if len(self.needs) > 1 else 1.5):
                return
            aim = max(estimate * (_PAST_REMATERIALISING if self.is_compiled else 1), largest * 1.5)
            self.need_at(math.ceil(min(aim, largest * BOLDEST_LEAP, self.most, self.fails - 1)))
            if max(self.needs) == largest:
                return

    def find(self, first: int = 1, reach: float | None = None, rival: int = 0) -> int:
        """Finds the batch. Given another search's `reach`, it aims there, and makes fewer trials.

        It then stops at the first batch that fits, if it has no hope of beating the batch `rival`.
        """
        if not self.needs:
            self.try_batches(max(1, min(first, self.most)))
        elif self.size:
            self._close_in()
        shy, stride, at_once = self._shy, max(self.within, 1 / 64), 1 if reach else self.at_once
        while self.fails > self._above(fits := self.fits):
            fails, estimate = self.fails, min(self._estimate(), 2 * self.most)
            if reach and fits and self._above(max(fits, rival)) >= estimate * shy:
                break
            aim, middle = max(int(estimate * (reach or shy)), 1), (fits + fails) // 2
            if not self.needs:
                aims = [middle]
            elif self._is_held_down:
                aims = [2 * fits if fails > self.most else math.isqrt(fits * fails)]
            elif aim >= fails > self.most:
                aims = [self.most]
            elif fits < aim * shy and (aim < fails * shy or fails not in self.tried):
                aims = [aim, self._above(aim)]
            # Near the limit, fragmentation decides and the line is no guide. Strides double away
            # from the estimate until they pass the answer, and then it is a bisection.
            elif aim > middle and stride > _LONGEST_STRIDE and 0 < 2 * fits < fails:
                aims = [math.isqrt(fits * fails), middle]
            elif aim > middle:
                aims = [max(math.ceil(fails / (1 + stride * n)), middle) for n in (1, 3)]
                stride *= 2 * at_once
            else:
                aims = [min(int(fits * (1 + stride * n)), middle) for n in (1, 3)]
                stride *= 2 * at_once
            self.try_batches(*{min(max(each, fits + 1), fails - 1) for each in aims[:at_once]})
        return self.fits

    def examined(self, batch: int) -> Trial:
        """The trial of a batch, with XLA's scratch sized."""
        if batch not in self._examined:
            trial = self.examine(batch) if self.examine else None
            if not (trial and trial.holds):  # as a fresh pool may be laid out less well
                self.try_batches(batch)
                trial = self.tried[batch]
            if self.with_largest_context and trial.verdict.has("context_size"):
                other = self.with_largest_context(batch)
                trial = other if other.holds else trial
            self._examined[batch] = trial
        return self._examined[batch]

    def verdict_at(self, batch: int, is_asked: bool = False) -> Verdict:
        """That of a larger batch stands, unless it is in doubt for being near the limit.

        A batch that the user asked about is run if it convolves, as XLA may try more beside it.
        """
        batch = min(batch, self.most)
        if batch >= self.fails:
            failed = self.errors.get(self.fails) or self.tried.get(self.fails)
            return (failed if failed and failed.verdict.does_not_fit else OUT_OF_MEMORY).verdict
        known = (self._examined[each] for each in sorted(self._examined) if each >= batch)
        larger = next(known, None)
        verdict = larger.verdict if larger and not (is_asked and larger.convolves) else None
        if verdict and not (verdict.does_not_fit or verdict.has(*_NEAR_THE_LIMIT)):
            return verdict
        return self.examined(batch).verdict

    def fill_in(self, row: Row, asked: int | None, is_rough: bool) -> None:
        """Gives a row the batch that was found, its verdict, and the batch that is sure."""
        row.max_batch = row.sure_batch = largest = self.fits
        row.recommended_batch, row.is_compiled = with_headroom(largest), self.is_compiled
        row.reach = self.reach
        if largest:
            is_settled = is_rough and not self.tried[largest].verdict.has(*UNSURE)
            trial = self.tried[largest] if is_settled else self.examined(largest)
            row.verdict, row.peak_bytes = trial.verdict, list(self.tried[largest].peaks)
            row.invented_ops = list(trial.invented_ops)
        else:
            row.verdict = self.verdict_at(1)
        if row.verdict.has(*UNSURE):
            row.sure_batch, row.why_unsure = self._sure_batch(largest)
            row.recommended_batch = min(row.recommended_batch, row.sure_batch or largest)
        if row.verdict.has("card_size"):
            row.sure_batch, row.why_unsure = None, "it depends on the card."
        if row.verdict.has("guessed_workspace"):
            row.sure_batch, row.why_unsure = None, "it depends on a workspace that is guessed."
        if not is_rough and row.sure_batch and self.examined(largest).convolves:
            # A smaller batch can be in doubt where a larger is not, as it leaves room to try more.
            row.recommended_batch = self._sure_batch(row.recommended_batch)[0] or row.sure_batch
        if not is_rough:
            row.asked_verdict = self.verdict_at(asked or 1, is_asked=bool(asked))

    def _sure_batch(self, batch: int) -> tuple[int | None, str | None]:
        """One up to this that fits with any algorithms and any context, or why that is unknown."""
        for share in _SHARES:
            trial = self.examined(batch)
            if trial.scratch and trial.scratch.is_assumed:
                return None, trial.why_unsure or "its trial with cuDNN ran out of memory."
            if trial.holds and not trial.verdict.has(*UNSURE):
                return batch, None
            need = (trial.holds and trial.needed_with_any_context) or int(self.room * 1.1)
            aim = int(batch * share * (self.room - self.base) / (need - self.base))
            if (batch := min(batch - 1, max(aim, 1))) < 1:
                break
        return 0, None


def fit_line(peaks: Mapping[int, int], base: int = 0) -> tuple[int, int] | None:
    """The fixed cost and the cost of a sample, from the larger batches that fitted.

    In a small batch the peak comes when the gradients are whole, and lies on another line.
    Whatever the noise, the fixed cost is at least `base`, which is live with no batch.
    """
    batches = sorted(peaks)
    if len(batches) < 2:
        return None
    chosen = [batch for batch in batches if batch >= min(batches[-1] // 4, batches[-2])]
    slope, intercept = statistics.linear_regression(chosen, [peaks[batch] for batch in chosen])
    if intercept < base:
        slope, intercept = (peaks[batches[-1]] - base) / batches[-1], base
    return (round(intercept), round(slope)) if slope > 0 else None
