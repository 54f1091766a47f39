"""Usage: python -m tfmem.report PATH... [flags]

Shows saved captures again, and compares them if there are several. A PATH can
also be a TensorBoard log folder or an .xplane.pb file from any program. Exit
status 4 means that a peak is past --fail_above or --fail_growth, or was not
measured whole.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfmem.analysis import regression
from tfmem.api.report import load_runs
from tfmem.cli import command, flags, output
from tfmem.errors import UsageError

_FLAGS = {
    "fail_above": (str, None, "Fail if a peak is above this size, such as 3GiB."),
    "baseline": (str, None, "A capture or trace to compare with."),
    "fail_growth": (str, None, "Fail if a peak passes the baseline's by this: 5% or 200MiB."),
}


def _report(values: Any, paths: list[str]) -> int:
    command.check_page_path(values.html)
    if values.fail_growth is not None and values.baseline is None:
        raise UsageError("--fail_growth needs --baseline=PATH, the capture to grow from.")
    ceilings = [] if values.fail_above is None else [regression.fixed_ceiling(values.fail_above)]
    baselines = [] if values.baseline is None else load_runs([Path(values.baseline)])
    if len(baselines) > 1:
        raise UsageError(f"{values.baseline} holds {len(baselines)} runs. Name one as baseline.")
    if values.fail_growth is not None:
        ceilings.append(regression.growth_ceiling(baselines[0].capture, values.fail_growth))

    runs = load_runs([Path(path) for path in paths])
    status = command.status_of(output.show(baselines + runs, values))
    for ceiling in ceilings:
        for breach in ceiling.breaches([run.capture for run in runs]):
            status = command.complain(breach, command.REGRESSED)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    return command.run_command(_report, _FLAGS | flags.OUTPUT, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main())
