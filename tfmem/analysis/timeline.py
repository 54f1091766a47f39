"""Live memory by category over a whole trace, thinned to what a chart can show."""

import itertools
from collections.abc import Mapping, Sequence

from tfmem.analysis.lifetimes import Chunk
from tfmem.capture.records import CATEGORIES, Category, Timeline
from tfmem.traces.allocator_log import Region
from tfmem.traces.xplane import Event

_BUCKETS = 1500  # several to a pixel, so that there is more to see on zooming in


def build_timeline(
    events: Sequence[Event],
    chunks: Sequence[Chunk],
    splits: Mapping[int, Mapping[Category, int]],
    regions: Sequence[Region],
    peak_event: int,
) -> Timeline:
    """Builds the timeline. `splits` divides XLA's buffers among categories, by first event."""
    shown = _extremes([event.live for event in events]) | {peak_event}
    changes = [(chunk.first, 1, chunk) for chunk in chunks]
    changes += [(chunk.last, -1, chunk) for chunk in chunks]
    changes.sort(key=lambda change: -change[0])
    totals = dict.fromkeys(CATEGORIES, 0)
    live: dict[Category, list[int]] = {category: [] for category in CATEGORIES}
    pool, taken = [], 0

    for index, event in enumerate(events):
        while changes and changes[-1][0] == index:
            _, sign, chunk = changes.pop()
            parts = splits.get(chunk.first) or {chunk.placed.category: chunk.event.bytes}
            for category, size in parts.items():
                totals[category] += sign * size
        # A region is taken for the allocation that first lands in it.
        if taken < len(regions) and regions[taken].start <= event.address < regions[taken].end:
            taken += 1
        if index in shown:
            for category, size in totals.items():
                live[category].append(size)
            live["unattributed"][-1] += max(0, event.live - sum(totals.values()))
            pool.append(regions[taken - 1].pool_bytes if taken else 0)

    return Timeline(
        events=sorted(shown),
        live={category: sizes for category, sizes in live.items() if any(sizes)},
        pool=pool if regions and taken == len(regions) else None,
        peak_event=peak_event,
    )


def xla_timeline(changes: Sequence[tuple[Category, int]], peak: int) -> Timeline:
    """The timeline of a compiled program, whose events are its buffers being made and freed."""
    shown = _extremes(list(itertools.accumulate(size for _, size in changes))) | {peak}
    totals = dict.fromkeys((category for category, _ in changes), 0)
    live: dict[Category, list[int]] = {category: [] for category in totals}
    for index, (category, size) in enumerate(changes):
        totals[category] += size
        for each in totals if index in shown else ():
            live[each].append(totals[each])
    return Timeline(events=sorted(shown), live=live, pool=None, peak_event=peak)


def _extremes(live: Sequence[int]) -> set[int]:
    """The highest and lowest event of each stretch, so that no spike is lost."""
    width = len(live) // _BUCKETS + 1
    shown = {0, len(live) - 1}
    for start in range(0, len(live), width):
        stretch = range(start, min(start + width, len(live)))
        shown |= {max(stretch, key=live.__getitem__), min(stretch, key=live.__getitem__)}
    return shown


def pool_reach(events: Sequence[Event], regions: Sequence[Region], pool: int | None) -> int | None:
    """How much of the pool was needed with its gaps. A smaller pool loses its last region's end."""
    spans = [(each.address, each.address + each.requested) for each in events if each.allocates]
    if regions:
        last = regions[-1]
        ends = (end for start, end in spans if last.start <= start < last.end)
        return last.pool_bytes - (last.end - max(ends, default=last.start))
    # JAX's regions are not known, but it usually has only one.
    span = max(end for _, end in spans) - min(spans)[0] if spans else None
    return span if span and pool and span <= pool else None
