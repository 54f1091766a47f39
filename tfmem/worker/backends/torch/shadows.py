"""What is known of each storage's values: a copy on the host, or that they are made up."""

import weakref
from typing import Any, Literal, NamedTuple

import torch

_MOST_WHOLE_NUMBERS, _MOST_FLOATS = 2**22, 2**16  # elements of a tensor that is computed

# "blank" is a weight on the host that is never written. A "tally" counts what was never computed.
Kind = Literal["known", "uniform", "made up", "blank", "tally"]


class _Entry(NamedTuple):
    kind: Kind
    content: Any  # the storage's bytes, or the one value of all its elements
    reference: object  # which takes the entry away as the storage dies


def is_small(tensor: Any) -> bool:
    most = _MOST_FLOATS if tensor.is_floating_point() else _MOST_WHOLE_NUMBERS
    return bool(tensor.numel() <= most)


def _key(tensor: Any) -> int | None:
    return torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else None


def _is_weight(tensor: Any) -> bool:
    """Nothing that follows from these is computed, or the whole model would run on the host."""
    is_frozen = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
    return bool(tensor.requires_grad or (is_frozen and tensor.dim()))


def fills_its_storage(tensor: Any) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


class Shadows:
    """With no entry, a tensor on the host is real, and one on the card was never computed."""

    def __init__(self) -> None:
        self._entries: dict[int | None, _Entry] = {}

    def kind_of(self, tensor: Any) -> Kind | None:
        entry = self._entries.get(_key(tensor))
        return entry.kind if entry else None

    def value_of(self, tensor: Any) -> Any:
        """A tensor on the host with its values, or None if they are not known."""
        entry = self._entries.get(_key(tensor))
        if entry is None:
            is_real = tensor.is_cpu and not (_is_weight(tensor) and tensor.numel() > 1)
            return tensor.detach() if is_real else None
        if entry.kind == "uniform":
            return entry.content.expand(tensor.shape)
        if entry.kind != "known" or _is_weight(tensor) or tensor.is_conj():
            return None
        return _view(entry.content, tensor)

    def mark(self, tensor: Any, kind: Kind, content: Any = None) -> None:
        if (key := _key(tensor)) is not None:
            entries = self._entries
            reference = weakref.ref(tensor.untyped_storage(), lambda _: entries.pop(key, None))
            entries[key] = _Entry(kind, content, reference)

    def forget(self, tensor: Any, is_tally: bool = False) -> None:
        if is_tally and not tensor.is_floating_point():
            self.mark(tensor, "tally")
        elif tensor.is_cpu:
            self.mark(tensor, "made up")
        else:
            self._entries.pop(_key(tensor), None)

    def store(self, tensor: Any, value: Any) -> None:
        """`value` has the tensor's shape, or is the one value of all its elements."""
        entry = self._entries.get(_key(tensor))
        if _key(tensor) is None:
            return
        if tensor.is_cpu:
            tensor.data.copy_(value)
            if entry and fills_its_storage(tensor):
                del self._entries[_key(tensor)]
        elif entry and entry.kind == "known" and (view := _view(entry.content, tensor)) is not None:
            view.copy_(value)
        elif not fills_its_storage(tensor):
            self.forget(tensor)
        elif is_small(tensor):
            with torch.inference_mode(False):  # as it may be written to outside that mode
                content = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
            _view(content, tensor).copy_(value)
            self.mark(tensor, "known", content)
        else:
            self.mark(tensor, "uniform", value)


def _view(content: Any, tensor: Any) -> Any:
    """None if the storage has been resized since."""
    size = tensor.untyped_storage().nbytes()
    if len(content) != size or size % tensor.element_size():
        return None
    typed = content.view(tensor.dtype) if size else content.to(tensor.dtype)
    return typed.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
