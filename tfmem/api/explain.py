"""tfmem.explain_error: what `python -m tfmem.explain` does, for an exception that was caught."""

import traceback
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmem.logs.explanation import Analysis


class Explanation:
    """What `explain_error` returns. Print it, or read `cause`."""

    def __init__(self, analysis: "Analysis") -> None:
        self._analysis = analysis

    @property
    def cause(self) -> str:
        return self._analysis.cause

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with --json."""
        from tfmem.render.explanation_report import summarise

        return summarise(self._analysis)

    def details(self) -> str:
        """What the command prints with --details."""
        return self._as_text(details=True)

    def __str__(self) -> str:
        return self._as_text(details=False)

    def _as_text(self, details: bool) -> str:
        from tfmem.render.explanation_report import explanation_blocks
        from tfmem.render.terminal import as_text

        return as_text(explanation_blocks(self._analysis, details))

    def __repr__(self) -> str:
        return f"<tfmem.Explanation: {self.cause}>"


def explain_error(error: BaseException | str, log: str = "") -> Explanation:
    """Gives the cause of an out-of-memory error.

    Args:
        error: The exception, or any text from a failed run.
        log: What TensorFlow wrote to stderr, if you have it. An exception does not say how
            full the pool was, and the allocator's dump there does.
    """
    from tfmem.logs.explanation import analyse_text

    if isinstance(error, BaseException):
        error = "".join(traceback.format_exception(error))
    return Explanation(analyse_text(f"{log}\n{error}" if log else error))
