"""Reading the arguments of Keras's calls, without importing a framework."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

KERAS_BATCH_SIZE = 32  # where `fit`, `evaluate` or `predict` is given none


def flatten(nest: Any) -> list[Any]:
    """The leaves, in order. Once a container is found inside itself, none is opened again."""
    leaves, path, opened, is_cyclic = [], {0: iter([nest])}, {}, False
    while path:
        for each in next(reversed(path.values())):
            if not isinstance(each, list | tuple | Mapping):
                leaves.append(each)
                continue
            is_cyclic |= id(each) in path
            if not (is_cyclic and id(each) in opened):
                opened[id(each)] = each  # kept, so that no other takes its identity
                path[id(each)] = iter(list(each.values()) if isinstance(each, Mapping) else each)
                break
        else:
            path.popitem()
    return leaves


def by_name(
    method: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
) -> dict[str, Any] | None:
    """A method's arguments after `self`, by name. It is None if the method will refuse them."""
    names = list(inspect.signature(method).parameters)[1:]
    if len(arguments) > len(names) or options.keys() & names[: len(arguments)]:
        return None
    return dict(zip(names, arguments, strict=False)) | dict(options)


def first_array(data: Any) -> Any:
    """The first array in data that Keras divides into batches itself, or None for other data.

    A Sequence or a PyDataset may have a shape or a dtype too, but it gives whole batches.
    """
    parts = [each for each in flatten(data) if each is not None]
    return parts[0] if parts and all(map(_is_array, parts)) else None


def leading_sizes(nest: Any) -> set[int]:
    """The length of the first axis of each array, which for a batch is usually its size."""
    shapes = (each.shape for each in flatten(nest) if hasattr(each, "shape"))
    return {int(shape[0]) for shape in shapes if _is_known(shape)}


def _is_known(shape: Any) -> bool:
    has_axes = isinstance(shape, tuple) or getattr(shape, "rank", None)
    return bool(has_axes and len(shape) and shape[0] is not None)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not hasattr(value, "on_epoch_end")
