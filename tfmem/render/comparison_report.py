"""Several captures together: what each needs, and where the difference lies."""

from collections.abc import Iterator, Sequence

from tfmem.analysis import comparison, groups
from tfmem.analysis.verdict import is_need_whole, verdict_of
from tfmem.capture.records import CATEGORIES, Capture
from tfmem.render import wording
from tfmem.render.blocks import Block
from tfmem.units import format_count, format_mib


def comparison_blocks(captures: Sequence[Capture]) -> Iterator[Block]:
    titles = comparison.distinct_titles(captures)
    yield Block("answer", comparison.explain_difference(captures))
    versions = {wording.measured_on(each.versions).removeprefix("; "): 0 for each in captures}
    cards = {f"{wording.provenance(e)}, {groups.fullest_device(e).name}": 0 for e in captures}
    yield Block("note", f"({'; '.join(filter(None, [*cards, *versions]))})")
    rows = [["", "verdict", "parameters", "peak"]]
    for title, capture in zip(titles, captures, strict=True):
        count, word = capture.model.parameters, verdict_of(capture).word.replace("_", " ")
        rows.append([title, word, format_count(count) if count else "unknown", _need(capture)])
    yield Block("table", rows=rows, names=2)
    for title, verdict in zip(titles, map(verdict_of, captures), strict=True):
        if verdict.is_unknown and not verdict.has("foreign_trace"):
            yield Block("item", f"It is unknown whether {title} fits: {wording.doubts(verdict)}")
    if found := comparison.difference(captures):
        high, low = map(sum, zip(*found.parts.values(), (0, 0), strict=True))
        rows = [["", "the higher", "the lower", "difference"]]
        for name, (more, less) in (found.parts | {"in all": (high, low)}).items():
            rows.append([name, f"{more:,}", f"{less:,}", f"{more - less:+,}"])
        yield Block("heading", f"{titles[found.high]} against {titles[found.low]}, in MiB")
        yield Block("table", rows=rows)


def _need(capture: Capture) -> str:
    least = "" if is_need_whole(capture) else "at least "
    return least + format_mib(groups.telling_device(capture).peak_bytes)


def side_by_side(captures: Sequence[Capture]) -> Iterator[Block]:
    peaks = [groups.telling_device(capture).peak for capture in captures]
    rows = [["", *comparison.distinct_titles(captures)]]
    rows.append(["figures are", *map(wording.provenance, captures)])
    for category in CATEGORIES:
        if any(peak[category] for peak in peaks):
            rows.append([category, *(format_mib(peak[category]) for peak in peaks)])
    rows.append(["peak", *map(_need, captures)])
    yield from (Block("heading", "Side by side, at the peak"), Block("table", rows=rows))
