"""The model under test, of whichever kind, with its batches and its loss."""

import abc
import math
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tfmem.capture.records import ModelFacts
from tfmem.capture.workload import Workload
from tfmem.errors import UsageError
from tfmem.structs import replace
from tfmem.worker.backends.tensorflow.graph_notes import total_bytes
from tfmem.worker.models import adapters

Batch = dict[str, Any]

_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "adafactor": "Adafactor"}


class Subject(abc.ABC):
    keras: Any  # the Keras that the model is built on
    infers_before_training = True

    def __init__(self, workload: Workload, source: Any) -> None:
        self.workload, self.source = workload, source
        self.model: Any = None
        self.optimizer: Any = None
        self.compiled_optimizer: Any = None  # to be used in place of the workload's
        self.facts = ModelFacts()
        self._not_parameters = 0  # the scales that quantizing added, less what it packed away

    @abc.abstractmethod
    def build(self) -> Any: ...

    @abc.abstractmethod
    def make_batch(self, workload: Workload) -> Batch:
        """Inputs, and in training labels too, as NumPy arrays that are the same on every run."""

    @abc.abstractmethod
    def infer(self, batch: Batch) -> Any: ...

    @abc.abstractmethod
    def loss(self, batch: Batch) -> Any: ...

    @property
    def on_tf_keras(self) -> bool:
        return bool(self.keras.__name__ == "tf_keras")

    def generation_step(self) -> Callable[[Batch], Any]:
        """The library's own loop. It calls `note_cache` with the KV cache that it carries."""
        raise NotImplementedError

    def note_cache(self, cache: Any) -> None:
        tensors = [each for each in tf.nest.flatten(cache) if hasattr(each, "dtype")]
        if tensors and all(None not in tuple(each.shape) for each in tensors):
            self.facts = replace(
                self.facts,
                kv_cache_bytes=total_bytes(tensors),
                kv_cache_shapes=list(dict.fromkeys(tuple(each.shape) for each in tensors)),
            )

    def choose(self, **settings: Any) -> None:
        """Makes those of these settings that no flag has chosen."""
        left = {name: settings[name] for name in settings if name in self.workload.as_compiled}
        self.workload = replace(self.workload, **left)
        chosen = self.facts.compiled_with | left
        self.facts = replace(self.facts, compiled_with=chosen)

    def load(self) -> None:
        """Builds the model. If it is to be quantized, `quantize` finishes the work."""
        self.model = self.build()
        if not self.workload.quantize:
            self._adapt()

    def quantize(self) -> None:
        before = _count(self.model.weights)
        adapters.quantize(self.model, self.workload)
        self._not_parameters = _count(self.model.weights) - before
        self._adapt()

    def _adapt(self) -> None:
        if self.workload.lora_rank:
            adapters.enable_lora(self.model, self.workload)
        if self.workload.mode == "train" and not self.model.trainable_variables:
            raise UsageError(
                f"{self.workload.model} has no weights that can be trained. Use --mode=infer, or "
                "--lora_rank=8."
            )
        if self.workload.recompute:
            from tfmem.remedies import recompute

            recompute(self.model)

    def build_optimizer(self) -> None:
        workload, keras = self.workload, self.keras
        kind = getattr(keras.optimizers, _OPTIMIZERS[workload.optimizer])
        if workload.lighter_optimizer:
            from tfmem.remedies._adafactor import LeanAdafactor, LeanAdafactor3

            kind = LeanAdafactor if self.on_tf_keras else LeanAdafactor3
        optimizer = kind(learning_rate=3e-5, use_ema=workload.ema)
        if self.compiled_optimizer and not workload.lighter_optimizer:
            config = self.compiled_optimizer.get_config()
            config["use_ema"] |= workload.ema
            optimizer = type(self.compiled_optimizer).from_config(config)
        if workload.backend != "tensorflow" and workload.gradient_accumulation > 1:
            optimizer.gradient_accumulation_steps = workload.gradient_accumulation
        if self.on_tf_keras:
            from tfmem.worker.models.shared_updates import share_updates

            optimizer.build(self.model.trainable_variables)
            if not tf.distribute.has_strategy():
                share_updates(optimizer)
        if workload.precision == "mixed_float16":
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
        if not self.on_tf_keras:
            optimizer.build(self.model.trainable_variables)
        self.optimizer = optimizer

    def describe(self) -> ModelFacts:
        """What is known of the model so far: a size is None if its variables did not fit."""
        if self.model is None:
            return self.facts
        facts = replace(
            self.facts,
            parameters=_count(self.model.weights) - self._not_parameters,
            trainable_parameters=_count(self.model.trainable_weights),
            weight_bytes=total_bytes(self.model.weights),
            trainable_bytes=total_bytes(self.model.trainable_weights),
        )
        if self.optimizer is None:
            return facts
        inner = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        return replace(
            facts,
            optimizer_bytes=total_bytes(inner.variables),
            average_bytes=total_bytes(getattr(inner, "_model_variables_moving_average", [])),
        )


def _count(variables: Iterable[Any]) -> int:
    return sum(math.prod(each.shape) for each in variables)
