"""Printing runs as the output flags ask."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfmem.analysis.verdict import verdict_of
from tfmem.capture.store import Run
from tfmem.capture.verdicts import Verdict, worst
from tfmem.cli.command import print_json
from tfmem.files import write_whole
from tfmem.render.memory_report import memory_blocks, memory_page
from tfmem.render.summary import summarise


def show(runs: Sequence[Run], values: Any) -> Verdict:
    """Prints the runs and writes their page. Returns the worst of their verdicts."""
    try:
        if values.json:
            print_json(summarise(runs))
        else:
            from tfmem.render.terminal import print_blocks

            print_blocks(memory_blocks(runs), sys.stdout)
    finally:  # neither a closed pipe nor a full disk costs the other output
        if values.html:
            write_whole(Path(values.html), memory_page(runs))
    return worst(verdict_of(run.capture) for run in runs)
