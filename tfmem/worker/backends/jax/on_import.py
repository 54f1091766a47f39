"""The hooks that have to be there before JAX starts, and so before there is a monitor."""

import functools
from typing import Any

import jax

from tfmem.errors import TfmemError
from tfmem.job.protocol import Job
from tfmem.worker.backends.jax.step_finder import watch_jit
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import patch


def prepare(job: Job) -> None:
    watch_jit()
    if job.kind == "simulated":
        patch("join_hosts", _refuse_other_hosts)
        patch("run_jitted", functools.partial(_start_first, []))


def _start_first(started: list[object], call: Call) -> Any:
    """A script's first op would start JAX half way through, and so miss the hooks put on it."""
    if started:
        return call()
    started.append(jax.devices())
    call.function = jax._src.pjit._pjit_call_impl_python
    return call()


def _refuse_other_hosts(call: Call) -> None:
    if call.get(2, "num_processes") != 1:
        raise TfmemError(
            "The script joins a job of several hosts, and would wait for the others. tfmem "
            "simulates one host, with up to 64 cards. Skip `distributed.initialize`, and give "
            "--gpus the cards of all the hosts: each card then holds what it would in the job."
        )
