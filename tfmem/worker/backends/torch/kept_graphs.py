"""Finding a variable of the script's that gathers tensors with their autograd graphs."""

from collections import Counter
from typing import Any

import torch

from tfmem.capture.scripts import Clues, KeptGraph, ScriptPhase
from tfmem.keras_arguments import flatten
from tfmem.worker.stack import name_of_line, users_frames, variables_of

_LOOKS, _RISES, _MOST_ITEMS = 12, 3, 200  # the first is for each phase


class KeptGraphs:
    def __init__(self, clues: Clues) -> None:
        self._clues, self._looks = clues, Counter[str]()
        self._sizes: dict[str, list[int]] = {}  # by variable, at each look

    def look(self, phase: ScriptPhase) -> None:
        """To be called between steps."""
        self._looks[phase.name] += 1
        if self._clues.kept_graph or self._looks[phase.name] > _LOOKS:
            return
        for frame in users_frames():
            with variables_of(frame) as variables:
                found = {name: _graphs_in(value) for name, value in variables.items()}
            for name, size in found.items():
                sizes = self._sizes.setdefault(f"{frame.f_code.co_name} {name}", [])
                sizes[:] = [*sizes, size] if sizes and size > sizes[-1] else [size]
                if len(sizes) > _RISES:
                    where = phase.where or name_of_line(frame.f_code.co_filename, frame.f_lineno)
                    self._clues.kept_graph = KeptGraph(name, where)


def _graphs_in(value: Any) -> int:
    """How many a list has, or how many terms a running sum has."""
    if type(value) in (list, dict) and len(value) <= _MOST_ITEMS:
        return sum(isinstance(each, torch.Tensor) and bool(each.grad_fn) for each in flatten(value))
    node, terms = value.grad_fn if isinstance(value, torch.Tensor) else None, 0
    while node and node.name().startswith("AddBackward") and terms < _MOST_ITEMS:
        inputs = [each for each, _ in node.next_functions if each]
        node = next((each for each in inputs if each.name().startswith("AddBackward")), None)
        terms += 1
    return terms
