"""Looking at the batches that PyTorch is fed, and giving a shortened loop others."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree, data

from tfmem.keras_arguments import flatten


def sizes(batch: Any) -> list[tuple[int, int]]:
    """An object of the script's own that is a batch, as a graph is, has its tensors' sizes."""
    leaves = [each for each in flatten(batch) if not callable(each)]  # as a module is
    inner = (getattr(each, "__dict__", {}) for each in leaves if not hasattr(each, "shape"))
    shapes = (tuple(each.shape) for each in leaves + flatten(list(inner)) if _is_array(each))
    return [(math.prod(shape), math.prod(shape[1:])) for shape in shapes]


def _is_array(part: Any) -> bool:
    return hasattr(part, "shape") and not getattr(part, "is_nested", False)


class Batches:
    sizes = staticmethod(sizes)
    is_on_host, is_fixed = True, False
    count: int | None = None
    can_vary: bool | None = None

    def __init__(self, data_set: Any) -> None:
        self.data_set = data_set

    def __iter__(self) -> Iterator[Any]:
        yield from self.data_set

    def map_arrays(self, function: Callable[[Any], Any], nest: Any) -> Any:
        return _pytree.tree_map(lambda part: function(part) if _is_array(part) else part, nest)

    def serving(self, batches: Callable[[], Iterator[Any]]) -> dict[str, Any]:
        return {"get_torch_dataloader": batches}


class AdapterBatches(Batches):
    def __iter__(self) -> Iterator[Any]:
        yield from self.data_set.get_torch_dataloader()


def is_cut_from_tensors(loader: Any) -> bool:
    """If so, only its last batch can differ from the rest."""
    source = loader.dataset
    while type(source) is data.Subset:
        source = source.dataset
    is_plain = loader.collate_fn is data.default_collate and loader.batch_size is not None
    return is_plain and type(source) is data.TensorDataset


class SkippedPredictions:
    """Keras holds every output on the card, and joins them on the host."""

    are_joined = False

    def __init__(self, outputs: Any, batches: int) -> None:
        self._fillers = [
            each.new_empty((batches * len(each), *each.shape[1:]))
            for each in flatten(outputs)
            if isinstance(each, torch.Tensor)
        ]

    def release(self) -> None:
        self._fillers = []
