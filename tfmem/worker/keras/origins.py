"""The lines of the user's code, and the layer, behind each op and variable."""

import linecache
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from tfmem.capture.records import Frame, Stack
from tfmem.job.protocol import Origins, Site
from tfmem.units import MIB
from tfmem.worker.error_boundary import Call
from tfmem.worker.keras import layer_calls
from tfmem.worker.keras.layer_calls import LayerCall, is_keras_3
from tfmem.worker.patches import patch
from tfmem.worker.stack import frames, is_tfmems_file, is_users, is_users_file

_LARGEST_SOURCE = MIB


class LayerUse(NamedTuple):
    path: str  # within its model
    stack: Stack
    depth: int  # how many frames of the user's lay on the stack
    is_users: bool  # whether the layer's own code is
    is_network: bool  # a functional or sequential model, which calls layers for the user
    uses: Counter[int]  # how often it has called each of its layers


def python_stack() -> Stack:
    own = [each for each in frames(sys._getframe()) if is_users_file(each.f_code.co_filename)]
    return tuple(Frame(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in reversed(own))


def within(call: LayerUse | None, stack: Stack) -> Stack:
    """A stack as it reads from where the layer was put in its model."""
    return call.stack + stack[call.depth :] if call else stack


class OriginTracker:
    def __init__(self) -> None:
        self.active = False
        self._numbers: dict[Site, int] = {}
        self._origins, self._thread = Origins(), threading.local()
        self._made = weakref.WeakKeyDictionary[Any, Stack]()  # where each layer was constructed
        self._placed = weakref.WeakKeyDictionary[Any, list[Stack]]()  # and called on symbols
        self._paths = weakref.WeakKeyDictionary[Any, str]()
        patch("make_layer", self._on_construction)
        layer_calls.listen(self._on_layer)

    @property
    def call(self) -> LayerUse | None:
        """The innermost call of a layer that is under way."""
        return getattr(self._thread, "call", None)

    def number(self, stack: Stack, layer: str = "") -> int:
        return self._numbers.setdefault(Site(stack, layer), len(self._numbers))

    def here(self) -> int:
        call = self.call
        if call and not call.is_users:
            return self.number(call.stack, call.path)
        return self.number(within(call, self._stack()), call.path if call else "")

    def _stack(self) -> Stack:
        return python_stack()

    def _replays(self) -> bool:
        """Whether gradient checkpointing is running a layer again."""
        return False

    def _infers_shapes(self) -> bool:
        return False

    def _within(self, call: LayerUse) -> AbstractContextManager[object]:
        return nullcontext()

    def _on_construction(self, call: Call) -> None:
        call()
        with suppress(TypeError, AttributeError):  # its own __hash__ may not work yet, or at all
            self._made[call.arguments[0]] = self._stack()

    def _on_layer(self, call: LayerCall) -> AbstractContextManager[None] | None:
        if not call.is_symbolic:
            return self.using(call.layer)
        caller = next(f for f in frames(sys._getframe()) if not _is_plumbing(f))
        if isinstance(call.layer, Hashable) and is_users_file(caller.f_code.co_filename):
            self._placed.setdefault(call.layer, []).append(self._stack())
        return None

    @contextmanager
    def using(self, layer: Any) -> Iterator[None]:
        if not (self.active and isinstance(layer, Hashable)):
            yield
            return
        parent = self.call
        call = self._thread.call = self._describe(layer, parent)
        try:
            with self._within(call):
                yield
        finally:
            self._thread.call = parent
            if is_keras_3(layer) and call.path and self._paths.get(layer) != call.path:
                self._note_keras_3(layer, call.path)

    def _describe(self, layer: Any, parent: LayerUse | None) -> LayerUse:
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        if parent and not parent.is_users:
            stack, depth = parent.stack, parent.depth
        else:
            stack, depth = within(parent, now := self._stack()), len(now)
        replays = not parent and self._replays()
        if replays or (parent and parent.is_network):
            placed = self._placed.get(layer) or [self._made.get(layer, ())]
            use = parent.uses[id(layer)] if parent else 0
            stack = placed[use % len(placed)] or stack
        if parent:
            parent.uses[id(layer)] += 1
            path = f"{parent.path}/{layer.name}".lstrip("/")
        elif replays:
            path = self._paths.get(layer, layer.name)
        else:
            path = "" if "Model" in kinds else layer.name
        code = getattr(getattr(type(layer), "call", None), "__code__", None)
        own = bool(code and is_users_file(code.co_filename))
        is_network = bool(kinds & {"Functional", "Sequential"}) and not own
        return LayerUse(path, stack, depth, own, is_network, Counter())

    def _note_keras_3(self, layer: Any, path: str) -> None:
        if not self._infers_shapes():
            self._paths[layer], self._origins.keras_3_classes[path] = path, type(layer).__name__
            for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
                self._origins.keras_3_layers[variable.path] = path

    def _files(self) -> set[str]:
        return {frame.file for site in self._numbers for frame in site.stack}

    def origins(self) -> Origins:
        self._origins.sites = list(self._numbers)
        for file in self._files():
            if 0 < len(text := "".join(linecache.getlines(file))) <= _LARGEST_SOURCE:
                self._origins.sources[file] = text.encode(errors="replace").decode()
        return self._origins


def _is_plumbing(frame: Any) -> bool:
    """Whether a frame only leads from a layer's caller to its call."""
    file, name = frame.f_code.co_filename, frame.f_code.co_name
    return bool(
        is_tfmems_file(file) or (name in ("__call__", "error_handler") and not is_users(file))
    )
