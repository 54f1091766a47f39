"""The question that a capture answers: which model, doing what."""

from typing import Any

from tfmem.structs import Struct, field

TASKS = ("classification", "base", "question_answering", "masked_lm", "causal_lm", "seq2seq")
MODES = ("train", "infer", "load", "generate")
PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16", "bfloat16", "float16")
QUANTIZATIONS = ("int8", "int4", "float8")
SHARDINGS = ("replicate", "fsdp", "tensor")
OPTIMIZERS = ("adam", "adamw", "sgd", "adafactor")
FRAMEWORKS = {
    "tensorflow": "TensorFlow",
    "jax": "JAX",
    "torch": "PyTorch",
}  # by the name of their backend
BACKENDS = tuple(FRAMEWORKS)
MODELS_CHOICES = ("optimizer", "xla", "task", "mode")  # that a model may make, if no flag does
NEW_TOKENS = 4  # in generation. The rest is the prompt, as a long one takes the most memory


class Workload(Struct, frozen=True, kw_only=True):
    model: str
    task: str = "classification"
    mode: str = "train"
    batch_size: int = 16  # on each device
    seq_length: int = 128
    target_length: int | None = None  # the decoder's; None is the same as seq_length
    precision: str = "float32"
    optimizer: str = "adam"
    xla: bool = False
    pretrained: bool = False
    config_overrides: dict[str, Any] = field(default_factory=dict)
    input_shape: tuple[int | None, ...] | None = None  # of one sample, for a user's own model
    ema: bool = False
    gradient_accumulation: int = 1  # the parts that batch_size is cut into
    recompute: bool = False
    lighter_optimizer: bool = False
    masked_logits: bool = False
    lora_rank: int | None = None
    quantize: str | None = None
    backend: str = BACKENDS[0]  # Keras 3's
    sharding: str = SHARDINGS[0]  # over several cards
    as_compiled: tuple[str, ...] = ()  # the settings that are left to the model
    expandable_segments: bool = False  # of PyTorch's allocator

    @property
    def title(self) -> str:
        return (
            self.model
            if self.backend == BACKENDS[0]
            else f"{self.model} on {FRAMEWORKS.get(self.backend, self.backend)}"
        )

    def replicas(self, cards: int) -> int:
        """How many batches a step takes. Under tensor sharding, every card works on the one."""
        return 1 if self.sharding == "tensor" else cards

    @property
    def prompt_length(self) -> int:
        return max(self.seq_length - NEW_TOKENS, 1)

    @property
    def extras(self) -> list[str]:
        """What sets it apart from a plain run, in words."""
        switches = ("ema", "recompute", "lighter_optimizer", "masked_logits", "expandable_segments")
        words = [name for name in switches if getattr(self, name)]
        words += [f"{self.quantize} weights"] if self.quantize else []
        words += [f"{self.sharding} sharding"] if self.sharding != SHARDINGS[0] else []
        words += [f"LoRA of rank {self.lora_rank}"] if self.lora_rank else []
        if self.gradient_accumulation > 1:
            words.append(f"gradients accumulated over {self.gradient_accumulation} parts")
        return words + [f"{key}={value}" for key, value in self.config_overrides.items()]
