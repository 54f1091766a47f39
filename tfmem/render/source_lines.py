"""The peak by line of the user's code: a table for the terminal, and the source for the page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from tfmem.analysis import groups
from tfmem.capture.records import CATEGORIES, Capture, Category, Device, Frame
from tfmem.render.blocks import Block
from tfmem.text import first_line
from tfmem.units import format_beside, format_mib, format_share

_MOST_LINES, _MOST_FILES, _WIDTH = 6, 12, 76
_WHOLE_FILE, _AROUND = 120, 4  # lines


def quoted(capture: Capture, frames: Sequence[Frame], beside: int) -> list[tuple[str, str]]:
    """The place and the code of each, cut to fit a row whose other columns take `beside`."""
    places = [f"{PurePath(frame.file).name}:{frame.line}" for frame in frames]
    room = max(_WIDTH - beside - max(map(len, places), default=0), 12)
    codes = ("".join(capture.lines_of(each.file)[each.line - 1 : each.line]) for each in frames)
    return [(place, first_line(code, room)) for place, code in zip(places, codes, strict=True)]


def line_rows(
    capture: Capture, device: Device, most: int, beside: int
) -> list[tuple[str, str, int]]:
    """The lines that made most of the peak: the place, the code and the bytes of each."""
    lines = dict(list(groups.by_line(device.tensors).items())[:most])
    shown = zip(quoted(capture, list(lines), beside), lines.values(), strict=True)
    return [(*line, sizes.total()) for line, sizes in shown]


def top_lines(capture: Capture, device: Device) -> Iterator[Block]:
    rows = [
        [place, code, format_mib(size), format_share(size, device.peak_bytes)]
        for place, code, size in line_rows(capture, device, _MOST_LINES, beside=20)
    ]
    if rows:
        yield Block("table", rows=[["line", "", "size", "share"], *rows], names=2)


def annotated_sources(capture: Capture, device: Device, failing: str | None) -> Iterator[Block]:
    """A block for each file, of its lines, each with the part of the peak that it made.

    `failing` is the place of the phase in which it runs out of memory.
    """
    files: dict[str, dict[int, Counter[Category]]] = {}
    for frame, sizes in groups.by_line(device.tensors).items():
        files.setdefault(frame.file, {}).setdefault(frame.line, Counter()).update(sizes)
    for file in [each for each in files if each in capture.sources][:_MOST_FILES]:
        lines, made, rows = capture.lines_of(file), files[file], []
        near = {line + step for line in made for step in range(-_AROUND, _AROUND + 1)}
        for number, code in enumerate(lines, 1):
            fails = failing == f"{PurePath(file).name}, line {number}"
            if number in near or fails or len(lines) <= _WHOLE_FILE:
                sizes = made.get(number, Counter())
                shares = {c: sizes[c] / device.peak_bytes for c in CATEGORIES if sizes[c]}
                size = format_beside(sizes.total(), device.peak_bytes) if sizes else ""
                rows.append((number, size, shares, code, fails))
        yield Block("source", PurePath(file).name, data=rows)
