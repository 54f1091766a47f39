"""The one place that decides whether a workload fits. `fits` has to be earned."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfmem.analysis.autotuning import Scratch, most_with_guess, scratch_of
from tfmem.analysis.groups import telling_device
from tfmem.capture.layout import LOG_FILE
from tfmem.capture.records import Capture, Device, FailedHook, Outcome
from tfmem.capture.scripts import Growth, ScriptFacts
from tfmem.capture.verdicts import Reason, Verdict
from tfmem.capture.workload import FRAMEWORKS
from tfmem.device.cards import ASSUMED_CONTEXT_BYTES, Card, dtype_advice, sold_as
from tfmem.text import join_words, plural
from tfmem.units import GIB, MIB, format_mib, format_share, format_size

_MOST_NAMED = 3
_SAME_END = 0.05  # between where growth was forecast to end and where it was run to
_MOST_SLACK = 128 * MIB  # the BFC allocator splits a free chunk only if this much would be left
_SWAPS = "it got through only by swapping to the host, and that fails in some runs"


class Evidence(NamedTuple):
    """All that the verdict rests on. A capture gives it, and so does a search's trial."""

    misfit: Outcome = "ok"  # "failed" is too large for an op
    peak: int = 0
    room: int | None = None  # the most that the pool can reach
    scratch: Scratch | None = None
    script: ScriptFacts | None = None
    uncomputed: Sequence[str] = ()  # where such a value decided a shape or a branch
    failed_hooks: Sequence[FailedHook] = ()
    swaps: bool = False
    need: int | None = None  # with no bound on the pool, if that was measured
    is_simulated: bool = False
    asked_card: str | None = None  # for which the CPU stood in
    is_foreign: bool = False
    card: str = ""  # the simulated one's name
    is_limited: bool = False  # its pool, by the user
    refused_constants: int = 0  # the bytes of all of XLA's, if some found no room
    guessed_workspace: int = 0  # the largest of cuFFT, cuSOLVER and cuSPARSE
    backend: str = "tensorflow"
    context_margin: int = 0  # what a larger context than the assumed one could take of the pool
    reach: int = 0  # of the BFC allocator's pool, with the gaps between its tensors

    @property
    def most_needed(self) -> int:
        return self.scratch.most_needed if self.scratch else self.peak

    @property
    def needed_with_gaps(self) -> int:
        return max(self.most_needed, min(self.reach, self.room or 0))

    @property
    def needed_with_any_context(self) -> int:
        """In a smaller pool, one tensor can be handed all that is left, and the next one fails."""
        has_slack = self.context_margin and self.backend != "torch"
        slack = min(self.most_needed, _MOST_SLACK) if has_slack else 0
        return self.needed_with_gaps + self.context_margin + slack


def judge(evidence: Evidence) -> Verdict:
    if misfits := tuple(_misfits(evidence)):
        return Verdict("does_not_fit", misfits)
    doubts = (*_doubts_of_script(evidence), *_doubts(evidence), *_doubts_of_card(evidence))
    return Verdict("unknown" if doubts else "fits", doubts)


def verdict_of(capture: Capture) -> Verdict:
    return judge(evidence_of(capture))


def is_need_whole(capture: Capture) -> bool:
    """Whether its peak, or after an OOM the one that it was heading for, is all that it needs."""
    verdict, script = verdict_of(capture), capture.script
    if not any(device.needed for device in capture.devices):
        return not (verdict.does_not_fit or verdict.gaps)
    if script is None:
        return True
    growth, need = script.growth, telling_device(capture).peak_bytes
    grows_on = growth and growth.of and growth.peak_at(growth.of) > need * (1 + _SAME_END)
    return script.needed_is_whole and not grows_on


def growth_to_blame(capture: Capture) -> Growth | None:
    """The growth that filled the pool, for which a smaller batch is no cure."""
    growth, room = capture.script and capture.script.growth, evidence_of(capture).room
    return growth if growth and room and growth.has_filled(room) else None


def uncollected(script: ScriptFacts) -> tuple[int, str, str]:
    """What Python's collector could add to a real run's peak, with the main cause and its fix."""
    in_loop, early = script.garbage.most_bytes if script.garbage else 0, script.freed_early_bytes
    if script.garbage and in_loop >= early:
        fix = "Call `gc.collect()` in that loop, or break the reference cycle."
        return in_loop + early, str(script.garbage), fix
    cause = "what it has dropped stays on the card until Python's garbage collector runs"
    return in_loop + early, cause, "Call `gc.collect()` after dropping a model or its tensors."


def evidence_of(capture: Capture) -> Evidence:
    def share_of_pool(device: Device) -> float:
        scratch = scratch_of(capture, device)
        return (scratch.most_needed if scratch else device.peak_bytes) / (device.limit_bytes or 1)

    devices = capture.devices
    device = max(devices, key=share_of_pool)
    return Evidence(
        misfit=capture.outcome if capture.failure or not capture.script else "ok",
        peak=device.peak_bytes,
        room=device.limit_bytes,
        scratch=scratch_of(capture, device),
        script=capture.script,
        uncomputed=capture.invented_ops,
        failed_hooks=capture.failed_hooks,
        swaps=capture.outcome == "ok" and any(each.swaps_to_host for each in capture.devices),
        need=device.needed.peak_bytes if device.needed else None,
        is_simulated=device.kind == "simulated",
        asked_card=capture.asked_card,
        is_foreign=capture.is_foreign,
        card=device.name if device.kind == "simulated" else "",
        is_limited=bool(capture.memory_limit_bytes),
        refused_constants=max((d.constant_bytes or 0) * d.refused_constants for d in devices),
        guessed_workspace=capture.guessed_workspace,
        backend=capture.backend,
        context_margin=device.context_margin,
        reach=max(each.reach_bytes or 0 for each in devices),
    )


def _misfits(evidence: Evidence) -> Iterator[Reason]:
    script, room = evidence.script, evidence.room
    growth = script.growth if script and room else None
    if evidence.refused_constants:
        yield Reason(
            "no_room_for_constants",
            f"XLA's constants take {format_size(evidence.refused_constants)} outside the pool, "
            "which is more than the pool has left of the card",
            "Pass a large array to the compiled function as an argument, where it now closes over "
            "it, or leave it room with --memory_limit.",
        )
    elif script and (caught := script.failed_allocations):
        times = "" if caught == 1 or script.lost_steps else f" {caught:,} times"
        yield Reason("out_of_memory", f"it ran out of memory{times} and went on{_cost(script)}")
    elif evidence.misfit == "out_of_memory":
        yield Reason("out_of_memory", f"it ran out of memory{_when(growth, room or 0)}")
    elif growth and room and growth.of and growth.peak_bytes + growth.unheld_bytes > room:
        yield Reason(
            "will_run_out",
            f"{growth}, and at this rate it runs out at {growth.fills(room)}",
            "Stop the growth. If it levels off before then, raise --timeout to see that it does.",
        )
    if evidence.swaps and room and (evidence.need or 0) > room:
        yield Reason("swaps_to_host", _SWAPS, "Lower the batch size.")
    if evidence.misfit == "failed":
        yield Reason("too_large_for_an_op", "it is too large for an op, on any card")


def _when(growth: Growth | None, room: int) -> str:
    if not growth or growth.is_slight:
        return ""
    if growth.carried_bytes:
        return f", and at the rate at which it grows it does so by {growth.fills(room)}"
    return f" at {growth.fills(0)}"


def _cost(script: ScriptFacts) -> str:
    if script.lost_steps is None:
        return ""
    if script.lost_steps:
        lost, tried = script.lost_of_run
        share = f" ({format_share(lost, tried)} of the batches)" if 0 < lost < tried else ""
        return f", which cost it {plural(script.lost_steps, 'step')}{share}"
    return ", and lost no step, as each was done in another way"


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return join_words([*names[:_MOST_NAMED], *([f"{more} more"] if more > 0 else [])])


def unmeasured_children(count: int) -> Reason:
    children = "a child process" if count == 1 else f"{count:,} child processes"
    return Reason(
        "unmeasured_process",
        f"{children} used the card and went unmeasured",
        "Call the child's function directly, or give its script to `tfmem run`.",
    )


def how_to_compute(backend: str) -> str:
    """Only TensorFlow counts memory on the CPU."""
    return "with --device=cpu" if backend == "tensorflow" else "on a physical card"


def uncomputed_values(places: Sequence[str], backend: str) -> Reason:
    return Reason(
        "uncomputed_values",
        f"a shape or a branch at {_some(places)} depends on values that the simulated card does "
        "not compute",
        "Use --device=cpu, which does."
        if backend == "tensorflow"
        else "Only a run on a physical card computes them.",
    )


def _ending(script: ScriptFacts, is_simulated: bool, how: str) -> Iterator[Reason]:
    steps = plural(script.steps, "training step")
    if script.ending == "error":
        error = script.error or f"status {script.exit_status}"
        advice = "Put that right, and run it again."
        was_altered = script.invented_reads or any(each.shortened for each in script.phases)
        if lack := dtype_advice(script.error):
            advice = f"This card {lack}"
        elif is_simulated and "the simulated card does not model" in str(error):
            advice = (
                f"That is a gap in tfmem, and no fault of the script's. Report it, or check {how}."
            )
        elif is_simulated and was_altered:
            advice = (
                "If it does not fail under plain Python, it wanted a real result or a step that "
                f"was skipped, so check {how}."
            )
        yield Reason("script_failed", f"it failed with {error}", advice)
    elif script.ending in ("interrupted", "killed"):
        yield Reason("ended_early", f"it was {script.ending} after {steps}", "Run it to its end.")
    if not script.not_reached and script.ending != "steps":
        return
    missed = _some(script.not_reached) or f"the rest of the script after {steps}"
    # The first release named nothing that it missed, and only --steps or its default stopped it.
    if script.ending == "steps" and (script.steps_asked or not script.not_reached):
        advice = "Leave out --steps to measure all of it."
        yield Reason("steps_asked", f"tfmem did not reach {missed}", advice)
    else:
        advice = f"Give a long loop fewer iterations or raise --timeout, or check {how}."
        yield Reason("not_reached", f"tfmem did not reach {missed}", advice if is_simulated else "")


def _doubts_of_script(evidence: Evidence) -> Iterator[Reason]:
    if (script := evidence.script) is None:
        return
    yield from _ending(script, evidence.is_simulated, how_to_compute(evidence.backend))
    if count := script.unmeasured_processes:
        yield unmeasured_children(count)
    if script.tensorflow_is_greedy:
        yield Reason(
            "tensorflow_takes_card",
            "TensorFlow would take all that is free of the card, so "
            f"{FRAMEWORKS[evidence.backend]} may need more than is left",
            'After importing TensorFlow, add `tf.config.set_visible_devices([], "GPU")`.',
        )
    if phase := next((each for each in script.phases if each.batches_seen), None):
        seen = plural(phase.batches_seen or 0, "batch", "es")
        yield Reason(
            "batches_unseen",
            f"shapes can vary in {phase.name} and only {seen} were seen",
            "Raise --timeout to look at more, or pad the batches to one shape.",
        )
    rates = [leak.bytes_per_step for leak in script.leaks if leak.where == "device"]
    growth = script.growth
    if growth and evidence.room and growth.unheld_bytes:
        if evidence.peak + 2 * growth.unheld_bytes > evidence.room:  # as joining it takes as much
            end = "may not fit by its end" if growth.of else "has no end that tfmem can see"
            yield Reason(
                "memory_grows",
                f"{growth}, which {end}",
                "Stop the growth, or raise --timeout to run more of the loop.",
            )
    elif rates and not script.carries_growth and any(each.shortened for each in script.phases):
        yield Reason(
            "memory_grows",
            f"its memory grew by {format_size(rates[0])} a step and its loops were shortened",
            "Stop the growth, or run every step by giving --steps a number beyond the last.",
        )
    waiting, cause, fix = uncollected(script)
    if evidence.room and 0 <= evidence.room - evidence.most_needed < waiting:
        text = f"{cause}, and up to {format_size(waiting)} (assumed) could be waiting"
        yield Reason("uncollected", text, fix)
    if evidence.room and evidence.peak * script.calls_at_once > evidence.room >= evidence.peak:
        yield Reason(
            "threads_overlap",
            f"{script.calls_at_once} threads ran Keras at once, and their peaks may coincide",
            "Have them take turns.",
        )


def _doubts_of_card(evidence: Evidence) -> Iterator[Reason]:
    """A real card has up to 3 GiB less than the size on its box."""
    need = evidence.most_needed

    def is_too_small(card: Card) -> bool:
        if evidence.is_limited:
            return need > card.total_bytes - card.reserve_bytes - ASSUMED_CONTEXT_BYTES
        return need + (card.gigabytes or 0) * GIB - card.total_bytes > (evidence.room or 0)

    if evidence.room and (cards := list(filter(is_too_small, sold_as(evidence.card)))):
        sizes = [f"{card.name} has {format_mib(card.total_bytes)}" for card in cards]
        yield Reason(
            "card_size",
            f"real cards that are sold as {cards[0].gigabytes} GB have less than that, and it may "
            f"not fit on them ({', '.join(sizes[:_MOST_NAMED])})",
            "Name your card with --card, or give its exact size in MiB.",
        )


def _doubt_of_context(evidence: Evidence) -> Iterator[Reason]:
    room, need, margin = evidence.room, evidence.needed_with_gaps, evidence.context_margin
    if not (room and need <= room < evidence.needed_with_any_context):
        return
    left, is_on_torch = room - need, evidence.backend == "torch"
    gaps = " once its gaps are counted" * (is_on_torch or need > evidence.most_needed)
    slack = ", after which the allocator may give all the rest to one tensor" * (left >= margin)
    pool = "what PyTorch reserves" if is_on_torch else "the pool"
    yield Reason(
        "context_size",
        f"that leaves {format_size(left)}{gaps}, and a real "
        f"CUDA context can take {format_size(margin)} more than the assumed one{slack}",
        f"Give your card's with --context_size: nvidia-smi's figure less {pool}.",
    )


def _doubts(evidence: Evidence) -> Iterator[Reason]:
    for hook in evidence.failed_hooks:
        yield Reason(
            "hook_failed",
            f"tfmem's own hook `{hook.name}` failed ({hook.error}) and was turned off",
            f"That is a fault in tfmem: please report it, with the capture's {LOG_FILE}.",
        )
    if evidence.uncomputed:
        yield uncomputed_values(evidence.uncomputed, evidence.backend)
    if (scratch := evidence.scratch) and evidence.room and scratch.most_needed > evidence.room:
        most = format_size(scratch.most_needed) + (" (assumed)" if scratch.is_assumed else "")
        yield Reason(
            "xla_scratch",
            f"it may not fit with the algorithms that XLA finds fastest, which could take it to "
            f"{most} in a pool of {format_size(evidence.room)}",
            "The extra [cudnn] gives their real sizes."
            if scratch.is_assumed
            else "`tfmem plan` gives a batch that fits whichever they are.",
        )
    else:
        yield from _doubt_of_context(evidence)
    guessed = most_with_guess(evidence.peak, evidence.guessed_workspace)
    if evidence.guessed_workspace and evidence.room and guessed > evidence.room:
        yield Reason(
            "guessed_workspace",
            "tfmem can only guess the workspace of its Fourier transforms, factorisations or "
            f"sparse ops, which could take it to {format_size(guessed)} (assumed) in "
            f"a pool of {format_size(evidence.room)}",
            "Only a run on the card can tell. A smaller batch leaves room for it.",
        )
    if evidence.swaps:
        yield Reason("swaps_to_host", _SWAPS, "Lower the batch size.")
    if evidence.asked_card:
        yield Reason(
            "other_device",
            f"the CPU cannot say what fits on a {evidence.asked_card}",
            "Add --device=simulated to see why that card could not be simulated.",
        )
    if evidence.is_foreign:
        yield Reason(
            "foreign_trace",
            "a trace shows only the steps that were profiled, and no allocation that failed",
            "Give the script to `tfmem run`.",
        )
