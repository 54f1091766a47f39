"""Importing a CUDA build of PyTorch in a process that has the simulated card."""

import ctypes
import importlib.machinery
import os
import re
import sys
from pathlib import Path
from typing import Any

from tfmem.simulator.environment import PYTORCHS_NAMES, driver, outrank_nvidias_libraries

# Those that call NVIDIA's libraries. It loads the last two only when they are wanted.
_LIBRARIES = (
    "torch_cuda",
    "c10_cuda",
    "torch_cpu",
    "torch_python",
    "torch_nvshmem",
    "torch_cuda_linalg",
)
_ASYNCHRONOUS = re.compile(r"backend *: *(cudaMallocAsync)")

asked_allocator: str | None = None  # in place of its own, which alone keeps a history


class _Loader:
    """An import finder that only loads PyTorch's libraries, before Python would."""

    def find_spec(self, name: str, *_: Any) -> None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        folder = Path(spec.origin).parent if spec and spec.origin else None
        if folder and (folder / "lib/libtorch_cuda.so").exists() and name not in sys.modules:
            _load(folder)


def _load(folder: Path) -> None:
    global asked_allocator
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if found := _ASYNCHRONOUS.search(os.environ.get(name, "")):
            asked_allocator = found[1]
            os.environ[name] = _ASYNCHRONOUS.sub("backend:native", found.string)
    os.environ.pop("PYTORCH_NO_CUDA_MEMORY_CACHING", None)  # under which it counts nothing
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # as other processes could not import it
    outrank_nvidias_libraries()
    load = driver().tfmemLoadLazily
    load.restype = ctypes.c_char_p
    own = (folder / f"lib/lib{name}.so" for name in _LIBRARIES)
    for path in (*PYTORCHS_NAMES, *map(str, filter(Path.exists, own))):
        if error := load(os.fsencode(path)):
            raise ImportError(f"The simulated card cannot load this PyTorch: {os.fsdecode(error)}")
    built_for = re.search(r"cuda\b.*'(\d+)\.(\d+)", (folder / "version.py").read_text("utf-8"))
    if built_for:
        driver().tfmemPoseAs(1000 * int(built_for[1]) + 10 * int(built_for[2]), 0)


def load_with_its_import() -> None:
    sys.meta_path.insert(0, _Loader())
