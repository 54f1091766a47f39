"""A transformers TensorFlow model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tf_keras
import transformers
import wrapt

from tfmem.capture.workload import Workload
from tfmem.errors import TfmemError, UsageError
from tfmem.job.architectures import hub_id
from tfmem.job.configs import local_config
from tfmem.job.source import HubModel
from tfmem.text import first_line
from tfmem.worker.keras.config_facts import facts_of_config
from tfmem.worker.models import hub_batches, hub_classes
from tfmem.worker.models.subject import Batch, Subject
from tfmem.worker.patches import patch


class FromHub(Subject):
    keras = tf_keras

    def __init__(self, workload: Workload, source: HubModel) -> None:
        super().__init__(workload, source)
        name = hub_classes.model_class_name(workload, source.config["model_type"])
        self._class = getattr(transformers, name)
        self._config = hub_classes.build_config(workload, source.config)
        self.facts = facts_of_config(self._config, self._class.main_input_name != "pixel_values")

    def build(self) -> Any:
        tf_keras.mixed_precision.set_global_policy(self.workload.precision)
        if self.workload.pretrained:
            return _load_pretrained(self.workload, self._class, self._config)
        try:
            model = self._class(self._config)
            model.build_in_name_scope()
        except (ValueError, TypeError, KeyError, AssertionError, ArithmeticError) as error:
            raise UsageError(
                f"{self._class.__name__} cannot be built from the config of "
                f"{self.workload.model}: {first_line(error)}"
            ) from None
        return model

    def make_batch(self, workload: Workload) -> Batch:
        inputs, main = dict[str, Any](), self.model.main_input_name
        for name, spec in self.model.input_signature.items():
            if name == "input_ids" or (name == "attention_mask" and main == "input_ids"):
                inputs[name] = None
            elif name in (main, "pixel_values"):
                inputs[name] = spec.shape[1:], spec.dtype.as_numpy_dtype
        return hub_batches.make_batch(self.model.config, inputs, workload)

    def infer(self, batch: Batch) -> Any:
        return self.model(batch, training=False)

    def generation_step(self) -> Callable[[Batch], Any]:
        """Greedy `generate`, which no token ends early: eager, as it is written, or in XLA."""
        model, workload = self.model, self.workload
        if not model.can_generate():
            raise UsageError(
                f"transformers cannot generate with {workload.model}. Use --mode=infer."
            )
        model.generation_config.eos_token_id = None
        model.generation_config.pad_token_id = 0
        model.generation_config.use_cache = True
        for name in (
            "_update_model_kwargs_for_generation",
            "_update_model_kwargs_for_xla_generation",
        ):
            vars(model)[name] = functools.partial(self._noting_cache, getattr(model, name))
        generate = tf.function(model.generate, jit_compile=True) if workload.xla else model.generate

        def step(batch: Batch) -> Any:
            given = dict(batch)
            length = given.pop("generated").shape[1]
            return generate(**given, max_length=length, do_sample=False, num_beams=1)

        return step

    def _noting_cache(self, update: Any, *arguments: Any, **options: Any) -> Any:
        carried = update(*arguments, **options)
        self.note_cache(carried.get("past_key_values"))
        return carried

    def loss(self, batch: Batch) -> Any:
        if self.workload.masked_logits:
            from tfmem.remedies import masked_lm_loss

            positions = hub_batches.masked_count(tf.shape(batch["labels"])[1])
            return masked_lm_loss(self.model, batch, positions=positions)
        # The first output is the loss. A model with no head has only its hidden states.
        return self.model(batch, training=True)[0]


def _load_pretrained(workload: Workload, model_class: Any, config: Any) -> Any:
    path = local_config(workload.model)
    source = str(path.parent) if path else hub_id(workload.model)
    patch("open_safetensors", lambda call: _IterableFile(call()))
    try:
        return model_class.from_pretrained(source, config=config)
    except tf.errors.ResourceExhaustedError:
        raise
    except Exception as error:
        raise TfmemError(
            f"Cannot load the weights of {workload.model}: {first_line(error, 160)} Leave out "
            "--pretrained: random weights take the same memory."
        ) from None


class _IterableFile(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """From 4.55, transformers iterates over an open safetensors file, which cannot be done."""

    def __enter__(self) -> "_IterableFile":
        return self

    def __iter__(self) -> Iterator[str]:
        yield from self.keys()
