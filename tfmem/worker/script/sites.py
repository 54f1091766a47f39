"""What the probes do. Until a script takes a step on the card, that is next to nothing."""

import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tfmem.worker.error_boundary import guarded
from tfmem.worker.script.conditions import Condition

if TYPE_CHECKING:
    from tfmem.worker.script.shortening import Shortening


class _Thread(threading.local):
    steps = 0


thread = _Thread()
shortening: "Shortening | None" = None  # of the backend that last took a step


class ForSite:
    def __init__(self, file: str, line: int, assigns: frozenset[str]) -> None:
        self.file, self.line, self.assigns = file, line, assigns
        self._steps_before = 0

    @property
    def has_stepped(self) -> bool:
        """In its latest pass."""
        return thread.steps != self._steps_before

    def __call__(self, iterable: Any) -> Iterator[Any]:
        self._steps_before = thread.steps
        return self._items(iter(iterable), thread.steps)

    def _items(self, items: Iterator[Any], steps: int) -> Iterator[Any]:
        """No item is kept in a variable here, where it would outlive the script's own."""
        taken, loop = 0, None
        try:
            while thread.steps == steps:
                yield next(items)
                taken += 1
            loop = shortening and shortening.open_own_loop(self, items, taken)
            items = loop.feed if loop and loop.feed else items
            while not (loop and loop.is_over()):
                yield next(items)
                if loop:
                    loop.index += 1
        except StopIteration:
            return
        finally:
            if loop:
                guarded(loop.close, "loop")()


class NextSite:
    """A call of `next`, which feeds whichever loop it is in."""

    def __init__(self) -> None:
        self.source, self.calls = 0, 0

    def __call__(self, iterator: Any) -> Any:
        if id(iterator) != self.source:
            self.source, self.calls = id(iterator), 0
        self.calls += 1
        return (shortening and shortening.feed_for(self, iterator)) or iterator


def answer(condition: Condition, value: Any) -> Any:
    """What the script is to take a condition's value to be."""
    try:
        chosen = None
        if shortening and (condition.is_open or condition.read_at != shortening.iterations):
            chosen = shortening.decide(condition, value, sys._getframe(3))
    finally:
        condition.recorded.clear()
    if chosen is None:
        chosen = value if condition.is_kept else bool(value)
    if not condition.is_kept or isinstance(chosen, bool):
        condition.taken[chosen] += 1
    return chosen
