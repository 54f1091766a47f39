"""How to make a Keras or TensorFlow program need less, given what it was doing.

Each step ends with code, in which the model is `model` and its data `x` and `y`.
"""

import math
from collections.abc import Iterator

from tfmem.logs.failed_program import FailedProgram

_HEADROOM = 1.15
_MOST_DIVISOR = 256
_IN_PIECES = (
    "outputs = np.concatenate(\n"
    "    [model.predict_on_batch(x[i : i + 32]) for i in range(0, len(x), 32)]\n)"
)


def steps_to_shrink(seen: FailedProgram) -> Iterator[str]:
    kind = seen.tensor.kind
    if kind == "outputs":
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


def step_for_copy(seen: FailedProgram) -> str:
    call = seen.stage if seen.stage in ("predict", "evaluate") else "fit"
    arrays = "x" if call == "predict" else "(x, y)"
    return (
        "Make the data set on the host, so that only a batch at a time goes to the card: "
        '`with tf.device("CPU:0"):\n'
        f"    data = tf.data.Dataset.from_tensor_slices({arrays}).batch({seen.batch_size or 32})\n"
        f"model.{call}(data)`"
    )


def _keras(seen: FailedProgram) -> str:
    """An old TensorFlow has Keras 2 as tf.keras, and a new one has it as tf_keras."""
    if seen.keras != "tf-keras":
        return "keras"
    return "tf_keras" if "tf_keras" in seen.marks else "tf.keras"


def _policy(seen: FailedProgram, name: str) -> str:
    return f'{_keras(seen)}.mixed_precision.set_global_policy("{name}")'


def _for_weights(seen: FailedProgram) -> Iterator[str]:
    if seen.stage in ("loading", "eager", "predict", "generate", "evaluate"):
        policy = _policy(seen, "bfloat16")
        yield f"Halve the weights, with this before the model is made: `{policy}`"
        yield (
            "If an earlier model is still held, delete it, and then call "
            f"`{_keras(seen)}.backend.clear_session()`"
        )
        yield "Or make the layer smaller: fewer units, or a smaller vocabulary."
        return
    if seen.framework != "jax":
        yield (
            "Adam keeps two more copies of every weight. After compile, change to an optimizer "
            "that keeps almost none: `from tfmem.remedies import lighten_optimizer\n"
            "lighten_optimizer(model)`"
        )
    if seen.keras != "tf-keras":
        yield "With a KerasHub model, train only adapters: `model.backbone.enable_lora(rank=8)`"
    yield (
        "Train fewer layers, with this before compile: "
        "`for layer in model.layers[:-2]:\n    layer.trainable = False`"
    )


def _for_activations(seen: FailedProgram) -> Iterator[str]:
    kind, length = seen.tensor.kind, seen.tensor.length
    trains = seen.stage in ("fit", "training", None)
    if (seen.excess or 0) > _MOST_DIVISOR and kind != "data_set":
        yield (
            "It is too large for a smaller batch to be the cure. Look for a whole data set fed "
            "at once, an accidental broadcast, or a Dense layer after a Flatten: `model.summary()`"
        )
    if kind == "one_hot" and "embed" in (seen.layer or ""):
        yield "Look the rows up, with no one-hot encoding: `vectors = tf.gather(table, ids)`"
    elif kind == "one_hot":
        yield (
            "Keep the labels as integers, with no one-hot encoding: "
            '`model.compile(optimizer, loss="sparse_categorical_crossentropy")`'
        )
    if "autotuning" in seen.marks:
        yield (
            "It failed while XLA was timing convolutions. Skip that, with this above the imports: "
            '`os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"`'
        )
    if kind == "data_set" and not trains:
        yield "Feed the model in batches: `outputs = model.predict(x, batch_size=32)`"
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
    if "second epoch" in seen.marks:
        yield (
            "An epoch had fitted, so look for a rare long batch, or for tensors that a list or a "
            "callback keeps. In a loop over models, free each: "
            f"`{_keras(seen)}.backend.clear_session()`"
        )
    if seen.stage == "eager" and kind != "data_set":
        yield "An eager call keeps what a graph would free: `outputs = tf.function(model)(x)`"
    half = "mixed_bfloat16" if seen.platform == "TPU" else "mixed_float16"
    yield f"Halve the activations, with this before the model is made: `{_policy(seen, half)}`"
    if trains and seen.framework != "jax":
        yield (
            "Use gradient checkpointing, with this before compile: "
            "`from tfmem.remedies import recompute\nrecompute(model)`"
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
