"""The same workloads on a physical card and on its simulated twin."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tfmem.api.diagnose import measure_all
from tfmem.api.run import measure_script
from tfmem.capture.records import Capture, Device
from tfmem.capture.soundness import flaws
from tfmem.device import nvml
from tfmem.errors import TfmemError, UsageError
from tfmem.files import write_whole
from tfmem.job.requests import make_jobs, make_target
from tfmem.job.source import Changes, Script
from tfmem.launch.progress import Progress
from tfmem.render.selfcheck_report import Pair
from tfmem.structs import encode
from tfmem.text import read_text
from tfmem.units import KIB, MIB

_SAMPLES = "tfmem.worker.models.samples"
_FLAG_ADVICE = re.compile(r" (?:Try|Lower|Use|Measure it with) --(?!timeout)[^.]*\.")

# Each is ALBERT-base unless it names a model, and fits in 3 GiB. The first is the quick check.
_WORKLOADS: dict[str, dict[str, Any]] = {
    "train, 2 layers": {"config_overrides": "num_hidden_layers=2"},
    "infer, 32 x 512": {"mode": "infer", "batch_size": 32, "seq_length": 512},
    "train": {"batch_size": 8},
    "train, mixed_float16": {"batch_size": 8, "precision": "mixed_float16"},
    "train, xla": {"batch_size": 8, "xla": True},
    "conv net": {"model": f"{_SAMPLES}:conv_net", "batch_size": 64},
    "conv net, xla": {"model": f"{_SAMPLES}:conv_net", "batch_size": 64, "xla": True},
    "LSTM": {"model": f"{_SAMPLES}:lstm", "batch_size": 64},
}


# By backend, each with its name in that backend's samples.py.
_SCRIPTS = {
    "jax": {"transformer": "transformer", "conv net": "conv_net", "generation": "generation"},
    "torch": {"transformer": "transformer", "conv net": "conv_net", "LSTM": "lstm"},
}
_LARGEST_READINGS = 256 * MIB

Reading = tuple[str, Capture]  # of a physical card, with its workload's name


class Selfcheck:
    def __init__(self, output_dir: Path, progress: Progress, timeout: float | None) -> None:
        self._running = output_dir, progress, timeout

    def read_card(self, backend: str, quick: bool) -> Iterator[Reading]:
        if not nvml.card_count():
            raise TfmemError(
                "selfcheck compares a physical GPU with the simulated card, and "
                f"{nvml.why_no_cards()}. Run it on a machine with a card, or check a figure here "
                "with `tfmem diagnose --device=cpu`."
            )
        for name in list(_SCRIPTS.get(backend) or _WORKLOADS)[: 1 if quick else None]:
            yield name, self._measure(name, backend, {"device": "gpu"})

    def beside_twin(self, name: str, physical: Capture) -> Pair:
        twin = self._measure(name, physical.backend, _twin_of(physical.devices[0]))
        return Pair(name, physical, twin)

    def _measure(self, name: str, backend: str, target: dict[str, Any]) -> Capture:
        try:
            if backend in _SCRIPTS:
                script = Script(
                    command=[f"tfmem.worker.backends.{backend}.samples", _SCRIPTS[backend][name]],
                    is_module=True,
                    stdout_to_stderr=True,
                    changes=Changes(backend=backend),
                )
                capture = measure_script(script, make_target(target), *self._running).capture
                if capture.script and capture.script.error and not capture.failure:
                    raise TfmemError(f"The {name} failed with {capture.script.error}.")
                return capture
            options = {"model": "albert-base-v2", **_WORKLOADS[name], **target}
            jobs = make_jobs(options.pop("model"), options)
            return measure_all(jobs, *self._running, cache=False)[0].capture
        except TfmemError as error:  # whose advice is for commands that have those flags
            cause = _FLAG_ADVICE.sub("", str(error))
            raise TfmemError(f"{cause} `tfmem status` shows who holds the card.") from None


def save_readings(readings: list[Reading], path: Path) -> None:
    write_whole(path, encode(readings))


def load_readings(path: Path) -> list[Reading]:
    text = read_text(path, "file of readings", _LARGEST_READINGS)
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        readings = msgspec.json.decode(text, type=list[Reading])
        if readings and all(_is_sound(*each) for each in readings):
            return readings
    raise UsageError(
        f"{path} is damaged, or is not from `tfmem selfcheck --save=FILE`. Save it again."
    )


def _is_sound(name: str, capture: Capture) -> bool:
    known = _SCRIPTS.get(capture.backend) or _WORKLOADS
    return name in known and not any(flaws(capture, msgspec.to_builtins(capture)))


def _twin_of(card: Device) -> dict[str, Any]:
    """The options that simulate a card. The context stays assumed, so that its error shows too."""
    if card.total_bytes is None or card.capability is None:
        raise TfmemError(f"CUDA does not tell the size of {card.name}, so it has no twin.")
    major, minor = card.capability
    return {
        "device": "simulated",
        "card": f"{card.total_bytes // KIB}KiB@{major}.{minor}",
        "held_by_others": f"{card.others_bytes}B" if card.others_bytes else None,
    }
