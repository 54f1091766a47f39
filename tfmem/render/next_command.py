"""What to do after reading a report: a command to run, or a line to paste."""

import shlex

from msgspec import structs

from tfmem.analysis.batch_share import smaller_batch_may_fit
from tfmem.analysis.cause_findings import BEYOND_THE_BATCH
from tfmem.analysis.finding import Finding
from tfmem.analysis.groups import fullest_device
from tfmem.analysis.verdict import growth_to_blame, verdict_of
from tfmem.capture.records import Capture, Device
from tfmem.capture.scripts import ScriptFacts
from tfmem.capture.verdicts import UNSURE
from tfmem.capture.workload import Workload
from tfmem.job.source import spell_flag
from tfmem.render.blocks import Block
from tfmem.render.wording import paste_line
from tfmem.units import MIB


def next_step(capture: Capture, cause: Finding | None) -> list[Block]:
    """One thing to run or to paste. `cause` is the finding that explains the peak, if any does."""
    device, verdict = fullest_device(capture), verdict_of(capture)
    if capture.is_foreign or verdict.has("script_failed"):
        return []
    again, plan = _commands(capture, device)
    is_short = verdict.has(*UNSURE, "swaps_to_host") or verdict.does_not_fit
    if verdict.has("no_room_for_constants"):  # whose reason has the fix
        return _step("To check your fix:", again)
    if not is_short or device.kind == "cpu":
        if cause and capture.script:
            return _step("To check that fix once you have made it:", again)
        advice = paste_line(capture)
        return [Block("heading", advice[0]), Block("code", advice[1])] if advice else []
    if growth_to_blame(capture) or (cause and cause.id in BEYOND_THE_BATCH):
        return _step("A smaller batch will not cure that. To check your fix:", again)
    twin = _step("To see how much it needs, and on which lines, on a simulated twin:", again)
    heading = "To find the largest batch that fits, and what would make this one fit:"
    if verdict.is_unknown:
        heading = "To find a batch that is sure to fit, and what would make this one so:"
    elif not smaller_batch_may_fit(capture):
        heading = "To find what would make it fit:"
    return [*(twin if device.kind == "gpu" else []), *_step(heading, plan)]


def _step(heading: str, words: list[str]) -> list[Block]:
    return [Block("heading", heading), Block("code", f"tfmem {shlex.join(words)}")]


def _commands(capture: Capture, device: Device) -> tuple[list[str], list[str]]:
    """The words that measure it again, a physical card on its twin, and those that plan for it."""
    card = device.name
    if device.kind == "gpu" and device.total_bytes and device.capability:
        card = f"{device.total_bytes // MIB}MiB@{device.capability[0]}.{device.capability[1]}"
    flags = ["--device=cpu" if device.kind == "cpu" else f"--card={card}"]
    flags += [f"--gpus={len(capture.devices)}"] if capture.devices[1:] else []
    flags += [f"--python={capture.python}"] if capture.python else []
    if capture.memory_limit_bytes:
        flags.append(f"--memory_limit={capture.memory_limit_bytes // MIB}")
    if capture.script:
        again = ["run", *flags, *capture.script.flags, *_script(capture.script)]
        return again, ["plan", *flags, *_script_with_batch(capture.script)]
    assert capture.workload
    flags += _workload(capture.workload)
    return ["diagnose", *flags], ["plan", "--remedies", *flags]


def _script(script: ScriptFacts) -> list[str]:
    return ["-m", *script.command] if script.is_module else script.command


def _script_with_batch(script: ScriptFacts) -> list[str]:
    """The script's command, with {batch} for the one argument, if any, that is its batch size."""
    words, size = _script(script), str(script.batch_size)
    own = [flag for flag in script.flags if not flag.startswith("--batch_size")]
    places = [index for index, word in enumerate(words) if word.rpartition("=")[2] == size]
    if len(places) == 1:
        [place] = places
        words = [*words[:place], words[place].removesuffix(size) + "{batch}", *words[place + 1 :]]
    wanted = [f"--batch_size={size}"] if script.batch_size else []
    return ["--remedies", *wanted, *own, *words]


def _workload(workload: Workload) -> list[str]:
    plain, flags = Workload(model=""), []
    for name, value in structs.asdict(workload).items():
        is_default = value == getattr(plain, name) and name != "batch_size"
        if name == "xla" and workload.as_compiled and name not in workload.as_compiled:
            flags.append(spell_flag(name, value))
            continue
        if is_default or name in ("as_compiled", *workload.as_compiled):
            continue
        if isinstance(value, dict):
            value = ",".join(f"{key}={each}" for key, each in value.items())
        elif isinstance(value, tuple):
            value = ",".join(map(str, value))
        flags.append(spell_flag(name, value))
    return flags
