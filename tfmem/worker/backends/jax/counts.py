"""Whole numbers that a program makes from others, such as `state.step`, computed on the CPU."""

import contextlib
import weakref
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters import partial_eval

from tfmem.worker.error_boundary import Call
from tfmem.worker.events import Events
from tfmem.worker.patches import patch

_MOST_ELEMENTS = 4096  # of any array on the way to one


@dataclass
class _Output:
    """What one program has given at one place of its results."""

    program: int
    value: Any = None  # the latest, or None once that is unknown
    array: int = 0  # the identity of the array that holds it
    skipped: int = 0  # calls of the program that shortening had left out by then
    rises: set[int] = field(default_factory=set)  # from each call to the next


def _is_count(value: Any) -> bool:
    return getattr(value, "shape", None) == () and getattr(value.dtype, "kind", "") in tuple("biu")


def _is_on_card(array: Any) -> bool:
    return any(each.platform != "cpu" for each in array.sharding.device_set)


def _is_small(jaxpr: Any) -> bool:
    sizes = (getattr(each.aval, "size", 0) for step in jaxpr.eqns for each in step.outvars)
    return max(sizes, default=0) <= _MOST_ELEMENTS and all(map(_is_small, core.subjaxprs(jaxpr)))


class Counts:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._values: dict[int, tuple[Any, _Output | None]] = {}  # by the identity of each array
        self._outputs: dict[tuple[int, int], _Output] = {}
        self._parts = weakref.WeakKeyDictionary[Any, dict[int, Any]]()  # by program, then place
        patch("run_jitted", self._on_run)
        patch("keep_jitted", self._on_record)
        patch("put_on_jax", self._on_copy)

    def of(self, array: Any) -> Any:
        """Its value, moved on by any iterations that were skipped, or None if that is unknown."""
        if not isinstance(array, jax.Array):
            return array if np.size(array) <= _MOST_ELEMENTS else None
        value, output = self._values.get(id(array), (None, None))
        if output is None or output.array != id(array):
            return value
        if skipped := self._events.skipped_updates(output.program) - output.skipped:
            is_steady = len(output.rises) == 1 and output.value is not None and any(output.rises)
            moved = output.value + skipped * min(output.rises) if is_steady else None
            output.value, output.skipped = moved, output.skipped + skipped
            self._values[id(array)] = moved, output
        return output.value

    def _keep(self, array: Any, value: Any, output: _Output | None = None) -> None:
        if id(array) not in self._values:
            weakref.finalize(array, self._values.pop, id(array), None)
        self._values[id(array)] = value, output

    def _on_copy(self, call: Call) -> Any:
        copies = call()
        for source, copy in zip(call.arguments, copies, strict=True):
            if _is_count(copy) and _is_on_card(copy):
                self._keep(copy, self.of(source))
        return copies

    def _on_record(self, call: Call) -> Any:
        """Keeps an op on counts, such as `step + 1`, from the C++ path where it is not seen."""
        return None if all(map(_is_count, call.get(3, "out_flat"))) else call()

    def _on_run(self, call: Call) -> Any:
        results, closed = call()[0], call.options["jaxpr"]
        places = [n for n, each in enumerate(results) if _is_count(each) and _is_on_card(each)]
        program = hash((call.options["name"], len(results)))
        values = [self._compute(closed, place, call.arguments) for place in places]
        given = set(map(id, call.arguments))
        if any(value is not None for value in values):
            self._events.updated(program)
        for place, value in zip(places, values, strict=True):
            output = self._outputs.setdefault((program, place), _Output(program))
            skipped = self._events.skipped_updates(program)
            # An array that has been freed may have left its identity to one that is given here.
            is_alive = self._values.get(output.array, (None, None))[1] is output
            is_carried = is_alive and output.array in given and skipped == output.skipped
            if not is_carried:
                output.rises = set()
            elif not (value is None or output.value is None):
                output.rises = {int(value) - int(output.value), *sorted(output.rises)[:2]}
            output.value, output.array, output.skipped = value, id(results[place]), skipped
            self._keep(results[place], value, output)
        return call.result

    def _compute(self, closed: Any, place: int, given: Any) -> Any:
        parts = self._parts.setdefault(closed, {})
        if place not in parts:
            wanted = [number == place for number in range(len(closed.jaxpr.outvars))]
            whole = partial_eval.convert_constvars_jaxpr(closed.jaxpr)
            part, used = partial_eval.dce_jaxpr(whole, wanted)
            parts[place] = (part, used) if _is_small(part) and not part.effects else None
        if parts[place] is None:
            return None
        part, used = parts[place]
        pairs = zip([*closed.consts, *given], used, strict=True)
        inputs = [self.of(each) for each, is_used in pairs if is_used]
        if any(each is None for each in inputs):
            return None
        # The script may have hidden the CPU from JAX, or the program may insist on its cards.
        with (
            contextlib.suppress(RuntimeError, ValueError, TypeError),
            jax.default_device(jax.devices("cpu")[0]),
            jax._src.mesh.use_abstract_mesh(jax._src.mesh.empty_abstract_mesh),
        ):
            [result] = core.eval_jaxpr(part, [], *inputs)
            if not (isinstance(result, jax.Array) and _is_on_card(result)):
                return np.asarray(result, closed.out_avals[place].dtype)[()]
        return None
