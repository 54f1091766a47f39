"""The pieces of code from which scripts are made, each under the name that a score gives it.

Every script has a namespace `run`, with the model and whatever lasts from step to step. A batch
is stretched `run.scale` times, and training on it takes about that many MiB.
"""

from typing import NamedTuple

IMPORTS = """\
import bisect, collections, itertools, logging, math, time, types
import keras
import numpy as np"""

MODEL = """\
keras.utils.set_random_seed(0)
layers = [keras.layers.Dense(64, "relu") for _ in range(6)]
base = keras.Sequential([keras.Input((None, 8)), *layers])
head = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((None, 8)), base, *head])
run = types.SimpleNamespace(model=model, base=base, scale=1, kept=[], started=time.time())
run.table = keras.ops.ones((4096, 1024))

def compile_model():
    on_jax = keras.backend.backend() == "jax"
    model.compile(keras.optimizers.SGD(), "mse", metrics=["binary_accuracy"], jit_compile=on_jax)

def batch(length=32):
    return np.ones((16, length, 8), "float32"), np.ones((16, 1), "float32")

run.compile = compile_model"""


class Data(NamedTuple):
    code: str  # defines data(count), which gives that many batches
    stretches: bool = False  # whether it reads the scale itself
    set_scale: str = "run.scale = {}"


# Keras takes a size that its first batches share to be fixed, so those of Python's differ by one.
DATA = {
    "tf.data": Data("""\
def data(count):
    return tf.data.Dataset.from_tensors(batch()).repeat(count)"""),
    "tf.data that reads a variable": Data(
        """\
with tf.device("CPU"):
    run.scale = tf.Variable(run.scale)

def data(count):
    batches = tf.data.Dataset.from_tensors(batch()).repeat(count)
    return batches.map(lambda x, y: (tf.tile(x, [1, run.scale, 1]), y))""",
        stretches=True,
        set_scale="run.scale.assign({})",
    ),
    "generator": Data(
        """\
def data(count):
    for index in range(count):
        yield batch(32 * run.scale - index % 2)""",
        stretches=True,
    ),
    "PyDataset": Data(
        """\
class data(keras.utils.PyDataset):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index >= self.count:
            raise IndexError(index)
        return batch(32 * run.scale - index % 2)""",
        stretches=True,
    ),
    "list": Data("""\
def data(count):
    return [batch()] * count"""),
}

_TAPE = """\
def train_step(x, y, fine_tune):
    with tf.GradientTape() as tape:
        predicted = model(x, training=True)
        loss = tf.reduce_mean((predicted - y) ** 2)
    weights = model.trainable_variables
    model.optimizer.apply(tape.gradient(loss, weights), weights)
    accuracy = tf.reduce_mean(tf.cast(predicted > 0.5, "float32"))
    return {"loss": loss, "binary_accuracy": accuracy}

def train(x, y):
    return train_step(tf.constant(x), tf.constant(y), base.trainable)

model.optimizer.build(model.weights)"""

STEPS = {
    "tf.function": f"@tf.function\n{_TAPE}",
    "eager tape": _TAPE,
    "backward": """\
optimizer = torch.optim.SGD([each.value for each in model.weights], 0.01)

def train(x, y):
    predicted, y = model(x, training=True), torch.as_tensor(y).to(run.table.device)
    loss = ((predicted - y) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"loss": loss.item(), "binary_accuracy": (predicted > 0.5).float().mean().item()}""",
    "train_on_batch": """\
def train(x, y):
    return model.train_on_batch(np.asarray(x), np.asarray(y), return_dict=True)""",
}


class Loop(NamedTuple):
    code: str  # in which the line BODY stands for what is done at each tick
    index: str | None = None  # the loop's own count of its ticks
    by_epoch: bool = False  # whether a tick is an epoch, and not a step


OWN_LOOPS = {
    "for over the data": Loop("for x, y in data(TOTAL):\n    BODY"),
    "enumerate": Loop("for step, (x, y) in enumerate(data(TOTAL)):\n    BODY", "step"),
    "zip": Loop("for step, (x, y) in zip(range(TOTAL), data(2 * TOTAL)):\n    BODY", "step"),
    "epochs over the data": Loop(
        """\
for epoch in range(EPOCHS):
    for i, (x, y) in enumerate(data(STEPS)):
        BODY""",
        "(epoch * STEPS + i)",
    ),
    "range": Loop(
        """\
batches = iter(data(TOTAL))
for step in range(TOTAL):
    x, y = next(batches)
    BODY""",
        "step",
    ),
    "while": Loop(
        """\
batches, step = iter(data(TOTAL)), 0
while step < TOTAL:
    x, y = next(batches)
    BODY
    step += 1""",
        "step",
    ),
    "while True": Loop(
        """\
batches = iter(data(TOTAL))
while True:
    try:
        x, y = next(batches)
    except StopIteration:
        break
    BODY"""
    ),
    "break": Loop(
        """\
for step, (x, y) in enumerate(data(100 * TOTAL)):
    if step >= TOTAL:
        break
    BODY""",
        "step",
    ),
}


def _callback(method: str, argument: str) -> str:
    return f"""\
class Hook(keras.callbacks.Callback):
    def {method}(self, {argument}, logs=None):
        BODY

model.fit(DATA, epochs=EPOCHS, callbacks=[Hook()], verbose=0)"""


FITS = {
    "callback at each epoch": Loop(_callback("on_epoch_end", "epoch"), "epoch", by_epoch=True),
    "callback at each batch": Loop(_callback("on_train_batch_end", "number")),
    "LambdaCallback": Loop(
        """\
def hook(epoch, logs):
    BODY

hooks = [keras.callbacks.LambdaCallback(on_epoch_end=hook)]
model.fit(DATA, epochs=EPOCHS, callbacks=hooks, verbose=0)""",
        "epoch",
        by_epoch=True,
    ),
    "a fit for each epoch": Loop(
        """\
for epoch in range(EPOCHS):
    history = model.fit(DATA, verbose=0).history
    logs = {name: values[-1] for name, values in history.items()}
    BODY""",
        "epoch",
        by_epoch=True,
    ),
}


class Counter(NamedTuple):
    count: str  # of the ticks so far
    start: str = ""
    tick: str = ""
    is_computed: bool = False  # by a kernel, which the simulated card does not run


LOCAL_COUNTERS = {
    "n += 1": Counter("n", "n = 0", "n += 1"),
    "n = n + 1": Counter("n", "n = 0", "n = n + 1"),
    "countdown": Counter("(TOTAL - left)", "left = TOTAL", "left -= 1"),
    "samples seen": Counter("(seen // 16)", "seen = 0", "seen += len(y)"),
}
COUNTERS = {
    "attribute": Counter("run.n", "run.n = 0", "run.n += 1"),
    "dict entry": Counter('run.state["n"]', 'run.state = {"n": 0}', 'run.state["n"] += 1'),
    "length of a list": Counter(
        "len(run.times)", "run.times = []", "run.times.append(time.time())"
    ),
    "itertools.count": Counter(
        "run.n", "run.n, run.clock = 0, itertools.count(1)", "run.n = next(run.clock)"
    ),
    "variable": Counter(
        "int(run.n.numpy())",
        'run.n = keras.Variable(0, dtype="float32", trainable=False)',
        "run.n.assign_add(1)",
        is_computed=True,
    ),
}
OPTIMIZERS_COUNT = Counter("int(run.model.optimizer.iterations.numpy())", is_computed=True)

# In these, {t} is the count, {k} a tick well into the loop, and {total} the number of ticks.
MOMENTS = {
    "at one tick": "{t} == {k}",
    "now and then": "({t} + 1) % {k} == 0",
    "at listed ticks": "{t} in ({k}, {k} + 2)",
    "in a window": "{k} <= {t} < {k} + 2",
    "at the last tick": "{t} == {total} - 1",
}
SPANS = {"from a tick on": "{t} >= {k}", "past a share": "{t} / {total} > 0.75", "always": ""}
NEVER = {"past the end": "{t} == {total} + {k}", "a period past the end": "({t} + 1) % 50000 == 0"}


class Result(NamedTuple):
    """A condition on what training has computed."""

    condition: str
    start: str
    then: str


RESULTS = {
    "best accuracy": Result(
        'logs["binary_accuracy"] > run.best', "run.best = 0", 'run.best = logs["binary_accuracy"]'
    ),
    "best loss": Result(
        'logs["loss"] < run.best / 100', "run.best = math.inf", 'run.best = float(logs["loss"])'
    ),
    "good enough": Result(
        'logs["binary_accuracy"] > 0.9 and not run.done', "run.done = False", "run.done = True"
    ),
}

# The rest take about {mib} MiB in all.
SCHEDULES = {
    "staircase": "1 + {mib} * min(3, 4 * {t} // {total}) // 3",
    "table of stages": "(1, 2, {mib})[bisect.bisect([{k} // 2, {k}], {t})]",
    "up and down": "1 + {mib} * round(2 * math.sin(math.pi * {t} / {total}) ** 4) // 2",
    "conditional expression": "{mib} if {t} >= {k} else 1",
}

_ROWS = 'np.ones((64 * {mib}, 32, 8), "float32")'
WORK = {
    "predict": f"run.model.predict({_ROWS}, batch_size=64 * {{mib}}, verbose=0)",
    "predict_on_batch": f"run.model.predict_on_batch({_ROWS})",
    "test_on_batch": f'run.model.test_on_batch({_ROWS}, np.ones((64 * {{mib}}, 1), "float32"))',
    "a copy of weights": "run.copy = None\nrun.copy = keras.ops.ones(({mib}, 2**18))",
    "caught": f"""\
try:
    run.model.predict_on_batch({_ROWS})
except Exception:
    print("skipped")""",
}

KEPT = "keras.ops.ones(({mib} * 2**18 // {count},))"
BOUNDED = {  # how each starts, and keeps at most {count} things
    "deque": ("run.kept = collections.deque(maxlen={count})", f"run.kept.append({KEPT})"),
    "cache": (
        "run.kept = dict()",
        f"if {{t}} % {{count}} not in run.kept:\n    run.kept[{{t}} % {{count}}] = {KEPT}",
    ),
    "emptied list": (
        "",
        f"run.kept.append({KEPT})\nif len(run.kept) >= {{count}}:\n    run.kept.clear()",
    ),
    "trimmed list": ("", f"run.kept = [*run.kept, {KEPT}][-{{count}}:]"),
}

CHORES = {
    "prints": "if {t} % {k} == 0:\n    print(f\"loss {{float(logs['loss']):.3f}}\")",
    "logs": 'if {t} % 10 == 9:\n    logging.info("%.1f s", time.time() - run.started)',
    "saves": 'if ({t} + 1) % {k} == 0:\n    run.model.save_weights("last.weights.h5")',
    "writes a file": """\
if {t} == {k}:
    with open("progress.txt", "a") as file:
        file.write("still going")""",
    "leaves on NaN": 'if math.isnan(logs["loss"]):\n    raise SystemExit("diverged")',
    "lowers the rate": "if {t} == {k}:\n    run.model.optimizer.learning_rate = 0.001",
}

PLACES = {  # of a definition, and its call
    "function": ("def after_tick(ARGUMENTS):\n    BODY", "after_tick(ARGUMENTS)"),
    "method": (
        "class Schedule:\n    def update(self, ARGUMENTS):\n        BODY",
        "Schedule().update(ARGUMENTS)",
    ),
}
