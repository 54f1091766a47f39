"""How far training had come when it failed, going by its progress lines."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_DONE_OF = r"(?P<done>\d{1,9})/(?P<of>\d{1,9})"
# Keras's bar, tqdm's, a script's own line with a loss, and an epoch's start or its loss.
LINES = (
    rf"(?<![\d/]){_DONE_OF} (?:\[[=>.]{{9,40}}\]|\u2501{{9,40}}).{{0,120}}loss",
    rf"%\|[^|]{{0,200}}\| {_DONE_OF} \[",
    r"(?i)\b(?:global_)?(?:step|iter|iteration)[ :=#]{1,3}(?P<done>\d{1,9})\b.{0,120}loss",
    r"(?:Epoch|\bepoch)[ :=\[]{1,3}(?P<epoch>\d{1,6})(?:/\d|\b(?=.{0,120}[Ll]oss))",
)
_MANY_STEPS = 20
_LOOK_BACK = 50_000  # characters, which is past any traceback


class Progress(NamedTuple):
    reached: str | None = None  # where it failed after many good steps
    fitted_before: bool = False  # an earlier fit ended, and this one failed at its start


def last_lines(text: str, before: int) -> Iterable[int]:
    """Places in the last two lines of each sort. A log has too many for all to be parsed."""
    for source in LINES:
        matches = re.compile(source).finditer(text, max(before - _LOOK_BACK, 0), before)
        yield from [match.start() for match in matches][-2:]


def progress_of(lines: Iterable[dict[str, str]]) -> Progress:
    progress, epoch = Progress(), 0
    for found in lines:
        if "epoch" in found:
            earlier, epoch = epoch, int(found["epoch"])
            progress = Progress(f"epoch {epoch:,}" if epoch > 1 else None, epoch == 1 < earlier)
        elif int(found["done"]) >= int(found.get("of", 10**9)) - 1:
            progress = Progress()  # what failed came after the loop, as validation does
        elif int(found["done"]) >= _MANY_STEPS and epoch < 2:
            progress = Progress(f"step {int(found['done']):,}")
    return progress
