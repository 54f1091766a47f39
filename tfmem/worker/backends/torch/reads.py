"""What Python gets when it reads a number that was never computed, and whether that matters."""

import dis
import linecache
import operator
import re
import sys
from collections.abc import Callable
from typing import Any

from tfmem.worker import uncomputed
from tfmem.worker.stack import (
    Caller,
    caller_beyond_tensors,
    calling_modules,
    frames,
    is_framework,
    is_tfmems_file,
    module_of,
    variables_of,
)

# Those that only check or report, with the answer that lets them go on.
_HARMLESS = {"torch.distributions": True, "torch.nn.init": False}
_ONLY_A_CHECK = re.compile(r"\s*(?:(assert)\b|(?:el)?if (not )?.*:\s*(?:raise|(?:\w+\.)?warn))")
_SCORE = re.compile(r"\+=|\.append\(|\) */ *\w|\bprint\(")
_BEST = re.compile(r"\s*[\w.]+ *= *(?:max|min)\((\w+), *(\w+)\)\s*(?:#.*\s*)?")


def _caller() -> Caller | None:
    """None if a tensor is only being printed, or Keras is reading its own metric."""
    if "torch._tensor_str" in calling_modules():
        return None
    uncomputed.note_line()
    caller = caller_beyond_tensors(sys._getframe())
    return None if is_framework(caller.module) else caller


def note_size(what: str) -> None:
    """SyncBatchNorm's mask only drops the ranks that have no samples."""
    if (caller := _caller()) and caller.module != "torch.nn.modules._functions":
        uncomputed.note(f"{caller_beyond_tensors(sys._getframe(), users=True)} ({what})")


def note_read() -> None:
    if caller := _caller():
        uncomputed.note(str(caller), uncomputed.reads)


def note_array(is_count: bool) -> None:
    """NumPy cannot hold a `Count`, so one is taken to be used unless its line keeps a score."""
    if caller := _caller():
        is_score = _SCORE.search(linecache.getline(caller.file, caller.line))
        uncomputed.note_read(caller, is_count and not is_score, is_flag=False)


def _choice_of_best(caller: Caller, is_made_up: Callable[[Any], bool]) -> bool | None:
    """The answer by which `best = max(best, score)` keeps an uncomputed tensor, to be followed."""
    if not (names := _BEST.fullmatch(linecache.getline(caller.file, caller.line))):
        return None
    frame = next(e for e in frames(sys._getframe()) if e.f_code.co_filename == caller.file)
    with variables_of(frame) as variables:
        one, other = (is_made_up(variables.get(e, frame.f_globals.get(e))) for e in names.groups())
    return not one if one or other else None


def number(is_flag: bool, is_whole: bool, is_made_up: Callable[[Any], bool]) -> float:
    if not (caller := _caller()):
        return False if is_flag else 0 if is_whole else uncomputed.stand_in(())
    if not is_flag:
        uncomputed.note_read(caller, is_count=is_whole, is_flag=False)
        return 1 if is_whole else uncomputed.stand_in(())
    for module, answer in _HARMLESS.items():
        if caller.module.startswith(module):
            return answer
    lines = "".join(linecache.getline(caller.file, caller.line + each) for each in (0, 1))
    if check := _ONLY_A_CHECK.match(lines):
        return any(check.groups())
    if (choice := _choice_of_best(caller, is_made_up)) is not None:
        return choice
    return bool(uncomputed.note_read(caller, is_count=True, is_flag=True))


def count() -> "Count":
    note_read()
    return Count(1)


def counts(shape: tuple[int, ...]) -> Any:
    return [counts(shape[1:]) for _ in range(shape[0])] if shape else Count(1)


def _steers() -> None:
    if not is_tfmems_file(sys._getframe(2).f_code.co_filename) and (caller := _caller()):
        uncomputed.note(f"{caller} (Python)")


def _arithmetic(name: str) -> Callable[..., Any]:
    def method(self: float, *other: Any) -> Any:
        result = getattr(float, name)(self, *other)
        return result if result is NotImplemented else Count(result)

    return method


def _comparison(test: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: float, other: Any) -> Any:
        _steers()
        return test(self.real, other)

    return method


class Count(float):
    """Stands for a whole number, such as a count of right answers, and tells if it is used.

    Summing, dividing and printing it are harmless. It is a float because C code takes the value
    of any int without asking. It is 1, so that it can be divided by.
    """

    def __index__(self) -> int:
        _steers()
        return int(self.real)

    def __int__(self) -> int:
        frame = sys._getframe(1)
        is_printed = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("BINARY_")  # "%d"
        if not (is_printed or module_of(frame) == "logging"):
            _steers()
        return int(self.real)

    def __bool__(self) -> bool:
        _steers()
        return bool(self.real)

    def __format__(self, spec: str) -> str:
        return format(int(self.real) if self.is_integer() else self.real, spec)

    def __repr__(self) -> str:
        return format(self)

    __hash__ = float.__hash__


for _name in ("add", "sub", "mul", "floordiv", "mod", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Count, _method, _arithmetic(_method))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Count, f"__{_name}__", _comparison(getattr(operator, _name)))
