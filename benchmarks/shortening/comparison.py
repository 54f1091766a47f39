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


class OracleError(Exception):
    """The script cannot be judged, which is a fault of the grammar's or of `run --steps`."""


class Comparison(NamedTuple):
    script: Script
    needed: int | None  # None if the oracle ran out of memory
    verdict: str
    peak: int | None  # None if the run gave no answer
    seconds: float

    @property
    def truly_fits(self) -> bool:
        return self.needed is not None and self.needed <= _LIMIT

    @property
    def result(self) -> str:
        if self.verdict not in ("fits", "does_not_fit"):
            return self.verdict
        if (self.verdict == "fits") != self.truly_fits:
            return f"false {self.verdict}"
        is_off = self.needed and self.truly_fits and abs(self.peak / self.needed - 1) > _TOLERANCE
        return "wrong peak" if is_off else "right"


def compare(script: Script, root: Path, timeout: float = 900) -> Comparison:
    """Leaves the script in a folder of the root, where a later call finds the oracle's run."""
    folder = root / script.name
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in script.files.items():
        if not (folder / name).exists() or (folder / name).read_text() != text:
            (folder / "oracle.json").unlink(missing_ok=True)
            (folder / name).write_text(text)
    needed, started = _needed(script, folder), time.monotonic()
    run = _run(folder / "run.json", script.backend, _CARD, _UNDER_THE_LIMIT, f"--timeout={timeout}")
    verdict = run["verdict"] if run else "no answer"
    peak = run["devices"][0]["peak_bytes"] if run else None
    return Comparison(script, needed, verdict, peak, time.monotonic() - started)


def _needed(script: Script, folder: Path) -> int | None:
    kept, backend, flags = folder / "oracle.json", script.backend, [_CARD, "--steps=1000000"]
    if script.rests_on_values:  # JAX keeps no count on the CPU, and its scripts run on either
        backend, flags = "tensorflow", ["--device=cpu", _UNDER_THE_LIMIT]
    run = _read(kept) or _run(kept, backend, *flags)
    if run and run["verdict"] == "does_not_fit":
        return None
    if not (run and run["script"]["complete"]):
        raise OracleError(f"The oracle did not finish {folder}. See oracle.log there.")
    peak = int(run["devices"][0]["peak_bytes"])
    if _LIMIT / _MARGIN < peak < _LIMIT * _MARGIN:
        raise OracleError(f"{folder} needs {peak:,} bytes, which is too near the limit to judge.")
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
