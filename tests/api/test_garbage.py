"""Tensors that wait for Python's collector, of which a shortened loop sees only a few."""

import gc
from pathlib import Path

import pytest
from support import finding_ids, json_of, slow

from tfmem.capture.layout import CAPTURE_FILE
from tfmem.capture.store import read_capture
from tfmem.units import MIB

IN_A_CYCLE = """
    import sys, keras
    class Node:
        def __init__(self, tensor):
            self.tensor, self.root = tensor, self if "cycle" in sys.argv else None
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    x, window = keras.ops.ones([4, 4]), []
    for step in range(100_000):
        model.train_on_batch(x, x)
        node = Node(keras.ops.ones([8 * 1024, 1024]))
        if "window" in sys.argv:
            window = [*window, node] if step % 6 else []
"""
CALLS = """
    import gc, sys, keras, numpy as np
    model = keras.Sequential([keras.Input([8192]), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    x, y = np.ones((64 * 50, 8192), "float32"), np.ones((64 * 50, 4), "float32")
    def endless():
        while True:
            yield x[:64], y[:64]
    for epoch in range(200):
        if "steps_per_epoch" in sys.argv:
            model.fit(endless(), steps_per_epoch=50, verbose=0)
        else:
            model.fit(x, y, batch_size=64, verbose=0)
        if "steps" in sys.argv:
            model.evaluate(endless(), steps=50, verbose=0)
        if "collect" in sys.argv:
            gc.collect()
"""


def garbage_of(result):
    return read_capture(Path(result["capture_dir"]) / CAPTURE_FILE).script.garbage


@pytest.mark.parametrize("backend", ["torch", *slow("tensorflow", "jax")])
def test_tensors_in_cycles_that_could_fill_the_card_are_a_doubt(run_source, request, backend):
    variables = {} if backend == "tensorflow" else request.getfixturevalue(f"with_{backend}")
    variables = variables | {"KERAS_BACKEND": backend}

    def run(how):
        finished = run_source(IN_A_CYCLE, "--json", "--card=t4", "train.py", how, env=variables)
        return json_of(finished)["runs"][0]

    result = run("cycle")
    assert [each["id"] for each in result["verdict_reasons"]] == ["uncollected"]
    garbage = garbage_of(result)
    assert garbage.bytes_each == pytest.approx(32 * MIB, rel=0.1)
    assert garbage.most_waiting == gc.get_threshold()[0]
    result = run("window")  # which rises and drops alike, but by the script's own doing
    assert result["verdict"] == "fits"
    assert not garbage_of(result)


@pytest.mark.parametrize(
    ("words", "is_left"),
    [
        ("steps_per_epoch", True),
        ("steps", True),
        ("arrays", False),
        pytest.param("steps_per_epoch collect", False, marks=pytest.mark.slow),
    ],
)
def test_keras_on_jax_leaves_two_batches_only_if_it_stops_short_of_the_data(
    run_source, with_jax, words, is_left
):
    variables = with_jax | {"KERAS_BACKEND": "jax"}
    finished = run_source(CALLS, "--json", "train.py", *words.split(), env=variables)
    [result] = json_of(finished)["runs"]
    assert ("reference_cycle" in finding_ids(result)) == is_left
    if is_left:
        assert garbage_of(result).most_bytes == pytest.approx(200 * 2 * 2 * MIB, rel=0.2)
    else:
        assert result["devices"][0]["peak_bytes"] < 8 * 2 * MIB


DROPS_A_TRAINER = """
    import gc, sys, keras
    class Trainer:
        def __init__(self):
            self.weights, self.hook = keras.ops.zeros([1 << 15, 1 << 15]), self.step
        def step(self):
            pass
    def train():
        for step in range(300):
            x = keras.ops.zeros([64 * (1 + step % 4), 1024])
            model.train_on_batch(x, x)
    model = keras.Sequential([keras.Input([1024]), keras.layers.Dense(1024)])
    model.compile("sgd", "mse")
    first = Trainer()
    if "young" not in sys.argv:
        train()
    del first
    if "collects" in sys.argv:
        gc.collect()
    words = [[n] for n in range(10_000 if "young" in sys.argv else 1_000_000)]
    if "trains" in sys.argv:
        train()
    if "briefly" in sys.argv:
        keras.ops.zeros([15 << 11, 1 << 15])
    elif "ends" not in sys.argv:
        second = Trainer()
"""


@pytest.mark.parametrize(
    ("backend", "words", "reasons"),
    [
        ("torch", "trains", ["uncollected"]),
        ("torch", "young", ["uncollected"]),
        ("torch", "collects trains", []),
        ("torch", "ends", []),
        ("tensorflow", "trains", ["uncollected"]),
        ("jax", "allocates", ["uncollected"]),
        ("torch", "briefly", ["uncollected"]),
        ("tensorflow", "briefly", ["uncollected"]),
        pytest.param("jax", "briefly", ["uncollected"], marks=pytest.mark.slow),
        pytest.param("tensorflow", "ends", [], marks=pytest.mark.slow),
        pytest.param("tensorflow", "collects trains", [], marks=pytest.mark.slow),
        pytest.param("jax", "ends", [], marks=pytest.mark.slow),
    ],
)
def test_fitting_only_because_the_collector_happened_to_run_is_a_doubt(
    run_source, request, backend, words, reasons
):
    variables = {} if backend == "tensorflow" else request.getfixturevalue(f"with_{backend}")
    variables = variables | {"KERAS_BACKEND": backend}
    flags = ("--json", "--card=8GiB@7.5", "train.py", *words.split())
    [result] = json_of(run_source(DROPS_A_TRAINER, *flags, env=variables))["runs"]
    assert [each["id"] for each in result["verdict_reasons"]] == reasons
    assert result["devices"][0]["peak_bytes"] == pytest.approx(4096 * MIB, rel=0.02)


def test_a_dropped_model_that_leaves_room_is_a_finding(run_source, with_torch):
    variables = with_torch | {"KERAS_BACKEND": "torch"}
    finished = run_source(DROPS_A_TRAINER, "--card=t4", "train.py", "trains", env=variables)
    text = " ".join(finished.stdout.split())
    assert "fits on a simulated t4" in text
    assert "the peak can be up to 4.0 GiB higher (assumed), as what it has dropped" in text


def test_a_batch_that_holds_itself_is_garbage_and_breaks_no_hook(run_source, with_torch):
    source = """
        import torch
        model = torch.nn.Linear(1024, 1024).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(500):
            batch = {"x": torch.zeros(64, 1024, device="cuda")}
            batch["all"] = batch
            model(batch["x"]).sum().backward()
            optimizer.step()
    """
    finished = run_source(source, "--json", "--card=t4", "train.py", env=with_torch)
    [result] = json_of(finished)["runs"]
    assert result["verdict"] == "fits"
    assert garbage_of(result).bytes_each == 64 * 1024 * 4
