"""Moves a graph's random crops to the corner, so that their sizes need no real seed.

Keras and `tf.random.Generator` keep a seed in a variable, which the simulated card does not
compute. A window of a given width is as large at index 0 as it can be anywhere.
"""

from typing import Any

import tensorflow as tf

from tfmem.worker.backends.tensorflow.values.shape_inputs import KNOWN_WITHOUT_VALUES

_MOST_OFFSETS = 8  # elements: a larger draw, such as dropout's, is part of the model's arithmetic


def move_to_corner(op: Any) -> None:
    """Changes the op if it takes a window of floats from a place that is drawn at random."""
    if op.type not in ("Slice", "StridedSlice") or not op.inputs[0].dtype.is_floating:
        return
    starts, ends = op.inputs[1:3]
    with op.graph.as_default():
        if op.type == "Slice":
            if _is_drawn(starts):
                op._update_input(1, tf.zeros(starts.shape, starts.dtype))
            return
        strides = tf.get_static_value(op.inputs[3])
        if {starts.op.type, ends.op.type} != {"Pack"} or strides is None or min(strides) < 1:
            return
        for axis, (start, end) in enumerate(zip(starts.op.inputs, ends.op.inputs, strict=True)):
            if (width := _width(start, end)) is not None and _is_drawn(start):
                starts.op._update_input(axis, tf.zeros([], start.dtype))
                ends.op._update_input(axis, width)


def _width(start: Any, end: Any) -> Any:
    """The `k` of `start : start + k` or of `end - k : end`, or None for any other slice."""
    if end.op.type == "AddV2":
        left, right = end.op.inputs
        if left is start or right is start:
            return right if left is start else left
    return start.op.inputs[1] if start.op.type == "Sub" and start.op.inputs[0] is end else None


def _is_drawn(offsets: Any) -> bool:
    pending, seen = [offsets], set()
    while pending:
        tensor = pending.pop()
        op, count = tensor.op, tensor.shape.num_elements()
        if op in seen or op.type in KNOWN_WITHOUT_VALUES or not count or count > _MOST_OFFSETS:
            continue
        if op.type.startswith("StatelessRandom"):
            return True
        seen.add(op)
        pending += op.inputs
    return False
