"""Memory that grows from one iteration to the next, and what the skipped ones would have added."""

import itertools
import statistics
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from tfmem.capture.scripts import Growth, ScriptFacts
from tfmem.structs import replace
from tfmem.units import KIB, MIB
from tfmem.worker.events import Watcher

SURE = 9  # rises, which is more than a warm-up or the batches in flight make
LONGEST_WAIT = 32  # iterations
_ROOM_TO_HOLD = 0.9  # of the pool, beyond which the gaps in it might refuse an array
_SMALLEST_PART, _LARGEST_PART, _MOST_PARTS = 16 * KIB, 64 * MIB, 32

# What shows that the script has let go of what it had kept: one of those tensors being freed, or
# failing that, live memory that falls below a floor.
Sign = weakref.ref[Any] | float


class Rises:
    """The iterations at which live memory was higher than ever before in a pass."""

    def __init__(self) -> None:
        self._points = deque[tuple[int, int]](maxlen=SURE)
        self._start: tuple[int, int] | None = None  # of the growth, as slack blurs a few rises
        self._index = 0

    def add(self, index: int, live: int) -> None:
        self._index = index
        if not self._points or live > self._points[-1][1]:
            if len(self._points) > 1 and not self.rate:  # so this growth is another
                self._points.clear()
            self._points.append((index, live))
        self._start = (self._start or self._points[1]) if self.is_sure else None

    @property
    def _gap(self) -> float:
        """The iterations from one rise to the next, lately."""
        gaps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(self._points)]
        short = [gap for gap in gaps if gap <= LONGEST_WAIT]
        return statistics.mean(short) if gaps[-1] <= LONGEST_WAIT else gaps[-1]

    @property
    def rate(self) -> float:
        """Bytes an iteration, which is 0 once the next rise is overdue."""
        if len(self._points) < 2 or self._index - self._points[-1][0] >= 2 * self._gap:
            return 0
        pairs = itertools.pairwise(self._points)
        slopes = sorted((high - low) / (last - first) for (first, low), (last, high) in pairs)
        if slopes[0] == slopes[len(slopes) // 3] > slopes[-1] / 2:
            return slopes[0]  # as the rest have only been given slack
        (first, low), (last, high) = self._start or self._points[0], self._points[-1]
        return (high - low) / (last - first)

    def over(self, iterations: int) -> float:
        """The bytes of the rises that fall within the next so many iterations."""
        since = self._index - self._points[-1][0]
        return ((since + iterations) // self._gap - since // self._gap) * self._gap * self.rate

    def is_explained_by(self, rate: float, swing: int) -> bool:
        """Whether most rises are no steeper than this, and the rest add up to one swing or less."""
        pairs = itertools.pairwise(self._points)
        extra = [high - low - rate * (last - first) for (first, low), (last, high) in pairs]
        return statistics.median_low(extra) <= 0 and sum(extra) <= swing

    @property
    def is_sure(self) -> bool:
        return len(self._points) == SURE and self.rate > 0

    @property
    def steepness(self) -> float:
        """Its rate or that of its latest rise, which is the first to show growth that has begun."""
        if not self.rate:
            return 0
        (before, low), (last, high) = self._points[-2], self._points[-1]
        return max(self.rate, (high - low) / (last - before))

    @property
    def is_frequent(self) -> bool:
        """Whether its rises come often enough to be waited for."""
        return self.rate > 0 and self._gap <= LONGEST_WAIT


class _Carried(NamedTuple):
    bytes: int
    taken: int  # on the card, with slack
    sign: Sign
    arrays: list[object]  # that stand in for them on the card, or none if they would not fit

    def is_kept(self, live: int) -> bool:
        return self.sign() is not None if callable(self.sign) else live >= self.sign


def _hold(size: int, watcher: Watcher) -> tuple[int, list[object]]:
    """Takes about this many bytes of the card, and returns how many, with what holds them.

    No part is over half of what is left, since the allocator may give up to twice as much.
    """
    before, taken, arrays = max(watcher.backend.live_and_peak()[0]), 0, list[object]()
    while taken < size and len(arrays) < _MOST_PARTS + size // _LARGEST_PART:
        arrays.append(watcher.hold(min(max((size - taken) // 2, _SMALLEST_PART), _LARGEST_PART)))
        taken = max(watcher.backend.live_and_peak()[0]) - before
    return taken, arrays


class Ledger:
    """Adds the bytes that would be live had no iteration been skipped, and keeps the facts.

    Where they fit they are really taken, so that the peak and all that follows are measured.
    """

    def __init__(self, facts: ScriptFacts, pool_bytes: Callable[[], int]) -> None:
        self.pool_bytes, self._lowest = pool_bytes, dict[object, int]()
        self._facts, self._carried = facts, list[_Carried]()
        self._owner: object = None  # the loop that the facts are about

    def settle(self, live: int) -> tuple[int, int]:
        """Drops what the script has let go of. It returns its own live bytes, and those added."""
        own = live - self.taken
        self._carried = [each for each in self._carried if each.is_kept(own)]
        self._lowest = {owner: min(low, own) for owner, low in list(self._lowest.items())}
        return own, sum(each.bytes for each in self._carried)

    def take_lowest(self, owner: object, live: int) -> int:
        """The least of its own that the script has held since this loop last asked."""
        low, self._lowest[owner] = self._lowest.get(owner, live), live
        return low

    @property
    def latest_sign(self) -> Sign | None:
        return self._carried[-1].sign if self._carried else None

    @property
    def is_idle(self) -> bool:
        return not self._lowest

    @property
    def taken(self) -> int:
        return sum(each.taken for each in self._carried)

    @property
    def unheld(self) -> int:
        return sum(each.bytes for each in self._carried if not each.arrays)

    def note(self, owner: object, growth: Growth | None) -> None:
        """Notes how a loop grows, or that it does not. Once growth is carried, its start stays."""
        known = self._facts.growth
        if known is None or (owner is self._owner and not known.carried_bytes):
            self._facts.growth, self._owner = growth, owner

    def carry(self, growth: Growth, size: int, sign: Sign, watcher: Watcher, ends: bool) -> None:
        """`ends` says that the growth or its loop has a known end, so that a peak can be given."""
        room = self.pool_bytes() * _ROOM_TO_HOLD
        is_held = ends and growth.peak_bytes + self.unheld + size < room
        known = self._facts.growth or growth
        if is_held and self.unheld:  # which was carried before any end was in sight
            size, self._carried = (
                size + self.unheld,
                [each for each in self._carried if each.arrays],
            )
            known = replace(known, unheld_bytes=0) if known.where == growth.where else known
        if not (self.unheld or known.unheld_bytes):
            known = replace(growth, carried_bytes=known.carried_bytes)
        taken, arrays = _hold(size, watcher) if is_held else (0, [])
        self._carried.append(_Carried(size, taken, sign, arrays))
        self._facts.growth = replace(
            known,
            carried_bytes=max(known.carried_bytes, sum(each.bytes for each in self._carried)),
            unheld_bytes=max(known.unheld_bytes, self.unheld),
        )
