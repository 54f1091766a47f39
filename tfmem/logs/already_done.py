"""The remedies that a log can show to be in use, which advice must then leave out."""

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

_IS = r"[\"'\]\s=:,]{1,8}"  # between a variable and its value, in a shell, Python or YAML

# TensorFlow's and PyTorch's errors suggest their allocators' settings, which is not using them.
SIGNS = {
    "growth": rf"TF_FORCE_GPU_ALLOW_GROWTH{_IS}(?i:true)|because the TF_FORCE_GPU_ALLOW_GROWTH"
    r"|set_memory_growth\(.{0,60}True|allow_growth ?= ?True",
    "cuda_malloc_async": r"CUDA malloc Async allocator|gpu_async_\d|cuMemAllocAsync"
    rf"|(?<!variable ')TF_GPU_ALLOCATOR{_IS}cuda_malloc_async(?!' will)",
    "expandable_segments": r"expandable_segments: memory mapping failed|(?<!setting )"
    rf"PYTORCH_\w{{0,5}}ALLOC_CONF{_IS}[\w:,]{{0,80}}expandable_segments:True(?! to avoid)",
    "large fraction": rf"MEM_FRACTION{_IS}(?:0?\.[89]|[1-9])",
    "no preallocation": rf"CLIENT_PREALLOCATE{_IS}(?i:false)",
    "platform allocator": rf"CLIENT_ALLOCATOR{_IS}platform",
    "no autotuning": r"(?:export |environ\[.)XLA_FLAGS.{0,200}autotune_level=0",
    "mixed precision": r"Mixed precision compatibility check|mixed_b?float16|autocast_mode\.py",
    "recompute": r"recompute_grad|torch[/\\]utils[/\\]checkpoint\.py|rematted_computation",
    "no_grad": r"in decorate_context",
    "lora": r"lora_kernel|enable_lora",
    "light optimizer": r"\b(?:SGD|[Aa]dafactor)/|optimizers\.(?:SGD|Adafactor)",
    "integer labels": r"sparse_categorical_crossentropy/",
}
# These two are read from the tensor that failed.
HALF_TENSOR, BATCH_OF_ONE = "16-bit tensor", "batch of 1"


class Step(NamedTuple):
    text: str
    unless: tuple[str, ...]


def unless(*done: str, do: str) -> Step:
    assert set(done) <= {*SIGNS, HALF_TENSOR, BATCH_OF_ONE}
    return Step(do, done)


def not_done(steps: Iterable[str | Step], marks: Container[str]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, str):
            yield step
        elif not any(each in marks for each in step.unless):
            yield step.text
