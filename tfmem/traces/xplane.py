"""Reading the allocator's events from a profiler trace (.xplane.pb), without TensorFlow."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from tfmem.errors import UsageError
from tfmem.job.protocol import PHASE_MARK, SITE_MARK
from tfmem.traces.schemas import XSpace
from tfmem.traces.xla_buffers import Programs
from tfmem.units import GIB

_LARGEST_TRACE = 2 * GIB  # a protocol buffer's own limit
_LONGEST_PART = 10**18  # picoseconds: each file's clock may start from 0


class Event(NamedTuple):
    time: int  # picoseconds
    thread: int
    allocates: bool
    address: int
    bytes: int  # as the allocator counts them
    requested: int
    live: int  # after the event
    limit: int
    fragmentation: float | None
    op: str
    scratch: bool  # the op asked for temporary space, not for an output
    dtype: int
    shape: str


class Span(NamedTuple):
    name: str
    start: int
    end: int


@dataclass
class Trace:
    host: str = ""
    events: dict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    phases: list[Span] = field(default_factory=list)
    sites: list[tuple[int, int]] = field(default_factory=list)  # each mark's time and number
    xla_programs: list[bytes] = field(default_factory=list)
    lifetime_peaks: dict[str, int] = field(default_factory=dict)  # by allocator
    other_events: int = 0
    resumed_at: set[int] = field(default_factory=set)  # the first events after a gap, by time

    @functools.cached_property
    def programs(self) -> Programs:
        return Programs(self.xla_programs)


def find_traces(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.xplane.pb"))


def read_trace(*parts: Path) -> Trace:
    """Reads each allocator's events in order, from one file or from several recorded in turn."""
    trace = Trace()
    for number, path in enumerate(parts):
        space, known = _parse(path), {name: len(each) for name, each in trace.events.items()}
        trace.host = _text(space.hostnames[0]) if space.hostnames else path.name.split(".")[0]
        for plane in space.planes:
            _read_plane(plane, trace, number * _LONGEST_PART)
        for name, events in trace.events.items():
            events.sort(key=lambda event: event.time)
            trace.resumed_at.update(
                each.time for each in events[known.get(name, len(events)) :][:1]
            )
    trace.phases.sort(key=lambda span: span.start)
    trace.sites.sort()
    trace.xla_programs = list(dict.fromkeys(trace.xla_programs))  # as each part repeats them
    return trace


def _parse(path: Path) -> Any:
    try:
        size = path.stat().st_size
        if size >= _LARGEST_TRACE:
            raise UsageError(f"{path} is over 2 GiB, which no trace can be. Profile fewer steps.")
        space = XSpace.FromString(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        space = None
    if size == 0:
        raise UsageError(f"{path} is empty. The profiler writes it when it stops; profile again.")
    if space is None or not any(plane.name for plane in space.planes):
        raise UsageError(
            f"{path} is cut short or is not a TensorFlow profile. Copy it again, or name a "
            "tfmem capture, a TensorBoard log folder or an .xplane.pb file."
        )
    return space


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _read_plane(plane: Any, trace: Trace, shift: int) -> None:
    words = {entry.key: _text(entry.value.name) for entry in plane.stat_metadata}
    names = {entry.key: _text(entry.value.name) for entry in plane.event_metadata}
    for entry in plane.event_metadata:
        trace.xla_programs += [
            stat.bytes_value
            for stat in entry.value.stats
            if words.get(stat.metadata_id) == "Hlo Proto"
        ]
    for thread, line in enumerate(plane.lines):
        origin = shift + line.timestamp_ns * 1000
        for event in line.events:
            name = names.get(event.metadata_id, "")
            if name in ("MemoryAllocation", "MemoryDeallocation"):
                stats = {words.get(stat.metadata_id): _value(stat, words) for stat in event.stats}
                allocates = name == "MemoryAllocation"
                read = _event(stats, origin + event.offset_ps, thread, allocates)
                allocator = str(stats.get("allocator_name", "unnamed"))
                trace.events[allocator].append(read)
                if isinstance(peak := stats.get("peak_bytes_in_use"), int):
                    peaks = trace.lifetime_peaks
                    peaks[allocator] = max(peaks.get(allocator, 0), peak)
            elif name.startswith(PHASE_MARK):
                start = origin + event.offset_ps
                trace.phases.append(Span(name[len(PHASE_MARK) :], start, start + event.duration_ps))
            elif name.startswith(SITE_MARK) and name[len(SITE_MARK) :].isdecimal():
                trace.sites.append((origin + event.offset_ps, int(name[len(SITE_MARK) :])))
            else:
                trace.other_events += 1


def _value(stat: Any, words: dict[int, str]) -> Any:
    kind = stat.WhichOneof("value")
    if kind == "ref_value":  # a string that recurs is stored once, among the stats' names
        return words.get(stat.ref_value, "")
    if kind == "str_value":
        return _text(stat.str_value)
    return getattr(stat, kind) if kind else None


def _event(stats: dict[str | None, Any], time: int, thread: int, allocates: bool) -> Event:
    def number(name: str) -> int:
        value = stats.get(name)
        return value if isinstance(value, int) else 0

    fragmentation = stats.get("fragmentation")
    if not isinstance(fragmentation, int | float) or math.isnan(fragmentation):
        fragmentation = None  # a full pool has no gaps to compare
    live, op = number("bytes_allocated"), str(stats.get("tf_op") or "")
    return Event(
        time,
        thread,
        allocates,
        number("addr"),
        number("allocation_bytes"),
        number("requested_bytes"),
        live,
        live + number("bytes_available") + number("bytes_reserved"),
        fragmentation,
        "" if op == "(null)" else op,
        stats.get("region_type") == "temp",
        number("data_type"),
        str(stats.get("shape") or ""),
    )
