"""Limits that a build can hold a peak to."""

from collections.abc import Iterator
from dataclasses import dataclass

from tfmem.analysis.groups import telling_device
from tfmem.analysis.verdict import verdict_of
from tfmem.capture.records import Capture
from tfmem.capture.verdicts import ReasonId
from tfmem.errors import UsageError
from tfmem.units import format_mib, parse_percentage, parse_size


@dataclass(frozen=True)
class Ceiling:
    bytes: int
    reason: str


@dataclass(frozen=True)
class Gate:
    ceilings: tuple[Ceiling, ...] = ()
    baseline: Capture | None = None
    excused: tuple[ReasonId, ...] = ()  # any other doubt fails it

    def breaches(self, capture: Capture) -> Iterator[str]:
        peak, verdict = telling_device(capture).peak_bytes, verdict_of(capture)
        passed = [each.reason for each in self.ceilings if peak > each.bytes]
        doubts = [each for each in verdict.reasons if each.id not in self.excused]
        if passed:
            yield f"{capture.title} peaks at {format_mib(peak)}, above {', and '.join(passed)}."
        elif self.ceilings and verdict.is_unknown and doubts:
            limit = self.ceilings[0].reason
            yield f"{capture.title} may peak above {limit}, as {doubts[0].clause}."


def fixed_ceiling(size: str) -> Ceiling:
    limit = parse_size(size, "fail_above")
    return Ceiling(limit, f"the limit of {format_mib(limit)}")


def growth_ceiling(baseline: Capture, growth: str) -> Ceiling:
    verdict = verdict_of(baseline)
    if verdict.gaps:
        raise UsageError(
            f"The baseline's peak is unknown, as {verdict.gaps[0].clause}. Use one that was "
            "measured whole."
        )
    if verdict.does_not_fit:
        raise UsageError("The baseline did not fit, so its peak is unknown. Use one that did.")
    peak = telling_device(baseline).peak_bytes
    share = parse_percentage(growth, "fail_growth")
    if share is not None:
        allowed = int(peak * share)
    else:
        allowed = 0 if growth.strip() == "0" else parse_size(growth, "fail_growth")
    return Ceiling(peak + allowed, f"the baseline's {format_mib(peak)} by more than {growth}")
