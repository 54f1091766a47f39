"""Recomputing Keras's layers on JAX, which traces them once and so repeats their randomness.

What a layer leaves beside its outputs (new seeds and statistics, losses and masks) has to leave
the checkpoint as a result too.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope


def checkpointed(function: Callable[..., Any], layers: Sequence[Any], given: Any) -> Any:
    """Calls a function on arguments and options, and keeps only those for the backward pass."""
    jax, scope = importlib.import_module("jax"), get_stateless_scope()
    if scope is None:  # and so no derivative is being taken
        return function(*given[0], **given[1])
    state, losses = dict(scope.state_mapping), len(scope.losses)
    leaves, structure = jax.tree.flatten(given)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]

    def with_masks(arrays: Any) -> list[Any]:
        return [(each, get_keras_mask(each)) for each in arrays]

    def masked(pairs: Any) -> list[Any]:
        for array, mask in pairs:
            set_keras_mask(array, mask)
        return [array for array, _ in pairs]

    shape_of_outputs = []

    def run(pairs: Any) -> Any:
        own = dict(zip(places, masked(pairs), strict=True))
        these, those = structure.unflatten([own.get(n, leaf) for n, leaf in enumerate(leaves)])
        outputs, shape = jax.tree.flatten(function(*these, **those))
        shape_of_outputs.append(shape)
        changed = {
            key: now for key, now in scope.state_mapping.items() if state.get(key) is not now
        }
        return with_masks(outputs), changed, scope.losses[losses:]

    pairs, changed, added = jax.checkpoint(run)(with_masks(leaves[place] for place in places))
    scope.state_mapping.update(changed)
    for inner, loss in zip(scope.losses[losses:], added, strict=True):
        for layer in (each for outer in layers for each in outer._flatten_layers()):
            if id(inner) in layer._loss_ids:  # by which a layer knows its own
                layer._loss_ids.remove(id(inner))
                layer._loss_ids.add(id(loss))
    scope.losses[losses:] = added
    return shape_of_outputs[-1].unflatten(masked(pairs))
