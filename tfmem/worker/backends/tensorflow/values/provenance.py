"""Following a tensor of a graph back to what it is computed from."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

from tfmem.worker.backends.tensorflow.values.shape_inputs import (
    BRANCHES,
    KNOWN_WITHOUT_VALUES,
    LOOPS,
)

HOST = "/device:CPU:0"

# These hand over a value that was made on the host, which the driver remembers if it is small.
_CARRYING = {
    *("IteratorGetNext", "OptionalGetValue", "OptionalHasValue", "TensorListPopBack"),
    *("TensorListLength", "TensorListElementShape", "MultiDeviceIteratorGetNextFromShard"),
    *("CollectiveGatherV2", "VarIsInitializedOp"),
}
_HANDING_ON = ("Identity", "DeserializeSparse", "RaggedTensorFromVariant")
_LOOKUPS = ("LookupTableFindV2", "LookupTableSizeV2")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_MOST_MOVED = 2**22  # elements: moving more to the host would take it out of the peak
_TYPICAL_AXIS = 32


@dataclass
class Sources:
    """What has to be real for a tensor to be."""

    ops: set[Any] = field(default_factory=set)  # of its own graph, to be run on the host
    inputs: set[Any] = field(default_factory=set)  # of its own graph
    from_data: bool = False  # and not from shapes alone


def inner_graphs(op: Any) -> list[tuple[Any, int]] | None:
    """The graphs that an op runs, each with the op's first input that it takes."""
    if op.type in BRANCHES:
        graphs = [(getattr(op, name, None), 1) for name in ("_true_graph", "_false_graph")]
    elif op.type in LOOPS:
        graphs = [(getattr(op, "_body_graph", None), 0)]
    elif op.type in _CALLS:
        function = op.graph._get_function(op.get_attr("f").name)
        graphs = [(getattr(function, "graph", None), 0)]
    else:
        return None
    return [pair for pair in graphs if pair[0] is not None]


def position(graph: Any, placeholder: Any) -> int | None:
    return next((index for index, each in enumerate(graph.inputs) if each.op is placeholder), None)


def find_sources(tensor: Any, settled: set[Any]) -> Sources | None:
    """What a tensor is computed from, or None if that is the model's arithmetic or too much."""
    return _follow(tensor, settled, whole_calls=False) or _follow(tensor, settled, whole_calls=True)


def _follow(tensor: Any, settled: set[Any], whole_calls: bool) -> Sources | None:
    """With `whole_calls`, a loop, branch or call is moved to the host whole, and not entered."""
    found, seen = Sources(), set()
    pending: list[tuple[Any, tuple[Any, ...]]] = [(tensor, ())]  # with the calls that it is inside
    while pending:
        tensor, calls = pending.pop()
        op = tensor.op
        if (tensor.ref(), calls) in seen or op in settled or op.type in KNOWN_WITHOUT_VALUES:
            continue
        seen.add((tensor.ref(), calls))
        graphs = inner_graphs(op)
        if op.type in _CARRYING:
            found.from_data = True
        elif op.type == "Placeholder" and not calls:
            found.inputs.add(op)
            found.from_data = True
        elif op.type == "Placeholder":
            (caller, first), index = calls[-1], position(op.graph, op)
            if index is None or first + index >= len(caller.inputs):
                return None
            pending.append((caller.inputs[first + index], calls[:-1]))
            if caller.type in LOOPS:
                pending.append((op.graph.outputs[index], calls))
        elif whole_calls and (graphs or op.type.startswith("TensorList")):
            if not _is_slight(op):
                return None
            found.ops.add(op)
            pending += [(each, calls) for each in op.inputs]
        elif graphs is not None:
            if not graphs or any(tensor.value_index >= len(g.outputs) for g, _ in graphs):
                return None
            pending += [(g.outputs[tensor.value_index], (*calls, (op, n))) for g, n in graphs]
            if op.type in LOOPS:
                pending.append((op.inputs[tensor.value_index], calls))
        elif op.type in _LOOKUPS:  # whose table is on the host
            pending += [(each, calls) for each in op.inputs[1:]]
        elif _passes_through(op):
            pending += [(each, calls) for each in op.inputs]
        elif calls or any(each.dtype in (tf.resource, tf.variant) for each in op.inputs):
            return None  # an inner graph is finished, so its ops can no longer be moved
        elif _elements(tensor) > _MOST_MOVED:
            return None
        else:
            found.ops.add(op)
            pending += [(each, calls) for each in op.inputs]
    return found


def _is_slight(op: Any) -> bool:
    """Whether an op, with all that it runs, reads no variable and makes nothing large."""
    inner = (each for graph, _ in inner_graphs(op) or [] for each in graph.get_operations())
    return (
        all(each.dtype != tf.resource for each in op.inputs)
        and all(_elements(each) <= _MOST_MOVED for each in op.outputs)
        and all(map(_is_slight, inner))
    )


def _elements(tensor: Any) -> int:
    return math.prod(axis or _TYPICAL_AXIS for axis in tensor.shape) if tensor.shape.rank else 1


def _passes_through(op: Any) -> bool:
    """Whether the op gives a real value where it stands, if its inputs are real."""
    if op.type == "ReadVariableOp":
        return not op.outputs[0].dtype.is_floating  # a setting or a counter, and not a weight
    if op.type in _HANDING_ON or "CPU" in op.device:
        return True
    return all(each.dtype == tf.int32 for each in op.inputs) and _has_host_kernel(op.type)


@functools.cache
def _has_host_kernel(op_type: str) -> bool:
    """Whether the op's GPU kernel for int32 is really a CPU one, as most are."""
    outputs = {argument.name for argument in op_def_registry.get(op_type).output_arg}
    return any(
        kernel.device_type in ("GPU", "DEFAULT") and outputs <= set(kernel.host_memory_arg)
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
    )
