"""The shapes that the steps of a loop are given, which may change in ways that its items hide."""

import re
from dataclasses import dataclass, field

Shapes = frozenset[tuple[str, ...]]  # of one iteration: for each step, those of its inputs

_FEW = 4
_RISES = 3  # with no fall between them, which show that an input grows


@dataclass
class KnownShapes:
    """What all the passes through one loop have been given."""

    seen: set[tuple[str, ...]] = field(default_factory=set)
    run_whole: dict[Shapes, int] = field(default_factory=dict)  # iterations, by a growing start
    pause: int = -1  # the most iterations that a growing input has stood still, if one has grown


class PassShapes:
    def __init__(self, known: KnownShapes) -> None:
        self._known = known
        self.given: set[tuple[str, ...]] = set()  # in this iteration
        self._first: Shapes = frozenset()
        self._ran = self._new = self._size = self._rises = 0
        self._still = self._pause = 0  # iterations since the last rise, and the most between two
        self._has_fallen = False

    def end_iteration(self, has_jumped: bool) -> bool:
        """Returns whether it had a shape that the loop has never had."""
        shapes, self.given, known = frozenset(self.given), set(), self._known
        is_new = not shapes <= known.seen
        known.seen |= shapes
        size = sum(map(int, re.findall(r"\d+", str(shapes))))
        if 0 < self._size < size:
            self._rises, self._pause = self._rises + 1, max(self._pause, self._still)
            self._still = 0
        elif 0 < self._size == size and not has_jumped:
            self._still += 1
        else:
            self._rises = self._still = self._pause = 0
            self._has_fallen |= self._size > 0
        self._first, self._size = self._first or shapes, size
        self._ran, self._new = self._ran + bool(shapes), self._new + is_new
        if self.grow and not has_jumped:
            known.pause = max(known.pause, self._pause)
            known.run_whole[self._first] = max(known.run_whole.get(self._first, 0), self._ran)
        return is_new

    @property
    def grow(self) -> bool:
        """As the text that is being generated does. A jump would leave it short."""
        return self._rises >= _RISES and self._still <= self._pause

    @property
    def may_grow(self) -> bool:
        """Whether it is too early to tell, as they have only risen, or grew in an earlier pass."""
        is_as_before = not self._has_fallen and self._still <= self._known.pause
        return self._rises < _RISES and (is_as_before or 0 < self._rises == self._ran - 1)

    def may_be_missed(self, jumps: int, length: float) -> bool:
        """Whether the rest of a pass of this length may have shapes that no pass has had."""
        is_longer = self.grow and length > self._known.run_whole.get(self._first, 0)
        return is_longer or self._new > _FEW + 2 * jumps
