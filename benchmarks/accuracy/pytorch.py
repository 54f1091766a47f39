"""Usage: python -m benchmarks.accuracy.pytorch [PYTHON]

Prints the table of docs/pytorch.md: PyTorch's counts on physical cards, beside what replays of
the same programs print on the simulated one. PYTHON is that of another environment to measure in.
"""

import csv
import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tfmem.units import MIB

HERE = Path(__file__).parent


@functools.cache
def counts(script: str, flags: str) -> dict[str, int]:
    name, *arguments = script.split()
    line = [sys.executable, "-m", "tfmem.run", *flags.split()]
    line += [*(f"--python={each}" for each in sys.argv[1:]), HERE / "replays" / name, *arguments]
    with tempfile.TemporaryDirectory() as scratch:
        output = subprocess.check_output(line, cwd=scratch, text=True, stderr=subprocess.DEVNULL)
    found = re.search(r"(?:READ|RESULT) (\d+) (\d+)", output)
    assert found, output
    return {"allocated": int(found[1]), "reserved": int(found[2])}


def main() -> None:
    print("| Program | Count | Physical, MiB | Simulated, MiB | Error |\n|---|---|--:|--:|--:|")
    with (HERE / "pytorch.csv").open() as file:
        for row in csv.DictReader(file):
            real, got = int(row["bytes"]), counts(row["script"], row["flags"])[row["count"]]
            name = f"[{row['script']}]({row['source']})"
            figures = f"{real / MIB:,.0f} | {got / MIB:,.0f} | {got / real - 1:+.2%}"
            print(f"| {name} | {row['count']} | {figures} |")


if __name__ == "__main__":
    main()
