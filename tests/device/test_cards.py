"""The catalogue, and the NVML reader on the simulated card."""

import pytest
from support import made_up, tensor

from tfmem import UsageError
from tfmem.analysis.verdict import verdict_of
from tfmem.device.cards import ASSUMED_CONTEXT_BYTES, GREEDY_SHORTFALL, find_card, name_of_card
from tfmem.units import GIB, MIB

# The pool in TensorFlow's "Created device" line, in MiB. Each is from a real card's public log.
REPORTED_POOLS = {
    "gtx-1080ti": [10283],
    "rtx-2080ti": [9637, 9631],
    "t4": [13737, 13949, 13627],
    "p100-16gb": [15401, 15511],
    "v100-16gb": [14842, 14648],
    "v100-32gb": [30458, 31134],
    "l4": [20795, 20581, 20967],
    "rtx-3090": [21770, 22455],
    "rtx-4090": [22288],
    "a100-40gb": [38367, 38139],
    "a100-80gb": [79197],
    "h100-80gb": [78763],
}


def process_after_one_tensor(growth=False):
    import tensorflow as tf

    import tfmem
    from tfmem.device.nvml import ProcessMeter

    meter = ProcessMeter(0)
    tfmem.configure(memory_growth=growth)
    tf.zeros([256, 1024])
    return *meter.read(), meter.held_by_others


@pytest.mark.parametrize("card", REPORTED_POOLS)
def test_the_greedy_pool_is_within_3_percent_of_real_cards(on_card, card):
    pool = on_card(process_after_one_tensor, card=card)[0] - ASSUMED_CONTEXT_BYTES
    for reported in REPORTED_POOLS[card]:
        assert pool / MIB == pytest.approx(reported, rel=0.03)


def test_nvml_tells_this_process_from_others(on_card):
    seen = on_card(process_after_one_tensor, True, others_bytes=4 * GIB)
    assert seen == (ASSUMED_CONTEXT_BYTES + 2 * MIB, "process", 4 * GIB)


def test_a_process_that_nvml_cannot_see_is_read_from_its_card(on_card):
    hidden = {"TFMEM_SIM_HIDE_PROCESSES": "1"}
    seen = on_card(process_after_one_tensor, True, others_bytes=4 * GIB, env=hidden)
    assert seen == (ASSUMED_CONTEXT_BYTES + 2 * MIB, "card", 4 * GIB)


def others_once_the_card_is_open():
    from tfmem.device.nvml import ProcessMeter

    first = process_after_one_tensor(growth=True)
    return first, ProcessMeter(0, opened=True).held_by_others


@pytest.mark.parametrize("others", [0, 4 * GIB])
def test_a_process_listed_under_its_hosts_id_is_not_another(on_card, others):
    env = {"TFMEM_SIM_NVML": "host_ids"}
    first, later = on_card(others_once_the_card_is_open, others_bytes=others, env=env)
    assert first == (ASSUMED_CONTEXT_BYTES + 2 * MIB, "card", others or None)
    assert later == (others or None)


def test_nvml_reads_the_card_that_cuda_uses(on_card):
    seen = on_card(process_after_one_tensor, True, count=2, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert seen[0] == ASSUMED_CONTEXT_BYTES + 2 * MIB


@pytest.mark.parametrize("name", ["T4", "Tesla T4", " t4 "])
def test_a_card_is_found_as_people_write_it(name):
    assert find_card(name).name == "t4"


def test_a_card_can_be_any_size():
    assert find_card("24GiB").total_bytes == 24 * GIB
    assert find_card("8GiB@7.5").capability == (7, 5)
    with pytest.raises(UsageError, match="compute capability"):
        find_card("8GiB@3.7")


@pytest.mark.parametrize(
    ("product", "mib", "capability", "name"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97250, (12, 0), "rtx-pro-6000"),
        ("NVIDIA GeForce RTX 4060 Laptop GPU", 7806, (8, 9), "rtx-4060-laptop"),
        ("NVIDIA GeForce RTX 4060", 7806, (8, 9), "rtx-4060"),
        ("NVIDIA A10", 22515, (8, 6), "a10"),
        ("NVIDIA GeForce RTX 3080 Ti", 11910, (8, 6), "rtx-3080ti"),
    ],
)
def test_a_product_is_told_from_its_kin(product, mib, capability, name):
    assert name_of_card(product, mib * MIB, capability) == find_card(product).name == name


@pytest.mark.parametrize(
    ("card", "spare", "named"),
    [
        ("24GB", 1024, "a10 has 22,515 MiB"),
        ("24GiB", 1024, "a10g has 22,587 MiB"),
        ("16g@7.5", 1024, "(t4 has 14,913 MiB)"),
        ("24GB", 2100, None),
        ("24576MiB", 1, None),
        ("a10g", 1, None),
    ],
)
def test_a_size_from_the_box_is_in_doubt_near_the_limit(card, spare, named):
    room = find_card(card).total_bytes - 2 * GIB
    peak = tensor("weights", room / MIB - spare)
    verdict = verdict_of(made_up(peak, device={"name": card, "limit_bytes": room}))
    assert [each.id for each in verdict.reasons] == (["card_size"] if named else [])
    assert not named or named in verdict.reasons[0].text


def test_an_unknown_card_gets_near_matches():
    with pytest.raises(UsageError, match="v100-16gb or v100-32gb"):
        find_card("v100")


def fill_and_empty(growth):
    """Takes most of the card in pieces, gives them back, and takes as much in one."""
    import psutil
    import tensorflow as tf

    import tfmem

    tfmem.configure(memory_growth=growth)
    before = psutil.Process().memory_info().rss
    pieces = [tf.zeros([GIB // 4]) for _ in range(60)]
    del pieces
    whole = tf.zeros([60, GIB // 4])  # under growth, the pool has to give up its regions for this
    live = tf.config.experimental.get_memory_info("GPU:0")["current"]
    return live / whole.shape.num_elements() / 4, psutil.Process().memory_info().rss - before


@pytest.mark.parametrize("growth", [False, True])
def test_a_large_pool_takes_little_host_memory(on_card, growth):
    live_share, host_bytes = on_card(fill_and_empty, growth, card="h100-80gb")
    assert live_share == pytest.approx(1, abs=0.01)
    assert host_bytes < 500 * MIB  # the allocator's table for this pool is 2,466 MiB


def test_these_reported_pools_are_within_what_the_verdict_allows_for():
    for name, pools in REPORTED_POOLS.items():
        card = find_card(name)
        simulated = card.total_bytes - ASSUMED_CONTEXT_BYTES - card.reserve_bytes
        assert simulated - min(pools) * MIB < card.total_bytes * GREEDY_SHORTFALL
