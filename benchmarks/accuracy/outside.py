"""Readings from physical GPUs that were scored before tfmem was changed for any of them.

The first try's range is a record, kept in outside.csv. Today's is measured again.
"""

import csv
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.accuracy.readings import against
from benchmarks.accuracy.runs import Runs


def measure(runs: Runs, pythons: Mapping[str, str]) -> list[dict[str, Any]]:
    with Path(__file__).with_name("outside.csv").open() as file:
        rows: list[dict[str, Any]] = list(csv.DictReader(file))
    results = [runs.replay(r["script"], r["flags"], pythons.get(r["environment"])) for r in rows]
    for row, result in zip(rows, results, strict=True):
        found, real = result.result(), int(row["bytes"])
        low, high = found["range"]
        if row["printed"]:  # it was read after a reset, and only the whole run has a top
            low = int(re.findall(rf"READ {row['printed']} (\d+)", found["output"])[0])
        row["first"] = against(real, int(row["first_low"]), int(row["first_high"]))
        row["now"] = against(real, low, high)
    return rows
