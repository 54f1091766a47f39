"""A KerasHub model, built from its config alone unless its weights are asked for."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from keras_hub.src.utils.preset_utils import get_preset_loader

from tfmem.capture.workload import NEW_TOKENS, Workload
from tfmem.errors import TfmemError, UsageError, suggest
from tfmem.job.presets import is_keras_hubs_own, sizes_in
from tfmem.job.source import Preset
from tfmem.structs import replace
from tfmem.text import first_line
from tfmem.worker.keras.config_facts import facts_of_config
from tfmem.worker.models.hub_batches import masked_count
from tfmem.worker.models.keras_model import IMAGE_SHAPE, KerasModel, has_card
from tfmem.worker.models.subject import Batch

# In the order in which one is chosen where no flag has.
_TASKS = {
    "causal_lm": ["CausalLM"],
    "classification": ["TextClassifier", "ImageClassifier"],
    "seq2seq": ["Seq2SeqLM"],
    "masked_lm": ["MaskedLM"],
}
_LARGE = 10**9  # parameters, past which compiling inference too is not worth the wait
_CLASSES = ("num_labels", "num_classes")


class _WithDefaults(dict[str, Any]):
    """transformers leaves defaults out of a config.json, and KerasHub expects every value."""

    def __missing__(self, key: str) -> Any:
        if key == "num_key_value_heads":
            return self["num_attention_heads"]
        from transformers import CONFIG_MAPPING

        kind = self.get("model_type")
        if kind in CONFIG_MAPPING and hasattr(default := CONFIG_MAPPING[kind](**self), key):
            return getattr(default, key)
        raise UsageError(f"The config has no {key}, which KerasHub needs. Add it.")


class FromPreset(KerasModel):
    keras = keras
    source: Preset

    def build(self) -> Any:
        keras.config.set_dtype_policy(self.workload.precision)
        config = self._config()
        with self._users_fault():
            loader = self._loader(config)
            kind = loader.check_backbone_class()
        if not issubclass(kind, keras_hub.models.Backbone):
            raise UsageError(
                f"{self.workload.model} is no KerasHub backbone. Give its config.json."
            )
        task = self._task(kind)
        with self._users_fault():
            model = backbone = self._backbone(loader, kind)
            self._describe(backbone, sizes_in(config))
            if task:
                classes = self._classes(task, sizes_in(config))
                model = task(backbone=backbone, preprocessor=None, **classes)
        self.infers_before_training = backbone.count_params() < _LARGE
        self.choose(xla=has_card() and all(each.supports_jit for each in model._flatten_layers()))
        is_image = [len(each.shape) for each in model.inputs] == [4]
        shape = IMAGE_SHAPE if is_image and None in model.inputs[0].shape[1:] else None
        if not is_image and (odd := [x.name for x in model.inputs if len(x.shape) != 2]):
            raise UsageError(
                f"tfmem cannot tell the size of {self.workload.model}'s input {odd[0]}. Measure a "
                "script that feeds it, with `tfmem run`."
            )
        return self._prepared(model, model.loss if task else None, shape)

    def _config(self) -> dict[str, Any]:
        config = json.loads(json.dumps(self.source.config))
        sizes, overrides = sizes_in(config), self.workload.config_overrides
        for key in overrides.keys() - {*sizes, *_CLASSES}:
            try:
                _WithDefaults(sizes)[key]
            except UsageError:
                raise UsageError(
                    f"The config of {self.workload.model} has no {key} to override."
                    f"{suggest(key, sizes)}"
                ) from None
        own = is_keras_hubs_own(config)
        sizes |= {key: overrides[key] for key in overrides if not (own and key in _CLASSES)}
        return config if own else _WithDefaults(config)

    def _loader(self, config: dict[str, Any]) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            loader = get_preset_loader(folder)
        loader.config, loader.preset = config, self.source.location
        return loader

    def _task(self, backbone: type) -> Any:
        found = {
            task: each
            for task, bases in _TASKS.items()
            for each in vars(keras_hub.models).values()
            if getattr(each, "backbone_cls", None) is backbone
            and issubclass(each, tuple(getattr(keras_hub.models, base) for base in bases))
        }
        if "seq2seq" in found:  # which is a kind of CausalLM there
            del found["causal_lm"]
        self.choose(task=next(iter(found), "base"))
        task = self.workload.task
        if task != "base" and task not in found:
            raise UsageError(
                f"KerasHub has no {task} model for {self.workload.model}. Use "
                f"--task={' or --task='.join([*found, 'base'])}."
            )
        if self.workload.mode == "generate" and task not in ("causal_lm", "seq2seq"):
            raise UsageError(f"{self.workload.model} does not generate. Use --mode=infer.")
        return found.get(task)

    def _backbone(self, loader: Any, kind: Any) -> Any:
        workload = self.workload
        options = {"image_shape": workload.input_shape} if workload.input_shape else {}
        if is_keras_hubs_own(loader.config):
            options["dtype"] = _policy(loader.config["config"].get("dtype"), workload.precision)
        if not workload.pretrained:
            return loader.load_backbone(kind, False, **options)
        try:
            if not Path(self.source.location).is_dir():  # the config may have been a built-in one
                return kind.from_preset(self.source.location, **options)
            return loader.load_backbone(kind, True, **options)
        except (OSError, ValueError) as error:
            raise TfmemError(
                f"Cannot load the weights of {workload.model}: {first_line(error, 160)} Leave out "
                "--pretrained: random weights take the same memory."
            ) from None

    def _describe(self, backbone: Any, sizes: dict[str, Any]) -> None:
        named = SimpleNamespace(
            vocab_size=getattr(backbone, "vocabulary_size", None),
            hidden_size=getattr(backbone, "hidden_dim", None),
            num_attention_heads=getattr(
                backbone, "num_query_heads", getattr(backbone, "num_heads", None)
            ),
            head_dim=getattr(backbone, "head_dim", None),
            max_position_embeddings=getattr(backbone, "max_sequence_length", None)
            or sizes.get("max_position_embeddings"),
            is_encoder_decoder=self.workload.task == "seq2seq",
        )
        chosen = self.facts.compiled_with
        self.facts = replace(facts_of_config(named), compiled_with=chosen)

    def _classes(self, task: type, sizes: dict[str, Any]) -> dict[str, int]:
        if self.workload.task != "classification":
            return {}
        given = sizes | self.workload.config_overrides
        counts = [*(given.get(key) for key in _CLASSES), len(given.get("id2label") or ())]
        usual = 1000 if issubclass(task, keras_hub.models.ImageClassifier) else 2
        return {"num_classes": next(filter(None, counts), usual)}

    def make_batch(self, workload: Workload) -> Batch:
        batch, size = super().make_batch(workload), workload.batch_size
        inputs, decoded = batch["inputs"], workload.target_length or workload.seq_length
        lengths = {"mask_positions": masked_count(workload.seq_length)}
        lengths |= dict.fromkeys(["decoder_token_ids", "decoder_padding_mask"], decoded)
        for name in lengths.keys() & (inputs if isinstance(inputs, dict) else ()):
            inputs[name] = np.zeros((size, lengths[name]), inputs[name].dtype) + (
                name != "mask_positions"
            )
            if "labels" in batch:
                batch["labels"] = np.ones((size, lengths[name]), np.float32)
        if workload.mode == "generate":
            name = "decoder_padding_mask" if "decoder_padding_mask" in inputs else "padding_mask"
            is_prompt = np.arange(inputs[name].shape[1]) < max(
                inputs[name].shape[1] - NEW_TOKENS, 1
            )
            inputs[name] = np.broadcast_to(is_prompt, inputs[name].shape)
        return batch

    def watch_cache(self) -> None:
        model, note = self.model, self.note_cache

        class Sampler(type(model.sampler)):  # type: ignore[misc]
            def __call__(self, *arguments: Any, **options: Any) -> Any:
                note(options.get("cache"))
                return super().__call__(*arguments, **options)

        model.sampler = Sampler()

    def generation_step(self) -> Callable[[Batch], Any]:
        """What `generate` compiles and calls, with its default sampler."""
        self.watch_cache()
        step = tf.function(self.model.generate_step, jit_compile=self.workload.xla, autograph=False)
        return lambda batch: step(batch["inputs"], stop_token_ids=[2])


def _policy(saved: Any, precision: str) -> Any:
    """A preset's policy in this precision. One that was saved quantized stays so."""
    if not isinstance(saved, dict) or "policy_map" not in saved.get("config", {}):
        return precision
    config = saved["config"]
    layers = {
        path: each | {"config": each["config"] | {"source_name": precision}}
        for path, each in config["policy_map"].items()
    }
    return saved | {"config": config | {"default_policy": precision, "policy_map": layers}}
