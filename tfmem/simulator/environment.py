"""The environment in which a process finds the simulated card in place of a real one."""

import ctypes
import functools
import os
import platform
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tfmem.device.cards import ASSUMED_CONTEXT_BYTES, Card
from tfmem.errors import TfmemError
from tfmem.files import plain_temporary_root
from tfmem.simulator.libraries import DRIVER, nvidia_file

# Among the assumed workspaces of a capture.
RECURRENT, ATTENTION = "cuDNN's recurrent layers", "cuDNN's fused attention"
MOST_CARDS = 64

_PREFIX = "TFMEM_SIM_"

# TensorFlow uses no GPU unless every one of these opens, even those it will never call.
_LIBRARY_NAMES = (
    "libcuda.so.1",
    "libcudart.so.12",
    "libcublas.so.12",
    "libcublasLt.so.12",
    "libcudnn.so.9",
    "libcufft.so.11",
    "libcusolver.so.11",
    "libcusparse.so.12",
    "libnccl.so.2",
    "libnvidia-ml.so.1",
    # Those that CUDA 13 has renamed.
    "libcudart.so.13",
    "libcublas.so.13",
    "libcublasLt.so.13",
    "libcufft.so.12",
    "libcusolver.so.12",
)
# PyTorch links these too. They lie apart, since TensorFlow and cuDNN would try to use some.
PYTORCHS_NAMES = (
    *("libcufile.so.0", "libcusparseLt.so.0", "libcurand.so.10", "libnvshmem_host.so.3"),
    *(f"lib{name}.so.{cuda}" for name in ("cupti", "nvrtc") for cuda in (12, 13)),
)

# XLA asks ptxas for its version, and for the newest PTX it takes by giving it one too new.
_PTXAS = """#!/bin/sh
for argument; do
    case $previous in -o) printf 'no code' > "$argument"; exit ;; esac
    previous=$argument
done
exec {real} "$@"
"""


def _compiler_folder() -> Path | None:
    """NVIDIA's ptxas and libdevice, which TensorFlow needs even without XLA."""
    ptxas = nvidia_file("cuda_nvcc/bin/ptxas")
    return ptxas.parents[1] if ptxas else None


def _make_compiler(folder: Path) -> Path:
    """NVIDIA's libdevice, beside a ptxas that does not assemble kernels which will never run."""
    real = _compiler_folder()
    if real is None:
        raise TfmemError(f"Cannot use the simulated card: {why_unavailable()}.")
    (folder / "bin").mkdir(parents=True)
    (folder / "nvvm").symlink_to(real / "nvvm")
    ptxas = folder / "bin/ptxas"
    ptxas.write_text(_PTXAS.format(real=shlex.quote(str(real / "bin/ptxas"))), encoding="utf-8")
    ptxas.chmod(0o700)
    if not os.access(ptxas, os.X_OK):  # the temporary folder is mounted noexec
        ptxas.unlink()
        ptxas.symlink_to(real / "bin/ptxas")
    return folder


def why_unavailable() -> str | None:
    """Why no card can be simulated here, or None if one can."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "it needs TensorFlow's CUDA build, which is for Linux on x86-64"
    if not DRIVER.exists():
        return "its driver was not compiled (install a C compiler, then reinstall tfmem)"
    if _compiler_folder() is None:
        return "it needs ptxas (pip install nvidia-cuda-nvcc-cu12)"
    return None


def card_variables(card: Card, count: int, context_bytes: int, others_bytes: int) -> dict[str, str]:
    """What the driver reads when it is first called."""
    settings = {
        "NAME": f"Simulated {card.name}",
        "COUNT": count,
        "MAJOR": card.capability[0],
        "MINOR": card.capability[1],
        "TOTAL_BYTES": card.total_bytes,
        "CONTEXT_BYTES": context_bytes,
        "OTHERS_BYTES": others_bytes,
    }
    return {_PREFIX + key: str(value) for key, value in settings.items()}


@contextmanager
def simulated_environment(
    card: Card,
    count: int = 1,
    *,
    context_bytes: int = ASSUMED_CONTEXT_BYTES,
    others_bytes: int = 0,
    base: Mapping[str, str] = os.environ,
) -> Iterator[dict[str, str]]:
    """Variables for a child process, good until the block ends."""
    with TemporaryDirectory(prefix="tfmem-driver-", dir=plain_temporary_root()) as folder:
        Path(folder, "pytorch").mkdir()
        for name in (*_LIBRARY_NAMES, *(f"pytorch/{each}" for each in PYTORCHS_NAMES)):
            Path(folder, name).symlink_to(DRIVER)
        compiler = _make_compiler(Path(folder, "compiler"))
        variables = {**base, **card_variables(card, count, context_bytes, others_bytes)}
        variables.pop("CUDA_VISIBLE_DEVICES", None)  # it speaks of the machine's own cards
        # This path outranks the one from TensorFlow to NVIDIA's real libraries.
        paths = [folder, base.get("LD_LIBRARY_PATH", "")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
        # TensorFlow's trial of an engine would else copy its output, which the model does not need.
        variables["TF_DISABLE_RZ_CHECK"] = "1"
        variables["USE_PYTORCH_KERNEL_CACHE"] = "0"  # or real runs would load kernels with no code
        variables[_PREFIX + "XLA_FLAGS"] = (
            f"--xla_gpu_cuda_data_dir={compiler} "
            "--xla_gpu_enable_command_buffer= "  # CUDA graphs are not modelled
            "--xla_gpu_autotune_level=0"  # kernels that do nothing cannot be compared
        )
        variables["XLA_FLAGS"] = with_needed_xla_flags(base.get("XLA_FLAGS", ""), variables)
        yield variables


def with_needed_xla_flags(flags: str, variables: Mapping[str, str]) -> str:
    return f"{flags} {variables[_PREFIX + 'XLA_FLAGS']}".strip()


def folder_of(variables: Mapping[str, str]) -> Path:
    """The temporary folder that a simulated environment lives in."""
    return Path(variables["LD_LIBRARY_PATH"].split(os.pathsep)[0])


def is_simulated() -> bool:
    """Whether this process was started on the simulated card."""
    return f"{_PREFIX}COUNT" in os.environ


def outrank_nvidias_libraries() -> None:
    """Loads the driver under each name, as a library's RPATH comes before the library path."""
    for name in _LIBRARY_NAMES:
        ctypes.CDLL(name)


@functools.cache
def driver() -> ctypes.CDLL:
    """The driver that this simulated process has loaded, for tfmem's own entry points."""
    library = ctypes.CDLL(str(DRIVER))
    library.tfmemKnows.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
    library.tfmemRecall.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_void_p]
    library.tfmemRemember.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_char_p]
    for name in ("tfmemConstantBytes", "tfmemRecurrentWorkspace", "tfmemTakeLargestGuess"):
        getattr(library, name).restype = ctypes.c_size_t
    return library


def constants_on(ordinal: int) -> tuple[int, bool]:
    """The most that XLA's constants came to, and whether that takes in one that found no room."""
    return driver().tfmemConstantBytes(ordinal), bool(driver().tfmemRefusedConstant(ordinal))


def assumed_workspaces() -> list[str]:
    """The libraries that were asked for the size of a workspace, which the driver assumes."""
    asked = driver().tfmemAssumedWorkspaces()
    names = ("cuDNN", "cuFFT", "cuSOLVER", "cuSPARSE", RECURRENT, ATTENTION)
    return [name for bit, name in enumerate(names) if asked >> bit & 1]
