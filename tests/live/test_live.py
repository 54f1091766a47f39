"""The tools for use inside a program: track, the callback and isolate."""

import importlib
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import tfmem
from tfmem.device.cards import ASSUMED_CONTEXT_BYTES
from tfmem.units import MIB


def mib(count):
    import tensorflow as tf

    return tf.raw_ops.Empty(shape=[count, MIB // 4], dtype=tf.float32)


def nested_blocks():
    @tfmem.track
    def briefly():
        mib(32)

    kept = [mib(4)]
    with tfmem.track() as outer:
        mib(64)
        with tfmem.track() as inner:
            kept.append(mib(8))
        briefly()
    blocks = (outer, inner, briefly.memory)
    return [(each.peak_bytes // MIB, each.change_bytes // MIB) for each in blocks], str(inner)


def test_an_inner_block_does_not_hide_the_outer_ones_peak(on_card):
    figures, text = on_card(nested_blocks)
    assert figures == [(68, 8), (12, 8), (44, 0)]
    assert text == "GPU:0: peak 12 MiB, change +8.0 MiB (simulated)"


def tracked_without_a_card():
    with tfmem.track() as block:
        mib(1)
    return block.peak_bytes, block.change_bytes


def test_without_a_count_the_figures_are_unknown(on_card):
    assert on_card(tracked_without_a_card, count=0) == (None, None)


def fit_with_callback(library, folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from tfmem.worker.backends.tensorflow.values import eager

    eager.install()
    tfmem.configure(memory_limit=1024)
    keras = importlib.import_module(library)
    model = keras.Sequential([keras.Input([1024]), keras.layers.Dense(1024)])
    model.compile("sgd", "mse", jit_compile=False)
    data = np.ones((96, 1024), "float32")
    callback = tfmem.MemoryCallback(folder, every=2, trace_steps=[3, 4])
    model.fit(
        data, data, 32, epochs=2, validation_data=(data, data), callbacks=[callback], verbose=0
    )
    events = EventAccumulator(str(folder / "memory")).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_the_callback_writes_scalars_and_a_trace(on_card, tmp_path, library):
    scalars = on_card(fit_with_callback, library, tmp_path)
    live, peak, pool, process = (
        dict(scalars[f"memory/GPU:0/{name}"]) for name in ("live", "peak", "pool", "process")
    )
    assert list(live) == [2, 4, 6]
    assert 4 <= live[6] <= peak[6] - 4  # the weights, and then their gradient too
    assert (pool[6], process[6]) == (1024, 1024 + ASSUMED_CONTEXT_BYTES // MIB)
    assert tfmem.load(tmp_path).to_dict()["runs"][0]["devices"][0]["peak_bytes"] >= 8 * MIB


def pools_around_isolation():
    from tfmem.device.nvml import ProcessMeter

    def in_child(limit):
        import tensorflow as tf

        meter = ProcessMeter(0)
        tfmem.configure(memory_limit=limit)
        tf.zeros([256, 1024])
        return meter.read()[0] - ASSUMED_CONTEXT_BYTES

    return tfmem.isolate(in_child, 512), ProcessMeter(0).read()[0]


def test_an_isolated_call_has_its_own_card_and_leaves_none_held(on_card):
    assert on_card(pools_around_isolation) == (512 * MIB, None)


def test_isolate_passes_on_output_results_and_errors(capsys):
    assert tfmem.isolate(lambda word: print(word) or os.getpid(), word="hello") != os.getpid()
    assert capsys.readouterr().out == "hello\n"
    with pytest.raises(ZeroDivisionError):
        tfmem.isolate(lambda: 1 / 0)
    with pytest.raises(tfmem.TfmemError, match="was killed"):
        tfmem.isolate(lambda: os.kill(os.getpid(), 9))
    with pytest.raises(tfmem.TfmemError, match="result back"):
        tfmem.isolate(lambda: (each for each in "ab"))


def test_isolate_returns_beside_helpers_that_the_call_started(tmp_path):
    def start_helpers():
        threading.Thread(target=time.sleep, args=[600]).start()
        return subprocess.Popen(["sleep", "600"], stderr=subprocess.DEVNULL).pid

    helper = psutil.Process(tfmem.isolate(start_helpers))
    assert helper.name() == "sleep"
    helper.kill()


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_an_isolated_call_ends_with_its_parent(tmp_path, sent):
    code = "import os, time, tfmem; tfmem.isolate(lambda: (print(os.getpid()), time.sleep(600)))"
    variables = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], stdout=-1, env=variables) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.send_signal(sent)
    deadline = time.monotonic() + 30
    while any(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(tmp_path.iterdir())
    _, alive = psutil.wait_procs([child], timeout=1)
    assert [each.status() for each in alive] in ([], ["zombie"])


def under_each_spelling():
    import tensorflow as tf

    peaks = []
    mib(1)  # with which the device makes its own scratch
    for name in ("gpu:0", "/GPU:0", "/device:GPU:0", "GPU", tf.config.list_logical_devices()[-1]):
        with tfmem.track(name) as outer:
            mib(25)
            with tfmem.track():
                mib(1)
        with tfmem.track(name) as reset:
            mib(25)
            tf.config.experimental.reset_memory_stats("/gpu:0")
        peaks += [each.peak_bytes - each.start_bytes for each in (outer, reset)]
    with tfmem.track("CPU:0") as uncounted, pytest.raises(tfmem.UsageError, match="GPU:0"):
        tfmem.track("GPU:7").__enter__()
    return peaks, uncounted.peak_bytes


def test_a_peak_survives_any_spelling_and_the_programs_own_reset(on_card):
    assert on_card(under_each_spelling) == ([25 * MIB] * 10, None)


def interrupted_and_then_in_groups(library, folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    keras, data = importlib.import_module(library), np.ones((12, 4), "float32")
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4)])
    model.compile("sgd", "mse", jit_compile=False, steps_per_execution=5)

    class Interrupt(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            raise KeyboardInterrupt

    first = tfmem.MemoryCallback(folder / "first", trace_steps=[1])
    with pytest.raises(KeyboardInterrupt):
        model.fit(data, data, 1, callbacks=[first, Interrupt()], verbose=0)
    model.fit(data, data, 1, callbacks=[tfmem.MemoryCallback(folder, trace_steps=[8])], verbose=0)
    events = EventAccumulator(str(folder / "memory")).Reload()
    return [event.step for event in events.Scalars("memory/CPU:0/live")]


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_the_callback_after_ctrl_c_and_with_steps_per_execution(on_card, tmp_path, library):
    env = {"TF_CPU_ALLOCATOR_USE_BFC": "true"}
    steps = on_card(interrupted_and_then_in_groups, library, tmp_path, count=0, env=env)
    assert steps == [5, 10, 12]
    assert len(list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))) == 1
