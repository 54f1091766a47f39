"""Every command line that tfmem prints, or that its manual shows, gets through its own parser."""

import ast
import shlex

import pytest
from msgspec.structs import replace
from support import COMMAND_LINE, ROOT, commands_in, made_up, parsed, saved, tensor

import tfmem
from tfmem.capture.plans import Answers, Combination, Edit, RemedyResult, Row
from tfmem.capture.records import Failure
from tfmem.capture.scripts import ScriptFacts
from tfmem.capture.verdicts import Verdict
from tfmem.capture.workload import Workload
from tfmem.job.remedies import REMEDIES
from tfmem.job.source import Changes


def plan_reached_by(remedy):
    edits, fits = [Edit(file="train.py", line=1, code="pass")], Verdict("fits")
    answers = Answers(
        workload=Workload(model="train.py"),
        script=["train.py", "--batch", "{batch}"],
        rows=[Row(model="train.py", card="t4", seq_length=0, kind="simulated", verdict=fits)],
        remedies=[RemedyResult(id=remedy, peak_bytes=1, max_batch=99, helps=True, edits=edits)],
        combination=Combination(
            batch_size=64,
            reached=True,
            remedies=[remedy],
            gradient_accumulation=8,
            verdict=fits,
            edits=edits,
        ),
    )
    return str(tfmem.Plan(answers, None))


@pytest.mark.parametrize("remedy", REMEDIES)
def test_a_remedys_flag_is_one_that_applies_it(remedy):
    name, value = REMEDIES[remedy].setting(parts=8)
    assert parsed("diagnose", [REMEDIES[remedy].flag(parts=8)]) == {name: value}
    if name in Changes.__struct_fields__:
        assert commands_in(plan_reached_by(remedy))[-1] == ("run", {"card": "t4", name: value})


EVERY_SETTING = {
    **{"task": "masked_lm", "mode": "infer", "batch_size": 3, "seq_length": 9, "target_length": 4},
    **{"precision": "bfloat16", "optimizer": "sgd", "xla": True, "pretrained": True, "ema": True},
    **{"config_overrides": {"a": 1, "b": "c d"}, "input_shape": (8, 3), "recompute": True},
    **{"gradient_accumulation": 2, "lighter_optimizer": True, "masked_logits": True},
    **{"lora_rank": 4, "quantize": "int8", "backend": "jax"},
}


@pytest.mark.parametrize("kind", ["simulated", "gpu"])
@pytest.mark.parametrize("of_script", [False, True])
def test_what_to_run_after_running_out_of_memory(tmp_path, kind, of_script):
    capture = made_up(
        tensor("weights", 9),
        workload=EVERY_SETTING,
        device={"kind": kind, "capability": (7, 5)},
        outcome="out_of_memory",
        failure=Failure(phase="training", message=""),
        memory_limit_bytes=2**30,
    )
    if of_script:
        changes = Changes(
            **{name: EVERY_SETTING.get(name, True) for name in Changes.__struct_fields__}
        )
        script = ScriptFacts(command=["my train.py", "--size=3"], flags=changes.flags, batch_size=3)
        capture = replace(capture, workload=None, script=script)
    found = commands_in(str(tfmem.load(saved(capture, tmp_path / "run"))))
    assert [name for name, _ in found][-1] == "plan"
    for _, given in found:
        assert (given["batch_size"], given["memory_limit"], given["backend"]) == (3, "1024", "jax")


def strings_in(path):
    """Its string literals, with a number standing for each field of an f-string."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(
                getattr(part, "value", 0) if isinstance(part, ast.Constant) else "1"
                for part in node.values
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_the_commands_in_messages_and_in_the_manual(monkeypatch):
    monkeypatch.chdir(ROOT)
    texts = [text for path in (ROOT / "tfmem").rglob("*.py") for text in strings_in(path)]
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("flags/*")]
    texts += [path.read_text() for path in pages]
    lines = {found for text in texts for found in COMMAND_LINE.findall(text.replace("\\\n", ""))}
    assert {name for name, rest in lines if "--" in rest} >= {"diagnose", "plan", "run", "report"}
    for name, rest in lines:
        parsed(name, [word for word in shlex.split(rest) if word != "--help"])
