"""Real failures on the simulated card, explained from what TensorFlow printed."""

import json
import os
import traceback

import pytest
from support import TINY_ALBERT, finding_ids, flowing

import tfmem
from tfmem.units import GIB, MIB


def mib(count):
    import tensorflow as tf

    return tf.raw_ops.Empty(shape=[count, MIB // 4], dtype=tf.float32)


def pool_full():
    return [mib(300) for _ in range(4)]


def tensor_too_large():
    mib(2000)


def fragmentation():
    kept = [mib(100) for _ in range(10)][::2]
    return kept, mib(300)


def input_copied_to_device():
    import numpy as np
    import tensorflow as tf

    return mib(900), tf.data.Dataset.from_tensor_slices(np.zeros((200, MIB), "uint8"))


def compiled():
    import tensorflow as tf

    square = tf.function(lambda x: tf.linalg.trace(tf.tanh(x @ tf.transpose(x))), jit_compile=True)
    return mib(512), square(tf.ones([13000, 64]))


def configured_too_late():
    import tensorflow as tf

    mib(1)
    tf.config.set_visible_devices([], "GPU")


def healthy():
    return mib(300), mib(300)


def log_of(workload, path, limit):
    with path.open("w") as log:
        os.dup2(log.fileno(), 2)
        try:
            tfmem.configure(memory_limit=limit, wait_on_oom=False)
            workload()
        except Exception as error:
            traceback.print_exc(file=log)
            return tfmem.explain_error(error).cause
    return None


@pytest.mark.parametrize(
    ("workload", "cause", "requested"),
    [
        (pool_full, "pool_full", 300 * MIB),
        (tensor_too_large, "tensor_too_large", 2000 * MIB),
        (fragmentation, "fragmentation", 300 * MIB),
        (input_copied_to_device, "input_copied_to_device", 200 * MIB),
        (compiled, "pool_full", 4 * 13000**2),
        (configured_too_late, "configured_too_late", None),
        (healthy, "none", None),
    ],
)
def test_a_failure_is_explained(on_card, in_process, tmp_path, workload, cause, requested):
    on_card(log_of, workload, tmp_path / "log", 1024)
    result = json.loads(in_process("explain", "--json", "log")[1])
    assert (result["cause"], result["other_failures"], result["warnings"]) == (cause, 0, 0)
    assert result["requested_bytes"] == (requested and pytest.approx(requested, rel=0.06))
    assert result["limit_bytes"] == (None if cause == "none" else GIB)


@pytest.mark.parametrize("held", [14500 * MIB, 15000 * MIB], ids=["a small pool", "no context"])
def test_a_card_that_is_taken(on_card, in_process, tmp_path, held):
    on_card(log_of, healthy, tmp_path / "log", None, card="t4", others_bytes=held)
    assert "(cause: card_taken" in in_process("explain", "--details", "log")[1]


def test_a_caught_exception_is_explained_as_far_as_it_goes(on_card, tmp_path):
    assert (
        on_card(log_of, input_copied_to_device, tmp_path / "log", 1024) == "input_copied_to_device"
    )
    assert on_card(log_of, pool_full, tmp_path / "log", 1024) == "out_of_memory"


def test_status_guesses_at_a_greedy_pool_only_where_it_fits(in_process, monkeypatch):
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "True")
    greedy = flowing(in_process("status", "--card=t4", "--held_by_others=13863")[1])
    assert "1,050 MiB free of 14,913 MiB, and 13,863 MiB used (simulated)" in greedy
    assert "A guess" in greedy
    assert "TF_FORCE_GPU_ALLOW_GROWTH=True: is ignored" in greedy
    [card] = json.loads(in_process("status", "--json", "--held_by_others=4GiB")[1])["cards"]
    assert [(each["used_bytes"], each["looks_greedy"]) for each in card["processes"]] == [
        (4 * GIB, False)
    ]


def test_status_says_what_nvml_hides(in_process, monkeypatch):
    monkeypatch.setenv("TFMEM_SIM_HIDE_PROCESSES", "1")
    assert "NVML does not show" in flowing(in_process("status", "--held_by_others=4GiB")[1])


def test_sharing_a_card_shrinks_the_pool_and_is_mentioned(diagnose, tiny):
    run = diagnose(*TINY_ALBERT, "--mode=load", "--held_by_others=20GiB")
    alone = tiny["devices"][0]["greedy_pool_bytes"]
    assert run["devices"][0]["greedy_pool_bytes"] == alone - 20 * GIB
    assert "other_processes" in finding_ids(run)
