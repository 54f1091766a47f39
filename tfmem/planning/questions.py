"""Checking a question about what fits, and making the planner that will answer it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any

from msgspec.structs import replace

from tfmem.capture.plans import Answers
from tfmem.capture.workload import SHARDINGS, Workload
from tfmem.errors import UsageError, require_choice
from tfmem.job.remedies import REMEDIES
from tfmem.job.requests import Models, as_list, default_policy, make_jobs, make_target
from tfmem.job.scripts import job_of_script
from tfmem.job.source import SIMULATED_TIMEOUT, Script
from tfmem.launch.launcher import Launcher
from tfmem.planning.models import ModelSubject
from tfmem.planning.parallel import workers_at_once
from tfmem.planning.planner import Planner, Subjects
from tfmem.planning.script_trials import ScriptTrials
from tfmem.planning.scripts import ScriptSubject

MOST_CELLS, _MOST_CARDS = 200, 32

Remedies = bool | str | Sequence[str]


def plan_models(
    model: Models, options: Mapping[str, Any], remedies: Remedies, buckets: bool
) -> Planner:
    options = {**options, "memory_policy": options.get("memory_policy") or default_policy()}
    lengths = _distinct(map(_number, as_list(options["seq_length"], "seq_length")))
    cards = [None] if options["card"] is None else _distinct(as_list(options["card"], "card"))
    backends = as_list(options.get("backend") or "tensorflow", "backend")
    places = _places(cards, options)
    cells = len(as_list(model, "model")) * len(backends) * len(places) * len(lengths)
    if cells > MOST_CELLS:
        raise UsageError(f"That table has {cells:,} cells. Ask for at most {MOST_CELLS}.")
    if cells > 1 and remedies:
        raise UsageError(
            "--remedies is for one model, length, backend and set of cards. Give one of each."
        )
    if options.get("mode") == "load":
        raise UsageError("There is no batch in --mode=load. Use train, infer or generate.")
    if options.get("mode") == "generate" and buckets:
        raise UsageError("Buckets are for a data set. Leave out --buckets or --mode=generate.")
    if options.get("device") == "cpu" and options.get("memory_limit") is None:
        raise UsageError(
            "On the CPU, plan needs the size to stay within. Add one: --memory_limit=8GiB."
        )
    for length in lengths:  # each is checked, and the last stands for them all
        by_card = [make_jobs(model, options | each | {"seq_length": length}) for each in places]
    first = by_card[0][0]
    answers = Answers(
        workload=first.workload,
        asked_batch=options["batch_size"],
        process_limit=first.target.process_limit,
    )

    def subjects(launcher: Launcher, cache: bool) -> Subjects:
        by_model = zip(*by_card, strict=True)
        return [[ModelSubject(job, lengths, launcher, cache) for job in jobs] for jobs in by_model]

    return Planner(answers, lambda *how: nullcontext(subjects(*how)), _names(remedies), buckets)


def plan_script(script: Script, options: Mapping[str, Any], remedies: Remedies) -> Planner:
    if options["device"] in ("gpu", "cpu"):
        raise UsageError(
            "plan runs a script many times, so it does that only on a simulated card, where "
            "the script changes no file. Leave out --device, and name the card with --card."
        )
    cards = [None] if options["card"] is None else as_list(options["card"], "card")
    names = _names(remedies)
    backends = list(dict.fromkeys((script.changes.backend or "").split(",")))
    if names and backends[1:]:
        raise UsageError("Give one backend with --remedies, which tries the other.")
    places = _places(cards, options)
    if len(places) > (1 if names else _MOST_CARDS):
        raise UsageError(
            f"Give one set of cards with --remedies, and at most {_MOST_CARDS} without."
        )
    asked, workload = script.changes.batch_size, Workload(model=script.command[0])
    script = replace(script, changes=replace(script.changes, batch_size=None))
    script = replace(script, timeout=SIMULATED_TIMEOUT)
    targets = [replace(make_target({**options, **place}), device="simulated") for place in places]
    sources = [
        replace(script, changes=replace(script.changes, backend=backend or None))
        for backend in backends
    ]
    jobs = [[job_of_script(source, each) for each in targets] for source in sources]

    @contextmanager
    def subjects(launcher: Launcher, cache: bool) -> Iterator[Subjects]:
        with closing(ScriptTrials(launcher, jobs[0][0], workers_at_once(), cache)) as trials:
            yield [[ScriptSubject(job, trials) for job in on_cards] for on_cards in jobs]

    words = [*script.changes.flags, *(["-m"] if script.is_module else []), *script.command]
    return Planner(Answers(workload=workload, script=words, asked_batch=asked), subjects, names)


def _places(cards: list[Any], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each kind of card, in each count, under each sharding. A card alone is not sharded."""
    counts = _distinct(map(_number, as_list(options.get("gpus", 1), "gpus")))
    ways = _distinct(as_list(options.get("sharding") or SHARDINGS[0], "sharding"))
    return [
        {"card": card, "gpus": count, "sharding": way}
        for card in _distinct(cards)
        for count in counts
        for way in (SHARDINGS[:1] if count == 1 and counts[1:] else ways)
    ]


def _names(chosen: Remedies) -> list[str]:
    if isinstance(chosen, bool):
        return list(REMEDIES) if chosen else []
    names = as_list(chosen, "only_remedies")
    for name in names:
        require_choice("A remedy", name, REMEDIES)
    return names


def _distinct(values: Any) -> list[Any]:
    return list(dict.fromkeys(values))


def _number(value: Any) -> Any:
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20:
        return int(value)
    return value  # the workload's checks will refuse it
