"""Replaying the peaks that TensorFlow counted on physical GPUs, each from its public source."""

import csv
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.accuracy.runs import Runs
from tfmem.analysis.autotuning import OP_ORDER
from tfmem.units import MIB

TOLERANCE = 0.05


def start(runs: Runs, pythons: Mapping[str, str]) -> list[dict[str, Any]]:
    """`pythons` has one for each older TensorFlow that a reading is to be replayed on."""
    with Path(__file__).with_name("readings.csv").open() as file:
        rows: list[dict[str, Any]] = list(csv.DictReader(file))
    for row in rows:
        row["result"] = runs.replay(row["script"], row["flags"], pythons.get(row["tensorflow"]))
    return rows


def score(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        found = row["result"].result()
        low, high = found["range"]
        if row["printed"]:  # the peak of one part of the script, which has no XLA or cuDNN
            low = int(re.findall(rf"RESULT {row['printed']} (\d+)", found["output"])[0])
            high = low * (1 + OP_ORDER)
        row |= against(int(row["bytes"]), low, high)
        row["replayed_on"] = found["versions"]["tensorflow"].rpartition(".")[0]


def against(real: int, low: float, high: float) -> dict[str, Any]:
    """How a range stands to a reading, with sizes in MiB."""
    return {
        "real": real / MIB,
        "low": low / MIB,
        "high": high / MIB,
        "outside": min(max(real, low), high) / real - 1,
        "hit": low * (1 - TOLERANCE) <= real <= high * (1 + TOLERANCE),
        "top": high / real,
        "width": high / low - 1,
        "bottom": low / real - 1,
    }


def score_workspaces(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for row in rows:
        size, offered = int(row["bytes"]), row["offered"]
        row |= {"within": offered[0] <= size <= offered[-1], "exact": size in offered}
    return rows
