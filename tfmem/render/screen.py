"""A memory report on one screen: the answer, what the need is made of, and what to do next."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tfmem.analysis import findings, groups
from tfmem.analysis.finding import Finding
from tfmem.analysis.verdict import verdict_of
from tfmem.capture.layout import COMPARISON_FILE, PAGE_FILE
from tfmem.capture.records import Capture, Device
from tfmem.capture.store import Run
from tfmem.device.cards import CONTEXT_RANGE_BYTES
from tfmem.files import from_here
from tfmem.render import wording
from tfmem.render.answer import answer_blocks
from tfmem.render.blocks import Block
from tfmem.render.cards_report import each_card
from tfmem.render.comparison_report import comparison_blocks
from tfmem.render.next_command import next_step
from tfmem.render.process_picture import picture
from tfmem.render.script_wording import forced_branches
from tfmem.render.source_lines import line_rows
from tfmem.text import plural, tail
from tfmem.units import format_beside, format_share, format_size

_BAR_WIDTH, _MOST_PARTS, _MOST_PLACES = 24, 4, 3
_LEAST_SHARE = 0.02  # of the peak, for a row of its own
_IN_THE_ANSWER = ("unreliable_simulation", "stopped_early", "unmeasured_process")


def screen_blocks(runs: Sequence[Run]) -> Iterator[Block]:
    if runs[1:]:
        yield from comparison_blocks([run.capture for run in runs])
        yield from _where_the_rest_is(runs[-1], COMPARISON_FILE, 0)
        return
    capture = runs[0].capture
    found, device = findings.find(capture), groups.telling_device(capture)
    cause = findings.main_cause(capture, found)
    yield from answer_blocks(capture, cause)
    yield from (Block("text", caveat) for caveat in _caveats(capture))
    is_a_model_that_ran = capture.workload and not verdict_of(capture).does_not_fit
    shown = list(picture(capture, with_table=False)) if is_a_model_that_ran else []
    are_uneven = 1 < len(groups.equal_cards(capture)) <= _MOST_PLACES and not capture.is_foreign
    shown = list(each_card(capture))[:-1] if are_uneven else shown
    yield from (*shown, *_made_of(device))
    if not shown:
        yield from _comes_from(capture, device)
    others = _worth_telling(found, cause)
    lacks_a_cause = not (cause or groups.failed_apart_from_the_peak(capture))
    if others and lacks_a_cause and others[0].weight >= device.peak_bytes / 20:
        top = others.pop(0)
        yield Block("text", top.text, tag=top.id)
    yield from next_step(capture, cause)
    yield from _where_the_rest_is(runs[0], PAGE_FILE, len(others))


def _worth_telling(found: list[Finding], cause: Finding | None) -> list[Finding]:
    """The greedy pool is left out, as the picture or the next step tells of it."""
    told = (*_IN_THE_ANSWER, "greedy_preallocation")
    return [each for each in found if each != cause and each.id not in told]


def _caveats(capture: Capture) -> Iterator[str]:
    """Only those that could turn the verdict."""
    device, verdict = groups.fullest_device(capture), verdict_of(capture)
    room, context = groups.room_of(capture), device.context_bytes
    if device.kind != "simulated" or not room:
        return
    left = room - groups.telling_device(capture).peak_bytes
    if verdict.fits:
        is_bound_by_card = capture.backend == "tensorflow" and not capture.memory_limit_bytes
        if is_bound_by_card and context and left < CONTEXT_RANGE_BYTES[1] - context:
            yield (
                f"That leaves {format_size(left)}, with a CUDA context that is assumed to be "
                f"{format_size(context)}. Real ones reach {format_size(CONTEXT_RANGE_BYTES[1])}."
            )
        if left < device.peak_bytes / 10 and wording.op_order(capture):
            yield "Without XLA, another order of ops can raise the peak by a few percent or more."
    elif verdict.does_not_fit and capture.script:
        yield from forced_branches(capture.script)


def _made_of(device: Device) -> Iterator[Block]:
    parts = Counter[str](device.peak)
    if not (peak := parts.total()) or device.timeline is None:
        return
    ranked = [(name, size) for name, size in parts.most_common() if size]
    named = [each for each in ranked[:_MOST_PARTS] if each[1] >= peak * _LEAST_SHARE]
    if len(ranked) > len(named):
        named = named[: _MOST_PARTS - 1]
        rest = ranked[len(named) :]
        named.append(("the rest", sum(size for _, size in rest)) if rest[1:] else rest[0])
    rows = [["", "", "", ""]]
    for name, size in named:
        bar = ("#" * round(_BAR_WIDTH * size / peak)).ljust(_BAR_WIDTH, ".")
        rows.append([name, bar, format_beside(size, peak), format_share(size, peak)])
    yield from (Block("heading", "The peak is made of"), Block("table", rows=rows, names=2))


def _comes_from(capture: Capture, device: Device) -> Iterator[Block]:
    peak = device.peak_bytes
    rows = [
        [place, code, format_beside(size, peak)]
        for place, code, size in line_rows(capture, device, _MOST_PLACES, beside=10)
        if size >= peak * _LEAST_SHARE
    ]
    rows = rows or [
        [tail(group.path, 60), "", format_beside(group.sizes.total(), peak)]
        for group in groups.layer_groups(device)[:_MOST_PLACES]
        if group.path != groups.NO_LAYER and group.sizes.total() >= peak * _LEAST_SHARE
    ]
    if rows:
        yield Block("heading", "Its largest parts come from")
        yield Block("table", rows=[["", "", ""], *rows], names=2)


def _where_the_rest_is(run: Run, page: str, more_findings: int) -> Iterator[Block]:
    held_back = run.capture.script.held_back_count if run.capture.script else 0
    more = [plural(more_findings, "more finding")] if more_findings else []
    more += [f"{plural(held_back, 'file change')} held back"] if held_back else []
    listed = f" ({', '.join(more)})" if more else ""
    offer = f"For the rest{listed}, add --details"
    if run.capture_dir and (path := run.capture_dir / page).exists():
        yield Block("heading", f"{offer} or open:")
        yield Block("code", from_here(path))
    else:
        yield Block("heading", f"{offer}.")
