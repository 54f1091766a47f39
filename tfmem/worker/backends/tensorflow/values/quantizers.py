"""Spares the host Keras's quantizing of weights that the simulated card never computed.

Keras copies each weight to NumPy and back. These leave the same tensors on the card.
"""

import inspect
import math
from typing import Any

import tensorflow as tf

from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch

_LEAST_ELEMENTS = 2**20


def install() -> None:
    patch("quantize_on_host", _abs_max)
    patch("quantize_groups_on_host", _in_groups)
    patch("pack_on_host", _pack)


def _is_large(weight: Any) -> bool:
    return tf.executing_eagerly() and math.prod(weight.shape) >= _LEAST_ELEMENTS


def _abs_max(call: Call) -> Any:
    given = _by_name(call)
    weight, axis = given["inputs"], given["axis"]
    if not (given.get("to_numpy") and _is_large(weight)):
        return call()
    reduced = {each % len(weight.shape) for each in tf.nest.flatten(axis)}
    scale = [1 if index in reduced else size for index, size in enumerate(weight.shape)]
    return tf.zeros(weight.shape, given["dtype"]), tf.ones(scale, weight.dtype)


def _in_groups(call: Call) -> Any:
    given = _by_name(call)
    weight = given["inputs"]
    if not (given.get("to_numpy") and _is_large(weight)):
        return call()
    groups = math.ceil(weight.shape[0] / given["block_size"]), weight.shape[1]
    values = tf.zeros(weight.shape, given["dtype"])
    return values, tf.ones(groups, weight.dtype), tf.zeros(groups, "int8")


def _pack(call: Call) -> Any:
    given = _by_name(call)
    values, axis = given["arr"], given["axis"]
    if not _is_large(values):
        return call()
    shape = list(values.shape)
    shape[axis] = math.ceil(shape[axis] / 2)
    return tf.zeros(shape, values.dtype), tuple(shape), values.shape[axis]


def _by_name(call: Call) -> dict[str, Any]:
    bound = inspect.signature(call.function).bind(*call.arguments, **call.options)
    bound.apply_defaults()
    return bound.arguments
