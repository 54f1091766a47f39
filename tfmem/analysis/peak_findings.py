"""Findings on what the peak is made of. After an OOM, that is the peak it was heading for."""

from collections.abc import Iterator

from tfmem.analysis import groups
from tfmem.analysis.finding import LEAST_AT_STAKE, LEAST_OVERHEAD, Finding, of_peak
from tfmem.analysis.generation import cache_copies, holds_copies
from tfmem.capture.records import BEFORE_THE_TRACE, Capture
from tfmem.units import format_size


def shared_layers(capture: Capture) -> Iterator[Finding]:
    device = groups.telling_device(capture)
    model = capture.model
    kept = {
        layer: groups.total(
            tensor
            for tensor in device.tensors
            if tensor.category == "activations" and tensor.layer.startswith(f"{layer.path}/use ")
        )
        for layer in model.shared_layers
    }
    size = sum(kept.values())
    weights = sum(layer.weight_bytes for layer in kept)
    if capture.mode != "train":
        return
    if size < device.peak_bytes * 0.25 or size <= weights:
        return
    uses = sum(layer.uses for layer in kept)
    subject = "One shared layer" if len(kept) == 1 else f"A set of {len(kept)} shared layers"
    text = (
        f"Sharing saves weights, not activations. {subject} with {format_size(weights)} of "
        f"weights runs {uses} times, and each run keeps its own activations for the backward "
        f"pass: {of_peak(size, device)}."
    )
    if model.embedding_size and model.hidden_size and model.embedding_size < model.hidden_size:
        text += (
            f" Factorised embeddings save only weights too: they are {model.embedding_size} "
            f"wide, and the activations {model.hidden_size}."
        )
    yield Finding("shared_layers", text, size)


def vocabulary_logits(capture: Capture) -> Iterator[Finding]:
    device = groups.telling_device(capture)
    size = groups.total(t for t in device.tensors if groups.is_logits(capture, t))
    if size < device.peak_bytes * 0.15 or not size:
        return
    text = (
        f"Logits over the {capture.model.vocab_size:,}-word vocabulary, with their softmax and "
        f"gradients, take {of_peak(size, device)}. They grow with batch x length x vocabulary, "
        "whatever the size of the model."
    )
    if capture.workload and capture.workload.task == "masked_lm":
        text += " Only the masked positions need them."
    yield Finding("vocabulary_logits", text, size)


def attention_quadratic(capture: Capture) -> Iterator[Finding]:
    device = groups.telling_device(capture)
    size = groups.total(t for t in device.tensors if groups.is_attention_scores(capture, t))
    if size < device.peak_bytes * 0.15 or not size:
        return
    text = (
        f"Attention scores take {of_peak(size, device)}. They grow with the square of the "
        f"length: half the length at twice the batch would free {format_size(size // 2)}."
    )
    yield Finding("attention_quadratic", text, size)


def optimizer_state(capture: Capture) -> Iterator[Finding]:
    device = groups.telling_device(capture)
    size, weights = capture.model.optimizer_bytes, capture.model.weight_bytes
    if groups.is_sharded(capture):
        size, weights = device.peak["optimizer"], device.peak["weights"]
    if not size or not weights or size < device.peak_bytes * 0.15:
        return
    text = (
        f"The optimizer's state takes {of_peak(size, device)}, {size / weights:.1f} times the "
        "weights, whatever the batch."
    )
    yield Finding("optimizer_state", text, size)


def kv_cache_copies(capture: Capture) -> Iterator[Finding]:
    device = groups.telling_device(capture)
    if not holds_copies(capture, device):
        return
    size = device.most_held["kv_cache"]
    text = (
        f"The KV cache is {format_size(capture.model.kv_cache_bytes)}, but generation holds up to "
        f"{cache_copies(capture, device):.1f} copies of it, {format_size(size)}: each step builds "
        "a new cache beside the old one. A formula for the cache counts one."
    )
    yield Finding("kv_cache_copies", text, size)


def allocator_slack(capture: Capture) -> Iterator[Finding]:
    device = groups.telling_device(capture)
    size = device.slack_bytes
    if size < max(device.peak_bytes * 0.1, LEAST_OVERHEAD):
        return
    text = (
        f"Allocator slack is {of_peak(size, device)}: a free chunk under twice the size of a "
        "request is handed over whole. It varies with the order of allocation."
    )
    yield Finding("allocator_slack", text, size)


def before_the_trace(capture: Capture) -> Iterator[Finding]:
    device = groups.telling_device(capture)
    size = groups.total(tensor for tensor in device.tensors if tensor.op == BEFORE_THE_TRACE)
    if size < device.peak_bytes * 0.02 or not size:
        return
    text = (
        f"{of_peak(size, device)} was allocated before the trace began, so it is unattributed. "
        "That is usually the weights and the optimizer's state. TensorBoard calls it unused "
        "preallocated memory, but it is live."
    )
    yield Finding("before_the_trace", text, size)


def batch_norm_unfused(capture: Capture) -> Iterator[Finding]:
    device = groups.telling_device(capture)
    classes = device.layer_classes
    held = [
        each
        for each in device.tensors
        if classes.get(each.layer) == "BatchNormalization" and each.category not in groups.FIXED
    ]
    size = groups.total(held)
    if not capture.step_compiled and size > max(device.peak_bytes / 4, LEAST_AT_STAKE):
        text = (
            f"Batch normalisation{groups.line_of(held)} holds {of_peak(size, device)}. Keras 3 "
            "computes it in separate float32 ops, each of which keeps a tensor. XLA fuses them: "
            "compile with `jit_compile=True`."
        )
        yield Finding("batch_norm_unfused", text, size)
