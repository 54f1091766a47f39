"""Keeps the settings that measuring needs, whatever a script does to its environment."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import platform
import sys
import traceback
from pathlib import Path
from typing import Any

from tfmem.capture.layout import LOG_FILE
from tfmem.job.protocol import LOG_SETTINGS
from tfmem.simulator.environment import with_needed_xla_flags
from tfmem.worker.patches import after_import

_LONGEST_TMPDIR = 72  # with the names that multiprocessing adds, of the 107 that a socket may have


def send_native_stderr_to(log: Path) -> int:
    """Sends what TensorFlow's C++ writes to the log, and returns the log's descriptor.

    What Python and the script's children write still reaches the user.
    """
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    if platform.libc_ver()[0] != "glibc":  # whose stderr alone is a variable
        sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115, PTH123
        os.dup2(descriptor, 2)
        return descriptor
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fdopen(descriptor, b"a"))
    libc.setbuf(stream, None)
    ctypes.c_void_p.in_dll(libc, "stderr").value = stream.value
    return descriptor


def log_for_the_post_mortem(folder: Path, error: BaseException | None) -> None:
    """Adds a script's traceback to the log, which is all that `explain` reads."""
    if error is not None:
        with (folder / LOG_FILE).open("a", errors="replace") as log:
            log.writelines(traceback.format_exception(error))


class _LogSettings:
    """An import finder that only turns on TensorFlow's log, which many scripts silence."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name.startswith("tensorflow.python"):
            for variable, value in LOG_SETTINGS.items():
                os.putenv(variable, value)


def keep_tensorflows_log() -> None:
    """Sets the log's variables only while TensorFlow loads, so that no child inherits them."""
    finder = _LogSettings()

    def restore(_: Any) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(finder)
        for variable in LOG_SETTINGS:
            restore_variable(variable)

    sys.meta_path.insert(0, finder)
    after_import("tensorflow", restore)


def restore_variable(name: str) -> None:
    """Gives the C library the value that Python has for a variable."""
    if name in os.environ:
        os.putenv(name, os.environ[name])
    else:
        os.unsetenv(name)


def keep_xla_flags() -> None:
    """Adds the simulated card's flags to any XLA_FLAGS that the script sets."""
    put, unset, started_with = os.putenv, os.unsetenv, dict(os.environ)

    def putenv(name: Any, value: Any) -> None:
        if os.fsdecode(name) == "XLA_FLAGS":
            value = with_needed_xla_flags(os.fsdecode(value), started_with)
        put(name, value)

    def unsetenv(name: Any) -> None:
        if os.fsdecode(name) == "XLA_FLAGS":
            putenv(name, "")
        else:
            unset(name)

    os.putenv, os.unsetenv = putenv, unsetenv


def in_cluster() -> bool:
    """Whether the script is one of several workers, which all have to take the same steps."""
    return "TF_CONFIG" in os.environ


class Loading:
    """An import finder that only notices TensorFlow loading, to make that quick."""

    def __init__(self) -> None:
        self.is_plain = True  # whether the script had set nothing that could change how it loads
        self._variables, self._has_begun, self._collected = dict(os.environ), False, False
        sys.meta_path.insert(0, self)
        after_import("tensorflow", self._end)

    def find_spec(self, name: str, *_: Any) -> None:
        if name in ("tensorflow", "keras", "tf_keras") and not self._has_begun:
            self._has_begun = True
            changed = set(os.environ.items()) ^ set(self._variables.items())
            changed.discard(("KERAS_BACKEND", "tensorflow"))
            self.is_plain = all(variable in LOG_SETTINGS for variable, _ in changed)
        if name.startswith("tensorflow.python") and gc.isenabled():
            gc.disable()  # as nearly all that it makes is kept
            self._collected = True

    def _end(self, _: Any) -> None:
        sys.meta_path.remove(self)
        if self._collected:
            gc.enable()


def shorten_socket_paths() -> None:
    """The shield has lengthened TMPDIR, in which a DataLoader's workers would then fail to bind."""
    if len(folder := os.environ.get("TMPDIR", "")) > _LONGEST_TMPDIR:
        short = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"
        multiprocessing.current_process()._config["tempdir"] = short  # type: ignore[attr-defined]
