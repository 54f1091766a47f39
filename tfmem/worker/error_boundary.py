"""Keeping tfmem's own errors away from the script or model that it is watching.

A hook that fails is turned off, and the call that it was watching goes on as if tfmem were not
there. The failure is recorded, and makes the verdict unknown.
"""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from tfmem.capture.records import FailedHook
from tfmem.device.size_errors import is_op_error, outcome_of
from tfmem.errors import NoDeviceError, TfmemError, UsageError
from tfmem.job.protocol import Refusal
from tfmem.text import error_line
from tfmem.worker.stack import is_users, module_of

_LIBRARIES = ("tensorflow", "jax", "torch", "keras", "tf_keras", "keras_hub", "transformers")

failed_hooks: list[FailedHook] = []
fatal_errors: list[Exception] = []  # kept, as a script's bare `except` could swallow Abandoned
log_descriptor = 2
is_real_run = False  # whether a script's results are real, so that no fault of tfmem's may stop it

# Answers, from another thread, as if the workload had raised this. It is for one that is stuck.
give_up: Callable[[Exception], object] = bool
is_being_compiled: Callable[[], bool] = bool  # true only to torch.compile, as it reads a hook

_NO_RESULT = object()


class Abandoned(BaseException):
    """Unwinds a script that tfmem refuses to go on with, past the script's `except Exception`."""


class EnoughSteps(BaseException):
    """Unwinds a script that has taken the steps asked for, or whose loop is out of time."""


class Call:
    """One call of a library's function. A hook is given this, and calls it to run the function."""

    __slots__ = ("arguments", "error", "function", "options", "result")

    def __init__(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.function, self.arguments, self.options = function, arguments, options
        self.result: Any = _NO_RESULT
        self.error: Exception | None = None

    def __call__(self) -> Any:
        try:
            self.result = self.function(*self.arguments, **self.options)
        except Exception as error:
            self.error = error
            raise
        return self.result

    def get(self, place: int, name: str) -> Any:
        """An argument, whether it was given by its place or by its name, or else None."""
        return self.arguments[place] if place < len(self.arguments) else self.options.get(name)

    def set(self, place: int, name: str, value: Any) -> None:
        if place < len(self.arguments):
            self.arguments = (*self.arguments[:place], value, *self.arguments[place + 1 :])
        else:
            self.options = self.options | {name: value}

    def fail(self, error: Exception) -> NoReturn:
        """Raises an error that is the script's own, and not the hook's."""
        self.error = error
        raise error


Hook = Callable[[Call], Any]


def hooked(original: Any, hook: Hook, name: str, is_vital: bool = False) -> Callable[..., Any]:
    """A function that sends each call of `original` to `hook`, for as long as the hook works.

    A simulated run cannot do without a vital hook, such as one that keeps it from doing harm, so
    it ends if that fails.
    """
    is_on = True

    def stand_in(*arguments: Any, **options: Any) -> Any:
        nonlocal is_on
        if is_being_compiled() or not is_on:
            return original(*arguments, **options)
        call = Call(original, arguments, options)
        try:
            try:
                return hook(call)
            except Exception as error:
                # Running out of room is the script's too, as hooks wait for its work.
                if error is call.error or outcome_of(error):
                    raise
                is_on = False
                note_failure(name, error, is_vital)
            if call.error:
                raise call.error
            return original(*arguments, **options) if call.result is _NO_RESULT else call.result
        finally:
            call.error = None  # or its traceback would keep the script's tensors alive in a cycle

    stand_in.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph leaves it alone
    return stand_in


def guarded(callback: Callable[..., Any], name: str, is_vital: bool = False) -> Any:
    """As `hooked`, for code of tfmem's that a library calls back, with no original behind it.

    Once it has failed, it returns None.
    """

    def hook(call: Call) -> Any:
        return callback(*call.arguments, **call.options)

    return hooked(lambda *_, **__: None, hook, name, is_vital)


def note_failure(name: str, error: Exception, is_fatal: bool = False) -> None:
    """Records that a hook has failed. A refusal that tfmem raised on purpose ends the script."""
    if isinstance(error, TfmemError) or (is_fatal and not is_real_run):
        fatal_errors.append(error)
        raise Abandoned from error
    failed_hooks.append(FailedHook(name, _log(error)))


def _log(error: BaseException) -> str:
    """Writes an error's traceback to the log, and returns a line that sums it up."""
    with contextlib.suppress(OSError):  # a full disk must not stop a script on a real device
        os.write(
            log_descriptor, "".join(traceback.format_exception(error)).encode(errors="replace")
        )
    return f"{type(error).__name__}: {error_line(error)}".removeprefix("BugError: ")


def _is_tfmems(error: BaseException) -> bool:
    """Whether tfmem raised an error itself, or misused a library with no model in between."""
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    was_passed_on = any(frame.f_code is Call.__call__.__code__ for frame in stack)
    of_the_host = isinstance(error, OSError | MemoryError | RecursionError)
    if was_passed_on or of_the_host or is_op_error(error):
        return False
    return module_of(stack[-1]).startswith("tfmem.") or not any(
        is_users(frame.f_code.co_filename, module_of(frame))
        or module_of(frame).startswith(("keras", "tf_keras", "transformers"))
        for frame in stack[1:]
    )


def _failed_import(error: BaseException) -> str | None:
    """The innermost framework that was being imported when an error was raised."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_name == "<module>" and module_of(frame) in _LIBRARIES:
            return module_of(frame)
    return None


def refusal_for(raised: BaseException) -> Refusal:
    """What to tell the parent of an error that ended the measurement."""
    error = fatal_errors[0] if fatal_errors else raised
    if isinstance(error, NoDeviceError):
        return Refusal("no_device", str(error))
    if isinstance(error, TfmemError):
        return Refusal("usage" if isinstance(raised, UsageError) else "error", str(error))
    if not fatal_errors and (library := _failed_import(error)):
        return Refusal(
            "crash",
            f"{library} could not be imported ({_log(error)}). If "
            f"`{sys.executable} -c 'import {library}'` fails too, the installed packages do not "
            "work together. Install them afresh in a new environment",
        )
    if fatal_errors or _is_tfmems(error):
        return Refusal("bug", _log(error))
    return Refusal("crash", f"the worker failed with {_log(error)}")
