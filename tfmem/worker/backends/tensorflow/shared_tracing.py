"""Traces a Keras 3 optimizer's update once for each shape of weight, inside an XLA step.

Keras traces it for every variable, which is half of a step's graph. XLA inlines each call, and so
compiles the same program.
"""

from collections import Counter, defaultdict
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import control_flow_util

from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch

# Their updates read nothing of a variable but its slots.
_OPTIMIZERS = {"Adam", "AdamW", "RMSprop", "SGD"}
_LEAST_ALIKE = 4  # a function costs about as much to trace as three updates


def install() -> None:
    patch("update_each", _on_updates)


def _on_updates(call: Call) -> None:
    optimizer, strategy, pairs, rate = call.arguments
    kind, graph = type(optimizer), tf.compat.v1.get_default_graph()
    is_stock = kind.__module__.startswith("keras.") and kind.__name__ in _OPTIMIZERS
    if (
        not (is_stock and tf.inside_function())
        or not control_flow_util.GraphOrParentsInXlaContext(graph)
        or tf.distribute.has_strategy()
        or "update_step" in vars(optimizer)
    ):
        call()
        return
    indices, rate = optimizer._trainable_variables_indices, tf.convert_to_tensor(rate)
    slot_lists = {
        name: slots
        for name, slots in vars(optimizer).items()
        if isinstance(slots, list) and len(slots) == len(indices) and "variables" not in name
    }

    @tf.function(autograph=False)
    def update(gradient: Any, variable: Any, slots: dict[str, Any]) -> None:
        alone = object.__new__(kind)  # the optimizer, as if it had this variable only
        vars(alone).update(vars(optimizer), _trainable_variables_indices=defaultdict(int))
        vars(alone).update({name: [slot] for name, slot in slots.items()})
        alone.update_step(gradient, variable, rate)

    alike = Counter((tuple(variable.shape), variable.dtype) for _, variable in pairs)
    for gradient, variable in pairs:
        is_common = alike[tuple(variable.shape), variable.dtype] >= _LEAST_ALIKE
        if is_common and isinstance(gradient, tf.Tensor):
            index = optimizer._get_variable_index(variable)
            own = {
                name: getattr(slots[index], "_value", None) for name, slots in slot_lists.items()
            }
            update(gradient, variable, own)
        else:
            call.arguments = optimizer, strategy, [(gradient, variable)], rate
            call()
