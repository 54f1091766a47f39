"""Applying a job's device settings to TensorFlow."""

import os
from typing import Any

import psutil
import tensorflow as tf
from tensorflow.python.eager import context

from tfmem.device import cuda
from tfmem.device.nvml import ProcessMeter
from tfmem.device.settings import cards_of_devices, configure, session_config, set_waiting
from tfmem.errors import NoDeviceError, TfmemError
from tfmem.job.protocol import Job
from tfmem.job.source import Script
from tfmem.simulator.environment import driver
from tfmem.text import first_line
from tfmem.units import MIB
from tfmem.worker.session import Devices

_OTHER_ALLOCATORS = ("cuda_malloc", "cuda_malloc_async", "memory_guard")


def open_cards(job: Job) -> Devices:
    """Starts TensorFlow on the target's cards, for a model that tfmem itself will run."""
    target, found = job.target, len(tf.config.list_physical_devices("GPU"))
    if found == 0:
        raise NoDeviceError(_why_no_gpu())
    if found < target.gpus:
        raise NoDeviceError(f"TensorFlow sees {found}, and --gpus asks for {target.gpus}")
    growth = target.memory_policy == "growth"
    [first, *_] = configure(
        memory_growth=growth, visible_devices=range(target.gpus), wait_on_oom=False, **target.limits
    )
    devices = _as_configured(job, growth, first.limit_bytes)
    # When every shape is known and a step will not fit, grappler swaps tensors to the host. That
    # is slow, makes the peak fall as the batch grows, and does not happen under `fit`.
    rewrites = session_config().graph_options.rewrite_options
    rewrites.memory_optimization = rewrites.MANUAL
    try:
        context.ensure_initialized()
    except (tf.errors.OpError, RuntimeError) as error:
        raise NoDeviceError(f"TensorFlow could not open it ({first_line(error, 120)})") from None
    return devices


def configure_beside_script(job: Job) -> Devices:
    """Applies the job's settings where a script has made none, just before they are fixed.

    On a physical card, only those that a flag has asked for.
    """
    assert isinstance(job.source, Script)
    target, simulated = job.target, job.kind == "simulated"
    waits = not simulated or bool(driver().tfmemShortenWait())
    allocator = os.environ.get("TF_GPU_ALLOCATOR")
    allocator = allocator if allocator in _OTHER_ALLOCATORS else None
    if simulated:
        set_waiting(waits)
        os.unsetenv("TF_GPU_ALLOCATOR")
    elif allocator not in (None, "cuda_malloc_async"):
        raise TfmemError(
            f"Under TF_GPU_ALLOCATOR={allocator} TensorFlow keeps no count of memory, so nothing "
            "was measured. Unset it."
        )
    cards, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    if not visible:
        raise TfmemError(
            "The script hides every card from TensorFlow. Measure it with --device=cpu."
        )
    used = [cards.index(card) for card in visible]
    parts = [tf.config.get_logical_device_configuration(card) or [None] for card in visible]
    limits = [part.memory_limit for each in parts for part in each if part and part.memory_limit]
    chosen = context.context()._memory_growth_map.get(visible[0])
    growth = {"true": True, "false": False}.get(os.getenv("TF_FORCE_GPU_ALLOW_GROWTH", ""), chosen)
    if limits and "TF_FORCE_GPU_ALLOW_GROWTH" not in os.environ:
        growth = None  # TensorFlow ignores set_memory_growth on a card that has a limit
    own = []
    if used != list(range(len(cards))):
        own.append(f"only {'cards' if used[1:] else 'card'} {', '.join(map(str, used))}")
    if growth is not None:
        own.append(f"memory growth {'on' if growth else 'off'}")
    own += [f"a limit of {limit:,.0f} MiB" for limit in dict.fromkeys(limits)]
    kept: dict[str, Any] = {"own_settings": own, "own_growth": growth, "allocator": allocator}
    if limits:
        return _as_configured(job, bool(growth), int(limits[0]) * MIB)._replace(**kept)
    if growth is None and (simulated or job.source.policy_given):
        growth = target.memory_policy == "growth"
    elif target.limit is None:
        return _as_configured(job, bool(growth), None)._replace(**kept)
    growth = bool(growth)
    [first, *_] = configure(
        memory_growth=growth, visible_devices=used, wait_on_oom=waits, **target.limits
    )
    return _as_configured(job, growth, first.limit_bytes)._replace(**kept)


def _as_configured(job: Job, growth: bool, limit_bytes: int | None) -> Devices:
    if job.unbounded:
        os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = str(growth).lower()
        for card in tf.config.get_visible_devices("GPU"):
            parts = tf.config.get_logical_device_configuration(card) or [None]
            boundless = tf.config.LogicalDeviceConfiguration(_largest_pool() // MIB)
            tf.config.set_logical_device_configuration(card, [boundless] * len(parts))
    meters = [ProcessMeter(card) for card in cards_of_devices()]
    labels = [f"GPU:{index}" for index in range(len(meters))]
    return Devices(labels, "growth" if growth else "greedy", limit_bytes, meters, [])


def _largest_pool() -> int:
    """BFC's table takes 1/32 of a region in address space, and Linux gives no more than its RAM."""
    return 24 * psutil.virtual_memory().total


def _why_no_gpu() -> str:
    if not tf.test.is_built_with_cuda():
        return "this build of TensorFlow has no CUDA support"
    if cuda.total_bytes(0) is None:
        return "CUDA sees no card (check CUDA_VISIBLE_DEVICES)"
    return "TensorFlow sees no card (pip install 'tensorflow[and-cuda]' adds its libraries)"
