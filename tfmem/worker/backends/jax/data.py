"""Looking at the batches that Keras feeds to JAX, and giving a shortened loop others."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax


def sizes(batch: Any) -> list[tuple[int, int]]:
    shapes = (tuple(leaf.shape) for leaf in jax.tree.leaves(batch) if _has_shape(leaf))
    return [(math.prod(shape), math.prod(shape[1:])) for shape in shapes]


class AdapterBatches:
    sizes = staticmethod(sizes)
    is_on_host, is_fixed, count = True, False, None
    can_vary: bool | None = None

    def __init__(self, adapter: Any) -> None:
        self.data_set = adapter

    def __iter__(self) -> Iterator[Any]:
        yield from self.data_set.get_jax_iterator()

    def map_arrays(self, function: Callable[[Any], Any], nest: Any) -> Any:
        return jax.tree.map(function, nest, is_leaf=_has_shape)

    def serving(self, batches: Callable[[], Iterator[Any]]) -> dict[str, Any]:
        def iterate(super_batch: int | None = None) -> Any:
            if not super_batch:
                return batches()
            from keras.src.trainers.data_adapters.data_adapter_utils import super_batch_iterator

            return super_batch_iterator(batches(), super_batch, jax.numpy.stack)

        return {"get_jax_iterator": iterate}


def _has_shape(part: Any) -> bool:
    """A sparse array has one, and JAX would otherwise take it for a nest of its own parts."""
    return hasattr(part, "shape")


class SkippedPredictions:
    """Keras holds every output on the card, and joins them on the host."""

    are_joined = False

    def __init__(self, outputs: Any, batches: int) -> None:
        self._fillers = [
            jax.numpy.zeros((batches * len(each), *each.shape[1:]), each.dtype)
            for each in jax.tree.leaves(outputs)
        ]

    def release(self) -> None:
        self._fillers = []
