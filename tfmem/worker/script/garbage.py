"""Tensors that a loop leaves in reference cycles, where only Python's collector frees them.

tfmem's own objects set the collector off sooner, and a shortened loop ends before the pile is at
its highest. So the run shows how much each iteration leaves, but not how much can be waiting.
"""

import gc
import inspect
import math
import statistics
import time
from collections.abc import Callable

from tfmem.capture.scripts import Garbage, Growth, ScriptFacts
from tfmem.units import KIB

_LEAST_CHANGE, _FEWEST_RISES, _LATEST_FIRST_TRY = 16 * KIB, 3, 8
_HITS, _MOST_MISSES = 2, 4  # as what the first collection frees may date from before the loop
SETTLING = 0.01  # seconds, for what the framework's own threads are about to free
# Python waits for this many new objects before it collects, and a cycle is at least one of them.
_LONGEST_WAIT = gc.get_threshold()[0]

WHOLE = 2  # the generation whose collection goes through every object
collect = inspect.unwrap(gc.collect)  # which is not taken for a call of the script's own


class GarbageTest:
    """Where live memory goes up and down in a loop, tries whether collecting brings it down."""

    def __init__(self) -> None:
        self._live = self._iterations = self._falls = 0
        self._rises = list[int]()
        self._hits = self._misses = self._tried_at = self._risen_at = 0

    def begin_pass(self, live: int) -> None:
        """What comes between two passes may be the garbage of an outer loop."""
        self._live = live
        if self._hits < _HITS:
            self._hits, self._misses = 0, self._misses + self._hits

    def is_passed(self, live: int, read_live: Callable[[], int]) -> bool:
        """Is called after each iteration, and is true once at most."""
        change, self._live = live - self._live, live
        self._iterations += 1
        self._falls += change < -_LEAST_CHANGE
        if self._hits == _HITS or self._misses >= _MOST_MISSES:
            return False
        if change > _LEAST_CHANGE:
            self._rises.append(change)
            self._risen_at = self._iterations
        # What one iteration made is often held until the next has replaced it.
        if not self._is_due or self._iterations < self._tried_at + 2:
            return False
        time.sleep(SETTLING)
        before, self._tried_at = read_live(), self._iterations
        # A whole collection is slow, and frees old things that a real run might still hold.
        collect(WHOLE if self._hits or len(self._rises) > 2 * self._falls else 1)
        self._live = read_live()
        is_hit = before - self._live > self.usual_rise / 2
        self._hits, self._misses = self._hits + is_hit, self._misses + (not is_hit)
        return self._hits == _HITS

    @property
    def _is_due(self) -> bool:
        if not self._falls or self._risen_at <= self._tried_at:
            return False
        # Live memory can stay level for long, while each collection is followed by new garbage.
        is_overdue = not self._tried_at and self._iterations >= _LATEST_FIRST_TRY
        is_rising = self._risen_at == self._iterations and len(self._rises) >= _FEWEST_RISES
        return bool(self._hits) or is_overdue or is_rising

    @property
    def usual_rise(self) -> int:
        return statistics.median_low(self._rises)


def note_garbage(facts: ScriptFacts, loop: Growth, bytes_each: int) -> None:
    """Keeps the loop that could leave the most."""
    waiting = int(min(loop.of or math.inf, _LONGEST_WAIT))
    found = Garbage(loop.where, bytes_each, waiting)
    if not facts.garbage or found.most_bytes > facts.garbage.most_bytes:
        facts.garbage = found
