"""Working out at which iteration of a loop a condition will next go one way."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from tfmem.worker.script.conditions import Condition, Unread, supposing

_MOST_TRIED = 6_000_000  # iterations in one search, which takes about a second
_MOST_MISSES = 3
_ERRATIC = math.nan


class UnforeseeableError(Exception):
    """A term of the condition moves, and not as a counter does."""


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _rate(points: list[tuple[int, Any]]) -> float:
    """How much a term rises in an iteration."""
    points = [each for each in points if not isinstance(each[1], Unread)]
    if all(value == points[0][1] for _, value in points):
        return 0
    if not all(_is_number(value) for _, value in points):
        return _ERRATIC
    rates = [(b - a) / (j - i) for (i, a), (j, b) in itertools.pairwise(points)]
    return rates[-1] if math.isclose(rates[0], rates[-1]) else _ERRATIC


class Forecast:
    """Of one condition in one pass through a loop, from its first reading in each iteration."""

    def __init__(self, condition: Condition, is_in_the_data: bool) -> None:
        self.condition, self.is_in_the_data = condition, is_in_the_data
        self._readings = deque[tuple[int, tuple[Any, ...]]](maxlen=3)
        self.period = self.misses = 0
        self.inner: Forecast | None = None  # in a loop within this one
        self.iterations = 1  # that the pass has come to

    def add(self, index: int, values: tuple[Any, ...], landed_at: int) -> None:
        if self._readings and self._readings[-1][0] == index:
            return
        has_jumped = len(self._readings) > 1 and self._readings[-1][0] < landed_at
        self.period = math.gcd(self.period, index - self._readings[-1][0] if self._readings else 0)
        self._readings.append((index, values))
        if has_jumped and not self.is_in_the_data and any(map(math.isnan, self._rates())):
            self.condition.is_in_doubt = True  # so the forecast for what was skipped was wrong

    def _rates(self) -> list[float]:
        indexes, rows = zip(*self._readings, strict=True)
        columns = zip(*rows, strict=True)
        rates = (_rate(list(zip(indexes, column, strict=True))) for column in columns)
        # A shape that comes and goes is a batch's, and the largest batch is run in any case.
        pairs = zip(self.condition.terms, rates, strict=True)
        return [0 if term.name == "shape" and math.isnan(rate) else rate for term, rate in pairs]

    def _steps(self) -> list[Any]:
        """How much each term of the test rises from one reading to the next."""
        terms, values, rates = self.condition.terms, self._readings[-1][1], self._rates()
        followed = {t.within for t, v in zip(terms, values, strict=True) if v is Unread.FUNCTION}
        for term, rate in zip(terms, rates, strict=True):
            if term.within is None:
                is_known = not math.isnan(rate)
            else:  # a call that is given a counter and stands still may move at any time
                is_idle = not rates[term.within] and values[term.within] is not Unread.RESULT
                is_known = not (rate and not math.isnan(rate) and is_idle)
                is_known |= term.within in followed
            if not is_known or self.misses >= _MOST_MISSES:
                raise UnforeseeableError
        steps = [0 if t.within is not None else r for t, r in zip(terms, rates, strict=True)]
        return [
            round(step * self.period) if isinstance(value, int) else step * self.period
            for step, value in zip(steps, values, strict=True)
        ]

    @property
    def is_possible(self) -> bool:
        try:
            self._steps()
        except UnforeseeableError:
            return False
        return True

    def has_a_hidden_term(self) -> bool:
        """Whether a term stands still although the loop's body sets it, as `done` does."""
        loop, pairs = self.condition.loop, zip(self.condition.terms, self._rates(), strict=True)
        values = self._readings[-1][1]
        return any(
            loop and term.name in loop.assigns and not rate and value is not Unread.RESULT
            for (term, rate), value in zip(pairs, values, strict=True)
        )

    def hits(self, answer: bool, start: int, stop: int) -> Iterator[int]:
        """The iterations in a range at which the condition may give an answer."""
        steps, (latest, values) = self._steps(), self._readings[-1]
        if not any(steps):
            return
        first = -(-(start - latest) // self.period)
        indexes = range(latest + first * self.period, stop, self.period)
        inner_steps, count = [0] * len(steps), 1
        if self.inner and self.inner.period:
            inner_steps = self.inner._steps()
            count = -(-self.inner.iterations // self.inner.period) if any(inner_steps) else 1
            if self.inner.inner:
                raise UnforeseeableError
        suppositions = [supposing(values, True)]
        if any(each is Unread.RESULT or each is Unread.SKIPPED for each in values):
            suppositions.append(supposing(values, False))
        tried = indexes[: _MOST_TRIED // count]
        answers = []
        for row in suppositions:
            columns = _columns(_moved(row, steps, first), steps)
            if count == 1:
                answers.append(self._answers(answer, columns))
            else:
                answers.append(
                    any(itertools.islice(self._answers(answer, _columns(each, inner_steps)), count))
                    for each in zip(*columns, strict=False)
                )
        try:
            yield from itertools.compress(
                tried, map(operator.or_, *answers) if answers[1:] else answers[0]
            )
        except (TypeError, ArithmeticError, LookupError):
            raise UnforeseeableError from None
        if len(tried) < len(indexes):
            raise UnforeseeableError

    def _answers(self, answer: bool, columns: list[Iterable[Any]]) -> Iterator[bool]:
        return map(
            operator.truth if answer else operator.not_, map(self.condition.function, *columns)
        )


def _moved(values: list[Any], steps: list[Any], times: int) -> list[Any]:
    pairs = zip(values, steps, strict=True)
    return [value + step * times if step else value for value, step in pairs]


def _columns(values: Iterable[Any], steps: list[Any]) -> list[Iterable[Any]]:
    return [
        itertools.count(value, step) if step and _is_number(value) else itertools.repeat(value)
        for value, step in zip(values, steps, strict=True)
    ]
