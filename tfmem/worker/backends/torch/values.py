"""Computing on the host the small values that the simulated card's kernels would have given.

Masks, lengths and the loss scale decide sizes and branches. All that follows from a weight stays
uncomputed, and is taken to be finite, as in a healthy run.
"""

import contextlib
import math
import warnings
from typing import Any

import torch

from tfmem.simulator.environment import driver
from tfmem.units import MIB
from tfmem.worker import uncomputed
from tfmem.worker.backends.torch import reads
from tfmem.worker.backends.torch.schemas import Operator, tensors_in
from tfmem.worker.backends.torch.shadows import Shadows, fills_its_storage, is_small
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch_method
from tfmem.worker.stack import calling_modules

_TALLIES = ("sum", "cumsum", "histc", "count_nonzero", "scatter_add", "scatter_add_", "index_add_")
_MASKED = ("index", "index_put", "index_put_", "_index_put_impl_", "masked_select", "nonzero")
_NOT_FINITE = ("isnan", "isinf", "isposinf", "isneginf")
_CHECK_OF_GRADIENTS = "_amp_foreach_non_finite_check_and_unscale_"
_UNKNOWN = object()


class Values:
    def __init__(self) -> None:
        self.shadows = Shadows()
        patch_method(torch.Tensor, "item", self._on_item)
        patch_method(torch.Tensor, "tolist", self._on_list)
        patch_method(torch.Tensor, "numpy", self._on_array)

    def leave_blank(self, weight: Any) -> bool:
        """Has a large weight on the host go unwritten, so that it takes no memory there."""
        is_large = weight.is_cpu and weight.layout == torch.strided and weight.nbytes >= MIB // 4
        if is_large and weight.is_floating_point() and fills_its_storage(weight):
            self.shadows.mark(weight, "blank")
        return self.shadows.kind_of(weight) == "blank"

    def number_of(self, scalar: Any) -> float | None:
        tensor = getattr(scalar, "_value", scalar)  # of a variable of Keras's
        if not isinstance(tensor, torch.Tensor):
            return None
        value = self.shadows.value_of(tensor)
        return None if value is None else value.item()

    def on_host(self, operator: Operator, call: Call, tensors: list[Any]) -> Any:
        kinds = list(map(self.shadows.kind_of, tensors))
        if not any(kinds) or operator.wants_only_a_shape:
            return call()
        targets = _targets(operator, call)
        if kinds[0] == "blank" and len(targets) == operator.returns == 1:
            return targets[0] if targets[0] is tensors[0] else call()
        if kinds == ["blank"] and operator.name in ("_to_copy", "clone") and not _tracks(tensors):
            options = {name: call.options.get(name) for name in ("dtype", "device")}
            self.leave_blank(copy := torch.empty_like(tensors[0], **options))
            return copy
        return self._uncomputed(operator, call, tensors)

    def on_card(self, operator: Operator, call: Call, tensors: list[Any]) -> Any:
        targets = _targets(operator, call)
        if operator.gives_no_values:
            return call()
        if operator.name == _CHECK_OF_GRADIENTS:  # which leaves its flag clear
            return call()
        values = self._inputs(operator, tensors, targets)
        if values is None:
            return self._uncomputed(operator, call, tensors)
        if operator.gives_a_number or operator.is_sized_by_values:
            return self._computed_first(operator, call, tensors, values)
        result = self._with_masks(call, masks) if (masks := _masks(operator, call)) else call()
        made = targets or tensors_in([result])
        if not all(map(is_small, made)):
            is_uniform = operator.is_pointwise and not targets and values
            if not (is_uniform and all(not any(each.stride()) for each in values.values())):
                return self._forget(made, result)
            values = {key: each.as_strided((), ()) for key, each in values.items()}
        values |= {id(each): values[id(each)].clone() for each in targets}
        computed = _on_the_host(operator, call, values)
        if computed is _UNKNOWN:
            return self._forget(made, result)
        outputs = [values[id(each)] for each in targets] or tensors_in([computed])
        for tensor, value in zip(made, outputs, strict=False):
            if value.shape in (tensor.shape, ()):
                self.shadows.store(tensor, value)
        return result

    def _inputs(
        self, operator: Operator, tensors: list[Any], targets: list[Any]
    ) -> dict[int, Any] | None:
        """The value of each by its identity, or None unless all that matter are known."""
        values = {}
        for tensor in tensors:
            uses = operator.overwrites and sum(each is tensor for each in tensors)
            is_overwritten = uses == 1 and any(each is tensor for each in targets)
            if is_overwritten or operator.wants_only_a_shape:
                value = torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
            elif (value := self.shadows.value_of(tensor)) is None:
                return None
            values[id(tensor)] = value
        return values

    def _computed_first(
        self, operator: Operator, call: Call, tensors: list[Any], values: dict[int, Any]
    ) -> Any:
        """For an op that would read its result, or its result's size, back from the card."""
        computed = _UNKNOWN
        if not operator.written and (operator.name != "index" or _masks(operator, call)):
            computed = _on_the_host(operator, call, values)
        elif not operator.written and is_small(made := call()):  # whose indices give its size
            if (value := _on_the_host(operator, call, values)) is not _UNKNOWN:
                self.shadows.store(made, value)
            return made
        elif not operator.written:
            return call.result
        if computed is _UNKNOWN:
            return self._uncomputed(operator, call, tensors)
        device = next(each.device for each in tensors if each.is_cuda)

        def placed(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return type(value)(map(placed, value))
            if not isinstance(value, torch.Tensor):
                return value
            copy = torch.empty(value.shape, dtype=value.dtype, device=device)
            if is_small(copy):
                self.shadows.store(copy, value)
            return copy

        return placed(computed)

    def _forget(self, made: list[Any], result: Any, is_tally: bool = False) -> Any:
        for tensor in made:
            self.shadows.forget(tensor, is_tally)
        return result

    def _uncomputed(self, operator: Operator, call: Call, tensors: list[Any]) -> Any:
        if operator.gives_a_number:
            is_flag = operator.name != "_local_scalar_dense" or tensors[0].dtype == torch.bool
            return reads.number(is_flag, _is_whole(tensors[0]), self._is_made_up)
        if masks := _masks(operator, call):
            result = self._with_masks(call, masks)
        else:
            is_sized = operator.is_sized_by_values and operator.name != "index"
            if is_sized and call.options.get("output_size") is None:
                reads.note_size(operator.name)
            result = call()
        made = _targets(operator, call) or tensors_in([result])
        if (assumed := _assumed(operator, call)) is not None and not operator.written:
            self.shadows.store(result, torch.tensor(assumed, device="cpu"))
            return result
        is_tally = operator.name in _TALLIES or "tally" in map(self.shadows.kind_of, tensors)
        return self._forget(made, result, is_tally)

    def _with_masks(self, call: Call, masks: list[Any]) -> Any:
        """Has the card give each mask's count when it is asked. An unknown mask selects all."""
        values = list(map(self.shadows.value_of, masks))
        counts = [
            mask.numel() if value is None else int(value.count_nonzero())
            for mask, value in zip(masks, values, strict=True)
        ]
        asked_before = driver().tfmemAnswerReads(min(max(counts), 2**31 - 1))
        try:
            return call()
        finally:
            was_asked = driver().tfmemAnswerReads(0) != asked_before or masks[0].is_cpu
            if was_asked and (any(each is None for each in values) or len(set(counts)) > 1):
                reads.note_size("a mask")

    def _on_item(self, call: Call) -> Any:
        tensor = call.arguments[0]
        if self._is_made_up(tensor) and _is_whole(tensor) and tensor.numel() == 1:
            return reads.count()
        return call()

    def _on_list(self, call: Call) -> Any:
        tensor = call.arguments[0]
        if not self._is_made_up(tensor):
            return call()
        reads.note_read()
        is_tally = self.shadows.kind_of(tensor) == "tally" and _is_whole(tensor)
        return reads.counts(tuple(tensor.shape)) if is_tally else _read_floats(call)

    def _on_array(self, call: Call) -> Any:
        tensor = call.arguments[0]
        if not self._is_made_up(tensor):
            return call()
        reads.note_array(is_count=_is_whole(tensor) and not tensor.shape)
        return _read_floats(call)

    def _is_made_up(self, tensor: Any) -> bool:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        is_ours = is_plain and (tensor.is_cuda or self.shadows.kind_of(tensor))
        return bool(is_ours and self.shadows.value_of(tensor) is None)


def _read_floats(call: Call) -> Any:
    """Reads an uncomputed tensor, which has to fail wherever the real one's reading would."""
    tensor, found = call.arguments[0], call()
    if not tensor.is_floating_point() or tensor.numel() > uncomputed.MOST_FILLED:
        return found
    shape = tuple(tensor.shape)
    call.set(
        0, "self", torch.full(shape, uncomputed.stand_in(shape), dtype=tensor.dtype, device="cpu")
    )
    return call()


def _is_whole(tensor: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _tracks(tensors: list[Any]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _targets(operator: Operator, call: Call) -> list[Any]:
    return tensors_in(call.get(*each) for each in operator.written)


def _masks(operator: Operator, call: Call) -> list[Any]:
    if operator.name not in _MASKED:
        return []
    if operator.name == "nonzero":
        return [call.arguments[0]]
    return [e for e in tensors_in(call.arguments[1:2]) if e.dtype in (torch.bool, torch.uint8)]


def _assumed(operator: Operator, call: Call) -> bool | None:
    """The answer of a test on uncomputed values that holds in every healthy or longest run."""
    if operator.name in _NOT_FINITE:
        return False
    if operator.name in ("eq", "ne"):  # of which `isfinite` is made
        one, other = call.arguments[:2]
        if one is other or (isinstance(other, float) and other == math.inf):
            return (one is other) == (operator.name == "eq")
    if operator.name == "isin":  # no token ends a sequence early
        return False if "transformers.generation.stopping_criteria" in calling_modules() else None
    return None


def _on_the_host(operator: Operator, call: Call, values: dict[int, Any]) -> Any:
    def swapped(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(swapped, given))
        if isinstance(given, torch.device):
            return torch.device("cpu")
        return None if isinstance(given, torch.Generator) else values.get(id(given), given)

    options = {name: swapped(each) for name, each in call.options.items() if name != "pin_memory"}
    # The host may have no such kernel, or may refuse an index that the card would have reported.
    with contextlib.suppress(RuntimeError, IndexError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return operator.call(*swapped(call.arguments), **options)
    return _UNKNOWN
