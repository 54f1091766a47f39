"""The ways of building, training, saving and loading a model."""

import copy
import dataclasses
import pickle

import numpy as np
from common import (
    BATCH,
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


def subclassed(keras, **methods):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [keras.layers.Dense(3), keras.layers.BatchNormalization()]

        def call(self, x, training=False):
            return self.blocks[1](self.blocks[0](x), training=training)

    return type("Own", (Net,), methods)()


@program()
def subclassed_model(keras):
    return all_three(compiled(subclassed(keras)), X, Y, batch_size=BATCH)


@program()
def predicting_before_it_is_built(keras):
    return keras.Sequential([keras.layers.Dense(3)]).predict(X, BATCH, **QUIET).shape


@program()
def several_outputs(keras):
    x = keras.Input([6])
    heads = {name: keras.layers.Dense(size, name=name)(x) for name, size in (("a", 3), ("b", 1))}
    model = compiled(keras.Model(x, heads), loss={"a": "mse", "b": "mae"})
    history = fitted(model, X, {"a": Y, "b": Y[:, :1]}, BATCH)
    return history, {name: each.shape for name, each in model.predict(X, BATCH, **QUIET).items()}


@program()
def keywords_with_common_names(keras):
    class Block(keras.layers.Layer):
        def __init__(self, layer, construct, name=None):
            super().__init__(name=name)
            self.inner = layer

        def call(self, x, layer=0, run=0, call=0, function=0, original=0, options=0):
            return self.inner(x) / (1 + layer + run + call + function + original + options)

    x = keras.Input([6])
    block = Block(layer=keras.layers.Dense(3), construct=True)
    output = block(x, layer=1, run=1, call=1, function=1, original=1, options=1)
    return all_three(compiled(keras.Model(x, output)), X, Y, batch_size=BATCH)


@program(*ON_TENSORFLOW)
def keywords_of_a_function_and_a_data_set(keras):
    import tensorflow as tf

    step = tf.function(lambda function, call, arguments: function * call * arguments)
    data = tf.data.Dataset.from_tensor_slices(tensors=X).batch(batch_size=BATCH).take(3)
    return [list(step(function=x, call=2, arguments=3).shape) for x in data]


@program(*KERAS_3)
def layer_that_compares_by_value(keras):
    @dataclasses.dataclass(unsafe_hash=True)
    class Scale(keras.layers.Layer):
        factor: float

        def __new__(cls, *arguments):
            made = super().__new__(cls, *arguments)
            keras.layers.Layer.__init__(made)
            return made

        def call(self, x):
            return x * self.factor

    return [list(Scale(factor)(X).shape) for factor in (2.0, 2.0)]


@program()
def embedding_mask_attention_and_recurrence(keras):
    layers, ids = keras.layers, keras.Input([5], dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(ids)
    x = layers.Dropout(0.1)(layers.MultiHeadAttention(1, 4)(query=x, value=x))
    model = compiled(keras.Model(ids, layers.GRU(3)(x)))
    return fitted(model, np.ones((SAMPLES, 5), "int32"), Y, BATCH, epochs=3)


@program(*ON_TENSORFLOW)
def preprocessing_layers_that_adapt(keras):
    layers, ids = keras.layers, np.arange(SAMPLES)[:, None] % 7
    widths = []
    for layer, x in (
        (layers.Normalization(), X),
        (layers.Discretization(num_bins=4, output_mode="count"), X),
        (layers.IntegerLookup(output_mode="one_hot"), ids),
        (layers.StringLookup(output_mode="one_hot"), ids.astype(str)),
    ):
        layer.adapt(x)
        widths.append(layer(x[:BATCH]).shape[-1])
    return widths


@program()
def own_loss_metric_and_regulariser(keras):
    def squares(truth, prediction):
        return (truth - prediction) ** 2

    penalised = keras.layers.Dense(3, activity_regularizer="l2", kernel_regularizer="l1")
    model = keras.Sequential([keras.Input([6]), penalised])
    return fitted(compiled(model, loss=squares, metrics=[squares, "AUC"]), X, Y, BATCH)


@program()
def frozen_and_then_fine_tuned(keras):
    base = keras.Sequential([keras.Input([6]), keras.layers.Dense(5)])
    model, histories = keras.Sequential([keras.Input([6]), base, keras.layers.Dense(3)]), []
    for base.trainable in (False, True):
        histories.append(fitted(compiled(model), X, Y, BATCH))
    return histories


@program()
def fit_of_its_own(keras):
    def fit(self, data, rounds):
        return keras.Model.fit(self, *data, batch_size=BATCH, epochs=rounds, verbose=0)

    return compiled(subclassed(keras, fit=fit)).fit((X, Y), rounds=4).epoch


@program(*ON_TENSORFLOW)
def train_step_with_a_tape(keras):
    import tensorflow as tf

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self(x, training=True) ** 2)
        weights = self.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"own": loss}

    model = subclassed(keras, train_step=train_step)
    model.compile("adam")
    model(X[:1])
    return fitted(model, X, batch_size=BATCH)


@program("jax")
def train_step_with_its_state(keras):
    def train_step(self, state, data):
        logs, state = keras.Model.train_step(self, state, data)
        return logs | {"own": data[0].sum()}, state

    return fitted(compiled(subclassed(keras, train_step=train_step)), X, Y, BATCH)


@program(*ON_TENSORFLOW)
def loop_of_its_own(keras):
    import tensorflow as tf

    model, optimizer = subclassed(keras), keras.optimizers.SGD()
    accuracy = keras.metrics.SparseCategoricalAccuracy()

    @tf.function
    def step(x, labels):
        with tf.GradientTape() as tape:
            outputs = model(x, training=True)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(outputs, weights), weights, strict=True))
        accuracy.update_state(labels, outputs)

    data = tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(BATCH)
    for _ in range(2):
        for x, labels in data:
            step(x, labels)
    return np.concatenate([model(x) for x, _ in data.take(12)]).shape


@program("jax")
def stateless_loop(keras):
    import jax

    model = small(keras)
    weights = [each.value for each in model.trainable_variables]
    gradient = jax.jit(jax.grad(lambda weights, x: model.stateless_call(weights, [], x)[0].sum()))
    for x, _ in batches(9):
        weights = jax.tree.map(lambda w, g: w - g, weights, gradient(weights, x))
    return [each.shape for each in weights]


@program()
def saved_and_loaded(keras):
    model, results = small(keras, optimizer="adam", loss=keras.losses.Huber()), []
    fitted(model, X, Y, BATCH)
    for name in ("model.keras", "model.h5"):
        model.save(name)
        results.append(keras.models.load_model(name).predict(X, BATCH, **QUIET).shape)
    return results, fitted(keras.models.load_model("model.keras"), X, Y, BATCH)


@program()
def cloned_copied_and_pickled(keras):
    model = small(keras)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    twins = [clone, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    twins.append(keras.models.model_from_json(model.to_json()))
    model.summary()
    return [list(twin(X).shape) for twin in twins]


@program(*ON_TENSORFLOW)
def exported_and_served(keras):
    import tensorflow as tf

    small(keras).export("served")
    loaded = tf.saved_model.load("served")
    return list(loaded.serve(X).shape)


@program()
def one_model_after_another(keras):
    histories = []
    for _ in range(3):
        keras.backend.clear_session()
        histories.append(fitted(small(keras), X, Y, BATCH))
    return histories
