"""Runs for the scoreboard, two at a time, kept in a folder so that it can be resumed."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tfmem
from benchmarks.accuracy.models import CONFIGS
from tfmem.capture.layout import CAPTURE_FILE
from tfmem.capture.store import read_capture
from tfmem.device.cards import find_card
from tfmem.simulator.environment import simulated_environment

Result = Future[dict[str, Any]]


class Runs:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._pool = folder, ThreadPoolExecutor(2)
        self._asked: dict[str, Result] = {}

    def profile(self, model: str, **options: Any) -> Result:
        return self._ask(_profile, model, options)

    def largest_batches(self, model: str, **options: Any) -> Result:
        """By length, as text."""
        return self._ask(_largest_batches, model, options)

    def script(self, line: str, device: str, **options: int) -> Result:
        return self._ask(_script, line, {"device": device, **options})

    def replay(self, line: str, flags: str, python: str | None) -> Result:
        return self._ask(_replay, line, {"flags": flags, "python": python})

    def workspaces(self) -> Result:
        return self._ask(_workspaces, "t4", {})

    def estimate(self, model: str, python: str) -> Result:
        return self._ask(_estimate, model, {"python": python})

    def _ask(self, measure: Callable[..., Any], model: str, options: dict[str, Any]) -> Result:
        question = json.dumps([measure.__name__, model, options], sort_keys=True)
        path = self._folder / f"{hashlib.sha256(question.encode()).hexdigest()[:16]}.json"

        def answer() -> dict[str, Any]:
            if not path.exists():
                with tempfile.TemporaryDirectory() as scratch:
                    config = Path(scratch, f"{Path(model).name}.json")
                    config.write_text(json.dumps(CONFIGS.get(model)))
                    found = measure(str(config) if model in CONFIGS else model, scratch, **options)
                path.write_text(json.dumps({"question": question, "answer": found}))
            return json.loads(path.read_text())["answer"]

        if question not in self._asked:
            self._asked[question] = self._pool.submit(answer)
        return self._asked[question]


def _profile(model: str, scratch: str, **options: Any) -> dict[str, Any]:
    [run] = tfmem.profile(model, output_dir=scratch, **options).to_dict()["runs"]
    return _figures(run)


def _script(
    line: str, scratch: str, device: str, threads: int = 0, repeat: int = 0
) -> dict[str, Any]:
    """`repeat` only makes it another question, so that it is run again."""
    name, *arguments = line.split()
    command = [sys.executable, "-m", "tfmem.run", "--json", "--steps=3", f"--device={device}"]
    command += [str(Path(f"tests/scripts/{name}.py").absolute()), *arguments]
    variables = os.environ | ({"TF_NUM_INTEROP_THREADS": str(threads)} if threads else {})
    output = subprocess.check_output(command, cwd=scratch, env=variables)
    return _figures(json.loads(output)["runs"][0])


def _replay(line: str, scratch: str, flags: str, python: str | None) -> dict[str, Any]:
    name, *arguments = line.split()
    command = [sys.executable, "-m", "tfmem.run", "--json", *flags.split()]
    command += [f"--python={python}"] if python else []
    command += [str(Path(__file__).with_name("replays") / name), *arguments]
    ran = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True)
    [run] = json.loads(ran.stdout)["runs"]
    spread = run["devices"][0]["peak_range_bytes"]
    return {"range": spread, "versions": run["versions"], "output": ran.stderr}


def _workspaces(card: str, _: str) -> dict[str, Any]:
    with simulated_environment(find_card(card)) as variables:
        line = [sys.executable, str(Path(__file__).with_name("workspaces.py"))]
        return json.loads(subprocess.check_output(line, env=variables, stderr=subprocess.DEVNULL))


def _figures(run: dict[str, Any]) -> dict[str, Any]:
    capture = read_capture(Path(run["capture_dir"], CAPTURE_FILE))
    device, by_op = capture.devices[0], Counter[str]()
    for tensor in device.tensors:
        is_variable = tensor.category in ("weights", "optimizer")
        kind = "/".join(re.sub(r"_\d+$", "", part) for part in tensor.op.split("/")[-2:])
        by_op[tensor.category if is_variable else kind] += tensor.requested_bytes
    return {
        "fits": capture.outcome == "ok",
        "peak": device.peak_bytes,
        "requested": device.requested_bytes,
        "pool": device.pool_bytes,
        "greedy_pool": device.greedy_pool_bytes,
        "by_op": by_op,
        "versions": capture.versions,
    }


def _largest_batches(model: str, scratch: str, **options: Any) -> dict[str, int]:
    rows = tfmem.what_fits(model, output_dir=scratch, **options).to_dict()["plans"]
    return {str(row["seq_length"]): row["max_batch"] for row in rows}


def _estimate(model: str, _: str, python: str) -> dict[str, int]:
    script = Path(__file__).with_name("accelerate_estimate.py")
    return json.loads(subprocess.check_output([python, str(script), model]))
