"""Which module is running when. The history itself has the lines behind each allocation."""

import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tfmem.worker.backends.torch.history import History
from tfmem.worker.error_boundary import Call
from tfmem.worker.keras.layer_calls import is_keras_3
from tfmem.worker.keras.origins import LayerUse, OriginTracker
from tfmem.worker.patches import patch
from tfmem.worker.stack import users_files

_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class _Thread(threading.local):
    site: int | None = None
    path = ""
    depth = 0


class TorchOrigins(OriginTracker):
    def __init__(self, history: History) -> None:
        super().__init__()
        self._history, self.running = history, _Thread()
        self._modules = weakref.WeakValueDictionary[int, Any]()
        self._names: dict[int, str] = {}  # the path of each, as of the last look
        self._inner: set[int] = set()  # those that another holds
        self.classes: dict[str, str] = {}  # by path
        self.has_news = False  # of weights that the history has not been told of
        self.on_outermost: Callable[[Call], Any] = Call.__call__
        patch("make_module", self._on_module_made)
        patch("call_module", self._on_module)

    def _on_module_made(self, call: Call) -> None:
        call()
        module = call.arguments[0]
        self._names.pop(id(module), None)  # of one that has died
        self._inner.discard(id(module))
        if not is_keras_3(module):
            self._modules[id(module)] = module

    def modules(self) -> list[tuple[Any, str]]:
        """All that are alive, each with its path in the outermost module that holds it."""
        alive = dict(self._modules)
        if any(_holds_anything(alive[key]) for key in alive.keys() - self._names.keys()):
            inner = {id(each) for module in alive.values() for each in _children(module).values()}
            self._names, self._inner = {}, inner
            for key, root in alive.items():
                if key not in inner:
                    self._name(root, "" if _children(root) else type(root).__name__)
            self.has_news = True
        return [(module, self._names.get(key, "")) for key, module in alive.items()]

    def _name(self, module: Any, path: str) -> None:
        if id(module) not in self._names:
            self._names[id(module)], self.classes[path] = path, type(module).__name__
            for name, child in _children(module).items():
                inner = path if name in _WRAPPERS else re.sub(r"/(\d+)$", r".\1", f"{path}/{name}")
                self._name(child, re.sub(r"^\.", "layer.", inner.lstrip("/")))

    def is_whole(self, module: Any) -> bool:
        """Whether it is a model, and not a part of one. A wrapper, such as DDP, does not count."""
        return id(module) not in self._inner or not self._names.get(id(module))

    def layer_of_variable(self, path: str) -> str:
        return self._origins.keras_3_layers.get(path, "")

    def _on_module(self, call: Call) -> Any:
        module, running = call.arguments[0], self.running
        if (
            id(module) not in self._names
            and id(module) in self._modules
            and _holds_anything(module)
        ):
            self.modules()
        before = running.path
        own = f"{before}/{type(module).__name__}".lstrip("/")
        running.path, running.depth = self._names.get(id(module), own), running.depth + 1
        try:
            if is_keras_3(module):  # whose own hook tells of it
                return call() if running.depth > 1 else self.on_outermost(call)
            with self._at(self.number((), running.path)):
                return call() if running.depth > 1 else self.on_outermost(call)
        finally:
            running.path, running.depth = before, running.depth - 1

    def _within(self, call: LayerUse) -> AbstractContextManager[object]:
        return self._at(self.number(() if call.is_users else call.stack, call.path))

    @contextmanager
    def _at(self, site: int) -> Iterator[None]:
        before, self.running.site = self.running.site, site
        self._history.note("sites", site)
        try:
            yield
        finally:
            self.running.site = before
            self._history.note("sites", before)

    def _files(self) -> set[str]:
        return super()._files() | set(users_files())


def _children(module: Any) -> dict[str, Any]:
    held = vars(module).get("_modules", {})
    return {name: each for name, each in held.items() if each is not None}


def _holds_anything(module: Any) -> bool:
    """Unlike a loss, which some models make anew in each step."""
    return any(vars(module).get(name) for name in ("_parameters", "_modules"))
