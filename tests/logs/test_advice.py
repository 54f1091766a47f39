"""A program fails on the simulated card; the first advice on its log is pasted in; it fits."""

import json
import linecache
import os
import re
import textwrap
import traceback
from typing import NamedTuple

import pytest
from support import commands_in

from tfmem.device.cards import CATALOGUE

IMPORTS = "import numpy as np, tensorflow as tf, keras, tf_keras\n"


class Program(NamedTuple):
    setup: str
    failing: str
    stage: str | None
    goes: str = "instead"  # or first, or before the failing line, or in place of some other text


def fitting(keras, layers, shape, samples, xla=False, optimizer="sgd"):
    return (
        f"L = {keras}.layers\nmodel = {keras}.Sequential([{keras}.Input({shape}), {layers}])\n"
        f"model.compile('{optimizer}', 'mse', jit_compile={xla})\n"
        f"x = np.zeros([{samples}, *{shape}], 'float32')\n"
        f"y = np.zeros([{samples}, *model.output_shape[1:]], 'float32')\n"
    )


WIDE = "L.Dense(8192, 'tanh'), L.Dense(64, 'tanh'), L.Dense(8192, 'tanh'), L.Dense(1)"
PROGRAMS = {
    "feature maps": Program(
        fitting("tf_keras", "L.Conv2D(256, 1), L.GlobalMaxPooling2D()", [128, 128, 1], 64),
        "model.fit(x, y, batch_size=64)",
        "fit",
    ),
    "a compiled step": Program(
        fitting("keras", WIDE, [256, 4], 128, xla=True), "model.fit(x, y, batch_size=128)", "fit"
    ),
    "a recurrent layer": Program(
        fitting("tf_keras", "L.LSTM(256)", [200, 4], 512), "model.fit(x, y, batch_size=512)", "fit"
    ),
    "predict's outputs": Program(
        fitting("tf_keras", "L.Dense(2**17)", [1], 600), "model.predict(x)", "predict"
    ),
    "a data set in one call": Program(
        fitting("keras", "L.Dense(16384), L.Dense(1)", [2], 10000), "model(x)", "eager"
    ),
    "an array copied whole": Program(
        fitting("tf_keras", "L.GlobalMaxPooling1D()", [2**19, 1], 300), "model.fit(x, y)", "fit"
    ),
    "the weights' gradients": Program(
        fitting("keras", ", ".join(["L.Dense(2048)"] * 11), [2048], 2, optimizer="adam"),
        "model.fit(x, y)",
        "fit",
        "before",
    ),
    "the optimizer's state": Program(
        fitting("keras", ", ".join(["L.Dense(2048)"] * 13), [2048], 2, optimizer="adam"),
        "model.fit(x, y)",
        "optimizer",
        "before",
    ),
    "weights": Program(
        "",
        "keras.Sequential([keras.Input([2048]), *(keras.layers.Dense(2048) for _ in range(40))])",
        "loading",
        "before",
    ),
    "a Dense after a Flatten": Program(
        "",
        "keras.Sequential([keras.Input([99, 99, 64]), keras.layers.Flatten(), keras.layers.Dense(512)])",  # noqa: E501
        "loading",
        "keras.layers.Flatten()",
    ),
    "a broadcast": Program(
        "y, predicted = tf.ones([30000]), tf.ones([30000, 1])", "predicted - y", "eager", "before"
    ),
    "fragmentation": Program(
        "def mib(n): return tf.raw_ops.Empty(shape=[n, 2**18], dtype='float32')",
        "kept = [mib(50) for _ in range(10)][::2]; mib(200)",
        "eager",
        "first",
    ),
    "settings too late": Program(
        "tf.ones(3)",
        "tf.config.experimental.set_memory_growth(tf.config.list_physical_devices()[1], True)",
        None,
        "first",
    ),
}


def fits(source, log):
    from tfmem.simulator.environment import driver
    from tfmem.worker.backends.tensorflow.values import eager

    linecache.cache["train.py"] = (0, None, source.splitlines(keepends=True), "train.py")
    with log.open("w") as file:
        os.dup2(file.fileno(), 2)
        eager.install()
        driver().tfmemShortenWait()
        try:
            exec(compile(source, "train.py", "exec"), {})
        except Exception:
            traceback.print_exc(file=file)
            return False
    return True


def stage_that_failed(log, otherwise):
    """Before Keras 3.16, Adam's ops and the gradients' race for the last bytes of the pool."""
    first_op = log.read_text().partition("requested by op ")[2].partition("\n")[0]
    if "/adam/" in first_op:
        return "optimizer"
    return "fit" if "gradient_tape/" in first_op else otherwise


@pytest.mark.parametrize("kind", PROGRAMS)
def test_the_first_advice_makes_it_fit(on_card, in_process, tmp_path, kind):
    setup, failing, stage, goes = PROGRAMS[kind]
    setup, log = f"{IMPORTS}{setup}\n", tmp_path / "log"
    card = {"card": "1100MiB@7.5"}
    assert not on_card(fits, f"{setup}{failing}\n", log, **card)
    found = json.loads(in_process("explain", "--json", log)[1])
    *steps, check = found["advice"]
    assert found["stage"] == stage_that_failed(log, stage)
    assert len(steps) <= 3
    assert re.search(r"`tfmem (plan|run) --card=\S+ .*train\.py`$", check)
    [(_, given)] = commands_in(check)
    assert given["card"] in CATALOGUE
    code = textwrap.dedent(re.search("`([^`]+)`$", steps[0])[1])
    mended = {
        "instead": f"{setup}{code}",
        "before": f"{setup}{code}\n{failing}",
        "first": f"{code}\n{setup}{failing}",
    }.get(goes, setup + failing.replace(goes, code))
    assert on_card(fits, mended + "\n", log, **card), (code, log.read_text()[-2000:])
