"""What tfmem knows of an eager tensor. A tensor cannot be hashed, so it carries this itself."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Marks:
    is_uncomputed: bool = False
    is_on_host: bool = False  # though its device is named as the card
    extent: tuple[int, int] | None = None  # its address on the card, and its bytes
    is_announced: bool = False  # of a variable's handle: the monitor has been told of it
    is_recorded: bool = False  # and the trace has


def elements_of(tensor: Any) -> int:
    """TensorFlow's own `_num_elements` overflows at 2**31."""
    return int(math.prod(tensor._shape_tuple()))


def marks_of(tensor: Any) -> Marks:
    marks: Marks | None = getattr(tensor, "_tfmem", None)
    if marks is None:
        marks = tensor._tfmem = Marks()
    return marks
