"""The smallest card of the catalogue that holds a batch."""

from msgspec.structs import replace

from tfmem.capture.plans import Row, SmallestCard
from tfmem.capture.verdicts import Verdict
from tfmem.device.cards import CATALOGUE
from tfmem.planning.subject import OUT_OF_MEMORY, Subject

# A card is tried if its pool is this share of the need. XLA recomputes more on a smaller card.
_LEEWAY, _LEEWAY_UNDER_XLA = 0.95, 0.4


def find_smallest_card(subject: Subject, known: list[Row], batch: int) -> SmallestCard:
    """Tries cards from the smallest up, less those that the `known` rows rule out."""
    own, length = subject.job.target, known[0].seq_length
    least = max(_least_pool(row, batch) for row in known)
    told = {row.card: row.asked_verdict for row in known if row.kind == "simulated"}
    beyond_an_op = any(row.limited_by == "op" and row.max_batch < batch for row in known)
    found: tuple[str | None, Verdict] = None, OUT_OF_MEMORY.verdict
    for card in [] if beyond_an_op else sorted(CATALOGUE.values(), key=lambda c: c.total_bytes):
        target = replace(
            own, device="simulated", card=card.name, memory_limit=None, process_limit=None
        )
        if card.name in told and not own.limit:
            verdict = told[card.name]
        elif target.simulated_pool_bytes < least:
            continue
        else:
            trial = subject.on(target).trial(batch, length)
            verdict = (trial if trial.holds else OUT_OF_MEMORY).verdict
        if not verdict.does_not_fit:
            found = card.name, verdict
            break
    return SmallestCard(
        model=known[0].model, seq_length=length, batch_size=batch, card=found[0], verdict=found[1]
    )


def _least_pool(row: Row, batch: int) -> float:
    """The smallest pool that is worth a trial, by what the batch needs on a row's card."""
    pool, need = row.pool_bytes or 0, row.needed_bytes
    if need is None and row.fixed_bytes is not None and row.per_sample_bytes is not None:
        need = row.fixed_bytes + batch * row.per_sample_bytes
    elif need is None:
        need = pool if row.max_batch < batch and row.limited_by == "memory" else 0
    may_recompute_more = row.is_compiled and need < pool
    return need * (_LEEWAY_UNDER_XLA if may_recompute_more else _LEEWAY)
