"""What Python's collector frees on the simulated card when the script has not asked it to.

It runs more often under tfmem than in a real run, which may therefore still hold a model that the
script has dropped.
"""

import gc
import time
from collections.abc import Callable

from tfmem.capture.scripts import ScriptFacts
from tfmem.worker.error_boundary import guarded
from tfmem.worker.script.garbage import SETTLING, WHOLE

_MOST_WAITS = 100


class EarlyFrees:
    """`read` gives what is live and the peak, or None while nothing is being measured.

    Only whole collections are counted unless the framework `frees_in_line`. The others free memory
    on threads of their own, and their tracing sets off small collections in a real run too.
    """

    def __init__(
        self, facts: ScriptFacts, read: Callable[[], tuple[int, int] | None], frees_in_line: bool
    ) -> None:
        self._facts, self._read, self._frees_in_line = facts, read, frees_in_line
        self._live = self._peak = 0  # as the latest collection began
        # Small collections are frequent in a real run too, so only the largest of them counts.
        self._by_whole = self._by_small = 0
        gc.callbacks.append(guarded(self._on_collection, "collector"))

    def script_collected(self, generation: int | None) -> None:
        """A real run frees it here too."""
        if generation in (None, WHOLE):
            self._by_whole = self._by_small = 0

    def stepped(self) -> None:
        self._note(self._by_whole + self._by_small)

    def look(self) -> None:
        """Notes by how much a real run could have passed the peak, outside any step."""
        if figures := self._read():
            (live, peak), held = figures, self._by_whole + self._by_small
            self._note(held if peak > self._peak else live + held - peak)
            self._live, self._peak = figures

    def _note(self, size: int) -> None:
        self._facts.freed_early_bytes = max(self._facts.freed_early_bytes, size)

    def _on_collection(self, stage: str, about: dict[str, int]) -> None:
        is_whole = about["generation"] == WHOLE
        if not (is_whole or self._frees_in_line):
            return
        if stage == "start":
            if not self._frees_in_line:
                self._settle()
            self.look()
        elif about["collected"] and (figures := self._read()):
            freed = max(self._live - figures[0], 0)
            self._by_whole += freed if is_whole else 0
            self._by_small = max(self._by_small, 0 if is_whole else freed)

    def _settle(self) -> None:
        """Waits for a step that is under way, whose frees are not the collector's."""
        for _ in range(_MOST_WAITS):
            if not (before := self._read()):
                return
            time.sleep(SETTLING)
            if self._read() == before:
                return
