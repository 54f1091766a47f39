"""Memory that grows from one iteration to the next, and what the skipped ones would have added."""

import itertools
import statistics
from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from tfmem.capture.scripts import Growth, ScriptFacts
from tfmem.units import KIB

SLIGHT = KIB  # an iteration, which is a few scalars

_SURE = 9  # rises, which is more than a warm-up or the batches in flight make
_LONGEST_WAIT = 32  # iterations


class Rises:
    """The iterations at which live memory was higher than ever before in a pass."""

    def __init__(self) -> None:
        self._points = deque[tuple[int, int]](maxlen=_SURE)
        self._index = self.lowest = 0

    def add(self, index: int, live: int) -> None:
        self._index, self.lowest = index, self.lowest or live
        if not self._points or live > self._points[-1][1]:
            self._points.append((index, live))

    @property
    def _gap(self) -> float:
        """The iterations from one rise to the next, lately."""
        gaps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(self._points)]
        short = [gap for gap in gaps if gap <= _LONGEST_WAIT]
        return statistics.mean(short) if gaps[-1] <= _LONGEST_WAIT else gaps[-1]

    @property
    def rate(self) -> float:
        """Bytes an iteration, which is 0 once the next rise is overdue."""
        if len(self._points) < 2 or self._index - self._points[-1][0] >= 2 * self._gap:
            return 0
        (first, low), (last, high) = self._points[0], self._points[-1]
        return (high - low) / (last - first)

    @property
    def is_sure(self) -> bool:
        return len(self._points) == _SURE and self.rate > 0

    @property
    def is_slight(self) -> bool:
        if not self.rate:
            return True
        (before, low), (last, high) = self._points[-2], self._points[-1]
        return (high - low) / (last - before) <= SLIGHT

    @property
    def is_worth_waiting_for(self) -> bool:
        """Whether only running on can tell a leak from growth that levels off."""
        return not self.is_slight and self._gap <= _LONGEST_WAIT


class _Carried(NamedTuple):
    bytes: int
    floor: int  # live memory below this shows that the script has let go of them


class Ledger:
    """Keeps the bytes that would be live had no iteration been skipped, and the facts on them."""

    def __init__(self, facts: ScriptFacts) -> None:
        self._facts, self._carried = facts, list[_Carried]()
        self._owner: object = None  # the loop that the facts are about

    def unseen_beside(self, live: int) -> int:
        self._carried = [each for each in self._carried if live >= each.floor]
        return sum(each.bytes for each in self._carried)

    def note(self, owner: object, growth: Growth | None) -> None:
        """Notes how a loop grows, or that it does not. Once growth is carried, its start stays."""
        known = self._facts.growth
        if known is None or (owner is self._owner and not known.carried_bytes):
            self._facts.growth, self._owner = growth, owner

    def carry(self, growth: Growth, size: int, live: int, lowest: int) -> None:
        self._carried.append(_Carried(size, (live + min(lowest, live)) // 2))
        known, total = self._facts.growth, self.unseen_beside(live)
        if known is None or not known.carried_bytes or growth.bytes_each > known.bytes_each:
            known = replace(growth, carried_bytes=known.carried_bytes if known else 0)
        self._facts.growth = replace(known, carried_bytes=max(known.carried_bytes, total))
