"""How a run stands against a gate and its baseline, with the lines whose memory grew."""

from collections.abc import Iterator

from tfmem.analysis.gate import Gate
from tfmem.analysis.groups import telling_device
from tfmem.analysis.line_changes import Change, largest_rises
from tfmem.analysis.verdict import verdict_of
from tfmem.capture.records import Capture
from tfmem.render.blocks import Block
from tfmem.render.source_lines import quoted
from tfmem.render.wording import measured_on, provenance
from tfmem.text import join_words, tail
from tfmem.units import format_mib

_MOST_NAMED = 4


def complaint(gate: Gate, capture: Capture) -> str | None:
    """One line for stderr, if the gate has failed."""
    if not (breaches := list(gate.breaches(capture))):
        return None
    rises = [
        f"{_named(capture, each)[0]} ({format_mib(each.now - each.before)})"
        for each in _rises(gate, capture)
    ]
    lead = "It grew at" if gate.baseline else "Its largest parts come from"
    return " ".join([*breaches, *([f"{lead} {join_words(rises)}."] if rises else [])])


def gate_blocks(gate: Gate, capture: Capture) -> Iterator[Block]:
    breaches = " ".join(gate.breaches(capture))
    if breaches or (gate.ceilings and verdict_of(capture).does_not_fit):
        why = breaches or f"{capture.title} does not fit."
        yield Block("answer", f"The gate failed: {why}")
    elif gate.ceilings:
        yield Block("answer", "The gate passed.")
    if (baseline := gate.baseline) is None:
        return
    now, before = (telling_device(each).peak_bytes for each in (capture, baseline))
    changes = [*_rises(gate, capture), Change("the peak", before, now)]
    rows = [
        [*_named(capture, each), format_mib(each.before), format_mib(each.now)] for each in changes
    ]
    yield Block("heading", "Against the baseline", tag=provenance(capture))
    yield Block("table", rows=[["", "", "before", "now"], *rows], names=2)
    if (setup := _setup(baseline)) != _setup(capture):
        yield Block("note", f"The baseline's setup was another, which can move a peak: {setup}.")


def _rises(gate: Gate, capture: Capture) -> list[Change]:
    """There are none to blame where the peak as a whole has not risen."""
    before = telling_device(gate.baseline).peak_bytes if gate.baseline else 0
    has_risen = telling_device(capture).peak_bytes > before
    return largest_rises(capture, gate.baseline)[:_MOST_NAMED] if has_risen else []


def _named(capture: Capture, change: Change) -> tuple[str, str]:
    if isinstance(change.place, str):
        return tail(change.place, 50), ""
    return quoted(capture, [change.place], beside=26)[0]


def _setup(capture: Capture) -> str:
    return f"{telling_device(capture).name}, {provenance(capture)}{measured_on(capture.versions)}"
