"""Rewriting the user's code as it is compiled, so that its loops and conditions can be followed.

Each probe is a call, `__tfmem__(number, value)`, that stands where the value did. No line moves
and no file changes, so AutoGraph, which reads the file, converts the code as it was written.
"""

import ast
import builtins
import importlib.machinery
import re
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from tfmem.worker import error_boundary
from tfmem.worker.error_boundary import Call, hooked
from tfmem.worker.script import results
from tfmem.worker.script.arms import (
    PROBE,
    Arm,
    arms_of,
    arms_of_choice,
    assigned_in,
    name_of,
    only_makes_text,
)
from tfmem.worker.script.conditions import PURE, Condition, is_variable
from tfmem.worker.script.sites import ForSite, NextSite, answer
from tfmem.worker.stack import is_users_file

_READS_BYTECODE = re.compile(r"jit\b|vectorize|stencil|cfunc")  # decorators, such as Numba's
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

_sites: list[Callable[[Any], Any]] = []


class _Probe:
    def __call__(self, number: int, value: Any) -> Any:
        return value if error_boundary.is_being_compiled() else _sites[number](value)

    def __reduce__(self) -> Any:
        """A function that is sent to another process takes a probe that only returns its value."""
        return getattr, ({}, "get")


def install() -> None:
    """Has every module of the user's rewritten as it is imported."""
    setattr(builtins, PROBE, _Probe())
    loader: Any = importlib.machinery.SourceFileLoader
    loader.get_code = hooked(loader.get_code, _on_import, "rewrite")


def _on_import(call: Call) -> Any:
    loader, code = call.arguments[0], call()
    is_users = is_users_file(loader.path)
    return compiled(loader.get_data(loader.path), loader.path) if is_users else code


def compiled(source: bytes, file: str) -> CodeType:
    with warnings.catch_warnings():  # which compiling it without probes has given already
        warnings.simplefilter("ignore")
        tree = Rewriter(file).visit(ast.parse(source, file))
        return compile(tree, file, "exec", dont_inherit=True)


def _probed(site: Callable[[Any], Any], value: ast.expr) -> ast.expr:
    _sites.append(site)
    call = ast.Call(ast.Name(PROBE, ast.Load()), [ast.Constant(len(_sites) - 1), value], [])
    return ast.fix_missing_locations(ast.copy_location(call, value))


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """What is within a node, but for the functions that it defines."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _FUNCTIONS):
            yield child
            yield from _own_nodes(child)


def _is_a_question(value: ast.expr | None) -> bool:
    if isinstance(value, ast.BoolOp):
        return any(map(_is_a_question, value.values))
    return isinstance(value, ast.Compare) or isinstance(getattr(value, "op", None), ast.Not)


class Rewriter(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self._file, self._function = file, ""
        self._loop: ForSite | None = None
        self._rest: list[ast.stmt] = []  # of the block, after the statement that is being visited

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for name, value in ast.iter_fields(node):
            if isinstance(value, ast.AST):
                setattr(node, name, self.visit(value))
            elif isinstance(value, list):
                for index, each in enumerate(value):
                    if isinstance(each, ast.If):
                        self._rest = value[index + 1 :]
                    value[index] = self.visit(each) if isinstance(each, ast.AST) else each
        return node

    def visit_Module(self, node: ast.Module) -> ast.AST:
        """Makes the probe a global too, as only those go with a function that is pickled."""
        self.generic_visit(node)
        start = ast.get_docstring(node) is not None
        start += sum(getattr(each, "module", None) == "__future__" for each in node.body)  # type: ignore[assignment]
        node.body.insert(start, ast.ImportFrom("builtins", [ast.alias(PROBE)], 0))
        return ast.fix_missing_locations(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, float):
            results.note_setting(node.value)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_read = any(_READS_BYTECODE.search(ast.unparse(each)) for each in node.decorator_list)
        if is_read or only_makes_text(node):
            return node
        around, self._loop, self._function = (self._loop, self._function), None, node.name
        self.generic_visit(node)
        self._loop, self._function = around
        return node

    def _visit_loop(self, node: ast.For) -> ast.AST:
        site = ForSite(self._file, node.lineno, assigned_in(node.body))
        around, self._loop = self._loop, site
        self.generic_visit(node)
        self._loop = around
        # A generator's loop runs at the pace of whatever takes from it.
        if not any(isinstance(n, ast.Yield | ast.YieldFrom | ast.Await) for n in _own_nodes(node)):
            node.iter = _probed(site, node.iter)
        return node

    visit_For = _visit_loop

    def visit_While(self, node: ast.While) -> ast.AST:
        """Turns it into an endless `for`, whose first statement leaves when the test fails."""
        yields = any(isinstance(n, ast.Yield | ast.YieldFrom | ast.Await) for n in _own_nodes(node))
        if node.orelse or yields:
            return self.generic_visit(node)
        leave = ast.copy_location(ast.If(node.test, [ast.Pass()], [ast.Break()]), node.test)
        target = ast.Name("__tfmem_turn__", ast.Store())
        endless = ast.parse('__import__("itertools").repeat(None)', mode="eval").body
        for part in ast.walk(endless):
            ast.copy_location(part, node.test)
        loop = ast.For(target, endless, [leave, *node.body], [])
        return self._visit_loop(ast.fix_missing_locations(ast.copy_location(loop, node)))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_next = isinstance(node.func, ast.Name) and node.func.id == "next"
        if is_next and node.args and is_variable(node.args[0]):
            node.args[0] = _probed(NextSite(), node.args[0])
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        arms = arms_of(node, self._rest, self._loop is not None)
        self.generic_visit(node)
        node.test = self._condition(node.test, arms)
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """Turns a statement such as `is_due and work()` into the `if` that it stands for."""
        if not isinstance(value := node.value, ast.BoolOp):
            return self.generic_visit(node)
        *first, last = value.values
        test = ast.BoolOp(value.op, first) if first[1:] else first[0]
        work: list[ast.stmt] = [ast.copy_location(ast.Expr(last), last)]
        is_and = isinstance(value.op, ast.And)
        branch = ast.If(test, work, []) if is_and else ast.If(test, [ast.Pass()], work)
        self._rest = []
        return self.visit_If(ast.fix_missing_locations(ast.copy_location(branch, node)))

    def visit_Match(self, node: ast.Match) -> ast.AST:
        """Follows whether a variable is each of the whole numbers that its cases name."""
        patterns = (each for case in node.cases for each in ast.walk(case.pattern))
        counts = [each.value for each in patterns if type(getattr(each, "value", None)) is int]  # type: ignore[attr-defined]
        self.generic_visit(node)
        if isinstance(node.subject, ast.Name) and counts:
            name = node.subject.id
            code = f"({', '.join(f'{name} == {count}' for count in counts)}, {name})[-1]"
            subject: Any = ast.parse(code, mode="eval").body
            for part in ast.walk(subject):
                ast.copy_location(part, node.subject)
            tests, arms = subject.value.elts, (Arm(), Arm())
            tests[:-1] = [self._condition(each, arms, is_kept=True) for each in tests[:-1]]
            node.subject = subject
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = self._condition(node.test, arms_of_choice(node))
        return node

    def _visit_answer(self, node: ast.Assign | ast.Return) -> ast.AST:
        """Follows a condition whose answer is kept or returned, to be acted on elsewhere."""
        self.generic_visit(node)
        if node.value and _is_a_question(node.value):
            name = name_of(node.targets[0]) if isinstance(node, ast.Assign) else self._function
            arm = Arm(assigns=frozenset([name]))
            node.value = self._condition(node.value, (arm, arm), is_kept=True)
        return node

    visit_Assign = visit_Return = _visit_answer

    def _condition(self, test: ast.expr, arms: tuple[Arm, Arm], is_kept: bool = False) -> ast.expr:
        if isinstance(test, ast.Constant):
            return test
        condition = Condition(self._file, test.lineno, arms, self._loop, self._function, is_kept)
        condition.test = test = self._with_terms_recorded(test, condition)
        return _probed(lambda value: answer(condition, value), test)

    def _with_terms_recorded(self, node: Any, condition: Condition) -> Any:
        """Probes the calls and the like in a test, which it would not be safe to make again."""
        if not isinstance(node, ast.expr) or is_variable(node):
            return node
        if isinstance(node, ast.Starred):
            node.value = self._with_terms_recorded(node.value, condition)
            return node
        if not isinstance(node, PURE):
            return _probed(condition.recorder(node), node)
        for name, value in ast.iter_fields(node):
            if isinstance(value, list):
                value[:] = [self._with_terms_recorded(each, condition) for each in value]
            else:
                setattr(node, name, self._with_terms_recorded(value, condition))
        return node
