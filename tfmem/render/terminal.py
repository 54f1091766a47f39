"""Lays blocks out for an 80-column terminal, in which text from outside is only ever text."""

import io
from collections.abc import Iterable, Iterator
from typing import IO

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tfmem.render.blocks import Block
from tfmem.text import printable

WIDTH, _BAR_WIDTH = 80, 54
_STYLES = {"answer": "bold", "heading": "bold", "note": "dim"}
_MARKS = {"context": ("=", "yellow"), "idle pool": (".", "dim"), "live tensors": ("#", "cyan")}


def as_text(blocks: Iterable[Block]) -> str:
    text = io.StringIO()
    print_blocks(blocks, text, colour=False)  # a notebook's FORCE_COLOR is not meant for a string
    return text.getvalue()


def print_blocks(blocks: Iterable[Block], file: IO[str], colour: bool | None = None) -> None:
    console = Console(
        file=file, highlight=False, force_jupyter=False, force_terminal=colour, width=WIDTH
    )
    last = None
    for block in blocks:
        stands_apart = block.kind in ("table", "text") and last not in ("answer", "heading")
        if last and (stands_apart or block.kind in ("answer", "heading")):
            console.print()
        for line in _lines(block, console):
            line.rstrip()
            line.plain = line.plain.encode(console.encoding, "replace").decode(console.encoding)
            console.print(line, soft_wrap=True)
        last = block.kind


def _lines(block: Block, console: Console) -> Iterator[Text]:
    if block.kind == "code":  # never wrapped, so that it can be pasted
        yield from (Text(f"  {printable(line)}") for line in block.text.split("\n"))
    elif block.kind == "table":
        table = Table(box=None, show_header=False, pad_edge=False, padding=(0, 1))
        for column in range(len(block.rows[0])):
            table.add_column(justify="left" if column < block.names else "right", overflow="fold")
        for number, row in list(enumerate(block.rows))[not any(block.rows[0]) :]:
            table.add_row(*(Text(printable(cell), "" if number else "dim") for cell in row))
        for parts in console.render_lines(Padding(table, (0, 0, 0, 2), expand=False), pad=False):
            yield Text.assemble(*((part.text, part.style or "") for part in parts))
    elif block.kind == "bars":
        scale = max(sum(sizes.values()) for sizes in block.data.values()) / _BAR_WIDTH
        totals = block.rows[0] if block.rows else [""] * len(block.data)
        for (label, sizes), total in zip(block.data.items(), totals, strict=True):
            bar = Text.assemble(f"  {label:<8}")
            for name, size in sizes.items():
                bar.append(_MARKS[name][0] * max(1, round(size / scale)), _MARKS[name][1])
            yield bar + total.rjust(WIDTH - len(bar))
        yield Text.assemble(" " * 8, *((f"  {m} {name}", s) for name, (m, s) in _MARKS.items()))
    else:
        first, rest = ("  - ", "    ") if block.kind == "item" else ("", "")
        lines = map(printable, block.data or [block.with_tag])
        text = Text("\n".join(lines), _STYLES.get(block.kind, ""))
        for number, line in enumerate(text.wrap(console, WIDTH - len(first))):
            yield Text(rest if number else first) + line
