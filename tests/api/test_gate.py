"""A gate fails on growth, on a limit and on `unknown`, and names the lines at fault."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace
from support import ROOT, TINY_ALBERT, assert_refused, flowing, made_up, saved, tensor

import tfmem
from tfmem.capture.records import Frame, PeakRange
from tfmem.capture.scripts import ScriptFacts
from tfmem.units import GIB

TRAIN = """\
import keras, numpy as np
x = inputs = keras.Input([128, 8])
x = keras.layers.Dense(512, "relu")(x)
x = keras.layers.Dense(4000, "gelu")(x)
model = keras.Model(inputs, keras.layers.Dense(1)(x))
model.compile("sgd", "mse", jit_compile=False)
print("training")
model.fit(np.ones((256, 128, 8)), np.ones((256, 128, 1)), 128, verbose=0)
"""


def example(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/gate.md").read_text(), re.S)[1]


def test_the_manuals_job_fails_on_a_wider_layer_and_names_it(tmp_path, in_process):
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "train.py").write_text(TRAIN)
    setup = "git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm base"
    setup += "; git update-ref refs/remotes/origin/main HEAD"
    subprocess.run(["bash", "-ec", setup], cwd=checkout, check=True)
    (checkout / "train.py").write_text("# Every line moves.\n\n" + TRAIN.replace("4000", "4400"))
    variables = {
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_BASE_REF": "main",
        "GITHUB_STEP_SUMMARY": str(summary := tmp_path / "summary.md"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    step = yaml.safe_load(example("yaml"))["jobs"]["memory"]["steps"][-1]["run"]
    job = subprocess.run(
        ["bash", "-ec", step], cwd=checkout, env=os.environ | variables, capture_output=True
    )
    assert job.returncode == 4, job.stderr
    assert re.search(rb"tfmem: train.py peaks at .* It grew at train.py:6 \(\d+ MiB\)", job.stderr)
    assert b"train.py:5 " not in job.stderr
    assert summary.read_text().startswith("**The gate failed: train.py peaks at")
    assert '| train.py:6 | x = keras.layers.Dense(4400, "gelu")(x) |' in summary.read_text()
    status, out, _ = in_process("report", "baseline", "--baseline=baseline", "--fail_growth=0")
    assert (status, "The gate passed." in out) == (0, True)


def test_the_manuals_pytest_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example("python"), names := {})
    source = "import sys, tensorflow as tf\nassert sys.argv[1:] == ['--epochs', '1']\n"
    Path("train.py").write_text(f"{source}tf.zeros([2**28])")
    names["test_training_fits_a_t4"]()
    Path("train.py").write_text(f"{source}kept = [tf.zeros([2**27]) for _ in range(25)]")
    with pytest.raises(AssertionError, match=r"(?s)is not below 12,288 MiB.*train.py:3 "):
        names["test_training_fits_a_t4"]()


def test_assert_fits_takes_a_model_and_passes_nothing_but_fits(tiny, tmp_path):
    flags = {"config_overrides": TINY_ALBERT[1].partition("=")[2], "output_dir": tmp_path}
    assert tfmem.assert_fits("albert-base-v2", below="1GiB", **flags).fits
    with pytest.raises(AssertionError, match=r"is not below 1\.0 MiB"):
        tfmem.assert_fits("albert-base-v2", below=1, **flags)
    (script := tmp_path / "train.py").write_text("import tensorflow as tf\ntf.ones(999)\n1 / 0")
    with pytest.raises(AssertionError, match="It is unknown whether"):
        tfmem.assert_fits(script, output_dir=tmp_path)
    script.write_text("pass")
    with pytest.raises(AssertionError, match="nothing was measured"):
        tfmem.assert_fits(script, output_dir=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "flags", "said"),
    [
        (["missing.py"], {}, "There is no script"),
        ([__file__, "--epochs 3"], {}, "Give a list"),
        ([__file__], {"cart": "t4"}, "card"),
        ([__file__], {"recompute": "no"}, "wrong kind"),
        ([__file__], {"steps": 0}, "steps"),
        ([__file__], {"backend": "jax,tensorflow"}, "backend"),
        ([__file__], {"below": 12 * GIB}, "A bare number is in MiB"),
        (["albert-base-v2", ["--epochs"]], {}, "args are for a script"),
        ([object()], {}, "file.py:function"),
    ],
)
def test_a_wrong_argument_is_no_failed_assertion(arguments, flags, said):
    with pytest.raises(tfmem.UsageError, match=said):
        tfmem.assert_fits(*arguments, **flags)


def test_diagnose_has_the_gate_and_names_layers(tiny, in_process, tmp_path):
    baseline = saved(made_up(tensor("weights", 1, layer="pooler")), tmp_path / "small")
    line = ("diagnose", *TINY_ALBERT, "--format=markdown")
    status, out, _ = in_process(*line, f"--baseline={tiny['capture_dir']}", "--fail_growth=1%")
    assert (status, out.splitlines()[0]) == (0, "**The gate passed.**")
    status, out, error = in_process(*line, f"--baseline={baseline}", "--fail_growth=1%")
    assert (status, "setup was another" in out) == (4, True)
    assert re.search(r"It grew at \S*albert_layer", error)


def test_run_passes_no_unknown(run_source):
    source = "import tensorflow as tf\nx = tf.ones([999, 999])\ntf.ones(int(tf.argmax(x @ x)[0]))"
    finished = run_source(source, "--fail_above=9GiB", "train.py")
    assert finished.returncode == 4
    assert "The gate failed: train.py may peak above" in flowing(finished.stdout)


def test_report_passes_no_doubt_about_the_card(in_process, tmp_path):
    spread = PeakRange(low=GIB, high=None, most_needed=16 * GIB)
    doubted = made_up(tensor("activations", 1024), device={"peak_range": spread})
    assert in_process("report", saved(doubted, tmp_path / "run"), "--fail_above=2GiB")[0] == 4


@pytest.mark.parametrize("command", ["run", "diagnose"])
@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--fail_growth=5%", "needs --baseline"),
        ("--baseline=missing", "no file or folder"),
        ("--fail_above=much", "Write a size"),
        ("--format=xml", "markdown"),
    ],
)
def test_a_wrong_flag_is_refused_before_anything_runs(in_process, tmp_path, command, flag, said):
    status, _, error = in_process(command, flag, *([__file__] if command == "run" else TINY_ALBERT))
    assert_refused(status, error, said)
    assert list(tmp_path.iterdir()) == []


def of_lines(file, source, sizes):
    made = (tensor("activations", mib, stack=(Frame(file, n, "f"),)) for n, mib in sizes.items())
    script = ScriptFacts(command=[file], ending="finished")
    return replace(made_up(*made, sources={file: source}), workload=None, script=script)


def test_lines_are_followed_through_a_rename_a_move_and_an_edit(in_process, tmp_path):
    before = of_lines("/a/old.py", "one(1)\ntwo(200)\nthree(3)\n", {1: 900, 2: 200, 3: 500})
    after = of_lines(
        "/b/new.py", "new()\none(1)\n\ntwo(250)\nthree(3)", {1: 20, 2: 900, 4: 250, 5: 500}
    )
    saved(before, tmp_path / "before"), saved(after, tmp_path / "after")
    error = in_process("report", "after", "--baseline=before", "--fail_growth=1%")[2]
    assert error.endswith("It grew at new.py:4 (50 MiB) and new.py:1 (20 MiB).\n")
