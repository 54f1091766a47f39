"""What the programs share. Their data are long enough for every loop to be shortened."""

import numpy as np

KERAS_3 = ("tensorflow", "jax", "torch")
ON_TENSORFLOW = ("tensorflow", "tf_keras")
PROGRAMS = {}

BATCH, BATCHES = 4, 70
SAMPLES = BATCH * BATCHES - 1  # so that the last batch is short
X = np.random.default_rng(0).random((SAMPLES, 6), "float32")
LABELS = np.arange(SAMPLES) % 3
Y = np.eye(3, dtype="float32")[LABELS]
QUIET = {"verbose": 0}


def program(*kinds):
    """Lists a program for these kinds of Keras, or for all."""

    def listed(function):
        PROGRAMS[function] = kinds or (*KERAS_3, "tf_keras")
        return function

    return listed


def compiled(model, optimizer="sgd", loss="mse", **options):
    model.compile(optimizer, loss, **options)
    return model


def small(keras, shape=(6,), **options):
    layers = [keras.layers.Flatten()] if shape[1:] else []
    return compiled(
        keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(3)]), **options
    )


def lengths(history):
    return [history.epoch, {name: len(values) for name, values in history.history.items()}]


def fitted(model, *data, epochs=4, **options):
    return lengths(model.fit(*data, epochs=epochs, **QUIET | options))


def all_three(model, x, y=None, **options):
    """Trains, evaluates and predicts."""
    history = fitted(model, x, y, **options)
    scores = model.evaluate(x, y, return_dict=True, **QUIET, **options)
    return history, sorted(scores), model.predict(x, **QUIET, **options).shape


def batches(count=BATCHES):
    for index in range(count):
        start = index % (BATCHES - 1) * BATCH
        yield X[start : start + BATCH], Y[start : start + BATCH]
