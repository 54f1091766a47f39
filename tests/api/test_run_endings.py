"""`run` as Python would: arguments, settings, errors, kills, and several workers."""

import json
import os
import socket
import subprocess

import pytest
from support import (
    SCRIPTS,
    assert_refused,
    command_line,
    finding_ids,
    flowing,
    json_of,
)

import tfmem
from tfmem.units import GIB

LOOP = """
import tensorflow as tf
weight = tf.Variable(tf.ones([1024, 256]))
def step():
    with tf.GradientTape() as tape:
        loss = weight * 2
    tape.gradient(loss, weight)
"""


def test_a_module_gets_its_arguments_and_keeps_its_settings_and_status(run_source):
    source = """
        import os, sys
        os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", CUDA_VISIBLE_DEVICES="1")
        import tensorflow as tf
        [card] = tf.config.list_physical_devices("GPU")
        limit = tf.config.LogicalDeviceConfiguration(1024)
        tf.config.set_logical_device_configuration(card, [limit])
        tf.zeros([1024, 1024])
        tf.config.experimental.reset_memory_stats("GPU:0")
        print(__name__, sys.argv[1:])
        sys.exit(7)
    """
    finished = run_source(source, "--card", "t4", "--json", "-m", "train", "--help", "--card=own")
    [result] = json_of(finished, status=7)["runs"]
    assert "__main__ ['--help', '--card=own']" in finished.stderr
    assert result["script"]["own_settings"] == ["a limit of 1,024 MiB"]
    assert (result["devices"][0]["pool_bytes"], result["memory_policy"]) == (GIB, "greedy")
    assert result["devices"][0]["peak_bytes"] >= 4 * 1024 * 1024
    assert "own device settings were kept" in tfmem.load(result["capture_dir"]).details()


def test_running_out_of_memory_gets_a_post_mortem(run_source):
    source = """
        import tensorflow as tf
        kept = [tf.zeros([256, 1024, 1024]) for _ in range(3)]
        @tf.function
        def widen(tensor):
            return tf.tile(tensor, [2, 1, 1])
        widen(kept[0])
    """
    finished = run_source(
        source, "--memory_limit=4GiB", "--memory_policy=greedy", "--details", "train.py"
    )
    text = flowing(finished.stdout)
    assert finished.returncode == 3
    assert "ResourceExhaustedError" in finished.stderr
    assert "2.0 GiB for a float32[512, 1024, 1024] tensor (Tile) at train.py, line 6" in text
    assert "with 3.0 GiB live" in text
    assert "The pool is full" in text


def test_an_error_before_tensorflow_comes_through(run_source):
    finished = run_source("raise KeyError('mine')")
    assert finished.returncode == 1
    assert finished.stderr.count('File "') == 1
    assert "KeyError: 'mine'" in finished.stderr
    assert "nothing was measured" in finished.stderr


def test_loops_on_uncomputed_values_end_and_are_flagged(run_source):
    source = """
        import tensorflow as tf
        weight = tf.Variable(tf.ones([1024, 1024]))
        def shrink(x):
            while tf.reduce_sum(x) > 1:
                x = x @ weight
            return x
        shrink(weight + 0)
        tf.function(shrink)(weight + 0)
        tf.function(shrink, jit_compile=True)(weight + 0)
        print(int(tf.reduce_sum(tf.range(5, dtype=tf.int64) ** 2)))
    """
    finished = run_source(source)
    [result] = json_of(finished)["runs"]
    assert "train.py, line 5 (Python) and while (While)" in result["findings"][0]["text"]
    assert "\n30\n" in finished.stderr


def test_a_killed_script_leaves_its_samples(run_source):
    finished = run_source(LOOP + "import os\nfor _ in range(5): step()\nos.kill(os.getpid(), 9)")
    [result] = json_of(finished, status=137)["runs"]
    assert (result["outcome"], result["script"]["ending"]) == ("failed", "killed")
    assert [sample["step"] for sample in result["script"]["samples"]] == [1, 2, 3, 4, 5]
    assert result["devices"][0]["peak_bytes"] > 0


def test_samples_outlast_the_command_being_killed_too(run_source, in_process):
    killing = "import os\nfor _ in range(5): step()\nos.kill(os.getppid(), 9); os._exit(0)"
    assert run_source(LOOP + killing).returncode == -9
    status, out, _ = in_process("report", "tfmem_captures")
    assert status == 0
    assert "killed or cut short after 5 training steps" in flowing(out)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_each_worker_of_a_cluster_writes_its_own_capture(tmp_path, in_process):
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    line = command_line("run", "--timeout=200", "--output_dir=both", SCRIPTS / "two_workers.py")
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    workers = []
    for index in range(2):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        workers.append(subprocess.Popen(line, cwd=tmp_path, env=direct | {"TF_CONFIG": config}))
    assert [worker.wait() for worker in workers] == [0, 0]
    runs = json.loads(in_process("report", "--json", "both")[1])["runs"]
    assert sorted(run["script"]["worker"] for run in runs) == ["worker 0", "worker 1"]
    for result in runs:
        assert result["script"]["steps"] == 4
        assert result["devices"][0]["peak"]["optimizer"] >= 2 * 4 * 512 * 512
        assert "unreliable_simulation" not in finding_ids(result)
    assert "Side by side" in flowing(in_process("report", "--details", "both")[1])


@pytest.mark.parametrize(
    ("given", "said"),
    [([], "Name a script"), (["missing.py"], "no script"), (["--steps=0", __file__], "steps must")],
)
def test_bad_commands(in_process, given, said):
    status, _, error = in_process("run", *given)
    assert_refused(status, error, said)
