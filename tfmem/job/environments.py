"""Python environments: what one has installed, and which others are at hand.

`python` is the interpreter that --python gave, or None for the one that is running.
"""

import functools
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from tfmem.errors import UsageError

_OLDEST = [3, 10]
_QUESTION = "import json, sys; print('\\n' + json.dumps([sys.version_info[:2], sys.path]))"
_SECONDS_TO_ANSWER = 30
# What a worker needs beyond its framework. Each is pure Python, or is built for every version.
_LENT = ("psutil", "wrapt", "pynvml", "google.protobuf", "google._upb")
_ACTIVE = ("VIRTUAL_ENV", "CONDA_PREFIX")


def _interpreter_of(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def find_python(given: str | os.PathLike[str]) -> str:
    """The interpreter at a path, in an environment's folder, or of a name on the PATH."""
    path = os.path.expanduser(given)  # noqa: PTH111 (pathlib's raises on "~nobody")
    found = shutil.which(_interpreter_of(Path(path))) or shutil.which(path)
    # A link is not followed, since its place is what selects a virtual environment.
    python = os.path.abspath(found or path)  # noqa: PTH100
    search_path(python)
    return python


@functools.cache
def search_path(python: str | None) -> list[str]:
    if python in (None, sys.executable):
        return sys.path
    try:
        answer = subprocess.run(
            [str(python), "-c", _QUESTION],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS_TO_ANSWER,
            cwd=Path(__file__).parent,  # where no file of the user's is taken for a library
        )
        version, folders = json.loads(answer.stdout.splitlines()[-1])
        is_old = version < _OLDEST
    except (OSError, ValueError, TypeError, IndexError, subprocess.TimeoutExpired):
        raise UsageError(
            f"{python} is not a Python interpreter. Give --python an environment's folder or its "
            "python, as in --python=.venv/bin/python."
        ) from None
    if is_old:
        raise UsageError(
            f"{python} is Python {version[0]}.{version[1]}. Give an environment with 3.10 or newer."
        )
    return [folder for folder in folders if folder]


def installed(package: str, python: str | None = None) -> str | None:
    import importlib.metadata  # which would slow every command's start

    found = importlib.metadata.distributions(name=package, path=search_path(python))
    return next((each.version for each in found), None)


def pip_install(python: str | None, *requirements: str) -> str:
    return shlex.join([*([python, "-m"] if python else []), "pip", "install", *requirements])


def lent_packages() -> dict[str, str]:
    """The folder in which this environment has each package that a worker may have to borrow."""
    folders = {}
    for name in _LENT:
        if spec := importlib.util.find_spec(name):
            folder = Path([*(spec.submodule_search_locations or []), str(spec.origin)][0]).parent
            folders[name] = str(folder)
            if "." in name:
                folders[name.partition(".")[0]] = str(folder.parent)
    return folders


def other_environment(python: str | None, folders: Iterable[Path]) -> Path | None:
    """The interpreter of another environment, which is active or lies in one of these folders."""
    active = [Path(os.environ[name]) for name in _ACTIVE if os.environ.get(name)]
    beside = [mark.parent for folder in folders for mark in sorted(folder.glob("*/pyvenv.cfg"))]
    used = Path(python).parents[1] if python else Path(sys.prefix)
    others = (each for each in [*active, *beside] if each.resolve() != used.resolve())
    return next((path for path in map(_interpreter_of, others) if path.exists()), None)
