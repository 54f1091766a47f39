"""Findings on what scripts commonly do: each with the bytes at stake, the line and the fix."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator

from tfmem.analysis import groups
from tfmem.analysis.finding import LEAST_AT_STAKE, Finding
from tfmem.analysis.verdict import is_need_whole, uncollected, verdict_of
from tfmem.capture.records import Capture, Device
from tfmem.capture.scripts import HARMLESS, SLIGHT, Growth, Leak, ScriptFacts, ScriptPhase
from tfmem.capture.workload import FRAMEWORKS
from tfmem.job.versions import BOUNDS_ITS_NUMBERS, release
from tfmem.units import MIB, format_size

_MANY_SHAPES = 5
_LEAST_MODELS = 4
_LEAST_KEPT = {"card": MIB, "host": 4 * MIB}  # by each model
_A_TRAINING_RUN = 10_000  # steps, for weighing a rate against a size
_A_LONG_RUN = 1_000_000
_STEPS_TO_FILL_CACHES = 200  # about what JAX takes under a small transformer that is not compiled
_MUCH_HOST_MEMORY = 256 * MIB
_ISOLATE = "`tfmem.isolate(train, ...)`, a child process whose memory all comes back"


def _script(capture: Capture) -> ScriptFacts:
    """Its facts, or for a capture of something else those of a script that did nothing."""
    return capture.script or ScriptFacts(command=[])


def _phases(capture: Capture) -> list[ScriptPhase]:
    return _script(capture).telling_phases


def _rise(sizes: list[int | None], least: int) -> int:
    """What each model adds, if nearly every one adds something. The first also warms up."""
    rises = [later - earlier for earlier, later in itertools.pairwise(filter(None, sizes))][1:]
    is_steady = rises and sum(rise > least / 2 for rise in rises) > len(rises) * 0.75
    typical = int(statistics.median(rises)) if is_steady else 0
    return typical if typical >= least else 0


def models_kept(capture: Capture) -> Iterator[Finding]:
    script, phases = _script(capture), _phases(capture)
    by_line: dict[str | None, list[ScriptPhase]] = defaultdict(list)
    for phase in (each for each in phases if each.host_bytes_before):
        by_line[phase.where].append(phase)
    for where, fits in (item for item in by_line.items() if len(item[1]) >= _LEAST_MODELS):
        card = _rise([each.live_bytes_before for each in fits], _LEAST_KEPT["card"])
        host = _rise([each.host_bytes_before for each in fits], _LEAST_KEPT["host"])
        # XLA leaves a few MiB of every program, which matters for small models or for very many.
        own = fits[-1].peak_bytes - (fits[-1].live_bytes_before or 0)
        host = host if host > own / 4 or host * len(fits) > _MUCH_HOST_MEMORY else 0
        if not (each := card or host):
            continue
        text = (
            f"Each of the {len(fits)} models fitted at {where} leaves {format_size(each)} on the "
            f"{'card' if card else 'host'}, {format_size(each * (len(fits) - 1))} by the last. "
        )
        if card and script.models_held_by:
            text += (
                f"`{script.models_held_by}` holds them (a History holds its model, so keep "
                "`history.history`). Then `del` each and call `keras.backend.clear_session()`."
            )
        elif card:
            text += "`del` each model and its History, and call `keras.backend.clear_session()`."
        else:
            text += f"No call frees compiled programs: train each model in {_ISOLATE}."
        yield Finding("models_kept", text, each * len(fits))


def predict_accumulates(capture: Capture) -> Iterator[Finding]:
    phases, device = _phases(capture), groups.telling_device(capture)
    phase = max(phases, key=lambda each: each.output_bytes, default=None)
    size = groups.outputs_held(capture, phase) if phase else 0
    if phase and size > max(device.peak_bytes / 4, LEAST_AT_STAKE):
        text = (
            f"`predict` at {phase.where} keeps every output on the card "
            f"and then joins them, which takes {format_size(size)} whatever the batch size. Use "
            "`np.concatenate([model.predict_on_batch(x[i:i + n]) for i in range(0, len(x), n)])`."
        )
        yield Finding("predict_accumulates", text, size)


def eager_inference(capture: Capture) -> Iterator[Finding]:
    phases, device = _phases(capture), groups.telling_device(capture)
    phase = max(phases, key=lambda each: each.peak_bytes, default=None)
    kept = [each for each in device.tensors if each.category == "activations"]
    if not (phase and phase.eager and phase.kind == "inference" and kept):
        return
    sizes = [each.bytes // each.count for each in kept]
    # Where a loop piles its outputs up, only one of each is the call's own.
    piles_up = _script(capture).growth or any(e.where == "device" for e in _script(capture).leaks)
    size = (sum(sizes) if piles_up else groups.total(kept)) - 3 * max(sizes)
    if size > max(device.peak_bytes / 4, LEAST_AT_STAKE):
        call = "`model.predict_on_batch(x)`"
        call = "`tf.function(model)`, made once" if capture.backend == "tensorflow" else call
        text = (
            f"Called eagerly at {phase.where}, the model keeps every layer's output until it "
            f"returns: about {format_size(size)} that it has no more use for. Call "
            f"{call}, which frees each as soon as it can."
        )
        yield Finding("eager_inference", text, size)


def xla_recompiles(capture: Capture) -> Iterator[Finding]:
    phase = max(_phases(capture), key=lambda each: each.compiled_shapes, default=None)
    if phase and phase.compiled_shapes >= _MANY_SHAPES:
        each = phase.host_bytes_a_compilation
        size = phase.compiled_shapes * (each or 0)
        cost = f": about {format_size(size)} of host memory, if all take the {format_size(each)} "
        cost = f"{cost}that was measured for the first few" if each else ""
        text = (
            f"The batches of {phase.name} come in {phase.compiled_shapes:,} shapes or more, and "
            f"XLA compiles and keeps a program for each{cost}. Pad them to a few lengths, as "
            "`bucket_by_sequence_length(..., pad_to_bucket_boundary=True)` does"
            f"{', or pass `jit_compile=False`' if capture.backend == 'tensorflow' else ''}."
        )
        yield Finding("xla_recompiles", text, size)


def growth_dropped(capture: Capture) -> Iterator[Finding]:
    script, device = _script(capture), groups.fullest_device(capture)
    limit = capture.memory_limit_bytes
    if script.growth_dropped_at and limit and capture.memory_policy == "greedy":
        text = (
            f"The limit set at {script.growth_dropped_at} turned growth off, so the pool took all "
            f"{format_size(limit)} at once for a peak of {format_size(device.peak_bytes)}. For "
            f"both, use `tfmem.configure(memory_growth=True, memory_limit={limit // MIB})`."
        )
        yield Finding("growth_dropped", text, limit + 1)


def pool_kept(capture: Capture) -> Iterator[Finding]:
    device = groups.fullest_device(capture)
    release, pool = _script(capture).release, device.pool_bytes
    release = None if capture.backend == "torch" else release  # which can give its pool back
    if release and pool and device.kind != "cpu" and release.live_bytes < device.peak_bytes / 2:
        if (idle := pool - release.live_bytes) < LEAST_AT_STAKE:
            return
        text = (
            f"After {release.where} only {format_size(release.live_bytes)} is live, yet the "
            f"process still holds its pool of {format_size(pool)}: {capture.framework} gives it "
            f"back only at exit. To free the card for other work, train in {_ISOLATE}."
        )
        yield Finding("pool_kept", text, idle)


def checkpoints_save_nothing(capture: Capture) -> Iterator[Finding]:
    found, device = _script(capture).checkpoints, groups.telling_device(capture)
    if not found or found.layers_inside < 4:
        return
    if found.segments == 1 and found.layers_inside > 4 * found.layers_outside:
        why = "it wraps the whole model, so the backward pass recomputes every activation at once"
    elif found.segments == found.layers_inside:
        why = "it wraps each layer alone and keeps its input, which is the last one's output"
    else:
        return
    size = device.peak["activations"] + device.peak["temporaries"]  # which recomputed ones are
    group = round(found.layers_inside**0.5)
    text = (
        f"Gradient checkpointing at {found.where} saves little or nothing of the "
        f"{format_size(size)} of activations: {why}. Wrap blocks of about {group} of the "
        f"{found.layers_inside} layers, or use `tfmem.remedies.recompute(model)`."
    )
    yield Finding("checkpoints_save_nothing", text, size)


def tensorflow_holds_card(capture: Capture) -> Iterator[Finding]:
    if _script(capture).tensorflow_has_card:
        text = (
            "TensorFlow has a pool of its own on the card, as any use of tf.data gives it. That is "
            f"counted here as context, and {FRAMEWORKS[capture.backend]} cannot use it. "
            'Just after importing TensorFlow, add `tf.config.set_visible_devices([], "GPU")`.'
        )
        yield Finding("tensorflow_holds_card", text, math.inf)


def _is_harmless(bytes_each: int, total: int, device: Device) -> bool:
    """Whether it is a trickle so small that noticing it is a matter of luck.

    An older TensorFlow makes one of its own, as it keeps each Python number that it has converted.
    """
    return bytes_each <= SLIGHT and total < (device.limit_bytes or 0) * HARMLESS


def leak(capture: Capture) -> Iterator[Finding]:
    script, device = _script(capture), groups.fullest_device(capture)
    recompiles = any(phase.compiled_shapes >= _MANY_SHAPES for phase in script.phases)
    growth, leaks = script.growth, script.leaks
    is_to_blame = growth and capture.outcome != "ok" and not growth.is_slight
    rate, carried = (growth.bytes_each, growth.carried_bytes) if growth else (0, 0)
    adds_up = carried > max(device.peak_bytes / 100, LEAST_AT_STAKE)
    if growth and (is_to_blame or (adds_up and not _is_harmless(rate, carried, device))):
        culprit = next((each.piling_up for each in leaks if each.where == "device"), None)
        leaks = [each for each in leaks if each.where != "device"]
        yield Finding("leak", _of_growth(capture, growth, growth.piling_up or culprit), math.inf)
    for each in leaks:
        if recompiles and each.where == "host" and not each.piling_up:
            continue  # which xla_recompiles explains
        total = each.bytes_per_step * max(script.steps, _A_LONG_RUN)
        if each.where == "device" and _is_harmless(each.bytes_per_step, total, device):
            continue
        if script.garbage and each.where == "device" and not each.piling_up:
            continue  # which is that garbage
        if each.where == "host" and script.complete and not script.steps:
            continue  # the outputs of a loop that has ended are its result
        live = script.samples[-1].live_bytes if script.samples else 0
        steps = _STEPS_TO_FILL_CACHES if _may_be_jaxs_caches(capture, each) else _A_TRAINING_RUN
        yield Finding("leak", _of_leak(capture, each, live), each.bytes_per_step * steps)


def _may_be_jaxs_caches(capture: Capture, leak: Leak) -> bool:
    has_no_culprit = leak.where == "host" and not leak.piling_up and not _script(capture).traces
    return capture.backend == "jax" and has_no_culprit and any(e.eager_by for e in _phases(capture))


def _of_growth(capture: Capture, growth: Growth, culprit: str | None) -> str:
    text, device = f"There is a leak: {growth}", groups.fullest_device(capture)
    end = growth.peak_at(growth.of or growth.at + _A_LONG_RUN)
    if device.limit_bytes and end > device.limit_bytes:
        text += f", which fills the pool at {growth.fills(device.limit_bytes)}"
    if growth.of and not is_need_whole(capture):
        text += f". By its end it would need {format_size(end)} (assumed, at that rate)"
    elif growth.carried_bytes and not device.needed:
        size = format_size(growth.carried_bytes)
        text += f". The iterations that were skipped count for {size} (assumed, at that rate)"
    return f"{text}. {_what_is_piling_up(capture, culprit, is_on_card=True)}"


def _what_is_piling_up(capture: Capture, culprit: str | None, is_on_card: bool) -> str:
    traces = _script(capture).traces
    # Scalars that no variable of the script's holds are what the traces have captured.
    is_unexplained = not culprit or culprit.endswith(("[] tensors", "[] arrays"))
    if traces and is_unexplained:
        name, count = max(traces.items(), key=lambda item: item[1])
        return (
            f"The likely cause is that {name} was traced {count} times, as each trace keeps a "
            f"graph and its constants. {_how_to_trace_once(capture)}"
        )
    version = capture.versions.get("tensorflow") if capture.backend == "tensorflow" else None
    if is_unexplained and is_on_card and version and release(version) < BOUNDS_ITS_NUMBERS:
        return (
            "No variable was found that holds it. This version of TensorFlow keeps each different "
            "Python number that it converts, so pass those that change as `np.asarray(x)`. Look "
            "also for models or functions made inside the loop."
        )
    if culprit:
        ways = {"jax": "`jax.device_get(x)`", "torch": "`.detach().cpu()`"}
        way = ways.get(capture.backend, "`.numpy()`")
        fix = f" Keep only what you need of each, on the host: {way}." if is_on_card else ""
        return f"What is piling up: {culprit}.{fix}"
    return (
        "What is piling up is not a tensor or an array that Python holds: look for models or "
        "functions made inside the loop."
    )


def _of_leak(capture: Capture, leak: Leak, live: int) -> str:
    device = groups.fullest_device(capture)
    memory = "Host memory" if leak.where == "host" else "Live memory"
    text = f"{memory} grows steadily, by {format_size(leak.bytes_per_step)} a step"
    if leak.where == "device" and device.limit_bytes:
        steps = (device.limit_bytes - live) // leak.bytes_per_step
        text += f", and would fill the pool in {steps:,} more"
    if _may_be_jaxs_caches(capture, leak):
        return (
            f"{text}. A step that runs op by op fills caches of JAX's own, which can look like "
            "this for hundreds of steps. Compile it, or see with `--steps=1000` if this levels off."
        )
    return f"{text}. {_what_is_piling_up(capture, leak.piling_up, leak.where == 'device')}"


def reference_cycle(capture: Capture) -> Iterator[Finding]:
    """Where that could fill the card, the verdict says it."""
    waiting, cause, fix = uncollected(_script(capture))
    if waiting >= LEAST_AT_STAKE and not verdict_of(capture).has("uncollected"):
        text = (
            f"In a real run the peak can be up to {format_size(waiting)} higher "
            f"(assumed), as {cause}. {fix}"
        )
        yield Finding("reference_cycle", text, waiting)


def _how_to_trace_once(capture: Capture) -> str:
    if capture.backend == "jax":
        return "Call `jax.jit` once, outside the loop, and pad its arguments to a few shapes."
    return (
        "Define it once, pass it tensors and not Python numbers, and if shapes vary give it an "
        "input_signature or reduce_retracing=True."
    )


def retracing(capture: Capture) -> Iterator[Finding]:
    fix = _how_to_trace_once(capture)
    for name, count in _script(capture).traces.items():
        text = f"{name} was traced {count} times, and each trace keeps a graph in memory. {fix}"
        yield Finding("retracing", text, groups.fullest_device(capture).peak_bytes)


def input_copied_to_device(capture: Capture) -> Iterator[Finding]:
    script = _script(capture)
    if script.big_inputs:
        first, total = script.big_inputs[0], sum(each.bytes for each in script.big_inputs)
        more = f", {format_size(total)} with those like it" if total > first.bytes else ""
        fix = 'Make a tf.data.Dataset of it inside `with tf.device("CPU:0"):`.'
        how = "was copied to the card at"
        if capture.backend == "jax":
            how = "stays on the card beside the step at"
            fix = "Leave it a NumPy array, and give the step one slice of it at a time."
        text = (
            f"A whole {first.dtype}{list(first.shape)} array ({format_size(first.bytes)}{more}) "
            f"{how} {first.line}, whatever the batch size. {fix}"
        )
        yield Finding("input_copied_to_device", text, total)
