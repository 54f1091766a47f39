"""Usage: python -m benchmarks.physical FOLDER [PYTHON]

Prints the tables of docs/h200.md: the readings of h200.csv, beside those of the simulated card.
FOLDER keeps each report, so that a run can be resumed. PYTHON is that of an environment with the
versions that the page gives.
"""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tfmem.units import MIB

HERE = Path(__file__).resolve().parent
AS_ON_THE_CARD = {"KERAS_BACKEND": "jax", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.22"}
HEADINGS = {
    "torch": "| Program | Allocated, MiB | Simulated range | Off by | Reserved, MiB | Off by |",
    "jax": "| Program | Peak, MiB | Simulated range | Off by |",
}


def simulate(row: dict[str, str], backend: str, folder: Path) -> dict[str, Any]:
    script = HERE / row["script"]
    report = folder / f"{script.stem}-{row['name']}.json"
    if not report.exists():
        line = [sys.executable, "-m", "tfmem.run", "--json", "--card=h200", f"--backend={backend}"]
        line += [*(f"--python={each}" for each in sys.argv[2:]), str(script), row["name"]]
        report.write_bytes(
            subprocess.check_output(line, cwd=folder, env=os.environ | AS_ON_THE_CARD)
        )
    device: dict[str, Any] = json.loads(report.read_text())["runs"][0]["devices"][0]
    return device


def cells(row: dict[str, str], device: dict[str, Any], with_pool: bool) -> list[str]:
    peak, pool = int(row["peak_bytes"]), int(row["pool_bytes"])
    ends = device["peak_range_bytes"] or [device["peak_bytes"]] * 2
    nearest = min(max(peak, ends[0]), ends[1])
    span = " to ".join(dict.fromkeys(f"{each / MIB:,.0f}" for each in ends))
    found = [row["name"], f"{peak / MIB:,.0f}", span, f"{nearest / peak - 1:+.1%}"]
    if with_pool:
        found += [f"{pool / MIB:,.0f}", f"{device['pool_bytes'] / pool - 1:+.1%}"]
    return found


def main() -> None:
    if not sys.argv[1:]:
        raise SystemExit(__doc__)
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    rows = list(csv.DictReader((HERE / "h200.csv").read_text().splitlines()))
    for backend, heading in HEADINGS.items():
        print(f"{heading}\n|---|{'--:|' * (heading.count('|') - 2)}")
        for row in rows:
            if row["script"].startswith("torch") == (backend == "torch"):
                found = cells(row, simulate(row, backend, folder), backend == "torch")
                print(f"| {' | '.join(found)} |")
        print()


if __name__ == "__main__":
    main()
