"""Following live memory through one pass of a loop, so that a jump can carry its growth on."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tfmem.capture.scripts import HARMLESS, SLIGHT, Growth
from tfmem.structs import replace
from tfmem.worker.script.counters import Counters
from tfmem.worker.script.drift import Drift
from tfmem.worker.script.garbage import GarbageTest, collect, note_garbage
from tfmem.worker.script.growth import LONGEST_WAIT, SURE, Rises, Sign
from tfmem.worker.script.holdings import holdings
from tfmem.worker.script.leak_search import Suspects

if TYPE_CHECKING:
    from tfmem.worker.script.loops import Pass
    from tfmem.worker.script.shortening import Shortening

HORIZON = 1_000_000  # iterations, to which the counters of a loop with no known end are taken

_NEGLIGIBLE = 0.01  # of the peak, for growth that is not even made sure of
_MOST_OF_IT = 0.75


@dataclass(eq=False)
class Trend:
    """What the passes through one loop have learnt of its live memory."""

    garbage: GarbageTest = field(default_factory=GarbageTest)
    drift: Drift = field(default_factory=Drift)
    has_garbage: bool = False  # which is collected before each reading, while it could hide growth
    grows: bool = False
    is_listed: bool = False  # its growth is that of lists, whose lengths tell when it stops
    is_bounded: bool = False  # its growth has been carried to where it levels off
    trickle: float = 0  # the rate that the latest jump carried, if it was frequent and slight
    piling_up: str | None = None  # which is empty if it was sought and not found


class Follower:
    def __init__(self, shortening: "Shortening", loop: "Pass", trend: Trend) -> None:
        self._shortening, self._loop, self._trend = shortening, loop, trend
        self.live = self._added = self._peak = self._ran = self._ran_at_jump = 0
        self._lowest, self._highest = math.inf, 0  # between iterations
        self._deepest = math.inf  # at any moment since the pass before, as when gradients are freed
        self._inner = 0, 0  # what loops within it carried in each of the last two iterations
        self._rises = Rises()
        self._suspects: Suspects | None = None  # that were found one iteration ago
        self._to_carry: tuple[Growth, float, Sign | None, Sign | None] | None = None
        trend.drift.break_off()

    def observe(self, counters: Counters | None, has_turned: bool) -> None:
        """Is called after each iteration. `has_turned` says that it took a new branch."""
        shortening, trend = self._shortening, self._trend
        self._ran += 1
        if has_turned:
            trend.drift.is_in_doubt = True
            trend.drift.break_off()
        if trend.has_garbage and trend.drift.is_in_doubt:
            collect()
        if self._suspects:
            trend.piling_up, self._suspects = self._suspects.culprit() or "", None
        self.carry(counters)
        if trend.is_bounded:
            self._rises, trend.drift, trend.trickle = Rises(), Drift(), 0
        before = self._added
        self.live, self._added, self._peak = shortening.figures()
        self._inner = self._inner[1], self._added - before
        low = shortening.ledger.take_lowest(trend, self.live)
        self._lowest, self._highest = min(self._lowest, self.live), max(self._highest, self.live)
        self._deepest = min(self._deepest, low)
        self._rises.add(self._loop.index, self.live + self._added)
        if trend.drift.is_in_doubt or not trend.has_garbage:
            trend.drift.add(self.live + self._added, low)
        if self._ran == 1:
            trend.garbage.begin_pass(self.live)
            return
        rises = self._rises
        trend.grows = rises.is_sure or (trend.grows and rises.rate > 0) or bool(trend.drift.rate)
        is_unnamed = trend.grows and trend.piling_up is None
        if is_unnamed and (trend.drift.rate or self._adds_up):
            self._suspects = Suspects("device", SURE)
            trend.piling_up = self._suspects.culprit() or ""
        shortening.ledger.note(trend, self._growth() if trend.grows else None)
        if trend.garbage.is_passed(self.live, lambda: shortening.figures()[0]):
            self._found_garbage(trend.garbage.usual_rise)

    def carry(self, counters: Counters | None) -> None:
        """Growth is carried after the iteration that follows a jump, which may trim a list."""
        if not self._to_carry:
            return
        shortening, trend, drift = self._shortening, self._trend, self._trend.drift
        (growth, size, witness, inherited), self._to_carry = self._to_carry, None
        growth = replace(growth, piling_up=trend.piling_up)
        share = counters.share_kept() if counters else 1
        live, added, _ = shortening.figures()
        trend.is_bounded |= share < 1
        # The padding has pushed out the items before it, and what stood in for skipped ones.
        shed = max(self.live + self._added - live - added, 0) if share < 1 else 0
        grown = min(growth.bytes_each * self._ran, max(self._highest - self._lowest, 0))
        floor = min(self._deepest + grown / 2, live, drift.floor if drift.rate else math.inf)
        sign = witness or (inherited if share == 1 else None) or floor
        ends = bool(growth.of) or share < 1 or self._loop.known_length < math.inf
        shortening.ledger.carry(growth, int(size * share) + shed, sign, shortening.watcher, ends)

    def is_worth_waiting_for(self, has_patience: bool) -> bool:
        """Whether only running on can tell how it grows, or whether that levels off."""
        rises, drift = self._rises, self._trend.drift
        if drift.is_worth_waiting_for(self._harmless_rate) and has_patience:
            return True
        if rises.is_frequent and not self._is_slight:
            return has_patience or not (self._is_sure or drift.rate)
        is_expected = self._trend.trickle > 0 and self._ran - self._ran_at_jump < LONGEST_WAIT
        return not self._is_sure and (is_expected or (rises.is_frequent and self._adds_up))

    @property
    def _is_sure(self) -> bool:
        """Whether it rises. A trickle that goes on as it did before a jump needs no more proof."""
        return self._rises.is_sure or 0 < self._trend.trickle == self._rises.rate

    @property
    def _is_slight(self) -> bool:
        """Whether it is a few scalars at a time, and too few to matter by the loop's end."""
        rate = self._rises.steepness
        return not rate or (rate <= SLIGHT and rate <= self._harmless_rate())

    @property
    def _adds_up(self) -> bool:
        rate = self._rises.steepness
        return not self._is_slight or rate * self._iterations_left() > _NEGLIGIBLE * self._peak

    def has_only_seen_garbage(self, has_patience: bool) -> bool:
        """Whether what has grown is what Python would collect, as Keras's data sets are."""
        trend, rises = self._trend, self._rises
        is_rising = rises.is_sure and not (self._is_slight or has_patience)
        is_clean = trend.has_garbage and trend.drift.is_in_doubt
        if is_clean or not (is_rising or trend.drift.rate > SLIGHT):
            return False
        collect()
        grown = self.live - self._lowest if is_rising else trend.drift.rise
        if self.live - self._shortening.figures()[0] <= grown / 2:
            return False
        self._found_garbage(self._growth().bytes_each)
        return True

    def jump(self, count: int, counters: Counters | None, has_patience: bool) -> bool:
        """Is called before the counters are moved, and returns whether live memory grows."""
        rises, trend, drift = self._rises, self._trend, self._trend.drift
        is_rising = self._is_sure and (self._is_slight or not has_patience)
        is_trickle = is_rising and rises.is_frequent and rises.steepness <= SLIGHT
        trend.trickle, self._ran_at_jump = rises.rate * is_trickle, self._ran
        is_needed = is_rising or drift.may_hide_growth
        held = holdings(counters.gains()) if counters and is_needed else []
        # What lists take is exact, where a line through live memory needs many iterations.
        listed = max(sum(each.rate for each in held), min(self._inner))
        trend.is_listed = listed >= _MOST_OF_IT * drift.rate if listed else trend.is_listed
        growth, hidden = self._growth(), listed if trend.is_listed else drift.rate
        size = rises.over(count) if is_rising else 0
        is_hidden = drift.may_hide_growth and hidden > 0
        if is_hidden and (not size or rises.is_explained_by(hidden / _MOST_OF_IT, drift.swing)):
            growth, size = replace(growth, bytes_each=round(hidden)), hidden * count
        if size:
            witnesses = (w for rate, w in held if rate >= _MOST_OF_IT * growth.bytes_each)
            is_inner = min(self._inner) >= _MOST_OF_IT * growth.bytes_each
            inherited = self._shortening.ledger.latest_sign if is_inner else None
            self._to_carry = growth, size, next(witnesses, None), inherited
        drift.break_off()
        return is_rising or bool(size)

    @property
    def is_carrying(self) -> bool:
        return self._to_carry is not None

    def _found_garbage(self, bytes_each: int) -> None:
        note_garbage(self._shortening.facts, self._growth(), bytes_each)
        self._trend.has_garbage, self._trend.grows = True, False
        self._rises, self._trend.drift = Rises(), Drift(bytes_each)

    def _iterations_left(self) -> int:
        at, of = self._shortening.position_of(self._loop)
        return max((of or HORIZON) - at, 1)

    def _harmless_rate(self) -> float:
        return HARMLESS * self._shortening.ledger.pool_bytes() / self._iterations_left()

    def _growth(self) -> Growth:
        loop, rises, trend = self._loop, self._rises, self._trend
        at, of = self._shortening.position_of(loop)
        rate = max(rises.rate if rises.is_sure or not trend.drift.rate else 0, trend.drift.rate)
        where, each = loop.phase.where or "", max(round(rate), 1)
        return Growth(where, loop.unit, each, at, of, self._peak, trend.piling_up)
