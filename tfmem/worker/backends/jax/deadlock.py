"""When only some cards run out of memory, XLA has the others wait for them, and for ever."""

import re
import time
from collections.abc import Callable
from pathlib import Path

from tfmem.worker import error_boundary

_NEWS = re.compile(rb"ran out of memory trying|may be stuck|is unstuck")
_SECONDS_BETWEEN_LOOKS, _LOOKS_TO_BE_SURE = 0.5, 6


def wait_for_deadlock(allocations: Callable[[], int]) -> RuntimeError:
    """Follows the log until that has happened, and returns the error that was never raised."""
    log = Path(f"/proc/self/fd/{error_boundary.log_descriptor}")
    with log.open("rb") as file:
        file.seek(0, 2)
        was_refused, latest, count, quiet = False, b"", 0, 0
        while quiet < _LOOKS_TO_BE_SURE:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            for found in _NEWS.findall(file.read()):
                was_refused |= found.startswith(b"ran")
                latest = latest if found.startswith(b"ran") else found
            before, count = count, allocations()
            quiet = (
                quiet + 1 if was_refused and latest == b"may be stuck" and count == before else 0
            )
    return RuntimeError("RESOURCE_EXHAUSTED: Out of memory while the other cards waited for it.")
