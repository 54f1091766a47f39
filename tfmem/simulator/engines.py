"""The workspaces of cuDNN's engines on a simulated card, if NVIDIA's cuDNN is there to ask."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfmem.device.cards import Card
from tfmem.simulator.libraries import nvidia_file

FOLDER_VARIABLE = "TFMEM_CUDNN_DIR"
_LIBRARY = "libcudnn_graph.so.9"
_TIMEOUT = 600  # seconds
OLDEST_CUDNN = (9, 19)  # that can be asked
_INSTALL = "pip install 'nvidia-cudnn-cu12>=9.19,<9.30', which is tfmem's extra [cudnn]"
# cuDNN 9.11 dropped Pascal and Volta, so an older one may be what a real card trains with.
_INSTALL_APART = (
    "run `pip install --no-deps --target DIR 'nvidia-cudnn-cu12>=9.19,<9.30'` and set "
    f"{FOLDER_VARIABLE}=DIR/nvidia/cudnn/lib. Unlike an upgrade of the extra [cudnn], that leaves "
    "alone the one that you train with"
)


class NoEnginesError(Exception):
    """Says why, and what to do about it."""


def find_cudnn(variables: Mapping[str, str] = os.environ) -> Path | None:
    folder = variables.get(FOLDER_VARIABLE)
    path = Path(folder, _LIBRARY) if folder else nvidia_file(f"cudnn/lib/{_LIBRARY}")
    return path if path and path.exists() else None


def ask_workspaces(
    graphs: Sequence[str], card: Card, variables: Mapping[str, str]
) -> tuple[str, list[list[int]]]:
    """cuDNN's version, and the sizes for each graph. `variables` are the simulated card's."""
    library = find_cudnn(variables)
    if library is None:
        raise NoEnginesError(f"NVIDIA's cuDNN is not installed. For it, {_INSTALL}.")
    question = {"library": str(library), "device": _describe(card), "graphs": list(graphs)}
    line = [sys.executable, "-I", "-S", str(Path(__file__).with_name("deviceless_cudnn.py"))]
    try:
        output = subprocess.run(
            line,
            input=json.dumps(question).encode(),
            env=variables,
            capture_output=True,
            timeout=_TIMEOUT,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        raise NoEnginesError(
            f"tfmem cannot drive the installed cuDNN. For one that it can, {_INSTALL_APART}."
        ) from None
    answer = json.loads(output.splitlines()[-1])
    version = f"{answer['version'] // 10000}.{answer['version'] // 100 % 100}"
    if not all(answer["workspaces"]):
        major, minor = card.capability
        raise NoEnginesError(
            f"cuDNN {version} names no engine for one of these convolutions on a card of compute "
            f"capability {major}.{minor}. A newer card, as with --card=t4, gives an idea of it."
        )
    return version, answer["workspaces"]


def _describe(card: Card) -> dict[str, Any]:
    """The card as cuDNN's deviceless mode takes it. Clocks, caches and the bus are a V100's."""
    major, minor = card.capability
    shared = {(7, 0): 96, (7, 5): 64, (8, 0): 163}.get(card.capability) or (
        48 if major < 7 else 227 if major in (9, 10) else 99
    )
    threads = 1024 if card.capability == (7, 5) else 1536 if shared == 99 else 2048
    return {
        "deviceName": card.name,
        "deviceVer": 100 * major + 10 * minor,
        "totalGlobalMem": card.total_bytes,
        "multiProcessorCount": card.multiprocessors,
        "maxSharedMemoryPerBlock": 48 * 1024,
        "maxSharedMemoryPerBlockOptin": shared * 1024,
        "reservedSharedMemoryPerBlock": 1024 if major >= 8 else 0,
        "maxThreadsPerSM": threads,
        "maxCtasPerSM": 32 if threads == 2048 else 16,
        "warpSize": 32,
        "maxThreadsPerBlock": 1024,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "maxRegistersPerSM": 65536,
        "regsPerBlock": 65536,
        "smClockRateKHz": 1_530_000,
        "memClockRateKHz": 877_000,
        "memoryBusWidth": 4096,
        "l2CacheSize": 6 * 2**20,
        "supportCoopLaunch": 1,
        "driverVer": 12090,
        **dict.fromkeys(
            ("oversizedSharedMemoryPerBlock", "pciDeviceId", "cudaDeviceId", "isTccDriver"), 0
        ),
    }
