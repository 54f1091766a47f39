"""A physical card beside its simulated twin, for a bug report and for scripts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tfmem.capture.records import Capture
from tfmem.device.cards import CONTEXT_VARIABLE
from tfmem.render.blocks import Block
from tfmem.units import MIB, format_mib
from tfmem.version import JSON_FORMAT


class Pair(NamedTuple):
    name: str
    physical: Capture
    simulated: Capture


class _Line(NamedTuple):
    figure: str
    measured_bytes: int | None
    simulated_bytes: int | None

    @property
    def difference(self) -> float | None:
        if not self.measured_bytes or self.simulated_bytes is None:
            return None
        return self.simulated_bytes / self.measured_bytes - 1


def _peak(capture: Capture) -> int | None:
    return None if capture.failure else capture.devices[0].requested_bytes


def _context(pairs: Sequence[Pair]) -> int | None:
    """The largest that was measured, as libraries are loaded when they are first needed."""
    return max(filter(None, (p.physical.devices[0].context_bytes for p in pairs)), default=None)


def _lines(pairs: Sequence[Pair]) -> Iterator[_Line]:
    real, twin = pairs[0].physical.devices[0], pairs[0].simulated.devices[0]
    yield _Line("context (the twin's is assumed)", _context(pairs), twin.context_bytes)
    yield _Line("greedy pool", real.greedy_pool_bytes, twin.greedy_pool_bytes)
    for name, physical, simulated in pairs:
        yield _Line(f"{name}: peak asked for", _peak(physical), _peak(simulated))
        if physical.backend == "jax" and physical.devices[0].steady_peak_bytes:
            steady = (capture.devices[0].steady_peak_bytes for capture in (physical, simulated))
            yield _Line(f"{name}: later steps, without autotuning", *steady)
        ranges = (capture.devices[0].peak_range for capture in (physical, simulated))
        yield _Line(f"{name}: top of the range", *(each.high if each else None for each in ranges))
        pools = (capture.devices[0].pool_bytes for capture in (physical, simulated))
        yield _Line(f"{name}: pool under growth", *pools)


def summarise(pairs: Sequence[Pair]) -> dict[str, Any]:
    return {
        "format": JSON_FORMAT,
        "card": pairs[0].physical.devices[0].name,
        "twin": pairs[0].simulated.devices[0].name,
        "versions": pairs[0].physical.versions,
        "context_bytes": _context(pairs),
        "figures": [{**line._asdict(), "difference": line.difference} for line in _lines(pairs)],
    }


def selfcheck_blocks(pairs: Sequence[Pair]) -> Iterator[Block]:
    first, context = pairs[0], _context(pairs)
    card, twin = first.physical.devices[0], first.simulated.devices[0]
    yield Block("answer", f"{card.name} against its simulated twin, --card={twin.name}")
    versions = ", ".join(f"{name} {number}" for name, number in first.physical.versions.items())
    what = (
        "Small models"
        if first.physical.backend != "tensorflow"
        else "ALBERT-base unless another model is named,"
    )
    yield Block("text", f"{what} on {versions}.")
    if card.others_bytes:
        held = format_mib(card.others_bytes)
        yield Block("text", f"Other processes held {held}, as they do on the twin.")
    rows = [["", "measured", "simulated", "difference"]]
    for line in _lines(pairs):
        difference = "unknown" if line.difference is None else f"{line.difference:+.1%}"
        rows.append([line.figure, *map(format_mib, line[1:]), difference])
    yield Block("table", rows=rows)
    for name, *captures in pairs:
        for capture, where in zip(captures, ("the card", "the twin"), strict=True):
            if capture.failure:
                yield Block("item", f"{name} did not fit on {where}.")
    if card.process_read_from == "card":
        yield Block("text", "NVML cannot see the process, so its use is the rise in the card's.")
    if context is None:
        yield Block(
            "text", "NVML can see neither the process nor its card: the context is unknown."
        )
    else:
        yield Block("text", "To simulate with the measured context in place of the assumed one:")
        yield Block("code", f"export {CONTEXT_VARIABLE}={-(-context // MIB)}MiB")
