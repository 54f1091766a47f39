"""What an operator's schema and tags say of how it uses its arguments."""

from collections.abc import Iterable
from typing import Any

import torch

_OVERWRITING = (
    *("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"),
)
# These change what memory a tensor has, or are given what Python cannot pass back.
_LEFT_ALONE = ("set_", "resize_", "resize_as_", "record_stream", "is_set_to", "is_pinned")


def tensors_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for each in values:
        if isinstance(each, torch.Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += tensors_in(each)
    return found


def _schema(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return torch._C._get_schema(packet, overload)


class Operator:
    def __init__(self, name: str) -> None:
        """`name` is as in "aten::add.Tensor"."""
        library, _, name = name.partition("::")
        self.name, _, overload = name.partition(".")
        found = getattr(getattr(getattr(torch.ops, library), self.name), overload or "default")
        self.call, tags = found._op, {each.name for each in found.tags}
        self.written = [
            (place, each.name)
            for place, each in enumerate(found._schema.arguments)
            if each.alias_info and each.alias_info.is_write
        ]
        has_out = any(each.is_out for each in found._schema.arguments)
        self.overwrites = has_out or self.name in _OVERWRITING
        self.wants_only_a_shape = self.name.endswith("_like") or self.name.startswith("new_")
        self.gives_no_values = "empty" in self.name
        self.is_sized_by_values = "dynamic_output_shape" in tags or self.name == "nms"
        self.gives_a_number = "data_dependent_output" in tags
        self.is_pointwise = "pointwise" in tags
        self.returns = len(found._schema.returns)

    @staticmethod
    def is_worth_watching(name: str) -> bool:
        """Not a view, which shares what is known of its base."""
        schema = _schema(name)
        is_view = any(each.alias_info and not each.alias_info.is_write for each in schema.returns)
        return not (is_view or schema.name.removeprefix("aten::") in _LEFT_ALONE)
