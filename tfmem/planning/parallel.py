"""Running searches side by side, on threads, so that the main one is free to hear Ctrl-C."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import psutil

from tfmem.units import GIB

_HOST_BYTES_A_WORKER = 3 * GIB
_Item = TypeVar("_Item")


def side_by_side(
    do: Callable[[_Item], None], items: Iterable[_Item], at_once: int, stopping: threading.Event
) -> None:
    """Does each in turn. An error or an interruption stops the workers of all the others."""
    pool = ThreadPoolExecutor(at_once)
    try:
        for future in [pool.submit(do, item) for item in items]:
            while wait([future], timeout=0.1).not_done:
                pass  # an endless wait can sleep through a signal
            future.result()
    except BaseException:
        stopping.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def workers_at_once() -> int:
    room = psutil.virtual_memory().available // _HOST_BYTES_A_WORKER
    return max(1, min(len(os.sched_getaffinity(0)), room))
