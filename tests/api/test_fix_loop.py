"""From running out of memory to the lines at fault, the largest batch, and a change that fits."""

import json
import shlex
from pathlib import Path

import pytest
from support import (
    BLOCKS_PLAN,
    SCRIPTS,
    assert_refused,
    commands_in,
    details_of,
    finding_ids,
    flowing,
    json_of,
    slow,
    tfmem_command,
)

import tfmem
from tfmem.simulator.engines import find_cudnn
from tfmem.units import GIB, MIB

BLOCKS = SCRIPTS / "blocks.py"
SMALL = "--card=4096MiB@7.5"


def line_of(comment):
    lines = BLOCKS.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(comment))


def planned(once):
    return once("plan", *BLOCKS_PLAN, status=3)


def planned_without_xla(once):
    return once("plan", SMALL, "--only_remedies=recompute", BLOCKS, "keras", "noxla")


def test_without_xla_the_need_is_the_peak_on_a_large_card(once):
    [small] = once("run", SMALL, BLOCKS, "tf_keras", "noxla", status=3)["runs"]
    [large] = once("run", "--card=64GiB@7.5", BLOCKS, "tf_keras", "noxla")["runs"]
    needed, whole = small["devices"][0]["needed"], large["devices"][0]
    assert whole["needed"] is None
    assert needed["peak_bytes"] == pytest.approx(whole["peak_bytes"], rel=0.02)
    assert needed["peak_bytes"] == sum(needed["peak"].values()) > 4 * GIB
    assert needed["lines"][0]["line"] == line_of("# inside a block")
    assert needed["lines"][0]["peak"]["activations"] > 0.9 * needed["peak"]["activations"]
    assert "convolution" in whole["blocks"]


def test_a_step_that_was_never_reached_is_still_said_to_be_compiled(once):
    line = ("--memory_limit=100MiB", SCRIPTS / "causes.py", "flatten")  # less than Adam needs
    [result] = once("run", *line, status=3)["runs"]
    assert (result["script"]["steps"], result["compiled"]) == (0, "the whole step")


def test_checkpointing_finds_a_functional_models_blocks(once):
    plain, recomputed = (
        once("run", "--card=64GiB@7.5", *flags, BLOCKS, "tf_keras", "noxla")["runs"][0]
        for flags in ([], ["--recompute"])
    )
    assert plain["devices"][0]["peak_bytes"] > 1.5 * recomputed["devices"][0]["peak_bytes"]


def test_under_xla_the_need_covers_the_request_and_is_traced_to_lines(blocks_under_xla):
    [device], failure = blocks_under_xla["devices"], blocks_under_xla["failure"]
    needed = device["needed"]
    assert needed["peak_bytes"] >= failure["requested_bytes"] + failure["in_use_bytes"]
    assert needed["peak"]["gradients"] <= needed["peak"]["weights"]
    top = needed["lines"][0]
    assert (Path(top["file"]), top["line"], top["function"]) == (
        BLOCKS,
        line_of("# inside a block"),
        "call",
    )
    assert top["peak"]["activations"] > 0.9 * needed["peak"]["activations"]
    frames = [frame["line"] for frame in needed["largest_tensors"][0]["stack"]]
    assert frames == [line_of("# each block"), line_of("# inside a block")]
    layer = needed["layers"][0]
    assert (layer["path"], layer["count"]) == ("Block *", 6)
    assert layer["peak"]["weights"] > 0.99 * needed["peak"]["weights"]
    assert layer["peak"]["optimizer"] > 0.99 * needed["peak"]["optimizer"]

    text = str(tfmem.load(blocks_under_xla["capture_dir"]))
    assert "It misses by" in flowing(text)
    assert "return x + self.down(self.up(x))" in text
    assert shlex.split(text.splitlines()[-4]) == [
        *("tfmem", "plan", SMALL, "--remedies", "--batch_size=900"),
        *(str(BLOCKS), "keras", "xla", "{batch}"),
    ]


def test_eager_tensors_have_their_lines_and_fragmentation_is_told_from_size(run_source):
    source = """\
        import tensorflow as tf
        weights = []
        for size in (200, 400, 900):
            tf.random.uniform((size, 256, 1024))
            weights.append(tf.random.uniform((size // 2 + 100, 256, 1024)))
        tf.random.uniform((1500, 256, 1024))
    """
    finished = run_source(source, "--json", SMALL, "--memory_policy=growth", "train.py")
    [result] = json_of(finished, status=3)["runs"]
    lines = [
        (each["line"], each["bytes"] // MIB) for each in result["devices"][0]["needed"]["lines"]
    ]
    assert lines == [(6, 1500), (5, 1106), (4, 0)]  # the first op makes TensorFlow's own scratch
    assert "fragmentation" in finding_ids(result)
    assert "the cause is fragmentation" in details_of(result)
    # Growth was tfmem's choice, and not the script's, so it is not held against it.
    [result] = json_of(run_source(source, "--json", SMALL, "train.py"))["runs"]
    assert result["memory_policy"] == "greedy"


@pytest.mark.parametrize(
    ("plan", "xla"),
    [(planned, "xla"), pytest.param(planned_without_xla, "noxla", marks=pytest.mark.slow)],
)
def test_the_planned_batch_fits_and_five_percent_more_does_not(once, tmp_path, plan, xla):
    [row] = plan(once)["plans"]
    once("run", SMALL, BLOCKS, "keras", xla, str(row["max_batch"]))
    line = ("--json", SMALL, BLOCKS, "keras", xla, int(row["max_batch"] * 1.05))
    [beyond] = json.loads(tfmem_command("run", *line, cwd=tmp_path).stdout)["runs"]
    # Without XLA, swapping to the host is a race that a run can win, and the verdict then says so.
    allowed = [["out_of_memory"], *[["swaps_to_host"]] * (xla == "noxla")]
    assert [reason["id"] for reason in beyond["verdict_reasons"]] in allowed


@pytest.mark.parametrize("remedy", ["gradient_accumulation", "mixed_precision", *slow("recompute")])
def test_the_printed_lines_give_the_promised_batch(once, tmp_path, remedy):
    xla = "noxla" if remedy == "recompute" else "xla"  # as XLA recomputes by itself
    plan = planned(once) if xla == "xla" else planned_without_xla(once)
    [result] = (each for each in plan["remedies"] if each["id"] == remedy)
    assert result["max_batch"] > 1.5 * plan["plans"][0]["max_batch"]
    lines = BLOCKS.read_text().splitlines()
    for edit in reversed(result["edits"]):
        assert edit["code"] in result["code"]
        lines.insert(edit["line"] - 1, edit["code"])
    (tmp_path / "edited.py").write_text("\n".join(lines))
    line = ("--json", SMALL, "edited.py", "keras", xla, result["max_batch"])
    json_of(tfmem_command("run", *line, cwd=tmp_path))


def test_the_cheapest_set_is_confirmed_by_the_same_flags_on_run(once):
    best = planned(once)["combination"]
    # Three parts leave room for the assumed scratch, but not for the most that cuDNN offers.
    parts = 5 if find_cudnn() else 3
    assert (best["remedies"], best["gradient_accumulation"]) == (["gradient_accumulation"], parts)
    assert best["verdict"] == "fits"
    page = Path(planned(once)["plan_dir"], "plan.md").read_text()
    assert "A sure batch fits in the worst case" in flowing(page)
    [(_, flags)] = commands_in(page)
    assert flags == {"card": "4096MiB@7.5", "gradient_accumulation": parts, "batch_size": 900}
    line = (SMALL, f"--gradient_accumulation={parts}", BLOCKS, "keras", "xla", "900")
    [result] = once("run", *line)["runs"]
    assert result["verdict"] == best["verdict"]
    assert result["devices"][0]["peak_bytes"] == pytest.approx(best["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(("keras", "xla"), [("keras", "--xla"), ("tf_keras", "--noxla")])
def test_every_remedy_at_once(once, keras, xla):
    flags = ("--mixed_precision", "--recompute", "--gradient_accumulation=2", "--lighter_optimizer")
    line = (SMALL, *flags, xla, "--batch_size=2048", BLOCKS, keras, "xla")
    [result] = once("run", *line)["runs"]
    assert (result["compiled"] == "the whole step") == (xla == "--xla")
    assert result["script"]["steps"] == 8
    assert "shared_layers" not in finding_ids(result)


def test_only_a_data_sets_last_batch_is_varied_on_each_card(tmp_path):
    source = """
import tensorflow as tf
weight = tf.Variable(tf.ones([64, 2**16]))
for rows in tf.data.Dataset.range(64 * 15_000, output_type=tf.float32).batch(64).batch(8):
    tf.function(lambda x: x @ weight)(rows)
    break
"""
    (tmp_path / "train.py").write_text(source)
    plan = json_of(
        tfmem_command("plan", "--json", "--card=4096MiB@7.5,t4", "train.py", cwd=tmp_path)
    )
    small, large = plan["plans"]
    assert small["max_batch"] == pytest.approx(small["pool_bytes"] / 2**18, rel=0.06)
    assert (large["max_batch"], large["limited_by"]) == (15_000, "data")


@pytest.mark.parametrize("first", ["", "os.environ['TF_ENABLE_ONEDNN_OPTS'] = '0'"])
def test_each_trial_starts_afresh(tmp_path, first):
    source = f"""
import os, sys, tempfile
{first}
assert not ({bool(first)} and "tensorflow" in sys.modules), "its setting came too late"
import tensorflow as tf
for path in ("marker", os.path.join(tempfile.gettempdir(), "marker")):
    open(path, "x").close()
tf.zeros([int(sys.argv[1]), 1024, 1024])
"""
    (tmp_path / "train.py").write_text(source)
    plan = json_of(tfmem_command("plan", "--json", SMALL, "train.py", "{batch}", cwd=tmp_path))
    [row] = plan["plans"]
    assert row["limited_by"] == "memory"
    assert row["max_batch"] == pytest.approx(row["pool_bytes"] / 2**22, rel=0.06)


def test_a_keras_3_model_is_measured_as_it_was_compiled(tmp_path):
    (tmp_path / "net.py").write_text(
        "import keras\n"
        "def build():\n"
        "    model = keras.Sequential([keras.Input([512]), keras.layers.Dense(512)])\n"
        "    model.compile(keras.optimizers.SGD(momentum=0.9), 'mse')\n"
        "    return model\n"
    )
    line = ("diagnose", "--json", "--model=net.py:build")
    [result] = json_of(tfmem_command(*line, cwd=tmp_path))["runs"]
    assert (result["workload"]["optimizer"], result["compiled"]) == ("sgd", "the whole step")
    tensors = result["devices"][0]["largest_tensors"]
    slots = [each for each in tensors if each["category"] == "optimizer" and each["shape"]]
    assert [each["shape"] for each in slots] == [[512, 512], [512]]
    assert sum(each["requested_bytes"] for each in slots) == result["weights"]["trainable_bytes"]
    [result] = json_of(tfmem_command(*line, "--noxla", "--optimizer=adam", cwd=tmp_path))["runs"]
    assert (result["workload"]["optimizer"], result["compiled"]) == ("adam", None)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--device=cpu"], "only on a simulated card"),
        (["--model=albert-base-v2"], "--model is for a model"),
        (["--remedies", "--card=t4,l4"], "one set of cards"),
        (["--batch_size=0"], "batch_size must"),
    ],
)
def test_bad_plans_of_a_script(in_process, flags, said):
    status, _, error = in_process("plan", *flags, BLOCKS)
    assert_refused(status, error, said)


def test_the_batch_flag_is_the_whole_batch_of_a_script_that_accumulates(run_source):
    source = """
        import keras, numpy as np
        from tfmem.remedies import accumulate
        model = keras.Sequential([keras.Input([8]), keras.layers.Dense(8)])
        model.compile("sgd", "mse", jit_compile=False)
        accumulate(model, parts=4)
        model.fit(np.ones((64, 8)), np.ones((64, 8)), batch_size=8, verbose=0)
    """
    [result] = json_of(run_source(source, "--json", "--batch_size=32", "train.py"))["runs"]
    assert result["script"]["steps"] == 64 // (32 // 4)


def test_the_batch_flag_reaches_a_fit_that_runs_beside_another(run_source):
    source = """
        import threading, keras, numpy as np
        both = threading.Barrier(2)
        def fit():
            model = keras.Sequential([keras.Input([8]), keras.layers.Dense(8)])
            model.compile("sgd", "mse", jit_compile=False)
            waits = keras.callbacks.LambdaCallback(on_train_begin=lambda _: both.wait())
            history = model.fit(np.ones((64, 8)), np.ones((64, 8)), 8, 1, 0, [waits])
            assert history.params["steps"] == 2
        (other := threading.Thread(target=fit)).start()
        while not both.n_waiting:
            pass
        fit()
    """
    [result] = json_of(run_source(source, "--json", "--batch_size=32", "train.py"))["runs"]
    assert result["verdict"] == "fits"


def test_a_flag_that_changes_nothing_is_refused(run_source):
    finished = run_source("import tensorflow as tf\ntf.zeros(9)", "--batch_size=8", "train.py")
    assert_refused(finished.returncode, finished.stderr, "no batch size to vary", "{batch}")
