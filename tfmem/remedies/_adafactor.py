"""Adafactor that stores only its factors."""

import functools
import importlib
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tfmem.remedies._backend import is_on_jax, require_a_known_backend

# TensorFlow's own ops under the names of keras.ops, which may be on another backend.
_TF_OPS = SimpleNamespace(
    **{name: getattr(tf, name) for name in ("cast", "convert_to_tensor", "maximum", "minimum")},
    **{"mean": tf.reduce_mean, "rsqrt": tf.math.rsqrt, "sqrt": tf.sqrt, "square": tf.square},
)


@tf_keras.saving.register_keras_serializable("tfmem")
class LeanAdafactor(tf_keras.optimizers.Adafactor):
    """Keras's Adafactor, with the same arguments and updates, and almost no state.

    Adafactor (Shazeer and Stern, 2018) keeps a matrix's second moment as one row and one
    column. Both kinds of Keras store their product as well, which is as large as the weights.

    It is an optimizer of tf-keras's. Keras 3's `compile` takes it too, and makes its own of it.
    """

    def build(self, var_list: Any) -> None:
        if getattr(self, "_built", False):
            return
        tf_keras.optimizers.Optimizer.build(self, var_list)
        self._built = True
        self._rows, self._columns = [], []
        for variable in var_list:
            row, column = _factor_shapes(variable)
            self._rows.append(self.add_variable_from_reference(variable, "row", row))
            self._columns.append(self.add_variable_from_reference(variable, "column", column))

    def update_step(self, gradient: Any, variable: Any) -> None:
        index = self._index_dict[self._var_key(variable)]
        _update(self, index, gradient, variable, self.learning_rate)


@keras.saving.register_keras_serializable("tfmem")
class LeanAdafactor3(keras.optimizers.Adafactor):
    def build(self, var_list: Any) -> None:
        if self.built:
            return
        keras.optimizers.Optimizer.build(self, var_list)
        self._rows, self._columns = [], []
        for variable in var_list:
            name, (row, column) = variable.path.replace("/", "_"), _factor_shapes(variable)
            self._rows.append(self.add_variable(row, dtype=variable.dtype, name=f"{name}_row"))
            self._columns.append(
                self.add_variable(column, dtype=variable.dtype, name=f"{name}_col")
            )

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        _update(self, self._get_variable_index(variable), gradient, variable, learning_rate)


def _factor_shapes(variable: Any) -> tuple[list[int], list[int]]:
    """A vector has nothing to factor, so it keeps its whole moment in the place of a row."""
    shape = list(variable.shape)
    return (shape[:-1], shape[:-2] + shape[-1:]) if len(shape) > 1 else (shape, [])


def _update(optimizer: Any, index: int, gradient: Any, variable: Any, learning_rate: Any) -> None:
    """In a graph, one variable at a time, or each one's temporaries could be live together."""
    if isinstance(optimizer, LeanAdafactor3) and keras.backend.backend() != "tensorflow":
        variable.assign_sub(_change(keras.ops, optimizer, index, gradient, variable, learning_rate))
        return
    graph = tf.compat.v1.get_default_graph() if tf.inside_function() else None
    with tf.control_dependencies(getattr(graph, "_tfmem_last_change", [])):
        change = _change(_TF_OPS, optimizer, index, gradient, variable, learning_rate)
    if graph is not None:
        graph._tfmem_last_change = [change]
    variable.assign_sub(change)


def _change(
    ops: Any, optimizer: Any, index: int, gradient: Any, variable: Any, learning_rate: Any
) -> Any:
    row, column = optimizer._rows[index], optimizer._columns[index]
    step = ops.cast(optimizer.iterations + 1, variable.dtype)
    kept = 1 - step**optimizer.beta_2_decay
    gradient = ops.convert_to_tensor(gradient)
    squares = ops.square(gradient) + optimizer.epsilon_1

    def root_mean_square(tensor: Any) -> Any:
        return ops.sqrt(ops.mean(ops.square(tensor)))

    def average_into(slot: Any, value: Any) -> Any:
        average = kept * slot + (1 - kept) * value
        slot.assign(average)
        return average

    if len(variable.shape) > 1:
        rows = average_into(row, ops.mean(squares, -1))
        columns = average_into(column, ops.mean(squares, -2))
        rows /= ops.mean(rows, -1, keepdims=True)
        moment = rows[..., :, None] * columns[..., None, :]
    else:
        moment = average_into(row, squares)
    direction = gradient * ops.rsqrt(moment)
    direction /= ops.maximum(root_mean_square(direction) / optimizer.clip_threshold, 1)
    rate = ops.minimum(ops.cast(learning_rate, variable.dtype), ops.rsqrt(step))
    size = ops.maximum(root_mean_square(variable), optimizer.epsilon_2)
    return rate * size * direction


def lighten_optimizer(model: Any, learning_rate: float = 1e-3) -> None:
    """Gives a compiled model a LeanAdafactor for its optimizer, keeping any loss scaling."""
    require_a_known_backend(model, "lighter optimizer")
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if isinstance(inner, LeanAdafactor | LeanAdafactor3):
        return
    library, kind = (keras, LeanAdafactor3)
    if isinstance(model, tf_keras.Model):
        library, kind = tf_keras, LeanAdafactor
    with nullcontext() if is_on_jax(model) else model.distribute_strategy.scope():
        optimizer = kind(learning_rate)
        if inner is not model.optimizer:
            optimizer = library.mixed_precision.LossScaleOptimizer(optimizer)
    model.optimizer, model.train_function = optimizer, None


def _teach_keras_3() -> None:
    """Has Keras 3's `compile`, which refuses any optimizer of tf-keras's, convert this one."""
    module: Any = importlib.import_module("keras.src.optimizers")
    usual = module.get

    @functools.wraps(usual)
    def get(identifier: Any) -> Any:
        if type(identifier) is not LeanAdafactor:
            return usual(identifier)
        config, known = identifier.get_config(), LeanAdafactor3().get_config()
        if isinstance(config["learning_rate"], np.floating):
            config["learning_rate"] = float(config["learning_rate"])
        return LeanAdafactor3.from_config({key: config[key] for key in config.keys() & known})

    module.get = get


_teach_keras_3()
