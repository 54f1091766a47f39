"""--model as a saved file, a Keras application or module:function."""

import json
import zipfile

import pytest
from support import assert_refused, json_of, most_requested, slow, tfmem_command

SOURCE = """
import tf_keras

def build():
    layers = [tf_keras.layers.Dense(1024, "relu"), tf_keras.layers.Dense(10)]
    model = tf_keras.Sequential(layers)
    model.compile(loss="sparse_categorical_crossentropy")
    return model, (256,)
"""
PARAMETERS = 257 * 1024 + 1025 * 10


def save_model(path):
    import keras

    layers = [keras.Input([256]), keras.layers.Dense(1024, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential(layers)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.save(path)


@pytest.fixture(scope="module")
def saved_model(on_card, tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "dense.keras"
    on_card(save_model, path, count=0)
    return path


def test_a_keras_file(diagnose, saved_model):
    run = diagnose(f"--model={saved_model}", "--batch_size=4096", "--mixed_precision")
    tensors = run["devices"][0]["largest_tensors"]
    assert run["workload"]["parameters"] == PARAMETERS
    assert (tensors[0]["shape"], tensors[0]["dtype"]) == ([4096, 1024], "float16")
    assert "unreliable_simulation" not in [finding["id"] for finding in run["findings"]]


@pytest.mark.slow
def test_a_function_in_a_plan(tmp_path):
    (tmp_path / "nets.py").write_text(SOURCE)
    flags = ("--model=nets:build", "--memory_limit=256", "--json")
    [row] = json_of(tfmem_command("plan", *flags, cwd=tmp_path))["plans"]
    assert row["parameters"] == PARAMETERS
    # Its input, the hidden layer's output, and that output's gradient.
    assert row["per_sample_bytes"] == pytest.approx(4 * (256 + 2 * 1024), rel=0.15)
    assert row["max_tokens"] is None


MANY_INPUTS = """
import keras

def build():
    types = ["float32", "float16", "int64", "uint8"] * 8
    inputs = [keras.Input((1024,), dtype=each) for each in types]
    added = keras.layers.Add()([keras.ops.cast(each, "float32") for each in inputs])
    return keras.Model(inputs, keras.layers.Dense(1)(added))
"""


def test_the_cpu_counts_every_input_wherever_numpy_put_it(tmp_path):
    (tmp_path / "nets.py").write_text(MANY_INPUTS)
    flags = ("--model=nets:build", "--device=cpu", "--mode=infer", "--batch_size=4", "--json")
    [run] = json_of(tfmem_command("diagnose", *flags, cwd=tmp_path))["runs"]
    assert run["devices"][0]["peak"]["inputs"] >= 8 * 4 * 1024 * (4 + 2 + 8 + 1)


HUNGRY_ON_FIXED_SHAPES = """
import keras
import tensorflow as tf

class Spread(keras.layers.Layer):
    def call(self, x):
        copies = 4096 if x.shape[0] is None else 8192
        return tf.tile(x[:, None], [1, copies, 1])

def build():
    return keras.Sequential([Spread()]), (2048,)
"""


@pytest.mark.parametrize("xla", ["--xla", "--noxla"])
def test_a_plans_answer_holds_with_fixed_shapes(tmp_path, xla):
    """A sample takes 32 MiB in the shared trace, and 64 MiB in the trace that `diagnose` makes."""
    (tmp_path / "nets.py").write_text(HUNGRY_ON_FIXED_SHAPES)
    flags = ("--model=nets:build", "--memory_limit=100", "--mode=infer", xla, "--json")
    [row] = json_of(tfmem_command("plan", *flags, cwd=tmp_path))["plans"]
    assert (row["max_batch"], row["verdict"]) == (1, "fits")


@pytest.mark.parametrize(
    "layer",
    [
        {"module": "keras.layers", "class_name": "Lambda", "config": {}},
        {"module": "subprocess", "class_name": "Popen", "config": {}},
        {"module": "keras.utils", "class_name": "get_file", "config": {}},
    ],
)
def test_a_file_that_would_run_code_is_refused(in_process, saved_model, tmp_path, layer):
    with zipfile.ZipFile(saved_model) as old, zipfile.ZipFile(tmp_path / "a.keras", "w") as new:
        config = json.loads(old.read("config.json"))
        config["config"]["layers"].append(layer)
        new.writestr("config.json", json.dumps(config))
        new.writestr("metadata.json", old.read("metadata.json"))
    status, _, error = in_process("diagnose", "--model=a.keras")
    assert_refused(status, error, layer["class_name"], "module:function")


def test_a_file_that_is_cut_short(in_process, saved_model, tmp_path):
    (tmp_path / "a.keras").write_bytes(saved_model.read_bytes()[:5000])
    status, _, error = in_process("diagnose", "--model=a.keras")
    assert_refused(status, error, "cut short")


def save_in_keras_2(folder):
    import tensorflow as tf
    import tf_keras

    layers = [tf_keras.Input([256]), tf_keras.layers.Dense(1024, "relu"), tf_keras.layers.Dense(10)]
    model = tf_keras.Sequential(layers)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.save(folder / "dense.h5")
    model.save_weights(folder / "weights.h5")
    model.save(folder / "dense")
    model.add(tf_keras.layers.Lambda(lambda x: x * 2))
    model.save(folder / "lambda.h5")
    module = tf.Module()
    module.call = tf.function(lambda x: tf.py_function(abs, [x], x.dtype), [tf.TensorSpec([None])])
    tf.saved_model.save(module, folder / "python", signatures=module.call)


@pytest.fixture(scope="module")
def older(on_card, tmp_path_factory):
    folder = tmp_path_factory.mktemp("older")
    on_card(save_in_keras_2, folder, count=0)
    return folder


@pytest.mark.parametrize("name", ["dense.h5", "dense"])
def test_an_h5_file_and_a_saved_model(diagnose, older, name):
    run = diagnose(f"--model={older / name}", "--batch_size=4096", "--noxla")
    assert (run["workload"]["parameters"], run["workload"]["mode"]) == (PARAMETERS, "train")
    assert run["devices"][0]["largest_tensors"][0]["shape"] == [4096, 1024]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("lambda.h5", "could run code"),
        ("python", "could run code"),
        ("weights.h5", "no architecture"),
    ],
)
def test_older_files_that_cannot_be_measured(older, tmp_path, name, said):
    finished = tfmem_command("diagnose", f"--model={older / name}", cwd=tmp_path)
    assert_refused(finished.returncode, finished.stderr, said)


@pytest.mark.parametrize("name", ["train.py", "train.ipynb"])
def test_a_program_is_pointed_to_run_and_plan(in_process, name):
    status, _, error = in_process("diagnose", f"--model={name}")
    assert_refused(status, error, f"tfmem run {name}", f"tfmem plan {name}")


def test_an_application_by_name(diagnose):
    run = diagnose("--model=MobileNet", "--mode=load", "--config_overrides=alpha=0.25")
    assert run["workload"]["parameters"] == 475_544


@pytest.mark.parametrize("name", slow("ResNet50", "EfficientNetB0"))
def test_an_application_asks_for_what_it_does_on_the_cpu(diagnose, name):
    flags = (f"--model={name}", "--input_shape=64,64,3", "--batch_size=16", "--noxla")
    card, real = (diagnose(*flags, f"--device={device}") for device in ("simulated", "cpu"))
    assert most_requested(card) == pytest.approx(most_requested(real), rel=0.05)
