"""Loops of jitted calls have steps, state, leaks and doubts, as those of Keras do."""

import pytest
from support import asked_for, cards_of, finding_ids, json_of

from tfmem.units import MIB

TRAINING = """\
import functools, sys, jax, jax.numpy as jnp
weights = [jnp.ones((2048, 2048)) for _ in range(4)]
state = weights, [jnp.zeros_like(each) for each in weights]
del weights
def loss(weights, x):
    for each in weights:
        x = jnp.tanh(x @ each)
    return x.mean()
@functools.partial(jax.jit, donate_argnums=[0] * ("donate" in sys.argv))
def step(state, x):
    value, gradients = jax.value_and_grad(loss)(state[0], x)
    speeds = [0.9 * old + new for old, new in zip(state[1], gradients)]
    return ([each - speed for each, speed in zip(state[0], speeds)], speeds), value
"""


@pytest.fixture
def on_jax(run_source, with_jax):
    def run(source, *arguments, status=0):
        line = ("--json", "--card=4096MiB@7.5", "train.py", *arguments)
        return json_of(run_source(source, *line, env=with_jax), status)["runs"][0]

    return run


def test_state_is_told_apart_and_donating_it_removes_its_copy(on_jax):
    loop = "for _ in range(10**6): state, value = step(state, jnp.ones((512, 2048)))"
    before, after = (on_jax(TRAINING + loop, *more) for more in ([], ["donate"]))
    [finding] = (each for each in before["findings"] if each["id"] == "state_not_donated")
    assert "takes 128 MiB" in finding["text"]
    assert "`donate_argnums=(0,)`" in finding["text"]
    assert "state_not_donated" not in finding_ids(after)
    assert after["devices"][0]["peak_bytes"] < before["devices"][0]["peak_bytes"] - 64 * MIB
    for run in (before, after):
        [device] = run["devices"]
        assert (run["verdict"], run["script"]["steps"] < 200) == ("fits", True)
        assert [asked_for(*cards_of(run), each) for each in ("weights", "optimizer")] == [
            64 * MIB
        ] * 2
        assert device["peak"]["unattributed"] < 0.05 * device["peak_bytes"]
        assert 7 in [each["line"] for each in device["lines"]]


def test_a_data_set_on_the_card_is_named_and_a_batch_that_grows_late_is_reached(on_jax):
    loop = "import numpy as np; data = jnp.asarray(np.ones((9000, 2048), 'float32'))\n"
    loop += "for n in range(10**6):\n    rows = 99 if n < 5000 else 2**17\n"
    loop += "    state, _ = step(state, jnp.ones((rows, 2048)))"
    run = on_jax(TRAINING + loop, "donate", status=3)
    assert run["devices"][0]["needed"]["peak"]["activations"] >= 2048 * MIB
    [copied] = (each for each in run["findings"] if each["id"] == "input_copied_to_device")
    assert "float32[9000, 2048] array (70 MiB) stays on the card beside the step" in copied["text"]


def test_a_leak_is_named_through_the_objects_that_hold_it(on_jax):
    source = """
        import jax
        class Trial:
            def __init__(self, seed):
                self.weights = jax.random.normal(jax.random.key(seed), (2048, 2048))
                seen[seed] = self
        seen, forward = {}, jax.jit(lambda w: jax.numpy.tanh(w).sum())
        for seed in range(400):
            forward(Trial(seed).weights).block_until_ready()
    """
    run = on_jax(source, status=3)
    assert run["findings"][0]["id"] == "leak"
    assert "float32[2048, 2048] arrays, in `seen`" in run["findings"][0]["text"]


def test_sizes_that_rest_on_uncomputed_values_are_named_and_printing_is_not(on_jax):
    source = """\
        import jax, jax.numpy as jnp, numpy as np
        x = jax.jit(jnp.tanh)(jnp.arange(999.0))
        print(x.sum(), f"{x.argmax()}", float(x[0]), np.asarray(x).shape, jax.device_get(x)[0])
        jnp.ones(int(x.argmax()))
        x[x > 0.5]
        jnp.unique(x)
        for _ in range(9):
            jax.jit(lambda x: x + 1)(x)
    """
    run = on_jax(source)
    [reason] = run["verdict_reasons"]
    assert reason["id"] == "uncomputed_values"
    assert [f"line {n} " in reason["text"] for n in (3, 4, 5, 6)] == [False, True, True, True]
    assert "retracing" in finding_ids(run)
