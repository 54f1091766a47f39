"""What a real card's driver and cuDNN would take or refuse, beside the framework's own tensors."""

import json
import re

import pytest
from support import (
    ROOT,
    assert_refused,
    details_of,
    first_sentence,
    json_of,
    tfmem_command,
)

import tfmem
from tfmem.units import MIB

TABLES = """
import numpy as np
import {library}
for mib in {sizes}:
    table = np.random.default_rng(mib).random((mib * 256, 1024), "float32")
    look_up = {compile}
    float(look_up(np.arange(8)))
"""
ON_JAX = {"library": "jax", "compile": "jax.jit(lambda i: jax.numpy.asarray(table)[i].sum())"}
ON_TENSORFLOW = {
    "library": "tensorflow as tf",
    "compile": "tf.function(lambda i: tf.reduce_sum(tf.gather(table, i)), jit_compile=True)",
}


def test_constants_that_the_pool_leaves_no_room_for_do_not_fit(run_source, with_jax):
    line = ("--json", "--card=1400MiB@7.5", "train.py")  # of which JAX leaves 41 MiB
    [run] = json_of(run_source(TABLES.format(sizes=[64], **ON_JAX), *line, env=with_jax), 3)["runs"]
    [reason], report = run["verdict_reasons"], tfmem.load(run["capture_dir"])
    assert (reason["id"], "take 64 MiB" in reason["text"]) == ("no_room_for_constants", True)
    assert "does not fit" in first_sentence(report)
    assert "fragmentation" not in str(report)


def test_constants_that_fit_count_in_the_context(run_source):
    [run] = json_of(run_source(TABLES.format(sizes=[16], **ON_TENSORFLOW)))["runs"]
    [device] = run["devices"]
    assert (run["verdict"], device["constant_bytes"]) == ("fits", 16 * MIB)
    assert device["context_bytes"] == (309 + 16) * MIB
    assert "16 MiB of XLA's constants" in details_of(run)


def test_a_capture_from_before_constants_were_counted_gives_them_as_unknown():
    stored = sorted((ROOT / "tests/captures").glob("*.json"))
    older = [
        path for path in stored if json.loads(path.read_text())["versions"]["tfmem"] == "0.1.0"
    ]
    runs = tfmem.load(*older).to_dict()["runs"]
    assert {device["constant_bytes"] for run in runs for device in run["devices"]} == {None}


ATTENTION = """
import json, re, sys
import jax, jax.numpy as jnp
def backward(batch, length, heads, groups, size, masked):
    queries, keys = (jnp.ones((batch, length, n, size), "bfloat16") for n in (heads, groups))
    mask = jnp.ones((batch, heads, length, length), bool) if masked else None
    def loss(*parts):
        mixed = jax.nn.dot_product_attention(*parts, mask=mask, implementation="cudnn")
        return mixed.sum().astype("float32")
    step = jax.jit(jax.grad(loss, (0, 1, 2))).lower(queries, keys, keys).compile()
    jax.block_until_ready(step(queries, keys, keys))
    workspace = max(map(int, re.findall(r"u8\\[(\\d+)\\]", step.as_text())))
    return workspace, step.memory_analysis().temp_size_in_bytes
print("SIZES", json.dumps([backward(*case) for case in json.loads(sys.argv[1])]))
"""
# What cuDNN 9.29 asks for on an L4, by batch, length, heads, groups, size of a head, and mask.
WORKSPACES = {
    (4, 2048, 8, 8, 64, False): 16_777_344,
    (2, 1024, 16, 4, 128, False): 33_554_560,
    (2, 512, 8, 8, 64, True): 8_388_736,
    (3, 1000, 5, 5, 40, False): 2_400_128,
}


def test_fused_attention_has_cudnns_workspace_and_grows_linearly(run_source, with_jax):
    cases = [*WORKSPACES, (4, 8192, 8, 8, 64, False)]
    finished = run_source(
        ATTENTION, "--json", "--card=l4", "train.py", json.dumps(cases), env=with_jax
    )
    assert json_of(finished)["runs"][0]["verdict"] == "fits"
    sizes = json.loads(re.search("SIZES (.*)", finished.stderr)[1])
    for (case, own), (workspace, _) in zip(WORKSPACES.items(), sizes, strict=False):
        batch, length, heads, _, size, masked = case
        front_ends = 4 * batch * length * heads * (1 if masked else size + 1)
        assert workspace == pytest.approx(own + front_ends, abs=1024)
    assert sizes[-1][1] == pytest.approx(4 * sizes[0][1], rel=0.02)


TRANSFORMER = """
import keras
def build():
    tokens = keras.Input((64, 64))
    return keras.Model(tokens, keras.layers.MultiHeadAttention(2, 32)(tokens, tokens))
"""


@pytest.mark.parametrize(
    ("dtype", "card", "said"),
    [
        ("bfloat16", "t4", "A t4 has no bfloat16"),
        pytest.param("mixed_float16", "p40", "A p40 cannot do", marks=pytest.mark.slow),
    ],
)
def test_a_dtype_that_the_card_lacks_is_the_users_answer(tmp_path, with_jax, dtype, card, said):
    (tmp_path / "net.py").write_text(TRANSFORMER)
    line = ("--model=net.py:build", "--backend=jax", f"--precision={dtype}", f"--card={card}")
    finished = tfmem_command("diagnose", *line, cwd=tmp_path, env=with_jax)
    assert_refused(finished.returncode, finished.stderr, said, "float16")


def test_a_card_that_is_too_new_for_tensorflow_is_named_as_the_cause(run_source):
    source = "import tensorflow as tf; tf.function(tf.tanh, jit_compile=True)(tf.ones(999))"
    finished = run_source(source, "--card=b200", "train.py")
    assert_refused(finished.returncode, finished.stderr, "sm_100", "too old for this card")
