"""From an allocator's events to chunks that each have a lifetime and a category."""

import bisect
import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tfmem.analysis.ops import Placed, is_input, place_op
from tfmem.job.protocol import OpNote, Origins, PhaseReading, Variable
from tfmem.traces.op_names import layer_of_variable
from tfmem.traces.xplane import Event, Trace

# In these, an op's name says nothing. The last two are of a loop that runs eagerly.
_SETUP_PHASES = ("load", "quantizing", "optimizer", "setup", "backward", "update")


@dataclass(slots=True)
class Chunk:
    event: Event
    first: int  # the index of the event that allocated it
    last: int  # and of the one that freed it, or the count of events
    placed: Placed
    phase: str
    notes: Mapping[str, OpNote]  # of the graphs that had been traced by then
    variable: Variable | None = None


class Lifetimes:
    """Pairs allocations with frees, in one pass."""

    def __init__(
        self,
        trace: Trace,
        allocator: str,
        phases: Sequence[PhaseReading],
        label: str,
        origins: Origins,
    ) -> None:
        events, self._resumed_at = trace.events[allocator], trace.resumed_at
        self.chunks: list[Chunk] = []
        self.phase_events: list[range] = []
        self._notes: dict[str, dict[str, OpNote]] = defaultdict(dict)  # by the phase's name
        self._marks, self._sites, self._phase_end = trace.sites, origins.sites, 0
        layers = origins.keras_3_layers.items()
        self._keras_3_layers = {name.replace("/", "_"): layer for name, layer in layers}
        self._events, self._label = events, label
        self.peak = max(range(len(events)), key=lambda index: events[index].live)
        self._live: dict[int, Chunk] = {}
        self._no_address = itertools.count(-1, -1)  # for chunks that moved between two parts
        self._resumed = 0  # the first event of the latest part
        self._homeless: list[tuple[Variable, int]] = []  # each with the event that left it so
        self._weight_names: set[str] = set()
        self._last_op: dict[int, str] = {}
        self._placed: dict[tuple[str, str], Placed] = {}

        index = 0
        for span, phase in zip(trace.phases, phases, strict=False):
            if phase.ops:  # a later model's ops may have an earlier one's names
                self._notes[phase.name] = self._notes[phase.name] | phase.ops
                self._placed.clear()
            self._phase_end = span.end
            first, known = index, len(self.chunks)
            while index < len(events) and events[index].time <= span.end:
                self._replay(index, phase.name)
                index += 1
            self.phase_events.append(range(first, index))
            self._settle(phase, self.chunks[known:])
        for rest in range(index, len(events)):
            self._replay(rest, "")

    def _replay(self, index: int, phase: str) -> None:
        event = self._events[index]
        if self._has_moved(event):
            self._live[next(self._no_address)] = self._live.pop(event.address)
        # An allocation ends whatever had its address, should the trace have lost the free.
        if ended := self._live.pop(event.address, None):
            self._end(ended, index, event.thread)
        elif not event.allocates and self._resumed:
            self._end_moved(index)
        if event.allocates:
            placed = self._with_site(self._place(event.op, phase), event.time)
            chunk = Chunk(event, index, len(self._events), placed, phase, self._notes[phase])
            self.chunks.append(chunk)
            self._live[event.address] = chunk
            self._last_op[event.thread] = event.op
        if event.time in self._resumed_at:
            self._resumed = index
        if event.time in self._resumed_at or (self._resumed and index == self.peak):
            self._end_excess(index)

    def _has_moved(self, event: Event) -> bool:
        """Whether the chunk that was at this address had a successor between two parts."""
        chunk = self._live.get(event.address)
        if chunk is None or chunk.first >= self._resumed:
            return False
        return event.allocates or chunk.event.bytes != event.bytes

    def _end_moved(self, index: int) -> None:
        """Ends a chunk whose place was taken, between two parts, by the one now being freed.

        Sizes are compared as they were asked for, since slack can make a batch as large as a
        weight. A variable lasts, so it is ended only if nothing else is as good a match.
        """
        event = self._events[index]
        if (excess := self._excess_at(index)) <= 0:
            return

        def unlikeness(address: int) -> tuple[bool, int, bool, int]:
            chunk = self._live[address]
            gap, lasts = abs(chunk.event.requested - event.requested), bool(chunk.variable)
            return lasts and gap > 0, gap, lasts, -chunk.first

        if earlier := list(filter(self._is_of_an_earlier_part, self._live)):
            self._end_up_to(excess, min(earlier, key=unlikeness), index)

    def _is_of_an_earlier_part(self, address: int) -> bool:
        """What is left of such a chunk begins in this part, but has no address of its own."""
        return address < 0 or self._live[address].first < self._resumed

    def _end_excess(self, index: int) -> None:
        """Ends chunks, newest first and variables last, until no more is live than was counted.

        Their frees fell between two parts of the trace. So may that of a chunk with slack, whose
        successor has less. Chunks that moved are matched only by size, so the peak is checked too.
        """

        def turn(pair: tuple[int, Chunk]) -> tuple[bool, bool, bool, int]:
            chunk, slack = pair[1], pair[1].event.bytes - pair[1].event.requested
            is_new = not self._is_of_an_earlier_part(pair[0])
            return is_new, bool(chunk.variable), slack < excess, -chunk.first

        excess = self._excess_at(index)
        for address, chunk in sorted(self._live.items(), key=turn):
            if excess > 0 and chunk.first < index:
                self._end_up_to(excess, address, index)
                excess -= chunk.event.bytes

    def _excess_at(self, index: int) -> int:
        return sum(chunk.event.bytes for chunk in self._live.values()) - self._events[index].live

    def _end_up_to(self, excess: int, address: int, index: int) -> None:
        """Ends a chunk, and keeps as another whatever it had beyond the excess."""
        chunk = self._live.pop(address)
        if (left := chunk.event.bytes - excess) > 0:
            smaller = chunk.event._replace(bytes=left, requested=min(left, chunk.event.requested))
            placed = Placed("temporaries", "") if chunk.variable else chunk.placed
            rest = replace(chunk, event=smaller, first=index, placed=placed, variable=None)
            self.chunks.append(rest)
            self._live[next(self._no_address)] = rest
        self._end(chunk, index, -1)

    def _place(self, op: str, phase: str) -> Placed:
        if (phase, op) not in self._placed:
            if phase == "setup" and is_input(op):
                placed = Placed("inputs", "")
            elif phase in _SETUP_PHASES:
                placed = Placed("temporaries", "")  # until it proves to be a variable
            elif phase == "inputs":
                placed = Placed("inputs", "")
            elif not op or op.startswith("__inference"):
                placed = Placed("unattributed", "")  # XLA's buffers carry no op
            else:
                placed = place_op(op, self._notes[phase])
            self._placed[phase, op] = placed
        return self._placed[phase, op]

    def _with_site(self, placed: Placed, time: int) -> Placed:
        """Adds the site of the eager op, or the call of a function, that was next to finish."""
        following = bisect.bisect_left(self._marks, (time, 0))
        if placed.site is not None or following == len(self._marks):
            return placed
        when, site = self._marks[following]
        if when > self._phase_end or site >= len(self._sites):
            return placed
        return placed._replace(site=site, layer=placed.layer or self._sites[site].layer)

    def _end(self, chunk: Chunk, index: int, thread: int) -> None:
        chunk.last = index
        if chunk.variable:  # an assignment gave the variable another buffer
            self._homeless.append((chunk.variable, index))
            return
        # Reductions ask for their result as temporary space too. True scratch is freed before
        # its thread moves on to another op.
        event = chunk.event
        if event.scratch and thread == event.thread and self._last_op[thread] == event.op:
            chunk.placed = chunk.placed._replace(category="temporaries")

    def _settle(self, phase: PhaseReading, made: list[Chunk]) -> None:
        """Gives each variable a chunk of its size that outlived the phase.

        Reading a variable's address would make TensorFlow copy it, and so move the peak.
        """
        survivors: dict[int, deque[Chunk]] = defaultdict(deque)
        if any(each.is_argument for each in [*phase.variables, *(v for v, _ in self._homeless)]):
            made = sorted(self._live.values(), key=lambda chunk: chunk.first)
        for chunk in made:
            if chunk.last == len(self._events) and not chunk.variable:
                survivors[chunk.event.requested].append(chunk)
                if phase.name == "backward":
                    chunk.placed = Placed("gradients", "", site=chunk.placed.site)
        self._weight_names |= {v.name for v in phase.variables if v.category == "weights"}
        new = [(variable, 0) for variable in phase.variables if variable.is_on(self._label)]
        # One that lost its buffer may have been deleted, so it takes none that a new one needs.
        spare = Counter({size: len(chunks) for size, chunks in survivors.items()})
        spare.subtract(variable.bytes for variable, _ in new)
        moved = []
        for variable, since in self._homeless:
            spare[variable.bytes] -= 1
            if spare[variable.bytes] >= 0:
                moved.append((variable, since))
        waiting, self._homeless = moved + new, []
        for variable, since in waiting:
            if survivors[variable.bytes]:
                chunk = survivors[variable.bytes].popleft()
                if chunk.first < since:  # until the old buffer went, this was a new value for it
                    before = chunk.placed._replace(category="temporaries")
                    self.chunks.append(replace(chunk, last=since, placed=before))
                    chunk.first = since
                chunk.variable = variable
                layer = self._layer_of(variable)
                chunk.placed = Placed(
                    variable.category, layer, variable.shape, variable.dtype, variable.site
                )

    def _layer_of(self, variable: Variable) -> str:
        """The layer of a weight, or of the weight that an optimizer's slot is named after."""
        if variable.is_argument:  # whose name is its path in a tree
            parts = re.split(r"/(?:mu|nu|trace)/|\bparams/", variable.name)[-1]
            return (
                ""
                if variable.category == "inputs"
                else parts.removesuffix("/value").rpartition("/")[0]
            )
        name = (
            variable.name.partition("/")[2] if variable.category == "optimizer" else variable.name
        )
        name = name.replace("/", "_")
        while name and name not in self._keras_3_layers and variable.category == "optimizer":
            name = name.rpartition("_")[0]
        if name in self._keras_3_layers:
            return self._keras_3_layers[name]
        name = variable.name
        while name and name not in self._weight_names:
            name = name.partition("/")[2]
        return layer_of_variable(name)
