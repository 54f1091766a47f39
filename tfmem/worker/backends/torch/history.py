"""PyTorch's own memory history, saved as its memory viewer's snapshot with tfmem's notes beside."""

import functools
import itertools
import pickle
import time
from pathlib import Path
from typing import Any

import torch

from tfmem.job.protocol import SNAPSHOT_NOTES
from tfmem.worker.stack import is_tfmems_file

_MOST_EVENTS = 2**21  # in a part, which is ended long before


def now() -> float:
    """On the clock of the history, which counts microseconds."""
    return time.time_ns() / 1000


@functools.cache
def _is_shown(file: str) -> bool:
    return not is_tfmems_file(file)


class History:
    def __init__(self) -> None:
        self.notes: dict[str, list[Any]] | None = None  # while it is being recorded
        self.is_switching = False

    def note(self, kind: str, *fields: Any) -> None:
        """`traces/torch_snapshot.py` lists the kinds, and their fields."""
        if self.notes is not None:
            self.notes.setdefault(kind, []).append((now(), *fields))

    def start(self, folder: Path) -> None:
        self._path, self.notes = folder / "history.pickle", {}
        self._switch("all", context="alloc", stacks="python", max_entries=_MOST_EVENTS)

    def stop(self, keep: bool) -> None:
        notes, self.notes = self.notes, None
        snapshot = torch.cuda.memory._snapshot() if keep else None
        self._switch(None)  # which also empties it
        if snapshot is not None:
            for each in itertools.chain(*snapshot["device_traces"]):
                if frames := each.get("frames"):
                    each["frames"] = [frame for frame in frames if _is_shown(frame["filename"])]
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(pickle.dumps(snapshot | {SNAPSHOT_NOTES: notes}))

    def _switch(self, enabled: str | None, **options: Any) -> None:
        self.is_switching = True
        try:
            torch.cuda.memory._record_memory_history(enabled, **options)
        finally:
            self.is_switching = False
