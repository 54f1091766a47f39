"""A job of several processes, run as its rank 0 on PyTorch's own fake process group."""

import ctypes
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from tfmem.errors import UsageError
from tfmem.simulator.environment import driver, is_simulated
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch

ranks = 1  # of the job that this process has joined


def join_as_rank_zero(count: int, join: Callable[..., None] | None = None) -> None:
    global ranks
    fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    options = {"backend": "fake", "store": fake.FakeStore(), "world_size": count, "rank": 0}
    if ranks == 1:
        patch("run_ddp", _give_buckets_back, is_vital=True)
        patch("gather_ranks", _gather_flat)
    (join or torch.distributed.init_process_group)(**options)
    if (ranks := count) > 1 and is_simulated():
        driver().ncclCommInitRank(ctypes.byref(ctypes.c_void_p()), count)  # for its buffers


def _gather_flat(call: Call) -> Any:
    """The fake group wants the ranks along the first axis, where NCCL takes any shape."""
    is_dense = len(call.arguments) > 1 and all(e.is_contiguous() for e in call.arguments[:2])
    if is_dense:
        call.arguments = (*(each.view(-1) for each in call.arguments[:2]), *call.arguments[2:])
    return call()


def _give_buckets_back(call: Call) -> Any:
    """DDP wants each bucket as the result of its all-reduce, and the fake group gives none."""

    def unchanged(_: Any, bucket: Any) -> Any:
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    if not (model := call.arguments[0])._comm_hooks:
        unchanged.__annotations__ = {}  # which DDP checks
        model.register_comm_hook(None, unchanged)
    return call()


class RankZero:
    def __init__(self, cards: int) -> None:
        if cards > 1:  # as torchrun would
            sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(cards))
            first = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0")
            os.environ.update(sizes | first, MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        patch("join_ranks", self._on_init, is_vital=True)
        patch("make_group", self._on_group, is_vital=True)
        patch("spawn_ranks", self._on_spawn, is_vital=True)

    def _on_init(self, call: Call) -> None:
        given = call.get(3, "world_size")
        count = given if given not in (None, -1) else int(os.environ.get("WORLD_SIZE", "0"))
        if not count:
            raise UsageError(
                "The script is written for torchrun. Give the number of its processes, as in "
                "--gpus=4, and tfmem will measure rank 0."
            )
        join_as_rank_zero(count, call.function)

    def _on_group(self, call: Call) -> Any:
        call.set(3, "backend", "fake")
        return call()

    def _on_spawn(self, call: Call) -> None:
        call.arguments, call.function = (0, *(call.get(1, "args") or ())), call.get(0, "fn")
        call.options = {}
        call()
