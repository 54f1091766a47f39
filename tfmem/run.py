"""Usage: python -m tfmem.run [flags] script.py [its arguments]
       python -m tfmem.run [flags] notebook.ipynb
       python -m tfmem.run [flags] -m module [its arguments]

Runs your script, unchanged, and shows where its GPU memory goes. Without a GPU
it uses a simulated card, and then shortens each loop and changes none of your
files. The exit status is the script's, or 3 if it does not fit.
"""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfmem.capture.workload import BACKENDS
from tfmem.cli import command, flags, output, scripts
from tfmem.errors import require_choice, require_count

_FLAGS = (
    {"steps": (int, None, "Stop after this many training steps, and shorten no loop.")}
    | {
        "batch_size": (int, None, "The size for {batch} in its arguments, or else for its data."),
        "mixed_precision": (bool, False, "A remedy: the mixed_float16 policy."),
        "xla": (bool, None, "A remedy: compile its steps with XLA, or with --noxla do not."),
        "backend": (str, None, "tensorflow or jax, in place of the script's own choice."),
        "recompute": flags.WORKLOAD["recompute"],
        "gradient_accumulation": flags.WORKLOAD["gradient_accumulation"],
        "lighter_optimizer": flags.WORKLOAD["lighter_optimizer"],
    }
    | flags.TARGET
    | flags.RUNNING
    | {
        "gpus": (int, 1, "Cards that the simulated machine has."),
        "memory_policy": (
            str,
            "growth",
            "growth or greedy. If it is left out, a physical card keeps TensorFlow's own default.",
        ),
        "timeout": (
            float,
            None,
            "Seconds that the script may take; 900 on a simulated card, where a loop that cannot "
            "be shortened gets at most a thirtieth of it.",
        ),
    }
    | flags.STRICT
    | flags.OUTPUT
)


def _run(line: list[str], values: Any, _: list[str]) -> int:
    from tfmem.api.run import NothingRanError, measure_script
    from tfmem.job.requests import make_target
    from tfmem.render.progress import lines_on_stderr

    policy_given = bool(values["memory_policy"].present)
    script = scripts.script_of(
        line, values, steps=values.steps, stdout_to_stderr=values.json, policy_given=policy_given
    )
    if values.backend is not None:
        require_choice("backend", values.backend, BACKENDS)
    if values.steps is not None:
        require_count("steps", values.steps, 10**9)
    command.check_page_path(values.html)
    target = make_target(flags.options(values, flags.TARGET))
    try:
        run = measure_script(
            script, target, Path(values.output_dir), lines_on_stderr(), values.timeout
        )
    except NothingRanError as error:
        return command.complain(str(error), error.status or command.ERROR)
    if not values.json:
        print()
    assert run.capture.script
    verdict = output.show([run], values)
    return command.status_of(verdict, values.strict, run.capture.script.exit_status)


def main(argv: Sequence[str] | None = None) -> int:
    own, line = scripts.split(list(sys.argv[1:] if argv is None else argv), _FLAGS)
    return command.run_command(functools.partial(_run, line), _FLAGS, __doc__, own)


if __name__ == "__main__":
    sys.exit(main())
