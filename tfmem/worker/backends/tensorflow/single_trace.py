"""Has Keras 3's stock step traced once, where TensorFlow would trace it twice.

A tf.function that makes variables is traced again, and only the second graph runs. The optimizer
and the metrics make theirs in the first step. Here those are made outside the function, as Keras
itself does with the optimizer's, so the first graph will do. Any other variable, or one made
under a `train_step` of the user's, still brings the second trace.
"""

import itertools
import sys
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch
from tfmem.worker.stack import frames, is_users, module_of

_STEP = "one_step_on_data"
_MAKERS = ("keras.src.optimizers.", "keras.src.metrics.")


def install() -> None:
    patch("first_trace", _on_first_trace)


def _on_first_trace(call: Call) -> None:
    is_step = getattr(call.arguments[0].python_function, "__name__", None) == _STEP
    applies = is_step and tf.executing_eagerly() and not tf.distribute.has_strategy()
    with tf.variable_creator_scope(_create) if applies else nullcontext():
        call()


def _create(create: Any, **given: Any) -> Any:
    if tf.is_symbolic_tensor(given["initial_value"]) or not _is_stock_state():
        return create(**given)
    with tf.init_scope():
        return create(**given | {"experimental_enable_variable_lifting": False})


def _is_stock_state() -> bool:
    """Whether an optimizer or a metric is making the variable, with none of the user's code."""
    within = list(itertools.takewhile(lambda f: f.f_code.co_name != _STEP, frames(sys._getframe())))
    if any(is_users(each.f_code.co_filename, module_of(each)) for each in within):
        return False
    return any(module_of(each).startswith(_MAKERS) for each in within)
