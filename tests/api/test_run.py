"""`run` on ordinary scripts."""

import os

import pytest
from support import (
    ONE_OP_AT_A_TIME,
    SCRIPTS,
    details_of,
    finding_ids,
    json_of,
    large_requests,
    requested_peak,
    slow,
)

from tfmem.units import MIB

# Of each script, its findings beside greedy_preallocation.
FINDINGS = {
    "dense_keras3": {"optimizer_state"},
    "dense_tf_keras": {"optimizer_state"},
    "sparse_embeddings": {"optimizer_state"},
    "attention": {"attention_quadratic"},
    "eager_loop": set(),
    "conv_net": {"batch_norm_unfused"},
    "resnet50": {"batch_norm_unfused"},
    "recurrent": set(),
    "recurrent_loop": set(),
    "mixed_precision": set(),
    "dense_xla": set(),  # whose trials take less than the least overhead that is named
}
# Both of these would move the findings: the order of ops, and whether NVIDIA's cuDNN is installed.
ALWAYS_ALIKE = ONE_OP_AT_A_TIME | {"TFMEM_CUDNN_DIR": os.devnull}


@pytest.fixture
def run(once):
    def run_script(name, *arguments, flags=(), env=None):
        return once("run", *flags, SCRIPTS / f"{name}.py", *arguments, env=env)["runs"][0]

    return run_script


def run_healthy(run, script):
    result = run(script, env=ALWAYS_ALIKE)
    [device] = result["devices"]
    assert result["verdict"] == "fits"
    assert result["script"]["steps"] > 0
    assert set(finding_ids(result)) == {"greedy_preallocation", *FINDINGS[script]}
    assert sum(device["peak"].values()) == device["peak_bytes"]
    assert device["peak"]["weights"] > 0
    return result


@pytest.mark.parametrize(
    "script",
    ["dense_keras3", "sparse_embeddings", *slow("dense_tf_keras", "attention", "eager_loop")],
)
def test_a_script_asks_for_what_it_does_with_real_arithmetic(run, script):
    """The same tensors are asked for. Their peak rests on the order of ops, within a stated bound.

    Nothing fixes that order on the CPU, whose executor goes by how long each kernel has taken.
    """
    simulated, real = run_healthy(run, script), run(script, flags=["--device=cpu", "--steps=3"])
    batches_a_step = 2 if script == "dense_tf_keras" else 1  # by steps_per_execution
    assert simulated["script"]["steps"] * batches_a_step >= 32
    assert real["script"]["steps"] == 3
    copied_to_the_card = large_requests(simulated, "SameWorkerRecvDone")
    assert large_requests(real)
    assert large_requests(simulated) == large_requests(real) | copied_to_the_card
    assert 0.9 < requested_peak(real) / requested_peak(simulated) < 1.5
    assert "by up to half" in details_of(simulated)
    [device] = simulated["devices"]
    assert device["peak"]["optimizer"] > 0
    if script != "sparse_embeddings":  # whose peak may come after the backward pass
        assert device["peak"]["activations"] > 0
    assert device["peak"]["unattributed"] < 0.02 * device["peak_bytes"]


@pytest.mark.parametrize(
    "script",
    ["conv_net", "recurrent", *slow("dense_xla", "mixed_precision", "recurrent_loop", "resnet50")],
)
def test_the_simulated_card_holds_it(run, script):
    assert run_healthy(run, script)["devices"][0]["peak"]["activations"] > 0


def test_each_of_two_cards_holds_its_own_replica(run):
    result = run("mirrored", flags=["--gpus=2"])
    assert [device["label"] for device in result["devices"]] == ["GPU:0", "GPU:1"]
    for device in result["devices"]:
        assert device["peak"]["weights"] == pytest.approx(2 * MIB, rel=0.01)
        assert device["peak"]["optimizer"] == pytest.approx(4 * MIB, rel=0.01)
    assert "replicas" in finding_ids(result)


@pytest.mark.slow
def test_fit_peaks_where_diagnose_does(run, diagnose):
    fitted = run("albert_fit", "2")
    measured = diagnose("--model=albert-base-v2", "--config_overrides=num_hidden_layers=2")
    assert fitted["devices"][0]["peak_bytes"] == pytest.approx(
        measured["devices"][0]["peak_bytes"], rel=0.03
    )
    assert fitted["workload"]["parameters"] == measured["workload"]["parameters"]
    assert "shared_layers" in finding_ids(fitted)


@pytest.mark.parametrize("mode", ["graph", *slow("eager")])
def test_a_mask_is_right_if_of_the_data_and_flagged_if_of_the_model(run, mode):
    of_data, of_model = (run("boolean_mask", source, mode) for source in ("data", "model"))
    shapes = [tensor["shape"] for tensor in of_data["devices"][0]["largest_tensors"]]
    assert [3072, 8192] in shapes
    assert "unreliable_simulation" not in finding_ids(of_data)
    assert finding_ids(of_model)[0] == "unreliable_simulation"
    assert "(Where)" in of_model["findings"][0]["text"]
    assert "--device=cpu" in of_model["findings"][0]["text"]


def test_planted_faults_are_found(run):
    result = run("leaky", "device", "host", "copy", flags=["--timeout=120"])
    leaks = {leak["where"]: leak for leak in result["script"]["leaks"]}
    assert leaks["device"]["bytes_per_step"] == pytest.approx(MIB / 2, rel=0.1)
    assert leaks["device"]["piling_up"] == "float32[512, 256] tensors, in `predictions`"
    assert leaks["host"]["bytes_per_step"] == pytest.approx(2 * MIB, rel=0.35)
    assert leaks["host"]["piling_up"] == "float32[1024, 512] arrays, in `copies`"
    texts = {finding["id"]: finding["text"] for finding in result["findings"]}
    assert "float32[40000, 256]" in texts["input_copied_to_device"]
    assert "leaky.py, line 12" in texts["input_copied_to_device"]
    assert "leak" in texts


def test_retracing_is_found(run):
    findings = run("leaky", "retrace", flags=["--steps=40"])["findings"]
    [text] = [each["text"] for each in findings if each["id"] == "retracing"]
    assert text.startswith("train_step was traced 10 times")  # at every fourth step


def test_several_models_that_each_trace_a_short_batch_are_not_retracing(run_source):
    source = """
        import keras, numpy as np
        def fit_another():
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile("sgd", "mse", jit_compile=False)
            model.fit(np.ones((40, 2)), np.ones(40), verbose=0)
        fit_another(), fit_another(), fit_another(), fit_another(), fit_another(), fit_another()
    """
    [result] = json_of(run_source(source))["runs"]
    assert result["script"]["steps"] == 12
    assert "retracing" not in finding_ids(result)


def test_growth_that_traces_cause_is_put_down_to_them(run_source):
    source = """
        import numpy as np, tensorflow as tf
        weights = tf.Variable(tf.ones([256, 256]))
        @tf.function
        def train_step(seed):
            with tf.GradientTape() as tape:
                loss = np.random.default_rng(seed).random((1024, 256), "float32") @ weights
            weights.assign_sub(tape.gradient(loss, weights))
        for seed in range(40):
            train_step(seed)
    """
    [result] = json_of(run_source(source))["runs"]
    leaks = [each["text"] for each in result["findings"] if each["id"] == "leak"]
    assert leaks
    assert all("likely cause is that train_step was traced" in each for each in leaks)


@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_the_scripts_data_is_freed_when_a_shortened_call_ends(run_source, request, backend):
    """Until Python collects a cycle, a copy for each call would look like the script's leak."""
    source = """
        import gc, weakref, keras, numpy as np
        model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4)])
        model.compile("sgd", "mse")
        def is_freed(call):
            watch = weakref.ref(x := np.ones((4000, 4), "float32"))
            call(x)
            del x
            return watch() is None
        fit = lambda x: model.fit(x, x, epochs=9, validation_data=(x, x), verbose=0)
        evaluate = lambda x: model.evaluate(x, x, verbose=0)
        predict = lambda x: model.predict(x, verbose=0)
        stop = lambda batch, logs: setattr(model, "stop_training", True)
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
        stopped = lambda x: model.fit(x, x, verbose=0, callbacks=callbacks)
        is_freed(fit), is_freed(evaluate), is_freed(predict)  # as tracing makes cycles of its own
        gc.disable()
        print("freed:", is_freed(fit), is_freed(evaluate), is_freed(predict))
        print("once the script has stopped an epoch:", is_freed(stopped))
    """
    variables = request.getfixturevalue("with_torch") if backend == "torch" else {}
    finished = run_source(source, "train.py", env=variables | {"KERAS_BACKEND": backend})
    assert "freed: True True True" in finished.stdout
    assert "stopped an epoch: False" in finished.stdout  # as without tfmem


def test_the_repaired_loop_is_clean(run):
    assert finding_ids(run("leaky")) == ["greedy_preallocation"]


def test_the_simulations_records_of_many_steps_are_no_leak_on_the_host(run_source, with_jax):
    source = """
        import jax, jax.numpy as jnp
        step, weights, losses = jax.jit(lambda w: (w * 2, w.sum())), jnp.ones(64), []
        for _ in range(8000):
            weights, loss = step(weights)
            losses.append(loss)
    """
    [result] = json_of(run_source(source, "--json", "--steps=9000", "train.py", env=with_jax))[
        "runs"
    ]
    assert [leak["where"] for leak in result["script"]["leaks"]] == ["device"]


SHORTCUTS = """
    import keras, numpy as np
    class Counting(keras.layers.Layer):
        traces = 0
        def call(self, x, training=False):
            Counting.traces += bool(training)
            return x
    layers = [keras.layers.Dense(512) for _ in range(5)]
    model = keras.Sequential([keras.Input([512]), *layers, Counting()])
    optimizer = keras.optimizers.Adam()
    if {as_keras_would}:  # as what is the script's own gets no shortcut
        optimizer.update_step = optimizer.update_step
        model.train_step = lambda data, step=model.train_step: step(data)
    model.compile(optimizer, "mse", metrics=["mae"], jit_compile=True)
    model.fit(np.ones((64, 512)), np.ones((64, 512)), verbose=0)
    assert Counting.traces == 1 + {as_keras_would}
"""


def test_tracing_the_step_and_alike_updates_once_changes_no_figure(run_source):
    shared, apart = (
        json_of(run_source(SHORTCUTS.format(as_keras_would=usual)))["runs"][0]["devices"][0]
        for usual in (False, True)
    )
    assert shared["peak_bytes"] == pytest.approx(apart["peak_bytes"], rel=0.01)
    # Prefetching decides which step has the peak. After the first, XLA has moved the optimizer's
    # two scalars to buffers that have no name. The smallest of its other tensors is 2,048 bytes.
    assert abs(shared["peak"]["optimizer"] - apart["peak"]["optimizer"]) <= 2 * 256
    assert shared["peak"]["optimizer"] >= 10 * MIB
