"""Values on JAX's simulated card. Only counts and Keras's scalar variables are real."""

import numbers
import sys
import weakref
from typing import Any

import jax
import numpy as np

from tfmem.worker import uncomputed
from tfmem.worker.backends.jax.counts import Counts
from tfmem.worker.error_boundary import Call
from tfmem.worker.stack import caller_beyond_tensors, frames, is_framework

_SIZING = ("jax._src.numpy", "jax._src.core", "jax._src.lax")  # which read only to find a shape

_real = weakref.WeakValueDictionary[int, Any]()  # arrays that were put there from the host


def number_of(counts: Counts | None, scalar: Any) -> float | None:
    array = getattr(scalar, "_value", None) if hasattr(scalar, "assign") else scalar
    if isinstance(array, np.ndarray | np.generic) or id(array) in _real:
        return np.asarray(array).item()  # type: ignore[no-any-return]
    count = counts.of(array) if counts and isinstance(array, jax.Array) else None
    return None if count is None else np.asarray(count).item()


def add_on_host(call: Call) -> Any:
    """Adds a plain number to a scalar variable, or takes it away, where no kernel would."""
    variable, change = call.arguments[0], call.get(1, "value")
    before = variable.value
    is_eager = isinstance(before, jax.Array) and not isinstance(before, jax.core.Tracer)
    if not (is_eager and variable.shape == () and isinstance(change, int | float)):
        return call()
    sign = -1 if call.function.__name__ == "assign_sub" else 1
    return variable.assign(np.asarray(before).item() + sign * change)


def assign_from_host(call: Call) -> Any:
    """Copies a plain number to the card, as converting it there would take a kernel."""
    variable, value = call.arguments[0], call.get(1, "value")
    if not (isinstance(value, numbers.Real) and variable.shape == ()):
        return call()
    array = jax.device_put(np.asarray(value, variable.dtype))
    _real[id(array)] = array
    call.set(1, "value", array)
    return call()


def _is_blank(value: Any) -> bool:
    """Whether floats were never written. A scalar may hold an infinity that was there before."""
    if not jax.dtypes.issubdtype(value.dtype, np.floating) or value.size > uncomputed.MOST_FILLED:
        return False
    return not value.any() or not (value.shape or np.isfinite(value))


def read_in_python(counts: Counts, call: Call) -> Any:
    array, value = call.arguments[0], call()
    if id(array) in _real or all(each.platform == "cpu" for each in array.sharding.device_set):
        return value
    if (count := counts.of(array)) is not None:
        return np.asarray(count, value.dtype)
    caller, is_whole = caller_beyond_tensors(sys._getframe()), value.dtype.kind in "biu"
    if caller.module == "jax._src.core":  # which checks that `item` is not given a tracer
        above = (each for each in frames(sys._getframe()) if each.f_code.co_name == "_item")
        caller = next(map(caller_beyond_tensors, above), caller)
    if caller.module == "jax._src.checkify":  # whose flags each say that a check has failed
        return np.zeros_like(value)
    uncomputed.note_line()
    if not caller.module.startswith("jax.") and _is_blank(value):
        value = np.full_like(value, uncomputed.stand_in(value.shape))
    if caller.module.startswith(_SIZING):
        uncomputed.note(f"{caller_beyond_tensors(sys._getframe(), users=True)} (a size)")
    elif not (is_framework(caller.module) or caller.module.startswith(("jax.", "orbax."))):
        is_count = is_whole and not value.shape
        answer = uncomputed.note_read(caller, is_count, is_count and value.dtype == bool)
        return value if answer is None else np.full_like(value, answer)
    return value
