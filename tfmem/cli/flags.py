"""Every flag, defined once. A command picks its own into a FlagValues that is not global."""

from collections.abc import Iterable, Mapping
from typing import Any

from absl import flags

from tfmem.capture.store import DEFAULT_OUTPUT_DIR
from tfmem.capture.workload import (
    BACKENDS,
    MODELS_CHOICES,
    MODES,
    OPTIMIZERS,
    PRECISIONS,
    QUANTIZATIONS,
    SHARDINGS,
    TASKS,
)
from tfmem.device.cards import ASSUMED_CONTEXT_BYTES, CATALOGUE, DEFAULT_CARD
from tfmem.job.architectures import BUILT_IN
from tfmem.job.language_models import LANGUAGE_MODELS
from tfmem.units import MIB

_Flag = tuple[type, Any, str]  # its type, its default, its help

WORKLOAD: dict[str, _Flag] = {
    "model": (
        str,
        None,
        "A hub id, a KerasHub preset, a folder, a config.json, a name in keras.applications, a "
        ".keras or .h5 file, a SavedModel or module:function; a comma list compares. These need "
        f"no network: {', '.join([*BUILT_IN, *LANGUAGE_MODELS])}.",
    ),
    "task": (str, TASKS[0], f"{', '.join(TASKS)}; or a comma list with one for each model."),
    "mode": (str, MODES[0], f"{', '.join(MODES)}."),
    "batch_size": (int, 16, "Samples in a step, on each device."),
    "seq_length": (int, 128, "Tokens in a sample; in generation, with the new ones."),
    "target_length": (int, None, "Tokens in a decoder's target; --seq_length if left out."),
    "precision": (str, PRECISIONS[0], f"{', '.join(PRECISIONS)}."),
    "optimizer": (str, OPTIMIZERS[0], f"{', '.join(OPTIMIZERS)}."),
    "xla": (bool, False, "Compile the whole step with XLA."),
    "pretrained": (bool, False, "Load the real weights. Random ones take the same memory."),
    "config_overrides": (str, None, "Config values to change: vocab_size=1000,num_labels=5."),
    "input_shape": (str, None, "One sample's shape, for a Keras or vision model: 224,224,3."),
    "ema": (bool, False, "Keep a moving average of the weights."),
    "lora_rank": (int, None, "Freeze the weights, and train LoRA adapters of this rank."),
    "quantize": (str, None, f"Quantize the weights once loaded: {', '.join(QUANTIZATIONS)}."),
    "backend": (
        str,
        BACKENDS[0],
        f"Of Keras 3 or transformers: {', '.join(BACKENDS)}; a comma list compares.",
    ),
    "sharding": (
        str,
        SHARDINGS[0],
        f"Over --gpus, on JAX or PyTorch: {', '.join(SHARDINGS)}; a comma list compares.",
    ),
    "mixed_precision": (bool, False, "A remedy: the same as --precision=mixed_float16."),
    "gradient_accumulation": (int, 1, "A remedy: cut each batch into this many parts."),
    "recompute": (bool, False, "A remedy: gradient checkpointing of each block."),
    "lighter_optimizer": (bool, False, "A remedy: Adafactor that stores only its factors."),
    "expandable_segments": (bool, False, "A remedy on PyTorch: a pool that does not fragment."),
    "masked_logits": (bool, False, "A remedy for masked LM: logits only where there is a label."),
}
TARGET: dict[str, _Flag] = {
    "device": (str, "auto", "gpu, simulated, cpu, or auto for the first of them that works."),
    "card": (
        str,
        None,
        f"The card to simulate ({DEFAULT_CARD} if left out): a size such as 22000MiB, a size and "
        "a compute capability such as 7800MiB@7.5, or "
        f"{', '.join(CATALOGUE)}.",
    ),
    "gpus": (int, 1, "Cards to train on."),
    "memory_policy": (str, "growth", "growth, or greedy to take the whole pool at once."),
    "memory_limit": (str, None, "A cap on the pool: 1024 (MiB), 4GiB or 50%."),
    "process_limit": (str, None, "A cap on the pool and the context together."),
    "context_size": (
        str,
        None,
        "The context's size, if you know it. Otherwise a simulated card's is assumed to be "
        f"{ASSUMED_CONTEXT_BYTES // MIB} MiB.",
    ),
    "held_by_others": (str, None, "How much of a simulated card other processes hold."),
    "python": (
        str,
        None,
        "Another environment to measure in, by its folder or its python. It need not have tfmem.",
    ),
}
RUNNING: dict[str, _Flag] = {
    "output_dir": (str, DEFAULT_OUTPUT_DIR, "Where results are saved."),
    "timeout": (float, 3600, "Seconds that one worker may take."),
}
STRICT: dict[str, _Flag] = {
    "strict": (bool, False, "Exit with status 5, and not 0, if it is unknown whether it fits."),
}
CACHE: dict[str, _Flag] = {
    "cache": (bool, True, "Measure afresh, even if the same was simulated before."),
}
OUTPUT: dict[str, _Flag] = {
    "json": (bool, False, "Print JSON alone on stdout."),
    "html": (str, None, "Also write the page to this file."),
    "details": (bool, False, "Print the full report, and not one screen."),
}
FORMATS = ("text", "markdown")
GATE: dict[str, _Flag] = {
    "format": (str, FORMATS[0], f"What to print: {', '.join(FORMATS)}."),
    "fail_above": (str, None, "Fail if a peak is above this size, such as 3GiB."),
    "baseline": (str, None, "A capture or trace to compare with."),
    "fail_growth": (str, None, "Fail if a peak passes the baseline's by this: 5% or 200MiB."),
}

_DEFINERS = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
}


def define(table: Mapping[str, _Flag]) -> Any:
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    for name, (kind, default, help_text) in table.items():
        _DEFINERS[kind](name, default, help_text, flag_values=values, module_name="tfmem")
    return values


def options(values: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: values[name].value for name in names}


def without_unchosen(given: dict[str, Any], values: Any) -> dict[str, Any]:
    """Leaves to the model the settings that no flag has chosen."""
    return given | {name: None for name in MODELS_CHOICES if not values[name].present}
