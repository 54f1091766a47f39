"""A script's phases, with the peak of each: Keras's calls, its own loops, and what lies between."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tfmem.capture.scripts import PhaseKind, ScriptPhase
from tfmem.worker.script.source_code import loop_around
from tfmem.worker.stack import name_of_line, users_frames

_MOST_PHASES = 200  # beyond which a place gets no second one

Place = tuple[tuple[str, int], ...]  # the lines of the user's code that led there, innermost first


def place_of_call() -> Place:
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in users_frames())


def place_of_loop() -> Place:
    """Of the innermost loop that is running, or of the call if there is none."""
    place = place_of_call()
    for depth, (file, line) in enumerate(place):
        if loop := loop_around(file, line):
            return ((file, loop.lineno), *place[depth + 1 :])
    return place[-1:]


class Phases:
    def __init__(self, take_peak: Callable[[], int], on_new: Callable[[], None]) -> None:
        self._take_peak, self._on_new = take_peak, on_new
        self._other = ScriptPhase(kind="other")
        self.found = [self._other]
        self.calls: list[ScriptPhase] = []  # of Keras's that are under way, outermost first
        self._threads: list[int] = []  # that made each of those
        self.most_threads = 1  # that were in calls of Keras's at one time
        self._known: dict[tuple[str, Place], ScriptPhase] = {}
        self._recent = 0
        self._latest: Place = ()  # where a step was last about to begin

    def _add(self, group: str, kind: PhaseKind, place: Place) -> ScriptPhase:
        if (group, place) not in self._known or len(self.found) < _MOST_PHASES:
            where = name_of_line(*place[0]) if place else "a library's thread"
            self._known[group, place] = ScriptPhase(kind=kind, where=where)
            self.found.append(self._known[group, place])
        return self._known[group, place]

    def loop_at(self, place: Place) -> ScriptPhase:
        return self._known.get(("loop", place)) or self._add("loop", "inference", place)

    def _charge(self, phase: ScriptPhase) -> None:
        peak = self._take_peak()
        phase.peak_bytes, self._recent = max(phase.peak_bytes, peak), max(self._recent, peak)

    def take_recent_peak(self) -> int:
        """The highest that any phase has been since this was last called."""
        if self.calls:
            self._charge(self.calls[-1])
        peak, self._recent = self._recent, 0
        return peak

    @contextmanager
    def keras_call(self, kind: PhaseKind, untraced: bool) -> Iterator[ScriptPhase]:
        """A call is a new phase at a new place, or if its model has yet to trace its function."""
        self._charge(self.calls[-1] if self.calls else self._other)
        place = place_of_call()
        if untraced or (kind, place) not in self._known:
            self._add(kind, kind, place)
            self._on_new()
        phase = self._known[kind, place]
        self.calls.append(phase)
        self._threads.append(threading.get_ident())
        self.most_threads = max(self.most_threads, len(set(self._threads)))
        self._latest = ()
        try:
            yield phase
        finally:
            self._charge(phase)
            self.calls = [each for each in self.calls if each is not phase]
            self._threads.remove(threading.get_ident())

    def stretch_ended(self, in_step: bool) -> None:
        """Charges what has run since the last stretch, which was or was not part of a step."""
        if self.calls:
            return
        place = place_of_loop()
        if in_step:
            self._charge(self.loop_at(place))
            return
        known = self._known.get(("loop", place))
        self._charge(known if known and known.steps else self._other)
        if not known and place != self._latest:
            self._on_new()
        self._latest = place

    @property
    def is_in_call(self) -> bool:
        """Whether this thread is, and not only another."""
        return threading.get_ident() in self._threads

    def current(self) -> ScriptPhase:
        return self.calls[-1] if self.calls else self.loop_at(place_of_loop())

    def step(self, training: bool) -> ScriptPhase:
        phase = self.current()
        if training and phase.kind == "inference":
            phase.kind, phase.steps = "training", 0
        phase.steps += training or phase.kind not in ("fit", "training")
        return phase

    def finish(self, in_step: bool) -> list[ScriptPhase]:
        outside = self.loop_at(self._latest) if in_step and self._latest else self._other
        self._charge(self.calls[-1] if self.calls else outside)
        return [phase for phase in self.found if phase.peak_bytes]
