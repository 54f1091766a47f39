"""Noticing how a script uses TensorFlow, where that costs memory, for the findings on it."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import tensorflow as tf

from tfmem.capture.scripts import Checkpoints
from tfmem.keras_arguments import flatten
from tfmem.worker.backends.tensorflow.origins import stack_now
from tfmem.worker.backends.tensorflow.step_finder import StepFinder
from tfmem.worker.backends.tensorflow.tensor_marks import elements_of
from tfmem.worker.error_boundary import Call
from tfmem.worker.events import Events
from tfmem.worker.keras import layer_calls
from tfmem.worker.keras.layer_calls import LayerCall
from tfmem.worker.patches import patch
from tfmem.worker.stack import calling_modules, name_of_line, users_frames

_MOST_SHAPES = 1000


class CostlyCalls:
    def __init__(self, events: Events, finder: StepFinder) -> None:
        self._events, self._facts, self._finder = events, events.facts, finder
        self._shapes = weakref.WeakKeyDictionary[Any, set[object]]()  # by compiled function
        self._layers = self._segment_depth = 0  # innermost layers called, and open checkpoints
        self._segments: list[int] = []  # the layers in each checkpoint of the step being traced
        self._checkpointed_at = ""
        patch("call_function", self._on_function)
        patch("join_predictions", self._on_join)
        patch("limit_card", self._on_limit)
        patch("checkpoint", self._on_checkpoint)
        patch("cache_data", self._on_cache)
        layer_calls.listen(self._on_layer)

    def _on_function(self, call: Call) -> Any:
        if not self._finder.is_outermost():
            return call()
        function, layers, self._segments, is_new = call.arguments[0], self._layers, [], False
        traces = function.experimental_get_tracing_count()
        if function._jit_compile:
            given = flatten((call.arguments[1:], call.options))
            shapes = tuple(str(each.shape) for each in given if hasattr(each, "shape"))
            known = self._shapes.setdefault(function, set())
            if is_new := shapes not in known and len(known) < _MOST_SHAPES:
                known.add(shapes)
                before = psutil.Process().memory_info().rss
        result = call()
        if is_new and len(known) > 2:  # the first two trace as well
            phase, grown = (
                self._events.phase,
                max(psutil.Process().memory_info().rss - before, 0),
            )
            earlier = (phase.host_bytes_a_compilation or 0) * (len(known) - 3)
            phase.host_bytes_a_compilation = (earlier + grown) // (len(known) - 2)
            phase.compiled_shapes = max(phase.compiled_shapes, len(known))
        if self._segments:
            traces = max(function.experimental_get_tracing_count() - traces, 1)
            inside = sum(self._segments)
            counts = len(self._segments), inside, self._layers - layers - inside
            each = (count // traces for count in counts)
            self._facts.checkpoints = Checkpoints(self._checkpointed_at, *each)
        return result

    @contextmanager
    def _on_layer(self, _: LayerCall) -> Iterator[None]:
        before = self._layers
        yield
        self._layers += self._layers == before and self._segment_depth >= 0

    def _on_checkpoint(self, call: Call) -> Any:
        """Counts the layers in each segment that the script itself gives to tf.recompute_grad."""
        caller = next(
            (each for each in calling_modules() if not each.startswith("tfmem.worker.")), ""
        )
        if caller.startswith(("tfmem.", "keras.")):
            return call()
        function = call.get(0, "f")
        for frame in stack_now()[-1:]:
            self._checkpointed_at = name_of_line(frame.file, frame.line)
        in_call = False

        def counted(*arguments: Any, **options: Any) -> Any:
            outer, before = self._segment_depth, self._layers
            self._segment_depth = outer + 1 if in_call else -1  # or it is the backward pass's run
            try:
                return function(*arguments, **options)
            finally:
                self._segment_depth = outer
                self._segments += [self._layers - before] if in_call and not outer else []

        counted.autograph_info__ = None  # type: ignore[attr-defined]
        call.set(0, "f", counted)
        checkpointed = call()

        @functools.wraps(checkpointed)
        def called(*arguments: Any, **options: Any) -> Any:
            nonlocal in_call
            in_call = True
            try:
                return checkpointed(*arguments, **options)
            finally:
                in_call = False

        called.autograph_info__ = None  # type: ignore[attr-defined]
        return called

    def _on_join(self, call: Call) -> Any:
        outputs, joined = call.arguments[0], call()
        if len(outputs) > 1 and isinstance(joined, tf.Tensor) and "GPU" in joined.backing_device:
            self._events.phase.output_bytes += elements_of(joined) * joined.dtype.size
        return joined

    def _on_limit(self, call: Call) -> None:
        runtime, card, parts = call.arguments
        grows = runtime._memory_growth_map and runtime._memory_growth_map.get(card)
        frame = next(users_frames(), None)
        if grows and parts and frame and not self._facts.growth_dropped_at:
            self._facts.growth_dropped_at = name_of_line(frame.f_code.co_filename, frame.f_lineno)
        call()

    def _on_cache(self, call: Call) -> Any:
        self._facts.caches_data = True
        return call()
