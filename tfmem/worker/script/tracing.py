"""When the profiler runs beside a script, and which parts of its trace are kept.

On the simulated card it always runs, and a part that shows nothing new is thrown away. On a
real device it slows the script, so it runs for the first steps of each phase.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tfmem.worker.events import Watcher
from tfmem.worker.session import Session

_REAL_STEPS, _REAL_PARTS = 3, 100
_PHASES_IN_A_PART = 400


class Tracer:
    def __init__(self, session: Session, mark: Callable[[bool], None], watcher: Watcher) -> None:
        """`mark` ends the session's phase, and is told whether that was completed."""
        self._session, self._mark, self._watcher = session, mark, watcher
        self._simulated, self._lock = session.job.kind == "simulated", threading.RLock()
        self._steps_left = self._parts = self._work_before = 0
        self._is_new = self._given_way = False
        self.resume()

    def resume(self) -> None:
        """Has what comes next traced and kept, as it is new."""
        with self._lock:
            self._is_new, self._steps_left = True, _REAL_STEPS
            if self._simulated or self._parts < _REAL_PARTS:
                self._start()

    def _start(self) -> None:
        if not self._session.tracing and not self._given_way:
            self._session.start_trace()
            self._parts, self._work_before = self._parts + 1, self._watcher.work_done()

    def stop(self, completed: bool = True) -> None:
        with self._lock:
            if self._session.tracing:
                self._mark(completed)
                self._session.stop_trace(keep=self._shows_something_new())
                self._is_new = False

    def give_way(self, completed: bool = True) -> None:
        """Stops until `take_over`, as there can be only one profiler."""
        self._given_way = True
        self.stop(completed)

    @contextmanager
    def paused(self) -> Iterator[None]:
        had_given_way = self._given_way
        self.give_way()
        try:
            yield
        finally:
            if not had_given_way:
                self.take_over()

    def empty(self) -> None:
        """Takes the profiler's events out of the host's memory."""
        with self._lock:
            self.stop()
            if self._simulated:
                self._start()

    def _shows_something_new(self) -> bool:
        start, phases = self._session.part_start, self._session.phases
        if self._is_new or not self._simulated:
            return True
        before, now = phases[start - 1], phases[-1]
        noted = any(each.variables or each.ops or not each.completed for each in phases[start:])
        return noted or now.peak_bytes != before.peak_bytes or now.live_bytes > before.live_bytes

    def end_stretch(self) -> None:
        with self._lock:
            if self._session.tracing:
                self._mark(True)

    def stepped(self) -> None:
        self._steps_left -= 1
        is_long = len(self._session.phases) - self._session.part_start >= _PHASES_IN_A_PART
        if is_long or (self._steps_left <= 0 and not self._simulated):
            self.empty()

    def bound(self) -> int:
        """Ends a part that has grown too long, and returns the count of the work done so far."""
        with self._lock:
            done = self._watcher.work_done()
            if done - self._work_before > self._watcher.work_in_a_part:
                self.empty()
            return done

    def take_over(self) -> None:
        self._given_way = False
        self.resume()
