"""Finding steps by Keras's own callbacks, for a backend that cannot see its steps itself."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from tfmem.capture.scripts import EagerSwitch
from tfmem.worker.error_boundary import Call
from tfmem.worker.events import SETUP, Events
from tfmem.worker.patches import KERAS_CONFIG, after_import, patch

_STRETCHES = {"train": "training", "test": "inference", "predict": "inference"}


def eager_switch(model: Any) -> EagerSwitch | None:
    """What has Keras run the model's steps eagerly, if anything does."""
    if getattr(getattr(sys.modules.get("jax"), "config", None), "jax_disable_jit", False):
        return "disable_jit"
    if model.run_eagerly and not hasattr(model, "zero_grad"):  # as on PyTorch it always is
        return "run_eagerly"
    if hasattr(model, "jax_state_sync") and not getattr(model, "jit_compile", True):
        return "no_jit"  # as JAX has no graph to fall back on
    return None


class KerasSteps:
    def __init__(self, events: Events, backend: str, wait_for: Callable[[Any], object]) -> None:
        """`wait_for` returns once a step's results have been computed."""
        self._events, self._backend, self._wait_for = events, backend, wait_for
        after_import(KERAS_CONFIG, self._on_keras)

    def _on_keras(self, config: Any) -> None:
        for kind in _STRETCHES if config.backend() == self._backend else ():
            patch(f"{kind}_batch_begin", functools.partial(self._on_begin, kind))
            patch(f"{kind}_batch_end", functools.partial(self._on_end, kind))
            patch(f"{kind}_on_batch", functools.partial(self._on_batch, kind))

    def _begin(self, kind: str) -> None:
        self._events.stretch = SETUP  # as a step that found no more data has begun and not ended
        self._events.end_stretch(then=_STRETCHES[kind])

    def _end(self, kind: str, call: Call, results: Any, model: Any) -> None:
        try:
            self._wait_for(results)
        except RuntimeError as error:  # the step's own, which only comes when it is waited for
            call.fail(error)
        if kind == "train":
            optimizer = getattr(model, "optimizer", None)
            self._events.updated(id(getattr(optimizer, "inner_optimizer", optimizer)))
        self._events.end_stretch(then=SETUP)
        self._events.stepped(training=kind == "train")

    def _on_begin(self, kind: str, call: Call) -> None:
        call()
        self._begin(kind)

    def _on_end(self, kind: str, call: Call) -> None:
        self._end(kind, call, call.get(2, "logs"), getattr(call.arguments[0], "_model", None))
        call()

    def _on_batch(self, kind: str, call: Call) -> Any:
        if kind == "train":
            self._events.trains_on([call.arguments[1:], call.options])
        self._events.given([call.arguments[1:], call.options])
        self._begin(kind)
        phase, switch = self._events.phase, eager_switch(call.arguments[0])
        if phase.kind == "inference":  # as every loop is until it first trains
            phase.eager_by = switch
        elif kind == "train":
            phase.eager_by = switch or phase.eager_by
        try:
            self._end(kind, call, results := call(), call.arguments[0])
        except Exception as error:
            self._events.step_failed(error)
            raise
        return results
