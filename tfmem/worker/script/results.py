"""Telling a script's settings from its results, which the simulated card has only made up.

A float is a setting if it is written in the script, or was there before the first step. Any other
may have come from the card, from a clock or by chance, so nothing that it decides is trusted.
"""

from typing import Any

_settings: set[float] = set()
_zeros: dict[int, float] = {}  # by identity, as a number that was never computed is 0 too
decided_names: set[str] = set()  # of the variables whose values were decided by a result


def note_setting(value: float) -> None:
    if value:
        _settings.update((value, -value))
    else:
        _zeros[id(value)] = value


def is_setting(value: float) -> bool:
    return value in _settings if value else id(value) in _zeros


class Result:
    """Stands in a condition for a number that is not known, and answers as it is told to."""

    def __init__(self, answer: bool) -> None:
        self._answer = answer

    def __bool__(self) -> bool:
        return self._answer

    def _compared(self, _: object) -> bool:
        return self._answer

    def _computed(self, *_: object) -> "Result":
        return self

    __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _compared
    __eq__: Any = _compared
    __ne__: Any = _compared
    __hash__ = object.__hash__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _computed
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _computed
    __pow__ = __rpow__ = __and__ = __rand__ = __or__ = __ror__ = __invert__ = _computed
