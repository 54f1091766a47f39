"""The one hook on calls of layers, for all that want to know of them."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

from tfmem.keras_arguments import flatten
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch


class LayerCall(NamedTuple):
    layer: Any
    inputs: list[Any]
    is_symbolic: bool  # it only puts the layer in a functional model
    is_outermost: bool
    is_training: bool  # it was told to be, by a keyword


# It is entered around the call, unless it is None.
Listener = Callable[[LayerCall], AbstractContextManager[object] | None]

_listeners: list[Listener] = []
_thread = threading.local()


def listen(listener: Listener) -> None:
    """Tells a listener of each call from now on, after those that were listening before it."""
    if not _listeners:
        patch("call_layer", _on_call)
    _listeners.append(listener)


def is_keras_3(layer: Any) -> bool:
    return hasattr(type(layer), "symbolic_call")


def _on_call(call: Call) -> Any:
    layer, depth = call.arguments[0], getattr(_thread, "depth", 0)
    inputs = flatten(call.arguments[1:2] or call.options)
    is_symbolic = any("KerasTensor" in type(each).__name__ for each in inputs)
    told = LayerCall(layer, inputs, is_symbolic, not depth, call.options.get("training") is True)
    with ExitStack() as stack:
        for listener in _listeners:
            if around := listener(told):
                stack.enter_context(around)
        _thread.depth = depth + 1
        try:
            return call()
        finally:
            _thread.depth = depth
