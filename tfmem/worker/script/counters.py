"""Counters: the numbers in a script's state that were seen to move steadily, however spelt."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfmem.worker.script.state import Path, State

_TOLERANCE = 0.1  # between the halves of a long stretch, for what moves only every few steps
_MOST_PADDED, _MOST_PADDED_IF_ENDLESS = 20_000_000, 100_000  # items of a list
_LARGEST_EXPONENT, _MOST_GAINS = 50, 8

Reading = dict[Path, float]


class Rate(NamedTuple):
    step: float  # that is added in an iteration
    factor: float = 1  # or by which it is multiplied, as a rate that decays is


class Counters:
    def __init__(self, state: State, rates: dict[Path, Rate]) -> None:
        """`rates` are those that earlier passes learnt, and are kept up to date."""
        self._state, self._rates = state, rates
        self._readings, self._times = deque[Reading](maxlen=3), deque[float](maxlen=3)
        self._noise: set[Path] | None = None  # the numbers that change all the time, and unsteadily
        self._still: Reading | None = None  # the numbers that stood still at first
        self._has_stirred = False  # one of those
        self._padded: list[tuple[Path, float, int]] = []  # each with its length, and by how much
        self._latest: dict[int, Reading] = {}  # by its iteration
        self._tops: Reading = {}  # the values from which counts have fallen back
        self.seconds_an_iteration = math.inf

    def read(self) -> None:
        self._readings.append({path: number for path, number, _ in self._state.numbers()})
        self._times.append(time.monotonic())
        now, still = self._readings[-1], self._still or {}
        self._has_stirred |= any(now.get(path, value) != value for path, value in still.items())

    def may_steer(self, names: set[str]) -> bool:
        """Whether code with these names in it may act otherwise as the counters move on."""
        self.read()
        return self._has_stirred or any(path[-2] in names for path in self._rates)

    def just_changed(self) -> Reading:
        """The whole numbers, other than counters, that changed between the last two readings."""
        before, now = self._readings[-2], self._readings[-1]
        moving = self._rates.keys() | (self._noise or set())
        return {
            path: value
            for path, value in now.items()
            if isinstance(value, int) and before.get(path, value) != value
            if path[-1] in ("number", "variable") and path not in moving
        }

    def note_resets(self, index: int) -> None:
        """Notes the counts that have just started afresh with a list of tensors, as of a window."""
        before = self._latest.get(index - 1, {})
        self._latest = {index: {path: number for path, number, _ in self._state.numbers()}}
        # Their kind is left out, as an empty list has another than a list of tensors.
        now = {path[:-1]: number for path, number in self._latest[index].items()}
        fallen = {path: top for path, top in before.items() if now.get(path[:-1], top) < top}
        self._tops = {path: top for path, top in self._tops.items() if now.get(path, top) <= top}
        if any(path[-1] == "kept" for path in fallen):
            self._tops |= {path[:-1]: top for path, top in fallen.items()}

    def learn(self, half: int) -> None:
        """Finds the rates from the last three readings, which are `half` iterations apart."""
        first, middle, last = self._readings
        known, self.seconds_an_iteration = (
            dict(self._rates),
            (self._times[2] - self._times[1]) / half,
        )
        self._rates.clear()
        for path in first.keys() & middle.keys() & last.keys():
            if rate := _rate(first[path], middle[path], last[path], half, known.get(path)):
                self._rates[path] = rate
        if self._noise is None:
            numbers = (path for path in last if path[-1] in ("number", "variable"))
            self._still = {p: last[p] for p in numbers if first.get(p) == middle.get(p) == last[p]}
            self._noise = {path for path in self.just_changed() if first.get(path) != middle[path]}

    @property
    def collects(self) -> bool:
        return any(path[-1] in ("length", "kept") for path in self._rates)

    @property
    def keeps_tensors(self) -> bool:
        return any(path[-1] == "kept" and rate.step > 0 for path, rate in self._rates.items())

    @property
    def is_stuck(self) -> bool:
        """Whether one cannot be moved: a dict or an array that grows, or a list that shrinks."""
        return any(
            path[-1] == "size" or (path[-1] in ("length", "kept") and rate.step < 0)
            for path, rate in self._rates.items()
        )

    def to_milestones(self, index: int) -> Iterator[int]:
        """The iterations until a count of them comes to a key of a table, such as a schedule."""
        now = self._readings[-1]
        own = (
            now[p]
            for p, rate in self._rates.items()
            if rate == (1, 1) and p[-1] == "number" and p in now
        )
        for key, count in itertools.product(self._state.milestones(), {index, *own}):
            if key >= count:
                yield int(key - count)

    def share_kept(self) -> float:
        """How much of its padding a list of tensors still has, which a bounded one has shed."""
        if not self._padded:
            return 1
        now = {path: number for path, number, _ in self._state.numbers()}
        shares = [(now.get(path, 0) - before) / count for path, before, count in self._padded]
        return min(max(0, *shares), 1)

    def gains(self) -> Iterator[tuple[list[Any], float]]:
        """The latest items of each list or dict that grows, and how many it gains an iteration."""
        for path, _, cell in self._state.numbers():
            step = self._rates[path].step if path in self._rates else 0
            if step > 0 and (path[-1] == "kept" or isinstance(cell.value, dict)):
                items = cell.value.values() if path[-1] == "size" else cell.value
                count = min(math.ceil(step), _MOST_GAINS) + 1
                yield list(itertools.islice(reversed(items), count)), step

    def move(self, iterations: int, is_endless: bool) -> None:
        """Moves them on. A list is padded with its last item, as later code may need its length."""
        self._padded = []
        for path, number, cell in list(self._state.numbers()):
            if (rate := self._rates.get(path)) is None:
                continue
            change, kind = rate.step * iterations, path[-1]
            # A count that starts afresh at some value must not pass it, as `==` may test for it.
            most = max(self._tops.get(path[:-1], math.inf) - number, 0)
            if kind in ("length", "kept") and change >= 1 and cell.value:
                count = min(round(change), _MOST_PADDED_IF_ENDLESS if is_endless else _MOST_PADDED)
                cell.value.extend(itertools.repeat(cell.value[-1], int(min(count, most))))
                self._padded += [(path, number, count)] if kind == "kept" else []
            elif kind in ("number", "variable"):
                change = min(change, most)
                moved = number + (round(change) if isinstance(number, int) else change)
                if rate.factor != 1:
                    moved *= math.exp(min(math.log(rate.factor) * iterations, _LARGEST_EXPONENT))
                if kind == "variable":
                    (getattr(cell.value, "assign", None) or cell.value.data.fill_)(moved)
                elif cell.put:
                    cell.put(moved)


def _rate(a: float, b: float, c: float, half: int, known: Rate | None) -> Rate | None:
    is_whole = isinstance(c, int)
    if b != a and math.isclose(b - a, c - b, rel_tol=_TOLERANCE if half > 1 and is_whole else 1e-6):
        return Rate((c - a) / (2 * half))
    if not is_whole and a != b and a * b > 0 and math.isclose(b / a, c / b):
        return Rate(0, (b / a) ** (1 / half))
    # What moves only every few iterations does not show over two, so it keeps its known rate.
    is_kept = known and half == 1 and (a != c or 0 < abs(known.step) < 1)
    return known if known and is_kept and (c - a) * known.step >= 0 else None
