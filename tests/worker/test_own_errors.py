"""What goes wrong in tfmem is reported as tfmem's, and what goes wrong in a script is not.

A release that has changed is stood for by changing the installed one as the worker imports it.
"""

import re
import shutil
from pathlib import Path

import msgspec
import pytest
from support import TINY_ALBERT, assert_refused, json_of, tfmem_command

import tfmem
from tfmem.analysis.assembly import capture_of_run
from tfmem.errors import BugError
from tfmem.job.protocol import Notes
from tfmem.traces.schemas import XSpace
from tfmem.traces.xplane import find_traces

SWALLOWS_EVERYTHING = """
try:
    import keras
    keras.layers.Dense(8)(keras.ops.ones([8, 8]))
except:
    print("swallowed")
"""


@pytest.fixture
def after_import(tmp_path):
    """Runs a command, and in its worker a statement on the module `m` once that is imported."""

    def run(module, statement, *line):
        site = tmp_path / "site"
        site.mkdir()
        (site / "sitecustomize.py").write_text(
            f"import wrapt\n@wrapt.when_imported({module!r})\ndef change(m):\n    {statement}"
        )
        (tmp_path / "train.py").write_text(SWALLOWS_EVERYTHING)
        return tfmem_command(*line, env={"PYTHONPATH": str(site)}, cwd=tmp_path)

    return run


def assert_tfmems_problem(status, error, *words):
    """Returns the log that the message names."""
    versions = (f"tfmem {tfmem.__version__}", "tensorflow 2.", "keras 3.", "Python 3.")
    assert_refused(status, error, "a problem in tfmem", *versions, *words)
    assert status == 1
    return Path(re.search("and the log: (.*)", error)[1]).read_text()


@pytest.mark.parametrize(
    ("module", "name", "line"),
    [
        ("keras.src.layers.layer", "Layer.__call__", ("run", "train.py")),
        (
            "tf_keras.src.optimizers.optimizer",
            "_BaseOptimizer._update_step_xla",
            ("diagnose", *TINY_ALBERT, "--nocache"),
        ),
    ],
)
def test_a_name_that_keras_has_lost(after_import, module, name, line):
    finished = after_import(module, f"del m.{name}", *line)
    assert name in assert_tfmems_problem(finished.returncode, finished.stderr, name)
    assert "MiB" not in finished.stdout


def test_a_name_that_keras_has_lost_does_not_cost_a_real_run(after_import):
    line = ("run", "--json", "--device=cpu", "train.py")
    finished = after_import("keras.src.layers.layer", "del m.Layer.stateless_call", *line)
    [reason] = json_of(finished)["runs"][0]["verdict_reasons"]
    assert reason["id"] == "hook_failed"
    assert "stateless_call" in reason["text"]
    assert "swallowed" not in finished.stderr


def test_an_error_in_a_hook_is_logged_and_the_script_never_sees_it(after_import):
    module = "tfmem.worker.backends.tensorflow.backend"
    finished = after_import(module, "del m.maker_of_variable", "run", "--json", "train.py")
    [result] = json_of(finished)["runs"]
    [reason] = result["verdict_reasons"]
    assert (result["verdict"], reason["id"]) == ("unknown", "hook_failed")
    assert "NameError" in reason["text"]
    assert "in _on_variable" in Path(result["capture_dir"], "worker.log").read_text()
    assert "swallowed" not in finished.stderr


def test_an_error_in_a_safeguard_ends_the_run_and_outlasts_a_bare_except(after_import, tmp_path):
    source = SWALLOWS_EVERYTHING.replace("except:", '    tf.io.gfile.makedirs("made")\nexcept:')
    (tmp_path / "writes.py").write_text(f"import tensorflow as tf{source}")
    finished = after_import(
        "tfmem.worker.script.remote_writes", "del m._REMOTE", "run", "writes.py"
    )
    log = assert_tfmems_problem(finished.returncode, finished.stderr, "NameError")
    assert "in _refuse_remote" in log
    assert finished.stdout == "swallowed\n"


def test_an_error_between_the_steps_of_a_plan(after_import):
    line = ("plan", *TINY_ALBERT, "--mode=infer", "--nocache")
    finished = after_import("tfmem.worker.models.trials", "m.time = None", *line)
    assert "trials.py" in assert_tfmems_problem(finished.returncode, finished.stderr, "NoneType")


def test_an_error_in_the_command_itself(in_process, monkeypatch, tiny, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delattr("tfmem.render.wording.setup")
    status, _, error = in_process("report", tiny["capture_dir"])
    assert "answer.py" in assert_tfmems_problem(status, error, "AttributeError")


def test_a_profiler_that_records_nothing(after_import):
    statement = "m.start = m.stop = lambda *_, **__: None"
    finished = after_import("tensorflow.python.profiler.profiler_v2", statement, "run", "train.py")
    assert "Created device" in assert_tfmems_problem(finished.returncode, finished.stderr, "trace")


def renamed(word):
    def change(data):
        space = XSpace.FromString(data)
        for plane in space.planes:
            for entry in (*plane.event_metadata, *plane.stat_metadata):
                entry.value.name = entry.value.name.replace(word, b"other")
        return space.SerializeToString()

    return change


@pytest.mark.parametrize(
    "change",
    [
        lambda _: b"",
        lambda _: b"\xff" * 99,
        *map(renamed, [b"Memory", b"addr", b"GPU_0", b"tfmem:"]),
    ],
    ids=["empty", "another format", "events", "fields", "allocator", "marks"],
)
def test_a_trace_that_cannot_be_read_gives_no_figure(tiny, tmp_path, change):
    folder = shutil.copytree(tiny["capture_dir"], tmp_path / "copy")
    [trace] = find_traces(folder)
    trace.write_bytes(change(trace.read_bytes()))
    with pytest.raises(BugError, match="trace"):
        capture_of_run(
            msgspec.json.decode((folder / "notes.json").read_bytes(), type=Notes), folder
        )


def test_an_error_that_passes_through_a_patch_is_still_the_scripts(tmp_path):
    source = """
import keras
layer = keras.layers.Dense(8)
layer(keras.ops.ones([8, 8]))
try:
    layer(keras.ops.ones([8, 9]))
except ValueError:
    keras.Sequential([layer]).fit(no_such_argument=1)
"""
    (tmp_path / "train.py").write_text(source)
    finished = tfmem_command("run", "--json", "train.py", cwd=tmp_path)
    assert json_of(finished, status=1)["runs"][0]["script"]["ending"] == "error"
    assert "no_such_argument" in finished.stderr
    assert "problem in tfmem" not in finished.stderr
