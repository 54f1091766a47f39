"""What is piling up: the largest set of like objects that Python holds, and where it holds them."""

import gc
import math
import sys
import weakref
from collections import defaultdict
from typing import Any

from tfmem.units import MIB
from tfmem.worker.stack import users_frames, variables_of

_LARGE_BUFFER, _LEAST_SHARE = MIB // 16, 0.01
_BUFFERS = (bytes, bytearray, str)  # which cannot be weakly referred to


class Suspects:
    """What Python holds at one moment. It keeps none of it alive."""

    def __init__(self, where: str, steps: int, grown: int = 0) -> None:
        """`grown` is how many bytes the host has gained, which arrays have to account for."""
        self._fewest, self._least_bytes = max(steps // 2, 1), _LEAST_SHARE * grown
        self._found = defaultdict[str, dict[int, tuple[int, weakref.ref[Any] | None]]](dict)
        for holder in gc.get_objects():
            for each in _within(holder):
                if described := _describe(each, where):
                    witness = None if type(each) in _BUFFERS else weakref.ref(each)
                    self._found[described[0]][id(each)] = described[1], witness

    def culprit(self) -> str | None:
        """Of those still alive. Asking again a step later rules out what each step makes afresh."""
        many = {}
        for kind, found in self._found.items():
            alive = {
                key: size for key, (size, ref) in found.items() if not ref or ref() is not None
            }
            # A small tensor may hold a large buffer or a graph.
            is_enough = kind.endswith("tensors") or sum(alive.values()) >= self._least_bytes
            if len(alive) >= self._fewest and is_enough:
                many[kind] = alive
        if not many:
            return None
        kind = max(many, key=lambda kind: sum(many[kind].values()))
        name = _name_of_holder(set(many[kind]))
        return f"{kind}, in `{name}`" if name else kind


def _within(holder: Any) -> list[Any]:
    """What an object holds, and what is in its tuples and dicts, which gc does not track."""
    found = gc.get_referents(holder)
    untracked = [each for each in found if type(each) in (tuple, dict) and not gc.is_tracked(each)]
    return found + gc.get_referents(*untracked)


def _describe(value: Any, where: str) -> tuple[str, int] | None:
    kind = type(value)
    if kind.__name__ == "ArrayImpl" and where == "device":  # JAX's
        return f"{value.dtype}{list(value.shape)} arrays", value.nbytes
    if kind.__name__ == "Tensor" and kind.__module__ == "torch":
        name = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} tensors"
        size = value.numel() * value.element_size()
        return (name, size) if value.is_cuda == (where == "device") else None
    if kind.__name__ == "EagerTensor" and value.dtype.is_numeric:
        if where == "device" or "GPU" not in value.backing_device:
            size = math.prod(value.shape) * value.dtype.size
            return f"{value.dtype.name}{list(value.shape)} tensors", size
    elif where == "host" and kind.__name__ == "ndarray":
        size = getattr(value.base, "nbytes", value.nbytes)  # a view keeps the whole alive
        return f"{value.dtype}{list(value.shape)} arrays", size
    elif where == "host" and kind in _BUFFERS and len(value) >= _LARGE_BUFFER:
        return f"large {kind.__name__} objects", len(value)
    return None


def _name_of_holder(culprits: set[int]) -> str | None:
    """A variable of the user's, or an attribute of one, that holds several of the culprits."""
    for frame in users_frames():
        with variables_of(frame) as variables:
            names = {**frame.f_globals, **variables}
        for name, value in list(names.items()):
            if not isinstance(value, type(sys)):
                names |= {
                    f"{name}.{key}": each for key, each in getattr(value, "__dict__", {}).items()
                }
        for name, value in names.items():
            if type(value).__name__.lower().startswith(("list", "dict", "deque", "defaultdict")):
                inside = gc.get_referents(value)
                inside += gc.get_referents(*inside)  # as from an item to its attributes' dict
                inside += gc.get_referents(*(each for each in inside if type(each) is dict))
                if len(culprits.intersection(map(id, inside))) > 2:
                    return name
    return None
