"""The line through live memory tells growth from noise and from a single jump."""

import random

import pytest

from tfmem.units import KIB, MIB
from tfmem.worker.script.drift import Drift

HARMLESS, PATIENCE = 3 * KIB, 1500


def follow(live_at):
    """Returns the rate, and the iterations that it waited for."""
    drift = Drift()
    for index in range(PATIENCE):
        live = live_at(index)
        drift.add(live, live)
        if not drift.is_worth_waiting_for(lambda: HARMLESS) and index >= 32:
            break
    return drift.rate, index


@pytest.mark.parametrize("seed", range(10))
def test_growth_is_found_under_noise_and_nothing_else_is(seed):
    chance = random.Random(seed)

    def noise():
        return chance.randrange(16 * MIB)

    assert follow(lambda at: noise() + at * 50 * KIB)[0] == pytest.approx(50 * KIB, rel=0.05)
    assert follow(lambda at: noise() + (at > 20 + 50 * seed) * 100 * MIB)[0] == 0
    rate, waited = follow(lambda _: noise())
    assert rate == 0
    assert waited < PATIENCE - 1


def test_sizes_that_come_back_need_no_waiting():
    assert follow(lambda at: at % 3 * 100 * MIB) == (0, 32)
