"""Looking at the batches of a tf.data.Dataset, and giving a shortened loop others."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfmem.worker.error_boundary import Call

_skipped: list["SkippedPredictions"] = []  # of the calls that are under way


def sizes(batch: Any) -> list[tuple[int, int]]:
    found = []
    for part in tf.nest.flatten(batch):
        if isinstance(part, tf.RaggedTensor):
            rows = np.diff(part.row_splits.numpy())
            found.append((math.prod(part.flat_values.shape), int(rows.max(initial=0))))
        elif isinstance(part, tf.SparseTensor):
            found.append((part.values.shape[0], math.prod(part.dense_shape.numpy().tolist())))
        elif isinstance(part, tf.Tensor) and part.dtype == tf.string:  # a model may split it
            lengths = [len(each) for each in np.array(part.numpy(), object).flat]
            found.append((sum(lengths), max(lengths, default=0)))
        else:
            for inner in tf.nest.flatten(part, expand_composites=True):
                if hasattr(inner, "shape"):
                    found.append((math.prod(shape := tuple(inner.shape)), math.prod(shape[1:])))
    return found


class DatasetBatches:
    sizes = staticmethod(sizes)

    def __init__(self, dataset: Any) -> None:
        self.data_set, self._is_plain = dataset, isinstance(dataset, tf.data.Dataset)
        self.is_on_host = self._is_plain and "GPU" not in dataset._variant_tensor.device
        specs = [each for each in tf.nest.flatten(dataset.element_spec) if hasattr(each, "shape")]
        self.can_vary: bool | None = any(
            not isinstance(each, tf.TensorSpec)
            or each.dtype == tf.string
            or not each.shape[1:].is_fully_defined()
            for each in specs
        )
        self.is_fixed = not self.can_vary and all(each.shape.is_fully_defined() for each in specs)

    def __iter__(self) -> Iterator[Any]:
        """On the host, as a sparse or ragged batch is put together by ops whose values matter."""
        batches = iter(self.data_set)
        while True:
            with tf.device("CPU:0"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    @functools.cached_property
    def count(self) -> float | None:
        told = int(self.data_set.cardinality()) if self._is_plain else tf.data.UNKNOWN_CARDINALITY
        return {tf.data.INFINITE_CARDINALITY: math.inf, tf.data.UNKNOWN_CARDINALITY: None}.get(
            told, told
        )

    def map_arrays(self, function: Callable[[Any], Any], nest: Any) -> Any:
        with tf.device("CPU:0"):
            return tf.nest.map_structure(lambda x: function(x) if hasattr(x, "shape") else x, nest)

    def serving(self, batches: Callable[[], Iterator[Any]]) -> dict[str, Any]:
        """They come with the original's spec, so that a step is traced the same."""
        spec = self.data_set.element_spec
        dataset = tf.data.Dataset.from_generator(batches, output_signature=spec)
        return dict.fromkeys(("get_tf_dataset", "get_dataset"), lambda: dataset)


def batches_of(adapter: Any) -> DatasetBatches | None:
    name = "get_tf_dataset" if hasattr(adapter, "get_tf_dataset") else "get_dataset"
    try:
        dataset = getattr(adapter, name)()
    except Exception:  # it reads the script's first batches, and Keras is about to do the same
        return None
    # Keras gets this same one, or arrays would be copied to the card twice. It refers to its
    # adapter, so a strong reference would keep the script's data until Python next collects.
    setattr(adapter, name, weakref.ref(dataset))
    return DatasetBatches(dataset)


class SkippedPredictions:
    """Keras holds every output on the card, and joins them there."""

    def __init__(self, outputs: Any, batches: int) -> None:
        tensors = filter(tf.is_tensor, tf.nest.flatten(outputs))
        self.fillers = {id(each): _like(each, batches) for each in tensors}  # by the first output
        self.are_joined = False
        _skipped.append(self)

    def release(self) -> None:
        _skipped.remove(self)
        self.fillers = {}


def join_with_skipped(call: Call) -> Any:
    first, *rest = call.arguments[0]
    skipped = next((each for each in _skipped if id(first) in each.fillers), None)
    if skipped:
        call.arguments = ([first, *skipped.fillers[id(first)], *rest],)
        skipped.are_joined = True
    return call()


def _like(output: Any, count: int) -> list[Any]:
    if not (isinstance(output, tf.Tensor) and output.shape.rank and output.dtype != tf.string):
        return [output] * count
    with tf.device(output.device):
        return [tf.zeros([count * output.shape[0], *output.shape[1:]], output.dtype)]
