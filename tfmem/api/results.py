"""Results, ready to be shown. A renderer is imported only when it is wanted."""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfmem.capture.plans import Answers
from tfmem.capture.store import Run
from tfmem.capture.verdicts import worst
from tfmem.files import from_here
from tfmem.render import plan_exports
from tfmem.render.blocks import Block
from tfmem.render.plan_report import plan_blocks


class Report:
    """What `profile`, `profile_script` and `load` return. Print it, or show it in a notebook."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = list(runs)

    @property
    def verdict(self) -> str:
        """`"fits"`, `"does_not_fit"` or `"unknown"`, as in the JSON. Of several runs, the worst."""
        from tfmem.analysis.verdict import verdict_of

        return worst(verdict_of(run.capture) for run in self._runs).word

    @property
    def fits(self) -> bool:
        """Whether the verdict is `"fits"`."""
        return self.verdict == "fits"

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with --json."""
        from tfmem.render.summary import summarise

        return summarise(self._runs)

    def to_html(self) -> str:
        """The self-contained page."""
        from tfmem.render.memory_report import memory_page

        return memory_page(self._runs)

    def details(self) -> str:
        """What the command prints with --details."""
        from tfmem.render.memory_report import detailed_blocks
        from tfmem.render.terminal import as_text

        return as_text(detailed_blocks(self._runs))

    def __str__(self) -> str:
        from tfmem.render.screen import screen_blocks
        from tfmem.render.terminal import as_text

        return as_text(screen_blocks(self._runs))

    def __repr__(self) -> str:
        return f"<tfmem.Report of {', '.join(run.capture.title for run in self._runs)}>"

    def _repr_html_(self) -> str:
        return in_frame(self.to_html(), height=900)


class Plan:
    """What `what_fits` returns. Print it, or leave it last in a notebook's cell."""

    def __init__(self, answers: Answers, folder: Path | None) -> None:
        self._answers, self._folder = answers, folder

    @property
    def fits(self) -> bool:
        """Whether the batch asked about fits on any of the cards, or if none was, any batch."""
        return any(row.asked_verdict.fits for row in self._answers.rows)

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with --json."""
        return plan_exports.summarise(self._answers, self._folder)

    def to_csv(self) -> str:
        return plan_exports.as_csv(self._answers)

    def to_markdown(self) -> str:
        from tfmem.render.markdown import as_markdown

        return as_markdown(plan_blocks(self._answers))

    def to_html(self) -> str:
        from tfmem.render.html import as_page

        models = ", ".join(dict.fromkeys(row.model for row in self._answers.rows))
        return as_page(f"What fits: {models}", plan_blocks(self._answers))

    def details(self) -> str:
        """What the command prints with --details."""
        return self._as_text(details=True)

    def __str__(self) -> str:
        return self._as_text(details=False)

    def _as_text(self, details: bool) -> str:
        from tfmem.render.terminal import as_text

        blocks = plan_blocks(self._answers, details)
        if self._folder:
            offer = "Saved" if details else "For the full plan, add --details. It is saved"
            blocks.append(Block("heading", f"{offer} as a page, JSON and CSV in:"))
            blocks.append(Block("code", from_here(self._folder)))
        return as_text(blocks)

    def _repr_html_(self) -> str:
        return in_frame(self.to_html(), height=600)


def in_frame(page: str, height: int) -> str:
    """Puts a page in a frame, which keeps its styles and scripts apart from a notebook's."""
    return (
        f'<iframe title="tfmem report" sandbox="allow-scripts" srcdoc="{html.escape(page)}" '
        f'style="width: 100%; height: {height}px; border: 0"></iframe>'
    )
