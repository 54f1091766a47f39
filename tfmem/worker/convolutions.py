"""The convolutions that run on the simulated card, what is live beside each, and their engines."""

import ctypes
import functools
import json
import math
import os
from array import array
from collections.abc import Callable
from typing import Any

from tfmem.device.cards import Card
from tfmem.job.protocol import Convolution, Engines
from tfmem.simulator.engines import NoEnginesError, ask_workspaces
from tfmem.simulator.environment import driver
from tfmem.units import GIB, MIB
from tfmem.worker.error_boundary import guarded

_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_bool, ctypes.c_int)
_STARTED_WITH = dict(os.environ)  # before a script could change them
_MOST_ASKED = 1000  # the largest, where shapes vary without end
_CAP_VARIABLE, _USUAL_CAP = "TF_CUDNN_WORKSPACE_LIMIT_IN_MB", 8 * GIB

# cuDNN's numbers: the attribute that holds the result, for each kind of convolution.
_RESULTS = {10: 705, 11: 715, 12: 710}
_DESCRIPTORS, _DATA_TYPE, _DIMENSIONS = 15, 901, 902
_WIDTHS = {1: 8, 2: 2, 3: 1, 9: 2}  # double, half, int8 and bfloat16; the rest have 4


class ConvolutionWatcher:
    def __init__(
        self, read_live: Callable[[int], tuple[str, int]], all_compiled: bool = False
    ) -> None:
        """`read_live` gives the label of the card with an ordinal, and its live bytes."""
        self._read_live, self._all_compiled = read_live, all_compiled
        self._live: dict[tuple[bytes, bool, str], int] = {}
        self._listener = _Listener(guarded(self._on_convolution, "convolution"))
        driver().tfmemOnConvolution(self._listener)

    def _on_convolution(self, graph: bytes, compiled: bool, ordinal: int) -> None:
        if not _operation_in(graph):  # then it is of fused attention
            return
        label, live = self._read_live(ordinal)
        key = graph, compiled or self._all_compiled, label
        self._live[key] = max(self._live.get(key, 0), live)

    def take_largest_compiled(self) -> int:
        """The largest result, in bytes, of those that XLA has run since this was last called."""
        seen, self._live = self._live, {}
        return max((_describe(*key, 0).result_bytes for key in seen if key[1]), default=0)

    def engines(self, card: Card) -> Engines:
        found = [
            (graph.decode(), _describe(graph, compiled, label, live))
            for (graph, compiled, label), live in list(self._live.items())
        ]
        found = sorted(found, key=lambda pair: -pair[1].result_bytes)[:_MOST_ASKED]
        engines = Engines(convolutions=[each for _, each in found])
        engines.recurrent_workspace = driver().tfmemRecurrentWorkspace()
        if not found:
            return engines
        graphs = list(dict.fromkeys(graph for graph, _ in found))
        try:
            engines.cudnn_version, sizes = ask_workspaces(graphs, card, _STARTED_WITH)
        except NoEnginesError as error:
            engines.why_unknown = str(error)
            return engines
        given = os.environ.get(_CAP_VARIABLE, "")
        cap = int(given) * MIB if given.isdecimal() else _USUAL_CAP  # which XLA ignores
        for graph, each in found:
            offered = sizes[graphs.index(graph)]
            each.workspaces = [n for n in offered if each.compiled or n <= cap] or offered[:1]
        return engines


@functools.lru_cache(_MOST_ASKED)
def _operation_in(graph: bytes) -> Any:
    attributes = (each for each in json.loads(graph)[1:] if each[1] == _DESCRIPTORS)
    return next((op for each in attributes for op in each[3] if op[0] in _RESULTS), None)


def _describe(graph: bytes, compiled: bool, label: str, live: int) -> Convolution:
    operation = _operation_in(graph)
    parts = {
        name: {attribute[0]: attribute[3] for attribute in values[0][1:]}
        for name, kind, _, values in operation[1:]
        if kind == _DESCRIPTORS
    }
    elements = math.prod(array("q", bytes.fromhex(parts[_RESULTS[operation[0]]][_DIMENSIONS])))
    # A fused convolution's own result is held more precisely than what is written out.
    types = (bytes.fromhex(part[_DATA_TYPE])[0] for part in parts.values() if _DATA_TYPE in part)
    return Convolution(
        device=label,
        compiled=compiled,
        result_elements=elements,
        result_bytes=elements * min(_WIDTHS.get(each, 4) for each in types),
        most_live_bytes=live,
    )
