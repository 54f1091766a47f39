"""What TensorFlow and XLA allocate while they time algorithms, and so the range of a real peak.

Which algorithm wins depends on timing, which cannot be simulated. docs/memory.md has the method.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfmem.capture.records import Capture, Device, PeakRange
from tfmem.job.protocol import Convolution, Engines
from tfmem.traces.xla_buffers import Programs, Tuned
from tfmem.traces.xplane import Event
from tfmem.units import MIB

OP_ORDER = 0.02  # assumed: what another order of ops adds to a deep model's peak
_RED_ZONES = 16 * MIB  # around each buffer of a trial, to catch a kernel that writes outside it
# Where cuDNN cannot be asked, its scratch is assumed to be no worse than in any reading from a
# physical card under XLA (docs/accuracy.md). Each of these bounds holds for all those readings.
_MOST_TIMES_THE_PEAK, _MOST_TIMES_A_RESULT = 2.4, 15
_MOST_TIMES_A_GUESS = 8  # the worst case in cuFFT's manual, which is assumed of the others too


class Scratch(NamedTuple):
    """What must fit if the hungriest of XLA's algorithms win, or on PyTorch with its gaps."""

    most_needed: int
    is_assumed: bool = False


def assumed_scratch(peak: int, largest_convolution: int | None) -> Scratch:
    by_shape = (largest_convolution or math.inf) * _MOST_TIMES_A_RESULT
    return Scratch(peak + int(min(peak * _MOST_TIMES_THE_PEAK, by_shape)), is_assumed=True)


def most_with_guess(peak: int, guessed_workspace: int) -> int:
    """The peak if cuFFT, cuSOLVER or cuSPARSE takes the most that it is taken to ask for."""
    return peak + (_MOST_TIMES_A_GUESS - 1) * guessed_workspace


def scratch_of(capture: Capture, device: Device) -> Scratch | None:
    """None where nothing is left to chance, as on a physical card, which has chosen already."""
    spread = device.peak_range
    if device.kind != "simulated" or capture.outcome != "ok":
        return None
    if spread and spread.most_needed is not None:
        return Scratch(spread.most_needed)
    # The first release gave no range, and said only that a convolution had run.
    if spread or (capture.workspace_assumed and capture.step_compiled):
        return assumed_scratch(device.peak_bytes, spread.largest_convolution if spread else None)
    return None


class _Reach(NamedTuple):
    """The most that one op can bring the allocator to."""

    in_trials: int
    must_fit: int  # 0 in TensorFlow's own kernels, which do without scratch that they cannot get


def simulated_range(
    device: Device, engines: Engines, programs: Programs, events: Sequence[Event], ordered: bool
) -> PeakRange:
    """`ordered` says that XLA has fixed the order of the step's ops."""
    pool, peak = device.limit_bytes or math.inf, device.peak_bytes
    own = [each for each in engines.convolutions if each.device == device.label]
    reaches = [_of_kernel(each, pool) for each in own if not each.compiled]
    reaches += _of_xla([each for each in own if each.compiled], programs, events, pool)
    need = max([peak, *(each.must_fit for each in reaches)])
    highest = max([need, *(each.in_trials for each in reaches)])
    highest += 0 if ordered else int(peak * OP_ORDER)
    highest += engines.recurrent_workspace  # as a layer's two directions may run at once
    is_known = all(each.workspaces for each in own)
    return PeakRange(
        low=peak,
        high=int(max(min(highest, pool), peak)) if is_known else None,
        trials=int(min(max(each.in_trials for each in reaches), pool)) if reaches else None,
        most_needed=need if is_known or not any(e.compiled for e in own) else None,
        why_unknown=None if is_known else engines.why_unknown,
        cudnn_version=engines.cudnn_version if own else None,
        largest_convolution=max((e.result_bytes for e in own if e.compiled), default=None),
    )


def range_on_torch(device: Device, engines: Engines) -> PeakRange:
    """PyTorch takes another of cuDNN's engines if it cannot get a workspace, so none has to fit."""
    pool, peak = device.limit_bytes or math.inf, device.peak_bytes
    own = [each for each in engines.convolutions if device.ranks > 1 or each.device == device.label]
    tops = (
        e.most_live_bytes + _largest_within(e.workspaces, pool - e.most_live_bytes) for e in own
    )
    is_known = all(each.workspaces for each in own)
    return PeakRange(
        low=peak,
        high=max([peak, *tops]) if is_known else None,
        most_needed=max(peak, device.pinned_pool_bytes or 0),
        why_unknown=None if is_known else engines.why_unknown,
        cudnn_version=engines.cudnn_version if own else None,
    )


def _largest_within(workspaces: Iterable[int], room: float) -> int:
    return max((size for size in workspaces if size <= room), default=0)


def _of_kernel(convolution: Convolution, pool: float) -> _Reach:
    """TensorFlow's own kernel copies its result, and tries each engine whose scratch it can get.

    A real first step's ops may come in the order of any step here.
    """
    held = convolution.most_live_bytes + convolution.result_bytes + 2 * _RED_ZONES
    return _Reach(held + _largest_within(convolution.workspaces, pool - held), must_fit=0)


def _of_xla(
    convolutions: list[Convolution], programs: Programs, events: Sequence[Event], pool: float
) -> Iterator[_Reach]:
    """XLA tries algorithms before its program has a buffer, and builds in the winner's scratch."""
    before: dict[int, int] = {}
    fullest = defaultdict[int, int](int)  # the most that is live with a buffer of each size
    for event in events:
        if event.allocates:
            before.setdefault(event.requested, event.live - event.bytes)
        live = event.live + (0 if event.allocates else event.bytes)
        fullest[event.requested] = max(fullest[event.requested], live)
    alike: dict[int, list[tuple[int, Tuned]]] = defaultdict(list)
    for size, instructions in programs.tuned():
        for each in instructions if size in before else []:
            held = before[size] + _copies(each)
            if each.is_convolution:
                alike[each.result_elements].append((held, each))
            else:
                with_cublas = each.unfused_bytes and fullest[size] + each.unfused_bytes
                yield _Reach(held, max(held, with_cublas))
    for convolution in convolutions:
        found = alike[convolution.result_elements]
        unseen = convolution.most_live_bytes + 2 * (convolution.result_bytes + _RED_ZONES)
        helds = [held for held, _ in found] or [unseen]
        tried = _largest_within(convolution.workspaces, pool - min(helds))
        tried = max([tried, *convolution.workspaces[:1]])
        headroom = min((each.headroom for _, each in found), default=0)
        in_steps = convolution.most_live_bytes - headroom + tried
        yield _Reach(max(helds) + tried, max([in_steps, *helds[: len(found)]]))


def _copies(tuned: Tuned) -> int:
    """A padded buffer for each operand and result, and the first result, kept to check the rest."""
    buffers = (*tuned.operand_bytes, *tuned.result_bytes)
    return sum(buffers) + len(buffers) * _RED_ZONES + tuned.result_bytes[0]


def without_trials(events: Sequence[Event]) -> tuple[list[Event], int | None]:
    """A physical card's events less those of its kernels' trials, and the peak during those."""
    of_trials, kept, held = set(_events_of_trials(events)), list[Event](), 0
    for place, event in enumerate(events):
        if place in of_trials:
            held += event.bytes if event.allocates else -event.bytes
        else:
            kept.append(event._replace(live=event.live - held) if held else event)
    return kept, max((events[place].live for place in of_trials), default=None)


@dataclass
class _Op:
    name: str = ""
    tensors: set[int] = field(default_factory=set)  # their sizes
    buffers: dict[int, int] = field(default_factory=dict)  # the place of each event, by address


def _events_of_trials(events: Sequence[Event]) -> Iterator[int]:
    """Only an op that autotunes takes a bare buffer for a copy of its result between red zones.

    That opens its trials, whose buffers it frees before it ends.
    """
    ops = defaultdict[int, _Op](_Op)  # the one under way, by thread
    for place, event in enumerate(events):
        op = ops[event.thread]
        if event.op != op.name and event.allocates:
            op = ops[event.thread] = _Op(event.op)
        if not event.allocates:
            if (taken := op.buffers.pop(event.address, None)) is not None and event.op == op.name:
                yield from (taken, place)
        elif event.dtype or event.shape:
            op.tensors.add(event.requested)
        elif event.requested - _RED_ZONES in op.tensors or (
            op.buffers and event.requested >= _RED_ZONES
        ):
            op.buffers[event.address] = place
