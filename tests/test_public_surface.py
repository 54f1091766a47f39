"""What programs may rely on. public_surface.json lists it; add to that, and take nothing away."""

import importlib
import inspect
import json
import re
import typing

import pytest
from support import REMEDIED, ROOT, TABLE, made_up, tensor

import tfmem
from tfmem.analysis.findings import RULES
from tfmem.capture.plans import Answers, Combination, RemedyResult, SmallestCard
from tfmem.capture.verdicts import Reason, ReasonId, Verdict
from tfmem.capture.workload import Workload
from tfmem.logs.causes import Cause
from tfmem.render.selfcheck_report import Pair, summarise

PINNED = json.loads((ROOT / "tests/public_surface.json").read_text())


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def describe_module(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = signature(value) if inspect.isfunction(value) else type(value).__name__
        if inspect.isclass(value):
            found[name] = f"class({', '.join(base.__name__ for base in value.__bases__)})"
            for member, each in vars(value).items():
                if member == "__init__" or not member.startswith("_"):
                    found[f"{name}.{member}"] = signature(each) if callable(each) else "attribute"
    return found


def keys_of(value, path=""):
    """Every path of keys. Below those that are named for data, such as a phase, is a star."""
    if isinstance(value, list):
        return {key for each in value for key in keys_of(each, path)}
    if not isinstance(value, dict) or path.endswith(("overrides.", "versions.", "traces.")):
        return set()
    named = path.endswith(("phases.", "blocks.", "blocks.*.", "layers.peak."))
    paths = ((path + ("*" if named else key), each) for key, each in value.items())
    return {found for key, each in paths for found in (key, *keys_of(each, f"{key}."))}


@pytest.mark.parametrize("module", ["tfmem", "tfmem.remedies"])
def test_names_and_signatures(on_card, module):
    assert on_card(describe_module, module, count=0) == PINNED["python"][module]


@pytest.mark.parametrize("command", PINNED["flags"])
def test_flags_and_their_defaults(in_process, command):
    flags = re.findall(r"^  (--\S+)$", in_process(command, "--help")[1], re.MULTILINE)
    assert sorted(flags) == PINNED["flags"][command]


def plan_in_doubt():
    """These answers have reasons only near a limit, where a real search lands on some runs."""
    verdict = Verdict("unknown", (Reason("context_size", "it fills the pool"),))
    answers = Answers(
        workload=Workload(model="m"),
        remedies=[RemedyResult(id="xla", peak_bytes=1, max_batch=1, helps=True, verdict=verdict)],
        combination=Combination(batch_size=1, reached=True, remedies=[], verdict=verdict),
        smallest_cards=[
            SmallestCard(model="m", seq_length=1, batch_size=1, card="t4", verdict=verdict)
        ],
    )
    return tfmem.Plan(answers, None).to_dict()


def json_keys(once, in_process):
    capture = made_up(tensor("weights", 1))
    log = "1 Chunks of size 256 totalling\nOOM when allocating tensor with shape[8]"
    stored = sorted((ROOT / "tests/captures").glob("*.json"))
    outputs = {
        "report": [tfmem.load(*stored[half::2]).to_dict() for half in (0, 1)],  # at most 12 at once
        "plan": [once("plan", *TABLE), once("plan", *REMEDIED, status=3), plan_in_doubt()],
        "explain": tfmem.explain_error(log).to_dict(),
        "status": json.loads(in_process("status", "--json", "--held_by_others=4GiB")[1]),
        "selfcheck": summarise([Pair("workload", capture, capture)]),
    }
    return {command: sorted(keys_of(output)) for command, output in outputs.items()}


def test_json_keys(once, in_process):
    assert json_keys(once, in_process) == PINNED["json"]


def entries_of(pinned, path=()):
    if isinstance(pinned, dict):
        return {entry for key, each in pinned.items() for entry in entries_of(each, (*path, key))}
    return {(*path, each) for each in (pinned if isinstance(pinned, list) else [pinned])}


def test_nothing_that_was_released_has_been_taken_away():
    released = ROOT / "tests/captures/reports/public-surface-6b3ffc8.json"
    assert entries_of(json.loads(released.read_text())) - entries_of(PINNED) == set()


def finding_ids():
    sources = "".join(path.read_text() for path in (ROOT / "tfmem/analysis").glob("*.py"))
    return sorted(set(re.findall(r'Finding\(\s*"(\w+)"', sources)))


def test_findings_reasons_and_causes_are_pinned_and_documented():
    assert finding_ids() == sorted(rule.__name__ for rule in RULES) == PINNED["findings"]
    assert sorted(typing.get_args(ReasonId)) == PINNED["verdict_reasons"]
    assert sorted(typing.get_args(Cause)) == PINNED["causes"]
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    names = PINNED["findings"] + PINNED["causes"] + PINNED["verdict_reasons"]
    assert [name for name in names if f"`{name}`" not in manual] == []
