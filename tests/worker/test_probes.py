"""Rewriting a script's code changes nothing that it does, and tells what each arm would do."""

import ast
import builtins
import pickle
import textwrap

import pytest

from tfmem.worker.script import probes
from tfmem.worker.script.arms import PROBE, arms_of, only_makes_text

PROGRAMS = {
    "while": """
        while len(out) < 9:
            out.append(len(out))
            if out[-1] % 2:
                continue
            out.append("even")
        while out.pop():
            pass
        else:
            out.append("else")
    """,
    "for": """
        for i in range(3):
            for j in "ab":
                if i == 1:
                    break
            else:
                out.append((i, j))
    """,
    "an iterator that is left half used": """
        items = iter(range(9))
        for each in items:
            if each == 2:
                break
        out += [next(items), next(items, None), *items, next(items, "end")]
    """,
    "values that are not flags": """
        def first(a, b):
            return a > 1 and b or [a]
        kept = not out or "no"
        out += [first(0, 1), first(2, "b"), kept, "yes" if out else "no"]
    """,
    "each term is worked out once, and only if it is needed": """
        def noted(value):
            out.append(value)
            return value
        if noted(0) and noted(1) or (found := noted(2)) in (*[noted(3)], 2):
            out.append(found)
    """,
    "branches without an if": """
        for n in range(4):
            n and n < 3 and out.append(n)
            n or out.append("none")
            match n:
                case 1 | 2 if n > 1:
                    out.append("two")
                case other:
                    out.append(other)
    """,
    "generators and classes": """
        '''A docstring.'''
        from __future__ import annotations
        class Counter:
            __count = 0
            for _ in range(2):
                __count += 1
            def items(self):
                while self.__count < 5:
                    self.__count += 1
                    yield self.__count
        out += [*Counter().items(), __doc__]
    """,
    "an error and its line": """
        def failing():
            yield 1
            raise KeyError("second")
        try:
            for each in failing():
                out.append(each)
        except KeyError as error:
            out += [error.args, error.__traceback__.tb_lineno]
    """,
    "an item lives no longer": """
        import weakref
        class Batch: pass
        for batch in (Batch() for _ in range(2)):
            reference = weakref.ref(batch)
            del batch
            out.append(reference())
    """,
}


@pytest.fixture(autouse=True)
def probe(monkeypatch):
    monkeypatch.setattr(builtins, PROBE, probes._Probe(), raising=False)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_the_same_with_probes(name):
    source, plain, probed = textwrap.dedent(PROGRAMS[name]), {"out": []}, {"out": []}
    exec(compile(source, "train.py", "exec"), plain)
    exec(probes.compiled(source.encode(), "train.py"), probed)
    assert PROBE in probed
    assert probed["out"] == plain["out"] != []


def test_a_function_with_probes_works_in_another_process():
    names = {}
    exec(probes.compiled(b"def f(n):\n  while n < 5:\n    n += 2\n  return n", "train.py"), names)
    sent = pickle.loads(pickle.dumps(names[PROBE]))
    assert b"tfmem" not in pickle.dumps(names[PROBE])
    assert type(names["f"])(names["f"].__code__, {PROBE: sent})(0) == 6


@pytest.mark.parametrize(
    ("body", "works", "leaves"),
    [
        ("print(f'{float(loss):.2f}')", False, ""),
        ("model.save(path)", False, ""),
        ("logging.info('done'); break", False, "loop"),
        ("raise ValueError('diverged')", False, "script"),
        ("self.model.stop_training = True", False, "fit"),
        ("evaluate(); sys.exit()", True, "script"),
        ("base.trainable = True", True, ""),
        ("kept.append(outputs)", True, ""),
        ("print(model.predict(x))", True, ""),
    ],
)
def test_what_an_arm_does(body, works, leaves):
    _, arm = arms_of(ast.parse(f"if step > 9: {body}").body[0], [], in_loop=True)
    assert (arm.works, arm.leaves) == (works, leaves)


def test_what_follows_a_branch_is_an_arm_if_the_other_skips_it():
    branch, *rest = ast.parse("if step < 900: continue\nsample()").body
    assert [arm.works for arm in arms_of(branch, rest, in_loop=True)] == [True, False]


@pytest.mark.parametrize(
    ("body", "is_text"),
    [
        ("text = ''\nif seconds > 9: text += str(int(seconds))\nreturn text", True),
        ("text = 'a'\nif seconds > 9: text = seconds\nreturn text", False),
        ("if seconds > 9: model(x)\nreturn 'done'", False),
        ("if seconds > 9: run.rows = 99\nreturn f'{seconds}'", False),
    ],
)
def test_a_function_that_only_makes_text_is_told_from_one_that_works(body, is_text):
    [function] = ast.parse("def spell(seconds):\n" + textwrap.indent(body, " ")).body
    assert only_makes_text(function) == is_text
