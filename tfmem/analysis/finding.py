"""One sentence worth telling about a capture."""

from dataclasses import dataclass

from tfmem.units import MIB

LEAST_AT_STAKE = 16 * MIB


@dataclass(frozen=True)
class Finding:
    id: str
    text: str
    weight: float  # the bytes at stake; what makes the other figures doubtful is infinite
