"""The opening of a memory report: the verdict, the need against the room, and where it peaks."""

from collections.abc import Iterator
from pathlib import PurePath

from tfmem.analysis import groups
from tfmem.analysis.autotuning import most_with_guess, scratch_of
from tfmem.analysis.batch_share import batch_bytes, batch_of, smaller_batch_may_fit
from tfmem.analysis.cause_findings import BEYOND_THE_BATCH
from tfmem.analysis.finding import Finding
from tfmem.analysis.verdict import growth_to_blame, is_need_whole, verdict_of
from tfmem.capture.records import Capture, Device
from tfmem.capture.verdicts import Verdict
from tfmem.render import wording
from tfmem.render.blocks import Block
from tfmem.units import format_mib, format_size


def answer_blocks(
    capture: Capture, cause: Finding | None, names_line: bool = False
) -> Iterator[Block]:
    """`names_line` is for a report whose lines of code come much further down."""
    verdict = verdict_of(capture)
    lines = [*_headline(capture, verdict), *(_top_line(capture) if names_line else ())]
    yield Block("answer", " ".join(lines), tag=verdict.word, data=lines)
    error = capture.script and capture.script.error
    if error and error.code and verdict.has("script_failed"):
        yield Block("code", error.code)
    elif remarks := " ".join(_remarks(capture, verdict, cause)):
        yield Block("text", remarks)
    if cause:
        yield Block("item", cause.text, tag=cause.id)
    yield Block("note", f"({wording.setup(capture)}{wording.measured_on(capture.versions)})")
    if capture.cached:
        yield Block("note", f"Cached from {capture.created}; --nocache measures afresh.")


def _place(capture: Capture, device: Device) -> str:
    count, limit = len(capture.devices), capture.memory_limit_bytes
    place = {
        "simulated": f"{f'{count} x' if count > 1 else 'a'} simulated {device.name}",
        "gpu": f"{f'{count} x' if count > 1 else 'this'} {device.name} (measured)",
        "cpu": "the CPU (measured)",
    }[device.kind]
    return f"{place} within a limit of {format_mib(limit)}" if limit else place


def _headline(capture: Capture, verdict: Verdict) -> Iterator[str]:
    device = groups.fullest_device(capture)
    peak, place = format_size(device.peak_bytes), _place(capture, device)
    room = groups.room_of(capture)
    can_use = f"{capture.framework} can use {format_size(room)}"
    are_equal = len(groups.equal_cards(capture)) == 1
    each = f" on {'each' if are_equal else 'the fullest'} card" if capture.devices[1:] else ""
    if capture.is_foreign:
        yield (
            f"Live memory peaks at {peak} on {device.name} in the trace {capture.title}, and it is "
            "unknown whether the rest of its program needs more."
        )
    elif verdict.is_unknown:
        seen = f"it reached {peak}" + (f" of {format_size(room)}" if room else "")
        seen = seen if device.peak_bytes else "nothing was seen on the device"
        doubts = wording.doubts(verdict)
        yield f"It is unknown whether {capture.title} will fit on {place}: {seen}, but {doubts}"
    elif verdict.fits:
        yield f"{capture.title} fits on {place}."
        yield f"It needs {peak}{each}{_at_worst(capture)}{f', and {can_use}' if room else ''}."
    else:
        yield f"{capture.title} does not fit on {place}."
        if verdict.has("no_room_for_constants"):
            yield verdict.reasons[0].text
        elif room and (device.needed or not capture.failure):
            yield f"It needs {wording.need(capture)}{each}, and {can_use}."
        else:
            yield wording.failure(capture, names_op=False) or verdict.reasons[0].text
        if room and capture.guessed_workspace > room / 100:
            size = format_size(capture.guessed_workspace)
            yield f"That rests on an assumed workspace of {size} for cuFFT, cuSOLVER or cuSPARSE."


def _at_worst(capture: Capture) -> str:
    """With the hungriest of XLA's algorithms, another order of ops or the largest workspace."""
    device = groups.fullest_device(capture)
    scratch, spread = scratch_of(capture, device), device.peak_range
    by_order = spread.high if spread and scratch and not spread.trials else None
    guessed = most_with_guess(device.peak_bytes, capture.guessed_workspace)
    worst = max(scratch.most_needed if scratch else 0, by_order or 0, guessed)
    if format_size(worst) == format_size(device.peak_bytes):
        return ""
    assumed = ", assumed" if worst == guessed or (scratch and scratch.is_assumed) else ""
    return f" ({format_size(worst)} at worst{assumed})"


def _top_line(capture: Capture) -> Iterator[str]:
    device = groups.telling_device(capture)
    for frame, sizes in list(groups.by_line(device.tensors).items())[:1]:
        part = "Most of it" if sizes.total() > device.peak_bytes / 2 else "The largest part"
        yield f"{part} is made at {PurePath(frame.file).name}, line {frame.line}."


def _remarks(capture: Capture, verdict: Verdict, cause: Finding | None) -> Iterator[str]:
    script, room = capture.script, groups.room_of(capture)
    need, where = groups.telling_device(capture).peak_bytes, wording.where_it_peaks(capture)
    if not verdict.does_not_fit:
        is_plain = not script and where in ("in training", "in inference", "in generation")
        if where and verdict.fits and not is_plain:
            yield f"The peak comes {where}."
        return
    if verdict.has("no_room_for_constants"):
        return
    if room and groups.fullest_device(capture).needed:
        if need > room:
            miss = ("" if is_need_whole(capture) else "over ") + format_size(need - room)
            yield f"It misses by {miss}{f', {where}' if where else ''}."
            yield from _of_batch(capture, cause)
        elif not growth_to_blame(capture):
            yield "The pool could hold that, so the cause is fragmentation."
    if not capture.failure or (script and script.failed_allocations):
        yield verdict.reasons[0].text


def _of_batch(capture: Capture, cause: Finding | None) -> Iterator[str]:
    """What a smaller batch could save."""
    batch, size = batch_of(capture), batch_bytes(capture)
    if not batch or growth_to_blame(capture) or (cause and cause.id in BEYOND_THE_BATCH):
        return
    if batch == 1:
        yield "The batch is 1 already."
    elif size is not None:
        futile = "" if smaller_batch_may_fit(capture) else ", so no smaller batch would fit"
        yield f"Of the need, up to {format_size(size)} depends on the batch{futile}."
