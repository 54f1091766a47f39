"""A plan's remedies: how far each goes, and the code to add."""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from tfmem.capture.plans import Answers, Combination, Edit, RemedyResult, Row
from tfmem.job.remedies import DEFAULT_PARTS, REMEDIES
from tfmem.job.source import BATCH
from tfmem.render.blocks import Block
from tfmem.render.wording import SOURCES, doubts
from tfmem.text import join_words
from tfmem.units import MIB, format_mib, format_size


def _flags(best: Combination) -> list[str]:
    return [REMEDIES[name].flag(best.gradient_accumulation) for name in best.remedies]


def _combination(best: Combination, plain: Row) -> str:
    batch = f"On {plain.card} ({SOURCES[plain.kind]}), a batch of {best.batch_size:,}"
    if not (best.reached and best.verdict):
        return f"{batch} is out of reach with the remedies that were tried. Use a larger card."
    peak = f", peaking at {format_size(best.peak_bytes)}" if best.peak_bytes else ""
    if best.remedies:
        text = f"{batch} is reached most cheaply with {join_words(_flags(best))}{peak}"
    else:
        text = f"{batch} {'fits' if best.verdict.fits else 'runs'} as it is"
    return f"{text}." if best.verdict.fits else f"{text}, but {doubts(best.verdict)}"


def first_fix_blocks(first: Combination, is_simulated: bool) -> Iterator[Block]:
    """What is said at once, while the searches are still to come."""
    how = f"with {join_words(_flags(first))}" if first.remedies else "as it is"
    source = "simulated" if is_simulated else "measured"
    yield Block("answer", f"A batch of {first.batch_size:,} fits {how} ({source}).")
    if code := _code(first):
        yield Block("code", code)
    yield Block("note", "Now searching for the largest batch with each remedy. Ctrl-C stops that.")


def as_code(edits: Sequence[Edit]) -> str:
    lines = []
    for (file, line, replaces), group in itertools.groupby(
        edits, lambda edit: (PurePath(edit.file).name, edit.line, edit.replaces)
    ):
        place = f"line {line}, as {replaces}" if replaces else f"before line {line}"
        lines += [f"# {file}, {place}:"] if file else []
        lines += (edit.code for edit in group)
    return "\n".join(lines)


def remedy_blocks(answers: Answers, details: bool) -> Iterator[Block]:
    plain, best = answers.rows[0], answers.combination
    table = [["", f"needs at batch {answers.workload.batch_size:,}", "largest batch", ""]]
    for each in answers.remedies:
        flag = REMEDIES[each.id].flag()
        if each.max_batch is None:
            table.append([flag, "unknown", "unknown", "not tried"])
        else:
            remark = "not seen whole" if each.verdict and each.verdict.gaps else ""
            remark = remark if each.helps else "no help"
            table.append([flag, _need(each.needed_bytes), _batches(each), remark])
    table.append(["as it is", _need(plain.needed_bytes), _batches(plain), ""])
    yield Block("heading", "What each remedy gave when it was run", tag=SOURCES[plain.kind])
    yield Block("table", rows=table)
    tried: list[Row | RemedyResult] = [plain, *answers.remedies]
    if any(each.max_batch and each.max_batch != each.sure_batch for each in tried):
        yield Block(
            "note", "A sure batch fits in the worst case of what is assumed; a larger one may not."
        )
    # One screen has the code of the best remedy alone, unless that of a set stands above.
    helpful = [each for each in answers.remedies if each.helps]
    for each in answers.remedies if details else [] if best and best.reached else helpful[:1]:
        is_chosen = best is not None and best.reached and each.id in best.remedies
        if each.helps or is_chosen:
            parts = best.gradient_accumulation if best and is_chosen else DEFAULT_PARTS
            yield Block("heading", f"{each.id}, for a batch of {each.max_batch:,}")
            yield Block("text", f"Cost: {REMEDIES[each.id].cost}")
            yield Block("code", as_code(each.edits) or REMEDIES[each.id].code.format(parts=parts))
        elif each.max_batch is None:
            yield Block("item", f"{each.id} could not be tried. {each.note}")


def best_remedies(answers: Answers) -> Iterator[Block]:
    """The cheapest set that reaches the batch, which is the answer where there is one."""
    if not (best := answers.combination):
        return
    plain = answers.rows[0]
    yield Block("answer", _combination(best, plain))
    if best.reached and (code := _code(best)):
        yield Block("code", code)
    if best.edits:
        words = [f"--card={plain.card}", *_flags(best)]
        if plain.memory_limit_bytes:
            words.append(f"--memory_limit={plain.memory_limit_bytes // MIB}")
        script = [word.replace(BATCH, str(best.batch_size)) for word in answers.script or []]
        words += [f"--batch_size={best.batch_size}"] if script == answers.script else []
        yield Block("note", "To confirm it with no edit:")
        yield Block("code", f"tfmem run {shlex.join([*words, *script])}")


def _code(found: Combination) -> str:
    usual = (REMEDIES[n].code.format(parts=found.gradient_accumulation) for n in found.remedies)
    return as_code(found.edits) or "\n".join(usual)


def _batches(found: Row | RemedyResult) -> str:
    if found.sure_batch == found.max_batch:
        return f"{found.max_batch:,}"
    sure = "unknown if" if found.sure_batch is None else f"{found.sure_batch:,}"
    return f"{found.max_batch:,} ({sure} sure)"


def _need(size: int | None) -> str:
    return format_mib(size) if size else "does not fit"
