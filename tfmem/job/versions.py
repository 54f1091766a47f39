"""The versions of TensorFlow and its companions: which work, and which are in use."""

import functools
import platform
import re
import sys
import traceback
from pathlib import Path

from tfmem.capture.workload import FRAMEWORKS
from tfmem.errors import BugError, TfmemError, UsageError
from tfmem.job.environments import installed, pip_install, search_path
from tfmem.text import first_line
from tfmem.version import __version__

TESTED_TENSORFLOW = ((2, 19), (2, 22))
# TensorFlow keeps each Python number that it converts, and from this version on only 1,024 of them.
BOUNDS_ITS_NUMBERS = (2, 22)
HUB_INSTALL = "in tfmem's checkout, run: pip install '.[hub]'"

_OLDEST_JAX, _OLDEST_TORCH = (0, 7), (2, 6)
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tf-nightly", "tensorflow-aarch64")


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def tensorflow_in(python: str | None) -> str | None:
    return next(filter(None, (installed(name, python) for name in _TENSORFLOWS)), None)


def require_tensorflow(python: str | None) -> None:
    """That of tfmem's own environment was checked as it was installed."""
    if python and release(found := tensorflow_in(python) or "") < TESTED_TENSORFLOW[0]:
        has = f"TensorFlow {found}" if found else "no TensorFlow"
        raise UsageError(
            f"The environment of {python} has {has}, and this needs 2.19 or newer. Give another "
            f"to --python, or run: {pip_install(python, 'tensorflow>=2.19')}"
        )


def require_tf_models(python: str | None) -> None:
    version = installed("transformers", python)
    if version is None or release(version) >= (5,):
        problem = f"{version} has no TensorFlow models" if version else "is not installed"
        fix = "Leave out --python to use tfmem's own, or run" if python else "Run"
        raise TfmemError(f"transformers {problem}. {fix}: {pip_install(python, 'transformers<5')}")


def require_keras_hub(model: str, python: str | None = None) -> None:
    hub, keras = installed("keras-hub", python), installed("keras", python) or ""
    if hub is None and python:
        raise TfmemError(f"{model} needs KerasHub. Run: {pip_install(python, 'keras-hub')}")
    if hub is None:
        raise TfmemError(f"{model} needs KerasHub, the extra [hub]: {HUB_INSTALL}")
    if release(hub) <= (0, 32) and release(keras) >= (3, 16):
        raise TfmemError(
            f"{model} needs KerasHub, and its {hub} cannot be imported beside Keras {keras}. "
            f"Run: {pip_install(python, 'keras<3.16')}"
        )


@functools.cache
def what_jax_lacks(python: str | None) -> str | None:
    """What to install so that JAX can be measured, if anything."""
    jax = installed("jax", python)
    if not jax and not python:
        return "the extra [jax]: in tfmem's checkout, run: pip install '.[jax]'"
    if not jax or release(jax) < _OLDEST_JAX:
        wanted = pip_install(python, "jax>=0.7", "jax-cuda12-plugin>=0.7")
        return f"JAX 0.7 or newer, and there is {jax or 'none'}. Run: {wanted}"
    if not any(installed(f"jax-cuda{each}-pjrt", python) for each in (12, 13)):
        wanted = pip_install(python, f"jax-cuda12-plugin=={installed('jaxlib', python) or jax}")
        return f"JAX's plugin for NVIDIA's cards, which needs no GPU. Run: {wanted}"
    return None


@functools.cache
def what_torch_lacks(python: str | None) -> str | None:
    """What to install so that PyTorch can be measured, if anything."""
    torch = installed("torch", python)
    if not torch and not python:
        return "the extra [torch]: in tfmem's checkout, run: pip install '.[torch]'"
    is_cudas = any(
        Path(each, "torch/lib/libtorch_cuda.so").exists() for each in search_path(python)
    )
    if not torch or release(torch) < _OLDEST_TORCH or not is_cudas:
        wanted = pip_install(python, "--force-reinstall", "torch>=2.6")
        return (
            f"a CUDA build of PyTorch 2.6 or newer, and there is {torch or 'none'}. Run: {wanted}"
        )
    return None


def what_is_lacking(backend: str, python: str | None) -> str | None:
    asks = {"jax": what_jax_lacks, "torch": what_torch_lacks}
    return asks[backend](python) if backend in asks else None


def has_jax(python: str | None = None) -> bool:
    return what_jax_lacks(python) is None


def require_backend(name: str, python: str | None = None) -> None:
    if name == "tensorflow":
        require_tensorflow(python)
    elif lack := what_is_lacking(name, python):
        raise TfmemError(f"To measure on {FRAMEWORKS[name]}, tfmem needs {lack}")


def require_tf_keras(python: str | None) -> None:
    tensorflow, found = installed("tensorflow", python), installed("tf-keras", python)
    if tensorflow and (wanted := release(tensorflow)) != release(found or ""):
        raise TfmemError(
            f"This model needs a tf-keras that matches TensorFlow {tensorflow}, and has "
            f"{found or 'none'}. Run: {pip_install(python, f'tf-keras=={wanted[0]}.{wanted[1]}.*')}"
        )


def untested_tensorflow(version: str | None) -> str | None:
    """A warning, if this version is outside the tested range."""
    oldest, newest = TESTED_TENSORFLOW
    if oldest <= release(version := version or "this build") <= newest:
        return None
    tested = " to ".join(f"{major}.{minor}" for major, minor in TESTED_TENSORFLOW)
    return f"tfmem is tested on TensorFlow {tested}, not {version}. Check with --device=cpu."


def versions_in_use(backend: str) -> dict[str, str]:
    used: list[str] = [
        name
        for name in ("tensorflow", "tf_keras", "transformers", "keras_hub")
        if sys.modules.get(name)
    ]
    if backend != "tensorflow":
        used.append(backend)
    if "keras" in sys.modules and ("tf_keras" not in used or "keras_hub" in used):
        used.append("keras")
    return {
        "tfmem": __version__,
        **{name.replace("_", "-"): str(sys.modules[name].__version__) for name in used},
        "python": platform.python_version(),
    }


def bug_report(error: Exception, log: Path, python: str | None = None) -> TfmemError:
    """Adds an error of tfmem's own to a log, and returns what to tell the user."""
    with log.open("a", errors="replace") as file:
        file.writelines(traceback.format_exception(error))
    cause = error if isinstance(error, BugError) else f"{type(error).__name__}: {first_line(error)}"
    packages = ("tensorflow", "keras", "tf-keras", "transformers", "jax", "torch")
    versions = ", ".join(f"{name} {installed(name, python) or 'none'}" for name in packages)
    return TfmemError(
        f"This is a problem in tfmem, not in your model or script: {str(cause).rstrip('.')}. "
        f"Please report it, with the versions (tfmem {__version__}, {versions}, Python "
        f"{python or platform.python_version()}) and the log: {log}"
    )
