"""Every kind of input that Keras's data adapters accept."""

import itertools
import math
from pathlib import Path

import numpy as np
from common import (
    BATCH,
    BATCHES,
    KERAS_3,
    LABELS,
    ON_TENSORFLOW,
    QUIET,
    SAMPLES,
    X,
    Y,
    all_three,
    batches,
    compiled,
    fitted,
    program,
    small,
)


def on_host():
    import tensorflow as tf

    return tf, tf.device("CPU:0")


def two_inputs(keras, structure):
    a, b = keras.Input([6], name="a"), keras.Input([6], name="b")
    output = keras.layers.Dense(3)(keras.layers.Concatenate()([a, b]))
    return compiled(keras.Model(structure(a, b), output))


def of_any_length(keras, **options):
    layers = [keras.layers.Dense(3), keras.layers.GlobalAveragePooling1D()]
    return compiled(keras.Sequential([keras.Input([None, 2]), *layers]), **options)


def sequence(keras, **options):
    class Batches(keras.utils.Sequence):
        shape = X.shape  # which does not make it an array

        def __len__(self):
            return BATCHES

        def __getitem__(self, index):
            return X[index * BATCH :][:BATCH], Y[index * BATCH :][:BATCH]

        def on_epoch_end(self):
            self.epochs = getattr(self, "epochs", 0) + 1

    return Batches(**options)


def legacy(keras):
    if keras.__name__ == "tf_keras":
        return keras.preprocessing
    from tensorflow.keras import preprocessing

    return preprocessing


def write_images(folder):
    from PIL import Image

    for index in range(24):
        Path(folder, str(index % 3)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), index).save(f"{folder}/{index % 3}/{index}.png")
    return folder


@program()
def arrays(keras):
    return all_three(small(keras), X, Y, batch_size=BATCH)


@program()
def arrays_of_other_types(keras):
    return all_three(small(keras), X.astype("float64"), Y.astype("uint8"), batch_size=BATCH)


@program()
def list_of_arrays(keras):
    return all_three(two_inputs(keras, lambda *both: list(both)), [X, X], Y, batch_size=BATCH)


@program()
def dict_of_arrays(keras):
    model = two_inputs(keras, lambda a, b: {"a": a, "b": b})
    return all_three(model, {"a": X, "b": X}, Y, batch_size=BATCH)


@program(*KERAS_3)
def backends_own_tensors(keras):
    x, y = map(keras.ops.convert_to_tensor, (X, Y))
    return all_three(small(keras), x, y, batch_size=BATCH)


@program()
def arrays_on_disk(keras):
    import h5py

    np.save("y.npy", Y)
    with h5py.File("x.h5", "w") as file:
        x, y = file.create_dataset("x", data=X), np.load("y.npy", mmap_mode="r")
        return fitted(small(keras), x, y, batch_size=BATCH, shuffle=False)


@program()
def pandas_frame_and_series(keras):
    import pandas as pd

    model = small(keras, loss="sparse_categorical_crossentropy")
    return all_three(model, pd.DataFrame(X), pd.Series(LABELS), batch_size=BATCH)


@program(*ON_TENSORFLOW)
def ragged_tensors(keras):
    import tensorflow as tf

    class Pooled(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(3)

        def call(self, rows):
            return self.dense(rows.to_tensor(shape=[None, 6]))

    rows = tf.ragged.constant([row[: 1 + index % 6] for index, row in enumerate(X.tolist())])
    return all_three(compiled(Pooled(), jit_compile=False), rows, Y, batch_size=BATCH)


@program(*ON_TENSORFLOW)
def sparse_tensors(keras):
    import tensorflow as tf

    model = keras.Sequential([keras.Input([6], sparse=True), keras.layers.Dense(3)])
    x = tf.SparseTensor([[row, row % 6] for row in range(SAMPLES)], X[:, 0], X.shape)
    return all_three(compiled(model, jit_compile=False), x, Y, batch_size=BATCH)


@program("tensorflow", "jax")  # Keras has no sparse inputs on PyTorch
def scipy_matrix(keras):
    import scipy.sparse

    model = keras.Sequential([keras.Input([6], sparse=True), keras.layers.Dense(3)])
    model = compiled(model, jit_compile=keras.backend.backend() == "jax")
    return all_three(model, scipy.sparse.csr_matrix(X), Y, batch_size=BATCH)


@program(*ON_TENSORFLOW)
def strings(keras):
    import tensorflow as tf

    texts = [" ".join(["word"] * (1 + index % 5)) for index in range(SAMPLES)]
    layers, text = keras.layers, keras.Input([1], dtype="string")
    counts = layers.TextVectorization(output_mode="count", ngrams=2)
    words = layers.TextVectorization(output_sequence_length=4)
    for layer in (counts, words):
        layer.adapt(texts)
    meanings = layers.GlobalAveragePooling1D()(layers.Embedding(3, 2)(words(text)))
    parts = [layers.Flatten()(counts(text)), meanings]
    model = keras.Model(text, layers.Dense(3)(layers.Concatenate()(parts)))
    return all_three(compiled(model), tf.constant(texts)[:, None], Y, batch_size=BATCH)


@program()
def dataset(keras):
    tf, host = on_host()
    with host:
        data = tf.data.Dataset.from_tensor_slices((X, Y)).cache().shuffle(99).batch(BATCH)
    return all_three(small(keras), data.prefetch(2))


@program()
def dataset_that_repeats(keras):
    tf, host = on_host()
    with host:
        data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH).repeat()
    model = small(keras)
    history = fitted(model, data, steps_per_epoch=30, validation_data=data, validation_steps=9)
    return history, model.predict(data, steps=100, **QUIET).shape


@program()
def dataset_of_unknown_length(keras):
    tf, host = on_host()
    with host:
        data = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, _: x[0] > 0.01)
    return all_three(small(keras), data.batch(BATCH))


@program()
def dataset_of_padded_batches(keras):
    tf, host = on_host()
    with host:
        rows = tf.data.Dataset.range(SAMPLES).map(lambda n: (tf.ones([1 + n // 200, 2]), Y[0]))
    return all_three(of_any_length(keras), rows.padded_batch(BATCH))


@program()
def dataset_of_dicts_with_weights(keras):
    tf, host = on_host()
    with host:
        data = tf.data.Dataset.from_tensor_slices(({"a": X, "b": X}, Y, X[:, 0])).batch(BATCH)
    return all_three(two_inputs(keras, lambda a, b: {"a": a, "b": b}), data)


@program()
def images_from_a_folder(keras):
    options = {"image_size": (8, 8), "batch_size": 1, "label_mode": "categorical"}
    data = keras.utils.image_dataset_from_directory(write_images("images"), **options)
    return all_three(small(keras, (8, 8, 3)), data)


@program()
def finite_generator(keras):
    model = small(keras)
    history = fitted(model, batches(), epochs=1)
    model.evaluate(batches(), **QUIET)
    return history, model.predict(((x,) for x, _ in batches()), **QUIET).shape


@program()
def finite_generator_shared_by_calls(keras):
    model, data = small(keras), batches(300)
    return [fitted(model, data, steps_per_epoch=20, epochs=3) for _ in range(3)]


@program()
def endless_generator(keras):
    model, data = small(keras), batches(10**9)
    checks = {"validation_data": batches(10**9), "validation_steps": 9}
    history = fitted(model, data, steps_per_epoch=30, **checks)
    return history, model.predict(data, steps=70, **QUIET).shape


@program()
def generator_of_varying_shapes(keras):
    data = ((np.ones((BATCH, 1 + n % 2, 2), "float32"), Y[:BATCH]) for n in itertools.count())
    return fitted(of_any_length(keras), data, steps_per_epoch=30)


@program()
def generator_that_fails(keras):
    def broken():
        yield from batches(40)
        raise KeyError("no such shard")

    try:
        fitted(small(keras), broken(), steps_per_epoch=50)
    except Exception as error:
        return type(error).__name__, "no such shard" in str(error)
    return None


@program()
def py_dataset(keras):
    model, data = small(keras), sequence(keras)
    return all_three(model, data), fitted(model, data, validation_data=data), data.epochs > 0


@program(*KERAS_3)
def py_dataset_with_threads(keras):
    return all_three(small(keras), sequence(keras, workers=2))


@program("tensorflow", "jax")  # on PyTorch with a card Keras spawns, and cannot pickle the class
def py_dataset_with_processes(keras):
    return fitted(small(keras), sequence(keras, workers=2, use_multiprocessing=True), epochs=3)


@program("tf_keras")
def sequence_with_workers(keras):
    return fitted(small(keras), sequence(keras), workers=2)


@program(*KERAS_3)
def endless_py_dataset(keras):
    class Endless(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, index):
            return X[:BATCH], Y[:BATCH]

    return fitted(small(keras), Endless(), steps_per_epoch=30)


@program()
def image_generator(keras):
    images = np.ones((SAMPLES, 8, 8, 3), "float32")
    flips = legacy(keras).image.ImageDataGenerator(horizontal_flip=True)
    return all_three(small(keras, (8, 8, 3)), flips.flow(images, Y, batch_size=BATCH))


@program()
def image_generator_from_a_folder(keras):
    flips = legacy(keras).image.ImageDataGenerator(rescale=1 / 255, validation_split=0.25)
    train, test = (
        flips.flow_from_directory(write_images("images"), (8, 8), batch_size=1, subset=subset)
        for subset in ("training", "validation")
    )
    steps = math.ceil(train.samples / train.batch_size)
    return fitted(small(keras, (8, 8, 3)), train, steps_per_epoch=steps, validation_data=test)


@program()
def timeseries_generator(keras):
    windows = legacy(keras).sequence.TimeseriesGenerator(X, Y, length=5, batch_size=BATCH)
    return all_three(small(keras, (5, 6)), windows)
