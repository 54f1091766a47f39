"""Noticing a model that stays on the card, unused, beside a newer one that is just like it."""

import itertools
import math
import weakref
from dataclasses import dataclass
from typing import Any

from tfmem.capture.dtypes import tensor_bytes
from tfmem.capture.scripts import IdleCopy
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch
from tfmem.worker.script.phases import place_of_call
from tfmem.worker.stack import name_of_line

_MOST_MODELS = 500


@dataclass
class _Life:
    """A model's, in the ticks of a counter."""

    model: "weakref.ref[Any]"
    where: str
    born: int
    used: int = -1
    died: float = math.inf
    shapes: tuple[tuple[int, ...], ...] = ()
    variables: frozenset[int] = frozenset()
    bytes: int = 0

    def describe(self) -> None:
        if (model := self.model()) is not None and getattr(model, "built", False):
            weights = weights_of(model)
            self.shapes = tuple(tuple(each.shape) for each in weights)
            self.variables, self.bytes = frozenset(map(id, weights)), bytes_of(weights)
            slots = getattr(getattr(model, "optimizer", None), "variables", ())
            self.bytes += bytes_of(slots() if callable(slots) else slots)


def weights_of(model: Any) -> list[Any]:
    """Less the vocabularies that tf-keras lists among them."""
    return [each for each in model.weights if hasattr(each, "shape")]


def bytes_of(variables: Any) -> int:
    sizes = (tensor_bytes(tuple(v.shape), getattr(v.dtype, "name", v.dtype)) for v in variables)
    return sum(filter(None, sizes))


class ModelCopies:
    def __init__(self) -> None:
        self._clock, self._lives = itertools.count(), list[_Life]()
        self._living = dict[int, _Life]()  # by the model's identity
        self._due = list[_Life]()  # that may have changed since they were described
        patch("make_layer", self._on_construction)

    def _on_construction(self, call: Call) -> None:
        call()
        model = call.arguments[0]
        is_new = hasattr(type(model), "fit") and id(model) not in self._living
        if is_new and len(self._lives) < _MOST_MODELS and (place := place_of_call()):
            self._describe_those_due()  # while they are still there
            life = _Life(weakref.ref(model), name_of_line(*place[-1]), next(self._clock))
            self._living[id(model)] = life
            self._lives.append(life)
            self._due.append(life)
            weakref.finalize(model, self._on_death, id(model)).atexit = False

    def _on_death(self, identity: int) -> None:
        self._living.pop(identity).died = next(self._clock)

    def _describe_those_due(self) -> None:
        for life in self._due:
            life.describe()
        self._due = [each for each in self._due if not each.shapes and each.died == math.inf]

    def used(self, model: Any, has_ended: bool = False) -> None:
        """`has_ended` is for the end of a call of Keras's, after which the model may be dropped."""
        if life := self._living.get(id(model)):
            if has_ended or life.used < 0:
                life.describe()
            life.used = next(self._clock)

    def found(self) -> IdleCopy | None:
        self._describe_those_due()
        copies = (
            IdleCopy(old.where, new.where, old.bytes)
            for old, new in itertools.combinations(self._lives, 2)
            if old.used < new.born < min(old.died, new.used)
            and old.shapes
            and old.shapes == new.shapes
            and not old.variables & new.variables
        )
        return max(copies, key=lambda each: each.bytes, default=None)
