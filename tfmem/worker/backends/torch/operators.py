"""A hook on each of PyTorch's operators, for the simulated card alone.

It is a kernel under a dispatch key that PyTorch leaves unused. A TorchDispatchMode would be
simpler, but under one autograd stops summing gradients in place, which moves the peak.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from tfmem.worker.backends.torch.history import History, now
from tfmem.worker.backends.torch.schemas import Operator, tensors_in
from tfmem.worker.backends.torch.state import dtype_of
from tfmem.worker.backends.torch.values import Values
from tfmem.worker.error_boundary import Call, hooked
from tfmem.worker.patches import patch

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)
_KERNELS = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_WATCHED = ("aten", "torchvision")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TRACING = tuple(torch._C._TorchDispatchModeKey.__members__.values())


def _is_being_traced() -> bool:
    """Under fake tensors, as by torch.compile, which folds its constants on real ones."""
    return any(torch._C._get_dispatch_mode(each) for each in _TRACING)


class Operators:
    def __init__(self, history: History) -> None:
        self._history, self.values, self._thread = history, Values(), threading.local()
        self._libraries: dict[str, Any] = {}
        patch("add_parameter", self._on_parameter)

    def _on_parameter(self, call: Call) -> None:
        call()
        if type(weight := call.get(2, "param")) in _PLAIN and self.values.leave_blank(weight):
            self.watch_this_thread()

    def watch_this_thread(self) -> None:
        """Autograd's threads follow the one that calls `backward`."""
        if not self._libraries:
            self._register()
        if not torch._C._dispatch_tls_is_dispatch_key_included(_KEY):
            torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)

    def _register(self) -> None:
        self._libraries = {name: torch.library.Library(name, "IMPL") for name in ("_", *_WATCHED)}
        self._libraries["_"].m.fallback_fallthrough(_KEY_NAME)
        patch("find_keys", lambda call: call() - _KEYS, is_vital=True)  # for Python's own operators
        has_kernel = {
            name
            for key in _KERNELS
            for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)
        }
        for name in has_kernel:
            if (library := name.partition("::")[0]) in _WATCHED and Operator.is_worth_watching(
                name
            ):
                self._libraries[library].m.impl(name, _KEY, self._kernel(name), False)

    def _kernel(self, name: str) -> Callable[..., Any]:
        @functools.cache
        def watched() -> Callable[..., Any]:
            operator = Operator(name)
            return hooked(operator.call, functools.partial(self._on_call, operator), "operator")

        def kernel(*arguments: Any, **options: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(_KEYS), torch._C.DisableTorchFunction():
                return watched()(*arguments, **options)

        return kernel

    def _on_call(self, operator: Operator, call: Call) -> Any:
        tensors = tensors_in(call.arguments) + tensors_in(call.options.values())
        if any(type(each) not in _PLAIN for each in tensors) or _is_being_traced():
            return call()
        device = call.options.get("device")
        is_from_card = any(each.is_cuda for each in tensors)
        if not (is_from_card or (device and device.type == "cuda")):
            return self.values.on_host(operator, call, tensors)
        began = now()
        result = self.values.on_card(operator, call, tensors)
        if self._history.notes is not None:
            self._note(operator, began, is_from_card, tensors_in([result]))
        return result

    def _note(self, operator: Operator, began: float, is_from_card: bool, made: list[Any]) -> None:
        node = torch._C._current_autograd_node()
        is_backward = node is not None and not torch.is_grad_enabled()
        number = node._sequence_nr() if is_backward else torch.autograd._get_sequence_nr() - 1
        outputs = [
            (each.data_ptr(), tuple(each.shape), dtype_of(each))
            for each in (() if operator.written else made)
            if each.is_cuda and torch._C._has_storage(each)
        ]
        role = "backward" if is_backward else "forward" if is_from_card else "new"
        self._history.note("ops", began, operator.name, role, number, outputs)
