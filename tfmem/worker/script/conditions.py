"""One condition in the user's code: the terms that it reads, and which way it has gone."""

import ast
import copy
import enum
import functools
import numbers
from collections import deque
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from tfmem.worker.script import results
from tfmem.worker.script.arms import PROBE, Arm, name_of
from tfmem.worker.script.results import Result
from tfmem.worker.stack import is_users_file, name_of_line, variables_of

PURE = (ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Constant, ast.Tuple, ast.List, ast.Set)

NumberOf = Callable[[Any], float | None]  # of a framework's scalar; None if it was never computed

_MOST_COPIED = 2000  # members of a container
_OF_ANY_VALUE = ("isinstance", "hasattr", "callable")


class Unread(enum.Enum):
    """Stands for the value of a term."""

    RESULT = enum.auto()  # which cannot be trusted
    SKIPPED = enum.auto()  # as the test was settled without it
    OBJECT = enum.auto()  # which is no number, and which tfmem must not keep alive
    FUNCTION = enum.auto()  # of the user's, whose own conditions are followed


class Loop(Protocol):
    assigns: frozenset[str]

    @property
    def has_stepped(self) -> bool: ...


class Term(NamedTuple):
    name: str
    code: CodeType | None  # that reads it again, if it is a variable
    within: int | None = None  # the call or entry that it is given to, by its place among the terms


def is_variable(node: ast.AST) -> bool:
    return is_variable(node.value) if isinstance(node, ast.Attribute) else type(node) is ast.Name


class Condition:
    test: ast.expr

    def __init__(
        self,
        file: str,
        line: int,
        arms: tuple[Arm, Arm],
        loop: Loop | None,
        function: str,
        is_kept: bool,
    ) -> None:
        self.file, self.line, self.arms, self.loop, self.is_kept = file, line, arms, loop, is_kept
        self.builds = function in ("__init__", "build")  # by settings, however they were reached
        self.taken = [0, 0]  # how often it was false, and true
        self.rests_on_results = self.is_in_doubt = False
        self.is_open = True  # whether tfmem may still have to give its answer
        self.times_read, self.read_at = 0, -1
        self.recorded: dict[int, Any] = {}  # by each term's place, until the test has its answer
        self._calls: list[ast.expr] = []

    def __str__(self) -> str:
        return name_of_line(self.file, self.line)

    def recorder(self, node: ast.expr) -> Callable[[Any], Any]:
        place = len(self._calls)
        self._calls.append(node)

        def record(value: Any) -> Any:
            self.recorded[place] = value
            return value

        return record

    @functools.cached_property
    def _parsed(self) -> tuple[list[Term], Callable[..., Any]]:
        """The terms, calls first, and the test as a function of their values."""
        terms = [Term(name_of(each), None) for each in self._calls]
        calls = iter(range(len(terms)))

        def add(node: ast.expr, within: int | None = None) -> int:
            code = compile(ast.Expression(node), self.file, "eval")
            terms.append(Term(name_of(node), code, within))
            return len(terms) - 1

        class ToArguments(ast.NodeTransformer):
            def visit(self, node: Any) -> Any:
                if not (is_variable(node) or isinstance(node, ast.Call)):
                    return self.generic_visit(node)
                return ast.Name(f"_{add(node) if is_variable(node) else next(calls)}", ast.Load())

        test = ast.unparse(ToArguments().visit(copy.deepcopy(self.test)))
        for place, call in enumerate(self._calls):
            for node in _variables_in(call):
                add(node, place)
        names = ", ".join(f"_{place}" for place in range(len(terms)))
        return terms, eval(f"lambda {names}: {test}")  # of operators and constants alone

    @property
    def terms(self) -> list[Term]:
        return self._parsed[0]

    @property
    def function(self) -> Callable[..., Any]:
        return self._parsed[1]

    def read(self, frame: FrameType, number_of: NumberOf, has_results: bool) -> tuple[Any, ...]:
        """The values of the terms, in a form that can be kept."""
        self.times_read += 1
        values = []
        with variables_of(frame) as variables:
            for place, term in enumerate(self.terms):
                try:
                    own = term.code and eval(term.code, frame.f_globals, variables)
                    value = _plain(own if term.code else self.recorded[place], number_of)
                except Exception:  # which the test has avoided by asking something else first
                    value = Unread.SKIPPED
                is_float = isinstance(value, float) and not results.is_setting(value)
                is_decided = term.name in results.decided_names and isinstance(value, int | str)
                values.append(Unread.RESULT if has_results and (is_float or is_decided) else value)
        for term, value in zip(self.terms, values, strict=True):
            if value is Unread.RESULT and (call := term.within) is not None:
                is_a_flag = isinstance(values[call], bool)
                if is_a_flag and self.terms[call].name not in _OF_ANY_VALUE:
                    values[call] = Unread.RESULT
        return tuple(values)

    def is_up_to_a_result(self, values: tuple[Any, ...]) -> bool:
        """Whether it could have gone either way, had a result been another."""
        if not any(each is Unread.RESULT for each in values):
            return False
        try:
            answers = [self.function(*supposing(values, each)) for each in (False, True)]
        except (TypeError, ArithmeticError, LookupError):
            return True
        return bool(answers[0]) != bool(answers[1])

    def unreached(self) -> bool:
        """Whether it has an arm that could use the card, that might be taken and was not."""
        untaken = (arm for arm, taken in zip(self.arms, self.taken, strict=True) if not taken)
        return self.is_in_doubt and any(arm.works and not arm.is_guarded for arm in untaken)


def supposing(values: tuple[Any, ...], answer: bool) -> list[Any]:
    unknown = Result(answer)
    return [unknown if each is Unread.RESULT or each is Unread.SKIPPED else each for each in values]


def _variables_in(node: ast.AST) -> list[ast.expr]:
    if is_variable(node):
        is_read = name_of(node) != PROBE and isinstance(getattr(node, "ctx", None), ast.Load)
        return [node] if is_read else []  # type: ignore[list-item]
    return [each for child in ast.iter_child_nodes(node) for each in _variables_in(child)]


def _plain(value: Any, number_of: NumberOf) -> Any:
    if value is None or isinstance(value, int | float | str | range | enum.Enum):
        return value
    if getattr(value, "shape", None) == ():
        number = value.item() if isinstance(value, numbers.Number) else number_of(value)  # type: ignore[attr-defined]
        return Unread.RESULT if number is None else number
    if isinstance(value, list | tuple | set | frozenset | deque | Mapping):
        if len(value) > _MOST_COPIED:
            return Unread.OBJECT
        return tuple(
            each if isinstance(each, int | float | str) else Unread.OBJECT for each in value
        )
    code = getattr(value, "__code__", None) or getattr(type(value).__call__, "__code__", None)
    return Unread.FUNCTION if code and is_users_file(code.co_filename) else Unread.OBJECT
