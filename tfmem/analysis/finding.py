"""One sentence worth telling about a capture."""

from dataclasses import dataclass

from tfmem.capture.records import Device
from tfmem.units import MIB, format_share, format_size

LEAST_AT_STAKE = 16 * MIB
LEAST_OVERHEAD = 128 * MIB  # of the allocator or of autotuning, as less is lost beside the context


@dataclass(frozen=True)
class Finding:
    id: str
    text: str
    weight: float  # the bytes that its fix would save; what puts the figures in doubt is infinite


def of_peak(size: int, device: Device) -> str:
    return f"{format_size(size)} ({format_share(size, device.peak_bytes)} of the peak)"
