"""Ends a worker and removes its folders if tfmem is killed, when nothing else would.

Run as a script, it reads what to clear up from stdin, and acts when that closes.
"""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


class Cleanup:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # or a kill of the whole job would take it too
        )

    def add(self, kind: str, thing: int | Path) -> None:
        """Adds a "process" with its children, a "folder", or a "shadow" with its users."""
        assert self._process.stdin
        self._process.stdin.write(json.dumps([kind, str(thing)]).encode() + b"\n")

    def close(self) -> None:
        with self._process:
            self._process.kill()


def kill_tree(pid: int) -> None:
    import psutil

    with suppress(psutil.Error):
        top = psutil.Process(pid)
        for process in [top, *top.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def kill_shielded(shadow: Path) -> None:
    """Kills every process that writes to a shadow, even one that has left its parent."""
    import psutil

    for process in psutil.process_iter(["environ"]):
        if f"{shadow}/" in (process.info["environ"] or {}).get("LD_PRELOAD", ""):
            with suppress(psutil.Error):
                process.kill()


if __name__ == "__main__":
    for kind, thing in reversed([json.loads(line) for line in sys.stdin]):
        if kind == "process":
            kill_tree(int(thing))
            continue
        if kind == "shadow":
            kill_shielded(Path(thing))
        shutil.rmtree(thing, ignore_errors=True)
