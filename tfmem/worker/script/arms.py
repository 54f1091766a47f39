"""What each arm of a branch does. An arm that is not plainly harmless could use the card."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

PROBE = "__tfmem__"  # the name through which a rewritten script reaches its probes

_PRINTING = re.compile(
    r"p?print|p?format|f?str|repr|float|int|len|round|sum|min|max|join|items?|numpy|result|time"
    r"|perf_counter|now|strftime|info|debug|warn(ing)?|error|log|write|flush|close|scalar"
    r"|as_default|mean|set_description|set_postfix|get|keys|values|_?exit|quit"
    rf"|\w*(Error|Exit|Exception|Iteration)|{PROBE}"
)
_SAVING = re.compile(r"open|dump|mkdir|makedirs|save(_weights|_model|_pretrained|fig|z)?")
_OF_TEXT = ("int", "str", "round", "divmod", "format")
_DIVISIONS = (ast.Div, ast.FloorDiv, ast.Mod)


class Arm(NamedTuple):
    works: bool = False  # it calls or changes something, so the card may be used
    saves: bool = False
    leaves: Literal["", "loop", "fit", "script"] = ""
    assigns: frozenset[str] = frozenset()
    is_guarded: bool = False  # it divides by what its condition tests, so it cannot be forced


def name_of(node: ast.AST) -> str:
    """The last word of a variable, an attribute, an entry or a call."""
    if isinstance(node, ast.Subscript):
        key = getattr(node.slice, "value", None)
        return key if isinstance(key, str) else name_of(node.value)
    if isinstance(node, ast.Call):
        return name_of(node.args[1] if name_of(node.func) == PROBE else node.func)
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def assigned_in(nodes: Iterable[ast.AST]) -> frozenset[str]:
    stored = (node for node in _walk(nodes) if isinstance(getattr(node, "ctx", None), ast.Store))
    return frozenset(filter(None, map(name_of, stored)))


def _stops_fit(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and name_of(statement.targets[0]) == "stop_training"


def _is_text(node: ast.AST) -> bool:
    is_constant = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_constant or isinstance(node, ast.JoinedStr)


def _names_a_text(node: ast.AST) -> bool:
    """As `label = "cat"` does. A later branch on that name is followed by itself."""
    return (
        isinstance(node, ast.Assign) and type(node.targets[0]) is ast.Name and _is_text(node.value)
    )


def only_makes_text(function: ast.FunctionDef) -> bool:
    """As one that spells out a time does. No arm of it can use the card, or change a size."""
    nodes = list(_walk(function.body))
    assigned = (each for each in nodes if isinstance(each, ast.Assign))
    texts = {name_of(each.targets[0]) for each in assigned if _names_a_text(each)}
    texts -= {
        name_of(e.targets[0]) for e in nodes if type(e) is ast.Assign and not _names_a_text(e)
    }
    results = [each.value for each in nodes if isinstance(each, ast.Return) and each.value]
    stored = (each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store))
    return (
        bool(results)
        and all(_is_text(e) or (type(e) is ast.Name and e.id in texts) for e in results)
        and all(type(each) is ast.Name for each in stored)
        and all(name_of(e.func) in _OF_TEXT for e in nodes if isinstance(e, ast.Call))
        and not any(isinstance(each, ast.Global | ast.Nonlocal) for each in nodes)
    )


def _way_out(block: Sequence[ast.stmt], in_loop: bool) -> Literal["", "loop", "fit", "script"]:
    last = block[-1] if block else None
    if isinstance(last, ast.Break) or (in_loop and isinstance(last, ast.Return)):
        return "loop"
    exits = isinstance(last, ast.Expr) and name_of(last.value) in ("exit", "_exit", "quit")
    if exits or isinstance(last, ast.Raise):
        return "script"
    return "fit" if any(map(_stops_fit, block)) else ""


def _arm(test: ast.expr, block: list[ast.stmt], rest: list[ast.stmt], in_loop: bool) -> Arm:
    code = [each for each in (*block, *rest) if not _stops_fit(each)]
    calls = (node.func for node in _walk(code) if isinstance(node, ast.Call))
    called = {name_of(each) for each in calls if name_of(getattr(each, "value", each)) != "plt"}
    saving = set(filter(_SAVING.fullmatch, called))
    changes = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Yield, ast.YieldFrom)
    works = not all(map(_PRINTING.fullmatch, called - saving)) or any(
        isinstance(node, changes) and not _names_a_text(node) for node in _walk(code)
    )
    divisions = (n for n in _walk(code) if isinstance(getattr(n, "op", None), _DIVISIONS))
    divisors = _walk(getattr(node, "right", None) or node.value for node in divisions)  # type: ignore[attr-defined]
    is_guarded = bool(set(map(name_of, divisors)) & set(map(name_of, ast.walk(test))) - {""})
    return Arm(works, bool(saving), _way_out(block, in_loop), assigned_in(block), is_guarded)


def arms_of(branch: ast.If, rest: list[ast.stmt], in_loop: bool) -> tuple[Arm, Arm]:
    """The arms for false and for true. What follows a branch is an arm if the other skips it."""

    def arm(block: list[ast.stmt], other: list[ast.stmt]) -> Arm:
        is_skipped = other and isinstance(other[-1], ast.Continue | ast.Return | ast.Break)
        return _arm(branch.test, block, rest if is_skipped else [], in_loop)

    return arm(branch.orelse, branch.body), arm(branch.body, branch.orelse)


def arms_of_choice(choice: ast.IfExp) -> tuple[Arm, Arm]:
    return Arm(works=not _is_text(choice.orelse)), Arm(works=not _is_text(choice.body))
