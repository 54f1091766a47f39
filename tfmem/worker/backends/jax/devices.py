"""JAX's rules for its pool, which its plugin reads from the environment as it starts."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from tfmem.device import cuda
from tfmem.device.cards import JAX_SHARE
from tfmem.job.protocol import JAX_POOL_VARIABLES, Job
from tfmem.job.source import Script
from tfmem.simulator.environment import is_simulated
from tfmem.units import MIB
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch

_PREALLOCATE, _OLD_FRACTION, _FRACTION, _ALLOCATOR = JAX_POOL_VARIABLES
_USUAL_SLOP = 95  # percent of the pool, less its arguments, that XLA lets a program plan for
_UNBOUNDED = 9.5  # times the pool, of which that is a whole percentage


class Pool(NamedTuple):
    policy: str
    bytes: int
    limit: int | None  # if it is not the usual share
    own_settings: list[str]
    own_growth: bool | None
    allocator: str | None  # that was asked for in place of BFC


@contextmanager
def settings_for(job: Job) -> Iterator[Pool]:
    """Sets the variables while JAX starts. A script's own are kept."""
    target, before = job.target, dict(os.environ)
    total, own = cuda.total_bytes(0) or 0, []
    is_asked = not isinstance(job.source, Script) or job.source.policy_given
    grows = is_asked and target.memory_policy == "growth"
    own_growth = None
    if before.get(_PREALLOCATE):
        grows = own_growth = before[_PREALLOCATE] in ("false", "False", "0")
        own.append(f"memory growth {'on' if grows else 'off'}")
    limit = target.limit.resolve(total) if target.limit and total else None
    if fraction := before.get(_FRACTION) or before.get(_OLD_FRACTION):
        limit = int(float(fraction) * total)
        own.append(f"a limit of {limit // MIB:,} MiB")
    size = math.ceil((limit or JAX_SHARE * total) / (2 * MIB)) * 2 * MIB
    allocator = before.get(_ALLOCATOR, "").lower()
    changed = {_PREALLOCATE: str(not (grows or job.unbounded)).lower(), "TF_CPP_MIN_LOG_LEVEL": "0"}
    if total and (job.unbounded or (limit and not fraction)):
        share = size * _UNBOUNDED if job.unbounded else size - MIB  # which it rounds up
        changed[_OLD_FRACTION if before.get(_OLD_FRACTION) else _FRACTION] = str(share / total)
    if is_simulated():
        changed |= {_ALLOCATOR: "bfc", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
        patch("find_jax_card", lambda _: True, is_vital=True)
        jax._src.lib.cuda_path = None  # or XLA would assemble kernels with NVIDIA's own ptxas
        # NVIDIA's own libraries would take the place of the driver's.
        patch("load_cuda_wheels", lambda _: None, is_vital=True)
    os.environ.update(changed)
    try:
        other = allocator if allocator not in ("", "default", "bfc") else None
        yield Pool("growth" if grows else "greedy", size, limit, own, own_growth, other)
    finally:
        for name in changed:
            if name in before:
                os.environ[name] = before[name]
            else:
                del os.environ[name]


def plan_for_the_real_pool(pool: int, live_bytes: Callable[[], int]) -> None:
    """XLA rematerialises to fit the allocator's limit, which an unbounded run has raised.

    This lowers the share of it that XLA plans for, to the next whole percentage above the real.
    What is live stands for the program's arguments.
    """

    def compile_for_less(call: Call) -> Any:
        backend, options, live = call.get(0, "backend"), call.get(3, "options"), live_bytes()
        slop = _USUAL_SLOP * max(pool - live, 0) / max(pool * _UNBOUNDED - live, 1)
        if backend.platform != "cpu":
            share = ("xla_gpu_memory_limit_slop_factor", max(math.ceil(slop), 1))
            options.env_option_overrides = [*options.env_option_overrides, share]
        return call()

    patch("compile_jax", compile_for_less)
