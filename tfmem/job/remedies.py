"""The remedies: what each changes in a workload, what it costs, and the code to paste."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from tfmem.capture.workload import Workload
from tfmem.job.environments import installed
from tfmem.job.source import Preset, SavedModel, Source, TorchModel, spell_flag
from tfmem.job.versions import has_jax

DEFAULT_PARTS = 4
ACCUMULATION = "gradient_accumulation"


@dataclass(frozen=True)
class Remedy:
    changes: dict[str, Any]  # to a workload's settings, each of which is named as its flag is
    cost: str
    code: str  # "{parts}" stands for the parts of gradient accumulation

    def setting(self, parts: int) -> tuple[str, Any]:
        """The flag that applies it, and that flag's value."""
        name, value = next(iter(self.changes.items()))
        return name, parts if name == ACCUMULATION else value

    def flag(self, parts: int = DEFAULT_PARTS) -> str:
        return spell_flag(*self.setting(parts))


# Cheapest first: those that change nothing, then the time taken, then what is learnt.
REMEDIES = {
    "expandable_segments": Remedy(
        {"expandable_segments": True},
        "Nothing, as a rule: it only closes the gaps in PyTorch's pool.",
        'import os; os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"',
    ),
    "masked_logits": Remedy(
        {"masked_logits": True},
        "Nothing: the loss is the same, and the step is faster.",
        "from tfmem.remedies import masked_lm_loss\n"
        "loss = masked_lm_loss(model, batch)  # in place of model(batch).loss",
    ),
    "xla": Remedy(
        {"xla": True},
        "A compilation for each new shape of batch.",
        "train_step = tf.function(train_step, jit_compile=True)",
    ),
    "noxla": Remedy(
        {"xla": False},
        "Slower steps, as ops are no longer fused.",
        "model.compile(..., jit_compile=False)",
    ),
    **{
        name: Remedy(
            {"backend": name, "xla": True},
            "Any code of your own has to be written in keras.ops.",
            f'import os; os.environ["KERAS_BACKEND"] = "{name}"  # above the imports',
        )
        for name in ("tensorflow", "jax")
    },
    "mixed_precision": Remedy(
        {"mixed_precision": True},
        "Slightly different numbers, and loss scaling. Slow before compute capability 7.",
        'keras.mixed_precision.set_global_policy("mixed_float16")  # before the model\n'
        "optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)",
    ),
    "bfloat16": Remedy(
        {"precision": "bfloat16"},
        "Weights of 8 significant bits, as most language models are published. "
        "Slow before compute capability 8.",
        'keras.config.set_dtype_policy("bfloat16")  # before the model',
    ),
    "gradient_accumulation": Remedy(
        {"gradient_accumulation": DEFAULT_PARTS},
        "A second copy of the gradients, and smaller kernels. Batch norm sees only a part.",
        "from tfmem.remedies import accumulate_gradients\n"
        "loss, grads = accumulate_gradients(loss_fn, batch, variables, parts={parts})",
    ),
    "recompute": Remedy(
        {"recompute": True},
        "Gradient checkpointing takes a second forward pass, about a third more arithmetic.",
        "from tfmem.remedies import recompute\nrecompute(model)",
    ),
    "lighter_optimizer": Remedy(
        {"lighter_optimizer": True},
        "Another algorithm, whose learning rate needs tuning afresh.",
        "from tfmem.remedies import LeanAdafactor\noptimizer = LeanAdafactor(learning_rate=1e-3)",
    ),
    "lora": Remedy(
        {"lora_rank": 8},
        "Only small adapters are trained, which suits fine-tuning.",
        "model.backbone.enable_lora(rank=8)  # before compile",
    ),
    "quantize": Remedy(
        {"quantize": "int8"},
        "Some accuracy, and the weights must fit once before they are quantized.",
        'model.quantize("int8")  # before any enable_lora',
    ),
}
# Where PyTorch has a switch of its own, for a model of transformers'.
_ON_TORCH = {
    "mixed_precision": 'with torch.autocast("cuda", torch.float16):  # and use a GradScaler\n'
    "    loss = model(**batch).loss",
    "bfloat16": "model.to(torch.bfloat16)",
    "gradient_accumulation": "TrainingArguments(..., gradient_accumulation_steps={parts})  "
    "# with a batch that many times smaller",
    "recompute": "model.gradient_checkpointing_enable()",
    "lighter_optimizer": "optimizer = torch.optim.Adafactor(model.parameters())",
    "lora": "model = peft.get_peft_model(model, peft.LoraConfig(r=8))",
}


def code_of(name: str, source: Source) -> str:
    return (_ON_TORCH.get(name) if isinstance(source, TorchModel) else None) or REMEDIES[name].code


def applicable(workload: Workload, source: Source, python: str | None = None) -> list[str]:
    """The remedies that bear on a workload and are not in it already."""
    training, is_hubs = workload.mode == "train", isinstance(source, Preset)
    is_fixed, on_jax = isinstance(source, SavedModel), workload.backend == "jax"
    open_to = {
        "masked_logits": training
        and workload.task == "masked_lm"
        and not (workload.masked_logits or is_hubs),
        "xla": not workload.xla,
        "noxla": workload.xla and not (source.needs_tf_keras or on_jax),
        "tensorflow": on_jax,
        "jax": not (on_jax or is_fixed or source.needs_tf_keras) and has_jax(python),
        "mixed_precision": workload.precision == "float32" and not is_fixed,
        "bfloat16": is_hubs and workload.precision not in ("bfloat16", "float16"),
        "lora": is_hubs and training and not workload.lora_rank,
        "quantize": is_hubs and not workload.quantize and bool(workload.lora_rank or not training),
        "gradient_accumulation": training and workload.gradient_accumulation == 1,
        "recompute": training and not (workload.recompute or is_fixed),
        "lighter_optimizer": training and not workload.lighter_optimizer,
    }
    open_to["expandable_segments"] = False
    if workload.backend == "torch":
        is_own = isinstance(source, TorchModel)
        open_to |= dict.fromkeys(("xla", "noxla", "masked_logits"), False) | {
            "expandable_segments": not workload.expandable_segments,
            "tensorflow": not is_own,
            "jax": open_to["jax"] and not is_own,
            "recompute": open_to["recompute"] and is_own,
            "bfloat16": (is_own or is_hubs) and workload.precision not in ("bfloat16", "float16"),
        }
        open_to["lora"] |= (
            is_own and training and bool(not workload.lora_rank and installed("peft", python))
        )
    return [name for name in REMEDIES if open_to[name]]


def with_remedies(workload: Workload, names: Iterable[str], parts: int = DEFAULT_PARTS) -> Workload:
    changes = {key: value for name in names for key, value in REMEDIES[name].changes.items()}
    if ACCUMULATION in changes:
        changes[ACCUMULATION] = parts
    if changes.pop("mixed_precision", False):
        changes.setdefault("precision", "mixed_float16")
    return msgspec.structs.replace(workload, **changes)
