"""What accounts for the difference between two peaks."""

from collections import Counter
from collections.abc import Sequence

from tfmem.analysis import groups
from tfmem.analysis.verdict import verdict_of
from tfmem.capture.records import Capture, Tensor
from tfmem.text import join_words
from tfmem.units import format_count, format_size

_LOGITS, _SCORES = "vocabulary logits", "attention scores"
_BY_BLOCK = {"attention": "other attention activations", "feed-forward": "feed-forward activations"}
_OTHER_ACTIVATIONS = "other activations and inputs"
WORTH_A_ROW = (_LOGITS, _SCORES, _BY_BLOCK["feed-forward"])  # beside the categories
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
    for tensor in groups.fullest_device(capture).tensors:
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


def explain_difference(captures: Sequence[Capture]) -> str:
    """Why the highest peak is above the lowest."""
    named = list(zip(distinct_titles(captures), captures, strict=True))
    opening, whole = "", []
    for title, capture in named:
        verdict = verdict_of(capture)
        if verdict.does_not_fit or verdict.has("script_failed", "ended_early"):
            how = "fit" if verdict.does_not_fit else "run to its end"
            opening += f"{title} did not {how}, so the full peak is unknown. "
        else:
            whole.append((title, capture))
    named = sorted(whole, key=lambda pair: groups.fullest_device(pair[1]).peak_bytes)
    if len(named) < 2:
        misfit = any(verdict_of(capture).does_not_fit for capture in captures)
        advice = "Compare them with a smaller batch or a larger card." if misfit else ""
        return (opening + advice).strip()

    (low_title, low), (high_title, high) = named[0], named[-1]
    high_parts, low_parts = drivers(high), drivers(low)
    gap = high_parts.total() - low_parts.total()
    changes = Counter(high_parts)
    changes.subtract(low_parts)
    ranked = changes.most_common()
    if gap <= high_parts.total() * _SAME:
        return opening + f"{high_title} and {low_title} peak within 2% of each other."

    text = f"{high_title} peaks {format_size(gap)} higher than {low_title}"
    fewer, more = high.model.parameters, low.model.parameters
    if fewer and more and fewer < more:
        text += f" though it has fewer parameters ({format_count(fewer)} to {format_count(more)})"
    causes = [(name, size) for name, size in ranked[:2] if size >= ranked[0][1] / 4]
    text += ": it spends " + join_words([f"{format_size(n)} more on {name}" for name, n in causes])
    saved_on, saved = ranked[-1]
    if -saved >= gap / 10:
        text += f", against {format_size(-saved)} less on {saved_on}"
    return f"{opening}{text}.{_root_cause(high, low, ranked[0][0])}"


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
