"""What a report says of a user's script beside its memory."""

from collections.abc import Iterator

from tfmem.analysis.verdict import how_to_compute
from tfmem.capture.records import Capture
from tfmem.capture.scripts import ScriptFacts, ScriptPhase
from tfmem.text import join_words, plural
from tfmem.units import format_mib

_SHOWN = 6


def how_it_ended(script: ScriptFacts, ran_out: bool) -> str:
    steps = plural(script.steps, "training step")
    if ran_out and script.ending == "error":
        return f"ran out of memory after {steps}"
    shortened = " in shortened loops" if any(each.shortened for each in script.phases) else ""
    return {
        "finished": f"ran to its end, with {steps}{shortened}",
        "steps": f"stopped after {steps}",
        "error": f"failed with status {script.exit_status} after {steps}",
        "interrupted": f"interrupted after {steps}",
        "killed": f"killed or cut short after {steps}, so only its samples are left",
    }[script.ending]


def phase_rows(
    phases: list[ScriptPhase], most: int | None, failing: ScriptPhase | None
) -> list[list[str]]:
    """The table of phases, in their order. Beyond `most`, those with low peaks are left out."""
    highest = sorted(phases, key=lambda each: -each.peak_bytes)[:most]
    rows = [["phase", "where", "steps", "peak"]]
    for phase in (each for each in phases if any(each is high for high in highest)):
        steps = f"{phase.steps:,}{' (shortened)' if phase.shortened else ''}" if phase.where else ""
        where = phase.where or "between the others"
        kind = f"{phase.kind} (runs out)" if phase is failing else phase.kind
        rows.append([kind, where, steps, format_mib(phase.peak_bytes)])
    if left_out := len(phases) - len(highest):
        rows.append([f"{left_out:,} more", "with lower peaks", "", ""])
    return rows


def _some(names: list[str], count: int) -> str:
    more = [f"{count - _SHOWN:,} more"] if count > _SHOWN else []
    return join_words(names[:_SHOWN] + more)


def forced_branches(script: ScriptFacts) -> Iterator[str]:
    if script.forced_branches:
        lines = _some(script.forced_branches, len(script.forced_branches))
        yield (
            f"A branch that rests on a result, the time or chance was taken once, to see what it "
            f"needs (at {lines}). A real run may never take it."
        )


def script_notes(capture: Capture) -> list[str]:
    script, notes = capture.script, list[str]()
    if script is None:
        return []
    if script.own_settings:
        notes.append(
            f"The script's own device settings were kept: {join_words(script.own_settings)}."
        )
    if script.allocator and capture.backend == "jax":
        notes.append(
            f"The script asks for XLA_PYTHON_CLIENT_ALLOCATOR={script.allocator}, and was measured "
            "under the BFC allocator. Its arrays are the same; the pool and the slack are BFC's."
        )
    elif script.allocator and capture.backend == "torch":
        is_simulated = capture.devices[0].kind == "simulated"
        how = "was measured under PyTorch's own" if is_simulated else "so tells only its peak"
        notes.append(f"The script asks for the allocator {script.allocator}, and {how}.")
    elif script.allocator:
        notes.append(_other_allocator(script.allocator, capture.devices[0].kind == "simulated"))
    if script.skipped_lines:
        lines = _some(script.skipped_lines, len(script.skipped_lines))
        notes.append(f"These lines would install things, and were skipped: {lines}.")
    if script.unconfined:
        notes.append(
            "This kernel has no Landlock, so the writes of a program that goes round the C "
            "library, such as a static one, were not held back."
        )
    if script.held_back:
        notes.append(
            "A simulated run's output is garbage, so changes to these were held back: "
            f"{_some(script.held_back, script.held_back_count)}."
        )
    notes += forced_branches(script)
    if script.invented_reads:
        lines = _some(script.invented_reads, len(script.invented_reads))
        notes.append(
            f"Numbers that the script took from the card were never computed (at {lines}). If "
            f"it chose a size or a branch by them, check {how_to_compute(capture.backend)}."
        )
    return notes


def _other_allocator(name: str, simulated: bool) -> str:
    if simulated:
        return (
            f"The script asks for TF_GPU_ALLOCATOR={name}, which cannot be simulated, and was "
            "measured under the BFC allocator. Its tensors are the same; the pool, the slack and "
            "any fragmentation are BFC's."
        )
    return (
        f"Under TF_GPU_ALLOCATOR={name} TensorFlow tells only the peak, and not the pool or what "
        "the peak is made of. Unset it to see those."
    )
