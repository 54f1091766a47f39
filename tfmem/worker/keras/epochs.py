"""Shortening `fit`: its epochs and its steps are passes, which Keras's callbacks are told of.

Keras numbers the epochs and steps that it runs from 0 as ever. Each is renumbered on its way to
the callbacks, and `stop_training` ends an epoch or the whole call at its true last iteration.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from tfmem.capture.scripts import ScriptPhase
from tfmem.worker.error_boundary import Call
from tfmem.worker.events import Batches
from tfmem.worker.script.feeds import Feed, Seen
from tfmem.worker.script.loops import Pass
from tfmem.worker.script.phases import place_of_call
from tfmem.worker.script.shortening import Shortening


class Stream:
    """The script's own batches, as its pipeline gives them at the time."""

    def __init__(
        self, source: Batches, count: int | None, goes_on: bool, shortening: Shortening
    ) -> None:
        """It `goes_on` from one epoch to the next if an epoch is a number of steps."""
        self._source: Batches | None = source
        self._count, self.goes_on, self._shortening = count, goes_on, shortening
        self.seen = Seen()
        self.feed: Feed | None = None
        self.are_alike = False  # but for the last
        self.last_of: Callable[[Any], Any] | None = None

    def close(self) -> None:
        """Lets go of the data, which may be on the card, as the framework keeps this for longer."""
        if self.feed:
            self.feed.iterator = iter(())
        self._source = self.feed = self.last_of = None

    def __call__(self) -> Iterator[Any]:
        while self._source:
            feed = Feed(iter(self._source), self.seen, self._shortening.watcher, 0, self._source)
            feed.length, feed.last_of = self._count or feed.length, self.last_of
            feed.is_fixed |= self.are_alike
            self.feed = feed
            try:
                yield from feed
            except Exception:
                self._shortening.has_pipeline_failed = True
                raise
            if not (self.goes_on and feed.position):
                return


class Epochs:
    def __init__(
        self, model: Any, phase: ScriptPhase, shortening: Shortening, epochs: range
    ) -> None:
        self._model, self._phase, self._shortening, self.all = model, phase, shortening, epochs
        self.stream: Stream | None = None
        self.length, self.at_once = math.inf, 1  # the batches of an epoch, and of an execution
        self.roots: dict[str, list[Any]] = {}  # with the user's code, by the unit that it runs in
        self.least_steps, self.runs_whole = 0, False
        self.before_epoch: Callable[[], None] = lambda: None
        self.after_a_cut: Callable[[], None] = lambda: None  # which Keras does only at the real end
        self._key = place_of_call()
        self._epochs: Pass | None = None
        self._steps: Pass | None = None
        self._skipped = 0  # steps of this epoch
        self._has_cut = False
        self.numbers: list[int] = []  # of the epochs that have run

    def _open(self, unit: str, length: float) -> Pass:
        shortening, roots = self._shortening, self.roots.get(unit)
        state = shortening.state_of(roots) if roots else None
        loop = shortening.open((unit, self._key, id(self._model)), self._phase, state)
        loop.unit, loop.length, loop.least_steps = unit, length, self.least_steps
        return loop

    def begin_epoch(self, call: Call) -> None:
        if not self._epochs:
            first = call.get(1, "epoch")  # which a callback may have restored
            self.all = range(first, self.all.stop)
            self._epochs = self._open("epoch", len(self.all))
            self._epochs.runs_whole = self.runs_whole
        self.numbers.append(self.all[self._epochs.index])
        call.set(1, "epoch", self.numbers[-1])
        self.before_epoch()
        call()
        self._skipped, executions = 0, self.length / self.at_once
        self._steps = self._open(
            "step", math.ceil(executions) if executions < math.inf else executions
        )
        self._steps.batches_at_once = self.at_once
        if self.stream:
            self._steps.memory.seen[None] = self.stream.seen

    def begin_batch(self, call: Call) -> None:
        call.set(1, "batch", call.get(1, "batch") + self._skipped * self.at_once)
        call()

    def end_batch(self, call: Call) -> None:
        self.begin_batch(call)
        steps, optimizer = self._steps, self._model.optimizer
        if not steps or self._model.stop_training:
            return
        updates = self._shortening.updates
        updates[id(optimizer)] += self.at_once - 1
        if self.stream and (feed := self.stream.feed):
            steps.feed, steps.ends_with_its_feed = feed, not self.stream.goes_on
            if self.stream.goes_on and self._epochs:
                self._epochs.feeds[None] = feed
        steps.index = before = steps.index + 1
        is_over = steps.index < steps.length and steps.is_over()
        self._skipped += steps.index - before
        if "step" not in self.roots:  # or they would have been moved as the script's counters are
            updates[id(optimizer)] += (steps.index - before) * self.at_once
        if is_over or (self._skipped and steps.index >= steps.length):
            self._model.stop_training = self._has_cut = True

    def end_steps(self) -> None:
        if self._steps:
            self._steps.close()
        if self._has_cut:
            self._model.stop_training = False
            self.after_a_cut()
        self._steps, self._has_cut = None, False

    def end_epoch(self, call: Call) -> None:
        self.end_steps()
        if not (epochs := self._epochs):
            return call()  # type: ignore[no-any-return]
        call.set(1, "epoch", self.numbers[-1])
        call()
        if self._model.stop_training:
            self.all = range(self.all.start, self.numbers[-1] + 1)
        epochs.index = before = epochs.index + 1
        if not self._model.stop_training and epochs.index < epochs.length:
            epochs.is_over()
            if "epoch" not in self.roots and self.length < math.inf:
                self._shortening.updates[id(self._model.optimizer)] += (
                    epochs.index - before
                ) * int(self.length)
        elif len(self.numbers) < epochs.index >= epochs.length:
            self._model.stop_training = True
        return None

    def close(self) -> None:
        for loop in filter(None, (self._steps, self._epochs)):
            loop.close()
        if self.stream:
            self.stream.close()
        self._steps = self._epochs = self.stream = None
        self.roots, self.before_epoch = {}, lambda: None
        self.after_a_cut = self.before_epoch
