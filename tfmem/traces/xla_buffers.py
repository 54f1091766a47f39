"""What lies inside the one large buffer that a program compiled by XLA works in."""

import contextlib
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from tfmem.capture.dtypes import FROM_XLA, tensor_bytes
from tfmem.capture.records import Frame, Stack
from tfmem.traces.schemas import HloProto
from tfmem.units import MIB

_ALLOCATE, _FREE, _SHARE = range(3)
_MOST_HOPS = 4
_VIEWS = ("bitcast", "reshape", "transpose")  # which cuBLAS reads in place
_COLLECTIVES = (
    "all-",
    "all_",
    "reduce-scatter",
    "reduce_scatter",
    "collective-",
    "psum",
    "ppermute",
)
_MOST_FRAMES = 64
_CUBLAS_WORKSPACE = 32 * MIB  # the most that XLA gives it, which is from Hopper on


class Buffer(NamedTuple):
    op: str  # the TensorFlow op that it came of; empty if the compiler made it up
    instruction: str
    bytes: int
    shape: tuple[int, ...] | None
    dtype: str | None
    stack: Stack = ()  # as JAX recorded it, with any library's frames

    @property
    def is_for_a_collective(self) -> bool:
        return self.instruction.startswith(_COLLECTIVES)


class Heap(NamedTuple):
    """The life of what one allocation holds: each buffer as it is made (1) or freed (-1)."""

    changes: list[tuple[Buffer, int]]
    peak: int  # the change after which it is fullest

    def at_peak(self) -> list[Buffer]:
        live = Counter[Buffer]()
        for buffer, sign in self.changes[: self.peak + 1]:
            live[buffer] += sign
        return list(live.elements())


class Tuned(NamedTuple):
    """A convolution or a product of matrices, for which XLA times several algorithms."""

    is_convolution: bool
    operand_bytes: tuple[int, ...]
    result_bytes: tuple[int, ...]  # then any workspace
    result_elements: int
    headroom: int  # how far its program's working buffer is from its fullest, as it runs
    unfused_bytes: int  # what more a product that Triton has fused may take if cuBLAS wins


class Programs:
    def __init__(self, serialised: Iterable[bytes]) -> None:
        self._by_size: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
        self._programs: list[Any] = []
        self._described: dict[int, dict[int, Buffer]] = {}  # by a program's identity
        self.heap = functools.cache(self._heap)
        for data in serialised:
            with contextlib.suppress(DecodeError):
                self._programs.append(program := HloProto.FromString(data))
                for allocation in program.buffer_assignment.buffer_allocations:
                    self._by_size[allocation.size].append((program, allocation))

    def _heap(self, size: int, in_a_step: bool = True) -> Heap | None:
        """What a program keeps in an allocation of this size: its working buffer, or an output.

        Of several with such an output, a step is taken to run the longest, and else the shortest.
        """
        for program, allocation in self._by_size.get(size, []):
            inside = {assigned.logical_buffer_id for assigned in allocation.assigned}
            for trace in program.buffer_assignment.heap_simulator_traces:
                if trace.events and trace.events[0].buffer_id in inside:
                    return _replay(self._buffers(program), trace)
        for program, allocation in sorted(
            self._by_size.get(size, []),
            key=lambda pair: len(pair[0].buffer_assignment.logical_buffers),
            reverse=in_a_step,
        ):
            is_output = allocation.maybe_live_out and not allocation.is_entry_computation_parameter
            if is_output and allocation.assigned:
                buffers = self._buffers(program)
                held = [buffers[each.logical_buffer_id] for each in allocation.assigned]
                return Heap([(max(held, key=lambda each: each.bytes), 1)], 0)
        return None

    def takes(self, size: int) -> bool:
        """Whether any program has an argument of this size."""
        return any(each.is_entry_computation_parameter for _, each in self._by_size.get(size, []))

    def _buffers(self, program: Any) -> dict[int, Buffer]:
        if id(program) not in self._described:
            self._described[id(program)] = _describe(program)
        return self._described[id(program)]

    def tuned(self) -> Iterator[tuple[int, list[Tuned]]]:
        """For each program, the size of its working buffer and what is autotuned in it."""
        for program in self._programs:
            own = [
                each.size
                for each in program.buffer_assignment.buffer_allocations
                if not (
                    each.is_entry_computation_parameter or each.maybe_live_out or each.is_constant
                )
            ]
            if own and (found := _tuned(program, self.heap, max(own))):
                yield max(own), found


def _tuned(program: Any, find_heap: Callable[[int], Heap | None], size: int) -> list[Tuned]:
    instructions = _instructions(program)
    tuned = [
        each
        for each in instructions.values()
        if each.custom_call_target.startswith(("__cudnn$conv", "__cublas"))
        or (each.name.startswith("gemm_fusion") and each.operand_ids)
    ]
    heap = find_heap(size) if tuned and size else None
    if heap is None:
        return []
    live = list(itertools.accumulate(buffer.bytes * sign for buffer, sign in heap.changes))
    made = zip(heap.changes, live, strict=True)
    beside = {buffer.instruction: total for (buffer, sign), total in made if sign > 0}
    bodies = {each.id: each for each in program.hlo_module.computations}
    return [
        Tuned(
            each.custom_call_target.startswith("__cudnn"),
            tuple(_bytes(instructions[n].shape) for n in each.operand_ids if n in instructions),
            tuple(map(_bytes, results)),
            math.prod(results[0].dimensions),
            live[heap.peak] - beside[each.name] if each.name in beside else 0,
            _unfused_bytes(each, instructions, bodies),
        )
        for each in tuned
        for results in [each.shape.tuple_shapes or [each.shape]]
    ]


def _unfused_bytes(fusion: Any, instructions: dict[int, Any], bodies: dict[int, Any]) -> int:
    """cuBLAS needs a workspace and stored operands, and no later op overwrites its result."""

    def source(each: Any) -> Any:
        if each.opcode == "fusion":
            return source(instructions[bodies[each.called_computation_ids[0]].root_id])
        return source(instructions[each.operand_ids[0]]) if each.opcode in _VIEWS else each

    if fusion.opcode != "fusion":
        return 0
    stored = []
    for product in bodies[fusion.called_computation_ids[0]].instructions:
        if product.opcode == "dot":
            operands = (instructions[number] for number in product.operand_ids)
            stored += [product, *(each for each in operands if source(each).opcode != "parameter")]
    return _CUBLAS_WORKSPACE + sum(_bytes(each.shape) for each in stored)


def _bytes(shape: Any) -> int:
    return tensor_bytes(tuple(shape.dimensions), FROM_XLA.get(shape.element_type)) or 0


def _instructions(program: Any) -> dict[int, Any]:
    return {
        instruction.id: instruction
        for computation in program.hlo_module.computations
        for instruction in computation.instructions
    }


def _replay(buffers: dict[int, Buffer], trace: Any) -> Heap:
    space_of: dict[int, int] = {}
    tenants: dict[int, Buffer] = {}  # of each space
    sharers = Counter[int]()
    changes: list[tuple[Buffer, int]] = []
    for event in trace.events:
        if event.kind == _FREE:
            space = space_of.get(event.buffer_id, event.buffer_id)
            sharers[space] -= 1
            if sharers[space] <= 0 and space in tenants:
                changes.append((tenants.pop(space), -1))
            continue
        owner = event.share_with_canonical_id if event.kind == _SHARE else event.buffer_id
        space = space_of[event.buffer_id] = space_of.get(owner, owner)
        sharers[space] += 1
        if event.buffer_id in buffers:
            changes += [(tenants[space], -1)] if space in tenants else []
            tenants[space] = buffers[event.buffer_id]
            changes.append((tenants[space], 1))
    live = list(itertools.accumulate(buffer.bytes * sign for buffer, sign in changes))
    return Heap(changes, max(range(len(live)), key=live.__getitem__, default=0))


def _describe(program: Any) -> dict[int, Buffer]:
    instructions = _instructions(program)
    described = {}
    stack_at = functools.cache(functools.partial(_stack, program.hlo_module.stack_frame_index))
    for buffer in program.buffer_assignment.logical_buffers:
        instruction = instructions.get(buffer.defined_at.instruction_id)
        if instruction is None:
            described[buffer.id] = Buffer("", "", buffer.size, None, None)
            continue
        shape = instruction.shape
        for index in buffer.defined_at.shape_index:
            shape = shape.tuple_shapes[index] if index < len(shape.tuple_shapes) else shape
        source = _source_of(instruction, instructions).metadata
        op = str(source.op_name.split(";")[0])
        op = "" if op.startswith("XLA_") else op  # as an argument or a result is called
        dtype = FROM_XLA.get(shape.element_type)
        dimensions = tuple(shape.dimensions) if dtype else None
        stack = stack_at(source.stack_frame_id)
        described[buffer.id] = Buffer(op, instruction.name, buffer.size, dimensions, dtype, stack)
    return described


def _stack(index: Any, number: int) -> Stack:
    """Each table is counted from 1, as 0 stands for none."""
    found: list[Frame] = []
    with contextlib.suppress(IndexError):
        while number and len(found) < _MOST_FRAMES:
            frame = index.stack_frames[number - 1]
            at, number = index.file_locations[frame.file_location_id - 1], frame.parent_frame_id
            file, function = index.file_names[at.file_name_id - 1], at.function_name_id - 1
            found.append(Frame(file, at.line, index.function_names[function]))
    return tuple(reversed(found))


def _source_of(instruction: Any, instructions: dict[int, Any]) -> Any:
    """Itself or, for a copy or transpose of the compiler's, what it was made from."""
    for _ in range(_MOST_HOPS):
        if instruction.metadata.op_name or not instruction.operand_ids:
            break
        instruction = instructions.get(instruction.operand_ids[0], instruction)
    return instruction
