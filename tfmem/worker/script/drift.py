"""Growth beneath live memory that goes up and down, as it does when batches differ in size."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence

from tfmem.capture.scripts import SLIGHT

_FEWEST = 12  # iterations in a row
_SURE, _LIKELY = 5, 2  # standard errors
_LOOK_AGAIN = 1.1  # times as many iterations
_SAME_RATE = 0.02  # from one look to the next, as that of growth which has stopped falls slowly


def _means_of_quarters(values: Sequence[int]) -> list[float]:
    size = len(values) // 4
    return [statistics.fmean(values[at * size : (at + 1) * size]) for at in range(4)]


def _slope_and_error(values: Sequence[int]) -> tuple[float, float]:
    count = len(values)
    slope, start = statistics.linear_regression(range(count), values)
    scatter = statistics.pstdev(value - start - slope * at for at, value in enumerate(values))
    return slope, scatter * math.sqrt(12 / (count * (count - 1) * (count - 2)))


class Drift:
    """A line through the live memory of a loop's iterations. Its later passes keep the rate."""

    def __init__(self, swing: int = 0) -> None:
        self.rate, self._error = 0.0, math.inf  # in bytes an iteration
        self.rise = self.floor = 0  # through the iterations that showed it, and halfway up that
        self.is_in_doubt, self._has_settled = True, False
        self.swing = swing  # the largest fall from one iteration to the next
        self.break_off()

    @property
    def may_hide_growth(self) -> bool:
        return self.is_in_doubt and bool(self.swing)

    def break_off(self) -> None:
        """The next iteration does not follow on from the last."""
        self._live, self._lows, self._look_at = list[int](), list[int](), float(_FEWEST)

    def add(self, live: int, low: int) -> None:
        """`low` is the least that the script itself held during the iteration."""
        if self._live and self._live[-1] - live > SLIGHT:
            self.swing = max(self.swing, self._live[-1] - live)
        self._live.append(live)
        self._lows.append(low)
        if self._live[-3:] == [live] * 3:
            self.rate, self._error = 0, math.inf

    def is_worth_waiting_for(self, harmless_rate: Callable[[], float]) -> bool:
        """Whether it grows, or may do so by enough to matter."""
        count = len(self._live)
        if count >= self._look_at:
            self._look_at = count * _LOOK_AGAIN
            self._look(harmless_rate)
        is_slight = self._has_settled and 0 < self.rate <= SLIGHT and self.rate <= harmless_rate()
        if is_slight or not self.may_hide_growth:
            return False
        return bool(self.rate) or count >= _FEWEST or self.swing > count * harmless_rate()

    def _look(self, harmless_rate: Callable[[], float]) -> None:
        warm_up = len(self._live) // 4
        live, lows = self._live[warm_up:], self._lows[warm_up:]
        third = len(live) // 3
        early = set(live[:third])
        if sum(each in early for each in live[-third:]) > third / 2:  # as growth never comes back
            self.rate, self.is_in_doubt = 0, False
        elif self.swing:
            slope, error = _slope_and_error(live)
            if error <= self._error or abs(slope - self.rate) > _SURE * error:
                rises = [b - a for a, b in itertools.pairwise(_means_of_quarters(live))]
                grows = slope > _SURE * error and min(rises) > statistics.fmean(rises) / 3
                first, *_, last = _means_of_quarters(lows)
                self._has_settled = math.isclose(slope, self.rate, rel_tol=_SAME_RATE)
                self.rate, self._error = slope * grows, error
                self.rise, self.floor = int(sum(rises)), int(min(lows) + (last - first) / 2)
            self.is_in_doubt = bool(self.rate) or abs(slope) + _LIKELY * error > harmless_rate()
