"""Each layout shows all that the blocks of a report hold."""

import html
import re

import pytest
from support import ROOT

import tfmem
from tfmem.api.report import load_runs
from tfmem.render.explanation_report import explanation_blocks
from tfmem.render.html import as_page
from tfmem.render.markdown import as_markdown
from tfmem.render.memory_report import detailed_blocks
from tfmem.render.screen import screen_blocks
from tfmem.render.terminal import as_text

STORED = [ROOT / f"tests/captures/format-1-{name}.json" for name in ("run-leak", "diagnose-oom")]
REPORTS = {
    "one": lambda: detailed_blocks(load_runs(STORED[:1])),
    "screen": lambda: screen_blocks(load_runs(STORED[1:])),
    "comparison": lambda: detailed_blocks(load_runs(STORED)),
    "explain": lambda: explanation_blocks(tfmem.explain_error("std::bad_alloc <b>*")._analysis),
}
LAYOUTS = {
    "terminal": as_text,
    "markdown": lambda blocks: re.sub(r"\\(.)", r"\1", as_markdown(blocks)),
    "page": lambda blocks: html.unescape(re.sub("<.*?>", " ", as_page("title", blocks))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("report", REPORTS)
def test_every_sentence_and_cell_is_shown_in_order(report, layout):
    blocks = list(REPORTS[report]())
    shown, position = "".join(LAYOUTS[layout](blocks).split()), 0
    assert len(blocks) > 5
    for block in blocks:
        for text in (block.text, *(cell for row in block.rows for cell in row)):
            position = shown.index("".join(text.split()), position)
