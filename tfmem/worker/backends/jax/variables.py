"""The weights and the optimizer's state on JAX, with the shard of each that lies on each card."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tfmem.job.protocol import EVERY_CARD, Variable
from tfmem.structs import replace
from tfmem.worker.backends.jax.state import Kind, Role, kind_of
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch
from tfmem.worker.stack import maker_of_variable


class Variables:
    def __init__(self, here: Callable[[], int]) -> None:
        """`here` gives the number of the site that is running."""
        self._here, self.known = here, Counter[Kind]()
        self._new: list[tuple[Variable, Any, Callable[[], Any]]] = []  # with a sharding, an owner
        patch("make_keras_variable", self._on_keras_variable)

    def _on_keras_variable(self, call: Call) -> None:
        call()
        variable = call.arguments[0]
        with contextlib.suppress(TypeError):  # a type that NumPy does not know has no size here
            whole = self._whole(variable.path, maker_of_variable(), variable)
            self.known[kind_of(variable)] += 1
            self._new.append((whole, _sharding_of(variable), weakref.ref(variable)))

    def add_arrays(self, arrays: Iterable[tuple[Role, str, Any]]) -> None:
        """Takes a step's arguments, less as many of each kind as are known from another step."""
        seen = Counter[Kind]()
        for role, name, array in sorted(arrays, key=lambda each: each[0] != "weights"):
            seen[kind := kind_of(array)] += role != "inputs"
            if role == "inputs" or seen[kind] > self.known[kind]:
                name = name or "(an argument of a step)"
                whole = replace(self._whole(name, role, array), is_argument=True)
                self._new.append((whole, array.sharding, lambda: None))
        self.known |= seen

    def _whole(self, name: str, role: Role, array: Any) -> Variable:
        shape, dtype = kind_of(array)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return Variable(name, role, shape, dtype, size, "GPU:0", self._here())

    def take_new(self, cards: list[Any]) -> Iterator[Variable]:
        new, self._new = self._new, []
        for whole, first, owner in new:
            if (sharding := _sharding_of(owner()) or first) is None:
                yield whole
            elif sharding.memory_kind not in ("pinned_host", "unpinned_host"):
                shape = tuple(sharding.shard_shape(whole.shape))
                shards = math.prod(whole.shape) // max(math.prod(shape), 1) or 1
                part = replace(whole, shape=shape, bytes=whole.bytes // shards, shards=shards)
                labels = [f"GPU:{n}" for n, card in enumerate(cards) if card in sharding.device_set]
                for label in [EVERY_CARD] if labels[1:] and len(labels) == len(cards) else labels:
                    yield replace(part, device=label)


def _sharding_of(variable: Any) -> Any:
    """None while it has no value, as Keras's has none during `fit`."""
    return getattr(getattr(variable, "_value", None), "sharding", None)
