"""Picking the batches of a data set that decide its memory: the first, the largest and the last."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from tfmem.worker.events import Batches

Untraced = Callable[[], AbstractContextManager[None]]  # as the profiler records every element

_FIRST = 4
_MOST_LARGEST = 6
SECONDS_FOR_THE_LAST = 2.0  # where only the last batch is likely to differ


@dataclass
class Picks:
    first: list[Any] = field(default_factory=list)
    special: list[Any] = field(default_factory=list)  # the largest, then the last if it differs
    seen: int = 0
    ended: bool = False  # all were seen
    shapes: int = 0  # how many different ones there were
    vary: bool = False  # in more than the last batch's size, or may do so
    error: Exception | None = None  # of the script's own pipeline, which ended the search

    @property
    def doubt(self) -> int | None:
        """How many were seen, if a larger one may lie among the rest."""
        return self.seen if self.vary and not self.ended else None

    def arranged(self, count: int) -> list[Any]:
        ordinary = max(count - len(self.special), len(self.first))
        return [*itertools.islice(itertools.cycle(self.first), ordinary), *self.special]


def figures_of(parts: list[tuple[int, int]]) -> tuple[int, ...]:
    """Figures that a batch's memory may follow."""
    # Attention grows with the square of a row, whose length may trade against the batch's.
    return (sum(total for total, _ in parts), sum(map(math.prod, parts)), *itertools.chain(*parts))


def scan(
    batches: Iterable[Any], source: Batches, most: int | None, seconds: float, untraced: Untraced
) -> Picks:
    """Looks at up to `most` batches that come from a source, for up to about `seconds`."""
    with nullcontext() if most == 1 or source.is_fixed else untraced():
        return _scan(batches, source, most, seconds)


def _scan(batches: Iterable[Any], source: Batches, most: int | None, seconds: float) -> Picks:
    picks = Picks(vary=bool(source.can_vary))
    largest: dict[int, tuple[tuple[int, ...], Any]] = {}  # by each of the figures
    kept: dict[tuple[int, ...], Any] = {}
    latest: tuple[tuple[int, ...], Any] | None = None
    odd = latest
    distinct, rows, started = set(), set(), 0.0
    for batch in itertools.islice(_until_an_error(batches, picks), most):
        parts, picks.seen = source.sizes(batch), picks.seen + 1
        distinct.add(sizes := figures_of(parts))
        rows.add(tuple(row for _, row in parts))
        picks.shapes = len(distinct)
        picks.vary |= picks.shapes > 2 or len(rows) > 1  # more than a whole batch and a short one
        latest = sizes, batch
        if len(picks.first) < _FIRST and (picks.vary or not kept or sizes in kept):
            picks.first.append(batch)
            kept[sizes], started = batch, time.monotonic()  # filling a buffer may have been slow
        odd = odd if sizes in kept else latest
        for index, size in enumerate(sizes):
            if index not in largest or size > largest[index][0][index]:
                largest[index] = latest
        may_vary = picks.vary or source.can_vary is None
        allowed = seconds if may_vary else min(seconds, SECONDS_FOR_THE_LAST)
        out_of_time = source.is_fixed or time.monotonic() - started > allowed
        if picks.seen >= _FIRST and out_of_time and picks.seen != most:
            break
    else:
        picks.ended = True
    special = {sizes: batch for sizes, batch in largest.values() if sizes not in kept}
    special = dict(itertools.islice(special.items(), _MOST_LARGEST))
    if odd and not picks.vary:  # the short batch of a data set that repeats
        special[odd[0]] = odd[1]
    if picks.ended and latest and latest[0] not in kept:
        special[latest[0]] = latest[1]
    picks.special = list(special.values())
    return picks


def _until_an_error(batches: Iterable[Any], picks: Picks) -> Iterator[Any]:
    try:
        yield from batches
    except Exception as error:
        picks.error = error
