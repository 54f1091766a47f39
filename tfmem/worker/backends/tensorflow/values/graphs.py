"""Keeps a graph's shapes and branches off values that the simulated card never computed.

Each traced graph is searched for inputs that steer. If one derives from the data alone, the
few ops behind it are moved to the CPU, where they really run. If it derives from the model's
arithmetic it stays uncomputed, and the op is named so that the report can say so.
"""

import re
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf
from tensorflow.python.ops import control_flow_util

from tfmem.simulator.environment import driver
from tfmem.worker import uncomputed
from tfmem.worker.backends.tensorflow.values.provenance import (
    HOST,
    find_sources,
    inner_graphs,
    position,
)
from tfmem.worker.backends.tensorflow.values.random_crops import move_to_corner
from tfmem.worker.backends.tensorflow.values.shape_inputs import BRANCHES, COUNTING, LOOPS, STEERING
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch

_SMALL = 16384  # elements
_MOST_ITERATIONS = 64  # of a loop whose condition is uncomputed

Want = tuple[Any, str]  # a tensor that has to be real, and the op that it steers

_conditions: list[Any] = []  # of loops whose bodies have yet to be traced
_wanted_of: WeakKeyDictionary[Any, list[Want]] = WeakKeyDictionary()  # by functions it calls
# What each placeholder of a graph steers. It has only their names, as an op keeps its graph alive.
_steered_by: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


def install(is_real: Callable[[Any], bool] = lambda tensor: True) -> None:
    """Treats every graph traced from now on. `is_real` judges what a function is called with."""

    def on_trace(call: Call) -> Any:
        graph = call()
        # XLA sizes every buffer for the worst case, whatever the values.
        if not control_flow_util.GraphOrParentsInXlaContext(graph):
            _treat(graph)
        return graph

    def on_call(call: Call) -> Any:
        if tf.executing_eagerly():
            driver().tfmemBeginCall()
        function, outputs = call.arguments[0], call()
        for placeholder, steered in _needs(function.graph).items():
            argument = inputs_of(call)[position(function.graph, placeholder) or 0]
            if tf.is_symbolic_tensor(argument):
                _wanted_of.setdefault(argument.graph, []).append((argument, steered))
            elif not is_real(argument):
                uncomputed.note(steered)
        return outputs

    patch("trace_graph", on_trace)
    patch("call_graph", on_call)


def inputs_of(call: Call) -> list[Any]:
    """The tensors that a call of a graph is given, with each variable's handle in its place."""
    given = (*call.get(1, "tensor_inputs"), *call.get(2, "captured_inputs"))
    return [getattr(each, "handle", each) for each in given]


def _needs(graph: Any) -> dict[Any, str]:
    """The placeholders that steer something in a graph, and what each steers."""
    return {graph.get_operation_by_name(n): s for n, s in _steered_by.get(graph, {}).items()}


def _treat(graph: Any) -> None:
    wanted = _wanted_of.pop(graph, [])
    for op in graph.get_operations():
        if op.type == "Assert" or (op.type in BRANCHES and "AssertGuard" in op.name):
            _pass_unless_of_shapes(op)
            continue
        move_to_corner(op)
        if op.type in STEERING and not _is_harmless_branch(op):
            wanted += [(op.inputs[i], f"{op.name} ({op.type})") for i in STEERING[op.type]]
        if op.type in COUNTING:
            _move_to_host(op)
        if op.type in BRANCHES + LOOPS:
            wanted += _passed_in(op)
    settled: set[Any] = set()
    _make_real(graph, wanted, settled)
    part = re.search(r"_(cond|body)_\d+", graph.name)
    if part and part[1] == "cond" and len(graph.outputs) == 1 and graph.outputs[0].dtype == tf.bool:
        _treat_condition(graph, settled)
    elif part and part[1] == "body" and _conditions:
        _treat_body(graph, _conditions.pop(), settled)


def _make_real(graph: Any, wanted: list[Want], settled: set[Any]) -> bool:
    succeeded = True
    for tensor, steered in wanted:
        sources = find_sources(tensor, settled)
        if sources is None:
            uncomputed.note(steered)
            succeeded = False
            continue
        settled |= sources.ops
        for op in sources.ops:
            _move_to_host(op)
        for placeholder in sources.inputs:
            _steered_by.setdefault(graph, {}).setdefault(placeholder.name, steered)
    return succeeded


def _move_to_host(op: Any) -> None:
    op._set_device(HOST)
    op._clear_attr("_class")  # a tie to an op that a strategy has put on the card would win


def _passed_in(op: Any) -> list[Want]:
    graphs = inner_graphs(op) or []
    graphs += [(op._cond_graph, 0)] if hasattr(op, "_cond_graph") else []
    return [
        (op.inputs[first + index], steered)
        for graph, first in graphs
        for placeholder, steered in _needs(graph).items()
        if (index := position(graph, placeholder)) is not None
    ]


def _loop_name(condition: Any) -> str:
    return f"{condition.name.rpartition('_cond_')[0]} (While)"


def _treat_condition(graph: Any, settled: set[Any]) -> None:
    _conditions.append(graph)
    if not _make_real(graph, [(graph.outputs[0], _loop_name(graph))], settled):
        _bound(graph)


def _treat_body(body: Any, condition: Any, settled: set[Any]) -> None:
    """Makes real each output of a loop's body that steers the next iteration."""
    done: set[int | None] = {None}
    while True:
        carried = {
            position(graph, placeholder): steered
            for graph in (body, condition)
            for placeholder, steered in _needs(graph).items()
        }
        waiting = [i for i in carried if i not in done and i is not None and i < len(body.outputs)]
        if not waiting:
            return
        done.update(waiting)
        if not _make_real(body, [(body.outputs[i], carried[i]) for i in waiting], settled):
            _bound(condition)


def _bound(condition: Any) -> None:
    """Limits a loop, whose first variable counts iterations: its condition may never be false."""
    with condition.as_default(), tf.device(HOST):
        within = condition.inputs[0] < _MOST_ITERATIONS
        condition.outputs[0] = tf.logical_and(within, condition.outputs[0])


def _pass_unless_of_shapes(assertion: Any) -> None:
    """Makes an assertion on values pass, as it would be checking uncomputed ones."""
    sources = find_sources(assertion.inputs[0], set())
    if sources is None or sources.from_data or sources.ops:
        with assertion.graph.as_default():
            assertion._update_input(0, tf.constant(True))


def _is_harmless_branch(op: Any) -> bool:
    """Whether it is loss scaling's check, or a choice between two small computations.

    An uncomputed flag is true, so the first goes the way it goes in a healthy run.
    """
    if op.type not in BRANCHES:
        return False
    branches = inner_graphs(op) or []
    small = len(branches) == 2 and all(_is_small(graph) for graph, _ in branches)
    return small or _checks_finiteness(op.inputs[0].op)


def _checks_finiteness(op: Any) -> bool:
    while op.type in ("All", "Pack", "Identity", "Squeeze", "LogicalAnd", "Cast"):
        op = op.inputs[0].op
    return bool(op.type == "IsFinite")


def _is_small(graph: Any) -> bool:
    sizes = (
        tensor.shape.num_elements()
        for op in graph.get_operations()
        for tensor in op.outputs
        if tensor.dtype != tf.resource
    )
    return all(size is not None and size <= _SMALL for size in sizes)
