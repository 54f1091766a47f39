"""How much of a training step lies inside `jax.checkpoint`, counted in its matrix products."""

import math
from collections.abc import Iterator
from typing import Any

from jax._src import core

from tfmem.capture.scripts import Checkpoints
from tfmem.worker.stack import is_users_file, name_of_line

_PRODUCTS = ("dot_general", "conv_general_dilated")
_IN_A_LAYER = 3  # one forward, and one for each of its two gradients


def _steps(jaxpr: Any, into_segments: bool = True) -> Iterator[Any]:
    """Its equations, with those of a scan once for each turn."""
    for step in jaxpr.eqns:
        yield step
        if into_segments or not _is_segment(step):
            inner = core.jaxprs_in_params(step.params)
            turns = min(step.params.get("length", 1), 1000) if step.primitive.name == "scan" else 1
            yield from [each for part in inner for each in _steps(part, into_segments)] * turns


def _is_segment(step: Any) -> bool:
    return step.primitive.name in ("checkpoint", "remat2") and step.params["differentiated"]


def _products(steps: Any) -> int:
    return sum(each.primitive.name in _PRODUCTS for each in steps)


def checkpoints_in(jaxpr: Any) -> Checkpoints | None:
    outer = list(_steps(jaxpr, into_segments=False))
    segments = list(filter(_is_segment, outer))
    if not segments:
        return None
    sizes = [math.ceil(_products(_steps(each.params["jaxpr"])) / _IN_A_LAYER) for each in segments]
    frames = getattr(segments[0].source_info.traceback, "frames", [])
    lines = (name_of_line(f.file_name, f.line_num) for f in frames if is_users_file(f.file_name))
    outside = max(_products(outer) - sum(sizes), 0) // _IN_A_LAYER
    return Checkpoints(next(lines, "the step"), len(segments), sum(sizes), outside)
