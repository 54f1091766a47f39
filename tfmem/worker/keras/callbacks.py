"""What the callbacks of a `fit` need of it when it is shortened."""

import inspect
import math
from contextlib import ExitStack
from typing import Any

from tfmem.worker.stack import is_framework, is_users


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


def has_own_code(callback: Any, at_each_batch: bool) -> bool:
    """Whether code that is not Keras's runs in it, which may then do anything."""
    names = (name for name in dir(callback) if name.startswith("on_"))
    methods = (getattr(callback, name) for name in names if "batch" in name or not at_each_batch)
    modules = (getattr(inspect.unwrap(each), "__module__", None) or "" for each in methods)
    return not all(map(is_framework, modules))


def runs_users_code(model: Any) -> bool:
    """Whether its steps run in Python, where they can count, and are the user's."""
    kinds = (type(each) for each in model._flatten_layers())
    files = (getattr(inspect.getmodule(kind), "__file__", None) or "" for kind in kinds)
    return bool(model.run_eagerly) and any(map(is_users, files))
