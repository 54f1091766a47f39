"""What a page draws of one device's peak, each with the card's limit where that is near."""

from pathlib import PurePath

import msgspec

from tfmem.analysis import groups
from tfmem.capture.records import Capture, Device, Tensor
from tfmem.render import wording
from tfmem.render.blocks import Block
from tfmem.units import format_size

_NEAR = 2  # times the peak. A limit beyond that would flatten what is drawn


def shape_of(tensor: Tensor) -> str:
    known = tensor.shape is not None
    return f"{tensor.dtype}[{','.join(map(str, tensor.shape or ()))}]" if known else "unknown"


def _limit(capture: Capture, device: Device) -> dict[str, object] | None:
    room = groups.room_of(capture)
    if not room or room > _NEAR * device.peak_bytes:
        return None
    return {"bytes": room, "label": f"{capture.framework} can use {format_size(room)}"}


def need_bar(capture: Capture, device: Device) -> Block:
    parts = {name: size for name, size in device.peak.items() if size}
    data = {"parts": parts, "limit": _limit(capture, device)}
    return Block("need", format_size(device.peak_bytes), data=data)


def explorer(capture: Capture, device: Device) -> Block:
    """What report.js draws: the timeline, the flame graph, the layers and the tensors."""
    stacks = {stack: n for n, stack in enumerate(dict.fromkeys(t.stack for t in device.tensors))}
    tensors = [
        [t.bytes, t.bytes - t.requested_bytes, t.count, t.category, t.op, shape_of(t), *places]
        for t in device.tensors
        for places in [(t.layer or groups.NO_LAYER, stacks[t.stack])]
    ]
    timeline, failing = msgspec.to_builtins(device.timeline), None
    if any(device is each.needed for each in capture.devices):
        phase = wording.where_it_runs_out(capture)
        where = f"in {phase.name}" if phase else wording.where_it_peaks(capture)
        failing = f"runs out of memory {where}".strip()
        timeline = timeline and timeline | {"pool": None}  # which no real card could have had
    data = {
        "peak": device.peak_bytes,
        "limit": _limit(capture, device),
        "failing": failing,
        "timeline": timeline,
        "phases": [[p.name, p.first_event] for p in device.phases if p.first_event is not None],
        "tensors": tensors,
        "stacks": [
            [f"{each.function} ({PurePath(each.file).name}:{each.line})" for each in stack]
            for stack in stacks
        ],
    }
    return Block("explorer", tag=wording.provenance(capture), data=data)
