"""What a script's use of Keras tells of the cause of its peak, beyond the tensors at that peak."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

from tfmem.capture.scripts import Clues, HostCopy, LargestCall, ScriptPhase
from tfmem.keras_arguments import KERAS_BATCH_SIZE, first_array, flatten, leading_sizes
from tfmem.worker.keras import layer_calls
from tfmem.worker.keras.layer_calls import LayerCall
from tfmem.worker.keras.model_copies import ModelCopies, bytes_of, weights_of
from tfmem.worker.keras.steps import eager_switch
from tfmem.worker.script.padding import padding
from tfmem.worker.script.phases import place_of_call
from tfmem.worker.stack import name_of_line

_FEW_BATCHES = 4  # of a data set that is too short to be shortened, and so is not looked through
# TensorBoard casts a weight to float64, and finds for each value its offset, its bucket twice
# over in int32, and a one-hot row of 30 in float64.
_HISTOGRAM_BYTES_A_VALUE = 8 + 8 + 2 * 4 + 30 * 8


class KerasClues:
    def __init__(self, clues: Clues, is_simulated: bool) -> None:
        self._clues, self._is_simulated, self._copies = clues, is_simulated, ModelCopies()
        layer_calls.listen(self._on_layer)

    def _on_layer(self, call: LayerCall) -> None:
        if not call.is_symbolic:
            self._copies.used(call.layer)
            batch = max(leading_sizes(call.inputs[:1]), default=0) if call.is_outermost else 0
            if not call.is_training:
                self.note_call(batch)
            elif batch > (self._clues.training_batch or 0):
                self._clues.training_batch = batch

    def note_call(self, batch: int) -> None:
        """Notes the batch of a call that does not train."""
        known = self._clues.largest_call
        if batch > (known.batch if known else 0) and (place := place_of_call()):
            self._clues.largest_call = LargestCall(name_of_line(*place[0]), batch)

    @contextlib.contextmanager
    def around(self, phase: ScriptPhase, model: Any, given: dict[str, Any]) -> Iterator[None]:
        """Watches a call of Keras's, whose arguments are given by name."""
        self._before_call(phase, model, given)
        yield
        self._after_call(phase, model, given)

    def _before_call(self, phase: ScriptPhase, model: Any, given: dict[str, Any]) -> None:
        data: Any = given.get("x")
        batch = 0
        if (first := first_array(data)) is not None:
            padding.look_at(data)
            asked = given.get("batch_size") or KERAS_BATCH_SIZE
            batch = min(
                [*leading_sizes(first), *([asked] if isinstance(asked, int) else [])], default=0
            )
        elif self._is_simulated and not phase.steps and hasattr(data, "cardinality"):
            with contextlib.suppress(Exception):  # if the data fails, it will do so for Keras too
                for each in data if 0 < int(data.cardinality()) <= _FEW_BATCHES else ():
                    padding.look_at(each)
                    batch = max([batch, *leading_sizes(flatten(each)[:1])])
        if phase.kind != "fit":
            self.note_call(batch)
        phase.eager_by = eager_switch(model) or phase.eager_by

    def _after_call(self, phase: ScriptPhase, model: Any, given: dict[str, Any]) -> None:
        self._copies.used(model, has_ended=phase.kind == "fit" or phase.steps <= 1)
        listed = given.get("callbacks") if phase.kind == "fit" else None
        for callback in flatten(getattr(listed, "callbacks", listed)):
            for copy in _host_copies(callback, model, phase.where or ""):
                known = self._clues.host_copy
                self._clues.host_copy = copy if not known or copy.bytes > known.bytes else known

    def finish(self) -> None:
        self._clues.idle_copy, self._clues.padding = self._copies.found(), padding.found()


def _host_copies(callback: Any, model: Any, where: str) -> list[HostCopy]:
    """What one of Keras's own callbacks makes of the weights on the host.

    The simulated card has no values, so it does not show this, and it is worked out from shapes.
    """
    kinds = {kind.__name__ for kind in type(callback).__mro__}
    if "TensorBoard" in kinds and callback.histogram_freq and "tensorflow" in sys.modules:
        values = max((math.prod(each.shape) for each in weights_of(model)), default=0)
        return [HostCopy("histograms", where, values * _HISTOGRAM_BYTES_A_VALUE)]
    if "EarlyStopping" in kinds and callback.restore_best_weights:
        return [HostCopy("best_weights", where, 2 * bytes_of(weights_of(model)))]
    return []
