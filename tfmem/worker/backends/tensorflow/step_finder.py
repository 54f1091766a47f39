"""Finding the steps of any training loop, by what the script calls.

A tf.function is a training step if an optimizer was applied while it was traced. That covers
`fit` on both kinds of Keras as well as custom loops. Eager loops are cut at each call.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe

from tfmem.job.versions import BOUNDS_ITS_NUMBERS, release
from tfmem.worker.backends.tensorflow.op_callbacks import on_own_thread
from tfmem.worker.error_boundary import Call
from tfmem.worker.events import SETUP, Compilation, Events, often_traced
from tfmem.worker.keras import layer_calls
from tfmem.worker.keras.layer_calls import LayerCall, is_keras_3
from tfmem.worker.patches import patch
from tfmem.worker.stack import is_framework

_LAYER, _GRADIENT = "layer", "gradient"  # beside these, an optimizer's id stands for its update


class StepFinder:
    def __init__(self, events: Events) -> None:
        self._events, self._depth, self._update_compiled = events, 0, False
        self._done: set[object] = set()
        self._done_by_xla: set[object] = set()
        self._done_by = weakref.WeakKeyDictionary[Any, set[object]]()  # by each tf.function
        self._traces = Counter[tuple[str, object]]()  # by a function's name and code
        self._round: set[object] = set()  # the updates since the last step was counted
        self._tracing: list[set[object]] = []  # what each function under way has been seen to do
        patch("call_function", self._on_function)
        patch("enter_tape", self._on_tape)
        patch("gradient", self._on_gradient)
        patch("update_weights", self._on_update)
        patch("fit", self._on_fit)
        layer_calls.listen(self._on_layer)

    @property
    def retraced(self) -> dict[str, int]:
        return often_traced(self._traces)

    def compilation(self) -> Compilation:
        calls = bool(self._done_by_xla)
        # Keras 3 compiles `predict` unasked, which says nothing of a script's own training.
        if _GRADIENT in self._done_by_xla if _GRADIENT in self._done else calls:
            return Compilation("the whole step", step=True, calls=True)
        if calls:
            return Compilation("some calls but not the training step", step=False, calls=True)
        return Compilation("the optimizer's update" if self._update_compiled else None)

    def _on_fit(self, call: Call) -> Any:
        self._round.clear()  # so that its first update is a step, though its optimizer may be new
        return call()

    def is_outermost(self) -> bool:
        return on_own_thread() and not self._depth and tf.executing_eagerly()

    def _enter(self, stretch: str) -> None:
        if stretch != self._events.stretch:
            self._events.end_stretch(then=stretch)

    @contextmanager
    def _eagerly(self, stretch: str, thing: object) -> Iterator[None]:
        """Around a part of a step that runs outside any tf.function."""
        self._enter(stretch)
        self._depth += 1
        try:
            yield
        except Exception as error:
            self._events.step_failed(error)
            raise
        finally:
            self._depth -= 1
        self._enter(SETUP)
        self._did({thing})

    def _did(self, things: set[object]) -> None:
        """Counts a step. With several optimizers, a round of them is one."""
        updates = things - {_LAYER, _GRADIENT}
        for optimizer in updates:
            self._events.updated(optimizer)  # type: ignore[arg-type]
        if _GRADIENT in things and self._done <= {_LAYER, _GRADIENT}:
            updates = {_GRADIENT}  # the script updates its weights by hand
        trains = bool(updates & self._round if self._round else updates)
        self._round = updates if trains else self._round | updates
        if trains or self._events.stretch != "forward":
            if release(tf.__version__) >= BOUNDS_ITS_NUMBERS:
                pywrap_tfe.TFE_ClearScalarCache()  # which would look like a leak while it fills
            self._events.stepped(trains)

    def _seen(self, thing: object) -> None:
        self._done.add(thing)
        if self._tracing:
            self._tracing[-1].add(thing)

    def _on_function(self, call: Call) -> Any:
        function, events, outermost = call.arguments[0], self._events, self.is_outermost()
        if not outermost and not (self._tracing and tf.inside_function()):
            return call()
        does = self._done_by.setdefault(function, set())
        traces, around = function.experimental_get_tracing_count(), events.stretch
        if outermost:
            events.given([call.arguments[1:], call.options])
            events.end_stretch(then=around)
        self._tracing.append(does)
        self._depth += 1
        try:
            result = call()
        except Exception as error:
            events.stretch = "training" if outermost and does - {_LAYER} else events.stretch
            events.step_failed(error)
            raise
        finally:
            self._depth -= 1
            self._tracing.pop()
            self._done_by_xla |= does if function._jit_compile else set()
            if outermost:  # if it raised, the stretch is left as it is, to name the failure's
                infers = does or around == SETUP
                events.stretch = (
                    "training" if does - {_LAYER} else "inference" if infers else around
                )
        for thing in list(does):
            self._seen(thing)
        if outermost:
            self._count_trace(function, traces)
            if _GRADIENT in does:
                events.trains_on([call.arguments[1:], call.options])
            events.end_stretch(then=around)
            self._did(does)
        return result

    def _count_trace(self, function: Any, before: int) -> None:
        source = function.python_function
        if (count := function.experimental_get_tracing_count()) == before:
            return
        key = getattr(source, "__name__", "a function"), getattr(source, "__code__", None)
        # Keras makes a function for each model, so their traces are not added up.
        is_keras = is_framework(getattr(source, "__module__", None) or "")
        self._traces[key] = max(self._traces[key], count) if is_keras else self._traces[key] + 1

    def _on_layer(self, call: LayerCall) -> AbstractContextManager[None] | None:
        self._seen(_LAYER)
        if call.is_symbolic or not self.is_outermost():
            return None
        if call.is_outermost:
            self._events.given(call.inputs)
        if self._events.stretch == "forward":
            if call.is_outermost:
                self._events.trains_on(call.inputs)
            return None
        return self._inferring(call.layer)

    @contextmanager
    def _inferring(self, layer: Any) -> Iterator[None]:
        with self._eagerly("inference", _LAYER):
            yield
        self._events.phase.eager |= is_keras_3(layer)

    def _on_tape(self, call: Call) -> Any:
        if self.is_outermost():
            self._enter("forward")
        return call()

    def _on_gradient(self, call: Call) -> Any:
        result = self._part_of_a_step(call, "backward", _GRADIENT)
        if on_own_thread() and tf.executing_eagerly():
            phase, is_told_to = self._events.phase, tf.config.functions_run_eagerly()
            phase.eager_by = (
                "run_functions_eagerly" if is_told_to else phase.eager_by or "no_function"
            )
        return result

    def _on_update(self, call: Call) -> Any:
        optimizer = call.arguments[0]
        self._update_compiled |= bool(getattr(optimizer, "jit_compile", False))
        return self._part_of_a_step(call, "update", id(optimizer))

    def _part_of_a_step(self, call: Call, stretch: str, thing: object) -> Any:
        self._seen(thing)
        if not self.is_outermost():
            return call()
        with self._eagerly(stretch, thing):
            return call()
