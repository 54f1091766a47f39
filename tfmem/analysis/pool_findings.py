"""Findings on the pool and the card around it."""

import math
from collections.abc import Iterator

from tfmem.analysis import groups
from tfmem.analysis.batch_share import smaller_batch_may_fit
from tfmem.analysis.finding import LEAST_OVERHEAD, Finding
from tfmem.analysis.torch_findings import EXPANDABLE, gaps_in_the_pool
from tfmem.capture.records import Capture
from tfmem.units import format_mib, format_share, format_size

MOSTLY_USED = 0.75  # of a greedy pool, beyond which growth would save little


def fragmentation(capture: Capture) -> Iterator[Finding]:
    device = groups.fullest_device(capture)
    failure = capture.failure
    yield from gaps_in_the_pool(capture)
    if failure and failure.requested_bytes and device.limit_bytes and failure.in_use_bytes:
        free = device.limit_bytes - failure.in_use_bytes
        if device.needed and device.needed.peak_bytes > device.limit_bytes:
            return  # it would have run out a little later
        if capture.outcome != "out_of_memory" or free < failure.requested_bytes:
            return
        advice = "A slightly smaller batch should fit." if smaller_batch_may_fit(capture) else ""
        if capture.backend == "torch":
            advice = f"Try {EXPANDABLE}, or --expandable_segments."
        elif capture.memory_policy == "growth":
            advice = "Regions taken under growth never merge, so try --memory_policy=greedy."
        text = (
            f"{format_size(free)} was free, enough for the {format_size(failure.requested_bytes)} "
            f"asked for, but not in one piece. {advice}"
        )
        yield Finding("fragmentation", text.strip(), math.inf)
    if failure or not device.limit_bytes or not device.pool_bytes or not device.fragmentation:
        return
    # Scattered gaps matter only when they are most of the room that is left.
    scattered = int((device.pool_bytes - device.peak_bytes) * device.fragmentation)
    room = device.limit_bytes - device.peak_bytes
    if scattered < room / 2 or room > device.peak_bytes / 2:
        return
    text = (
        f"Of the {format_size(room)} left at the peak, {format_size(scattered)} is in scattered "
        "gaps. A larger batch can fail sooner than the totals suggest."
    )
    yield Finding("fragmentation", text, scattered)


def greedy_preallocation(capture: Capture) -> Iterator[Finding]:
    device = groups.fullest_device(capture)
    pool = device.greedy_pool_bytes
    if (
        not pool
        or capture.failure
        or capture.memory_limit_bytes
        or device.peak_bytes > pool * MOSTLY_USED
    ):
        return
    own = capture.script.own_growth if capture.script else None
    if capture.grows_by_default if own is None else own:
        return
    idle = pool - device.peak_bytes
    cure = "XLA_PYTHON_CLIENT_PREALLOCATE=false" if capture.backend == "jax" else "Memory growth"
    opening = (
        f"By default {capture.framework} takes a {format_size(pool)} pool at its first tensor"
        if not capture.is_foreign
        else f"Unless growth was on, TensorFlow held a {format_size(pool)} pool"
    )
    text = (
        f"{opening}, and {format_share(idle, pool)} of it is idle even at this peak. It is not "
        f"the model's, but no other process can use it. {cure} stops that."
    )
    yield Finding("greedy_preallocation", text, idle)


def memory_limit(capture: Capture) -> Iterator[Finding]:
    device = groups.fullest_device(capture)
    limit = capture.memory_limit_bytes
    if not limit or device.kind == "cpu":
        return
    text = f"The {format_mib(limit)} limit is a hard cap on the pool, and the context comes on top"
    if device.context_bytes:
        text += f": the process can reach {format_mib(limit + device.context_bytes)}"
    yield Finding("memory_limit", text + ".", max(limit, device.peak_bytes))


def other_processes(capture: Capture) -> Iterator[Finding]:
    device = groups.fullest_device(capture)
    others = device.others_bytes
    if not others or not device.total_bytes or others < device.total_bytes * 0.05:
        return
    text = (
        f"Other processes held {format_size(others)} of the card's "
        f"{format_size(device.total_bytes)}, and the pool can be only what they left."
    )
    yield Finding("other_processes", text, others)


def swapped_to_host(capture: Capture) -> Iterator[Finding]:
    device = groups.fullest_device(capture)
    if not device.swaps_to_host:
        return
    text = (
        "TensorFlow judged the step too large for the pool, so it moves activations to the host "
        "and back. That is slow, and the peak then depends on the timing of those copies."
    )
    yield Finding("swapped_to_host", text, math.inf)


def autotuning(capture: Capture) -> Iterator[Finding]:
    device = groups.fullest_device(capture)
    spread = device.peak_range
    trials = (spread and spread.trials) or 0
    extra = trials - device.peak_bytes
    if not spread or extra < max(device.peak_bytes * 0.1, LEAST_OVERHEAD):
        return
    if device.kind != "simulated":
        reach = f"took the allocator to {format_size(trials)}"
    else:
        reach = f"can take a real card to {format_size(trials)}{'' if spread.high else ' or more'}"
    fix = "TF_CUDNN_WORKSPACE_LIMIT_IN_MB caps cuDNN's part"
    if capture.step_compiled:
        fix = "XLA_FLAGS=--xla_gpu_autotune_level=0 skips the trials"
    text = (
        f"In the first step, timing algorithms for convolutions or products {reach}. That scratch "
        f"is not the model's need, but a pool that has grown for it stays grown. {fix}, at some "
        "cost in speed."
    )
    yield Finding("autotuning", text, extra)
