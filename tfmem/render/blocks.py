"""A report as a list of blocks, which terminal.py, markdown.py and html.py each lay out."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

Kind = Literal["answer", "heading", "text", "note", "item", "code", "table", "bars"]
PageKind = Literal["title", "fold", "need", "explorer", "source"]  # which only a page is given


class Block(NamedTuple):
    kind: Kind | PageKind
    text: str = ""
    # Of a table, whose first is the header and may be blank. Of bars, one row with their totals.
    rows: Sequence[Sequence[str]] = ()
    tag: str = ""  # where a heading's figures come from, a finding's id, or a verdict
    # Of an answer, its sentences; of bars, each one's parts by its label; of a fold, its blocks;
    # of a need or an explorer, what the page draws.
    data: Any = None
    names: int = 1  # how many of a table's columns hold words, and are set to the left

    @property
    def with_tag(self) -> str:
        return f"{self.text} ({self.tag})" if self.kind == "heading" and self.tag else self.text
