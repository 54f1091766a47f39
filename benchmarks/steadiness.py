"""Usage: python -m benchmarks.steadiness [RUNS]

Runs each of a few scripts many times, two at once, and prints the table of docs/gate.md.
"""

import contextlib
import io
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tfmem
from tfmem.report import main as report
from tfmem.units import MIB

MODEL = """\
import keras, numpy as np, tensorflow as tf
x = inputs = keras.Input([128, 64])
x = keras.layers.Dense(512, "relu")(x)
x = x + keras.layers.MultiHeadAttention(4, 64)(x, x)
x = keras.layers.Dense({width}, "gelu")(x)
x = keras.layers.Dense(512, "relu")(x)
model = keras.Model(inputs, keras.layers.Dense(1)(x))
data = np.ones((1024, 128, 64), "float32"), np.ones((1024, 128, 1), "float32")
"""
EAGER = """\
optimizer = keras.optimizers.Adam()
for x, y in tf.data.Dataset.from_tensors((data[0][:128], data[1][:128])).repeat(4):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
"""
FIT = 'model.compile("adam", "mse", jit_compile={})\nmodel.fit(*data, 128, verbose=0)\n'
WAYS = {"`fit` under XLA": FIT.format(True), "`fit` without XLA": FIT.format(False), "Eager": EAGER}


def measure(folder: Path, source: str, count: int) -> list[tuple[str, int]]:
    (script := folder / "train.py").write_text(source)

    def once(_: int) -> tuple[str, int]:
        [run] = tfmem.profile_script(script, card="t4", output_dir=folder).to_dict()["runs"]
        return run["capture_dir"], run["devices"][0]["peak_bytes"]

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(once, range(count)))


def gate(capture: str, baseline: str) -> str:
    """What a gate of 2% complains of."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        report([capture, f"--baseline={baseline}", "--fail_growth=2%"])
    return said.getvalue()


def main(count: int) -> None:
    print("| Training | Lowest | Highest | Spread | Passes | Widened | Names the line first |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for name, way in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            runs = measure(Path(folder), MODEL.format(width=4000) + way, count + 1)
            [(wide, peak)] = measure(Path(folder), MODEL.format(width=4400) + way, 1)
            (baseline, usual), peaks = runs[0], [each[1] for each in runs]
            passes = sum(not gate(capture, baseline) for capture, _ in runs[1:])
            names = "It grew at train.py:5 " in gate(wide, baseline)
        low, high = min(peaks), max(peaks)
        sizes = f"{low / MIB:,.1f} MiB | {high / MIB:,.1f} MiB | {high / low - 1:.2%}"
        widened = f"{peak / usual - 1:+.1%} | {'yes' if names else 'no'}"
        print(f"| {name} | {sizes} | {passes} of {count} | {widened} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
