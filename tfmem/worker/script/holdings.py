"""How much of the card the script's growing lists and dicts take in an iteration."""

import gc
import math
import weakref
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

_DEEPEST = 3
_LEAST_TAKEN = {"Tensor": 512, "ArrayImpl": 256, "EagerTensor": 256}  # bytes, even by a scalar


class Holding(NamedTuple):
    rate: float  # in bytes an iteration
    witness: weakref.ref[Any]  # one of its tensors, which lives for as long as they are kept


def holdings(gains: Iterable[tuple[list[Any], float]]) -> list[Holding]:
    """Each of `gains` has the latest items, from the last back, and how many come an iteration."""
    found, seen = list[Holding](), set[int]()
    for items, often in gains:
        seen.update(map(id, _leaves(items[-1:])))  # as what every item shares takes no more room
        new = {id(each): each for each in _leaves(items[:-1]) if id(each) not in seen}
        seen.update(new)
        if size := sum(map(_bytes_taken, new.values())):
            largest = max(new.values(), key=_bytes_on_card)
            found.append(Holding(size / (len(items) - 1) * often, weakref.ref(largest)))
    return found


def _leaves(nest: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """Its tensors on the card. It goes only so deep, as an item may hold itself."""
    if _bytes_on_card(nest):
        yield nest
    elif depth and not (callable(nest) or isinstance(nest, ModuleType)):
        for each in gc.get_referents(nest):
            yield from _leaves(each, depth - 1)


def _bytes_taken(tensor: Any) -> int:
    return max(_bytes_on_card(tensor), _LEAST_TAKEN[type(tensor).__name__])


def _bytes_on_card(value: Any) -> int:
    kind = type(value)
    if kind.__name__ == "ArrayImpl" and not value.is_deleted():  # JAX's
        is_on_card = all(each.platform != "cpu" for each in value.devices())
        return is_on_card * math.prod(value.sharding.shard_shape(value.shape)) * int(value.itemsize)
    if kind.__name__ == "Tensor" and kind.__module__ == "torch":
        if not value.is_cuda or str(value.layout) != "torch.strided":
            return 0
        return int(min(value.numel() * value.element_size(), value.untyped_storage().nbytes()))
    if kind.__name__ == "EagerTensor" and "GPU" in value.backing_device:
        return int(math.prod(value.shape) * value.dtype.size)
    return 0
