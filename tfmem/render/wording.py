"""The sentences of a memory report."""

import math

from tfmem.analysis.autotuning import most_with_guess, scratch_of
from tfmem.analysis.groups import fullest_device, room_of, telling_device
from tfmem.analysis.pool_findings import MOSTLY_USED
from tfmem.analysis.verdict import is_need_whole, verdict_of
from tfmem.capture.records import Capture, Device
from tfmem.capture.scripts import ScriptPhase
from tfmem.capture.verdicts import Verdict
from tfmem.device.cards import CONTEXT_RANGE_BYTES
from tfmem.render.script_wording import how_it_ended
from tfmem.simulator.environment import ATTENTION, RECURRENT
from tfmem.text import join_words
from tfmem.units import MIB, format_count, format_mib, format_size

SOURCES = {"gpu": "measured", "simulated": "simulated", "cpu": "measured on the CPU"}
_LIBRARIES = {
    "tensorflow": "TensorFlow",
    "jax": "JAX",
    "torch": "PyTorch",
    "keras": "Keras",
    "tf-keras": "tf-keras",
    "keras-hub": "KerasHub",
    "transformers": "transformers",
}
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
    if spread.high <= most_with_guess(spread.low, capture.guessed_workspace):
        return f"{text} (assumed, for the workspace of cuFFT, cuSOLVER or cuSPARSE)."
    if spread.cudnn_version:
        return f"{text}, as timing picks among the engines of cuDNN {spread.cudnn_version}."
    return f"{text} ({'simulated' if spread.trials else 'assumed, for the order of ops'})."


def need(capture: Capture) -> str:
    """The peak that it had or was heading for, with what qualifies it."""
    script, size = capture.script, format_size(telling_device(capture).peak_bytes)
    verdict, growth = verdict_of(capture), script and script.growth
    if not is_need_whole(capture):
        return f"{'over' if verdict.does_not_fit else 'at least'} {size}"
    if growth and growth.carried_bytes and not growth.is_slight:
        return f"{size} (assumed, at the rate at which it grows)"
    return size


def where_it_peaks(capture: Capture) -> str:
    """As in "in fit at train.py, line 9", or nothing if that is not known."""
    if capture.script:
        top = max(capture.script.telling_phases, key=lambda each: each.peak_bytes, default=None)
        return f"in {top.name}" if top and top.where else ""
    device = telling_device(capture)
    highest = [each.name for each in device.phases if each.peak_bytes == device.peak_bytes]
    return f"in {_PHASES[highest[0]]}" if highest and highest[0] in _PHASES else ""


def where_it_runs_out(capture: Capture) -> ScriptPhase | None:
    """The first phase of a script that needs more than there is, or else its highest."""
    phases = capture.script.needed_phases if capture.script else []
    room = room_of(capture) or 0
    over = (each for each in phases if each.where and each.peak_bytes > room)
    return next(over, None) or max(phases, key=lambda each: each.peak_bytes, default=None)


def failure(capture: Capture, names_op: bool) -> str:
    """What was being asked for when it failed."""
    failed, device = capture.failure, fullest_device(capture)
    if not failed:
        return ""
    during = _PHASES.get(failed.phase, failed.phase)
    if verdict_of(capture).has("too_large_for_an_op"):
        error = capture.script and capture.script.error
        at = f" at {error.where}" if error and error.where else ""
        return f"It is too large for an op in {during}{at}, on any card: {failed.message}"
    what = format_size(failed.requested_bytes) if failed.requested_bytes else "more"
    if failed.shape is not None:
        what += f" for a {failed.dtype or ''}{list(failed.shape)} tensor"
    if names_op and failed.op and not failed.op.startswith("__inference"):
        what += f" ({failed.op})"
    if capture.script and capture.script.user_line:
        what += f" at {capture.script.user_line},"
    live = failed.in_use_bytes if failed.in_use_bytes is not None else device.peak_bytes
    return (
        f"In {during} it asked for {what} with {format_size(live)} live, of a pool that can reach "
        f"{format_size(device.limit_bytes)}."
    )


def setup(capture: Capture) -> str:
    """What ran, in a line."""
    workload, model = capture.workload, capture.model
    parts = [f"{format_count(model.parameters)} parameters"] if model.parameters else []
    compiled = f"XLA compiled {capture.compiled}" if capture.compiled else "no XLA"
    if capture.backend == "torch":
        compiled = "with torch.compile" if capture.compiled else "eager"
        ranks = capture.devices[0].ranks
        parts += [f"measured as rank 0 of {ranks} on a fake process group"] if ranks > 1 else []
    if capture.script:
        known = [] if capture.script.ending == "killed" else [compiled]
        known += ["on JAX"] if capture.backend == "jax" else []
        known += [f"with {' '.join(capture.script.flags)}"] if capture.script.flags else []
        ending = how_it_ended(capture.script, capture.outcome == "out_of_memory")
        return ", ".join([*parts, *known, ending])
    if workload is None:
        return "Categories are guessed from op names, as tfmem did not record this trace."
    parts += [workload.task, workload.precision]
    if workload.mode != "load":
        batch = f"batch {workload.batch_size}"
        if model.takes_sequences:
            batch += f" x {workload.seq_length}"
        if (replicas := workload.replicas(len(capture.devices))) > 1:
            batch += f" per card ({workload.batch_size * replicas} in all)"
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
    if capture.backend == "torch":
        notes.append('PyTorch calls the pool "reserved" and the live tensors "allocated".')
        if (pinned := device.pinned_pool_bytes) is not None:
            gaps = format_mib(max(pinned - device.peak_bytes, 0))
            notes.append(
                f"Of the idle pool, {gaps} is fragmentation, and the rest can be released."
            )
    elif capture.memory_policy == "growth":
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
    is_ordered = capture.step_compiled or capture.backend == "torch"
    if capture.is_foreign or capture.mode == "load" or is_ordered:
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
    if capture.backend == "torch":  # which preallocates nothing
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
