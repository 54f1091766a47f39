"""Progress on stderr: a spinner on a terminal, and plain lines anywhere else."""

import contextlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.status import Status
from rich.text import Text

from tfmem.launch.progress import Progress
from tfmem.text import printable


def _write_line(line: str) -> None:
    """A line and its end are one write, as other threads and a script share the stream."""
    print(f"{line}\n", end="", file=sys.stderr, flush=True)


class _OnStderr(Progress):
    def __init__(self, status: Status | None) -> None:
        self._status = status
        self._noted: set[str] = set()

    def show(self, doing: str) -> None:
        line = printable(f"{self.subject}: {doing}" if self.subject else doing)
        if self._status:
            self._status.update(Text(line))
        else:
            _write_line(line)

    def note(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            _write_line(printable(message))


class _BesideScript(_OnStderr):
    def show(self, doing: str) -> None:
        with contextlib.suppress(OSError):  # the script may outlast its terminal
            _write_line(f"[tfmem] {printable(doing)}")


@contextmanager
def progress_on_stderr() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _OnStderr(None)
        return
    with Console(stderr=True).status("") as status:
        yield _OnStderr(status)


def lines_on_stderr() -> Progress:
    """Progress in marked lines, for when a user's script has the terminal too."""
    return _BesideScript(None)
