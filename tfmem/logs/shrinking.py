"""How to make a Keras or TensorFlow program need less, given what it was doing.

Each step ends with code, in which the model is `model` and its data `x` and `y`.
"""

import math
from collections.abc import Iterator

from tfmem.logs.already_done import HALF_TENSOR, Step, not_done, unless
from tfmem.logs.failed_program import FailedProgram

_HEADROOM = 1.15
_MOST_DIVISOR = 256
_IN_PIECES = (
    "outputs = np.concatenate(\n"
    "    [model.predict_on_batch(x[i : i + 32]) for i in range(0, len(x), 32)]\n)"
)


def steps_to_shrink(seen: FailedProgram) -> Iterator[str]:
    return not_done(_steps(seen), seen.marks)


def _steps(seen: FailedProgram) -> Iterator[str | Step]:
    kind = seen.tensor.kind
    if seen.progress.fitted_before:
        yield (
            "An earlier fit had ended, so free its model before making the next: "
            f"`del model\n{_keras(seen)}.backend.clear_session()`"
        )
    if kind == "histogram":
        callback = f"{_keras(seen)}.callbacks.TensorBoard(log_dir, histogram_freq=0)"
        yield f"Turn the histograms of weights off: `{callback}`"
    elif kind == "outputs":
        yield f"Bring each batch's outputs to the host as it is done: `{_IN_PIECES}`"
    elif kind == "broadcast":
        yield "Give the labels the shape of the predictions: `y = tf.reshape(y, [-1, 1])`"
    elif kind == "flattened":
        pooling = f"{_keras(seen)}.layers.GlobalAveragePooling2D()"
        yield f"Put pooling in place of the Flatten before that layer: `{pooling}`"
        yield "Or make the images smaller, or pool them more often before it."
    elif kind == "weight" or seen.state_too_large:
        yield from _for_weights(seen)
    else:
        yield from _for_activations(seen)


def steps_for_copy(seen: FailedProgram) -> Iterator[str]:
    if "split" in seen.marks or seen.op == "GatherV2":
        yield (
            "If fit has validation_split, an old Keras makes that split on the card. Split the "
            "arrays yourself: `n = len(x) * 4 // 5\n"
            "model.fit(x[:n], y[:n], validation_data=(x[n:], y[n:]))`"
        )
    yield _batches_from_the_host(seen)
    if seen.dtype in ("float64", None):
        yield 'If the arrays are float64, halve them: `x = x.astype("float32")`'
    yield "Between several fits, earlier copies stay on the card: `tfmem.isolate(train, fold)`"


def _batches_from_the_host(seen: FailedProgram) -> str:
    call = seen.stage if seen.stage in ("predict", "evaluate") else "fit"
    arrays = "x" if call == "predict" else "(x, y)"
    batch = seen.stated_batch or max(min((seen.batch_size or 64) // 2, 32), 1)
    return (
        "Make the data set on the host, so that only a batch at a time goes to the card: "
        '`with tf.device("CPU:0"):\n'
        f"    data = tf.data.Dataset.from_tensor_slices({arrays}).batch({batch})\n"
        f"model.{call}(data)`"
    )


def _keras(seen: FailedProgram) -> str:
    """An old TensorFlow has Keras 2 as tf.keras, and a new one has it as tf_keras."""
    if seen.keras != "tf-keras":
        return "keras"
    return "tf_keras" if "tf_keras" in seen.marks else "tf.keras"


def _policy(seen: FailedProgram, name: str) -> str:
    return f'{_keras(seen)}.mixed_precision.set_global_policy("{name}")'


def _for_weights(seen: FailedProgram) -> Iterator[str | Step]:
    if seen.stage in ("loading", "eager", "predict", "generate", "evaluate"):
        policy = _policy(seen, "bfloat16")
        halve = f"Halve the weights, with this before the model is made: `{policy}`"
        yield unless(HALF_TENSOR, do=halve)
        yield (
            "If an earlier model is still held, delete it, and then call "
            f"`{_keras(seen)}.backend.clear_session()`"
        )
        yield "Or make the layer smaller: fewer units, or a smaller vocabulary."
        return
    yield unless(
        "light optimizer",
        do="Adam keeps two more copies of every weight. After compile, change to an optimizer "
        "that keeps almost none: `from tfmem.remedies import lighten_optimizer\n"
        "lighten_optimizer(model)`",
    )
    if seen.keras != "tf-keras":
        lora = "With a KerasHub model, train only adapters: `model.backbone.enable_lora(rank=8)`"
        yield unless("lora", do=lora)
    yield (
        "Train fewer layers, with this before compile: "
        "`for layer in model.layers[:-2]:\n    layer.trainable = False`"
    )


def _for_activations(seen: FailedProgram) -> Iterator[str | Step]:
    kind, length = seen.tensor.kind, seen.tensor.length
    trains = seen.stage in ("fit", "training", None)
    if seen.progress.reached and kind != "data_set":
        yield (
            "If batches vary in shape, a rare large one came up. Cap their length or size: "
            "`data = data.map(lambda x, y: (x[:, :max_length], y))`"
        )
        yield (
            "If they do not, something is kept at each step, in a list or a callback, or the graph "
            "grows. Keep numbers in place of tensors: `losses.append(float(loss))`"
        )
    if (seen.excess or 0) > _MOST_DIVISOR and kind != "data_set":
        yield (
            "It is too large for a smaller batch to be the cure. Look for a whole data set fed "
            "at once, an accidental broadcast, or a Dense layer after a Flatten: `model.summary()`"
        )
    if kind == "one_hot" and "embed" in (seen.layer or ""):
        yield "Look the rows up, with no one-hot encoding: `vectors = tf.gather(table, ids)`"
    elif kind == "one_hot":
        yield unless(
            "integer labels",
            do="Keep the labels as integers, with no one-hot encoding: "
            '`model.compile(optimizer, loss="sparse_categorical_crossentropy")`',
        )
    if "autotuning" in seen.marks:
        yield unless(
            "no autotuning",
            do="It failed while XLA timed convolutions. Skip that, with this above the imports: "
            '`os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"`',
        )
    if kind == "data_set" and not trains:
        yield "Feed the model in batches: `outputs = model.predict(x, batch_size=32)`"
    elif kind == "data_set" and seen.stated_batch:  # the batch has no say in this tensor's size
        yield _batches_from_the_host(seen)
    elif seen.batch_size != 1:
        yield _smaller_batch(seen)
    if length and kind == "feature_maps" and seen.batch_size == 1:
        side = length // _divisor(seen, power=2)
        yield f"Use smaller images, or tiles of them: `x = tf.image.resize(x, ({side}, {side}))`"
    elif length and kind != "feature_maps" and (seen.batch_size == 1 or kind == "attention"):
        shorter = length // _divisor(seen, power=2 if kind == "attention" else 1)
        yield f"Shorten the sequences: `x = x[:, :{shorter}]`"
    elif seen.batch_size == 1:
        yield (
            "The batch is 1 already, so use smaller images or shorter sequences. In KerasHub: "
            "`model.preprocessor.sequence_length = 256`"
        )
    if seen.stage == "eager" and kind != "data_set":
        yield (
            "An eager call keeps what a graph would free, and a list of its results keeps them on "
            "the card. Take only what you need: `outputs = tf.function(model)(x).numpy()`"
        )
    half = "mixed_bfloat16" if seen.platform == "TPU" else "mixed_float16"
    halve = f"Halve the activations, with this before the model is made: `{_policy(seen, half)}`"
    yield unless(HALF_TENSOR, "mixed precision", do=halve)
    if trains:
        yield unless(
            "recompute",
            do="Use gradient checkpointing, with this before compile: "
            "`from tfmem.remedies import recompute\nrecompute(model)`",
        )


def _divisor(seen: FailedProgram, power: int = 1) -> int:
    """The power of two by which to cut an axis that memory grows with to this power."""
    return int(2 ** max(1, math.ceil(math.log2((seen.excess or 1) * _HEADROOM) / power)))


def _smaller_batch(seen: FailedProgram) -> str:
    by = _divisor(seen)
    size = str(max(seen.batch_size // by, 1)) if seen.batch_size else f"batch_size // {by}"
    if seen.tensor.kind == "data_set":
        size = "32"
    calls = {
        "fit": f"model.fit(x, y, batch_size={size})",
        "validation": f"model.fit(x, y, validation_data=held_out, validation_batch_size={size})",
        "evaluate": f"model.evaluate(x, y, batch_size={size})",
        "predict": f"outputs = model.predict(x, batch_size={size})",
    }
    if seen.stage in calls:
        return f"Use a smaller batch, here or in your data set's batch(): `{calls[seen.stage]}`"
    return f"Use a smaller batch: `batch_size = {size}`"
