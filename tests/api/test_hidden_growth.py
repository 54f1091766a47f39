"""Growth is carried, and only growth, where live memory also goes up and down."""

import pytest
from support import finding_ids, json_of, slow

from tfmem.job.versions import release
from tfmem.units import KIB, MIB

TRAINING = """
import collections, random, torch
model = torch.nn.Linear(4096, 4096).cuda()
optimizer, kept = torch.optim.Adam(model.parameters()), []
random.seed(0)
def step(rows=16):
    optimizer.zero_grad()  # which frees more than a few hundred steps keep
    outputs = model(torch.ones(rows, 4096, device="cuda"))
    outputs.sum().backward()
    optimizer.step()
    return outputs.detach()
def varied(): return step(random.choice([256, 1024, 4096]))
def leak(): return torch.ones(16, 4096, device="cuda")  # 256 KiB
"""
# Each keeps 256 KiB at each of 100,000 steps.
LEAKS = {
    "gradients_freed": "for _ in range(100_000): step(); kept = kept, leak()",
    "varied_batches": "for _ in range(100_000): outputs = varied(); kept.append(leak())",
    "no_list_shows_it": """
for _ in range(100_000): outputs = step(random.choice([16, 48])); kept = kept, leak()
""",
    "garbage": """
for _ in range(100_000):
    step(); cycle = [torch.ones(1024, 4096, device="cuda")]; cycle.append(cycle)
    kept.append(leak())
""",
    "dict_in_epochs": """
cache = {}
for epoch in range(100):
    for index in range(1000): outputs = varied(); cache[epoch, index] = leak(), cache
""",
    "outputs_freed_on_return": """
def epoch():
    for _ in range(50_000): outputs = step(32_768); kept.append(leak())
for _ in range(2): epoch()
""",
    "accumulation": """
for index in range(100_000):
    model(leak()).sum().backward(); kept.append(leak())
    if index % 4 == 3: optimizer.step(); optimizer.zero_grad()
""",
    "branch_that_recurs": """
for index in range(100_000):
    step(); kept.append(leak())
    if index % 50 == 0: step(512)
""",
    "late_start": """
for index in range(200_000):
    outputs = varied()
    if index >= 100_000: kept.append(leak())
""",
}
HEALTHY = """
for _ in range(10**5): outputs = varied()
for _ in range(50):
    for _ in range(4000): outputs = varied(); kept.append(leak())
    kept = []
kept = collections.deque(maxlen=2000)
for _ in range(10**5): outputs = varied(); kept.append(leak())
kept = []
for _ in range(10**5):
    outputs = step(4096); kept.append(leak())
    if len(kept) == 9: kept.clear()
"""
IN_KERAS = """
import random, keras, numpy as np
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4)])
model.compile("sgd", "mse")
x, kept = np.ones((32 * 100_000, 4), "float32"), []
random.seed(0)
class Keeper(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.latest = keras.ops.ones([random.choice([256, 1024, 4096]), 1024]) * 2
        kept.append(keras.ops.ones([64, 1024]) * 2)
model.fit(x, x, verbose=0, callbacks=[Keeper()])
"""
# Each keeps a loss, which takes 512 bytes, so many times in all.
TRICKLES = {
    "epochs": "for _ in range(4):\n for _ in range({count} // 4): kept.append(step().sum())",
    "one_loop": "for _ in range({count}): kept.append(step().sum())",
    "no_list_shows_it": "for _ in range({count}): kept = kept, step().sum()",
    "every_fourth": "for i in range({count} * 4):\n x = step().sum()\n if i % 4 == 0: kept += [x]",
    "late": "for i in range({count} * 2):\n x = step()\n if i >= {count}: kept.append(x.sum())",
}
# TensorFlow caches each number on the card, and these steps are too slow to fill that cache.
NEW_NUMBERS = """
import random, time, keras, tensorflow as tf
model, optimizer = keras.layers.Dense(1), keras.optimizers.SGD()
for _ in range(10**6):
    with tf.GradientTape() as tape:
        value = tf.reduce_sum(model(tf.ones([2, 2])))
        losses = [value - random.random() for _ in range(8)]
        loss = sum(losses)
    optimizer.apply(tape.gradient(loss, model.weights), model.weights)
    end = time.monotonic() + 0.2
    while time.monotonic() < end: random.random()
"""
HURRIED = ("--json", "--card=t4", "--timeout=120", "train.py")


def assert_runs_out(finished):
    [run] = json_of(finished, status=3)["runs"]
    assert [each["id"] for each in run["verdict_reasons"]] == ["will_run_out"]
    assert run["script"]["growth"]["carried_bytes"] == pytest.approx(100_000 * 256 * KIB, rel=0.15)


@pytest.mark.parametrize("kind", [*list(LEAKS)[:4], *slow(*list(LEAKS)[4:])])
def test_a_leak_is_carried_whatever_else_comes_and_goes(run_source, with_torch, kind):
    assert_runs_out(run_source(TRAINING + LEAKS[kind], *HURRIED, env=with_torch))


@pytest.mark.parametrize("backend", ["tensorflow", *slow("jax")])
def test_so_is_that_of_a_callback(run_source, request, backend):
    variables = request.getfixturevalue("with_jax") if backend == "jax" else {}
    assert_runs_out(run_source(IN_KERAS, *HURRIED, env=variables | {"KERAS_BACKEND": backend}))


def test_so_are_tensors_in_objects_beneath_batches_far_larger(run_source, with_torch):
    source = f"""{TRAINING}
class Record:
    def __init__(self, value): self.value = value
for _ in range(100_000):
    outputs = step(random.choice([512, 8192, 65_536])); kept.append(Record(leak()))
"""
    [run] = json_of(run_source(source, *HURRIED, env=with_torch), status=3)["runs"]
    assert run["verdict"] == "does_not_fit"
    assert run["script"]["growth"]["bytes_each"] == pytest.approx(256 * KIB, rel=0.02)


@pytest.mark.parametrize("kind", [*list(TRICKLES)[:2], *slow(*list(TRICKLES)[2:])])
def test_a_list_of_losses_is_carried_over_every_jump(run_source, with_torch, kind):
    source = TRAINING + TRICKLES[kind].format(count=200_000)
    [run] = json_of(run_source(source, *HURRIED, env=with_torch))["runs"]
    assert run["script"]["growth"]["carried_bytes"] == pytest.approx(200_000 * 512, rel=0.02)
    assert "leak" not in finding_ids(run)  # as that is under 1% of the card
    live = [each["live_bytes"] for each in run["script"]["samples"]]
    assert max(live) - min(live) < MIB  # as what stands in for skipped steps would steepen a rate


def test_a_list_of_losses_can_fill_the_card(run_source, with_torch):
    source = TRAINING + TRICKLES["one_loop"].format(count=50_000_000)
    finished = run_source(source, *HURRIED, env=with_torch)
    assert_runs_out(finished)
    [run] = json_of(finished, status=3)["runs"]
    [text] = [each["text"] for each in run["findings"] if each["id"] == "leak"]
    assert "float32[] tensors, in `kept`" in text


def test_tensorflows_cache_of_numbers_is_a_leak_only_where_it_has_no_bound(run_source):
    [run] = json_of(run_source(NEW_NUMBERS, *HURRIED))["runs"]
    leaks = [each["text"] for each in run["findings"] if each["id"] == "leak"]
    if release(run["versions"]["tensorflow"]) >= (2, 22):
        assert not leaks
        assert run["devices"][0]["peak_bytes"] < MIB
    else:
        assert "each different Python number" in leaks[0]  # and not the list made at each step
        assert run["script"]["growth"]["bytes_each"] == pytest.approx(8 * 256, rel=0.05)


def test_what_is_let_go_is_not_carried_on(run_source, with_torch):
    [run] = json_of(run_source(TRAINING + HEALTHY, *HURRIED, env=with_torch))["runs"]
    assert (run["verdict"], run["verdict_reasons"]) == ("fits", [])
    plain, *others = (each["peak_bytes"] for each in run["script"]["phases"] if each["steps"])
    more = [each - plain for each in others]
    assert more == pytest.approx([1000 * MIB, 500 * MIB, 2 * MIB], abs=100 * MIB)
