"""Inference, training and generation of a Keras 3 model on JAX, as its trainer compiles them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import keras

from tfmem.job.shardings import setup_code

Batch = dict[str, Any]
Step = Callable[[Any], Any]


class _NoScope:
    """Keras's distribution is set for the whole process."""

    scope = nullcontext


def make_strategy(devices: Sequence[str], sharding: str) -> Any:
    if devices[1:]:
        exec(setup_code(sharding, len(devices)), {})
    return _NoScope


def place_batch(batch: Batch, devices: Sequence[str]) -> list[Batch]:
    """Each replica gets the whole of it."""
    if (spread := keras.distribution.distribution()) is None:
        return [jax.device_put(batch)]
    replicas = spread.device_mesh.shape[0]

    def place(part: Any) -> Any:
        shape = (len(part) * replicas, *part.shape[1:])
        layout = spread.get_data_layout(shape).backend_layout
        return jax.make_array_from_callback(shape, layout, lambda _: part)

    return [jax.tree.map(place, batch)]


def _values(variables: Sequence[Any]) -> list[Any]:
    return [each.value for each in variables]


def _call(model: Any, trainable: Any, others: Any, inputs: Any, training: bool) -> Any:
    options = {"training": training} if model._call_has_training_arg else {}
    return model.stateless_call(trainable, others, inputs, return_losses=True, **options)


def inference_step(subject: Any, strategy: Any, specs: Any = None) -> Step:
    model = subject.model
    compiled = jax.jit(
        lambda weights, others, inputs: _call(model, weights, others, inputs, False)[0]
    )
    return lambda copies: jax.block_until_ready(
        compiled(
            _values(model.trainable_variables),
            _values(model.non_trainable_variables),
            copies[0]["inputs"],
        )
    )


def generation_step(subject: Any) -> Step:
    subject.watch_cache()
    step = subject.model.make_generate_function()
    return lambda copies: jax.block_until_ready(step(copies[0]["inputs"], stop_token_ids=[2]))


def training_step(subject: Any, strategy: Any, specs: Any = None) -> Step:
    model, optimizer, parts = (
        subject.model,
        subject.optimizer,
        subject.workload.gradient_accumulation,
    )
    groups = (model.trainable_variables, model.non_trainable_variables, optimizer.variables)

    def scaled_loss(trainable: Any, others: Any, slots: Any, batch: Batch) -> Any:
        outputs, others, losses = _call(model, trainable, others, batch["inputs"], True)
        terms = keras.tree.flatten(outputs)
        if loss := subject.compiled_loss:
            predicted = keras.ops.cast(terms[0], getattr(loss, "dtype", keras.config.floatx()))
            terms[0] = getattr(loss, "call", loss)(batch["labels"], predicted)
        total = sum(keras.ops.mean(term).astype("float32") for term in [*terms, *losses])
        with keras.StatelessScope(state_mapping=list(zip(groups[2], slots, strict=True))):
            return optimizer.scale_loss(total), others

    def update(state: Any, batch: Batch) -> Any:
        (_, others), gradients = jax.value_and_grad(scaled_loss, has_aux=True)(*state, batch)
        trainable, slots = optimizer.stateless_apply(state[2], gradients, state[0])
        return trainable, others, slots

    layouts = tuple([value.sharding for value in _values(group)] for group in groups)
    kept_to = {"out_shardings": layouts} if keras.distribution.distribution() else {}
    compiled = jax.jit(update, donate_argnums=0, **kept_to)

    def step(copies: list[Batch]) -> None:
        part = copies[0]
        if parts > 1:  # the optimizer sums them
            part = jax.tree.map(lambda each: each[: -(-len(each) // parts)], part)
        state = jax.block_until_ready(compiled(tuple(map(_values, groups)), part))
        for variables, values in zip(groups, state, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    return step
