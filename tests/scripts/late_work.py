"""Loops that are far too long to run, each with work that comes late, or that never comes.

Each prints its name and the count at which its work came. It runs on TensorFlow and on JAX.
"""

import collections
import itertools
import sys
import time
import types

import keras
import numpy as np
import schedules

LONG = 200_000
X, Y = np.ones((4, 2, 3), "float32"), np.ones((4, 2, 1), "float32")
model = keras.Sequential([keras.Input([None, 3]), keras.layers.Dense(1)])
model.compile("sgd", "mse", metrics=["binary_accuracy"])
CASES = []
case = CASES.append


def train(length=2):
    return model.train_on_batch(np.ones((4, length, 3), "float32"), np.ones((4, length, 1)))


def batches(count=LONG):
    for _ in range(count):
        yield X, Y


@case
def loop_variable():
    for step in range(LONG):
        train()
        if step == 123_456:
            came(step)
        if step == LONG or step % (2 * LONG) == 2 * LONG - 1:
            came("never")


@case
def branches_without_an_if():
    for step in range(LONG):
        train()
        step == 11_111 and came(step)
        step != 22_222 or came(step)
        match step:
            case 33_333 | 44_444:
                came(step)


@case
def attribute_read_in_another_file():
    run = types.SimpleNamespace(seen=0)
    for _ in itertools.repeat(None, LONG):
        train()
        run.seen = run.seen + 4
        if schedules.is_due(run):
            came(run.seen)


@case
def entry_in_nested_loops():
    state = {"steps": 0}
    for epoch in range(500):
        for _ in range(400):
            train()
            state["steps"] += 1
            if state["steps"] == 150_123:
                came(epoch)
    came(state["steps"])


@case
def length_of_a_list_in_a_while():
    losses, data = [], batches()
    while len(losses) < LONG:
        next(data)
        losses.append(train()[0])
    came(len(losses))


@case
def update_every_fourth_step():
    updates = 0
    for index, _ in enumerate(batches()):
        train()
        if index % 4 == 3:
            updates += 1
            if updates == 30_000:
                came(index)


@case
def count_of_the_optimizer():
    first = int(model.optimizer.iterations.numpy())
    for step in range(LONG):
        train()
        if int(model.optimizer.iterations.numpy()) - first == 70_000:
            came(step)


@case
def size_that_rises_at_each_turn():
    length = 2
    for step in range(LONG):
        train(min(length, 3))
        if step % 20_000 == 19_999:
            length += 1
    came(length)


@case
def size_from_a_table():
    table, longest = {77_777: 5}, 0
    for step in range(LONG):
        train(length := table.get(step, 2))
        longest = max(longest, length)
    came(longest)


@case
def last_turn_of_a_branch():
    for step in range(LONG):
        train()
        if step % 7000 == 6999:
            latest = model.predict_on_batch(X), step
    came(latest[1])


@case
def result_that_improves_and_then_stops():
    best, waited, state = 0.0, 0, "untrained"
    for epoch in range(300):  # noqa: B007
        if (accuracy := train()[1]) > best:
            best, waited, state = accuracy, 0, "improved"
        else:
            waited += 1
        if waited > 3:
            break
    came(state)
    came(epoch)


@case
def clock():
    saved = time.time()
    for _ in range(LONG):
        train()
        if time.time() - saved > 3600:
            came("due")


@case
def queue_that_levels_off():
    kept = collections.deque(maxlen=60)
    for _ in range(LONG):
        train()
        kept.append(keras.ops.ones([2**18]))
    came(len(set(map(id, kept))))


@case
def callbacks():
    class Counts(keras.callbacks.Callback):
        steps = 0

        def on_train_batch_end(self, batch, logs=None):
            self.steps += 1
            if self.steps == 77_777:
                came(batch)

        def on_epoch_end(self, epoch, logs=None):
            if epoch in (333, 999):
                came(epoch)

    data = np.ones((400, 2, 3), "float32"), np.ones((400, 2, 1), "float32")
    history = model.fit(*data, 4, 1000, verbose=0, callbacks=[counts := Counts()])
    came((counts.steps, len(history.history["loss"])))


for each in CASES:
    if each.__name__ in sys.argv or not sys.argv[1:]:

        def came(count, name=each.__name__):
            print(f"\nCAME {name} {count}\n", end="")  # in one write, beside tfmem's progress

        each()
