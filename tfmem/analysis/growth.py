"""Telling steady growth over steps from a warm-up or a single jump."""

import itertools
import statistics
from collections.abc import Sequence

from tfmem.capture.scripts import Leak, Sample
from tfmem.units import KIB, MIB

_PARTS = 4
_JUMP = 8  # times the usual rise
_LEAST_SAMPLES = 12
# The card's count is exact. The host's wanders as the C library trims and grows its heaps.
_LEAST_GROWTH = {"device": 256 * KIB, "host": 16 * MIB}


def find_growth(samples: Sequence[Sample]) -> list[Leak]:
    settled = samples[len(samples) // 8 :]
    device = _rate([(each.step, each.live_bytes) for each in settled], _LEAST_GROWTH["device"])
    untraced = [(each.step, each.host_bytes) for each in settled if not each.traced]
    least = _LEAST_GROWTH["host"]
    host = _rate(_without_jumps(untraced), least) or _rate(untraced, least)
    return [leak for leak in (Leak("device", device), Leak("host", host)) if leak.bytes_per_step]


def _without_jumps(points: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Takes out rises far above the usual one, unless they recur through the whole run."""
    rises = [later[1] - earlier[1] for earlier, later in itertools.pairwise(points)]
    if not rises or (usual := statistics.median_low(rises)) <= 0:
        return points
    jumps = {at for at, rise in enumerate(rises) if abs(rise) > _JUMP * usual}
    if len({at * _PARTS // len(rises) for at in jumps}) == _PARTS:
        return points
    if sum(rises[at] < 0 for at in jumps) > 1:  # as the collector gives back what had risen
        jumps = {at for at in jumps if rises[at] > 0}
    steady = (usual if at in jumps else rise for at, rise in enumerate(rises))
    sizes = itertools.accumulate(steady, initial=points[0][1])
    return [(step, size) for (step, _), size in zip(points, sizes, strict=True)]


def _rate(points: list[tuple[int, int]], least: int) -> int:
    """Bytes a step, if the floor of each quarter of the run is well above the last; or else 0."""
    if len(points) < _LEAST_SAMPLES:
        return 0
    size = len(points) // _PARTS
    points = points[len(points) - size * _PARTS :]
    floors = [
        min(value for _, value in points[at : at + size]) for at in range(0, len(points), size)
    ]
    growth = floors[-1] - floors[0]
    rises = [later - earlier for earlier, later in itertools.pairwise(floors)]
    if growth < least or min(rises) < growth / len(rises) / 2:
        return 0
    return max(0, round(statistics.linear_regression(*zip(*points, strict=True)).slope))
