"""tfmem.isolate: a function in a process of its own, since only exit returns GPU memory."""

import codecs
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from tfmem.errors import TfmemError, UsageError
from tfmem.files import write_whole
from tfmem.launch.cleanup import Cleanup
from tfmem.text import first_line

_P = ParamSpec("_P")
_R = TypeVar("_R")

_SECONDS_FOR_HELPERS = 2
_CHILD = """
import pickle, sys
sys.path[:], sys.argv[:], folder = pickle.load(sys.stdin.buffer)
from tfmem.live.isolation import serve
serve(folder)
"""


class _ChildTracebackError(Exception):
    """Shows where in the child an exception came from."""


def isolate(function: Callable[_P, _R], /, *arguments: _P.args, **options: _P.kwargs) -> _R:
    """Calls a function in a new process, and returns its result or raises its exception.

    The function may be defined in a notebook. It starts with a TensorFlow of its own, so it can
    call `configure`. Pass and return NumPy arrays and plain data: a tensor or a model would be
    rebuilt on this process's card. The process ends with this one, or when the function has
    returned: programs that it started go on, and its threads get two more seconds.

    Raises:
        TfmemError: The call or its result cannot be pickled, or the process died.
    """
    import cloudpickle

    try:
        call = cloudpickle.dumps((function, arguments, options))
    except Exception as error:
        raise UsageError(
            f"Cannot send the call to another process: {first_line(error)}. Make such objects "
            "inside the function."
        ) from error
    with (
        contextlib.closing(Cleanup()) as cleanup,
        tempfile.TemporaryDirectory(prefix="tfmem-isolate-") as folder,
    ):
        cleanup.add("folder", Path(folder))
        Path(folder, "call").write_bytes(call)
        status = _run_child(folder, cleanup)
        if not Path(folder, "result").exists():
            how = (
                "was killed, perhaps for lack of RAM"
                if status == -9
                else f"ended with status {status}"
            )
            raise TfmemError(f"The isolated process {how}, and gave no result.")
        result, failure, where = pickle.loads(Path(folder, "result").read_bytes())
    if failure is not None:
        raise failure from _ChildTracebackError(where)
    return result  # type: ignore[no-any-return]


def _run_child(folder: str, cleanup: Cleanup) -> int:
    """Runs the child, passing its output on through Python so that a notebook shows it.

    The output goes by a file, as a pipe would stay open for as long as any helper that it starts.
    """
    output, line = Path(folder, "output"), [sys.executable, "-u", "-c", _CHILD]
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with (
        output.open("ab") as written,
        output.open("rb") as read,
        subprocess.Popen(line, stdin=subprocess.PIPE, stdout=written) as child,
    ):
        assert child.stdin
        try:
            cleanup.add("process", child.pid)
            with child.stdin:
                pickle.dump((sys.path, sys.argv, folder), child.stdin)
            while child.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(0.05)
                if text := decoder.decode(read.read()):
                    print(text, end="", flush=True)
            return child.returncode
        finally:
            child.kill()


def serve(folder: str) -> None:
    import cloudpickle

    outcome: tuple[Any, BaseException | None, str]
    try:
        function, arguments, options = pickle.loads(Path(folder, "call").read_bytes())
        outcome = function(*arguments, **options), None, ""
    except Exception as error:
        outcome = None, _portable(error), "\n" + traceback.format_exc()
    try:
        data = cloudpickle.dumps(outcome)
    except Exception as error:
        problem = TfmemError(
            f"Cannot send the result back: {first_line(error)}. Return plain data."
        )
        data = pickle.dumps((None, problem, ""))
    write_whole(Path(folder, "result"), data)
    timer = threading.Timer(_SECONDS_FOR_HELPERS, _leave_helpers)
    timer.daemon = True
    timer.start()


def _leave_helpers() -> None:
    """Ends the process if Python is only waiting for threads or processes that the call started."""
    import multiprocessing

    threads = set(threading.enumerate()) - {threading.main_thread()}
    if any(not each.daemon for each in threads) or multiprocessing.active_children():
        os._exit(0)


def _portable(error: Exception) -> Exception:
    import cloudpickle

    try:
        return pickle.loads(cloudpickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return TfmemError(f"The isolated call raised {type(error).__name__}: {error}")
