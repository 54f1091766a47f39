"""The quick answer to "what would make this batch fit?", ahead of the searches for largest ones."""

import math
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

from tfmem.capture.plans import Combination
from tfmem.capture.verdicts import UNSURE
from tfmem.job.remedies import ACCUMULATION, DEFAULT_PARTS
from tfmem.planning.remedy_search import chosen_remedies, combination_of, parts_for
from tfmem.planning.subject import Glance, Subject

# What each usually leaves of the part that depends on the batch. These only order the trials.
_LEAVES = {"masked_logits": 0.6, "xla": 0.6, "mixed_precision": 0.55, "recompute": 0.4}
_ROOM_FOR_A_PART = 0.5  # of what the fixed part leaves, as the gradients and scratch need some
_TOGETHER = ("masked_logits", "mixed_precision", ACCUMULATION, "lighter_optimizer")


def find_first_fix(
    subject: Subject, batch: int, names: Collection[str], at_once: int
) -> Combination | None:
    """The first set of remedies that is seen to fit, which is empty if the batch does as it is."""
    glance = subject.glance(batch)
    if glance.need is None or glance.need <= glance.room:
        plain = combination_of(subject, [], 1, batch, glance.length)
        if plain and plain.verdict and not plain.verdict.has(*UNSURE):
            return plain if plain.verdict.fits else None
    sets = list(_likeliest_first(glance, batch, chosen_remedies(subject, names)))
    with ThreadPoolExecutor(at_once) as pool:
        for start in range(0, len(sets), at_once):
            some = sets[start : start + at_once]
            tried = pool.map(
                lambda each: combination_of(subject, each[0], each[1], batch, glance.length), some
            )
            if fit := next((e for e in tried if e and e.verdict and e.verdict.fits), None):
                return fit
    return None


def _likeliest_first(
    glance: Glance, batch: int, names: list[str]
) -> Iterator[tuple[list[str], int]]:
    """Sets of remedies, each with its parts. Of those that should do, the cheapest comes first."""
    need, fixed, room = glance.need or 2 * glance.room, glance.fixed, glance.room
    varying, parts = max(need - fixed, 1), DEFAULT_PARTS
    if glance.need and room > fixed:
        parts = parts_for(batch, int(batch * _ROOM_FOR_A_PART * (room - fixed) / varying))
    likely = {name: fixed + varying * share for name, share in _LEAVES.items()}
    likely[ACCUMULATION] = fixed + varying / parts if batch > 1 else math.inf
    likely["lighter_optimizer"] = need - glance.optimizer
    singles = [name for name in names if likely.get(name, need * 0.9) < 1.5 * room]
    for name in sorted(singles, key=lambda name: max(likely.get(name, need * 0.9), room)):
        yield [name], min(parts, batch) if name == ACCUMULATION else 1
    together = [name for name in names if name in _TOGETHER and (batch > 1 or name != ACCUMULATION)]
    if together[1:]:
        yield together, min(parts, batch) if ACCUMULATION in together else 1
