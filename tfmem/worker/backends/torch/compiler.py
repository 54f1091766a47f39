"""Keeping tfmem's hooks out of what `torch.compile` compiles, where they would break its graph."""

from typing import Any

import torch

from tfmem.worker import error_boundary
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch
from tfmem.worker.stack import is_tfmems_file


def stay_out_of_its_way() -> None:
    error_boundary.is_being_compiled = torch.compiler.is_dynamo_compiling
    patch("skip_frame", _on_frame)


def _on_frame(call: Call) -> Any:
    return is_tfmems_file(getattr(call.arguments[0], "co_filename", "")) or call()


def is_compiling() -> bool:
    """Whether what is running is only being traced, on tensors that have no memory."""
    guards = torch._guards
    return bool(guards.CompileContext.try_get() or guards.TracingContext.try_get())
