"""Reading PyTorch's memory snapshots into blocks with lifetimes, without PyTorch.

A worker saves one for each part of its history, with notes that each open with a time:

    phases  the name of the phase that has ended
    sites   the number of the site of the module that is running from then on, or None
    ops     when it began, its name, its role, autograd's number, and what it gave
    claims  tensors that are known for what they are
"""

import bisect
import itertools
import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tfmem.capture.records import Category
from tfmem.errors import UsageError
from tfmem.job.protocol import SNAPSHOT_NOTES
from tfmem.units import GIB, MIB

_LARGEST_FILE = 2 * GIB
_ROUNDING, _LARGEST_SMALL = 512, MIB  # the allocator's
_SKEW = 200  # microseconds between its clock and the worker's
_GROWS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class Claim(NamedTuple):
    address: int
    category: Category
    name: str
    layer: str
    shape: tuple[int, ...]
    dtype: str


class Op(NamedTuple):
    end: float
    start: float
    name: str
    role: str  # "forward", "backward", or "new" if it had no input on the card
    number: int
    outputs: list[tuple[int, tuple[int, ...], str]]  # the address, shape and type of each


@dataclass(slots=True, eq=False)
class Block:
    address: int
    requested: int
    bytes: int
    frames: list[dict[str, Any]]  # innermost first
    first: int  # the index of the change that allocated it
    last: int | None = None  # and of the one that freed it
    time: float | None = None  # None if it was allocated while there was no history
    site: int | None = None
    op: Op | None = None  # that was running
    shape: tuple[int, ...] | None = None  # if it was that op's result
    dtype: str | None = None
    claim: Claim | None = None


@dataclass
class CardHistory:
    """One card's. Each list has an entry for every allocation and every free."""

    blocks: list[Block] = field(default_factory=list)
    live: list[int] = field(default_factory=list)
    pool: list[int] = field(default_factory=list)
    held: list[int] = field(default_factory=list)  # in segments that could not be given back
    phase_ends: list[int] = field(default_factory=list)
    phase_names: list[str] = field(default_factory=list)
    part_ends: list[int] = field(default_factory=list)


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}, which tfmem will not run")


def find_snapshots(folder: Path) -> list[Path]:
    return sorted(folder.rglob("history.pickle"), key=lambda path: path.parent.parts)


def read_snapshots(*parts: Path) -> dict[int, CardHistory]:
    """Each card's history, from one snapshot or from several that were recorded in turn."""
    cards = defaultdict[int, _Replay](_Replay)
    for path in parts:
        try:
            if path.stat().st_size > _LARGEST_FILE:
                raise UsageError(f"{path} is over 2 GiB. Record it with a lower max_entries.")
            with path.open("rb") as file:
                snapshot = _PlainData(file).load()
            for place, events in enumerate(snapshot["device_traces"]):
                own = [each for each in snapshot["segments"] if each["device"] == place]
                cards[place].add_part(events, own, snapshot.get(SNAPSHOT_NOTES) or {})
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        except UsageError:
            raise
        except Exception as error:  # of any kind, as a damaged pickle can hold anything
            why = f" ({error})" if isinstance(error, pickle.UnpicklingError) else ""
            raise UsageError(
                f"{path} is cut short or is not a memory snapshot of PyTorch's{why}. Save one with "
                "torch.cuda.memory._dump_snapshot."
            ) from None
    return {place: each.history for place, each in cards.items()}


def _opening(events: list[Any], segments: list[Any]) -> tuple[dict[int, Any], dict[int, int]]:
    """The blocks and the stretches of the pool that there were before the events, by address."""
    blocks, pool = {}, {each["address"]: each["total_size"] for each in segments}
    for segment in segments:
        starts = itertools.accumulate((e["size"] for e in segment["blocks"]), initial=0)
        for start, each in zip(starts, segment["blocks"], strict=False):
            if each["state"] == "active_allocated":
                blocks[segment["address"] + start] = each
    for event in reversed(events):
        if event["action"] in ("alloc", "segment_alloc"):
            (blocks if event["action"] == "alloc" else pool).pop(event["addr"], None)
        elif event["action"] == "free_requested":
            blocks[event["addr"]] = {"requested_size": event["size"]}
        elif event["action"] == "segment_free":
            pool[event["addr"]] = event["size"]
    return blocks, pool


class _Replay:
    def __init__(self) -> None:
        self.history = CardHistory()
        self._blocks: dict[int, Block] = {}  # that are live
        self._addresses: list[int] = []  # of those, in order
        self._segments: list[tuple[int, int]] = []  # the start and the end of each
        self._tenants = defaultdict[tuple[int, int], int](int)
        self._live = self._pool = self._held = 0

    def add_part(self, events: list[Any], segments: list[Any], notes: dict[str, Any]) -> None:
        self._open(events, segments)
        ops = [Op(*each) for each in notes.get("ops", ())]
        timed = [[(e[0], kind, e[1]) for e in notes[kind]] for kind in notes.keys() - {"ops"}]
        due = sorted(itertools.chain(*timed), key=lambda each: -each[0])
        made, site = len(self.history.blocks), None
        for event in [*events, None]:
            time = event.get("time_us", 0) if event else float("inf")
            while due and due[-1][0] <= time:
                _, kind, note = due.pop()
                site = note if kind == "sites" else site
                self._take_note(kind, note)
            if event:
                self._replay(event, site)
        _tie_to_ops(self.history.blocks[made:], ops)
        self.history.part_ends.append(len(self.history.live))

    def _open(self, events: list[Any], segments: list[Any]) -> None:
        """Brings what is live up to date, as something may have happened between two parts."""
        blocks, pool = _opening(events, segments)
        for address, block in list(self._blocks.items()):
            if blocks.get(address, {}).get("requested_size") != block.requested:
                self._free(address)
        grown = sum(_GROWS.get(each["action"], 0) * each.get("size", 0) for each in events)
        self._pool = sum(each["total_size"] for each in segments) - grown
        expanding = {each["address"] for each in segments if each.get("is_expandable")}
        self._segments = sorted((a, a + size) for a, size in pool.items() if a not in expanding)
        self._tenants.clear()
        self._held = 0
        for block in self._blocks.values():
            self._occupy(block, 1)
        for address in sorted(blocks.keys() - self._blocks.keys(), reverse=True):
            each = blocks[address]
            self._allocate(
                address, each["requested_size"], each.get("frames", []), each.get("size")
            )

    def _take_note(self, kind: str, note: Any) -> None:
        if kind == "phases":
            self.history.phase_ends.append(len(self.history.live))
            self.history.phase_names.append(note)
        for claim in map(Claim._make, note if kind == "claims" else ()):
            place = bisect.bisect_right(self._addresses, claim.address) - 1
            block = self._blocks[self._addresses[place]] if place >= 0 else None
            is_within = block and claim.address < block.address + block.bytes
            if block and is_within and (not block.claim or block.claim.category == "inputs"):
                block.claim = claim

    def _replay(self, event: Any, site: int | None) -> None:
        action = event["action"]
        if action == "alloc":
            block = self._allocate(event["addr"], event["size"], event.get("frames", []))
            block.time, block.site = event.get("time_us", 0), site
        elif action == "free_requested" and event["addr"] in self._blocks:
            self._free(event["addr"])
        elif action in _GROWS:
            self._pool += _GROWS[action] * event["size"]
            segment = event["addr"], event["addr"] + event["size"]
            if action == "segment_alloc":
                bisect.insort(self._segments, segment)
            elif action == "segment_free" and segment in self._segments:
                self._segments.remove(segment)

    def _segment_of(self, address: int) -> tuple[int, int] | None:
        """None if it is an expandable one."""
        place = bisect.bisect_right(self._segments, (address, 2**64)) - 1
        return self._segments[place] if place >= 0 and address < self._segments[place][1] else None

    def _size_given(self, address: int, requested: int) -> int:
        """The history has only what was asked for. A large block keeps a remnant of up to 1 MiB."""
        size, segment = -(-requested // _ROUNDING) * _ROUNDING, self._segment_of(address)
        if not segment or size <= _LARGEST_SMALL:
            return size
        place = bisect.bisect_right(self._addresses, address)
        gap = min([segment[1], *self._addresses[place : place + 1]]) - address
        return gap if 0 <= gap - size <= _LARGEST_SMALL else size

    def _allocate(
        self, address: int, requested: int, frames: Any, size: int | None = None
    ) -> Block:
        if address in self._blocks:
            self._free(address)
        size = size or self._size_given(address, requested)
        block = self._blocks[address] = Block(
            address, int(requested), int(size), list(frames), len(self.history.live)
        )
        bisect.insort(self._addresses, address)
        self.history.blocks.append(block)
        self._change(block, 1)
        return block

    def _free(self, address: int) -> None:
        block = self._blocks.pop(address)
        block.last = len(self.history.live)
        del self._addresses[bisect.bisect_left(self._addresses, address)]
        self._change(block, -1)

    def _occupy(self, block: Block, sign: int) -> None:
        if (segment := self._segment_of(block.address)) is None:
            self._held += sign * block.bytes
            return
        self._tenants[segment] += sign
        if self._tenants[segment] == (sign > 0):
            self._held += sign * (segment[1] - segment[0])

    def _change(self, block: Block, sign: int) -> None:
        self._occupy(block, sign)
        self._live += sign * block.bytes
        self.history.live.append(self._live)
        self.history.pool.append(self._pool)
        self.history.held.append(self._held)


def _tie_to_ops(blocks: list[Block], ops: list[Op]) -> None:
    """An op's result is known by its address, and its scratch by when it was taken."""
    timed = [(block.time, block) for block in blocks if block.time is not None]
    at = defaultdict[int, list[tuple[float, Block]]](list)
    for time, block in timed:
        at[block.address].append((time, block))
    for op, (address, shape, dtype) in _outputs(ops):
        for slack in (0, _SKEW):
            place = bisect.bisect_right(at[address], op.end + slack, key=lambda pair: pair[0]) - 1
            if place >= 0 and at[address][place][0] >= op.start - slack - 1:
                block = at[address][place][1]
                if not block.op:
                    block.op, block.shape, block.dtype = op, tuple(shape), dtype
                break
    for time, block in timed:
        place = bisect.bisect_left(ops, time, key=lambda op: op.end)
        if not block.op and place < len(ops) and ops[place].start <= time + 1:
            block.op = ops[place]


def _outputs(ops: list[Op]) -> Iterator[tuple[Op, Any]]:
    return ((op, each) for op in ops for each in op.outputs)
