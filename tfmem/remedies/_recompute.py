"""Gradient checkpointing of a model's blocks."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.engine import base_layer_utils

from tfmem.errors import UsageError
from tfmem.remedies import _checkpoint_on_jax, _replay, _segments
from tfmem.remedies._backend import is_on_jax, require_a_known_backend


def recompute(model: Any, layers: Sequence[Any] | None = None) -> list[Any]:
    """Gradient checkpointing: layers drop their activations, and redo them in the backward pass.

    Weights, their names and checkpoints are unaffected, and so are the loss, the gradients and
    batch normalisation's moving statistics.

    Args:
        model: A model on tf-keras or Keras 3, whose inputs are known.
        layers: The layers to treat. If None, a functional or sequential model is cut into blocks
            where least has to be kept. In any other they are the blocks that it keeps in lists,
            which in a transformer are its layers.

    Returns:
        The layers that were treated.

    Raises:
        UsageError: There are no such blocks. From a step: running one twice would change the
            result.
    """
    require_a_known_backend(model, "recompute")
    treated = _treat(model) if layers is None else _treat_layers(layers)
    if not treated:
        raise UsageError(
            f"{model.name} has no blocks to recompute. Build it first, or name them, as in "
            "tfmem.remedies.recompute(model, layers=[...])."
        )
    if getattr(model, "train_function", None) is not None:
        model.train_function = None
    return treated


def _graph_of(layer: Any) -> Any:
    graph = getattr(layer, "_functional", None) or layer
    return graph if getattr(graph, "_nodes_by_depth", None) else None


def _treat(model: Any) -> list[Any]:
    graph = _graph_of(model)
    if graph is None:
        return [layer for part in _parts(model) for layer in part]
    steps = list(_segments.steps_of(graph))
    if not steps:
        return []
    largest = max(steps, key=_segments.cost)
    is_base = 2 * _segments.cost(largest) > sum(map(_segments.cost, steps))
    if is_base and hasattr(largest.operation, "weights") and (inner := _treat(largest.operation)):
        return inner
    segments = _segments.segments_of(steps, graph.outputs)
    _run_in_segments(graph, segments)
    return [layer for segment in segments for layer in segment.layers]


def _parts(layer: Any) -> Iterator[list[Any]]:
    listed = [
        each
        for name, value in vars(layer).items()
        if isinstance(value, list) and not name.startswith("_")
        for each in value
    ]
    for child in layer._flatten_layers(include_self=False, recursive=False):
        is_block = (child.weights or not child.built) and len(list(child._flatten_layers())) > 1
        if is_block and any(child is each for each in listed):
            yield _treat_layers([child])
        else:
            yield _treat(child)


def _treat_layers(layers: Sequence[Any]) -> list[Any]:
    for layer in layers:
        _replay.replace_call(layer, _checkpointed_layer)
    return list(layers)


def _training(layer: Any) -> Any:
    """The mode of the call that is under way, which a layer need not take as an argument."""
    if isinstance(layer, tf_keras.layers.Layer):
        return base_layer_utils.call_context().training
    from keras.src.backend.common import global_state

    return getattr(global_state.get_global_attribute("current_call_ctx"), "training", None)


def _is_wanted(layers: Sequence[Any], training: Any) -> bool:
    is_built = all(layer.built for layer in layers)
    return is_built and training is not False and not _replay.is_under_way()


def _checkpointed_layer(layer: Any, call: Any, arguments: Any, options: dict[str, Any]) -> Any:
    training = options.get("training", _training(layer))
    if not _is_wanted([layer], training):
        return call(*arguments, **options)

    if is_on_jax(layer):
        return _checkpoint_on_jax.checkpointed(call, [layer], (arguments, options))

    def again(*these: Any, **those: Any) -> Any:
        # Through __call__, as the backward pass is outside the scope that casts its variables.
        return layer(*these, **({"training": training} | those))

    scope = tf.get_current_name_scope().rpartition("/")[0]
    return _replay.checkpointed(call, again, [layer], (arguments, options), scope)


def _run_in_segments(graph: Any, segments: list[_segments.Segment]) -> None:
    on_tf_keras = isinstance(graph, tf_keras.layers.Layer)
    name = "_run_internal_graph" if on_tf_keras else "_run_through_graph"
    usual = functools.partial(getattr(type(graph), name), graph)

    def run(inputs: Any, *arguments: Any, **options: Any) -> Any:
        training, tensors = _training(graph), tf.nest.flatten(inputs)
        is_symbolic = any("KerasTensor" in type(each).__name__ for each in tensors)
        if is_symbolic or "call_fn" in options or not _is_wanted([], training):
            return usual(inputs, *arguments, **options)
        if on_tf_keras:
            pairs = zip(graph._flatten_to_reference_inputs(inputs), graph.inputs, strict=False)
            tensors = [graph._conform_to_reference_input(*pair) for pair in pairs]
        values = dict(zip(map(id, graph.inputs), tensors, strict=False))
        for segment in segments:
            function = segment.function(training, options.get("operation_fn"))
            given = [values[key] for key in segment.inputs]
            # The last is not recomputed, as the backward pass starts there.
            if segment is segments[-1] or not _is_wanted(segment.layers, training):
                results = function(*given)
            elif is_on_jax(graph):
                results = _checkpoint_on_jax.checkpointed(function, segment.layers, (given, {}))
            else:
                scope, layers = tf.get_current_name_scope(), segment.layers
                results = _replay.checkpointed(function, function, layers, (given, {}), scope)
            values.update(zip(segment.outputs, results, strict=True))
        structure = graph._nested_outputs if on_tf_keras else graph._outputs_struct
        by_identity = {id(each): values[id(each)] for each in graph.outputs}
        return tf.nest.map_structure(lambda each: by_identity[id(each)], structure)

    vars(graph)[name] = tf.autograph.experimental.do_not_convert(run)
