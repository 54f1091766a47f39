"""One cause of a high peak, by the first argument, or with a second one its fix."""

import sys

import keras
import numpy as np
from keras import layers

cause, repaired = sys.argv[1], bool(sys.argv[2:])
if keras.backend.backend() == "jax":
    import jax
else:
    import tensorflow as tf


def net(shape, *parts, optimizer="sgd", dtype="float32", **options):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *parts])
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, batch, **options):
    x = np.ones((batch, *model.input_shape[1:]), model.inputs[0].dtype)
    model.fit(x, np.ones((batch, *model.output_shape[1:]), "float32"), batch, verbose=0, **options)


def wide(**options):
    parts = layers.Dense(1024, "gelu"), layers.GlobalAveragePooling1D(), layers.Dense(1)
    return net([512, 8], *parts, **options)


if cause in ("run_eagerly", "run_functions_eagerly", "disable_jit"):
    if cause == "run_functions_eagerly":
        tf.config.run_functions_eagerly(not repaired)
    if cause == "disable_jit":
        jax.config.update("jax_disable_jit", not repaired)
    fit(wide(run_eagerly=cause == "run_eagerly" and not repaired), 64)
elif cause == "random_layer":
    parts = layers.Dense(1024, "gelu"), layers.GlobalAveragePooling2D(), layers.Dense(1)
    fit(net([32, 16, 3], *([] if repaired else [layers.RandomTranslation(0.1, 0.1)]), *parts), 64)
elif cause == "random_layer_by_batch":
    parts = layers.RandomZoom(0.1), layers.Dense(1024, "gelu"), layers.GlobalAveragePooling2D()
    net([32, 16, 3], *parts).train_on_batch(np.ones((64, 32, 16, 3)), np.ones((64, 1024)))
elif cause in ("predicts_uncompiled", "beside_a_compiled_step"):
    model, x = wide(jit_compile=False), np.ones((64, 512, 8), "float32")
    if cause == "predicts_uncompiled":
        model.predict(x, 64, verbose=0)
    else:
        fit(wide(), 2)
        model.train_on_batch(x, x[:, 0, :1])
elif cause == "trains_on_predictions":
    teacher, model = wide(jit_compile=False), wide()
    for _ in range(2):
        teacher.predict_on_batch(np.ones((1, 512, 8)))
        model.train_on_batch(np.ones((64, 512, 8)), np.ones((64, 1)))
elif cause == "no_step":
    (jax.numpy.ones((2048, 2048)) + 1).block_until_ready()
elif cause == "no_function":
    model = wide()

    def step(x):
        with tf.GradientTape() as tape:
            loss = model(x)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    (tf.function(step, jit_compile=True) if repaired else step)(tf.ones([64, 512, 8]))
elif cause in ("whole_array", "whole_data_set", "whole_in_a_function"):
    fit(model := wide(), 8)
    x, batch = np.ones((600, 512, 8), "float32"), 8 if repaired else 600
    if cause == "whole_data_set":
        model.evaluate(tf.data.Dataset.from_tensor_slices((x, x[:, 0, :1])).batch(batch), verbose=0)
    elif cause == "whole_in_a_function":
        tf.function(lambda inputs: model(inputs) + 1)(x[:batch])
    else:
        model.predict(x, batch, verbose=0) if repaired else model(x)
elif cause in ("padded_array", "padded_data_set"):
    length = 64 if repaired else 2048
    x = keras.utils.pad_sequences([range(1, n) for n in range(20, 60)] * 8, length)
    parts = layers.Embedding(60, 512), layers.Dense(512, "gelu"), layers.GlobalMaxPooling1D()
    model, y = net([length], *parts, dtype="int32"), np.ones((320, 512), "float32")
    if cause == "padded_array":
        model.fit(x, y, 32, verbose=0)
    else:
        model.fit(tf.data.Dataset.from_tensor_slices((x[:, ::-1], y)).batch(32), verbose=0)
elif cause == "batch_jacobian":
    model, x = net([64], layers.Dense(4096, "tanh"), layers.Dense(256)), tf.ones([128, 64])

    @tf.function
    def jacobian(**how):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return tape.batch_jacobian(y, x, **how)

    jacobian(**{"experimental_use_pfor": False, "parallel_iterations": 8} if repaired else {})
elif cause == "jacrev":
    model, x = net([64], layers.Dense(4096, "tanh"), layers.Dense(16)), np.ones((64, 64), "f")

    def by_parts(x):
        y, backward = jax.vjp(model, x)
        return jax.lax.map(backward, jax.numpy.eye(y.size).reshape(-1, *y.shape), batch_size=8)

    jax.jit(by_parts if repaired else jax.jacrev(model))(x)
elif cause == "flatten":
    head = layers.GlobalAveragePooling1D() if repaired else layers.Flatten()
    fit(net([1000, 4], layers.Conv1D(64, 1), head, layers.Dense(256), optimizer="adam"), 4)
elif cause == "many_classes":
    narrow = [layers.Dense(32, use_bias=False)] if repaired else []
    parts = layers.Dense(512), *narrow, layers.Dense(40_000)
    fit(net([512], *parts, optimizer="rmsprop"), 4)
elif cause == "embedding":
    options = {"jit_compile": False} if repaired else {"optimizer": "adam"}
    fit(net([4], layers.Embedding(400_000, 64), layers.Dense(1), dtype="int32", **options), 8)
elif cause in ("loaded_again", "built_again"):

    def build():
        return net([2048], *(layers.Dense(2048) for _ in range(4)), optimizer="adam")

    fit(model := build(), 4)
    model.save("model.keras")
    if cause == "built_again":
        if repaired:
            del model
            keras.backend.clear_session()
        model = build()
    elif repaired:
        model.load_weights("model.keras")
    else:
        model = keras.saving.load_model("model.keras")
    fit(model, 4)
elif cause == "histograms":
    board = keras.callbacks.TensorBoard("logs", histogram_freq=0 if repaired else 1)
    fit(net([2048], layers.Dense(2048), layers.Dense(2048)), 4, callbacks=[board])
