"""Sizes and counts, as people write and read them."""

import math
import re

from tfmem.errors import UsageError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
LARGEST_SIZE = 16 * TIB

# Cards are sold in "GB" and TensorFlow logs "MB", and both mean the binary unit.
_UNITS = {"": MIB, "b": 1} | {
    prefix + suffix: size
    for prefix, size in {"k": KIB, "m": MIB, "g": GIB, "t": TIB}.items()
    for suffix in ("", "b", "ib")
}
_SIZE = re.compile(r"([-+]?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?)\s*([a-z]*)")


def parse_size(value: str | float, name: str) -> int:
    """Bytes from a size such as "4GiB". A bare number is in MiB, as TensorFlow's limit is."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if not match or not any(map(str.isdigit, match[1])) or match[2] not in _UNITS:
        raise UsageError(f"{name} cannot be {value!r}. Write a size such as 1024 (MiB) or 4GiB.")
    size = float(match[1].replace(",", "")) * _UNITS[match[2]]
    if not 1 <= size <= LARGEST_SIZE:
        hint = "" if match[2] else " A bare number is in MiB."
        raise UsageError(f"{name} must be above 0 and at most 16 TiB, not {value}.{hint}")
    return int(size)


def parse_percentage(value: object, name: str) -> float | None:
    """The fraction that a text such as "50%" stands for, or None if it is no percentage."""
    text = str(value).strip()
    if not text.endswith("%"):
        return None
    try:
        fraction = float(text[:-1]) / 100
    except ValueError:
        fraction = math.nan
    if not 0 <= fraction < math.inf:
        raise UsageError(f"{name} cannot be {value!r}. Write a percentage such as 50%.")
    return fraction


def format_size(size: float | None) -> str:
    """A size for a sentence, to about three figures."""
    if size is None:
        return "unknown"
    if abs(size) >= GIB:
        return f"{size / GIB:,.1f} GiB"
    if abs(size) >= 10 * MIB:
        return f"{size / MIB:,.0f} MiB"
    if abs(size) >= MIB:
        return f"{size / MIB:.1f} MiB"
    return f"{size / KIB:,.0f} KiB" if abs(size) >= KIB else f"{size:.0f} B"


def format_mib(size: float | None) -> str:
    """A size for a table, in nvidia-smi's unit. What is not nothing never reads as 0."""
    if size is None:
        return "unknown"
    if size == 0 or abs(size) >= 10 * MIB:
        return f"{size / MIB:,.0f} MiB"
    return f"{size / MIB:.1f} MiB" if abs(size) >= MIB / 10 else "<0.1 MiB"


def format_beside(size: float, whole: float) -> str:
    """A part, in the unit that its whole has in a sentence."""
    if whole < GIB:
        return format_mib(size) if whole >= MIB else format_size(size)
    small = "<0.1 GiB" if size > 0 else "-0.1 GiB"
    return f"{size / GIB:,.1f} GiB" if abs(size) >= GIB / 20 or not size else small


def format_share(part: float, whole: float) -> str:
    share = part / whole if whole else 0.0
    if 0.995 <= share < 1:
        return ">99%"
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def format_count(count: int) -> str:
    if count >= 10**9:
        return f"{count / 10**9:.1f} B"
    if count >= 10**8:
        return f"{count / 10**6:.0f} M"
    return f"{count / 10**6:.1f} M" if count >= 10**6 else f"{count:,}"
