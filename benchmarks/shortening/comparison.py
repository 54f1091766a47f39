"""One script's answer from `tfmem run`, beside that of the oracle, which runs every step."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.shortening.grammar import LIMIT_MIB, Script
from tfmem.units import MIB

_LIMIT = LIMIT_MIB * MIB
_CARD, _UNDER_THE_LIMIT = "--card=t4", f"--memory_limit={_LIMIT}B"
_MARGIN, _TOLERANCE = 1.4, 0.02
_WHOLE = (_CARD, "--steps=1000000")
# The module `values` of the oracle's two runs: one on the CPU, and one on the simulated card.
_RECORD = """\
file = open("../values.txt", "w", buffering=1)

def known(read):
    print(value := int(read()), file=file)
    return value
"""
_REPLAY = """\
file = open("../values.txt")

def known(read):
    return int(next(file))
"""


class OracleError(Exception):
    """The script cannot be judged, which is a fault of the grammar's or of `run --steps`."""


class Peak(NamedTuple):
    bytes: int
    requested: int  # without the allocator's slack, which depends on all that came before


def is_near(one: int, other: int) -> bool:
    return abs(one / other - 1) <= _TOLERANCE


class Comparison(NamedTuple):
    script: Script
    needed: Peak | None  # on the simulated card, or None if the oracle ran out of memory
    needed_on_cpu: Peak | None  # for a script that fits and rests on computed values
    verdict: str
    peak: Peak | None  # None if the run gave no answer
    seconds: float

    @property
    def truly_fits(self) -> bool:
        return self.needed is not None and self.needed.bytes <= _LIMIT

    @property
    def result(self) -> str:
        if self.verdict not in ("fits", "does_not_fit"):
            return self.verdict
        if (self.verdict == "fits") != self.truly_fits:
            return f"false {self.verdict}"
        is_off = self.truly_fits and not is_near(self.peak.bytes, self.needed.bytes)
        return "wrong peak" if is_off else "right"


def compare(script: Script, root: Path, timeout: float = 900) -> Comparison:
    """Leaves the script in a folder of the root, where a later call finds the oracle's run."""
    folder = root / script.name
    _write(folder, script.files)
    needed, on_cpu = _oracle(script, folder)
    started = time.monotonic()
    run = _run(folder / "run.json", script.backend, _CARD, _UNDER_THE_LIMIT, f"--timeout={timeout}")
    verdict = run["verdict"] if run else "no answer"
    return Comparison(
        script, needed, on_cpu, verdict, run and _peak(run), time.monotonic() - started
    )


def _peak(run: Any) -> Peak:
    device = run["devices"][0]
    return Peak(device["peak_bytes"], device["peak_bytes"] - device["slack_bytes"])


def _write(folder: Path, files: dict[str, str]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        if not (folder / name).exists() or (folder / name).read_text() != text:
            (folder / "oracle.json").unlink(missing_ok=True)
            (folder / name).write_text(text)
    return folder


def _oracle(script: Script, folder: Path) -> tuple[Peak | None, Peak | None]:
    """What the whole script needs on the card, and on the CPU if only a real run can follow it.

    The CPU has other kernels, and so another peak. Its values are therefore played back on the
    simulated card. Only TensorFlow keeps a count on the CPU, so every script runs on it there.
    """
    if not script.rests_on_values:
        return _needed(folder, script.backend, *_WHOLE), None
    files = {name: f"from values import known\n{text}" for name, text in script.files.items()}
    for read in script.computed:
        files = {name: text.replace(read, f"known(lambda: {read})") for name, text in files.items()}
    recording = _write(folder / "cpu", files | {"values.py": _RECORD})
    if (on_cpu := _needed(recording, "tensorflow", "--device=cpu", _UNDER_THE_LIMIT)) is None:
        return None, None
    replay = _write(folder / "card", files | {"values.py": _REPLAY})
    return _needed(replay, script.backend, *_WHOLE), on_cpu


def _needed(folder: Path, backend: str, *flags: str) -> Peak | None:
    kept = folder / "oracle.json"
    run = _read(kept) or _run(kept, backend, *flags)
    if run and run["verdict"] == "does_not_fit":
        return None
    if not (run and run["script"]["complete"]):
        raise OracleError(f"The oracle did not finish {folder}. See oracle.log there.")
    peak = _peak(run)
    if _LIMIT / _MARGIN < peak.bytes < _LIMIT * _MARGIN:
        raise OracleError(f"{folder} needs {peak.bytes:,} bytes, too near the limit to judge.")
    return peak


def _run(answer: Path, backend: str, *flags: str) -> Any:
    line = [sys.executable, "-m", "tfmem.run", "--json", *flags, "train.py"]
    variables = os.environ | {"KERAS_BACKEND": backend}
    with answer.open("w") as output, answer.with_suffix(".log").open("w") as log:
        subprocess.run(line, cwd=answer.parent, env=variables, stdout=output, stderr=log)
    return _read(answer)


def _read(answer: Path) -> Any:
    text = answer.read_text() if answer.exists() else ""
    return json.loads(text)["runs"][0] if text else None
