"""Finding the loop, the statement or the call that holds a line of a script."""

import ast
import functools
import linecache
from collections.abc import Iterator

Loop = ast.For | ast.While


@functools.cache
def tree_of(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The statements that hold a line, outermost first."""
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno"):
            yield from _around(child, line)
        elif child.lineno <= line <= (getattr(child, "end_lineno", None) or 0):
            yield child
            yield from _around(child, line)


@functools.cache
def loop_around(file: str, line: int) -> Loop | None:
    """The innermost loop of the same function that holds a line."""
    loop = None
    for node in _around(tree_of(file), line):
        if isinstance(node, Loop):
            loop = node
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            loop = None
    return loop


def statement_at(file: str, line: int) -> tuple[int, str]:
    """The first line of the statement that holds a line, and its indent."""
    statements = [node for node in _around(tree_of(file), line) if isinstance(node, ast.stmt)]
    first = statements[-1].lineno if statements else line
    text = linecache.getline(file, first)
    return first, text[: len(text) - len(text.lstrip())].strip("\r\n")


def receiver_at(file: str, line: int, method: str) -> str | None:
    """The code for the object whose method is called on a line."""
    calls = (node for node in ast.walk(tree_of(file)) if isinstance(node, ast.Call))
    for call in (each for each in calls if each.lineno <= line <= (each.end_lineno or 0)):
        if isinstance(call.func, ast.Attribute) and call.func.attr == method:
            return ast.unparse(call.func.value)
    return None
