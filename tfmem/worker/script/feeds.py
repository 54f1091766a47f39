"""A loop's source of items, from which a stretch can be left out.

What is left out is looked at for as long as there is time, and the skip ends at any item that is
larger than all before it. After that the source stays where it is, and only the count moves on.
"""

import contextlib
import itertools
import numbers
import operator
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, cast

from tfmem.keras_arguments import flatten
from tfmem.worker.events import Batches, Watcher
from tfmem.worker.script.batches import SECONDS_FOR_THE_LAST, Untraced, figures_of
from tfmem.worker.script.padding import padding

_LOOKS_WHILE_TRACED = 200
_SECONDS_FOR_A_LATER_PASS = 0.05
_COUNTING = (type(iter(range(0))), type(iter(range(2**64))), itertools.count)

data_sets = weakref.WeakKeyDictionary[Any, Batches]()  # by iterator, as a backend has told of them


@dataclass
class Seen:
    """What is known of the items that have come at one place, over all its passes."""

    largest: list[float] = field(default_factory=list)  # by each of their figures
    rows: set[tuple[int, ...]] = field(default_factory=set)
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    records: int = 0  # items that were larger than all before
    looked: float = 0  # seconds, since there was last a reason to look
    has_ended: bool = False  # since then
    length: int | None = None  # of a pass that was seen to end
    short: tuple[int, Any] | None = None  # such a length, and the short batch at its end
    is_opaque: bool = False  # an item was not arrays, numbers or text, and so cannot be compared

    def look_again(self) -> None:
        self.looked, self.has_ended = 0, False

    @property
    def varies(self) -> bool:
        """In more than the size of a last batch."""
        return len(self.rows) > 1 or len(self.shapes) > 2


def _parts(iterator: Any) -> list[Any]:
    """The iterators or the sequence that one of Python's own takes from."""
    if isinstance(iterator, GeneratorType):
        frame = iterator.gi_frame if iterator.__name__ == "__iter__" else None
        own = frame.f_locals.get("self") if frame else None
        return [own] if isinstance(own, Sized) else []
    if isinstance(iterator, enumerate | zip) or type(iterator).__name__ == "iterator":
        return [each for each in iterator.__reduce__()[1] if not isinstance(each, int)]
    return []


def _length(source: Any, taken: int) -> float | None:
    """How many items it has in all, of which some have been taken."""
    if isinstance(source, itertools.count | itertools.cycle):
        return float("inf")
    if batches := _data_set(source):
        return batches.count
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if isinstance(source, itertools.islice):
            inner, *bounds = cast(Any, source.__reduce__()[1])
            rest = len(range(*bounds))
            return min(taken + rest, _length(inner, taken) or float("inf"))
        if isinstance(source, Sized):
            return len(source)
    if parts := _parts(source):
        lengths = [_length(each, taken) for each in parts]
        known = min((each for each in lengths if each is not None), default=None)
        return None if None in lengths and known == float("inf") else known
    rest = operator.length_hint(source, -1)
    return taken + rest if rest >= 0 else None


def _data_set(source: Any) -> Batches | None:
    try:
        return data_sets.get(source)
    except TypeError:  # it cannot be a weak key, so it is not there
        return None


def _sources(iterator: Any) -> list[Any]:
    parts = _parts(iterator) if isinstance(iterator, enumerate | zip) else []
    return [inner for each in parts for inner in _sources(each)] or [iterator]


def _counts(item: Any) -> list[int]:
    """The whole numbers that stand beside a batch, as `enumerate` puts them."""
    if type(item) is tuple:
        return [count for each in item for count in _counts(each)]
    return [int(item)] if isinstance(item, numbers.Integral) else []


def _shifted(item: Any, changes: Iterator[int]) -> Any:
    if type(item) is tuple:
        return tuple(_shifted(each, changes) for each in item)
    change = next(changes, 0) if isinstance(item, numbers.Integral) else 0
    return item + change if change else item


class Feed:
    def __init__(
        self, iterator: Any, seen: Seen, watcher: Watcher, taken: int, of: Batches | None = None
    ) -> None:
        self.iterator, self.seen, self._watcher, self.position = iterator, seen, watcher, taken
        self.length = (of.count if of else _length(iterator, taken)) or seen.length
        others = [] if of else [e for e in _sources(iterator) if not isinstance(e, _COUNTING)]
        declared = [of] if of else list(map(_data_set, others))
        self.only_counts = not declared
        self.can_vary = any(each and each.can_vary for each in declared)
        self.is_fixed = all(each and each.is_fixed for each in declared)
        self.is_declared = all(each and each.can_vary is not None for each in declared)
        self.is_on_host = all(each.is_on_host for each in declared if each)
        self.ends_the_loop = True  # when its length is reached, though the source has more
        self.last_of: Callable[[Any], Any] | None = None  # makes the short batch from a whole one
        self.steps = Counter[bool]()  # that the script has taken, by whether they trained
        self.behind = 0  # how many items were skipped and not taken from the source
        self._held: list[Any] = []
        self._error: Exception | None = None
        self._counts: list[int] = []
        self._steps: list[int | None] = []  # of each count, or None if it is not steady
        self._lock = threading.RLock()  # as a framework may take items in a thread of its own

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        with self._lock:
            if self.behind and self.ends_the_loop and self.position == self.length:
                raise StopIteration
            item = self._held.pop() if self._held else self._fetch()
            self.position += 1
            self.seen.has_ended |= self.position == self.length and not self.behind
            if self.behind and self.position == self.length:
                item = self._as_the_last(item)
            return item

    def _as_the_last(self, item: Any) -> Any:
        if self.seen.short and self.seen.short[0] == self.length:
            return self.seen.short[1]
        return self.last_of(item) if self.last_of else item

    def _fetch(self) -> Any:
        if error := self._error:
            self._error = None
            raise error
        trained = self.steps[True]
        try:
            item = next(self.iterator)
        except StopIteration:
            self.seen.has_ended |= not self.behind
            self.seen.length = self.length = self.position + len(self._held)
            raise
        self.seen.is_opaque |= self.steps[True] != trained  # so it is the training itself
        self._note_counts(_counts(item))
        if self.behind:
            item = _shifted(item, ((step or 0) * self.behind for step in self._steps))
        if not self.only_counts:
            self._note_sizes(item)
            padding.look_at(item)
        return item

    def _note_counts(self, counts: list[int]) -> None:
        steps = [now - before for before, now in zip(self._counts, counts, strict=False)]
        pairs = itertools.zip_longest(steps, self._steps or steps)
        self._counts, self._steps = counts, [a if a == b else None for a, b in pairs]

    def _note_sizes(self, item: Any) -> None:
        seen, parts, others = self.seen, [], list[float]()
        leaves = flatten(item)
        for leaf in leaves:
            if isinstance(leaf, str | bytes):
                others.append(len(leaf))
            elif not (leaf is None or isinstance(leaf, numbers.Number)):
                sizes = self._watcher.sizes(leaf)
                seen.is_opaque |= not sizes
                parts += sizes
        wayward = [c for c, step in zip(self._counts, self._steps, strict=False) if step is None]
        shape = figures_of(parts)
        figures = [*shape, len(leaves), sum(others), max(wayward, default=0)]
        pairs = list(itertools.zip_longest(figures, seen.largest, fillvalue=0))
        if any(now > most for now, most in pairs):
            seen.largest, seen.records = list(map(max, pairs)), seen.records + 1
            if seen.has_ended:  # so it is no longer the data that was looked through
                seen.look_again()
        is_last = self.position + len(self._held) + 1 == self.length
        if is_last and not self.behind and shape not in seen.shapes:
            seen.short = self.position + len(self._held) + 1, item
        seen.rows.add(tuple(row for _, row in parts))
        seen.shapes.add(shape)

    def seconds_to_look(self, most: float, is_needed_whole: bool) -> float:
        """How long its items may be looked at in all, of which `most` is the limit."""
        seen, may_vary = self.seen, self.can_vary or self.seen.varies
        if self.only_counts or not self.is_on_host or (self.is_fixed and self.length):
            return 0
        if seen.has_ended:
            return seen.looked + _SECONDS_FOR_A_LATER_PASS * may_vary
        is_plain = self.is_declared and not (may_vary or is_needed_whole)
        return min(most, SECONDS_FOR_THE_LAST) if is_plain else most

    def skip(self, count: int, seconds: float, untraced: Untraced) -> int:
        """Leaves out up to this many items, but never the last, and returns how many it did."""
        with self._lock:
            start = self.position
            if self.length is not None and self.ends_the_loop:
                count = int(min(count, self.length - start - 1))
            if count <= 0 or self._held or self._error:
                return 0
            if self.behind or self._look(start + count, seconds, untraced):
                self.behind += start + count - self.position
                self.position = start + count
            return self.position - start

    def _look(self, stop: int, seconds: float, untraced: Untraced) -> bool:
        """Looks at the items before a position, and returns whether it has run out of time."""
        seen, start, records = self.seen, self.position, self.seen.records
        with contextlib.ExitStack() as stack:
            while self.position + len(self._held) <= stop:
                if self.position - start == _LOOKS_WHILE_TRACED:
                    stack.enter_context(untraced())
                if seen.looked >= seconds:
                    self.position, self._held = self.position + len(self._held), []
                    return self.position <= stop
                began = time.monotonic()
                try:
                    item = self._fetch()
                except Exception as error:  # the script's own, which it gets after the item before
                    self._error = error
                    return False
                finally:
                    seen.looked += time.monotonic() - began
                self.position, self._held = self.position + len(self._held), [item]
                if seen.records != records:
                    break
        return False

    @property
    def names(self) -> set[str]:
        """Those that the code of its generators reads from outside."""
        codes = (getattr(each, "gi_code", None) for each in _sources(self.iterator))
        return {
            name
            for code in filter(None, codes)
            for name in (*code.co_names, *code.co_freevars, *code.co_consts)
            if isinstance(name, str)
        }

    @property
    def doubt(self) -> int | None:
        """How many items were seen, if a larger one may lie among the rest."""
        may_vary = self.can_vary or self.seen.varies
        is_unseen = self.behind and may_vary and not self.seen.has_ended
        return self.position - self.behind if is_unseen else None
