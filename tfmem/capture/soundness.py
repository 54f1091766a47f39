"""What holds of every capture that tfmem writes, and that its readers count on."""

from collections.abc import Iterator
from typing import Any

from tfmem.capture.records import Capture, Device, Timeline

_LARGEST_NUMBER = 2**63
# An earlier release recorded XLNet's positions as -1.
_SIGNED = {"exit_status", "shape", "input_shape", "host_bytes_a_compilation", "positions"}
_FREE_FORM = {"config_overrides"}


def flaws(capture: Capture, data: Any) -> Iterator[str]:
    """In words. `data` is the same capture as plain JSON."""
    yield from _of_numbers(data)
    if not capture.devices:
        yield "it has no devices"
    if (workload := capture.workload) and not (workload.batch_size and workload.seq_length):
        yield "its batch is empty"
    if capture.script and not capture.script.command:
        yield "its script has no name"
    for device in capture.devices:
        yield from _of_device(device)


def _of_numbers(data: Any) -> Iterator[str]:
    pending = [("", data)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict):
            pending += [pair for pair in value.items() if pair[0] not in _FREE_FORM]
        elif isinstance(value, list):
            pending += [(name, each) for each in value]
        elif isinstance(value, int | float):
            least = -_LARGEST_NUMBER if name in _SIGNED else 0
            if not least <= value <= _LARGEST_NUMBER:  # NaN fails this too
                yield f"its {name} is out of range"


def _of_device(device: Device) -> Iterator[str]:
    if any(tensor.count < 1 for tensor in device.tensors):
        yield "a tensor has a count of 0"
    if device.timeline:
        yield from _of_timeline(device.timeline)
    if device.needed:
        yield from _of_device(device.needed)


def _of_timeline(timeline: Timeline) -> Iterator[str]:
    series = [*timeline.live.values(), *filter(None, [timeline.pool])]
    if any(len(each) != len(timeline.events) for each in series):
        yield "its timeline's series differ in length"
    if timeline.inside_xla:
        yield from _of_timeline(timeline.inside_xla)
