"""The command to run after running out of memory."""

import shlex

from msgspec import structs

from tfmem.analysis.batch_share import smaller_batch_may_fit
from tfmem.analysis.cause_findings import BEYOND_THE_BATCH
from tfmem.analysis.findings import main_cause
from tfmem.analysis.groups import fullest_device
from tfmem.analysis.verdict import growth_to_blame, verdict_of
from tfmem.capture.records import Capture
from tfmem.capture.scripts import ScriptFacts
from tfmem.capture.workload import Workload
from tfmem.job.source import spell_flag
from tfmem.render.blocks import Block
from tfmem.units import MIB


def next_command(capture: Capture) -> list[Block]:
    device = fullest_device(capture)
    verdict, cause = verdict_of(capture), main_cause(capture)
    if not verdict.has("out_of_memory", "xla_scratch") or device.kind == "cpu":
        return []
    if growth_to_blame(capture) or (cause and cause.id in BEYOND_THE_BATCH):
        return []
    card = device.name
    if device.kind == "gpu" and device.total_bytes and device.capability:
        card = f"{device.total_bytes // MIB}MiB@{device.capability[0]}.{device.capability[1]}"
    flags = [f"--card={card}"]
    flags += [f"--gpus={len(capture.devices)}"] if capture.devices[1:] else []
    flags += [f"--python={capture.python}"] if capture.python else []
    if capture.memory_limit_bytes:
        flags.append(f"--memory_limit={capture.memory_limit_bytes // MIB}")
    if capture.script:
        again = ["run", *flags, *capture.script.flags, *_script(capture.script)]
        plan = ["plan", *flags, *_script_with_batch(capture.script)]
    else:
        assert capture.workload
        again = ["diagnose", *flags, *_workload(capture.workload)]
        plan = ["plan", "--remedies", *again[1:]]
    blocks = []
    if device.kind == "gpu":
        heading = "To see how much it needs, and on which lines, on this card's simulated twin:"
        blocks += [Block("heading", heading), Block("code", f"tfmem {shlex.join(again)}")]
    heading = "To find the largest batch that fits, and what would make this one fit:"
    if verdict.is_unknown:
        heading = "To find a batch that is sure to fit, and what would make this one so:"
    elif not smaller_batch_may_fit(capture):
        heading = "To find what would make it fit:"
    return [*blocks, Block("heading", heading), Block("code", f"tfmem {shlex.join(plan)}")]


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
