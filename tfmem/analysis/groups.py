"""Sums over the tensors that are live at a peak."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from tfmem.analysis.ops import COLLECTIVES
from tfmem.capture.records import Block, Capture, Category, Device, Frame, Tensor
from tfmem.capture.scripts import ScriptPhase

FIXED: tuple[Category, ...] = ("weights", "gradients", "optimizer")
NO_LAYER = "(no layer)"


def fullest_device(capture: Capture) -> Device:
    return max(capture.devices, key=lambda device: device.peak_bytes)


def telling_device(capture: Capture) -> Device:
    """The device whose peak says most: after an OOM, the peak that it was heading for."""
    needs = [device.needed for device in capture.devices if device.needed]
    return max(needs or capture.devices, key=lambda device: device.peak_bytes)


def failed_apart_from_the_peak(capture: Capture) -> bool:
    """Whether it ran out at another moment than its known peak, which then explains nothing."""
    failure, peak = capture.failure, telling_device(capture).peak_bytes
    if not failure or failure.in_use_bytes is None or any(d.needed for d in capture.devices):
        return False
    return 2 * failure.in_use_bytes < peak < (failure.requested_bytes or 0)


def telling_devices(capture: Capture) -> list[Device]:
    return [each.needed or each for each in capture.devices]


def is_sharded(capture: Capture) -> bool:
    return any(each.shards > 1 for each in telling_device(capture).tensors)


def equal_cards(capture: Capture) -> list[list[Device]]:
    """Groups of devices whose peaks ask for the same, to within 1%. The fullest is first."""
    found: list[tuple[dict[Category, int], list[Device]]] = []
    for device in sorted(telling_devices(capture), key=lambda each: -each.peak_bytes):
        parts, leeway = dict.fromkeys(device.peak, 0), device.peak_bytes / 100
        for tensor in device.tensors:
            parts[tensor.category] += tensor.requested_bytes
        alike = (g for peak, g in found if all(abs(peak[n] - parts[n]) <= leeway for n in parts))
        if (group := next(alike, None)) is None:
            found.append((parts, group := []))
        group.append(device)
    return [group for _, group in found]


def outputs_held(capture: Capture, phase: ScriptPhase) -> int:
    """By `predict`. On TensorFlow it joins them on the card, which takes as much again."""
    return phase.output_bytes * (2 if capture.backend == "tensorflow" else 1)


def collective_bytes(device: Device) -> int:
    return total(each for each in device.tensors if each.layer == COLLECTIVES)


def room_of(capture: Capture) -> int | None:
    """The most that the pool of its fullest card can reach."""
    return fullest_device(capture).greedy_pool_bytes or capture.memory_limit_bytes


def by_line(tensors: Iterable[Tensor]) -> dict[Frame, Counter[Category]]:
    """The peak by the innermost line of the user's own code, largest first."""
    lines: dict[Frame, Counter[Category]] = {}
    for tensor in (each for each in tensors if each.stack):
        lines.setdefault(tensor.stack[-1], Counter())[tensor.category] += tensor.bytes
    return dict(sorted(lines.items(), key=lambda item: -item[1].total()))


def line_of(tensors: Iterable[Tensor]) -> str:
    """The end of a phrase, with the line that made most of them, if any is known."""
    return "".join(
        f" at {PurePath(at.file).name}, line {at.line}" for at in [*by_line(tensors)][:1]
    )


def total(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.bytes for tensor in tensors)


def total_if_known(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))


def by_block(device: Device) -> dict[Block, Counter[Category]]:
    blocks: dict[Block, Counter[Category]] = {}
    for tensor in device.tensors:
        blocks.setdefault(tensor.block, Counter())[tensor.category] += tensor.bytes
    return dict(sorted(blocks.items(), key=lambda item: -item[1].total()))


def is_logits(capture: Capture, tensor: Tensor) -> bool:
    """Whether it has a value for every word of the vocabulary, for each sample or position."""
    model, shape = capture.model, tensor.shape
    # KerasHub's head is its embedding layer, called in reverse.
    heads = ["head", "embeddings", "other"] if "keras-hub" in capture.versions else ["head"]
    heads += ["other"] * (capture.backend == "torch")  # whose models take their own loss
    if tensor.category in FIXED or tensor.block not in heads or not shape:
        return False
    if len(shape) < 2 or model.vocab_size not in shape[1:]:
        return False
    # A cast of the head's weights has the vocabulary for its last dimension too.
    is_table = len(shape) == 2 and shape[0] in (model.hidden_size, model.embedding_size)
    return not is_table or shape[0] in _positions(capture)


def _positions(capture: Capture) -> set[int]:
    batch = capture.workload.batch_size if capture.workload else 0
    return {batch * length for length in _lengths(capture)}


def _lengths(capture: Capture) -> set[int]:
    workload = capture.workload
    return (
        {workload.seq_length, workload.target_length or workload.seq_length} if workload else set()
    )


def is_attention_scores(capture: Capture, tensor: Tensor) -> bool:
    """Whether it has a value for every pair of positions."""
    # Where a head is as wide as the sequence is long, its queries look just the same.
    told = _lengths(capture) or set((tensor.shape or ())[-1:])
    lengths = told - {capture.model.head_size}
    return (
        tensor.block == "attention"
        and tensor.category not in FIXED
        and tensor.shape is not None
        and len(tensor.shape) == 4
        and set(tensor.shape[-2:]) <= lengths
    )


@dataclass
class LayerGroup:
    """A layer, or a run of layers that differ only in their number."""

    path: str
    members: set[str] = field(default_factory=set)
    sizes: Counter[Category] = field(default_factory=Counter)


_NUMBERED = re.compile(r"(?:_\._|\.|use )\d+")


def layer_groups(device: Device) -> list[LayerGroup]:
    """The model at the depth of its repeated layers, largest first."""
    shared = {
        tensor.layer.partition("/use ")[0] for tensor in device.tensors if "/use " in tensor.layer
    }
    groups: dict[str, LayerGroup] = {}
    for tensor in device.tensors:
        layer = tensor.layer or NO_LAYER
        owner = next((path for path in shared if (layer + "/").startswith(path + "/")), None)
        number = _NUMBERED.search(layer, len(owner or ""))
        if owner and "/use " in layer and number:
            path, member = f"{owner}, each use", number[0]
        elif owner:
            path, member = f"{owner}, once", ""
        elif device.layer_classes:
            path, member = _outermost(layer, device.layer_classes)
        elif number:
            path, member = layer[: number.start()] + " *", number[0]
        else:
            path, member = "/".join(layer.split("/")[:2]), ""
        group = groups.setdefault(path, LayerGroup(path))
        group.members.add(member)
        group.sizes[tensor.category] += tensor.bytes
    for group in (each for each in groups.values() if len(each.members) == 1):
        if device.layer_classes and group.path.endswith(" *"):
            [group.path] = group.members
    return sorted(groups.values(), key=lambda group: -group.sizes.total())


def _outermost(layer: str, classes: dict[str, str]) -> tuple[str, str]:
    """A Keras 3 layer's group, by the class of the outermost layer around it that is no model."""
    parts = layer.split("/")
    for depth in range(1, len(parts) + 1):
        path, kind = "/".join(parts[:depth]), classes.get("/".join(parts[:depth]))
        if kind and not kind.endswith(("Functional", "Sequential", "Backbone")):
            return "/".join([*parts[: depth - 1], f"{kind} *"]), path
    return layer, ""
