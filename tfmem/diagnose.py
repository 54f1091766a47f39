"""Usage: python -m tfmem.diagnose --model albert-base-v2 [flags]

Runs a model and shows where its GPU memory goes: the CUDA context, the idle
pool and the live tensors, and what the peak is made of. Without a GPU it uses
a simulated card. Exit status 3 means that the workload does not fit, and 4
that it is past --fail_above or --fail_growth, or may be.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfmem.cli import command, flags
from tfmem.cli.output import Output
from tfmem.errors import UsageError

_QUESTION = flags.WORKLOAD | flags.TARGET


def _diagnose(values: Any, rest: list[str]) -> int:
    from tfmem.api.diagnose import measure_all
    from tfmem.job.requests import make_jobs
    from tfmem.render.progress import progress_on_stderr

    command.refuse_arguments(rest)
    output = Output(values)
    options = flags.without_unchosen(flags.options(values, _QUESTION), values)
    if not options["model"]:
        raise UsageError("Name a model, as in --model=albert-base-v2. See --help.")
    jobs = make_jobs(options.pop("model"), options)
    with progress_on_stderr() as progress:
        runs = measure_all(jobs, Path(values.output_dir), progress, values.timeout, values.cache)
    verdict, gate = output.show(runs), output.gate_status(runs)
    return command.status_of(verdict, values.strict, gate)


def main(argv: Sequence[str] | None = None) -> int:
    table = _QUESTION | flags.RUNNING | flags.CACHE | flags.STRICT | flags.GATE | flags.OUTPUT
    return command.run_command(_diagnose, table, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main())
