"""PyTorch's own ways to train in less memory, each applied to what a script has already made."""

import copy
import functools
import weakref
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from tfmem.errors import UsageError

__all__ = ["autocast", "lighten_optimizer", "recompute"]

_MOST_UNGROUPED = 4  # plain layers in a row, beyond which they are checkpointed in runs


def autocast(model: Any) -> None:
    """Runs the model under `torch.autocast`, and gives its outputs back in float32.

    It uses bfloat16 where the card has it. In float16, train with a `torch.amp.GradScaler`.
    """
    if isinstance(model, torch.nn.DataParallel):  # whose threads would all use float16
        model = model.module
    dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    cast = functools.partial(_under_autocast, model.forward, dtype)
    _replace_forward(model, functools.update_wrapper(cast, model.forward))


def _replace_forward(module: Any, forward: Any) -> None:
    """Takes a partial, which can be copied, so that a copy of the module runs its own weights."""
    module.forward = forward
    module._replicate_for_data_parallel = functools.partial(_replica_of, module)


def _replica_of(module: Any) -> Any:
    replica = type(module)._replicate_for_data_parallel(module)
    own = weakref.ref(replica)  # a cycle would keep each step's copy of the weights on the card

    def forward(*arguments: Any, **options: Any) -> Any:
        return copy.deepcopy(module.forward, {id(module): own()})(*arguments, **options)

    replica.forward = forward
    return replica


def _under_autocast(forward: Any, dtype: Any, /, *arguments: Any, **options: Any) -> Any:
    with torch.autocast("cuda", dtype):
        outputs = forward(*arguments, **options)
    return _pytree.tree_map_only(
        torch.Tensor, lambda each: each.float() if each.dtype == dtype else each, outputs
    )


def blocks_of(model: Any) -> list[Any]:
    """The outermost modules that it keeps in lists, which in a transformer are its layers."""
    if not isinstance(model, torch.nn.ModuleList | torch.nn.Sequential):
        return [block for child in model.children() for block in blocks_of(child)]
    is_plain = not any(list(child.children()) for child in model)
    if is_plain:
        is_long = isinstance(model, torch.nn.Sequential) and len(model) > _MOST_UNGROUPED
        return [model] if is_long else []
    nested = (blocks_of(e) if isinstance(e, torch.nn.ModuleList) else [e] for e in model)
    return [each for found in nested for each in found if list(each.children())]


def recompute(model: Any) -> None:
    """Gradient checkpointing of the model's blocks, with `torch.utils.checkpoint`.

    Batch normalisation inside a block updates its running statistics twice in each step.
    """
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return
    if not (blocks := blocks_of(model)):
        raise UsageError(
            "The model has no ModuleList or Sequential of blocks to recompute. Call "
            "torch.utils.checkpoint.checkpoint in its forward method."
        )
    for block in blocks:
        is_a_row = type(block) is torch.nn.Sequential and len(block) > _MOST_UNGROUPED
        run = functools.partial(_in_runs, block) if is_a_row else _checkpointed(block.forward)
        _replace_forward(block, run)


def _checkpointed(function: Any) -> Any:
    return functools.partial(checkpoint, function, use_reentrant=False)


def _in_runs(layers: Any, inputs: Any) -> Any:
    """A run never starts at a layer that works in place, which would spoil what was kept."""
    runs, length = [list[Any]()], round(len(layers) ** 0.5)
    for layer in layers:
        if len(runs[-1]) >= length and not getattr(layer, "inplace", False):
            runs.append([])
        runs[-1].append(layer)
    for run in runs:
        forward = functools.partial(functools.reduce, lambda x, layer: layer(x), run)
        inputs = forward(inputs) if run is runs[-1] else _checkpointed(forward)(inputs)
    return inputs


def lighten_optimizer(optimizer: Any) -> None:
    """Turns a new optimizer into `torch.optim.Adafactor`, with its groups and their rates."""
    kept = {"params", "lr", "initial_lr", "weight_decay"}  # a scheduler adds the third
    groups = [{name: each[name] for name in kept & each.keys()} for each in optimizer.param_groups]
    lighter = torch.optim.Adafactor(groups, lr=optimizer.defaults["lr"])
    optimizer.__class__ = torch.optim.Adafactor
    vars(optimizer).update(vars(lighter))
    vars(optimizer).pop("step", None)  # a scheduler's wrapper, which would call the old class's
