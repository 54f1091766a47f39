"""The conditions that a pass through a loop meets, and the iterations at which they turn."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tfmem.capture.scripts import SLIGHT
from tfmem.worker.script.conditions import Condition
from tfmem.worker.script.forecasts import Forecast, UnforeseeableError
from tfmem.worker.script.growth import SURE

_QUIET_VISITS, _LEAST_VISITS = 2, SURE + 2  # the second is enough to tell a rate of growth
_LONGEST_PERIOD = 64

Way = tuple[Condition, bool]  # a condition, and the answer that leads into one of its arms


@dataclass
class Visits:
    """Of one arm, in all the passes through one loop."""

    count: int = 0
    quiet: int = 0  # in a row, that left the same numbers and no more memory than the one before
    left: object = None
    live: int = 0
    index: int = -1


class Turns:
    def __init__(self, site: object, visits: defaultdict[Way, Visits]) -> None:
        """`site` is that of the loop, if it is one of the script's own."""
        self.forecasts: dict[Condition, Forecast] = {}
        self._site, self._visits = site, visits
        self._counts: dict[Way, int] = {}
        self._taken: list[Way] = []  # in the latest iteration
        self._awaited: tuple[int, Way, int] | None = None  # an iteration, an arm and its count
        self._end, self._known = -1.0, 0

    def forecast(self, condition: Condition, is_in_the_data: bool) -> Forecast:
        if condition not in self.forecasts:
            self.forecasts[condition] = Forecast(condition, is_in_the_data)
            self._counts |= {(condition, way): condition.taken[way] for way in (False, True)}
        return self.forecasts[condition]

    def end_iteration(self, index: int) -> bool:
        """Returns whether it took an arm that had never been taken."""
        before, self._counts = self._counts, {way: way[0].taken[way[1]] for way in self._counts}
        self._taken = [way for way, count in self._counts.items() if count != before[way]]
        for forecast in self.forecasts.values():
            forecast.iterations = index
        if self._awaited and index > self._awaited[0]:
            _, way, count = self._awaited
            self.forecasts[way[0]].misses += self._counts[way] == count
            self._awaited = None
        return any(not before[way] and way[0].arms[way[1]].works for way in self._taken)

    def note_visits(self, index: int, left: object, live: int) -> None:
        """Notes what the latest iteration has left: the numbers that it changed, and memory."""
        for visits in (self._visits[way] for way in self._taken):
            is_constant = visits.index == index - 1  # so what it changes has a rate
            is_same = (visits.left == left or not left) and live <= visits.live + SLIGHT
            visits.quiet = visits.quiet + 1 if is_same or is_constant else 0
            visits.count, visits.left, visits.live, visits.index = (
                visits.count + 1,
                left,
                live,
                index,
            )

    def count_visits(self) -> None:
        """For an iteration in which memory grew, so that no arm can be seen to leave the same."""
        for way in self._taken:
            self._visits[way].count += 1

    def _ways(self) -> Iterator[tuple[Forecast, Way]]:
        for condition, forecast in self.forecasts.items():
            yield from ((forecast, (condition, answer)) for answer in (False, True))

    def _leaves(self, way: Way) -> bool:
        """Whether an arm ends this loop, and not by a result."""
        condition, out = way[0], way[0].arms[way[1]].leaves
        is_own = out in ("fit", "script") or (out == "loop" and condition.loop is self._site)
        is_in_the_data = self.forecasts[condition].is_in_the_data
        return is_own and not (condition.rests_on_results or is_in_the_data)

    def _is_unsettled(self, way: Way) -> bool:
        condition, answer = way
        can_change = condition.arms[answer].works or condition.is_kept
        return can_change and self._visits[way].quiet < _QUIET_VISITS

    def _is_wanted(self, way: Way, has_patience: bool) -> bool:
        condition, answer = way
        if condition.arms[answer].leaves and condition.rests_on_results:
            return False
        if condition.taken[answer]:
            is_affordable = has_patience or self._visits[way].count < _LEAST_VISITS
            return self._is_unsettled(way) and is_affordable
        return condition.is_kept or any(a.works or a.saves or a.leaves for a in condition.arms)

    def end(self, index: int, stop: int) -> float:
        """The count of iterations after which a condition leaves the loop."""
        if self._end < index or self._known != len(self.forecasts):
            ends = [math.inf]
            for forecast, way in self._ways():
                with contextlib.suppress(UnforeseeableError):
                    hits = forecast.hits(way[1], index, stop) if self._leaves(way) else ()
                    ends += itertools.islice(hits, 1)
            self._end, self._known = min(ends), len(self.forecasts)
        return self._end + 1

    def is_unforeseeable(self) -> bool:
        """Whether only running on can show when it ends, or reach an arm that is waiting."""
        for forecast, (condition, answer) in self._ways():
            arm = condition.arms[answer]
            ends = arm.leaves == "loop" and self._leaves((condition, answer))
            is_waiting = ends or (arm.works and not condition.taken[answer])
            is_hidden = not forecast.is_possible or (ends and forecast.has_a_hidden_term())
            if is_waiting and is_hidden and not forecast.is_in_the_data:
                return True
        return False

    def next(self, index: int, stop: int, has_patience: bool) -> int | None:
        """The first iteration in a range at which an arm that is wanted may be taken."""
        found = None
        for forecast, way in self._ways():
            try:
                hits = forecast.hits(way[1], index, stop if found is None else found)
                for found in itertools.islice(hits, int(self._is_wanted(way, has_patience))):
                    self._awaited = found, way, self._counts[way]
            except UnforeseeableError:
                way[0].is_in_doubt |= not forecast.is_in_the_data
        return found

    def last(self, index: int, stop: int, end: int) -> int | None:
        """The last turn of an arm that recurs, whose work may have grown with a counter."""
        lasts = []
        for forecast, (condition, answer) in self._ways():
            is_rare = 0 <= self._visits[condition, answer].index < index - 1
            with contextlib.suppress(UnforeseeableError):
                if is_rare and condition.arms[answer].works:
                    lasts.append(max(forecast.hits(answer, index, end), default=stop))
        return min((each for each in lasts if each < stop), default=None)

    def drifting(self, index: int, stop: int) -> Iterator[Condition]:
        """Those that leave something else at each turn, and have a turn in a range."""
        for forecast, way in self._ways():
            visits = self._visits[way]
            with contextlib.suppress(UnforeseeableError):
                if visits.count >= _LEAST_VISITS and not visits.quiet and way[0].arms[way[1]].works:
                    yield from (
                        way[0] for _ in itertools.islice(forecast.hits(way[1], index, stop), 1)
                    )

    @property
    def period(self) -> int:
        """A jump is a multiple of this, so that what is done every few steps keeps its place."""
        periods = (each.period or 1 for each in self.forecasts.values())
        period = math.lcm(*(each for each in periods if each <= _LONGEST_PERIOD))
        return period if period <= _LONGEST_PERIOD else 1
