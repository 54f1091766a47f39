"""What the peak is made of, worked out from one allocator's events."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from tfmem.analysis.lifetimes import Chunk, Lifetimes
from tfmem.analysis.ops import (
    COLLECTIVES,
    BlockFinder,
    Placed,
    place_jax_op,
    place_op,
    without_sites,
)
from tfmem.analysis.timeline import build_timeline, xla_timeline
from tfmem.capture.dtypes import FROM_TENSORFLOW, parse_shape, tensor_bytes
from tfmem.capture.records import BEFORE_THE_TRACE, Category, Tensor, Timeline
from tfmem.job.protocol import Origins, PhaseReading
from tfmem.traces.allocator_log import Region
from tfmem.traces.xla_buffers import Buffer
from tfmem.traces.xplane import Event, Trace

_MOST_TENSORS = 8000  # kept one by one; the smallest beyond that are summed


@dataclass
class Context:
    """What a tfmem worker knew of a run. A trace from elsewhere has none of it."""

    phases: Sequence[PhaseReading] = ()
    layer_classes: Mapping[str, str] = field(default_factory=dict)
    regions: Sequence[Region] = ()
    only_update_compiled: bool = False
    label: str = "GPU:0"
    on_jax: bool = False  # whose events name no op
    op_by_op: bool = False  # whether Keras's step was left uncompiled
    origins: Origins = field(default_factory=Origins)
    kinds: Mapping[str, Callable[[tuple[int, ...]], bool]] = field(default_factory=dict)  # by shape


@dataclass
class Attribution:
    peak: Event
    tensors: list[Tensor]
    timeline: Timeline
    phase_events: list[range]
    swaps_to_host: bool
    most_held: dict[str, int]


def attribute(trace: Trace, allocator: str, context: Context) -> Attribution:
    events = trace.events[allocator]
    lifetimes = Lifetimes(trace, allocator, context.phases, context.label, context.origins)
    if context.on_jax:
        _unplace(lifetimes.chunks)
    peak, describer = lifetimes.peak, _Describer(trace, context)

    splits: dict[int, Mapping[Category, int]] = {}
    tensors: list[Tensor] = []
    programs: list[Chunk] = []
    for chunk in lifetimes.chunks:
        inside = describer.inside(chunk) if chunk.placed.category == "unattributed" else None
        if inside:
            splits[chunk.first] = sizes = Counter[Category]()
            for tensor in inside:
                sizes[tensor.category] += tensor.bytes
        if chunk.first <= peak < chunk.last:
            tensors += inside or [describer.whole(chunk)]
            programs += [chunk] if inside else []

    earlier = events[peak].live - sum(tensor.bytes for tensor in tensors)
    if earlier > 0:
        tensors.append(_remainder("unattributed", BEFORE_THE_TRACE, earlier, earlier))
    timeline = build_timeline(events, lifetimes.chunks, splits, context.regions, peak)
    if programs:
        largest = max(programs, key=lambda chunk: chunk.event.bytes)
        timeline = msgspec.structs.replace(timeline, inside_xla=describer.history(largest))
    swaps = any(event.op.startswith("swap_in_") for event in events)  # as grappler names them
    made = [chunk for chunk in lifetimes.chunks if chunk.phase == "generation"]
    held = {kind: describer.most_held(made, test) for kind, test in context.kinds.items()}
    stretches = lifetimes.phase_events
    return Attribution(events[peak], merged(tensors), timeline, stretches, swaps, held)


def _unplace(chunks: list[Chunk]) -> None:
    """JAX may run a compiled program in any phase, so all but variables are looked into."""
    for chunk in chunks:
        if not chunk.variable:
            chunk.placed = chunk.placed._replace(category="unattributed")


class _Describer:
    def __init__(self, trace: Trace, context: Context) -> None:
        self._programs, self._on_jax = trace.programs, context.on_jax
        self._heap, self._users_files = self._programs.heap, context.origins.sources
        self._only_update_compiled, self._op_by_op = context.only_update_compiled, context.op_by_op
        self._blocks = BlockFinder({**context.layer_classes, **context.origins.keras_3_classes})
        self._sites = context.origins.sites
        variables = [
            v for phase in context.phases for v in phase.variables if v.category != "inputs"
        ]
        self._has_steps = any(phase.variables for phase in context.phases)
        self._state_bytes = {each.bytes for each in variables}
        self._weight_sizes = {math.prod(v.shape) for v in variables if v.category == "weights"}
        self._insides: dict[tuple[int, int, str], list[Tensor] | None] = {}

    def whole(self, chunk: Chunk) -> Tensor:
        event, placed = chunk.event, chunk.placed
        # An event's shape can be left over from the op's last allocation, and a note's is of
        # the op's first output. Either counts only if it comes to the size that was asked for.
        told = [
            (placed.shape, placed.dtype),
            (parse_shape(event.shape), FROM_TENSORFLOW.get(event.dtype)),
        ]
        shape, dtype = next(
            (pair for pair in told if tensor_bytes(*pair) == event.requested), (None, None)
        )
        name = chunk.variable.name if chunk.variable else event.op or "(no op recorded)"
        known = placed._replace(shape=shape, dtype=dtype)
        tensor = self._tensor(name, known, event.bytes, event.requested)
        return msgspec.structs.replace(
            tensor, shards=chunk.variable.shards if chunk.variable else 1
        )

    def inside(self, chunk: Chunk) -> list[Tensor] | None:
        """The contents of a buffer that XLA allocated, if they are known."""
        event = chunk.event
        if self._only_update_compiled and chunk.phase == "training":
            name = "(the optimizer's compiled update)"
            return [_remainder("temporaries", name, event.bytes, event.requested)]
        key = (id(chunk.notes), event.requested, chunk.phase)
        if key not in self._insides:
            self._insides[key] = list(self._xla_tensors(chunk)) or None
        tensors = self._insides[key]
        if self._on_jax and (alone := self._outside_programs(chunk, tensors)):
            return [alone]
        if tensors is None:
            return None
        used = sum(tensor.bytes for tensor in tensors)
        gaps, slack = event.requested - used, event.bytes - event.requested
        rest = [
            _remainder("unattributed", "(gaps in XLA's working buffer)", gaps, gaps),
            _remainder("temporaries", "(slack of XLA's working buffer)", slack, 0),
        ]
        return [*tensors, *(each for each in rest if each.bytes)]

    def _outside_programs(self, chunk: Chunk, inside: list[Tensor] | None) -> Tensor | None:
        """One of JAX's arrays that no layer made: a program's argument, or else a bare result."""
        event = chunk.event
        sizes = {"bytes": event.bytes, "requested_bytes": event.requested}
        if inside and (inside[1:] or inside[0].layer):
            return None
        if inside and event.requested in self._state_bytes:  # a gradient, or the state's next value
            return msgspec.structs.replace(inside[0], **sizes)
        if not self._has_steps:  # so that nothing tells parameters from data
            whole = inside[0] if inside else _remainder("unattributed", "(an array)", 0, 0)
            return msgspec.structs.replace(whole, category="unattributed", **sizes)
        is_argument = self._programs.takes(event.requested)
        in_a_step = chunk.phase in ("training", "inference", "inputs")
        if is_argument and in_a_step and self._op_by_op:  # where each op is a program
            return _remainder("activations", "(the result of an op)", event.bytes, event.requested)
        if is_argument and (in_a_step or not inside):
            name = f"(an argument of a {'step' if in_a_step else 'program'})"
            return _remainder("inputs", name, event.bytes, event.requested)
        return msgspec.structs.replace(inside[0], **sizes) if inside else None

    def _xla_tensors(self, chunk: Chunk) -> Iterator[Tensor]:
        size = chunk.event.requested
        heap = self._heap(size, chunk.phase != "setup") if size >= 1024 else None
        buffers = heap.at_peak() if heap else []
        for buffer in buffers if sum(buffer.bytes for buffer in buffers) <= size else []:
            placed = self._place_buffer(buffer, chunk)
            name = without_sites(buffer.op) or buffer.instruction
            tensor = self._tensor(name, placed, buffer.bytes, buffer.bytes)
            own = tuple(each for each in buffer.stack if each.file in self._users_files)
            yield tensor if tensor.stack else msgspec.structs.replace(tensor, stack=own)

    def _place_buffer(self, buffer: Buffer, chunk: Chunk) -> Placed:
        if buffer.is_for_a_collective and math.prod(buffer.shape or ()) not in self._weight_sizes:
            placed = Placed("temporaries", COLLECTIVES)
        elif self._on_jax:
            placed = place_jax_op(buffer.op, self._sites, infers=chunk.phase == "inference")
        else:
            placed = place_op(buffer.op, chunk.notes) if buffer.op else Placed("temporaries", "")
        # A fusion bears the name of one of its ops, but only what has a weight's size is its
        # gradient. Bytes are a library's workspace.
        elements = math.prod(buffer.shape or ())
        knows_weights = self._weight_sizes or self._on_jax
        unlike_weights = knows_weights and elements not in self._weight_sizes
        is_workspace = buffer.dtype in ("int8", "uint8") and len(buffer.shape or ()) == 1
        if is_workspace or (placed.category == "gradients" and unlike_weights):
            placed = placed._replace(category="temporaries")
        site = chunk.placed.site if placed.site is None else placed.site
        return placed._replace(shape=buffer.shape, dtype=buffer.dtype, site=site)

    def history(self, chunk: Chunk) -> Timeline | None:
        """How the inside of one of XLA's working buffers changes as its program runs."""
        heap = None if self._only_update_compiled else self._heap(chunk.event.requested)
        if heap is None or len(heap.changes) < 2:
            return None
        category = functools.cache(lambda buffer: self._place_buffer(buffer, chunk).category)
        changes = [(category(buffer), sign * buffer.bytes) for buffer, sign in heap.changes]
        return xla_timeline(changes, heap.peak)

    def most_held(self, chunks: list[Chunk], is_of_kind: Callable[[tuple[int, ...]], bool]) -> int:
        """The most bytes of a kind of tensor that are live together, in XLA's buffers too."""
        changes = []
        for chunk in chunks:
            may_be_xlas = chunk.placed.category == "unattributed"
            heap = self._heap(chunk.event.requested) if may_be_xlas else None
            if heap:
                sizes = (b.bytes * sign for b, sign in heap.changes if is_of_kind(b.shape or ()))
                size = max(itertools.accumulate(sizes), default=0)
            else:
                size = chunk.event.requested if is_of_kind(self.whole(chunk).shape or ()) else 0
            changes += [(chunk.first, size), (chunk.last, -size)] if size else []
        return max(itertools.accumulate(size for _, size in sorted(changes)), default=0)

    def _tensor(self, op: str, placed: Placed, size: int, requested: int) -> Tensor:
        return Tensor(
            category=placed.category,
            op=op,
            bytes=size,
            requested_bytes=requested,
            layer=placed.layer,
            block=self._blocks.find(placed.layer, placed.shape),
            shape=placed.shape,
            dtype=placed.dtype,
            stack=() if placed.site is None else self._sites[placed.site].stack,
        )


def _remainder(category: Category, name: str, size: int, requested: int) -> Tensor:
    return Tensor(category=category, op=name, bytes=size, requested_bytes=requested)


def merged(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors, largest first, with tensors that are alike in every way counted as one entry."""
    largest = _summed(tensors)
    rest = (
        _remainder(tensor.category, "(smaller tensors)", tensor.bytes, tensor.requested_bytes)
        for tensor in largest[_MOST_TENSORS:]
    )
    return largest[:_MOST_TENSORS] + _summed(rest)


def _summed(tensors: Iterable[Tensor]) -> list[Tensor]:
    sums: dict[object, Tensor] = {}
    for tensor in tensors:
        key = (tensor.category, tensor.op, tensor.layer, tensor.shape, tensor.dtype, tensor.stack)
        if alike := sums.get(key):
            tensor = msgspec.structs.replace(
                alike,
                bytes=alike.bytes + tensor.bytes,
                requested_bytes=alike.requested_bytes + tensor.requested_bytes,
                count=alike.count + tensor.count,
            )
        sums[key] = tensor
    return sorted(sums.values(), key=lambda tensor: -tensor.requested_bytes)
