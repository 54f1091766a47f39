"""What a call of a library's does with results that were never computed, as its name tells."""

import ast
import enum
import functools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence

from tfmem.worker.script.arms import name_of


class Rests(enum.Flag):
    """What of a value rests on results."""

    VALUES = 1
    MASK = 2  # its values, which are true or false
    SIZE = 4
    PARTS = 8  # the size of each of its items, as in what `np.where` returns


NOTHING = Rests(0)

_SELECTS = re.compile(r"flatnonzero|argwhere|unique|compress|extract|filter|boolean_mask")
_MAKES = re.compile(r"zeros|ones|empty|full|a?range|rand(n|om)?")
_COMPARES = re.compile(r"(greater|less|not)(_equal)?|equal|[gl][te]|eq|ne|isin|isclose|bool")
_REDUCES = re.compile(r"int|float|item|sum|count_nonzero|a?m(ax|in)|mean|median|std")
_GIVES_INDICES = re.compile(r"arg\w+|where|choice|topk|top_k|cumsum")
_TAKES_ALL = re.compile(
    r"\w*(model|net)\d*|\w+_on_batch|call|forward|generate|cuda|to|device_put", re.IGNORECASE
)
_ON_THE_CARD = ("tf", "tensorflow", "jnp", "ops")  # whose own functions work there


def joined(found: Iterable[Rests]) -> Rests:
    return functools.reduce(operator.or_, found, NOTHING)


def values_of(rests: Rests) -> Rests:
    return Rests.VALUES if rests else NOTHING


def is_given_a_size(call: ast.Call, given: Sequence[Rests], options: Mapping[str, Rests]) -> bool:
    name, first = name_of(call), next(iter(call.args), None)
    if name in ("tile", "repeat"):
        return any(given[1:])
    is_drawn = name in ("normal", "uniform") and isinstance(first, ast.Tuple | ast.List)
    sizes = given[:1] if is_drawn or _MAKES.fullmatch(name) else ()
    return any([*sizes, options.get("size"), options.get("shape")])


def takes_all_at_once(call: ast.Call) -> bool:
    """Whether it puts what it is given on the card, as `fit` and `predict` do only in batches."""
    name, owner = name_of(call), name_of(getattr(call.func, "value", call))
    return bool(
        _TAKES_ALL.fullmatch(owner if name == "apply" else name)
        or owner in _ON_THE_CARD
        or any(each.arg == "device" for each in call.keywords)
    )


def after_call(name: str, arguments: int, rests: Rests) -> Rests:
    """What rests on results in what a call returns, by what did in all that it was given."""
    if not rests or name in ("dtype", "device"):
        return NOTHING
    if name in ("len", "shape", "size"):
        return values_of(rests & Rests.SIZE)
    if name == "nonzero" or (name == "where" and arguments == 1):
        return Rests.SIZE | Rests.PARTS
    if _SELECTS.fullmatch(name):
        return Rests.SIZE
    if _REDUCES.fullmatch(name):
        return Rests.VALUES
    kept = Rests.SIZE if _GIVES_INDICES.fullmatch(name) else Rests.SIZE | Rests.MASK
    return rests & kept | (Rests.MASK if _COMPARES.fullmatch(name) else Rests.VALUES)
