"""One step of inference and one of training, written as a user would."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

Batch = dict[str, Any]
Step = Callable[[Any], Any]


def make_strategy(devices: Sequence[str], sharding: str) -> Any:
    return tf.distribute.MirroredStrategy(devices) if devices[1:] else tf.distribute.get_strategy()


def _counted_on_cpu(array: Any) -> Any:
    """A tensor in the allocator's memory. tf.constant may borrow NumPy's, which is not counted."""
    dtype = tf.as_dtype(array.dtype)
    if dtype in (tf.string, tf.uint32, tf.uint64):  # which cannot be decoded
        return tf.constant(array)
    return tf.reshape(tf.io.decode_raw(array.tobytes(), dtype), array.shape)


def place_batch(batch: Batch, devices: Sequence[str]) -> list[Batch]:
    """The batch as tensors, with a copy on each device."""
    copies = []
    for device in devices:
        place = _counted_on_cpu if device == "CPU:0" else tf.constant
        with tf.device(device):
            copies.append(tf.nest.map_structure(place, batch))
    return copies


def _graph_function(function: Step, xla: bool = False, specs: Any = None) -> Step:
    """A tf.function that tries without AutoGraph first: it is slow, and few models need it."""
    signature = None if specs is None else [specs]
    plain = tf.function(function, signature, jit_compile=xla, autograph=False)
    converted = tf.function(function, signature, jit_compile=xla)

    def call(batch: Any) -> Any:
        nonlocal plain
        try:
            return plain(batch)
        except tf.errors.OperatorNotAllowedInGraphError:
            plain = converted
            return plain(batch)

    return call


def _on_each_replica(step: Step, strategy: Any, xla: bool, specs: Any) -> Step:
    if strategy.num_replicas_in_sync == 1:
        return _graph_function(lambda copies: step(copies[0]), xla, specs)

    def run(copies: list[Batch]) -> Any:
        batch = strategy.experimental_distribute_values_from_function(
            lambda context: copies[context.replica_id_in_sync_group]
        )
        return strategy.run(step, (batch,))

    return _graph_function(run, specs=specs)


def inference_step(subject: Any, strategy: Any, specs: Any = None) -> Step:
    xla, forward = subject.workload.xla, subject.infer
    if xla and strategy.num_replicas_in_sync > 1:
        return _on_each_replica(_graph_function(forward, xla), strategy, xla, specs)
    return _on_each_replica(forward, strategy, xla, specs)


def generation_step(subject: Any) -> Step:
    step = subject.generation_step()
    return lambda copies: step(copies[0])


def training_step(subject: Any, strategy: Any, specs: Any = None) -> Step:
    workload, optimizer = subject.workload, subject.optimizer
    replicas = strategy.num_replicas_in_sync
    variables = subject.model.trainable_variables
    # Keras 3's optimizers unscale the gradients themselves.
    unscales = subject.on_tf_keras and workload.precision == "mixed_float16"
    scale = optimizer.get_scaled_loss if unscales else getattr(optimizer, "scale_loss", tf.identity)

    def scaled_loss(batch: Batch) -> Any:
        return scale(tf.reduce_mean(tf.cast(subject.loss(batch), tf.float32)) / replicas)

    def differentiate(batch: Batch) -> tuple[Any, list[Any]]:
        if workload.gradient_accumulation > 1:
            from tfmem.remedies import accumulate_gradients

            parts = workload.gradient_accumulation
            loss, gradients = accumulate_gradients(scaled_loss, batch, variables, parts)
        else:
            with tf.GradientTape() as tape:
                loss = scaled_loss(batch)
            gradients = tape.gradient(loss, variables)
        return loss, optimizer.get_unscaled_gradients(gradients) if unscales else gradients

    # XLA cannot compile across the sum of the replicas' gradients.
    compile_apart = workload.xla and replicas > 1
    gradients_of = _graph_function(differentiate, xla=True) if compile_apart else differentiate

    def step(batch: Batch) -> Any:
        loss, gradients = gradients_of(batch)
        pairs = zip(gradients, variables, strict=True)
        optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
        return loss

    return _on_each_replica(step, strategy, workload.xla, specs)


def specs_of(one: Any, other: Any) -> Any:
    """Those of two batches, with an axis left open wherever they differ."""

    def spec(part: Any, its_like: Any) -> Any:
        axes = zip(part.shape, its_like.shape, strict=True)
        return tf.TensorSpec([axis if axis == like else None for axis, like in axes], part.dtype)

    return tf.nest.map_structure(spec, one, other)
