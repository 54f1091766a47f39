"""Finding the steps of a loop in plain JAX, Flax or Keras's stateless API: calls of jitted code.

A function is a training step if a derivative was taken while it was traced. JAX calls back into
Python only for arguments that its C++ side has no record of, so no such record is made.
"""

import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
from jax._src import core

from tfmem.capture.scripts import BigInput, Undonated
from tfmem.worker.backends.jax import state
from tfmem.worker.backends.jax.backend import Backend
from tfmem.worker.backends.jax.checkpoints import checkpoints_in
from tfmem.worker.error_boundary import Call, hooked
from tfmem.worker.events import BIG_INPUT_BYTES, SETUP, Events, often_traced
from tfmem.worker.keras import layer_calls
from tfmem.worker.keras.layer_calls import LayerCall
from tfmem.worker.patches import patch
from tfmem.worker.stack import caller_beyond_tensors, frames, is_users, module_of

_JIT_ITSELF = (
    *("jax._src.pjit", "jax._src.api", "jax._src.pmap", "jax._src.stages"),
    *("jax._src.interpreters.pxla", "jax._src.traceback_util", "functools", "tfmem.worker"),
)
_LEAST_BATCHES = 4  # in a data set

_finder: "StepFinder | None" = None  # once the script has started JAX


@dataclass
class _Function:
    """What is known of one jitted function."""

    name: str
    code: object
    differentiated: Counter[state.Kind] = field(default_factory=Counter)
    arguments: state.Arguments | None = None  # as they were when it was last compiled
    earlier_results: set[int] = field(default_factory=set)  # their identities


def watch_jit() -> None:
    """To be called as JAX is imported, since a script decorates its functions before any op."""
    patch("make_jitted", _on_jit)


def _is_scripts() -> bool:
    """Whether the script is having this function jitted, and not JAX, Keras or an import."""
    callers = (
        each for each in frames(sys._getframe()) if not module_of(each).startswith(_JIT_ITSELF)
    )
    for depth, frame in enumerate(callers):
        if is_users(frame.f_code.co_filename, module_of(frame)):
            return True
        is_own = not depth and module_of(frame).startswith(("jax.", "keras."))
        if is_own or frame.f_code.co_name == "<module>":
            break
    return False


def _where() -> str:
    return str(caller_beyond_tensors(sys._getframe(), users=True))


def _on_jit(call: Call) -> Any:
    if _is_scripts():
        name, source = call.arguments[:2]
        function = _Function(name, getattr(source, "__code__", None))
        if source is None and _finder:  # it was compiled ahead of time, and so is traced already
            function.differentiated = _finder.differentiated
        call.set(2, "cache_miss", hooked(call.arguments[2], _hook_of(function), "call_jitted"))
    return call()


def _hook_of(function: _Function) -> Callable[[Call], Any]:
    def on_call(call: Call) -> Any:
        if not core.trace_state_clean():
            return call()
        jax.devices()  # which starts JAX, if this is the script's first op
        results, _, *rest = _finder.step(function, call) if _finder else call()
        return results, None, *rest

    return on_call


class StepFinder:
    def __init__(self, events: Events, backend: Backend, wait_for: Callable[[Any], object]) -> None:
        global _finder
        _finder, self._events, self._backend, self._wait_for = self, events, backend, wait_for
        self.differentiated = Counter[state.Kind]()  # in the latest trace that took a derivative
        self.compilations = 0
        self._traces = Counter[tuple[str, object]]()
        self._programs = weakref.WeakSet[Any]()  # that have been looked into
        patch("differentiate_jax", self._on_derivative)
        patch("run_jitted", self._on_program)
        layer_calls.listen(self._on_layer)

    @property
    def retraced(self) -> dict[str, int]:
        return often_traced(self._traces)

    def _on_derivative(self, call: Call) -> Any:
        result = call()  # so that the outermost of several is the last to be noted
        self.differentiated = Counter(map(state.kind_of, state.arrays_in(call.arguments[1:])))
        return result

    def _on_program(self, call: Call) -> Any:
        program, facts = call.options["jaxpr"], self._events.facts
        if not self._is_idle() and program not in self._programs:
            self._programs.add(program)
            facts.checkpoints = checkpoints_in(program.jaxpr) or facts.checkpoints
        return call()

    def _on_layer(self, call: LayerCall) -> AbstractContextManager[None] | None:
        is_eager = call.is_outermost and not call.is_symbolic and core.trace_state_clean()
        is_model = hasattr(call.layer, "fit") and call.layer.built
        return self._inferring(call) if is_eager and is_model and self._is_idle() else None

    def _is_idle(self) -> bool:
        return self._events.stretch == SETUP

    @contextmanager
    def _inferring(self, call: LayerCall) -> Iterator[None]:
        events = self._events
        events.given(call.inputs)
        events.end_stretch(then="inference")
        try:
            yield
        except Exception as error:
            events.step_failed(error)
            raise
        finally:
            events.phase.eager = True
            events.end_stretch(then=SETUP)
        events.stepped(training=False)

    def step(self, function: _Function, call: Call) -> Any:
        events, given = self._events, (*call.arguments, *call.options.values())
        if not self._is_idle():  # it is a part of a step of Keras's, or of another thread's
            return call()
        known, before = function.arguments, (self.compilations, self.differentiated)
        events.given(known.data_in(given) if known else given)
        events.end_stretch(then="training" if function.differentiated else "inference")
        results = None
        try:
            results = call()[0]
            try:
                self._wait_for(results)
            except (RuntimeError, ValueError) as error:  # the step's own, which comes late
                call.fail(error)
        except Exception as error:
            self._learn(function, given, results, *before)
            events.step_failed(error)
            events.end_stretch(then=SETUP)
            raise
        self._learn(function, given, results, *before)
        if function.differentiated and function.arguments:
            events.trains_on(function.arguments.data_in(given))
            self._note_undonated(function, function.arguments, given, results)
        events.end_stretch(then=SETUP)
        events.stepped(training=bool(function.differentiated))
        return call.result

    def _learn(
        self, function: _Function, given: Any, results: Any, compilations: int, earlier: object
    ) -> None:
        if self.differentiated is not earlier and self.differentiated:
            function.differentiated, self._events.stretch = self.differentiated, "training"
        is_compiled = self.compilations > compilations
        self._traces[function.name, function.code] += is_compiled
        if is_compiled or function.arguments is None:
            function.arguments = state.sort_arguments(given, results, function.differentiated)
            self._backend.variables.add_arrays(function.arguments.arrays(given))
            if function.differentiated and not self._events.facts.big_inputs:
                self._note_data_sets(state.arrays_in(function.arguments.data_in(given)))

    def _note_data_sets(self, batch: list[Any]) -> None:
        """Finds the arrays on the card that have many more samples like this batch's."""
        rows = {each.shape[1:]: len(each) for each in batch}
        self._events.facts.big_inputs = [
            BigInput(*state.kind_of(each), size, _where())
            for each in state.arrays_in(jax.live_arrays("cuda"))
            if len(each) >= _LEAST_BATCHES * rows.get(each.shape[1:], math.inf)
            and state.kind_of(each) not in self._backend.variables.known
            and (size := state.bytes_on_a_card(each)) >= BIG_INPUT_BYTES
        ][:5]

    def _note_undonated(
        self, function: _Function, arguments: state.Arguments, given: Any, results: Any
    ) -> None:
        """Finds any argument that was the last call's result, and has outlived this call."""
        clues, earlier = self._events.facts.clues, function.earlier_results
        if clues.undonated or self._events.phase.steps > 2:
            return
        function.earlier_results = set(map(id, state.arrays_in(results)))
        kept = {
            place: sum(
                state.bytes_on_a_card(each)
                for each in state.arrays_in(given[place])
                if id(each) in earlier and not each.is_deleted()
            )
            for place in arguments.of_state
        }
        if places := tuple(place for place, size in kept.items() if size):
            clues.undonated = Undonated(function.name, _where(), places, sum(kept.values()))
