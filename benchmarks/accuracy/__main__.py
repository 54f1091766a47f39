"""Usage: python -m benchmarks.accuracy [--python=2.20=PATH ...] [--accelerate_python=PATH]
                                     [--resume=FOLDER] [section ...]

Writes docs/accuracy.md. Run it from the top of the repository, with the extra [cudnn].
All of it takes about an hour on two cores. The sections are outside, peaks, published,
arithmetic, scripts and orders. The environments are 2.20 and 2.21, for those versions of
TensorFlow, colab (see .ci/versions) and jax.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.accuracy import arithmetic, outside, published, readings, scripts
from benchmarks.accuracy.page import SECTIONS, write_page
from benchmarks.accuracy.runs import Runs


def measure(section: str, runs: Runs, arguments: argparse.Namespace) -> dict[str, Any]:
    pythons = dict(each.split("=", 1) for each in arguments.python)
    if section == "outside":
        return {"outside": outside.measure(runs, pythons)}
    if section == "peaks":
        peaks = readings.start(runs, pythons)
        workspaces = readings.score_workspaces(runs.workspaces().result()["rows"])
        readings.score(peaks)
        return {"peaks": peaks, "workspaces": workspaces}
    if section == "published":
        experiment, rows = published.start_experiment(runs), published.start(runs)
        published.score(runs, rows)
        changed = {name: result.result() for name, result in experiment.items()}
        return {"published": rows, "experiment": changed}
    if section == "arithmetic":
        arithmetic.score(rows := arithmetic.start(runs, arguments.accelerate_python))
        return {"real": rows}
    if section == "scripts":
        scripts.score(rows := scripts.start(runs))
        return {"scripts": rows}
    scripts.score_orders(rows := scripts.start_orders(runs))
    return {"orders": rows}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--accelerate_python", help="a Python with accelerate, torch, transformers")
    parser.add_argument("--resume", help="keeps each result here, and reuses those it finds")
    parser.add_argument(
        "--python", action="append", default=[], help="the name of an environment, and its Python"
    )
    parser.add_argument("sections", nargs="*", help="the others are kept as they are")
    arguments = parser.parse_args()
    for name in set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {name}")
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(Path(arguments.resume or scratch))
        figures = {name: measure(name, runs, arguments) for name in arguments.sections or SECTIONS}
    page = Path("docs/accuracy.md")
    page.write_text(write_page(figures, page.read_text()))


if __name__ == "__main__":
    main()
