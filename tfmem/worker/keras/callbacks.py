"""What the callbacks of a `fit` need of it when it is shortened."""

import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from tfmem.worker.script import source_code
from tfmem.worker.script.source_code import Branch
from tfmem.worker.stack import is_users


def adjust(callback: Any, steps: int, whole_steps: float, undo: ExitStack) -> None:
    """Has one of Keras's own act on the steps that will be run as it would on all of them."""
    changes: dict[str, float] = {}
    every = getattr(callback, "save_freq", None)
    if isinstance(every, int) and 0 < steps < every <= whole_steps:
        changes["save_freq"] = steps
    if any(kind.__name__ == "EarlyStopping" for kind in type(callback).__mro__):
        changes["patience"] = math.inf  # as a loss that is never computed never improves
    for name in filter(vars(callback).__contains__, changes):
        undo.callback(setattr, callback, name, getattr(callback, name))
        setattr(callback, name, changes[name])


def saves_each_epoch(callback: Any) -> bool:
    return "{epoch" in str(getattr(callback, "filepath", ""))


def branches_of(callback: Any) -> Iterator[Branch]:
    for name in (each for each in dir(callback) if each.startswith("on_")):
        code = getattr(inspect.unwrap(getattr(callback, name)), "__code__", None)
        if code and is_users(file := code.co_filename):
            function = source_code.function_at(file, code.co_firstlineno)
            taken = [each for each in code.co_varnames[: code.co_argcount] if each != "self"]
            counter = taken[:1] if "epoch" in name or "batch" in name else []
            yield from source_code.counted_branches(file, filter(None, [function]), counter)
