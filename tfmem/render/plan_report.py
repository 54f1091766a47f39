"""The sentences and tables of a plan."""

from collections.abc import Iterator

from msgspec.structs import replace

from tfmem.capture.plans import HEADROOM, Answers, Row, with_headroom
from tfmem.capture.verdicts import UNSURE, Verdict
from tfmem.job.shardings import setup_code, torch_setup_code
from tfmem.render.blocks import Block
from tfmem.render.plan_budgets import bucket_blocks, fixed_cost_blocks, process_limit_blocks
from tfmem.render.remedies_report import best_remedies, remedy_blocks
from tfmem.render.wording import SOURCES, doubts, measured_on
from tfmem.text import join_words
from tfmem.units import format_beside, format_mib, format_size

_CARDS_IN_A_TABLE = 4  # what fits 80 columns
_FARES = {"fits": "fits", "does_not_fit": "does not fit", "unknown": "ran, but may not fit"}


def plan_blocks(answers: Answers, details: bool = True) -> list[Block]:
    rows, backend, blocks = answers.rows, answers.workload.backend, list(best_remedies(answers))
    if len(rows) == 1:
        blocks += _one(answers, rows[0], details or not answers.remedies)
    elif len({(row.gpus, row.sharding) for row in rows}) > 1:
        blocks += _how_many_cards(answers)
    elif len({(row.model, row.seq_length) for row in rows}) == 1 and all(r.at_batch for r in rows):
        blocks += _which_card(answers)
    else:
        blocks += _table(answers)
    for row in {(row.model, row.card): row for row in rows if row.max_length is not None}.values():
        blocks.append(Block("answer", _context(row)))
    for smallest in answers.smallest_cards:
        length = f" x {smallest.seq_length:,}" if smallest.seq_length else ""
        what = f"{smallest.model} at {smallest.batch_size:,}{length}"
        if not smallest.card:
            text = f"No card of the catalogue holds {what} (simulated)."
        elif smallest.verdict.fits:
            text = f"The smallest card of the catalogue that holds {what} is {smallest.card}"
            text += " (simulated)."
        else:
            text = f"The smallest card of the catalogue that may hold {what} is {smallest.card}"
            text += f" (simulated), but {doubts(smallest.verdict)}"
        blocks.append(Block("answer", text))
    for row in rows:
        blocks += bucket_blocks(row, backend)
    for row in {r.model: r for r in rows if r.facts.trainable_bytes and details}.values():
        blocks += fixed_cost_blocks(row)
    if answers.process_limit and rows[0].memory_limit_bytes:
        blocks += process_limit_blocks(answers.process_limit, rows[0].memory_limit_bytes, backend)
    if answers.remedies:
        blocks += remedy_blocks(answers, details)
    return blocks


def _context(row: Row) -> str:
    opening = f"On {_place(row)}, at a batch of {row.max_length_batch:,}, {row.model} generates"
    if not row.max_length:
        return f"{opening} nothing, however short."
    if row.max_length == row.facts.positions:
        return f"{opening} its whole context of {row.max_length:,} tokens."
    return (
        f"{opening} a context of up to {row.max_length:,} tokens, prompt included. Use "
        f"{with_headroom(row.max_length):,}, for {HEADROOM:.0%} headroom."
    )


def _place(row: Row) -> str:
    limit = f" within {format_mib(row.memory_limit_bytes)}" if row.memory_limit_bytes else ""
    if row.kind == "cpu":
        return f"the CPU{limit} (measured)"
    count = f"{row.gpus} x" if row.gpus > 1 else "a" if row.kind == "simulated" else "this"
    if row.kind == "simulated":
        return f"{count} simulated {row.card}{limit}"
    return f"{count} {row.card}{limit} (measured)"


def _setup(answers: Answers) -> Iterator[Block]:
    workload, row = answers.workload, answers.rows[0]
    parts = [workload.mode, workload.precision]
    if workload.mode == "train" and not workload.lighter_optimizer:
        parts.append(workload.optimizer)
    extras = replace(workload, sharding="replicate").extras  # as the rows have that
    parts += ["xla", *extras] if workload.xla else extras
    if answers.script:
        parts = [f"each trial a run of {' '.join(answers.script)}"]
    if row.memory_policy:
        parts.append(f"{row.memory_policy} pool")
    if row.kind == "simulated":
        parts.append(f"an assumed context of {format_mib(row.context_bytes)}")
    if any(row.cached for row in answers.rows):
        parts.append("cached: --nocache measures afresh")
    versions = {name: number for each in answers.rows for name, number in each.versions.items()}
    yield Block("note", f"({', '.join(parts)}{measured_on(versions)})")
    if not answers.complete:
        yield Block("text", "The run ended early. These are the rows found by then.")


def _why(row: Row) -> str:
    if row.limited_by == "op" and row.fails_at:
        return f"Memory is not the limit: at {row.fails_at:,} the script fails. {row.reason}"
    if row.limited_by == "op":
        return f"Memory is not the limit: one more is too large for an op. {row.reason}"
    return row.reason or ""


def _settled(verdict: Verdict) -> str:
    """Its doubts, less the advice on scratch, which a plan's sure batch has settled."""
    reasons = (replace(r, advice="") if r.id == "xla_scratch" else r for r in verdict.reasons)
    return doubts(replace(verdict, reasons=tuple(reasons)))


def _doubt(row: Row) -> str:
    """Why the largest batch is not known to fit, and which batch is."""
    if not row.is_in_doubt:
        return ""
    text = doubts(row.verdict) if row.sure_batch is None else _settled(row.verdict)
    if row.sure_batch is None:
        return f"{text} The sure batch is unknown: {row.why_unsure}"
    if row.sure_batch >= row.max_batch:
        return text
    chance = "with any context" if row.verdict.has("context_size") else "whichever algorithms win"
    if not row.sure_batch:
        return f"{text} No batch was found to be sure, {chance}."
    is_settled = all(reason.id in UNSURE for reason in row.verdict.reasons)
    fares = "is sure" if is_settled else "has room for what was measured"
    return f"{text} A batch of {row.sure_batch:,} {fares}, {chance}."


def _one(answers: Answers, row: Row, with_sums: bool) -> Iterator[Block]:
    length = f" at length {row.seq_length:,}" if row.facts.takes_sequences else ""
    if not row.max_batch:
        yield Block("answer", f"On {_place(row)}, no batch of {row.model} fits. {row.reason}")
        yield from _setup(answers)
        yield Block("text", "Try a larger card, a shorter length, or --remedies.")
        return
    each = f" on each card, {row.max_batch * row.gpus:,} in all"
    each = each if row.replicas > 1 and not answers.script else ""
    advice = f" Use {row.recommended_batch:,}, for {HEADROOM:.0%} headroom."
    if row.recommended_batch < with_headroom(row.max_batch):
        advice = f" Use {row.recommended_batch:,}"
        convolves = row.is_compiled and not row.verdict.has("context_size")
        advice += ", which fits whichever algorithms XLA picks." if convolves else "."
    advice = "" if row.limited_by == "data" else advice
    batch = f"a batch of {row.max_batch:,}{length}{each}"
    answer = f"On {_place(row)}, {row.model} fits {batch}."
    if row.is_in_doubt:
        answer = (
            f"It is unknown whether {row.model} will fit {batch} on {_place(row)}: that is the "
            f"largest that ran, but {_doubt(row)}"
        )
        advice = (
            f" Use {row.recommended_batch:,}." if 0 < (row.sure_batch or 0) < row.max_batch else ""
        )
    elif row.verdict.is_unknown:
        answer = (
            f"On {_place(row)}, {row.model} reaches {batch}. That fills the pool, which may be "
            f"smaller on a real card, and a batch of {row.sure_batch:,} is sure to fit."
        )
    yield Block("answer", f"{answer}{advice if row.max_batch > 1 else ''} {_why(row)}".strip())
    if (at := row.at_batch) and not answers.combination:
        needs = f" It needs {format_size(at.needed_bytes)}" if at.needed_bytes else ""
        needs += needs and f", in a pool of {format_size(row.pool_bytes)}."
        yield Block("text", f"A batch of {at.batch_size:,} {_FARES[at.verdict.word]}.{needs}")
    yield from _setup(answers)
    if not with_sums:
        return
    if row.fixed_bytes is not None and row.per_sample_bytes and row.pool_bytes:
        yield Block(
            "heading", f"The peak, in a pool of {format_mib(row.pool_bytes)}", tag=SOURCES[row.kind]
        )
        fixed, sample = format_mib(row.fixed_bytes), format_size(row.per_sample_bytes)
        yield Block("code", f"{fixed} fixed + batch x {sample} per sample")
        doubled = (2 * row.pool_bytes - row.fixed_bytes) // row.per_sample_bytes
        if row.limited_by == "memory" and doubled > 2 * row.max_batch:
            text = f"The fixed part is paid once, so twice the pool would hold about {doubled:,}."
            yield Block("note", text)
    if row.samples_per_second:
        speed = f"{row.samples_per_second:,.1f} samples a second (measured)"
        yield Block("text", f"A batch of {row.recommended_batch:,} ran at {speed}.")
    if row.max_tokens:
        yield Block(
            "heading", f"For data of any length up to {row.seq_length:,}", tag=SOURCES[row.kind]
        )
        remark = f"padding included; the limit is {row.max_tokens:,}"
        yield Block("code", f"max_tokens = {row.recommended_tokens}  # {remark}")
    if row.sharding != "replicate":
        yield from _code_for_cards(answers, row)
    elif row.gpus > 1 and not answers.script:
        yield Block("heading", "Each card at the largest batch", tag=SOURCES[row.kind])
        cards = [
            [f"GPU:{n}", f"{row.max_batch:,}", format_mib(p)] for n, p in enumerate(row.peak_bytes)
        ]
        total = ["in all", f"{row.max_batch * row.gpus:,}", format_mib(sum(row.peak_bytes))]
        yield Block("table", rows=[["card", "batch", "peak"], *cards, total])


def _which_card(answers: Answers) -> Iterator[Block]:
    """One model or script, at one batch, on several cards."""
    cards = sorted(answers.rows, key=lambda row: row.pool_bytes or 0)
    tried = [(row, row.at_batch) for row in cards if row.at_batch]
    what = f"{cards[0].model} at a batch of {tried[0][1].batch_size:,}"
    fitting = next((row for row, at in tried if at.verdict.fits), None)
    doubted = [(row, at) for row, at in tried if at.verdict.is_unknown]
    if fitting:
        answer = f"The smallest of these cards that fits {what} is {fitting.card}"
    else:
        answer = f"None of these cards {'is known to fit' if doubted else 'fits'} {what}"
    yield Block("answer", f"{answer} ({SOURCES[cards[0].kind]}).")
    yield from _setup(answers)
    table = [["card", "verdict", "needs", "room left", "largest batch (to use)"]]
    for row, at in tried:
        need, room = at.needed_bytes, row.pool_bytes or 0
        sizes = [format_beside(size, room) for size in ((need, room - need) if need else ())]
        word = at.verdict.word.replace("_", " ")
        table.append([row.card, word, *(sizes or ["unknown"] * 2), _cell(row)])
    yield Block("table", rows=table, names=2)
    for row, at in doubted:
        yield Block("item", f"{row.card}: It ran, but {_settled(at.verdict)}")
    for reason in dict.fromkeys(filter(None, map(_why, cards))):
        named = join_words([row.card for row in cards if _why(row) == reason])
        yield Block("item", f"The largest batch on {named}: {reason}")
    yield from _what_the_mark_means(cards)


def _what_the_mark_means(rows: list[Row]) -> Iterator[Block]:
    if any(row.is_in_doubt for row in rows):
        yield Block("note", "A largest batch with a ? ran, but is not sure to fit a real card.")
    yield from _if_the_pool_is_filled(rows)


def _if_the_pool_is_filled(rows: list[Row]) -> Iterator[Block]:
    if any(row.verdict.is_unknown and not row.is_in_doubt for row in rows):
        yield Block(
            "note",
            "A largest batch fills the pool, which may be smaller on a real card. The batch to use "
            "allows for that.",
        )


def _code_for_cards(answers: Answers, row: Row) -> Iterator[Block]:
    when, code = "before", setup_code(row.sharding, row.gpus)
    if answers.workload.backend == "torch":
        when, code = "after", torch_setup_code(row.sharding)
    yield Block("heading", f"To set that up, put this {when} the model is built:")
    yield Block("code", code)


def _how_many_cards(answers: Answers) -> Iterator[Block]:
    for model, length in dict.fromkeys((row.model, row.seq_length) for row in answers.rows):
        rows = [row for row in answers.rows if (row.model, row.seq_length) == (model, length)]
        verdicts = [row.at_batch.verdict if row.at_batch else row.asked_verdict for row in rows]
        batch = rows[0].at_batch.batch_size if rows[0].at_batch else 1
        what = f"{model} at a batch of {batch:,}" + f" x {length:,}" * rows[0].facts.takes_sequences
        fitting = [row for row, verdict in zip(rows, verdicts, strict=True) if verdict.fits]
        best = min(fitting, key=lambda r: (r.gpus, r.pool_bytes or 0, -r.max_batch), default=None)
        answer = f"None of these is known to fit {what}"
        if best:
            how = "" if best.gpus == 1 or answers.script else f", with --sharding={best.sharding}"
            answer = f"The fewest cards that fit {what} are {best.gpus} x {best.card}{how}"
        yield Block("answer", f"{answer} ({SOURCES[rows[0].kind]}).")
        table = [["card", "count", "sharding", "verdict", "largest batch (to use)", "in all"]]
        for row, verdict in zip(rows, verdicts, strict=True):
            way = "" if row.gpus == 1 or answers.script else row.sharding
            whole = f"{row.max_batch * (1 if answers.script else row.replicas):,}"
            word = verdict.word.replace("_", " ")
            table.append([row.card, str(row.gpus), way, word, _cell(row), whole])
        yield Block("table", rows=table, names=4)
        yield from _what_the_mark_means(rows)
        if (
            best
            and best.gpus > 1
            and not answers.script
            and answers.workload.backend != "tensorflow"
        ):
            yield from _code_for_cards(answers, best)
        for row, verdict in zip(rows, verdicts, strict=True):
            if verdict.is_unknown:
                yield Block("item", f"{row.gpus} x {row.card}: It ran, but {_settled(verdict)}")
    yield from _setup(answers)


def _table(answers: Answers) -> Iterator[Block]:
    rows = answers.rows
    each = f" on each of {rows[0].gpus} cards" if rows[0].replicas > 1 else ""
    each = "" if answers.script else each
    yield Block(
        "answer",
        f"The largest batch{each}, and in brackets the one to use, which leaves "
        f"{HEADROOM:.0%} of headroom or more ({SOURCES[rows[0].kind]}).",
    )
    if any(row.is_in_doubt for row in rows):
        yield Block("answer", "It is unknown whether those marked with ? will fit.")
    yield from _setup(answers)
    yield from _if_the_pool_is_filled(rows)
    cards = list(dict.fromkeys(row.card for row in rows))
    for model in dict.fromkeys(row.model for row in rows):
        own = [row for row in rows if row.model == model]
        cells = {(row.seq_length, row.card): row for row in own}
        yield Block("heading", model)
        for start in range(0, len(cards), _CARDS_IN_A_TABLE):
            shown = cards[start : start + _CARDS_IN_A_TABLE]
            table = [["" if answers.script else "length", *shown]]
            for length in dict.fromkeys(row.seq_length for row in own):
                label = f"{length:,}" if length else "batch"
                table.append([label, *(_cell(cells.get((length, c))) for c in shown)])
            yield Block("table", rows=table)
        for row in own:
            if row.reason or _doubt(row):
                at = f" at {row.seq_length:,}" if row.seq_length else ""
                doubt = _doubt(row) and f"It ran, but {_doubt(row)}"
                remarks = " ".join(filter(None, [doubt, _why(row)]))
                yield Block("item", f"{row.card}{at}: {remarks}")


def _cell(row: Row | None) -> str:
    if row is None:
        return "not run"
    mark = "?" if row.is_in_doubt else ""
    return f"{row.max_batch:,}{mark} ({row.recommended_batch:,})" if row.max_batch else "0"
