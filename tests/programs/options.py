"""The arguments of `compile`, `fit`, `evaluate` and `predict`, and the calls beside them."""

import threading
from concurrent.futures import ThreadPoolExecutor

from common import (
    BATCH,
    KERAS_3,
    LABELS,
    QUIET,
    X,
    Y,
    all_three,
    batches,
    fitted,
    lengths,
    program,
    small,
)


@program()
def validation_split(keras):
    return fitted(small(keras), X, Y, BATCH, validation_split=0.2, validation_batch_size=2)


@program()
def validation_now_and_then(keras):
    model = small(keras)
    return [
        fitted(model, X, Y, BATCH, epochs=7, validation_data=(X, Y), validation_freq=when)
        for when in (3, [1, 6], 9)
    ]


@program()
def sample_weights(keras):
    model, weights = small(keras, weighted_metrics=["mae"]), X[:, 0]
    return fitted(model, X, Y, BATCH, sample_weight=weights, validation_data=(X, Y, weights))


@program()
def class_weights(keras):
    model = small(keras, loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    return fitted(model, X, LABELS, BATCH, class_weight={0: 1.0, 1: 2.0, 2: 0.5})


@program()
def steps_per_execution(keras):
    model = small(keras, steps_per_execution=8)
    return all_three(model, X, Y, batch_size=BATCH), fitted(model, batches(999), steps_per_epoch=24)


@program()
def resumed_at_an_epoch(keras):
    model = small(keras)
    first = model.fit(X, Y, BATCH, 5, 0)
    return lengths(first), fitted(model, X, Y, BATCH, epochs=9, initial_epoch=first.epoch[-1] + 1)


@program(*KERAS_3)
def no_epochs_and_one_sample(keras):
    model = small(keras)
    return fitted(model, X, Y, epochs=0), all_three(model, X[:1], Y[:1])


@program()
def progress_bars(keras):
    model = small(keras)
    return [fitted(model, X, Y, BATCH, verbose=level) for level in (1, 2)]


@program()
def run_eagerly(keras):
    return fitted(small(keras, run_eagerly=True), X[:20], Y[:20], 1, epochs=3)


@program()
def one_batch_at_a_time(keras):
    model = small(keras, metrics=["mae"])
    for x, y in batches(9):
        scores = model.train_on_batch(x=x, y=y, return_dict=True)
    return sorted(scores), len(model.test_on_batch(x, y)), model.predict_on_batch(x).shape


@program()
def mixed_precision(keras):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = small(keras, optimizer="adam")
    finally:
        keras.mixed_precision.set_global_policy("float32")
    return fitted(model, X, Y, BATCH), str(model.predict(X, BATCH, **QUIET).dtype)


@program(*KERAS_3)
def accumulation_clipping_and_a_schedule(keras):
    rate = keras.optimizers.schedules.CosineDecay(0.1, 100)
    optimizer = keras.optimizers.AdamW(rate, clipnorm=1.0, gradient_accumulation_steps=3)
    return fitted(small(keras, optimizer=optimizer), X, Y, BATCH)


@program()
def wrong_arguments(keras):
    errors, model = [], small(keras)
    for arguments, options in (
        ([X, Y[:-5]], {}),
        ([X[:, :5], Y], {}),
        ([X, Y], {"no_such_argument": 1}),
        ([X, Y], {"x": X}),
        ([X, Y], {"epochs": "3"}),
        (["a path"], {}),
        ([], {}),
    ):
        try:
            model.fit(*arguments, **options, **QUIET)
        except Exception as error:
            errors.append(type(error).__name__)
    return errors


@program()
def training_in_a_thread(keras):
    results = []
    thread = threading.Thread(target=lambda: results.append(fitted(small(keras), X, Y, BATCH)))
    thread.start()
    thread.join()
    return results


@program()
def threads_side_by_side(keras):
    models = [small(keras) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda model: all_three(model, X, Y, batch_size=BATCH), models))
