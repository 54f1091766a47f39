"""Where a peak has grown since a baseline, though the code may have been edited in between."""

import difflib
from collections import Counter
from pathlib import PurePath
from typing import NamedTuple

from tfmem.analysis import groups
from tfmem.capture.records import Capture, Frame

_LEAST_SHARE = 0.1  # of the largest rise


class Change(NamedTuple):
    place: Frame | str  # a line, or where there are none a layer
    before: int
    now: int


def largest_rises(capture: Capture, baseline: Capture | None) -> list[Change]:
    """Largest first. With no baseline, all of the peak is a rise."""
    now, before = Counter[Frame | str](), Counter[Frame | str]()
    by_lines = all(_lines(each) for each in (capture, baseline) if each)
    now.update(_lines(capture) if by_lines else _layers(capture))
    if baseline and by_lines:
        moves = {file: _moves(baseline, file, capture) for file in baseline.sources}
        for frame, size in _lines(baseline).items():
            before[moves.get(frame.file, {}).get(frame.line, frame)] += size
    elif baseline:
        before.update(_layers(baseline))
    rises = (now - before).most_common()
    return [
        Change(place, before[place], now[place])
        for place, rise in rises
        if rise >= rises[0][1] * _LEAST_SHARE
    ]


def _lines(capture: Capture) -> Counter[Frame]:
    lines = Counter[Frame]()
    for frame, sizes in groups.by_line(groups.telling_device(capture).tensors).items():
        lines[Frame(frame.file, frame.line, "")] += sizes.total()
    return lines


def _layers(capture: Capture) -> dict[str, int]:
    layers = groups.layer_groups(groups.telling_device(capture))
    return {each.path: each.sizes.total() for each in layers}


def _moves(baseline: Capture, file: str, capture: Capture) -> dict[int, Frame]:
    """Where each line of a baseline's file is now. A checkout or a file may have another name."""
    old = baseline.lines_of(file)

    def likeness(other: str) -> tuple[bool, int]:
        return PurePath(other).name == PurePath(file).name, len({*old} & {*capture.lines_of(other)})

    same = max(capture.sources, key=likeness, default=None)
    if same is None or not any(likeness(same)):
        return {}
    new, moves = capture.lines_of(same), {}
    for kind, start, end, first, last in difflib.SequenceMatcher(None, old, new).get_opcodes():
        for number in range(start, end):
            if kind == "equal":
                moves[number + 1] = Frame(same, first + number - start + 1, "")
            elif edited := difflib.get_close_matches(old[number], new[first:last], n=1):
                moves[number + 1] = Frame(same, new.index(edited[0], first) + 1, "")
    return moves
