"""Refusing a workload that makes no sense, before any time is spent on it."""

from collections.abc import Mapping
from typing import Any

from tfmem.capture.workload import (
    BACKENDS,
    FRAMEWORKS,
    MODES,
    OPTIMIZERS,
    PRECISIONS,
    QUANTIZATIONS,
    SHARDINGS,
    TASKS,
    Workload,
)
from tfmem.errors import UsageError, require_choice, require_count
from tfmem.job.environments import installed, pip_install
from tfmem.job.presets import sizes_in
from tfmem.job.source import Application, HubModel, Preset, SavedModel, Source, TorchModel
from tfmem.job.target import Target
from tfmem.job.versions import require_backend

MOST_TOKENS = 2**26  # in a batch: its inputs are real arrays in host memory
LONGEST_SEQUENCE = 2**20

_MOST_LAYERS = 1000
_MOST_RANK = 4096
_LONGEST_AXIS = 2**31 - 1
_BOUNDED = {
    _MOST_LAYERS: "num_hidden_layers num_layers n_layer n_layers num_decoder_layers encoder_layers "
    "decoder_layers num_encoder_layers num_hidden_groups inner_group_num",
    2**12: "num_experts num_local_experts num_experts_per_tok",
    2**16: "num_attention_heads num_heads n_head n_heads num_query_heads num_key_value_heads "
    "encoder_attention_heads decoder_attention_heads head_dim d_kv",
    2**20: "num_labels num_classes classes",  # transformers makes a name for each
    _LONGEST_AXIS: "vocab_size vocabulary_size hidden_size hidden_dim intermediate_size "
    "intermediate_dim embedding_size d_model d_ff n_embd",
}
SIZE_BOUNDS = {name: most for most, names in _BOUNDED.items() for name in names.split()}
# These number their positions from one past the padding token's id.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "longformer", "mpnet"}


def check_workload(workload: Workload) -> None:
    if not isinstance(workload.model, str) or not workload.model.strip():
        raise UsageError("Name a model, as in --model=albert-base-v2.")
    require_choice("task", workload.task, TASKS)
    require_choice("backend", workload.backend, BACKENDS)
    require_choice("sharding", workload.sharding, SHARDINGS)
    if workload.sharding != SHARDINGS[0] and workload.backend == "tensorflow":
        raise UsageError(
            "Models are sharded only on JAX and PyTorch. Add --backend=jax, or leave it out."
        )
    require_choice("mode", workload.mode, MODES)
    require_choice("precision", workload.precision, PRECISIONS)
    require_choice("optimizer", workload.optimizer, OPTIMIZERS)
    require_count("batch_size", workload.batch_size, MOST_TOKENS)
    require_count("seq_length", workload.seq_length, LONGEST_SEQUENCE)
    if workload.target_length is not None:
        require_count("target_length", workload.target_length, LONGEST_SEQUENCE)
    require_count("gradient_accumulation", workload.gradient_accumulation, 2**20)
    if workload.lora_rank is not None:
        require_count("lora_rank", workload.lora_rank, _MOST_RANK)
    if workload.quantize in ("gptq", "awq"):
        raise UsageError(
            f"{workload.quantize} needs calibration text. Use --quantize=int4, whose weights are "
            "about as large, or measure your script with `tfmem run`."
        )
    if workload.quantize is not None:
        require_choice("quantize", workload.quantize, QUANTIZATIONS)
    if workload.mode == "generate" and workload.task not in ("causal_lm", "seq2seq"):
        raise UsageError(f"A {workload.task} model does not generate. Use --task=causal_lm.")
    if workload.mode == "generate" and workload.seq_length < 2:
        raise UsageError(
            "In generation, seq_length has the prompt and the new tokens. Give 2 or more."
        )
    if workload.masked_logits and workload.task != "masked_lm":
        raise UsageError("masked_logits is for a masked LM. Add --task=masked_lm, or leave it out.")
    for axis in filter(lambda axis: axis is not None, workload.input_shape or ()):
        require_count("Each axis of input_shape", axis, LONGEST_SEQUENCE)
    if workload.batch_size * _longest(workload) > MOST_TOKENS:
        raise UsageError(
            f"A batch of {workload.batch_size:,} x {_longest(workload):,} is past tfmem's limit "
            f"of {MOST_TOKENS:,} tokens, and past any card. Lower batch_size."
        )


def check_source(workload: Workload, source: Source) -> None:
    for name in ("lora_rank", "quantize") if source.needs_tf_keras else ():
        if getattr(workload, name):
            raise UsageError(
                f"{name} needs Keras 3, and {workload.model} is built on tf-keras. Leave it out, "
                "or choose a model that KerasHub has."
            )
    if isinstance(source, HubModel | TorchModel):
        check_config(workload, {**source.config, **workload.config_overrides})
        return
    if workload.masked_logits:
        raise UsageError("masked_logits is for transformers' models. Leave it out.")
    if isinstance(source, Preset):
        _check_sizes(workload, {**sizes_in(source.config), **workload.config_overrides})
        return
    if workload.mode == "generate":
        raise UsageError(
            "--mode=generate is for the language models of KerasHub and transformers. Measure your "
            "own loop with `tfmem run`."
        )
    if isinstance(source, Application):
        _check_sizes(workload, workload.config_overrides)
    elif workload.config_overrides:
        raise UsageError(f"{workload.model} has no config to override. Leave out config_overrides.")
    if isinstance(source, SavedModel):
        for name in ("precision", "recompute", "lora_rank", "quantize"):
            if getattr(workload, name) != getattr(Workload(model=""), name):
                raise UsageError(
                    f"A SavedModel's graph is fixed, so {name} cannot change it. Give the model "
                    "as a .keras file or module:function."
                )


def check_backend(workload: Workload, source: Source, target: Target) -> None:
    name = FRAMEWORKS[workload.backend]
    if workload.expandable_segments and workload.backend != "torch":
        raise UsageError("expandable_segments is PyTorch's. Add --backend=torch, or leave it out.")
    if workload.backend == "tensorflow":
        return
    if source.needs_tf_keras or isinstance(source, SavedModel):
        raise UsageError(f"{workload.model} is not built on Keras 3. Leave out --backend.")
    if target.device == "cpu":
        raise UsageError(f"{name} keeps no count of memory on the CPU. Leave out --device.")
    if workload.backend == "torch":
        _check_for_torch(workload, isinstance(source, TorchModel), target)
    require_backend(workload.backend, target.python)


def _check_for_torch(workload: Workload, is_transformers: bool, target: Target) -> None:
    lacking = ["ema", "quantize", "masked_logits"] if is_transformers else ["recompute"]
    for name in (each for each in ["xla", *lacking] if getattr(workload, each)):
        raise UsageError(f"On PyTorch, {workload.model} cannot have --{name}. Leave it out.")
    if workload.sharding == "tensor" or (target.gpus > 1 and not is_transformers):
        raise UsageError(
            "On PyTorch, tfmem sets up only DDP and FSDP, and only for transformers' models. Use "
            "--backend=jax, or measure a script of yours with `tfmem run --gpus=2`."
        )
    for package in (
        ["transformers", *["peft"] * bool(workload.lora_rank)] if is_transformers else ()
    ):
        if not installed(package, target.python):
            raise UsageError(f"This needs {package}. Run: {pip_install(target.python, package)}")


def _check_sizes(workload: Workload, config: Mapping[str, Any]) -> None:
    """Those of its parts too, such as a vision tower."""
    parts = [config, *(each for each in config.values() if isinstance(each, dict))]
    for part in parts:
        for key in part.keys() & SIZE_BOUNDS:
            is_unused = part[key] == 0 and key.startswith(("num_classes", "num_experts", "classes"))
            if isinstance(part[key], int | float | str) and not is_unused:
                require_count(
                    f"{key} in the config of {workload.model}", part[key], SIZE_BOUNDS[key]
                )


def check_config(workload: Workload, config: Mapping[str, Any]) -> None:
    if workload.input_shape:
        raise UsageError("input_shape is not for transformers' models. Use --seq_length.")
    _check_sizes(workload, config)
    positions = config.get("max_position_embeddings", config.get("n_positions"))
    relative = "relative_attention_num_buckets" in config and "d_kv" in config  # T5's kin
    if not isinstance(positions, int) or positions <= 0 or relative or workload.mode == "load":
        return
    if config["model_type"] in _OFFSET_POSITIONS:
        positions -= 2
    if _longest(workload) > positions:
        raise UsageError(
            f"{workload.model} has {positions:,} positions, too few for a sequence of "
            f"{_longest(workload):,}. Lower seq_length, or raise max_position_embeddings with "
            "--config_overrides."
        )


def _longest(workload: Workload) -> int:
    return max(workload.seq_length, workload.target_length or 0)
