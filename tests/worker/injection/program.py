"""A script that passes through every hook that observes. Usage: program.py [numbers] [in_turn]

With in_turn, each hook in turn then fails during the quickest part that reaches it.
"""

import gc
import sys
import time

import keras
import numpy as np

X = np.linspace(0, 1, 70 * 8, dtype="float32").reshape(70, 8)
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if ON_TENSORFLOW:
    import tensorflow as tf


def model():
    keras.utils.set_random_seed(0)
    made = keras.Sequential([keras.Input([8]), keras.layers.Dense(8)])
    made.compile("sgd", "mse", jit_compile=not ON_TENSORFLOW)
    return made


def number(value):
    """Only a real device computes it."""
    return round(float(value), 4) if "numbers" in sys.argv else None


class Waits(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 1:
            keras.ops.ones([8])


def fit():
    history = model().fit(X, X, 2, 3, 0, [Waits()], shuffle=False).history["loss"]
    return len(history), number(history[-1])


def evaluate():
    return number(model().evaluate(X, X, 2, 0))


def predict():
    return model().predict(X, 1, 0).shape


def on_batch():
    made = model()
    losses = made.train_on_batch(X, X), made.test_on_batch(X, X)
    return *map(number, losses), made.predict_on_batch(X).shape


def release():
    keras.backend.clear_session()
    gc.collect(0)


def eager_step(made, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.recompute_grad(lambda x: made(x))(x) ** 2)
    weights = made.trainable_variables
    made.optimizer.apply_gradients(list(zip(tape.gradient(loss, weights), weights, strict=True)))
    return loss


def own_loop():
    made = model()
    for x in tf.data.Dataset.from_tensor_slices(X).cache().batch(35):
        loss = eager_step(made, x)
    return number(loss)


def own_function():
    made = model()
    made.optimizer.build(made.trainable_variables)
    return number(tf.function(eager_step, jit_compile=True, autograph=False)(made, X))


def counters():
    device = tf.config.list_logical_devices()[-1].name.removeprefix("/device:")
    tf.config.experimental.reset_memory_stats(device)
    tf.config.experimental.get_memory_info(device)


def convolution():
    return tuple(
        keras.ops.conv(np.ones((1, 4, 4, 1), "float32"), np.ones((2, 2, 1, 1), "float32")).shape
    )


PARTS = [fit, evaluate, predict, on_batch, release, convolution]
PARTS += [own_loop, own_function, counters] if ON_TENSORFLOW else []


def say(line):
    """In one write, as tfmem's progress goes to the same stream."""
    print(f"{line}\n", end="", flush=True)


def run(part):
    say(f"RESULT {part.__name__} {part()}")


def each_hook_in_turn(injector):
    seconds = {}  # of each part that reaches a hook again, once all has been started
    for part in PARTS:
        injector.reached.clear()
        began = time.monotonic()
        run(part)
        for label in injector.reached:
            seconds.setdefault(label, {})[part] = time.monotonic() - began
    for injector.chosen, parts in seconds.items():
        say(f"INJECTED {injector.chosen}")
        for injector.when in ("before", "after"):
            injector.reached.clear()
            # A condition is read once in an iteration, so reaching it depends on what ran before.
            for part in sorted(parts, key=parts.get):
                run(part)
                if injector.chosen in injector.reached:
                    break
            injector.turn_on_again(injector.chosen)
    injector.chosen = None


for each in PARTS:
    run(each)
if injector := sys.modules.get("injector"):
    say("\n".join(f"REACHED {label}" for label in injector.reached))
    if "in_turn" in sys.argv:
        each_hook_in_turn(injector)
