"""On a real device, `run` leaves a script's process as Python would."""

import json
import os
import signal
import subprocess
import textwrap
import time

import psutil
import pytest
from support import assert_refused, command_line, details_of, json_of

from tfmem.device.cards import find_card
from tfmem.simulator.environment import simulated_environment
from tfmem.units import GIB, MIB

ON_CPU = ("--json", "--device=cpu", "train.py")


def test_files_forks_threads_and_exit_handlers(run_source, tmp_path):
    source = """
        import atexit, os, pickle, subprocess, sys, threading, time
        if os.fork() == 0:
            sys.exit(0)
        os.wait()
        import tensorflow as tf
        class Own:
            pass
        log = open("never_closed.txt", "w")
        def note(text):
            log.write(text + "\\n")
        def save():
            time.sleep(11)
            note(f"saved {pickle.loads(pickle.dumps(Own())).__class__.__name__}")
        def train():
            threading.main_thread().join()
            note(f"trained {tf.zeros([64, 1024, 256]).shape}")
        atexit.register(save)
        threading.Thread(target=train).start()
        note(f"{os.path.isabs(__file__)} {sys.argv} {sys.modules['__main__'].Own is Own}")
        subprocess.run('echo "from a child$TF_CPP_VMODULE." >&2', shell=True)
        sys.stdout.close()
        raise RuntimeError("training failed")
    """
    finished = run_source(source, *ON_CPU)
    [result] = json_of(finished, status=1)["runs"]
    assert (tmp_path / "never_closed.txt").read_text().splitlines() == [
        "True ['train.py'] True",
        "trained (64, 1024, 256)",
        "saved Own",
    ]
    assert "from a child." in finished.stderr
    assert result["devices"][0]["peak_bytes"] >= 64 * MIB


def test_each_phase_is_traced_and_the_scripts_own_peak_is_untouched(run_source):
    source = """
        import os, keras, numpy as np, tensorflow as tf
        tf.zeros([8, 1024, 256])
        for width in (8, 8192):
            model = keras.Sequential([keras.Input([8]), keras.layers.Dense(width, "tanh")])
            model.compile("sgd", "mse")
            model.fit(np.ones((10240, 8), "float32"), np.ones((10240, 1)), 512, verbose=0)
            print("peak", tf.config.experimental.get_memory_info("CPU:0")["peak"] >= 8 * 2**20)
        os._exit(0)
    """
    finished = run_source(source, *ON_CPU)
    [result] = json_of(finished)["runs"]
    small, large = (each for each in result["script"]["phases"] if each["kind"] == "fit")
    assert (small["steps"], large["steps"], large["shortened"]) == (20, 20, False)
    assert small["peak_bytes"] < 8 * MIB < 16 * MIB < large["peak_bytes"]
    assert result["devices"][0]["peak"]["activations"] >= 16 * MIB
    assert finished.stderr.count("peak True") == 2


def started(tmp_path, source, *flags, **options):
    """Starts `run` as a job of its own, and returns once the script has printed a line."""
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    line = command_line("run", *flags, "train.py")
    options |= {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    # A shell's background job ignores SIGINT, and so would this.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    process = psutil.Popen(line, start_new_session=True, **options)
    assert process.stdout.readline() == "ready\n"
    return process


def test_a_signal_arrives_once_whoever_it_is_sent_to(tmp_path):
    source = """
        import os, signal, time
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _: os.write(1, f"{number}\\n".encode()))
        print("ready", flush=True)
        while not os.path.exists("done"):
            time.sleep(0.05)
    """
    process = started(tmp_path, source, "--device=cpu")
    for send in (os.killpg, os.kill):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            send(process.pid, number)
            assert process.stdout.readline() == f"{number.value}\n"
            time.sleep(1)  # for a second one to arrive, if it is going to
    (tmp_path / "done").touch()
    assert process.communicate()[0] == ""


def test_nothing_outlives_a_killed_command(tmp_path):
    source = """
        import subprocess, time
        subprocess.run("setsid sleep 600 > /dev/null & echo $! > $TMPDIR/daemon", shell=True)
        print("ready", flush=True)
        time.sleep(600)
    """
    (temporary := tmp_path / "tmp").mkdir()
    process = started(tmp_path, source, env=os.environ | {"TMPDIR": str(temporary)})
    daemon = psutil.Process(int(next(temporary.glob("*/tmp/daemon")).read_text()))
    family = [daemon, *process.children(recursive=True)]
    process.kill()

    def left():
        alive = [each for each in family if each.is_running() and each.status() != "zombie"]
        return [*alive, *temporary.iterdir()]

    deadline = time.monotonic() + 60
    while left() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert left() == []


@pytest.fixture
def as_if_physical(run_source):
    """Runs the physical card's code path, on the stand-in driver."""
    source = """
        import os, tensorflow as tf
        from tensorflow.python.eager import context
        tf.zeros([64, 1024, 256])
        options = context.context().config.gpu_options.experimental
        print("retries", not options.disallow_retry_on_allocation_failure)
    """

    def run(*flags, **variables):
        with simulated_environment(find_card("t4")) as card:
            words = ("--json", "--device=gpu", *flags, "train.py")
            finished = run_source(
                source, *words, env=card | {"CUDA_VISIBLE_DEVICES": "0"} | variables
            )
        assert "retries True" in finished.stderr
        return json_of(finished)["runs"][0]

    return run


@pytest.mark.parametrize(
    ("flags", "variables", "policy"),
    [
        ([], {}, "greedy"),
        ([], {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}, "growth"),
        (["--memory_policy=growth"], {}, "growth"),
    ],
)
def test_a_physical_cards_policy_changes_only_when_asked(as_if_physical, flags, variables, policy):
    result = as_if_physical(*flags, **variables)
    assert result["memory_policy"] == policy
    assert (result["devices"][0]["pool_bytes"] > 13 * GIB) == (policy == "greedy")


def test_a_physical_card_keeps_the_allocator_that_was_asked_for(as_if_physical):
    result = as_if_physical(TF_GPU_ALLOCATOR="cuda_malloc_async")
    [device] = result["devices"]
    assert device["peak_bytes"] == pytest.approx(64 * MIB, rel=0.01)
    assert device["pool_bytes"] is None
    assert "tells only the peak" in details_of(result)


def test_a_scripts_own_variables_do_not_break_the_simulated_card(run_source):
    source = """
        import os
        os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"
        os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc_async"
        import keras, numpy as np
        model = keras.Sequential([keras.Input([256]), keras.layers.Dense(4096, "tanh")])
        model.compile("adam", "mse")
        model.fit(np.ones((1024, 256), "float32"), np.ones((1024, 1)), 256, verbose=0)
    """
    [result] = json_of(run_source(source))["runs"]
    assert result["devices"][0]["peak"]["weights"] >= 4 * MIB
    assert "measured under the BFC allocator" in details_of(result)


def test_another_keras_backend_is_named(run_source):
    source = "import keras\nkeras.layers.Dense(1)(keras.Input([1]))"
    finished = run_source(source, env={"KERAS_BACKEND": "openvino"})
    [line] = [line for line in finished.stderr.splitlines() if line.startswith("tfmem: ")]
    assert_refused(finished.returncode, line, "openvino backend", "KERAS_BACKEND=tensorflow")


def notebook(*cells, language="python"):
    code = [{"cell_type": "code", "source": each.splitlines(True), "outputs": []} for each in cells]
    metadata = {"kernelspec": {"language": language}}
    title = {"cell_type": "markdown", "source": "# A title"}
    return json.dumps({"nbformat": 4, "metadata": metadata, "cells": [title, *code]})


def test_a_notebook_runs_by_cell_and_installs_nothing(run_source, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/rows.txt").write_text("40000")
    text = notebook(
        "%pip install -q absent\nif True:\n    !apt-get -y install absent\n!echo said $((6 * 7))",
        "%%bash\npython -m pip \\\n  install absent\necho bash ran",
        "import numpy as np, tensorflow as tf\n[rows] = !cat rows.txt",
        "\n%%time\nx = np.ones((int(rows), 256), 'float32')\ntf.constant(x)",
        "\n\ntf.zeros([2**20, 2**20])",
        "print('never', 'printed')",
    )
    (tmp_path / "work/book.ipynb").write_text(text, encoding="utf-8-sig")
    finished = run_source("", "--json", "work/book.ipynb")
    [result] = json_of(finished, status=3)["runs"]
    assert result["script"]["user_line"] == "book.ipynb, cell 5, line 3"
    assert result["script"]["big_inputs"][0]["line"] == "book.ipynb, cell 4, line 4"
    assert result["script"]["skipped_lines"] == [
        "`%pip install -q absent` (book.ipynb, cell 1)",
        "`apt-get -y install absent` (book.ipynb, cell 1)",
        "`python -m pip install absent` (book.ipynb, cell 2)",
    ]
    assert "said 42" in finished.stderr
    assert "bash ran" in finished.stderr
    assert "never printed" not in finished.stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (notebook("1")[:-9], "cut short"),
        ("<!DOCTYPE html>", "raw file"),
        ('{"worksheets": []}', "format 4"),
        (notebook(), "no code cells"),
        (notebook("1", language="R"), "in R"),
    ],
)
def test_bad_notebooks(in_process, tmp_path, text, said):
    (tmp_path / "book.ipynb").write_text(text)
    status, _, error = in_process("run", "book.ipynb")
    assert_refused(status, error, "book.ipynb", said)


def test_a_space_in_the_temporary_folder(run_source, tmp_path):
    (tmp_path / "my temp").mkdir()
    source = """
        import tensorflow as tf
        tf.function(tf.tanh, jit_compile=True)(tf.ones([1024, 1024]))
    """
    run = json_of(run_source(source, env={"TMPDIR": str(tmp_path / "my temp")}))["runs"][0]
    assert run["devices"][0]["peak_bytes"] >= 8 * 2**20
