"""What a peak on PyTorch is made of, worked out from its allocator's history."""

import bisect
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tfmem.analysis.attribution import Attribution, Context, merged
from tfmem.analysis.lifetimes import Chunk
from tfmem.analysis.ops import COLLECTIVES, OUTSIDE_LAYERS, BlockFinder, Placed
from tfmem.analysis.timeline import build_timeline
from tfmem.capture.dtypes import tensor_bytes
from tfmem.capture.records import BEFORE_THE_TRACE, Category, Frame, Stack, Tensor
from tfmem.traces.torch_snapshot import Block, CardHistory
from tfmem.traces.xplane import Event

_OF_A_LIBRARY = re.compile(r"-packages/|/lib/python[\d.]+/|/torch/|/tfmem/|^<frozen")
_BETWEEN_CARDS = re.compile(r"torch/(?:distributed/(?!algorithms)|nn/parallel/)")
# For a snapshot from elsewhere, whose frames are all that there is to go by.
_BY_FRAMES: list[tuple[re.Pattern[str], Category]] = [
    (re.compile(r"torch/optim/\w+\.py:_init_group"), "optimizer"),
    (re.compile(r"torch/optim/|clip_grad|grad_scaler|torch/autograd/"), "temporaries"),
    (re.compile(r"modules/module\.py:_apply"), "weights"),
    (re.compile(r"modules/module\.py:_call_impl|:forward\b"), "activations"),
    (re.compile(r"torch/nn/\S+:__init__"), "weights"),
]
_IN_A_STEP = ("forward", "inference", "generation", "training")


def attribute_history(history: CardHistory, context: Context) -> tuple[list[Event], Attribution]:
    describer, count = _Describer(history, context), len(history.live)
    events = [_event(index, live) for index, live in enumerate(history.live)]
    peak = max(range(count), key=history.live.__getitem__)
    chunks, tensors = [], []
    for block in history.blocks:
        placed, last = describer.place(block), count if block.last is None else block.last
        event = events[block.first]._replace(bytes=block.bytes)
        chunks.append(Chunk(event, block.first, last, placed, "", {}))
        if block.first <= peak < last:
            tensors.append(describer.tensor(block, placed))
    timeline = build_timeline(events, chunks, {}, (), peak)
    timeline = replace(timeline, pool=[history.pool[index] for index in timeline.events])
    stretches = [range(*pair) for pair in itertools.pairwise([0, *history.phase_ends])]
    return events, Attribution(events[peak], merged(tensors), timeline, stretches, False, {})


def _event(index: int, live: int) -> Event:
    return Event(index, 0, False, 0, 0, 0, live, 0, None, "", False, 0, "")


class _Describer:
    def __init__(self, history: CardHistory, context: Context) -> None:
        self._history, self._sites = history, context.origins.sites
        self._blocks = BlockFinder({**context.layer_classes, **context.origins.keras_3_classes})
        self._is_users: Callable[[str], Any] = context.origins.sources.__contains__
        if not history.phase_ends:
            self._is_users = functools.cache(lambda file: not _OF_A_LIBRARY.search(file))
        forward = (each for each in history.blocks if each.op and each.op.role == "forward")
        self._made_by = {each.op.number: each for each in reversed([*forward]) if each.op}
        self._numbers = sorted(self._made_by)

    def _phase_of(self, block: Block) -> str:
        place = bisect.bisect_right(self._history.phase_ends, block.first)
        return "".join(self._history.phase_names[place : place + 1])

    def _cause(self, block: Block) -> Block:
        """For what the backward pass made, the result of the forward op that it was undoing."""
        if not (block.op and block.op.role == "backward" and self._numbers):
            return block
        place = min(bisect.bisect_left(self._numbers, block.op.number), len(self._numbers) - 1)
        return self._made_by[self._numbers[place]]

    def place(self, block: Block) -> Placed:
        claim, site = block.claim, self._cause(block).site if self._sites else None
        layer = "" if site is None else self._sites[site].layer
        if claim and not (claim.category == "inputs" and block.site is not None):
            return Placed(claim.category, claim.layer, claim.shape, claim.dtype, site)
        category = self._category(block)
        if block.frames and _BETWEEN_CARDS.search(block.frames[0]["filename"]):
            category, layer = "temporaries", COLLECTIVES
        elif category == "activations" or self._cause(block) is not block:
            layer = layer or OUTSIDE_LAYERS
        return Placed(category, layer, block.shape, block.dtype, site)

    def _category(self, block: Block) -> Category:
        op, phase = block.op, self._phase_of(block)
        if not (phase or op) or block.time is None:
            called = " ".join(f"{each['filename']}:{each['name']}" for each in block.frames)
            found = (category for pattern, category in _BY_FRAMES if pattern.search(called))
            is_backward = block.time is not None and not block.frames  # whose thread has none
            return next(found, "temporaries" if is_backward else "unattributed")
        if op and (op.role == "backward" or block.shape is None):
            return "temporaries"
        if block.site is not None:
            return "activations"
        if phase in ("backward", "update", "load", "optimizer") or not block.frames:
            return "temporaries"
        if any("optim" in each["filename"] for each in block.frames[:2]):  # as under Keras
            return "temporaries"
        return "inputs" if op and op.role == "new" and phase != "forward" else "activations"

    def _stack(self, block: Block, site: int | None) -> Stack:
        if site is not None and self._sites[site].stack:
            return self._sites[site].stack
        own = (each for each in self._cause(block).frames if self._is_users(each["filename"]))
        frames = (Frame(str(e["filename"]), int(e["line"]), str(e["name"])) for e in own)
        return tuple(frames)[::-1]

    def tensor(self, block: Block, placed: Placed) -> Tensor:
        is_whole = tensor_bytes(placed.shape, placed.dtype) == block.requested
        shape, dtype = (placed.shape, placed.dtype) if is_whole else (None, None)
        name = (block.claim and block.claim.name) or (block.op and block.op.name)
        unnamed = BEFORE_THE_TRACE if block.time is None else "(the backward pass)"
        return Tensor(
            category=placed.category,
            op=name or next((str(each["name"]) for each in block.frames), unnamed),
            bytes=block.bytes,
            requested_bytes=block.requested,
            layer=placed.layer,
            block=self._blocks.find(placed.layer, shape),
            shape=shape,
            dtype=dtype,
            stack=self._stack(block, placed.site),
        )
