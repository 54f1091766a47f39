"""Gradient accumulation through `fit`."""

from typing import Any

import tensorflow as tf
import tf_keras

from tfmem.errors import UsageError, require_count
from tfmem.keras_arguments import KERAS_BATCH_SIZE, by_name, first_array


def accumulate(model: Any, parts: int) -> None:
    """Makes `model.fit` run each batch in `parts` smaller steps, with one update for them all.

    On Keras 3 this is the optimizer's own `gradient_accumulation_steps`, with the batches divided
    to match. Keep the batch size as it was. Batch normalisation and callbacks see each part.

    Raises:
        UsageError: From `fit`, if its data are not arrays or a tf.data.Dataset, or if the
            optimizer has already trained without accumulating.
    """
    require_count("parts", parts, 2**20)

    def fit(*arguments: Any, **options: Any) -> Any:
        keras_own = [vars(each)["fit"] for each in type(model).__mro__ if "fit" in vars(each)][-1]
        if (given := by_name(keras_own, arguments, options)) is None:
            return type(model).fit(model, *arguments, **options)
        return type(model).fit(model, **in_parts(model, parts, given))

    vars(model)["fit"], vars(fit)["parts"] = fit, parts


def in_parts(model: Any, parts: int, given: dict[str, Any]) -> dict[str, Any]:
    """Has the optimizer accumulate, and returns `fit`'s arguments with their batches divided."""
    given = dict(given)
    if parts == 1:
        return given
    for data, size, steps in (
        ("x", "batch_size", "steps_per_epoch"),
        ("validation_data", "validation_batch_size", "validation_steps"),
    ):
        if isinstance(given.get(data), tf.data.Dataset):
            given[data] = given[data].flat_map(lambda *batch: _parts_of(batch, parts))
        elif first_array(given.get(data)) is not None:
            whole = given.get(size) or (KERAS_BATCH_SIZE if data == "x" else None)
            given[size] = whole and -(-whole // parts)
        elif data == "x":
            raise UsageError(
                "tfmem can divide only the batches of arrays or of a tf.data.Dataset. Make the "
                f"batches {parts} times smaller yourself, and give a Keras 3 optimizer "
                f"gradient_accumulation_steps={parts}."
            )
        else:
            continue
        given[steps] = given.get(steps) and given[steps] * parts
    if isinstance(model, tf_keras.Model):
        _accumulate_on_tf_keras(model.optimizer, parts)
    else:
        _accumulate_on_keras_3(getattr(model.optimizer, "inner_optimizer", model.optimizer), parts)
    return given


def _parts_of(batch: tuple[Any, ...], parts: int) -> Any:
    whole = batch if len(batch) > 1 else batch[0]
    first = next(each for each in tf.nest.flatten(whole) if each is not None)
    count = tf.cast(tf.shape(first)[0], tf.int64)
    size = (count + parts - 1) // parts

    def part(start: Any) -> Any:
        return tf.nest.map_structure(lambda x: x if x is None else x[start : start + size], whole)

    return tf.data.Dataset.range(0, count, size).map(part)


def _accumulate_on_keras_3(optimizer: Any, parts: int) -> None:
    if optimizer.built and optimizer.gradient_accumulation_steps != parts:
        raise UsageError(
            "The optimizer was built without accumulation. Compile the model with a new one first."
        )
    optimizer.gradient_accumulation_steps = parts


def _accumulate_on_tf_keras(optimizer: Any, parts: int) -> None:
    if getattr(optimizer.apply_gradients, "parts", None) == parts:
        return
    if tf.distribute.has_strategy() or getattr(optimizer, "_distribute_strategy", None):
        raise UsageError("Under a strategy on tf-keras, use accumulate_gradients in a custom step.")
    sums: dict[Any, Any] = {}
    count = tf.Variable(0, dtype=tf.int64, trainable=False)

    def apply_gradients(pairs: Any, *arguments: Any, **options: Any) -> Any:
        pairs = [pair for pair in pairs if pair[0] is not None]
        for gradient, variable in pairs:
            if variable.ref() not in sums:
                with tf.init_scope():
                    dtype = getattr(variable, "true_dtype", variable.dtype)
                    sums[variable.ref()] = tf.Variable(tf.zeros(variable.shape, dtype), False)
            sums[variable.ref()].assign_add(tf.convert_to_tensor(gradient) / parts)

        def update() -> None:
            means = [(tf.identity(sums[variable.ref()]), variable) for _, variable in pairs]
            type(optimizer).apply_gradients(optimizer, means, *arguments, **options)
            for _, variable in pairs:
                sums[variable.ref()].assign(tf.zeros_like(sums[variable.ref()]))

        tf.cond(count.assign_add(1) % parts == 0, update, lambda: None)

    replacement = tf.autograph.experimental.do_not_convert(apply_gradients)
    replacement.parts, vars(optimizer)["apply_gradients"] = parts, replacement
