"""Models and scripts on several cards, under JAX."""

import json
import os
import re
import textwrap
from pathlib import Path

import pytest
from support import (
    SCRIPTS,
    asked_for,
    assert_one_screen,
    assert_refused,
    cards_of,
    details_of,
    finding_ids,
    flowing,
    json_of,
    slow,
    tfmem_command,
)

import tfmem
from tfmem.job.shardings import setup_code
from tfmem.units import MIB

NET = """
import keras
def build():
    x = inputs = keras.Input([16, 1024])
    x = keras.layers.MultiHeadAttention(8, 128)(x, x)
    x = keras.layers.Dense(8192, "relu", name="up")(x)
    model = keras.Model(inputs, keras.layers.Dense(1024, name="down")(x))
    model.compile("adam", "mse")
    return model
"""
KERNELS, BIASES = 4 * (4 * 1024**2 + 2 * 1024 * 8192), 4 * (5 * 1024 + 8192)
FIT = "\nx = __import__('numpy').ones(({0} * 2, 16, 1024), 'f')\nbuild().fit(x, x, {0}, verbose=0)"


@pytest.fixture
def on_cards(run_source, with_jax):
    def run(source, count=4, status=0):
        line = ("--json", "--card=l4", f"--gpus={count}", "--backend=jax", "train.py")
        return json_of(run_source(source, *line, env=with_jax), status)["runs"][0]

    return run


def test_each_collective_runs_and_its_buffers_are_named(once, with_jax):
    [run] = once("run", "--card=l4", "--gpus=4", SCRIPTS / "collectives.py", env=with_jax)["runs"]
    assert (run["verdict"], len(run["devices"])) == ("fits", 4)
    assert all(each["collective_bytes"] >= 16 * MIB for each in run["devices"])
    assert "NCCL's buffers, assumed too" in details_of(run)


@pytest.mark.parametrize("sharding", ["fsdp", *slow("tensor", "replicate")])
def test_a_plans_code_gives_its_figures_and_each_card_has_its_shards(
    tmp_path, with_jax, on_cards, sharding
):
    (tmp_path / "net.py").write_text(NET)
    model = ("--model=net.py:build", "--backend=jax", "--card=l4", "--gpus=4", "--batch_size=8")
    line = ("--json", *model, f"--sharding={sharding}")
    [built] = json_of(tfmem_command("diagnose", *line, cwd=tmp_path, env=with_jax))["runs"]
    pasted = on_cards(setup_code(sharding, 4) + NET + FIT.format(8 if sharding == "tensor" else 32))
    weights = BIASES + KERNELS / (1 if sharding == "replicate" else 4)
    for run in (built, pasted):
        assert run["workload"]["parameters"] == pytest.approx((KERNELS + BIASES) / 4, rel=0.001)
        for card in cards_of(run):
            assert asked_for(card, "weights") == pytest.approx(weights, rel=0.01)
            assert asked_for(card, "optimizer") == pytest.approx(2 * weights, rel=0.01)
            assert card.peak["unattributed"] < 0.05 * card.peak_bytes
        assert ("replicas" in finding_ids(run)) == (sharding == "replicate")
        assert "uneven_cards" not in finding_ids(run)
    promised, got = (max(each.requested_bytes for each in cards_of(r)) for r in (built, pasted))
    assert got == pytest.approx(promised, rel=0.05)


@pytest.mark.slow
def test_fused_attention_is_sharded_by_sample_under_fsdp(once, with_jax, hub):
    env = {"PYTHONPATH": os.pathsep.join(e.get("PYTHONPATH", "") for e in (with_jax, hub))}
    model = ("--model=Llama-3.1-8B", "--config_overrides=num_hidden_layers=2", "--backend=jax")
    flags = ("--precision=bfloat16", "--card=a100-40gb", "--gpus=2", "--sharding=fsdp")
    [run] = once("diagnose", *model, *flags, "--batch_size=2", env=env)["runs"]
    assert run["verdict"] == "fits"


def test_a_kernel_that_was_left_out_of_the_layout_is_named(on_cards):
    layout = """
        from keras import distribution as D
        layouts = D.LayoutMap(D.DeviceMesh((1, 4), ["batch", "model"], D.list_devices()))
        layouts["up/kernel"] = (None, "model")
        D.set_distribution(D.ModelParallel(layout_map=layouts))
    """
    run = on_cards(textwrap.dedent(layout) + NET + FIT.format(8))
    top = flowing(" ".join(assert_one_screen(str(tfmem.load(run["capture_dir"])))[:15]))
    assert "every card holds all of down/kernel [8192, 1024]" in top
    assert "uneven_cards" in finding_ids(run)
    assert re.search(r"all 4 +\d+ +\d+", tfmem.load(run["capture_dir"]).details())
    assert Path(run["capture_dir"], "report.html").read_text().count("<canvas") == 1


def test_the_source_of_a_copy_is_freed_before_the_script_goes_on(on_cards):
    source = """
        import jax
        spread = jax.NamedSharding(jax.make_mesh([4], ["cards"]), jax.P("cards"))
        first, second, *_ = jax.devices()
        for count, target, mib in [(1, spread, 4), (3, spread, 12), (1, second, 0)]:
            for _ in range(100):
                copy = jax.device_put([jax.numpy.zeros([4096, 1024]) for _ in range(count)], target)
                assert first.memory_stats()["bytes_in_use"] >> 20 == mib
                del copy
    """
    assert on_cards(source)["verdict"] == "fits"


def test_the_fullest_of_64_cards_decides_and_is_named(on_cards):
    source = """
        import jax, numpy as np
        spread = jax.NamedSharding(jax.make_mesh([64], ["cards"]), jax.P("cards"))
        parts = jax.jit(lambda: jax.numpy.ones([64, 2**22]), out_shardings=spread)()
        jax.jit(jax.numpy.sum)(parts).block_until_ready()
        whole = jax.numpy.ones([64, 2**22]).block_until_ready()
    """
    run = on_cards(source, count=64)
    peaks = [each["peak_bytes"] // MIB for each in run["devices"]]
    assert (len(peaks), peaks[0] >= 1024 + 16, max(peaks[1:]) < 64) == (64, True, True)
    text = "\n".join(assert_one_screen(str(tfmem.load(run["capture_dir"]))))
    assert "above any other card, with arrays of its own at train.py, line 6" in flowing(text)
    assert "each of 63" in text


@pytest.mark.parametrize("words", [["fsdp"], *slow(["donate"], ["tensor"])])
def test_flax_and_optax_are_explained_and_agree_with_xla(tmp_path, with_flax, words):
    script = SCRIPTS / "flax_transformer.py"
    line = ("--json", "--card=l4", "--gpus=2", script, *words)
    finished = tfmem_command("run", *line, cwd=tmp_path, env=with_flax)
    [run], by_xla = json_of(finished)["runs"], int(re.search(r"XLA (\d+)", finished.stderr)[1])
    [phase] = (each for each in run["script"]["phases"] if each["kind"] == "training")
    assert (run["verdict"], phase["shortened"]) == ("fits", True)
    kernels = 4 * (2 * 8192 * 512 + 2 * 12 * 512**2)
    assert run["workload"]["parameters"] == pytest.approx(kernels / 4, rel=0.01)
    weights = kernels / (1 if words == ["donate"] else 2)
    for card in cards_of(run):
        assert asked_for(card, "weights") == pytest.approx(weights, rel=0.01)
        assert asked_for(card, "optimizer") == pytest.approx(2 * weights, rel=0.01)
        assert card.requested_bytes == pytest.approx(by_xla, rel=0.05)
        assert card.peak["unattributed"] < 0.05 * card.peak_bytes
    source = script.read_text().splitlines()
    assert any("#" in source[each["line"] - 1] for each in run["devices"][0]["lines"])
    assert ("state_not_donated" in finding_ids(run)) == ("donate" not in words)


def test_the_fewest_cards_that_fit(tmp_path, with_jax):
    source = "import keras\ndef build():\n    return keras.Sequential("
    source += "[keras.Input([1024, 4096]), *(keras.layers.Dense(4096) for _ in range(8))])"
    (tmp_path / "net.py").write_text(source)
    flags = ("--card=l4", "--memory_limit=1520", "--gpus=1,4", "--sharding=replicate,fsdp")
    line = ("--model=net.py:build", "--backend=jax", *flags)
    finished = tfmem_command("plan", *line, cwd=tmp_path, env=with_jax)
    lines = assert_one_screen(finished.stdout)
    assert "are 4 x l4, with --sharding=fsdp (simulated)" in flowing(" ".join(lines[:2]))
    assert textwrap.indent(setup_code("fsdp", 4), "  ") in finished.stdout
    [saved_plan] = tmp_path.glob("tfmem_captures/plan-*/plan.json")
    rows = json.loads(saved_plan.read_text())["plans"]
    assert [(row["gpus"], row["sharding"], row["max_batch"] > 0) for row in rows] == [
        (1, "replicate", False),
        (4, "replicate", False),
        (4, "fsdp", True),
    ]


def test_one_card_running_out_does_not_leave_the_others_waiting(on_cards):
    source = """
        import jax, jax.numpy as jnp
        spread = jax.NamedSharding(jax.make_mesh([2], ["cards"]), jax.P("cards"))
        parts = jax.jit(lambda: jnp.ones([2, 2**15]), out_shardings=spread)()
        ballast = [jnp.ones(2**29).block_until_ready() for _ in range(7)]
        work = jax.jit(lambda x: jnp.sort(x[:, :, None] * x[:, None, :]).sum())
        work(parts).block_until_ready()
    """
    run = on_cards(source, count=2, status=3)
    assert "the other cards waited" in run["failure"]["message"]
    assert run["devices"][0]["needed"]["peak_bytes"] >= 18 * 1024 * MIB


def test_a_job_of_several_hosts_is_refused_with_the_reason(run_source, with_jax):
    source = "import jax; jax.distributed.initialize('127.0.0.1:1', 2, 0); jax.numpy.ones(9)"
    finished = run_source(source, "--card=l4", "train.py", env=with_jax)
    assert_refused(finished.returncode, finished.stderr, "several hosts", "--gpus")


@pytest.mark.parametrize(
    ("command", "flags", "said"),
    [
        ("diagnose", ["--sharding=fsdp", "--gpus=2"], "only on JAX"),
        ("diagnose", ["--sharding=fsdp", "--backend=jax"], "several cards"),
        ("diagnose", ["--sharding=zero3", "--backend=jax", "--gpus=2"], "fsdp"),
        ("plan", ["--gpus=1,two"], "gpus"),
        ("plan", ["--gpus=2,65"], "64"),
        ("plan", ["--gpus=1,2", "--remedies"], "set of cards"),
    ],
)
def test_what_cannot_be_sharded_is_refused(in_process, command, flags, said):
    status, _, error = in_process(command, "--model=ResNet50", *flags)
    assert_refused(status, error, said)


def test_an_initializer_is_compiled_once_for_each_shape(run_source, with_jax, hub):
    source = """
        import keras, jax
        jax.config.update("jax_log_compiles", True)
        for _ in range(6):
            keras.layers.Dense(4096, use_bias=False).build([1, 4096])
    """
    env = {"PYTHONPATH": os.pathsep.join(e.get("PYTHONPATH", "") for e in (with_jax, hub))}
    line = ("--json", "--card=l4", "--gpus=4", "--backend=jax", "train.py")
    finished = run_source(setup_code("fsdp", 4) + textwrap.dedent(source), *line, env=env)
    assert json_of(finished)["runs"][0]["verdict"] == "fits"
    assert finished.stderr.count("Compiling jit(__call__)") == 1
