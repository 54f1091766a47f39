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
    """`read_live` gives None while nothing is being measured.

    Only whole collections are counted unless the framework `frees_in_line`. The others free memory
    on threads of their own, and their tracing sets off small collections in a real run too.
    """

    def __init__(
        self,
        facts: ScriptFacts,
        read_live: Callable[[], int | None],
        work_done: Callable[[], int],
        frees_in_line: bool,
    ) -> None:
        self._facts, self._read_live, self._work_done = facts, read_live, work_done
        self._frees_in_line = frees_in_line
        self._live = 0  # as the latest collection began
        self._work = 0  # when the collector last freed something
        # Small collections are frequent in a real run too, so only the largest of them counts.
        self._by_whole = self._by_small = 0

    def watch(self) -> None:
        gc.callbacks.append(guarded(self._on_collection, "collector"))

    def script_collected(self, generation: int | None) -> None:
        """A real run frees it here too."""
        if generation in (None, WHOLE):
            self._by_whole = self._by_small = 0

    def look(self, has_stepped: bool = False) -> None:
        """What was freed early counts once the framework has done anything more."""
        held = self._by_whole + self._by_small
        if held <= self._facts.freed_early_bytes or self._read_live() is None:
            return
        if has_stepped or self._work_done() != self._work:
            self._facts.freed_early_bytes = held

    def _on_collection(self, stage: str, about: dict[str, int]) -> None:
        is_whole = about["generation"] == WHOLE
        if not (is_whole or self._frees_in_line):
            return
        if stage == "start":
            self.look()
            self._live = (self._read_live() if self._frees_in_line else self._settled()) or 0
        elif about["collected"] and (live := self._read_live()) is not None and live < self._live:
            self._by_whole += self._live - live if is_whole else 0
            self._by_small = max(self._by_small, 0 if is_whole else self._live - live)
            self._work = self._work_done()

    def _settled(self) -> int | None:
        """Waits for a step that is under way, whose frees are not the collector's."""
        live = self._read_live()
        for _ in range(_MOST_WAITS if live else 0):
            time.sleep(SETTLING)
            before, live = live, self._read_live()
            if live == before:
                break
        return live
