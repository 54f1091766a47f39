"""Usage: python -m tfmem.plan --model bert-base-uncased [flags]
       python -m tfmem.plan [flags] script.py [its arguments]

Finds the largest batch that fits, by running real steps, and what to change
when yours does not. --model, --card, --gpus, --sharding and --seq_length take
comma lists. In a script's arguments, {batch} stands for the batch size; without
it, tfmem varies that of `fit` or of the data set. Exit status 3 means that
nothing fits, or that --batch_size does not.
"""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfmem.capture.plans import Answers, Combination, Row
from tfmem.cli import command, flags, scripts
from tfmem.errors import UsageError, require_choice
from tfmem.job.source import Changes

_FORMATS = ("text", "csv", "markdown")
_QUESTION = (
    flags.WORKLOAD
    | flags.TARGET
    | {
        "batch_size": (int, None, "The batch you want: names the smallest card that holds it."),
        "gpus": (str, "1", "Cards to train on, or a comma list of counts."),
        "seq_length": (str, "128", "Tokens in a sample, or a comma list of lengths."),
        "memory_policy": (
            str,
            "greedy",
            "greedy or growth. TF_FORCE_GPU_ALLOW_GROWTH sets it too.",
        ),
    }
)
_FLAGS = {
    "remedies": (bool, False, "Try each way of using less memory, and rank them."),
    "only_remedies": (str, None, "Try only these remedies, as in recompute,mixed_precision."),
    "buckets": (bool, False, "Give batch sizes for tf.data's bucket_by_sequence_length."),
    "format": (str, "text", f"What to print: {', '.join(_FORMATS)}."),
}


def _planner(line: list[str], values: Any) -> Any:
    from tfmem.job.requests import default_policy
    from tfmem.planning.questions import plan_models, plan_script

    remedies = values.remedies if values.only_remedies is None else values.only_remedies
    options = flags.options(values, _QUESTION)
    model = options.pop("model")
    if not values["memory_policy"].present:
        options["memory_policy"] = default_policy()
    if line:
        for name in [*flags.WORKLOAD, "buckets"]:
            if values[name].present and name not in Changes.__struct_fields__:
                raise UsageError(f"--{name} is for a model, and not a script. Leave one out.")
        target = flags.options(values, flags.TARGET) | {"memory_policy": options["memory_policy"]}
        return plan_script(scripts.script_of(line, values), target, remedies)
    if not model:
        raise UsageError("Name a model, as in --model=bert-base-uncased, or a script. See --help.")
    options = flags.without_unchosen(options, values)
    return plan_models(model, options, remedies, values.buckets)


def _plan(line: list[str], values: Any, rest: list[str]) -> int:
    from tfmem.api.plan import run_planner
    from tfmem.api.results import Plan

    command.refuse_arguments(rest)
    command.check_page_path(values)
    require_choice("format", values.format, _FORMATS)
    planner = _planner(line, values)
    planner.on_first_fix = functools.partial(_show_first_fix, values)
    try:
        run_planner(planner, Path(values.output_dir), values.timeout, values.cache)
    finally:
        plan = Plan(planner.answers, planner.folder)
        if planner.answers.rows:
            _show(plan, values)
    statuses = {_status(row, planner.answers, values.strict) for row in planner.answers.rows}
    best = min(statuses, key=(command.ANSWERED, command.UNKNOWN, command.DOES_NOT_FIT).index)
    return best or (command.ERROR if planner.is_unsaved else command.ANSWERED)


def _status(row: Row, answers: Answers, strict: bool) -> int:
    verdict = row.asked_verdict if answers.asked_batch else row.verdict
    if answers.script and verdict.gaps:  # a script that was not seen whole
        return command.DOES_NOT_FIT
    return command.status_of(verdict, strict and bool(answers.asked_batch or row.is_in_doubt))


def _show_first_fix(values: Any, first: Combination, is_simulated: bool) -> None:
    from tfmem.render.remedies_report import first_fix_blocks
    from tfmem.render.terminal import as_text

    text = as_text(first_fix_blocks(first, is_simulated)) + "\n"
    if values.json or values.format != "text":  # for which stdout is one whole document
        print(text, end="", file=sys.stderr, flush=True)
    else:
        command.print_text(text)
        sys.stdout.flush()


def _show(plan: Any, values: Any) -> None:
    try:
        if values.json:
            command.print_json(plan.to_dict())
        else:
            as_text = plan.details if values.details else plan.__str__
            text = {"text": as_text, "csv": plan.to_csv, "markdown": plan.to_markdown}
            command.print_text(text[values.format]())
    finally:
        if values.html:
            command.write_page(values.html, plan.to_html())


def main(argv: Sequence[str] | None = None) -> int:
    table = _QUESTION | _FLAGS | flags.RUNNING | flags.CACHE | flags.STRICT | flags.OUTPUT
    words = list(sys.argv[1:] if argv is None else argv)
    own, line = scripts.split(words, table)
    if line and line[0] != "-m" and Path(line[0]).suffix not in (".py", ".ipynb"):
        own, line = (own, line) if Path(line[0]).is_file() else (words, [])
    return command.run_command(functools.partial(_plan, line), table, __doc__, own)


if __name__ == "__main__":
    sys.exit(main())
