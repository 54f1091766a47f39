"""Inference, training and generation on PyTorch: of a Keras 3 model, or of transformers' class."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils import _pytree

from tfmem.worker.backends.torch.distributed import join_as_rank_zero

Batch = dict[str, Any]
Step = Callable[[Any], Any]


class _NoScope:
    scope = nullcontext


def make_strategy(devices: Sequence[str], sharding: str) -> Any:
    if devices[1:]:
        join_as_rank_zero(len(devices))
    return _NoScope


def place_batch(batch: Batch, devices: Sequence[str]) -> list[Batch]:
    """Rank 0's. Whole numbers are of 64 bits, as PyTorch's tokenizers and losses have them."""

    def place(part: Any) -> Any:
        dtype = torch.int64 if part.dtype.kind == "i" else None
        if part.size and not any(part.strides):  # one value, which takes no memory on the host
            return torch.tensor(part.flat[0], dtype=dtype).expand(part.shape).cuda()
        return torch.tensor(part, dtype=dtype).cuda()

    return [_pytree.tree_map(place, batch)]


def inference_step(subject: Any, strategy: Any, specs: Any = None) -> Step:
    def step(copies: list[Batch]) -> Any:
        with torch.no_grad():
            return subject.infer(copies[0])

    return step


def generation_step(subject: Any) -> Step:
    if hasattr(subject, "generate"):
        return lambda copies: subject.generate(copies[0])
    subject.watch_cache()
    step = subject.model.make_generate_function()
    return lambda copies: step(copies[0]["inputs"], stop_token_ids=[2])


def training_step(subject: Any, strategy: Any, specs: Any = None) -> Step:
    if hasattr(subject, "train"):
        return lambda copies: subject.train(copies[0])
    import keras

    model, optimizer = subject.model, subject.optimizer
    parts = subject.workload.gradient_accumulation

    def step(copies: list[Batch]) -> None:
        """As Keras's own trainer takes it."""
        batch = _pytree.tree_map(lambda each: each[: -(-len(each) // parts)], copies[0])
        terms = keras.tree.flatten(model(batch["inputs"], training=True))
        model.zero_grad()
        if loss := subject.compiled_loss:
            predicted = keras.ops.cast(terms[0], getattr(loss, "dtype", keras.config.floatx()))
            terms[0] = getattr(loss, "call", loss)(batch["labels"], predicted)
        total = sum(each.mean().float() for each in [*terms, *model.losses])
        optimizer.scale_loss(total).backward()
        weights = [each for each in model.trainable_weights if each.value.grad is not None]
        with torch.no_grad():
            optimizer.apply([each.value.grad for each in weights], weights)

    return step
