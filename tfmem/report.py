"""Usage: python -m tfmem.report PATH... [flags]

Shows saved captures again, and compares them if there are several. A PATH can
also be a TensorBoard log folder or an .xplane.pb file from any program. Exit
status 4 means that a peak is past --fail_above or --fail_growth, or may be.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfmem.api.report import load_runs
from tfmem.cli import command, flags
from tfmem.cli.output import Output


def _report(values: Any, paths: list[str]) -> int:
    # A trace and a run with --steps are of the steps that the user chose to hold to a limit.
    output = Output(values, excused=("foreign_trace", "steps_asked"))
    runs = load_runs([Path(path) for path in paths])
    status = command.status_of(output.show(runs, beside=output.baselines))
    return output.gate_status(runs) or status


def main(argv: Sequence[str] | None = None) -> int:
    return command.run_command(_report, flags.GATE | flags.OUTPUT, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main())
