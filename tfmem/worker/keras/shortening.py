"""Giving `fit` a few epochs, and each call of Keras's a few of its own batches, on any backend."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Container, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import wrapt

from tfmem.capture.scripts import ScriptPhase
from tfmem.keras_arguments import flatten
from tfmem.worker.error_boundary import Call
from tfmem.worker.events import Batches, Predictions, Watcher
from tfmem.worker.keras import callbacks, results
from tfmem.worker.patches import patch
from tfmem.worker.script.batches import Picks, scan
from tfmem.worker.script.environment import in_cluster
from tfmem.worker.script.sampling import LEAK_STEPS
from tfmem.worker.script.shortening import Shortening
from tfmem.worker.script.source_code import Branch

_LEAST_EPOCHS = 2
_EPOCHS_FOR_CALLBACKS = 20  # which may log, save or keep something at each
_FEW_STEPS = 4
_LONG_FITS = 2  # later ones get only a few steps
_PREDICTIONS_RUN_WHOLE = 64  # batches
_OF_ARRAYS = ("ArrayDataAdapter", "TensorLikeDataAdapter", "GenericArrayLikeDataAdapter")


@dataclass
class _Cut:
    """How one of a call's data sets was shortened."""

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
    epochs: int = 1
    least_epochs: int = 1
    least_steps: int = 0
    callbacks: list[Any] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)  # of its callbacks
    cuts: list[_Cut] = field(default_factory=list)  # of its data, and then its validation's
    shapes: int = 0  # among its batches
    epoch_steps: int = 0
    epochs_run: int = 0
    was_cut: bool = False
    skipped_batches: int = 0  # of a prediction
    predictions: Predictions | None = None
    pad: Callable[[Any], Any] | None = None  # gives its result the rows of the skipped batches
    error: Exception | None = None  # that its data raised, at a batch that was skipped


class _Picked(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Either Keras's data adapter, giving other batches. It keeps the real data alive."""

    def __init__(self, adapter: Any, source: Batches, picked: list[Any]) -> None:
        super().__init__(adapter)
        self._self_source, self._self_count = source, len(picked)
        self._self_methods = source.serving(picked)

    def __getattr__(self, name: str) -> Any:
        return self._self_methods.get(name) or getattr(self.__wrapped__, name)

    def get_size(self) -> int:
        return self._self_count

    def should_recreate_iterator(self) -> bool:
        return True

    def on_epoch_end(self) -> None:
        pass

    on_epoch_begin, num_batches = on_epoch_end, property(get_size)


class _Calls(threading.local):
    def __init__(self) -> None:
        self.loops: list[_Loop] = []  # outermost first


class KerasShortening:
    def __init__(self) -> None:
        self._thread, self._fits = _Calls(), 0
        self._scans = weakref.WeakKeyDictionary[Any, dict[int | None, Picks]]()  # by data set
        patch("keras_data", self._on_keras_data)
        patch("tf_keras_data", self._on_tf_keras_data)
        patch("end_prediction", self._on_prediction)

    @property
    def _loop(self) -> _Loop | None:
        return self._thread.loops[-1] if self._thread.loops else None

    def run(self, call: Call, phase: ScriptPhase, shortening: Shortening, watcher: Watcher) -> Any:
        """Makes a call whose arguments are all given by name, and fills in what it skipped."""
        given, outer = call.options, self._loop
        with ExitStack() as undo:
            loop = _Loop(phase, call.arguments[0], shortening, watcher, undo)
            if phase.kind == "validation" and outer and outer.cuts[1:]:
                outer.cuts[1].note_in(phase)
            validations = self._prepare_fit(loop, given) if phase.kind == "fit" else None
            if validations:
                call.options = given | {"validation_freq": 1}
            self._thread.loops.append(loop)
            undo.callback(self._thread.loops.pop)
            undo.callback(shortening.bounded_calls.discard, loop)
            undo.callback(shortening.watch.unwatch, loop.branches)
            shortening.watch.watch(loop.branches)
            result = call()
        if loop.error:
            call.fail(loop.error)
        if loop.was_cut:
            results.pad_history(result, loop.epochs)
        if validations:
            results.drop_validations(result, validations)
        if loop.pad and not (loop.predictions and loop.predictions.are_joined):
            call.result = loop.pad(result)  # which stands even if the hook fails from here on
        if phase.shortened and loop.branches:
            shortening.watch.skip(loop.branches)
            shortening.limit.renew()
        if loop.model.jit_compile:
            phase.compiled_shapes = max(phase.compiled_shapes, loop.shapes)
        return call.result

    def _prepare_fit(self, loop: _Loop, given: dict[str, Any]) -> set[int] | None:
        """Returns the epochs that end in validation, if that is to be run after every one."""
        first, end = given.get("initial_epoch", 0), given.get("epochs", 1)
        if not all(hasattr(each, "__index__") for each in (first, end)):
            return None  # which Keras will refuse
        listed = given.get("callbacks")
        loop.callbacks = list(filter(None, flatten(getattr(listed, "callbacks", listed))))
        loop.branches = [
            branch for each in loop.callbacks for branch in callbacks.branches_of(each)
        ]
        loop.epochs, self._fits = end - first, self._fits + 1
        least = _EPOCHS_FOR_CALLBACKS if loop.callbacks else _LEAST_EPOCHS
        loop.least_epochs = max(min(loop.epochs, least), 1)
        loop.least_steps = LEAK_STEPS if self._fits <= _LONG_FITS else 0
        when = given.get("validation_freq", 1)
        if loop.epochs <= loop.least_epochs or when == 1 or not when:
            return None
        counts = when if isinstance(when, Container) else range(when, end + 1, when)
        return {epoch for epoch in range(first, end) if epoch + 1 in counts}

    def end_epoch(self) -> None:
        loop = self._loop
        if not loop or loop.phase.kind != "fit":
            return
        loop.epochs_run += 1
        has_steps = loop.epochs_run * loop.epoch_steps >= loop.least_steps
        if not (has_steps and _LEAST_EPOCHS <= loop.epochs_run < loop.epochs):
            return
        used = loop.shortening.limit.used
        is_wanted = (
            (loop.epochs_run < loop.least_epochs and used < 0.5)
            or any(map(callbacks.saves_each_epoch, loop.callbacks))
            or loop.shortening.watch.waiting(loop.branches)
        )
        if in_cluster() or not is_wanted or used > 0.9:
            loop.was_cut = not loop.model.stop_training
            loop.model.stop_training = loop.phase.shortened = True

    def _on_keras_data(self, call: Call) -> None:
        call()
        if loop := self._loop:
            epochs = call.arguments[0]
            adapter, steps = epochs.data_adapter, epochs.steps_per_epoch
            epochs.data_adapter, epochs.steps_per_epoch = self._shorten(
                loop, adapter, adapter.num_batches, steps, epochs.steps_per_execution
            )
            epochs._num_batches = epochs.data_adapter.num_batches

    def _on_tf_keras_data(self, call: Call) -> None:
        if loop := self._loop:
            handler, steps = call.arguments[0], call.get(3, "steps_per_epoch")
            adapter, at_once = handler._adapter, int(handler._steps_per_execution.numpy())
            handler._adapter, handler._steps_per_epoch = self._shorten(
                loop, adapter, adapter.get_size(), steps, at_once
            )
            call.set(3, "steps_per_epoch", handler._steps_per_epoch)
        call()

    def _shorten(
        self, loop: _Loop, adapter: Any, count: int | None, steps: int | None, at_once: int
    ) -> tuple[Any, int | None]:
        """The adapter, and the steps of an epoch, that Keras is to use."""
        is_first, predicts = not loop.cuts, loop.phase.kind == "predict"
        trains = is_first and loop.phase.kind == "fit"
        loop.cuts.append(cut := _Cut())
        if (source := loop.watcher.batches_of(adapter)) is None:
            return adapter, steps
        if count is None and (told := source.count) and told < math.inf:
            count = int(told)
        share = -(-loop.least_steps // loop.least_epochs) if trains else 0
        length, epochs = max(share, _FEW_STEPS, 2 * at_once), loop.epochs if trains else 1
        asked = steps if steps and steps > 0 else None
        whole = min(filter(None, (asked, count)), default=math.inf)
        is_short = whole <= length
        if trains:
            loop.epoch_steps = int(min(whole, length))
            certain = max(loop.least_steps, _LEAST_EPOCHS * loop.epoch_steps)
            certain = min(certain, epochs * loop.epoch_steps)
            for callback in loop.callbacks:
                callbacks.adjust(callback, certain, whole * epochs, loop.undo)
        if epochs < 1 or (predicts and not _PREDICTIONS_RUN_WHOLE < whole <= (count or 0)):
            return adapter, steps
        if is_short and not (asked and epochs > _LEAST_EPOCHS):
            return adapter, steps
        if in_cluster() or not source.is_on_host:
            if predicts or is_short:
                return adapter, steps
            steps, cut.batches_seen = length, length if source.can_vary else None
        else:
            most = min(filter(None, (asked and asked * epochs, count)), default=None)
            picks = self._pick(loop, adapter, source, most, is_all=most == count)
            loop.error = loop.error or picks.error
            is_known = not picks.vary and (picks.ended or source.is_fixed) and at_once == 1
            if not picks.first or (predicts and not is_known):
                return adapter, steps
            picked = picks.arranged(int(min(whole, length, picks.seen if picks.ended else length)))
            adapter, steps, cut.batches_seen = _Picked(adapter, source, picked), None, picks.doubt
            loop.shapes = picks.shapes if is_first else loop.shapes
            if predicts:
                loop.skipped_batches = int(whole) - len(picked)
                loop.pad = functools.partial(
                    results.pad_predictions, source, picked, loop.skipped_batches
                )
        cut.shortened = True
        loop.shortening.bounded_calls.add(loop)
        if is_first:
            cut.note_in(loop.phase)
        return adapter, steps

    def _pick(
        self, loop: _Loop, adapter: Any, source: Batches, most: int | None, is_all: bool
    ) -> Picks:
        scans = self._scans.setdefault(source.data_set, {})
        if most not in scans:
            are_alike = type(adapter).__name__ in _OF_ARRAYS and not source.can_vary
            seconds, untraced = loop.shortening.limit.scan_seconds, loop.shortening.untraced
            with closing(_one_epoch(adapter, source)) as batches:
                picks = scan(batches, source, 1 if are_alike else most, seconds, untraced)
            if are_alike and picks.first:  # but for the last, which may be short
                last = adapter.partial_batch_size if is_all else None
                last = last() if callable(last) else last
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


def _one_epoch(adapter: Any, source: Batches) -> Generator[Any, None, None]:
    getattr(adapter, "on_epoch_begin", lambda: None)()  # which starts a PyDataset's workers
    try:
        yield from source
    finally:
        adapter.on_epoch_end()
