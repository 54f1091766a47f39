"""Keeps the host's load out of the peaks of several simulated cards.

JAX frees the source of a copy between cards on another thread, some time after the copy is ready.
On a busy host the sources would pile up. They are no part of the need, as an allocator that is full
waits for them.
"""

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

import jax

from tfmem.worker.error_boundary import Call

_PATIENCE_SECONDS = 0.2  # as a thread may be at work on something else
_FEW_ELEMENTS = 2**16  # for which a look at every thread is not worth its time


def _is_running(thread: Path) -> bool:
    with contextlib.suppress(OSError):  # It has ended.
        return (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    return False


def wait_for_copies(call: Call) -> Any:
    call()
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # which the script meets for itself
        jax.block_until_ready(call.result)
    if any(isinstance(each, jax.Array) and each.size > _FEW_ELEMENTS for each in call.arguments):
        in_python = {str(each.native_id) for each in threading.enumerate()}
        others = [each for each in Path("/proc/self/task").iterdir() if each.name not in in_python]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any(map(_is_running, others)) and time.monotonic() < deadline:
            time.sleep(0.001)
    return call.result
