"""Usage: python -m tfmem.run [flags] script.py [its arguments]
       python -m tfmem.run [flags] notebook.ipynb
       python -m tfmem.run [flags] -m module [its arguments]

Runs your script, unchanged, and shows where its GPU memory goes. Without a GPU
it uses a simulated card, and then shortens each loop and changes none of your
files. The exit status is the script's, or 3 if it does not fit, or 4 if it is
past --fail_above or --fail_growth, or may be.
"""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfmem.cli import command, flags, scripts
from tfmem.cli.output import Output

_FLAGS = (
    {"steps": (int, None, "Stop after this many training steps, and shorten no loop.")}
    | {
        "batch_size": (int, None, "The size for {batch} in its arguments, or else for its data."),
        "mixed_precision": (
            bool,
            False,
            "A remedy: the mixed_float16 policy, or PyTorch's autocast.",
        ),
        "xla": (bool, None, "A remedy: compile its steps with XLA, or with --noxla do not."),
        "backend": (str, None, "Keras's (tensorflow, jax or torch), in place of the script's own."),
        "recompute": flags.WORKLOAD["recompute"],
        "gradient_accumulation": flags.WORKLOAD["gradient_accumulation"],
        "lighter_optimizer": flags.WORKLOAD["lighter_optimizer"],
        "expandable_segments": flags.WORKLOAD["expandable_segments"],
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
    | flags.GATE
    | flags.OUTPUT
)


def _run(line: list[str], values: Any, _: list[str]) -> int:
    from tfmem.api.run import NothingRanError, measure_script
    from tfmem.job.requests import make_target
    from tfmem.render.progress import lines_on_stderr

    policy_given = bool(values["memory_policy"].present)
    is_a_document = values.json or values.format != "text"  # which has stdout to itself
    script = scripts.script_of(
        line, values, steps=values.steps, stdout_to_stderr=is_a_document, policy_given=policy_given
    )
    output = Output(values)
    target = make_target(flags.options(values, flags.TARGET))
    try:
        run = measure_script(
            script, target, Path(values.output_dir), lines_on_stderr(), values.timeout
        )
    except NothingRanError as error:
        return command.complain(str(error), error.status or command.ERROR)
    if not is_a_document:
        print()
    assert run.capture.script
    verdict, gate = output.show([run]), output.gate_status([run])
    return command.status_of(verdict, values.strict, run.capture.script.exit_status or gate)


def main(argv: Sequence[str] | None = None) -> int:
    own, line = scripts.split(list(sys.argv[1:] if argv is None else argv), _FLAGS)
    return command.run_command(functools.partial(_run, line), _FLAGS, __doc__, own)


if __name__ == "__main__":
    sys.exit(main())
