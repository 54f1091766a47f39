"""Notes on each op, taken while a step is traced.

A trace names the op behind an allocation, but not its part in the step, which use of a shared
layer it belongs to, or often its shape. The graph knows all three.
"""

import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfmem.capture.records import SharedLayer
from tfmem.job.protocol import OpNote, Role
from tfmem.traces.op_names import BACKWARD_SCOPE, layer_of_scope, layer_of_variable, longest_prefix
from tfmem.worker.backends.tensorflow.origins import REPLAY_SCOPE, TensorFlowOrigins, stack_of
from tfmem.worker.error_boundary import Call
from tfmem.worker.keras import layer_calls
from tfmem.worker.keras.layer_calls import LayerCall, is_keras_3
from tfmem.worker.keras.origins import LayerUse, OriginTracker, within
from tfmem.worker.patches import patch
from tfmem.worker.stack import frames

# Ops through which a weight's gradient passes and is still that gradient.
_PASSING = {"AddN", "Cast", "ConcatV2", "Identity", "Reshape", "Transpose", "Squeeze"}
_SCALING = {"Mul", "RealDiv"}


@dataclass
class _Call:
    """One call of a layer, and the range of ops that it made."""

    layer: Any
    scope: str
    start: int
    site: LayerUse | None
    end: int = 0


@dataclass
class _Marks:
    calls: list[_Call] = field(default_factory=list)
    backward: list[range] = field(default_factory=list)
    gradients: list[tuple[Any, Any]] = field(default_factory=list)  # with their variables
    is_outermost: bool = False
    sites: dict[str, int | None] = field(default_factory=dict)  # by op name

    @property
    def are_worth_notes(self) -> bool:
        """Not those of a branch of the optimizer's, whose ops are renamed when it is inlined."""
        return bool(self.calls or self.backward or self.is_outermost)


class GraphWatcher:
    def __init__(self, follows_lines: bool) -> None:
        """With `follows_lines`, each note says where its op was made."""
        self.layer_classes: dict[str, str] = {}
        self.shared_layers: dict[str, SharedLayer] = {}
        self._marks: dict[Any, _Marks] = defaultdict(_Marks)
        self.active = False
        self.sites = TensorFlowOrigins() if follows_lines else None
        if follows_lines:  # even in a function that calls no layer
            patch("trace_graph", self._on_trace)
        patch("gradient", self._on_gradient)
        patch("apply_gradients", self._on_update)
        layer_calls.listen(self._on_layer)

    def _on_trace(self, call: Call) -> Any:
        graph = call()
        by_a_call = any(f.f_code.co_name == "_on_function" for f in frames(sys._getframe()))
        if self.active and by_a_call and not tf.inside_function():
            self._marks[graph].is_outermost = True
        # An op's traceback is safe to read only before its graph can run. XLA, compiling it on
        # another thread, would hold the traceback's lock and wait for Python's.
        if self.sites and (marks := self._marks.get(graph)) and marks.are_worth_notes:
            ops = graph.get_operations()
            sites = _sites(self.sites, ops, marks, _roles(ops, marks))
            marks.sites = {op.name: site for op, site in zip(ops, sites, strict=True)}
        return graph

    def _graph(self) -> Any:
        """The graph that is being traced, unless Keras only infers shapes in it."""
        graph = tf.compat.v1.get_default_graph() if self.active and tf.inside_function() else None
        return None if graph is None or "scratch_graph" in graph.name else graph

    def _on_layer(self, call: LayerCall) -> AbstractContextManager[None] | None:
        graph = self._graph()
        return None if graph is None else self._noting(graph, call.layer)

    @contextmanager
    def _noting(self, graph: Any, layer: Any) -> Iterator[None]:
        scope = "/".join(filter(None, [tf.get_current_name_scope(), layer.name]))
        site = self.sites.call if self.sites else None
        if site and is_keras_3(layer):  # whose scopes get a new number at each call
            replay = f"{REPLAY_SCOPE}/" if REPLAY_SCOPE in scope.split("/") else ""
            scope = f"{replay}model/{site.path}".rstrip("/")
        call = _Call(layer, scope, graph.num_operations(), site)
        self._marks[graph].calls.append(call)
        try:
            yield
        finally:
            call.end = graph.num_operations()

    def _on_gradient(self, call: Call) -> Any:
        if (graph := self._graph()) is None:
            return call()
        start = graph.num_operations()
        gradients = call()
        marks = self._marks[graph]
        marks.backward.append(range(start, graph.num_operations()))
        sources = tf.nest.flatten(call.get(2, "sources"))
        marks.gradients += zip(tf.nest.flatten(gradients), map(_backing, sources), strict=False)
        return gradients

    def _on_update(self, call: Call) -> Any:
        graph, pairs = self._graph(), call.get(1, "grads_and_vars")
        if graph is not None and isinstance(pairs, list):  # an iterator is read only once
            self._marks[graph].gradients += [(pair[0], _backing(pair[1])) for pair in pairs]
        return call()

    def take_notes(self) -> dict[str, OpNote]:
        """Notes on the graphs traced since the last call, by op name."""
        notes: dict[str, OpNote] = {}
        marked, self._marks = self._marks, defaultdict(_Marks)  # as a thread may be tracing
        for graph, marks in list(marked.items()):
            if not marks.are_worth_notes:
                continue
            ops = graph.get_operations()
            roles = _roles(ops, marks)
            layers = self._layers(ops, marks, roles)
            for op, role, layer in zip(ops, roles, layers, strict=True):
                notes[op.name] = OpNote(role, layer, *_first_output(op), marks.sites.get(op.name))
        return notes

    def _layers(self, ops: list[Any], marks: _Marks, roles: list[Role]) -> list[str]:
        layers = [""] * len(ops)
        for call, path in self._paths(marks.calls):  # an inner call overwrites its outer one
            layers[call.start : call.end] = [path] * (call.end - call.start)
        by_name = {op.name: layer for op, layer in zip(ops, layers, strict=True)}
        forward = {name: layer for name, layer in by_name.items() if layer}
        weights = {_producer(gradient): variable for gradient, variable in marks.gradients}
        for index, op in enumerate(ops):
            if layers[index] or roles[index] == "update":
                continue
            name = BACKWARD_SCOPE.sub("", op.name)
            origin = longest_prefix(name, forward)
            if op in weights and isinstance(weights[op], tf.Variable):
                layer = layer_of_variable(weights[op].name)
                if origin and marks.calls and is_keras_3(marks.calls[0].layer):
                    layer = forward[origin]
            elif origin:
                layer = forward[origin]
            elif roles[index] != "forward":  # such as the sum of two branches' gradients
                inherited = (by_name.get(tensor.op.name) for tensor in op.inputs)
                layer = next(filter(None, inherited), "")
            else:
                layer = ""
            layers[index] = by_name[op.name] = layer
        return layers

    def _paths(self, calls: list[_Call]) -> Iterator[tuple[_Call, str]]:
        """Each call's layer path, with a "use N" after the outermost layer that is shared."""
        totals, seen = Counter(call.scope for call in calls), Counter[str]()
        shared: tuple[_Call, str] | None = None
        for call in calls:
            path = layer_of_scope(call.scope)
            self.layer_classes[path] = type(call.layer).__name__
            seen[call.scope] += 1
            if shared and not call.scope.startswith(shared[0].scope + "/"):
                shared = None
            if not shared and path and totals[call.scope] > 1 and call.layer.weights:
                shared = call, f"{path}/use {seen[call.scope]}"
                size = total_bytes(call.layer.weights)
                self.shared_layers[path] = SharedLayer(
                    path=path, uses=totals[call.scope], weight_bytes=size
                )
            yield call, shared[1] + call.scope[len(shared[0].scope) :] if shared else path or "."


def _sites(
    sites: OriginTracker, ops: list[Any], marks: _Marks, roles: list[Role]
) -> list[int | None]:
    """Where each op was made. One of the backward pass has the site of its forward op."""
    calls: list[LayerUse | None] = [None] * len(ops)
    for each in marks.calls:
        calls[each.start : each.end] = [each.site] * (each.end - each.start)
    backward = {index for section in marks.backward for index in section}
    found: list[int | None] = []
    forward: dict[str, int] = {}
    shared: dict[bool, int] = {}  # by the rest of the backward pass, and by the update
    for index, (op, call) in enumerate(zip(ops, calls, strict=True)):
        if call and not call.is_users:
            site = forward[op.name] = sites.number(call.stack)
        elif call or not (index in backward or roles[index] != "forward"):
            site = forward[op.name] = sites.number(within(call, stack_of(op.traceback or ())))
        elif origin := longest_prefix(BACKWARD_SCOPE.sub("", op.name), forward):
            site = forward[origin]
        else:
            if (index in backward) not in shared:
                shared[index in backward] = sites.number(stack_of(op.traceback or ()))
            site = shared[index in backward]
        found.append(site)
    return found


def _roles(ops: list[Any], marks: _Marks) -> list[Role]:
    roles: list[Role] = ["forward"] * len(ops)
    if not marks.backward:
        return roles
    position = {op: index for index, op in enumerate(ops)}
    end = marks.backward[-1].stop
    roles[end:] = ["update"] * (len(ops) - end)
    for section in marks.backward:
        # What a gradient function computes from forward values alone is in effect an
        # activation: TensorFlow runs it during the forward pass, and keeps it.
        for index in section:
            op = ops[index]
            is_seed = re.fullmatch(r"(.*/)?ones(_\d+)?", op.name) and "gradient_tape" not in op.name
            if is_seed or any(roles[position[tensor.op]] == "backward" for tensor in op.inputs):
                roles[index] = "backward"
    pending = [_producer(pair[0]) for pair in marks.gradients if isinstance(pair[1], tf.Variable)]
    while pending:
        op = pending.pop()
        if op not in position or roles[position[op]] in ("gradient", "forward"):
            continue
        scales = op.type in _SCALING and roles[position[op]] == "update"
        roles[position[op]] = "gradient"
        if op.type in _PASSING or scales:
            inputs = op.inputs if op.type in ("AddN", "ConcatV2") else op.inputs[:1]
            pending += [tensor.op for tensor in inputs]
    return roles


def total_bytes(variables: Iterable[Any]) -> int:
    return sum(
        math.prod(each.shape) * tf.as_dtype(getattr(each, "true_dtype", each.dtype)).size
        for each in variables
        if each is not None
    )


def _backing(variable: Any) -> Any:
    """The tf.Variable inside one of Keras 3's."""
    return variable._value if type(variable).__module__.startswith("keras.") else variable


def _producer(gradient: Any) -> Any:
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    return values.op if tf.is_symbolic_tensor(values) else None


def _first_output(op: Any) -> tuple[tuple[int, ...] | None, str | None]:
    if not op.outputs:
        return None, None
    output = op.outputs[0]
    return tuple(output.shape) if output.shape.is_fully_defined() else None, output.dtype.name
