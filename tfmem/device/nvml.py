"""What nvidia-smi would show, read through NVML. What it cannot see is None, never 0."""

import functools
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, cast

import pynvml

from tfmem.device import cuda
from tfmem.device.cards import name_of_card

_T = TypeVar("_T")
NO_DRIVER = "NVIDIA's driver is missing or lists none"
_MISMATCH = (
    "NVIDIA's kernel driver and its libraries are of different versions, as after an upgrade. "
    "Reboot, or reload the nvidia kernel modules"
)
_used_at_start: dict[int, int | None] = {}  # by ordinal, from before this process opened a card


class Memory(NamedTuple):
    """As nvidia-smi shows it: the driver's reserve is neither used nor free."""

    total: int
    used: int
    free: int
    reserved: int | None  # an old driver counts it as used


@functools.cache
def _start_error() -> Exception | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return cast(Exception, error)
    return None


def why_no_cards() -> str:
    code = getattr(_start_error(), "value", None)
    if code == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return _MISMATCH
    if code == pynvml.NVML_ERROR_NO_PERMISSION:
        return "this user may not open NVIDIA's driver (see the permissions of /dev/nvidia*)"
    return NO_DRIVER


def ask(function: Callable[..., _T], *arguments: object) -> _T | None:
    try:
        return None if _start_error() else function(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # the second, on an old driver
        return None


def memory_of(card: Any) -> Memory | None:
    found = ask(pynvml.nvmlDeviceGetMemoryInfo, card, pynvml.nvmlMemory_v2)
    found = found or ask(pynvml.nvmlDeviceGetMemoryInfo, card)
    if found is None:
        return None
    return Memory(found.total, found.used, found.free, getattr(found, "reserved", None))


def first_card() -> str | None:
    """The machine's own card as --card would name it, if it can be simulated."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0].strip()
    card = ask(pynvml.nvmlDeviceGetHandleByIndex, int(chosen[:4]) if chosen.isdecimal() else 0)
    memory = memory_of(card) if card else None
    capability = memory and ask(pynvml.nvmlDeviceGetCudaComputeCapability, card)
    if not memory or not capability or capability[0] < 6:
        return None
    size = memory.total - (memory.reserved or 0)
    return name_of_card(ask(pynvml.nvmlDeviceGetName, card) or "", size, tuple(capability))


def card_count() -> int | None:
    """How many cards the machine has, or None where there is no driver to ask."""
    return ask(pynvml.nvmlDeviceGetCount)


def processes_on_cards() -> set[int]:
    cards = (ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(card_count() or 0))
    lists = (ask(pynvml.nvmlDeviceGetComputeRunningProcesses, card) for card in cards if card)
    return {process.pid for listed in lists for process in listed or []}


class ProcessMeter:
    """This process's use of one card. `opened` says that a framework has the card already."""

    def __init__(self, ordinal: int, opened: bool = False) -> None:
        self.ordinal = ordinal
        # NVML ignores CUDA_VISIBLE_DEVICES, so the card is found by its place on the bus.
        address = cuda.pci_address(ordinal)
        self._card: Any = address and ask(pynvml.nvmlDeviceGetHandleByPciBusId, address)
        if not opened:
            _used_at_start[ordinal] = self.used()
        self._used_before = _used_at_start.get(ordinal)
        # A container's process may be listed under its host's id, and look like another.
        is_told_apart = not opened or self._held_by(lambda pid: pid == os.getpid())
        listed = self._held_by(lambda pid: pid != os.getpid()) if is_told_apart else None
        self.held_by_others = listed or self._used_before or None

    def used(self) -> int | None:
        """Of the whole card."""
        memory = memory_of(self._card) if self._card else None
        return memory.used if memory else None

    def _held_by(self, wanted: Callable[[int], bool]) -> int | None:
        listed = self._card and ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._card)
        sizes = [process.usedGpuMemory for process in listed or [] if wanted(process.pid)]
        return sum(sizes) if sizes and None not in sizes else None

    def read(self) -> tuple[int | None, Literal["process", "card"] | None]:
        """The bytes held, and whether NVML said so of the process or of the whole card.

        In a container, on Colab and under WSL the process is not listed by its id. The rise in the
        card's use then stands in, which is right unless another process changed meanwhile.
        """
        own = self._held_by(lambda pid: pid == os.getpid())
        if own is not None:
            return own, "process"
        used = self.used()
        if used is None or self._used_before is None or used <= self._used_before:
            return None, None
        return used - self._used_before, "card"
