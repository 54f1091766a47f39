"""Finding the numbers that a script keeps, wherever it keeps them."""

import argparse
import contextlib
import functools
import inspect
import numbers
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

from tfmem.worker.script.conditions import NumberOf
from tfmem.worker.stack import is_users_file, set_variable, variables_of

_MOST_VISITED, _DEEPEST = 5000, 6
_MOST_ENTRIES, _MOST_ITEMS = 500, 8  # of a dict and of a list, beyond which only its length is read

# A list has a "length" if it holds numbers or text, and is "kept" if it may hold tensors.
Kind = Literal["number", "variable", "length", "kept", "size"]
Path = tuple[Any, ...]  # the names that lead to a number, and then its kind


class Cell(NamedTuple):
    path: Path
    value: Any
    put: Callable[[Any], object] | None


class State:
    """All that the user's frames and a few other objects lead to. It keeps none of it alive."""

    def __init__(self, frames: list[FrameType], roots: list[Any], number_of: NumberOf) -> None:
        self._frames, self._roots, self._number_of = frames, roots, number_of

    def floats(self) -> Iterator[float]:
        for cell in self._cells():
            many = cell.value if isinstance(cell.value, list | tuple) else [cell.value]
            yield from (each for each in many[:_MOST_ENTRIES] if isinstance(each, float))

    def milestones(self) -> set[int]:
        """The whole numbers that are keys of small dicts, as those of a schedule are."""
        tables = (cell.value for cell in self._cells() if type(cell.value) is dict)
        keys = (key for table in tables if len(table) <= 2 * _MOST_ITEMS for key in table)
        return {key for key in keys if type(key) is int}

    def numbers(self) -> Iterator[tuple[Path, float, Cell]]:
        for cell in self._cells():
            with contextlib.suppress(Exception):  # as a closed file's array has no shape
                kind, number = self._number_in(cell.value)
                if number is not None:
                    yield (*cell.path, kind), number, cell

    def _number_in(self, value: Any) -> tuple[Kind, float | None]:
        if isinstance(value, int | float):
            return "number", None if isinstance(value, bool) else value
        if isinstance(value, list | deque):
            is_plain = not value or isinstance(value[-1], int | float | str)
            return "length" if is_plain else "kept", len(value)
        if isinstance(value, dict | set):
            return "size", len(value)
        if not (hasattr(type(value), "shape") and hasattr(type(value), "dtype")):
            return "number", None
        if value.shape != ():
            return "size", value.shape[0]
        if hasattr(value, "assign") or hasattr(value, "fill_"):  # as a tensor of PyTorch's has
            return "variable", self._number_of(value)
        return "number", value.item() if isinstance(value, numbers.Number) else None  # type: ignore[attr-defined]

    def _cells(self) -> Iterator[Cell]:
        pending = deque(Cell((index,), root, None) for index, root in enumerate(self._roots))
        seen: set[int] = set()
        for depth, frame in enumerate(self._frames):
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a function's, and not a module's
                with variables_of(frame) as variables:
                    pending += (
                        Cell(
                            (-depth - 1, name), value, functools.partial(set_variable, frame, name)
                        )
                        for name, value in variables.items()
                    )
            pending.append(Cell((frame.f_code.co_filename,), frame.f_globals, None))
        for _ in range(_MOST_VISITED):
            if not pending:
                return
            cell = pending.popleft()
            is_number = isinstance(cell.value, int | float)
            if is_number or id(cell.value) not in seen:
                seen.add(id(cell.value))
                yield cell
                if not is_number and len(cell.path) < _DEEPEST:
                    with contextlib.suppress(
                        Exception
                    ):  # as it may have no attributes, or be in use
                        pending += _within(cell.value, cell.path)


def _is_users(thing: type | ModuleType) -> bool:
    module = sys.modules.get(thing.__module__) if isinstance(thing, type) else thing
    names = vars(module) if module else {}
    return names.get("__name__") == "__main__" or is_users_file(names.get("__file__") or "<frozen")


def _entries(table: Any, path: Path, put: Callable[..., object], keys: Iterable[Any]) -> list[Cell]:
    return [
        Cell((*path, key), table[key], functools.partial(put, key))
        for key in list(keys)
        if isinstance(key, int) or (isinstance(key, str) and not key.startswith("__"))
    ]


def _within(value: Any, path: Path) -> list[Cell]:
    if isinstance(value, dict):
        is_small = len(value) <= _MOST_ENTRIES or "__name__" in value
        return _entries(value, path, value.__setitem__, value) if is_small else []
    if isinstance(value, list | tuple):
        put = getattr(value, "__setitem__", lambda *_: None)
        return _entries(value, path, put, range(len(value))) if len(value) <= _MOST_ITEMS else []
    if isinstance(value, MethodType):
        return [Cell((*path, "self"), value.__self__, None)]
    if isinstance(value, FunctionType):
        return _of_function(value, path) if is_users_file(value.__code__.co_filename) else []
    if isinstance(value, ModuleType):
        return [Cell((*path, "module"), vars(value), None)] if _is_users(value) else []
    if isinstance(value, type):
        set_ = functools.partial(setattr, value)
        return _entries(vars(value), path, set_, vars(value)) if _is_users(value) else []
    own = object.__getattribute__(value, "__dict__")
    cells = _entries(own, path, own.__setitem__, own)
    if _is_users(type(value)):
        return [*cells, Cell((*path, "class"), type(value), None)]
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return cells
    # Of a library's object, only what the script could have put there is looked at.
    public = (each for each in cells if not each.path[-1].startswith("_"))
    kinds = (int, float, FunctionType, MethodType)
    return [e for e in public if isinstance(e.value, kinds) or hasattr(type(e.value), "assign")]


def _of_function(function: FunctionType, path: Path) -> list[Cell]:
    cells = _entries(vars(function), path, vars(function).__setitem__, vars(function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            put = functools.partial(setattr, cell, "cell_contents")
            cells.append(Cell((*path, name), cell.cell_contents, put))
        except ValueError:  # it has no value yet
            continue
    return [*cells, Cell((*path, "module"), function.__globals__, None)]
