"""Shortening `fit`, `evaluate` and `predict`, on any backend, by the batches that they get."""

import functools
import inspect
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Container
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from tfmem.capture.scripts import ScriptPhase
from tfmem.keras_arguments import flatten, leading_sizes
from tfmem.worker.error_boundary import Call
from tfmem.worker.events import Batches, Predictions, Watcher
from tfmem.worker.keras import adapters, callbacks, optimizer_counts, results
from tfmem.worker.keras.epochs import Epochs, Stream
from tfmem.worker.patches import patch
from tfmem.worker.script.batches import Picks, scan
from tfmem.worker.script.environment import in_cluster
from tfmem.worker.script.feeds import Seen
from tfmem.worker.script.sampling import LEAK_STEPS
from tfmem.worker.script.shortening import Shortening

_LEAST_EPOCHS, _FEW_STEPS = 2, 4
_EPOCHS_FOR_CALLBACKS = 20  # that are all run, as a callback may log or save at each
_LONG_FITS = 2  # later ones get only a few steps
_PREDICTIONS_RUN_WHOLE = 64  # batches


@dataclass
class _Cut:
    """How one of a call's data sets was shortened."""

    source: Batches | None  # kept alive here, as its adapter may refer to it only weakly
    shortened: bool = False
    batches_seen: int | None = None

    def note_in(self, phase: ScriptPhase) -> None:
        phase.shortened |= self.shortened
        phase.batches_seen = self.batches_seen or phase.batches_seen


@dataclass(eq=False)
class _Loop:
    """A call of Keras's that is under way."""

    phase: ScriptPhase
    model: Any
    shortening: Shortening
    watcher: Watcher
    undo: ExitStack
    epochs: Epochs | None = None
    epoch_count: int = 1
    callbacks: list[Any] = field(default_factory=list)
    cuts: list[_Cut] = field(default_factory=list)  # of its data, and then its validation's
    shapes: int = 0  # among the batches that were picked
    seen: Seen = field(default_factory=Seen)  # of those that it trained on
    refresh: Callable[[], None] | None = None  # picks the batches of its validation again
    skipped_batches: int = 0  # of a prediction
    predictions: Predictions | None = None
    pad: Callable[[Any], Any] | None = None  # gives its result the rows of the skipped batches
    error: Exception | None = None  # that its data raised, at a batch that was skipped


class _Calls(threading.local):
    def __init__(self) -> None:
        self.loops: list[_Loop] = []  # outermost first


def _end_cut_epoch(iterator: Any, adapter: Any) -> None:
    """Does what Keras does only at an epoch's real end.

    Its unfinished generator would hold the data until Python collects. It does so on a real card
    too if the script itself stops an epoch, and so is then left alone.
    """
    iterator._epoch_iterator = None
    if iterator.steps_per_epoch is None and inspect.isgenerator(iterator._current_iterator):
        iterator._current_iterator = None  # which on JAX has two batches on the card
    adapter.on_epoch_end()


class KerasShortening:
    def __init__(self, note_batch: Callable[[int], None]) -> None:
        """`note_batch` is told the size of the batches of a data set that is not trained on."""
        self._thread, self._fits, self._note_batch = _Calls(), 0, note_batch
        self._scans = weakref.WeakKeyDictionary[Any, dict[int | None, Picks]]()  # by data set
        patch("keras_data", self._on_keras_data)
        patch("tf_keras_data", self._on_tf_keras_data)
        patch("end_prediction", self._on_prediction)
        patch("count_updates", optimizer_counts.on_read)
        for event in ("begin_epoch", "begin_batch", "end_batch", "end_epoch"):
            patch(event, functools.partial(self._on_event, event))

    @property
    def _loop(self) -> _Loop | None:
        return self._thread.loops[-1] if self._thread.loops else None

    def run(self, call: Call, phase: ScriptPhase, shortening: Shortening, watcher: Watcher) -> Any:
        """Makes a call whose arguments are all given by name, and fills in what it skipped."""
        given, outer = call.options, self._loop
        with ExitStack() as undo:
            loop = _Loop(phase, call.arguments[0], shortening, watcher, undo)
            if phase.kind == "validation" and outer and outer.epochs:
                outer.epochs.end_steps()
                if outer.refresh and outer.epochs.numbers[1:]:
                    outer.refresh()
            if phase.kind == "validation" and outer and outer.cuts[1:]:
                outer.cuts[1].note_in(phase)
            validations = self._prepare_fit(loop, given) if phase.kind == "fit" else None
            if validations:
                call.options = given | {"validation_freq": 1}
            self._thread.loops.append(loop)
            undo.callback(self._thread.loops.pop)
            undo.callback(shortening.bounded.discard, loop)
            undo.callback(setattr, loop, "refresh", None)  # or a cycle would keep its data
            result = call()
        if loop.error:
            call.fail(loop.error)
        if loop.epochs and loop.phase.shortened:
            results.pad_history(result, loop.epochs.all)
        if validations:
            results.drop_validations(result, validations)
        if loop.pad and not (loop.predictions and loop.predictions.are_joined):
            call.result = loop.pad(result)  # which stands even if the hook fails from here on
        if loop.model.jit_compile:
            phase.compiled_shapes = max(phase.compiled_shapes, loop.shapes, len(loop.seen.shapes))
        return call.result

    def _prepare_fit(self, loop: _Loop, given: dict[str, Any]) -> set[int] | None:
        """Returns the epochs that end in validation, if that is to be run after every one."""
        first, end = given.get("initial_epoch", 0), given.get("epochs", 1)
        if not all(hasattr(each, "__index__") for each in (first, end)):
            return None  # which Keras will refuse
        listed = given.get("callbacks")
        loop.callbacks = list(filter(None, flatten(getattr(listed, "callbacks", listed))))
        loop.epoch_count, self._fits = end - first, self._fits + 1
        epochs = loop.epochs = Epochs(loop.model, loop.phase, loop.shortening, range(first, end))
        loop.undo.callback(epochs.close)
        epochs.least_steps = LEAK_STEPS if self._fits <= _LONG_FITS else 0
        is_few = bool(loop.callbacks) and loop.epoch_count <= _EPOCHS_FOR_CALLBACKS
        epochs.runs_whole = is_few or any(map(callbacks.saves_each_epoch, loop.callbacks))
        roots = [*loop.callbacks, loop.model, given.get("x"), given.get("validation_data")]
        for unit in ("epoch", "step"):
            has_code = (callbacks.has_own_code(each, unit == "step") for each in loop.callbacks)
            has_hook = unit == "epoch" and hasattr(given.get("x"), "on_epoch_end")
            if has_hook or any(has_code) or callbacks.runs_users_code(loop.model):
                epochs.roots[unit] = roots
        when = given.get("validation_freq", 1)
        if loop.epoch_count <= _LEAST_EPOCHS or when == 1 or not when:
            return None
        counts = when if isinstance(when, Container) else range(when, end + 1, when)
        return {epoch for epoch in range(first, end) if epoch + 1 in counts}

    def _on_event(self, event: str, call: Call) -> Any:
        epochs = self._loop and self._loop.epochs
        return getattr(epochs, event)(call) if epochs else call()

    def _on_keras_data(self, call: Call) -> None:
        call()
        if loop := self._loop:
            iterator, trains = call.arguments[0], loop.epochs and not loop.cuts
            adapter, steps = iterator.data_adapter, iterator.steps_per_epoch
            iterator.data_adapter, iterator.steps_per_epoch = self._shorten(
                loop, adapter, adapter.num_batches, steps, iterator.steps_per_execution
            )
            iterator._num_batches = count = iterator.data_adapter.num_batches
            if trains and loop.epochs:
                loop.epochs.after_a_cut = functools.partial(_end_cut_epoch, iterator, adapter)
                if loop.epochs.stream:  # or Keras would take the steps that ran for a whole epoch
                    loop.epochs.before_epoch = lambda: setattr(iterator, "_num_batches", count)

    def _on_tf_keras_data(self, call: Call) -> None:
        if not (loop := self._loop):
            return call()  # type: ignore[no-any-return]
        handler, steps, trains = call.arguments[0], call.get(3, "steps_per_epoch"), not loop.cuts
        adapter, at_once = handler._adapter, int(handler._steps_per_execution.numpy())
        handler._adapter, handler._steps_per_epoch = self._shorten(
            loop, adapter, adapter.get_size(), steps, at_once
        )
        call.set(3, "steps_per_epoch", handler._steps_per_epoch)
        call()
        if trains and loop.epochs and (stream := loop.epochs.stream):
            handler._adapter._self_methods["should_recreate_iterator"] = lambda: not stream.goes_on
            count = handler._inferred_steps
            loop.epochs.before_epoch = lambda: setattr(handler, "_inferred_steps", count)
        return None

    def _shorten(
        self, loop: _Loop, adapter: Any, count: int | None, steps: int | None, at_once: int
    ) -> tuple[Any, int | None]:
        """The adapter, and the steps of an epoch, that Keras is to use."""
        is_first, predicts = not loop.cuts, loop.phase.kind == "predict"
        loop.cuts.append(cut := _Cut(source := loop.watcher.batches_of(adapter)))
        if source is None:
            return adapter, steps
        if count is None and (told := source.count) and told < math.inf:
            count = int(told)
        asked = steps if steps and steps > 0 else None
        whole = min(filter(None, (asked, count)), default=math.inf)
        if is_first and loop.epochs:
            loop.epochs.length, loop.epochs.at_once = whole, at_once
            return self._stream(loop, loop.epochs, adapter, source, count, bool(asked)), steps
        length = max(_FEW_STEPS, 2 * at_once)
        if whole <= length or (predicts and not _PREDICTIONS_RUN_WHOLE < whole <= (count or 0)):
            return adapter, steps
        if in_cluster() or not source.is_on_host:
            if predicts:
                return adapter, steps
            steps, cut.batches_seen = length, length if source.can_vary else None
        else:
            most = min(filter(None, (asked, count)), default=None)
            pick = functools.partial(self._pick, loop, adapter, source, most, is_all=most == count)
            picks = pick()
            loop.error = loop.error or picks.error
            is_known = not picks.vary and (picks.ended or source.is_fixed) and at_once == 1
            if not picks.first or (predicts and not is_known):
                return adapter, steps
            self._note_batch(max(leading_sizes(flatten(picks.first)[:1]), default=0))
            picked = picks.arranged(int(min(whole, length, picks.seen if picks.ended else length)))
            if asked and asked < (count or math.inf) and loop.watcher.backend.name == "jax":
                # Keras stops short of the data's end, and leaves two batches on the card.
                adapter = adapters.Picked(adapter, source, lambda: itertools.cycle(picked), None)
                steps = len(picked)
            else:
                adapter = adapters.Picked(adapter, source, lambda: iter(picked), len(picked))
                steps = None
            cut.batches_seen = picks.doubt
            loop.shapes = picks.shapes if is_first else loop.shapes
            loop.refresh = functools.partial(adapters.refill, picked, pick)
            if predicts:
                loop.skipped_batches = int(whole) - len(picked)
                loop.pad = functools.partial(
                    results.pad_predictions, source, picked, loop.skipped_batches
                )
        cut.shortened = True
        loop.shortening.bounded.add(loop)
        if is_first:
            cut.note_in(loop.phase)
        return adapter, steps

    def _stream(
        self,
        loop: _Loop,
        epochs: Epochs,
        adapter: Any,
        source: Batches,
        count: int | None,
        goes_on: bool,
    ) -> Any:
        """The adapter that `fit` is to train on, whose batches can be skipped."""
        whole_steps = epochs.length * loop.epoch_count
        certain = int(min(max(epochs.least_steps, _LEAST_EPOCHS), whole_steps))
        for callback in loop.callbacks:
            callbacks.adjust(callback, certain, whole_steps, loop.undo)
        are_alike = adapters.is_cut_from_arrays(adapter, source)
        is_short = epochs.length <= _FEW_STEPS and (
            not goes_on or loop.epoch_count <= _LEAST_EPOCHS
        )
        if is_short or loop.epoch_count < 1:
            return adapter
        if in_cluster() or not source.is_on_host:
            loop.phase.batches_seen = certain if source.can_vary else None
            return adapter
        stream = epochs.stream = Stream(source, count, goes_on, loop.shortening)
        stream.seen, stream.are_alike = loop.seen, are_alike
        if last := are_alike and adapters.last_size(adapter):
            stream.last_of = functools.partial(source.map_arrays, lambda x: x[:last])
        return adapters.Served(adapter, source, stream, None if goes_on else count)

    def _pick(
        self, loop: _Loop, adapter: Any, source: Batches, most: int | None, is_all: bool
    ) -> Picks:
        scans = self._scans.setdefault(source.data_set, {})
        are_alike = adapters.is_cut_from_arrays(adapter, source)
        if most not in scans or (
            not are_alike and adapters.has_grown(adapter, source, scans[most])
        ):
            seconds, untraced = loop.shortening.limit.scan_seconds, loop.shortening.untraced
            with closing(adapters.one_epoch(adapter, source)) as batches:
                picks = scan(batches, source, 1 if are_alike else most, seconds, untraced)
            if are_alike and picks.first:  # but for the last, which may be short
                last = adapters.last_size(adapter) if is_all else None
                picks.seen = most or 1
                picks.special = (
                    [source.map_arrays(lambda x: x[:last], picks.first[0])] if last else []
                )
            if picks.error:
                return picks  # and its traceback is not kept
            scans[most] = picks
        return scans[most]

    def _on_prediction(self, call: Call) -> None:
        """Takes the room that the skipped batches' outputs would hold until the end."""
        loop = self._loop
        if loop and loop.skipped_batches and not loop.predictions:
            outputs = call.get(2, "logs")["outputs"]
            loop.predictions = loop.watcher.hold_predictions(outputs, loop.skipped_batches)
            loop.undo.callback(loop.predictions.release)
        call()
