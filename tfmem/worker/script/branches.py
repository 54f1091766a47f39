"""Watches for work that a loop does only now and then, so that shortening does not hide it."""

import inspect
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from tfmem.worker.error_boundary import guarded
from tfmem.worker.script.source_code import Branch
from tfmem.worker.stack import name_of_line


class BranchWatch:
    def __init__(self) -> None:
        self._settled: set[Branch] = set()
        self._skipped: dict[Branch, None] = {}  # whose loop was cut short while they waited
        self._watched: dict[str, set[Branch]] = {}  # by file
        self._trace = guarded(self._on_call, "branch")

    def waiting(self, branches: Iterable[Branch]) -> list[Branch]:
        return [branch for branch in branches if branch not in self._settled]

    def watch(self, branches: Iterable[Branch]) -> None:
        for branch in self.waiting(branches):
            self._watched.setdefault(branch.file, set()).add(branch)
        if self._watched and sys.gettrace() is None:  # a debugger's is left alone
            sys.settrace(self._trace)

    def unwatch(self, branches: Iterable[Branch]) -> None:
        for branch in branches:
            self._watched.get(branch.file, set()).discard(branch)
        self._watched = {file: each for file, each in self._watched.items() if each}
        if not self._watched and sys.gettrace() is self._trace:
            sys.settrace(None)

    def settle(self, branches: list[Branch]) -> None:
        """Notes that they have run, or never would."""
        self._settled.update(branches)
        self.unwatch(branches)

    def skip(self, branches: Iterable[Branch]) -> None:
        self._skipped |= dict.fromkeys(self.waiting(branches))

    def not_reached(self) -> list[str]:
        lines = (name_of_line(each.file, each.line) for each in self.waiting(self._skipped))
        return [f"the branch at {line}" for line in dict.fromkeys(lines)]

    def _on_call(self, frame: FrameType, event: str, _: Any) -> None:
        caller = frame.f_back
        if caller and caller.f_code.co_filename in self._watched:
            branches = self._watched[caller.f_code.co_filename]
            self.settle([each for each in branches if _is_within(each, caller)])


def _is_within(branch: Branch, frame: FrameType) -> bool:
    if not branch.first <= frame.f_lineno <= branch.last:
        return False
    if frame.f_lineno > branch.line:
        return True
    position = getattr(inspect.getframeinfo(frame, 0), "positions", None)  # from Python 3.11
    return position is not None and (position.col_offset or 0) >= branch.column
