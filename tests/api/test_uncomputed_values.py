"""What a script gets from the simulated card in place of the values that it never computes."""

import pytest
from support import json_of

USES_ITS_RESULTS = """
import math
import keras
import numpy as np

class Psnr(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        print("PSNR", 10 * math.log10(1 / logs["loss"]))

x = np.ones((8, 512), "float32")
model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(512, activation="softmax")])
model.compile("sgd", "mse")
model.fit(x, x, verbose=0, callbacks=[Psnr()])
scores = model(x)
loss = keras.ops.mean(scores)
print("LOGS", math.log(float(loss)), math.log(model.evaluate(x, x, verbose=0)))
print(math.log(keras.ops.convert_to_numpy(loss)))
print("DRAWN", np.random.choice(512, p=model.predict(x, verbose=0)[0]))
if keras.backend.backend() != "tensorflow":
    print(math.log(loss.item()), math.log(loss.tolist()), math.log(scores.tolist()[0][0]))
if keras.backend.backend() == "jax":
    import jax
    print(math.log(jax.device_get(loss)))
if keras.backend.backend() == "torch":
    right = 0
    right += (scores.argmax(1) == 0).sum().cpu().numpy()
else:
    print(math.log(np.asarray(loss)))
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    assert np.array(tf.constant([1, 2], "bfloat16")).tolist() == [1, 2]
    assert bytes(memoryview(tf.constant([1, 2], "uint8"))) == bytes([1, 2])
    assert np.array(tf.constant(["a"])).tolist() == [b"a"]
assert int(keras.ops.convert_to_numpy(model.optimizer.iterations)) == 1
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_a_script_can_divide_by_a_result_take_its_log_and_sample_from_it(
    run_source, request, backend
):
    variables = {} if backend == "tensorflow" else request.getfixturevalue(f"with_{backend}")
    finished = run_source(USES_ITS_RESULTS, env=variables | {"KERAS_BACKEND": backend})
    assert json_of(finished)["runs"][0]["verdict"] == "fits"
    assert all(word in finished.stderr for word in ("PSNR", "LOGS", "DRAWN"))


COUNTS = """
import keras
import numpy as np
from tfmem.worker import uncomputed

scores = keras.layers.Dense(64)(keras.ops.ones((4096, 64)))
count = keras.ops.sum(keras.ops.cast(scores > 0, "int32"))
on_host = count.cpu() if keras.backend.backend() == "torch" else count
keras.ops.ones([int(keras.ops.convert_to_numpy(count)), 8])
keras.ops.ones([int(np.asarray(on_host)), 8])
keras.ops.ones([np.array(on_host).item(), 8])
keras.ops.ones([int(np.max(getattr(on_host, "numpy", on_host.__array__)())), 8])
print("FLAGGED", *(each.split()[2] for each in uncomputed.steering))
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_a_count_that_numpy_reads_makes_the_verdict_unknown(run_source, request, backend):
    variables = {} if backend == "tensorflow" else request.getfixturevalue(f"with_{backend}")
    finished = run_source(COUNTS, env=variables | {"KERAS_BACKEND": backend})
    [result] = json_of(finished)["runs"]
    assert [each["id"] for each in result["verdict_reasons"]] == ["uncomputed_values"]
    assert "FLAGGED 9 10 11 12\n" in finished.stderr


SELECTS = """
import keras
import numpy as np

model = keras.Sequential([keras.Input([8]), keras.layers.Dense(10, "softmax")])
pool = np.ones((1000, 8), "float32")
sure = pool[model.predict(pool, 500, verbose=0).max(1) > 0.9]
if len(sure):
    model(sure)
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_samples_that_were_chosen_by_predictions_make_it_unknown(run_source, request, backend):
    variables = {} if backend == "tensorflow" else request.getfixturevalue(f"with_{backend}")
    [result] = json_of(run_source(SELECTS, env=variables | {"KERAS_BACKEND": backend}))["runs"]
    [reason] = result["verdict_reasons"]
    assert "train.py, line 9 (a size chosen in Python)" in reason["text"]


CROPS = """
import keras, tf_keras
import tensorflow as tf

seeds, generator = keras.random.SeedGenerator(1), tf.random.Generator.from_seed(1)
images = tf.Variable(tf.ones([4, 96, 96, 3]))

def by_index(x):
    start = keras.random.randint((), 1, 32, seed=seeds)
    end = generator.uniform((), 65, 96, tf.int32)
    return x[:, start : 64 + start, end - 64 : end]

def by_seed(x):
    return tf.image.stateless_random_crop(x, [4, 64, 64, 3], generator.make_seeds(1)[:, 0])

def check(crop, with_gradient=False):
    @tf.function
    def step():
        with tf.GradientTape() as tape:
            window = crop(images)
        return window, tape.gradient(window, images) if with_gradient else None
    assert step()[0].shape == step()[0].shape == (4, 64, 64, 3)

new, old = keras.layers.RandomCrop(64, 64), tf_keras.layers.RandomCrop(64, 64)
check(lambda x: new(x, training=True), with_gradient=True)
check(lambda x: old(x, training=True))
check(by_index, with_gradient=True)
check(by_seed)

@tf.function
def of_any_width():
    start = keras.random.randint((), 1, 32, seed=seeds)
    return tf.strided_slice(images, [0, start], [4, 2 * start], name="any_width")

of_any_width(), of_any_width()
"""


def test_a_random_crop_is_flagged_only_if_its_size_is_drawn_too(run_source):
    [result] = json_of(run_source(CROPS))["runs"]
    [reason] = result["verdict_reasons"]
    assert "at any_width (StridedSlice) depends" in reason["text"]


PAST_32_BITS = """
import resource
import tensorflow as tf
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
ones = tf.ones([{rows}, 2**16], "float16")
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < before + 2**20  # in KiB
tf.ones([int(tf.reduce_max(ones))])
"""


@pytest.mark.parametrize("rows", [2**15 + 1, 2**16])
def test_a_tensor_with_more_elements_than_32_bits_can_count_is_not_computed(run_source, rows):
    [run] = json_of(run_source(PAST_32_BITS.format(rows=rows)))["runs"]
    assert [each["id"] for each in run["verdict_reasons"]] == ["uncomputed_values"]
