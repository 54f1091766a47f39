"""Shortening a script's own `for` loops over a data set."""

import ast
import dis
import itertools
import math
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tfmem.worker.error_boundary import Call
from tfmem.worker.events import Batches
from tfmem.worker.script import batches, source_code
from tfmem.worker.script.branches import BranchWatch
from tfmem.worker.script.environment import in_cluster
from tfmem.worker.script.phases import Phases, Place, place_of_loop
from tfmem.worker.script.sampling import LEAK_STEPS
from tfmem.worker.script.source_code import Branch
from tfmem.worker.script.time_limit import TimeLimit
from tfmem.worker.stack import name_of_line, users_frames

_FEW_STEPS, _REPEAT_STEPS = 6, 2
_UNKNOWN_LENGTH = 10_000  # batches, for weighing growth against the peak
_RESCAN_SECONDS = 0.1
_FOR_ITER = dis.opmap["FOR_ITER"]


@dataclass
class _Loop:
    """A `for` statement at one place, over all its passes."""

    node: ast.For
    branches: list[Branch]
    collects: bool
    passes: int = 0
    grows: bool = False
    scanned: bool = False
    open_passes: weakref.WeakSet["_Pass"] = field(default_factory=weakref.WeakSet)


@dataclass(eq=False)
class _Pass:
    loop: _Loop
    place: Place
    source: Batches
    steps_before: Counter[bool]
    is_zipped: bool = False
    given: int = 0
    live: deque[int] = field(default_factory=lambda: deque(maxlen=4))
    ending: list[Any] | None = None  # the batches that are still to be given, once it is cut
    error: Exception | None = None  # that the data set raises after those


class DatasetLoops:
    def __init__(
        self,
        phases: Phases,
        limit: TimeLimit,
        watch: BranchWatch,
        untraced: batches.Untraced,
        live_and_peak: Callable[[], tuple[int, int]],
    ) -> None:
        self._phases, self._limit, self._watch, self._read = phases, limit, watch, live_and_peak
        self._untraced = untraced
        self._loops: dict[Place, _Loop] = {}
        self.steps = Counter[bool]()  # all that the script has taken, by whether they trained
        self.not_reached: dict[str, None] = {}
        self._passes = weakref.WeakKeyDictionary[Any, _Pass]()  # by iterator
        self._rests = weakref.WeakKeyDictionary[Any, list[Any]]()  # what ends a pass, by data set

    def adopt(self, iterator: Any, source: Batches) -> None:
        """Follows an iterator if a `for` statement made it itself, so no other code will use it."""
        frame = next(users_frames(), None)
        file = frame.f_code.co_filename if frame else ""
        node = frame and source_code.loop_opened_at(file, frame.f_lineno)
        if not node or source_code.hands_batches_on(node):
            return
        place = place_of_loop()
        if place not in self._loops:
            branches = source_code.counted_branches(file, node.body, _index_of(node))
            self._loops[place] = _Loop(node, branches, source_code.collects(file, node))
        loop = self._loops[place]
        this = self._passes[iterator] = _Pass(loop, place, source, self.steps.copy())
        for other in (each for each in loop.open_passes if each.given <= 1):
            other.is_zipped = this.is_zipped = True
        loop.open_passes.add(this)
        self._watch.watch(loop.branches)
        weakref.finalize(this, self._watch.unwatch, loop.branches)

    def next_batch(self, iterator: Any, call: Call) -> Any:
        this = self._passes.get(iterator)
        frame = next(users_frames(), None) if this else None
        if not (this and frame) or frame.f_code.co_code[frame.f_lasti] != _FOR_ITER:
            return call()
        if this.ending is None and self._has_shown_enough(this):
            this.ending = self._cut(this, call)
        if this.ending:
            return this.ending.pop(0)
        this.given += 1
        try:
            return call() if this.ending is None else call.fail(this.error or StopIteration())
        except StopIteration:
            self._on_end(this)
            raise

    def _has_shown_enough(self, this: _Pass) -> bool:
        loop, steps = this.loop, self.steps - this.steps_before
        if not steps or (loop.collects and not steps[True]):
            return False
        live, peak = self._read()
        this.live.append(live)
        rises = [later - earlier for earlier, later in itertools.pairwise(this.live)]
        length = this.source.count
        if len(this.live) == this.live.maxlen:
            rest = length - this.given if length and length < math.inf else _UNKNOWN_LENGTH
            loop.grows = min(rises) * rest > peak / 100
        least = _REPEAT_STEPS if loop.passes else LEAK_STEPS if steps[True] else _FEW_STEPS
        if this.given < least or (length and length <= this.given):
            return False
        hopeless = in_cluster() or self._limit.used > 0.5
        if loop.grows and not (hopeless or length == math.inf):
            return False
        return hopeless or not self._watch.waiting(loop.branches)

    def _cut(self, this: _Pass, call: Call) -> list[Any]:
        """Notes what the rest of a pass would have shown, and returns the batches that show it."""
        loop, source, phase = this.loop, this.source, self._phases.loop_at(this.place)
        phase.shortened = True
        self._watch.skip(loop.branches)
        if loop.grows:
            where = name_of_line(*this.place[0])
            self.not_reached[f"the end of the loop at {where}, in which memory grows"] = None
        if in_cluster() or this.is_zipped or not source.is_on_host:
            phase.batches_seen = this.given if source.can_vary else None
            return []
        if source.data_set not in self._rests:
            thorough = source.can_vary or not loop.scanned
            seconds = self._limit.scan_seconds if thorough else _RESCAN_SECONDS
            rest = map(call.function, itertools.repeat(*call.arguments))
            picks = batches.scan(rest, source, None, seconds, self._untraced)
            if picks.doubt:
                phase.batches_seen = this.given + picks.seen
            if not loop.scanned:
                self._limit.renew()
            firsts = picks.first if picks.vary else picks.first[:1]
            self._rests[source.data_set], loop.scanned = firsts + picks.special, True
            this.error = picks.error
        return list(self._rests[source.data_set])

    def _on_end(self, this: _Pass) -> None:
        loop = this.loop
        loop.passes += 1
        loop.open_passes.discard(this)
        if this.ending is None:  # so what waits only for its index will never run
            own = _index_of(loop.node)
            self._watch.settle([each for each in loop.branches if each.names <= own])


def _index_of(loop: ast.For) -> frozenset[str]:
    """The name under which the loop counts its batches, if it does."""
    counts = source_code.names_in(loop.iter) & {"enumerate", "range", "count"}
    is_pair = counts and isinstance(loop.target, ast.Tuple)
    return source_code.names_in(*getattr(loop.target, "elts", [])[: 1 if is_pair else 0])
