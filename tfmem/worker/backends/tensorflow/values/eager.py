"""Real values for small eager tensors on the simulated card.

After each eager op whose inputs are real and small, the op is run again on the CPU and the
result is put where the card would have left it. Any other result is uncomputed. For a tensor on
the card the driver knows which it is; one on the host, or a variable, carries a mark.
"""

import contextlib
import ctypes
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import auto_control_deps_utils, op_def_registry, ops

from tfmem.simulator.environment import driver
from tfmem.worker import uncomputed
from tfmem.worker.backends.tensorflow.op_callbacks import after_each_op
from tfmem.worker.backends.tensorflow.tensor_marks import elements_of, marks_of
from tfmem.worker.backends.tensorflow.values import buffers, graphs
from tfmem.worker.backends.tensorflow.values.provenance import HOST
from tfmem.worker.backends.tensorflow.values.shape_inputs import KNOWN_WITHOUT_VALUES, STEERING
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch
from tfmem.worker.stack import caller_beyond_tensors, is_framework

_MOST_FLOATS, _MOST_OTHERS = 2**17, 2**20  # elements in a tensor that is worth computing
_MOST_SCALAR_RESULTS = 256
_OPS_BETWEEN_CALLS = 5000
_DELIVERING = {"IteratorGetNext", "OptionalGetValue", "CollectiveBcastSend", "CollectiveBcastRecv"}
_ANSWERED_BY_THE_HOST = {"VarIsInitializedOp", "OptionalHasValue"}
_OF_A_TABLES_KEYS = {"LookupTableSizeV2", "LookupTableExportV2"}  # which never leave the host
_ADDING = {"AssignAddVariableOp": 1, "AssignSubVariableOp": -1}
_LEFT_ALONE = KNOWN_WITHOUT_VALUES | _DELIVERING | _OF_A_TABLES_KEYS

_busy = threading.local()
_scalar_results: dict[object, Any] = {}  # as an optimizer works out the same rate for each variable
_written_by = WeakKeyDictionary[Any, list[int]]()  # by a function's graph
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def install(now_and_then: Callable[[], None] = lambda: None) -> None:
    """Follows every eager op from now on, and calls `now_and_then` after each few thousand."""
    counter = itertools.count(1)

    def after_op(*arguments: Any, **options: Any) -> None:
        _after_op(*arguments, **options)
        if next(counter) % _OPS_BETWEEN_CALLS == 0 and tf.executing_eagerly():
            now_and_then()

    after_each_op(after_op, "eager_value")
    patch("call_graph", _call_function)
    patch("read_tensor", _read_in_python)
    patch("counting_op", _count_on_host)
    buffers.install()
    graphs.install(is_real)


def _on_card(tensor: Any) -> bool:
    dtype = tensor.dtype
    plain = dtype.is_numeric or (dtype.is_bool and not marks_of(tensor).is_on_host)
    return bool(plain and "GPU" in tensor.backing_device and elements_of(tensor))


def _extent(tensor: Any) -> tuple[int, int]:
    """Where a tensor lies on the card. DLPack's record of it opens with the address."""
    marks = marks_of(tensor)
    if marks.extent is None:
        capsule = tf.experimental.dlpack.to_dlpack(tensor)
        address = ctypes.c_void_p.from_address(_capsule_pointer(capsule, b"dltensor")).value
        marks.extent = address or 0, elements_of(tensor) * tensor.dtype.size
    return marks.extent


def _recall(tensor: Any) -> Any:
    """A real tensor's value, taken from the driver, as TensorFlow's own copy waits on an event."""
    content = np.empty(tensor._shape_tuple(), tensor.dtype.as_numpy_dtype)
    driver().tfmemRecall(*_extent(tensor), content.ctypes.data)
    return content


def _on_host(tensor: Any) -> Any:
    if not _on_card(tensor):
        return tensor
    device = context.context().device_name
    return ops.EagerTensor(_recall(tensor), device, tensor.dtype.as_datatype_enum)


def _scalars(tensors: Sequence[Any]) -> tuple[tuple[int, bytes], ...] | None:
    """The types and contents of real tensors, if all are scalars on the card."""
    if any(each._shape_tuple() or not _on_card(each) for each in tensors):
        return None
    return tuple((each._datatype_enum(), _recall(each).tobytes()) for each in tensors)


def is_real(tensor: Any) -> bool:
    if not isinstance(tensor, ops.EagerTensor):
        return True
    if marks_of(tensor).is_uncomputed:
        return False
    return not _on_card(tensor) or bool(driver().tfmemKnows(*_extent(tensor)))


def number_of(scalar: Any) -> float | None:
    """The value of a scalar tensor or variable, unless it is uncomputed."""
    if not tf.executing_eagerly():
        return None
    scalar = getattr(scalar, "_value", scalar)  # as Keras 3 keeps a variable in one of its own
    tensor = tf.convert_to_tensor(scalar) if isinstance(scalar, tf.Variable) else scalar
    if not isinstance(tensor, ops.EagerTensor):
        return tensor.item() if isinstance(tensor, np.ndarray | np.generic) else None
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool) or tensor.shape.rank:
        return None
    value = is_real(tensor) and (_recall(tensor) if _on_card(tensor) else tensor._numpy_internal())
    return None if value is False else value.item()


def _set(tensor: Any, value: Any) -> None:
    """Gives a tensor its value, or marks it as uncomputed if that is None."""
    if value is None:
        marks_of(tensor).is_uncomputed = True
    if _on_card(tensor):
        content = None if value is None else value._numpy_internal().tobytes()
        driver().tfmemRemember(*_extent(tensor), content)


def _own_outputs(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """The outputs that are not views of an input, whose values come with it."""
    extents = [(_extent(each), each) for each in inputs if _on_card(each)]
    own = []
    for output in outputs:
        address = _extent(output)[0] if _on_card(output) else -1
        viewed = [each for (start, size), each in extents if start <= address < start + size]
        if not viewed:
            own.append(output)
        elif not is_real(viewed[0]):
            marks_of(output).is_uncomputed = True
    return own


def _after_op(
    kind: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
) -> None:
    if graph is not None or getattr(_busy, "is_set", False):
        return
    kind = kind.decode() if isinstance(kind, bytes) else kind
    if kind in _ANSWERED_BY_THE_HOST:
        marks_of(outputs[0]).is_on_host = True
        return
    definition = op_def_registry.get(kind)
    if definition is None or kind in _LEFT_ALONE:
        return  # a function is dealt with where it is called
    _busy.is_set = True
    try:
        for index in STEERING.get(kind, ()):
            if not is_real(inputs[index]):
                uncomputed.note(f"{caller_beyond_tensors(sys._getframe(), users=True)} ({kind})")
        if "Variable" in kind or kind.startswith("Resource"):
            _after_variable_op(kind, inputs, outputs)
        else:
            _compute(kind, inputs, attrs, outputs, definition.is_stateful)
    finally:
        _busy.is_set = False


def _is_small(tensor: Any) -> bool:
    return elements_of(tensor) <= (_MOST_FLOATS if tensor.dtype.is_floating else _MOST_OTHERS)


def _run_on_cpu(kind: str, inputs: Any, attrs: Any, count: int, stateful: bool) -> Any:
    scalars = None if stateful else _scalars(inputs)
    key = scalars and (kind, repr(attrs), scalars)
    if key and (known := _scalar_results.get(key)):
        return known
    with tf.device(HOST):
        given = [_on_host(each) for each in inputs]
        values = execute.quick_execute(kind, count, given, attrs, context.context())
    if key and not any(each._shape_tuple() for each in values):
        if len(_scalar_results) >= _MOST_SCALAR_RESULTS:
            _scalar_results.clear()
        _scalar_results[key] = values
    return values


def _compute(kind: str, inputs: Any, attrs: Any, outputs: Any, stateful: bool) -> None:
    real = all(map(is_real, inputs))
    own = _own_outputs(outputs, inputs)
    if real and not any(map(_on_card, own)):
        return  # it ran on the host
    values = [None] * len(outputs)
    # A draw with no seed stays unknown, so that a size or a branch chosen by it is flagged.
    is_draw = "Random" in kind or "Normal" in kind
    repeatable = not stateful or (is_draw and all(each is not None for each in attrs))
    if real and repeatable and all(map(_is_small, [*inputs, *outputs])):
        with contextlib.suppress(tf.errors.OpError):  # it has no kernel for the CPU
            values = _run_on_cpu(kind, inputs, attrs, len(outputs), stateful)
    for output, value in zip(outputs, values, strict=True):
        if any(output is each for each in own) and output.dtype not in (tf.resource, tf.variant):
            _set(output, value if value is None or value.shape == output.shape else None)


def _read(handle: Any, dtype: Any) -> Any:
    with tf.device(handle.device):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def _after_variable_op(kind: str, inputs: Any, outputs: Any) -> None:
    handle = inputs[0]
    if kind == "AssignVariableOp":
        marks_of(handle).is_uncomputed = not is_real(inputs[1])
    elif kind in _ADDING and "GPU" not in handle.device:
        marks_of(handle).is_uncomputed = not (is_real(handle) and is_real(inputs[1]))
    elif kind in _ADDING and is_real(handle) and is_real(inputs[1]) and _is_small(inputs[1]):
        stored = _read(handle, inputs[1].dtype)  # the kernel did nothing, so this is the old value
        with tf.device(HOST):
            change = _ADDING[kind] * _on_host(inputs[1])
            _set(stored, _on_host(stored) + change if is_real(stored) else None)
    elif kind in _ADDING or "Apply" in kind or "Scatter" in kind or "Assign" in kind:
        marks_of(handle).is_uncomputed = True
    elif kind == "ReadVariableOp":
        marks_of(outputs[0]).is_uncomputed = not is_real(handle)
    elif "Gather" in kind and (_on_card(outputs[0]) or not all(map(is_real, inputs))):
        _set(outputs[0], None)


def _written(graph: Any) -> list[int]:
    """Which of a function's inputs are variables that it changes."""
    if graph not in _written_by:
        read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
        handles = [index for index, each in enumerate(graph.inputs) if each.dtype == tf.resource]
        _written_by[graph] = [index for index in handles if index not in read_only]
    return _written_by[graph]


def _call_function(call: Call) -> Any:
    function, result = call.arguments[0], call()
    if not tf.executing_eagerly():
        return result
    given = graphs.inputs_of(call)
    for index in _written(function.graph):
        marks_of(given[index]).is_uncomputed = True
    tensors = [each for each in given if isinstance(each, ops.EagerTensor)]
    flat = tf.nest.flatten(result, expand_composites=True)
    outputs = [each for each in flat if isinstance(each, ops.EagerTensor)]
    # A function with no variable, whose results are all on the host, is taken to have run there.
    on_card = function.graph.variables or any("GPU" in each.device for each in outputs)
    for output in _own_outputs(outputs, tensors) if on_card else []:
        if output.dtype not in (tf.resource, tf.variant):
            _set(output, None)
    return result


def _count_on_host(call: Call) -> Any:
    if not tf.executing_eagerly():
        return call()
    with tf.device(HOST):
        return call()


def _read_in_python(call: Call) -> Any:
    tensor, value = call.arguments[0], call()
    if is_real(tensor):
        return value
    uncomputed.note_line()
    if tensor.dtype.is_floating:
        value = np.full_like(value, uncomputed.stand_in(value.shape))[()]
    caller = caller_beyond_tensors(sys._getframe())
    is_flag = tensor.dtype == tf.bool and not tensor.shape.rank
    if is_framework(caller.module):
        return value | True if is_flag else value  # so that its own checks pass
    is_count = not (tensor.dtype.is_floating or tensor.shape.rank)
    answer = uncomputed.note_read(caller, is_count, is_flag)
    return value if answer is None else tf.as_dtype(tensor.dtype).as_numpy_dtype(answer)
