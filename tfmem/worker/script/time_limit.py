"""How long a script on the simulated card may go on without doing anything new."""

import time

import psutil

from tfmem.units import GIB

_SHARE_FOR_A_LOOP, _SHARE_FOR_A_SCAN, _SHARE_FOR_NEW_WORK = 1 / 30, 1 / 90, 2 / 3  # of the timeout
_WARM_UP_STEPS, _LEAST_STEPS = 3, 32
MOST_HOST_GROWTH = 2 * GIB


class TimeLimit:
    def __init__(self, timeout: float) -> None:
        self.scan_seconds, self._seconds = timeout * _SHARE_FOR_A_SCAN, timeout * _SHARE_FOR_A_LOOP
        self.patience = self._seconds / 2  # with a loop in which something keeps changing
        self._since = self._computing_since = 0.0
        self._last_renewal = time.monotonic() + timeout * _SHARE_FOR_NEW_WORK
        self.steps = self._host = self._host_growth = 0
        self._unseen = 0.0  # seconds of work that came with no step

    @property
    def may_be_renewed(self) -> bool:
        return time.monotonic() < self._last_renewal

    def renew(self) -> None:
        if self.may_be_renewed:
            self.steps, self._unseen = 0, 0.0

    def spend(self, seconds: float) -> bool:
        """Counts work whose steps cannot be seen, and returns whether it has had all its time."""
        self._unseen += seconds
        return self._unseen > self._seconds

    def step(self) -> None:
        self.steps += 1
        if self.steps <= _WARM_UP_STEPS:  # which trace and compile
            self._since, self._computing_since = time.monotonic(), time.process_time()
        if self.steps % _LEAST_STEPS == 0:
            host = psutil.Process().memory_info().rss
            self._host = host if self.steps == _LEAST_STEPS else self._host
            self._host_growth = host - self._host

    @property
    def used(self) -> float:
        """The share that has gone, of the time or of what the host can spare."""
        if self.steps < _WARM_UP_STEPS:
            return 0
        passed = time.monotonic() - self._since
        computed = time.process_time() - self._computing_since
        share = min(passed, max(computed, passed / 3)) / self._seconds  # a busy machine gets longer
        if self.steps < _LEAST_STEPS:
            return share / 4
        return max(share, self._host_growth / MOST_HOST_GROWTH)
