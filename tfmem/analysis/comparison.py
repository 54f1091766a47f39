"""What accounts for the difference between two peaks."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tfmem.analysis import groups
from tfmem.analysis.verdict import is_need_whole, verdict_of
from tfmem.capture.records import Capture, Tensor
from tfmem.text import join_words
from tfmem.units import MIB, format_count

_LOGITS, _SCORES = "vocabulary logits", "attention scores"
_BY_BLOCK = {"attention": "other attention activations", "feed-forward": "feed-forward activations"}
_OTHER_ACTIVATIONS = "other activations and inputs"
_SAME = 0.02  # peaks vary by this much from run to run


def _driver(capture: Capture, tensor: Tensor) -> str:
    if tensor.category in groups.FIXED:
        return "weights, gradients and optimizer state"
    if groups.is_logits(capture, tensor):
        return _LOGITS
    if groups.is_attention_scores(capture, tensor):
        return _SCORES
    if tensor.category == "activations" and tensor.block in _BY_BLOCK:
        return _BY_BLOCK[tensor.block]
    if tensor.category == "unattributed":
        return "unattributed memory"
    return "temporaries" if tensor.category == "temporaries" else _OTHER_ACTIVATIONS


def drivers(capture: Capture) -> Counter[str]:
    """The peak, divided by what each part grows with."""
    sizes = Counter[str]()
    for tensor in groups.telling_device(capture).tensors:
        sizes[_driver(capture, tensor)] += tensor.bytes
    return sizes


def distinct_titles(captures: Sequence[Capture]) -> list[str]:
    """Titles that tell the captures apart, by what differs in their workloads if need be."""
    titles = [capture.title for capture in captures]
    if len(set(titles)) == len(titles):
        return titles
    workloads = [capture.workload for capture in captures]
    fields = workloads[0].__struct_fields__ if workloads[0] and all(workloads) else ()
    differing = [
        name
        for name in fields
        if name != "model" and len({repr(getattr(each, name)) for each in workloads}) > 1
    ][:2]
    titles = [
        f"{title} ({', '.join(f'{name} {getattr(workload, name)}' for name in differing)})"
        for title, workload in zip(titles, workloads, strict=True)
    ]
    if differing and len(set(titles)) == len(titles):
        return titles
    return [f"{capture.title} (run {number})" for number, capture in enumerate(captures, 1)]


class Difference(NamedTuple):
    """Between the highest need and the lowest, in whole MiB, so that its parts add up as shown."""

    high: int  # the place of each among the captures
    low: int
    parts: dict[str, tuple[int, int]]  # of the high one and the low one, the largest rise first

    @property
    def changes(self) -> dict[str, int]:
        return {name: high - low for name, (high, low) in self.parts.items()}


def _in_whole_mib(parts: Counter[str]) -> Counter[str]:
    """The largest part takes what rounding the others leaves over."""
    rounded = Counter({name: round(size / MIB) for name, size in parts.items()})
    for name, _ in parts.most_common(1):
        rounded[name] += round(parts.total() / MIB) - rounded.total()
    return rounded


def _can_be_compared(capture: Capture) -> bool:
    verdict = verdict_of(capture)
    if verdict.does_not_fit:
        return is_need_whole(capture)
    return not verdict.has("script_failed", "ended_early")


def difference(captures: Sequence[Capture]) -> Difference | None:
    whole = [place for place, capture in enumerate(captures) if _can_be_compared(capture)]
    if len(whole) < 2:
        return None
    low, *_, high = sorted(whole, key=lambda n: groups.telling_device(captures[n]).peak_bytes)
    more, less = (_in_whole_mib(drivers(captures[place])) for place in (high, low))
    names = sorted(more + less, key=lambda name: less[name] - more[name])
    return Difference(high, low, {name: (more[name], less[name]) for name in names})


def explain_difference(captures: Sequence[Capture]) -> str:
    """Why the highest need is above the lowest."""
    titles, found, opening = distinct_titles(captures), difference(captures), ""
    for title, capture in zip(titles, captures, strict=True):
        if not _can_be_compared(capture):
            how = "fit" if verdict_of(capture).does_not_fit else "run to its end"
            opening += f"{title} did not {how}, so the full peak is unknown. "
    if not found:
        misfit = any(verdict_of(capture).does_not_fit for capture in captures)
        advice = "Compare them with a smaller batch or a larger card." if misfit else ""
        return (opening + advice).strip()

    high, low, changes = captures[found.high], captures[found.low], found.changes
    peaks, gap = [groups.telling_device(e).peak_bytes for e in (high, low)], sum(changes.values())
    if peaks[0] - peaks[1] <= peaks[0] * _SAME or not gap:
        within = "1 MiB" if peaks[0] - peaks[1] > peaks[0] * _SAME else "2%"
        pair = f"{titles[found.high]} and {titles[found.low]}"
        return f"{opening}{pair} peak within {within} of each other."
    text = f"{titles[found.high]} peaks {gap:,} MiB higher than {titles[found.low]}"
    fewer, more = high.model.parameters, low.model.parameters
    if fewer and more and fewer < more:
        text += f" though it has fewer parameters ({format_count(fewer)} to {format_count(more)})"
    ranked = list(changes.items())
    named = {name: size for name, size in ranked[:2] if size >= ranked[0][1] / 4}
    named |= {name: size for name, size in ranked[-1:] if -size >= gap / 10}
    named["the rest"] = gap - sum(named.values())
    reasons = [
        f"{abs(size):,} MiB {'more' if size > 0 else 'less'} on {name}"
        for name, size in named.items()
        if size
    ]
    return (
        f"{opening}{text}: it spends {join_words(reasons)}.{_root_cause(high, low, ranked[0][0])}"
    )


def _root_cause(high: Capture, low: Capture, driver: str) -> str:
    if driver not in (*_BY_BLOCK.values(), _OTHER_ACTIVATIONS):
        return ""
    clauses = []
    wide, narrow = high.model.hidden_size, low.model.hidden_size
    if wide and narrow and wide > narrow:
        clauses.append(f"its layers are wider ({wide:,} to {narrow:,})")
    if high.model.shared_layers and not low.model.shared_layers:
        clauses.append("sharing a layer saves its weights but not its activations")
    return f" That is because {', and '.join(clauses)}." if clauses else ""
