"""The sentences of a memory report."""

import math

from tfmem.analysis.autotuning import scratch_of
from tfmem.analysis.batch_share import batch_bytes, batch_of, smaller_batch_may_fit
from tfmem.analysis.cause_findings import BEYOND_THE_BATCH
from tfmem.analysis.findings import main_cause
from tfmem.analysis.groups import fullest_device, telling_device
from tfmem.analysis.pool_findings import MOSTLY_USED
from tfmem.analysis.verdict import growth_to_blame, verdict_of
from tfmem.capture.records import Capture, Device
from tfmem.capture.scripts import Growth
from tfmem.capture.verdicts import Verdict
from tfmem.device.cards import CONTEXT_RANGE_BYTES
from tfmem.render.script_wording import how_it_ended, where_it_peaks
from tfmem.simulator.environment import ATTENTION, RECURRENT
from tfmem.text import join_words
from tfmem.units import MIB, format_count, format_mib, format_size

SOURCES = {"gpu": "measured", "simulated": "simulated", "cpu": "measured on the CPU"}
_LIBRARIES = {
    "tensorflow": "TensorFlow",
    "jax": "JAX",
    "keras": "Keras",
    "tf-keras": "tf-keras",
    "keras-hub": "KerasHub",
    "transformers": "transformers",
}
_MODES = {"train": "training", "generate": "generation"}
_PHASES = {
    "load": "loading",
    "inputs": "placing the inputs",
    "inference": "inference",
    "optimizer": "building the optimizer",
    "training": "training",
    "quantizing": "quantizing",
    "generation": "generation",
}


def provenance(capture: Capture) -> str:
    """The one word that says where a capture's figures come from."""
    if capture.is_foreign:
        return "from the trace"
    return SOURCES[fullest_device(capture).kind]


def _place(device: Device) -> str:
    return {
        "simulated": f"a simulated {device.name}",
        "gpu": f"this {device.name} (measured)",
        "cpu": "the CPU (measured)",
    }[device.kind]


def answer(capture: Capture, verdict: Verdict) -> str:
    """The opening of a report, whose first sentence gives the verdict."""
    device = fullest_device(capture)
    peak = format_size(device.peak_bytes)
    if verdict.does_not_fit:
        return _failure(capture, verdict, device)
    if capture.is_foreign:
        return (
            f"Live memory peaks at {peak} on {device.name} in the trace {capture.title}, and it is "
            "unknown whether the rest of its program needs more."
        )
    if verdict.is_unknown:
        seen = f"it reached {peak}" if device.peak_bytes else "nothing was seen on the device"
        return (
            f"It is unknown whether {capture.title} will fit on {_place(device)}: {seen}, but "
            f"{doubts(verdict)}"
        )
    loading = [each for each in device.phases if each.name in ("load", "quantizing")]
    needs = f"needs {format_size(loading[-1].live_bytes)} once loaded and" if loading else "needs"
    highest = [each.name for each in loading if each.peak_bytes == device.peak_bytes]
    if capture.script:  # its model may be built as late as its first step
        needs = f"needs {peak} at its peak{where_it_peaks(capture.script.phases)}"
    elif highest:
        needs += f" {peak} at its peak, which comes while {_PHASES[highest[0]]}"
    else:
        needs += f" {peak} at its peak in {_MODES.get(capture.mode or '', 'inference')}"
    each = f", on each of {len(capture.devices)} cards" if len(capture.devices) > 1 else ""
    fits = f"On {_place(device)}, {capture.title} {needs}{each}, and it fits."
    return f"{fits} {_why_more(capture, device)}".strip()


def doubts(verdict: Verdict) -> str:
    """The end of a sentence with the reasons for a verdict, and then what would settle them."""
    advice = dict.fromkeys(reason.advice for reason in verdict.reasons)
    return f"{join_words([each.clause for each in verdict.reasons])}. {' '.join(advice)}".strip()


def three_figures(capture: Capture) -> str | None:
    """What must fit, the steady peak, and where a real card's own count will land."""
    device = fullest_device(capture)
    spread, steady = device.peak_range, device.steady_peak_bytes
    if capture.is_foreign and (lifetime := device.lifetime_peak_bytes):
        return (
            f"The allocator's lifetime peak, which takes in autotuning and all before the trace, "
            f"is {format_mib(lifetime)}."
        )
    if not spread or capture.is_foreign:
        return None
    low, high = format_mib(spread.low), format_mib(spread.high)
    text = f"{low} must fit" + (f", later steps peak at {format_mib(steady)}" if steady else "")
    if device.kind == "gpu":
        return f"{text}, and the card's own count of the peak, first step included, was {high}."
    if spread.high is None:
        scratch, risk = scratch_of(capture, device), ""
        if scratch and scratch.is_assumed:
            risk = (
                " Under XLA that scratch must fit too, and is assumed to bring the need to at most "
                f"{format_mib(scratch.most_needed)}, as in the worst reading from a physical card."
            )
        return (
            f"{text}, and a real card's own count of the peak will be higher, by cuDNN's scratch."
            f"{risk} The upper end is unknown: {spread.why_unknown}"
        )
    if verdict_of(capture).has("xla_scratch"):  # which gives the top, where this is cut at the pool
        return f"{text}, before the scratch of XLA's algorithms."
    if low == high:
        return f"{text}, and a real card's own count of the peak should be the same (simulated)."
    text += f", and a real card's own count of the peak should land between {low} and {high}"
    if spread.cudnn_version:
        return f"{text}, as timing picks among the engines of cuDNN {spread.cudnn_version}."
    return f"{text} ({'simulated' if spread.trials else 'assumed, for the order of ops'})."


def _why_more(capture: Capture, device: Device) -> str:
    pool, context = device.greedy_pool_bytes, device.context_bytes
    is_growing = capture.memory_policy == "growth" and not capture.memory_limit_bytes
    if capture.grows_by_default and is_growing and device.process_bytes:
        return (
            f"nvidia-smi shows {format_size(device.process_bytes)}, as "
            "TF_FORCE_GPU_ALLOW_GROWTH=true is set here and the pool grows only as it is needed."
        )
    if capture.script and capture.script.own_settings and device.process_bytes:
        return (
            f"With its own device settings, nvidia-smi shows {format_size(device.process_bytes)}."
        )
    if pool is None and device.kind == "gpu" and device.process_bytes:
        return f"nvidia-smi shows {format_size(device.process_bytes)}."
    if pool is None:
        return "On a GPU, nvidia-smi would show nearly the whole card unless growth is on."
    if capture.memory_limit_bytes:
        if device.process_bytes is None:
            return f"The limit is a hard cap of {format_mib(pool)}, with the context on top."
        return (
            f"nvidia-smi shows {format_size(device.process_bytes)}: a pool of "
            f"{format_mib(device.pool_bytes)} under the limit's hard cap, with the context on top."
        )
    shown = format_size(pool + context) if context else "more than that"
    when = "Without TF_FORCE_GPU_ALLOW_GROWTH" if capture.grows_by_default else "By default"
    return (
        f"{when} nvidia-smi shows {shown}, because {capture.framework} takes a greedy pool of "
        f"{format_size(pool)} whatever the model."
    )


def _failure(capture: Capture, verdict: Verdict, device: Device) -> str:
    limit, failure = capture.memory_limit_bytes, capture.failure
    within = f" within a limit of {format_mib(limit)}" if limit else ""
    opening = f"{capture.title} does not fit on {_place(device)}{within}."
    if verdict.has("no_room_for_constants"):
        return f"{opening} {verdict.reasons[0].text}"
    if failure and device.limit_bytes and (growth := growth_to_blame(capture)):
        opening += f" {_by_growth(growth, device.limit_bytes)}"
    elif device.needed and device.limit_bytes:
        opening += f" {_by_how_much(capture, device.limit_bytes)}"
    if not failure or (capture.script and capture.script.failed_allocations):
        opening += f" {verdict.reasons[0].text}"
    if not failure:
        return opening
    during = _PHASES.get(failure.phase, failure.phase)
    if verdict.has("too_large_for_an_op"):
        return f"{opening} It is too large for an op in {during}, on any card: {failure.message}"
    what = format_size(failure.requested_bytes) if failure.requested_bytes else "more"
    if failure.shape is not None:
        what += f" for a {failure.dtype or ''}{list(failure.shape)} tensor"
    if failure.op:
        what += f" ({failure.op})"
    if capture.script and capture.script.user_line:
        what += f" at {capture.script.user_line},"
    live = failure.in_use_bytes if failure.in_use_bytes is not None else device.peak_bytes
    return (
        f"{opening} In {during} it asked for {what} with {format_size(live)} live, of a pool that "
        f"can reach {format_size(device.limit_bytes)}."
    )


def _by_growth(growth: Growth, pool: int) -> str:
    text = f"The cause is a leak: {growth}, which fills the pool at {growth.fills(pool)}."
    if growth.of and (end := growth.peak_at(growth.of)) > pool:
        text += f" By its end it would need {format_size(end)} (assumed, at that rate)."
    return text


def _by_how_much(capture: Capture, pool: int) -> str:
    need, script = telling_device(capture).peak_bytes, capture.script
    least = "at least " if script and not script.needed_is_whole else ""
    needs = f"It needs {least}{format_size(need)}"
    if script:
        needs += where_it_peaks(script.needed_phases)
    if need <= pool:
        return f"{needs}, which the pool could hold: the cause is fragmentation."
    cause = "" if main_cause(capture) else ": the cause is size"
    more = format_size(need - pool)
    return f"{needs}, which is {more} more than the pool{cause}.{_of_batch(capture)}"


def _of_batch(capture: Capture) -> str:
    """A sentence, with a leading space, on what a smaller batch could save."""
    batch, size, cause = batch_of(capture), batch_bytes(capture), main_cause(capture)
    if cause and cause.id in BEYOND_THE_BATCH:
        return ""
    if batch == 1:
        return " The batch is 1 already."
    if not batch or size is None:
        return ""
    futile = "" if smaller_batch_may_fit(capture) else ", so no smaller batch would fit"
    return f" Of the need, {format_size(size)} depends on the batch{futile}."


def setup(capture: Capture) -> str:
    """What ran, in a line."""
    workload, model = capture.workload, capture.model
    parts = [f"{format_count(model.parameters)} parameters"] if model.parameters else []
    compiled = f"XLA compiled {capture.compiled}" if capture.compiled else "no XLA"
    if capture.script:
        known = [] if capture.script.ending == "killed" else [compiled]
        known += ["on JAX"] if capture.backend == "jax" else []
        known += [f"with {' '.join(capture.script.flags)}"] if capture.script.flags else []
        return ", ".join([*parts, *known, how_it_ended(capture.script)])
    if workload is None:
        return "Categories are guessed from op names, as tfmem did not record this trace."
    parts += [workload.task, workload.precision]
    if workload.mode != "load":
        batch = f"batch {workload.batch_size}"
        if model.takes_sequences:
            batch += f" x {workload.seq_length}"
        if len(capture.devices) > 1:
            batch += f" per card ({workload.batch_size * len(capture.devices)} in all)"
        parts.append(batch)
        if workload.mode == "generate" and not model.has_decoder:
            parts.append(f"{workload.prompt_length} of it the prompt")
        if model.has_decoder:
            parts.append(f"targets of {workload.target_length or workload.seq_length}")
    if workload.mode == "train" and not workload.lighter_optimizer:
        parts.append(workload.optimizer)
    if workload.mode != "load":
        parts.append(compiled)
    parts += workload.extras
    parts.append("pretrained weights" if workload.pretrained else "random weights")
    return ", ".join(parts)


def measured_on(versions: dict[str, str]) -> str:
    """The end of a report's line on what ran, as the versions can decide the answer."""
    named = [f"{_LIBRARIES[name]} {versions[name]}" for name in _LIBRARIES if name in versions]
    return f"; {', '.join(named)}" if named else ""


def caveats(capture: Capture, device: Device) -> list[str]:
    """What in the figures is assumed, inferred or unknown."""
    notes = []
    if device.kind == "simulated":
        least, most = (size // MIB for size in CONTEXT_RANGE_BYTES)
        notes.append(f"The context is assumed; real ones run from {least} to {most:,} MiB.")
        if device.constant_bytes and not device.refused_constants:
            notes.append(f"It takes in {format_mib(device.constant_bytes)} of XLA's constants.")
        if len(capture.devices) > 1:
            notes.append("NCCL's buffers, assumed too, are counted in it.")
    elif capture.is_foreign and device.kind == "gpu":
        notes.append("A trace records neither the context nor whether growth was on.")
    elif device.kind == "gpu" and device.process_read_from == "card":
        notes.append("NVML cannot see this process, so its use is the rise in the whole card's.")
    elif device.kind == "gpu" and device.process_bytes is None:
        notes.append("NVML cannot see this process or its card, so the context is unknown.")
    if capture.memory_policy == "growth":
        notes.append("The greedy pool is the allocator's limit; this run took only what it needed.")
    elif capture.memory_policy == "greedy":
        notes.append("For the figure under growth, run with --memory_policy=growth.")
    if capture.backend == "jax" and not capture.memory_limit_bytes:
        notes.append("JAX's pool is 75% of the card; XLA_CLIENT_MEM_FRACTION changes that.")
    if capture.workspace_assumed:
        notes.append("cuDNN's workspace is assumed to be 0, and a real one can add gigabytes.")
    if RECURRENT in capture.other_workspaces:
        notes.append(f"What {RECURRENT} keep and work in is assumed, from their sizes.")
    if ATTENTION in capture.other_workspaces:
        notes.append(f"The workspace of {ATTENTION} is assumed to be that of cuDNN 9.29.")
    if others := [name for name in capture.other_workspaces if name not in (RECURRENT, ATTENTION)]:
        notes.append(
            f"The workspace of {join_words(others)} is assumed to be about its input's size."
        )
    return notes


def stages(capture: Capture, device: Device) -> list[tuple[str, int | None]]:
    """Live memory at each point of the run that was reached."""
    rows: list[tuple[str, int | None]] = []
    for phase in device.phases:
        if not phase.completed:
            rows.append(
                (f"most before failing, in {_PHASES.get(phase.name, phase.name)}", phase.peak_bytes)
            )
        elif phase.name == "load":
            rows.append(("after load", phase.live_bytes))
            is_notable = (phase.peak_bytes or 0) > phase.live_bytes + max(
                phase.live_bytes / 20, 256 * MIB
            )
            if is_notable or phase.peak_bytes == device.peak_bytes or device.phase("quantizing"):
                rows.append(("peak while loading", phase.peak_bytes))
        elif phase.name == "quantizing":
            rows += [
                ("peak while quantizing", phase.peak_bytes),
                ("once quantized", phase.live_bytes),
            ]
        elif phase.name == "optimizer":
            rows.append(("with optimizer state", phase.live_bytes))
        else:
            rows.append((f"{phase.name} peak", phase.peak_bytes))
    return rows


def frozen_weights(capture: Capture) -> str | None:
    """Said where more is frozen than the statistics of batch normalisation."""
    model = capture.model
    if not model.frozen_bytes or model.frozen_bytes < (model.weight_bytes or 0) / 20:
        return None
    count = model.trainable_parameters  # which a capture of the first release lacks
    parameters = "" if count is None else f" ({format_count(count)} parameters)"
    return (
        f"Of the weights, {format_size(model.frozen_bytes)} are frozen and "
        f"{format_size(model.trainable_bytes)}{parameters} trainable. Only those "
        "have gradients and optimizer state."
    )


def op_order(capture: Capture) -> str:
    """What one run cannot tell of another, unless XLA has fixed the order of the step's ops."""
    if capture.is_foreign or capture.mode == "load" or capture.step_compiled:
        return ""
    return (
        "Independent ops run in no fixed order, and tfmem saw only this run's. Another order can "
        "raise the peak: by a few percent in a deep model, and by up to half in a small one."
    )


def paste_line(capture: Capture) -> tuple[str, str] | None:
    """Advice, and the line that follows it."""
    has_own = capture.script and capture.script.own_settings
    if capture.outcome != "ok" or capture.is_foreign or has_own or not capture.devices[0].phases:
        return None
    limit, device = capture.memory_limit_bytes, fullest_device(capture)
    if not limit and device.peak_bytes > (device.greedy_pool_bytes or math.inf) * MOSTLY_USED:
        return None  # as a pool that grew would come to the same size
    if capture.backend == "jax":
        line = 'import os; os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"'
        return "To stop the preallocation, put this above the imports:", line
    if limit and fullest_device(capture).kind != "cpu":
        return (
            "To grow only as far as this limit, put this first in your program:",
            f"import tfmem; tfmem.configure(memory_growth=True, memory_limit={limit // MIB})",
        )
    if capture.grows_by_default:
        return None
    return (
        "To stop the preallocation, put this first in your program:",
        "import tfmem; tfmem.configure(memory_growth=True)",
    )
