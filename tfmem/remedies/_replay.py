"""Running layers a second time, in the backward pass, with the same result and no side effect.

tf.recompute_grad alone draws new random numbers, so its gradients belong to another dropout mask
than the loss, and it moves batch normalisation's averages twice. On Keras 3 the second run is
stateless and starts from the first one's seeds. On tf-keras the masks are kept, at a byte an
element.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from tfmem.errors import UsageError

_RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial")
_active = threading.local()  # each replica is traced on a thread of its own


def is_under_way() -> bool:
    return getattr(_active, "masks", None) is not None


def replace_call(layer: Any, replacement: Any) -> None:
    call = layer.call
    if getattr(call, "recomputes", False):
        return

    def replaced(*arguments: Any, **options: Any) -> Any:
        return replacement(layer, call, arguments, options)

    vars(layer)["call"] = tf.autograph.experimental.do_not_convert(replaced)
    layer.call.recomputes = True


def checkpointed(
    first: Callable[..., Any],
    again: Callable[..., Any],
    layers: Sequence[Any],
    given: Any,
    scope: str,
) -> Any:
    """Calls `first` on arguments and options, keeping only them; `again` redoes it when needed."""
    inner = [each for layer in layers for each in layer._flatten_layers()]
    on_keras_3 = any(isinstance(layer, keras.layers.Layer) for layer in inner)
    for layer in (each for each in inner if not on_keras_3 and _is_dropout(each)):
        replace_call(layer, _repeatable_dropout)
    flat = tf.nest.flatten(given)
    places = [index for index, each in enumerate(flat) if _is_differentiable(each)]
    if not places:
        return first(*given[0], **given[1])
    state = _state_of(layers) if on_keras_3 else None
    given_masks = [getattr(each, "_keras_mask", None) for each in flat]  # a layer may delete one
    masks: list[Any] = []
    outputs_seen: list[Any] = []  # the first run's, with those that have gradients left out
    keras_masks: list[Any] = []

    def run(*tensors: Any) -> list[Any]:
        values = list(flat)
        for index, tensor in zip(places, tensors, strict=True):
            values[index] = _with_keras_mask(tensor, given_masks[index])
        these, those = tf.nest.pack_sequence_as(given, values)
        _active.replaying = bool(outputs_seen)
        _active.masks = iter(masks) if outputs_seen else masks
        try:
            around = _replaying(inner, state, scope) if outputs_seen else _without_losses(inner)
            with around as reads:
                outputs = (again if outputs_seen else first)(*these, **those)
        finally:
            _active.masks = None
        leaves = tf.nest.flatten(outputs)
        results = [each for each in leaves if _is_differentiable(each)]
        if not outputs_seen:
            left_out = [... if _is_differentiable(each) else each for each in leaves]
            outputs_seen.append(tf.nest.pack_sequence_as(outputs, left_out))
            keras_masks.extend(getattr(each, "_keras_mask", None) for each in results)
        return [_differentiated_after(reads, each) for each in results] if reads else results

    results = tf.nest.flatten(tf.recompute_grad(run)(*(flat[index] for index in places)))
    # Masks are small only once they are made. Left to the backward pass, their sources stay.
    with tf.control_dependencies(masks):
        computed = map(_with_keras_mask, [tf.identity(each) for each in results], keras_masks)
    return tf.nest.map_structure(lambda x: next(computed) if x is ... else x, outputs_seen[0])


def _differentiated_after(reads: list[Any], result: Any) -> Any:
    """Holds back a result's gradient until the second run has read its weights.

    TensorFlow orders each read before that weight's update, but its dependency optimizer drops
    some of those edges. The second run would then sometimes see a weight that has been updated.
    """

    @tf.custom_gradient
    def passed_on(tensor: Any) -> Any:
        def gradient(upstream: Any) -> Any:
            with tf.control_dependencies(reads):
                return tf.identity(upstream)

        return tf.identity(tensor), gradient

    return passed_on(result)


def _with_keras_mask(tensor: Any, mask: Any) -> Any:
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def _state_of(layers: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The present values of the seeds and statistics, which the first run is about to change."""
    variables = (each for layer in layers for each in layer.non_trainable_variables)
    return [(each, tf.identity(each.value)) for each in variables if len(each.shape) < 2]


@contextmanager
def _without_losses(layers: Sequence[Any]) -> Iterator[None]:
    def counts() -> list[int]:
        added = (getattr(layer, "_eager_losses", []) + layer._losses for layer in layers)
        return list(map(len, added))

    before = counts()
    yield
    for layer, earlier, later in zip(layers, before, counts(), strict=True):
        if later > earlier:
            raise UsageError(
                f"{layer.name} adds a loss of its own, whose gradient recomputing would lose. "
                "Name the other layers, as in tfmem.remedies.recompute(model, layers=[...])."
            )


@contextmanager
def _replaying(layers: Sequence[Any], state: Any, scope: str) -> Iterator[list[Any]]:
    """Gives a list, which on leaving holds the ops of a graph that have read a variable."""
    reads: list[Any] = []
    graph = tf.compat.v1.get_default_graph() if tf.inside_function() else None
    start, random_ops = graph.num_operations() if graph else 0, _RANDOM_OPS
    name = f"recomputed/{scope}/".replace("//", "/")
    with graph.name_scope(name) if graph else tf.name_scope(name):
        if state is not None:
            with keras.StatelessScope(state, initialize_variables=False):
                yield reads
        else:
            random_ops = (*_RANDOM_OPS, "StatelessRandom")  # type: ignore[assignment]
            with _without_updates(layers):
                yield reads
    for op in graph.get_operations()[start:] if graph else ():
        reads += [op] if op.type == "ReadVariableOp" else []
        if op.type.startswith(random_ops):
            raise UsageError(
                f"{op.name} draws random numbers outside a Dropout layer, so recomputing it "
                "would give wrong gradients. Leave its layer out of `layers`."
            )


@contextmanager
def _without_updates(layers: Sequence[Any]) -> Iterator[None]:
    for layer in layers:
        vars(layer)["add_update"] = lambda *_, **__: None
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("add_update", None)


def _is_dropout(layer: Any) -> bool:
    return any(kind.__name__ == "Dropout" for kind in type(layer).__mro__)


def _repeatable_dropout(layer: Any, call: Any, arguments: Any, options: dict[str, Any]) -> Any:
    masks = getattr(_active, "masks", None)
    if masks is None or options.get("training") in (None, False) or layer.rate == 0:
        return call(*arguments, **options)
    inputs = arguments[0] if arguments else options.pop("inputs")
    if _active.replaying:
        kept = next(masks)
    else:
        kept = tf.not_equal(call(tf.ones_like(inputs), **options), 0)
        masks.append(kept)
    return tf.where(kept, inputs * (1 / (1 - layer.rate)), tf.zeros([], inputs.dtype))


def _is_differentiable(value: Any) -> bool:
    return bool(isinstance(value, tf.Tensor) and value.dtype.is_floating)
