"""Finding where a script gives the card an array whose size it chose by uncomputed results.

Nothing can be followed through NumPy as it runs, so the source is read instead, starting from the
lines that took such results. A typical find is `model(images[scores > 0.9])`.
"""

import ast
from collections.abc import Collection, Iterable, Mapping, Sequence

from tfmem.worker import uncomputed
from tfmem.worker.script.arms import assigned_in, name_of
from tfmem.worker.script.library_calls import (
    NOTHING,
    Rests,
    after_call,
    is_given_a_size,
    joined,
    takes_all_at_once,
    values_of,
)
from tfmem.worker.script.source_code import tree_of
from tfmem.worker.stack import name_of_line, users_files

Line = tuple[str, int]
Names = dict[str, Rests]

_DEEPEST = 12  # of calls within calls


def note_selections() -> None:
    files = [*users_files(), *(file for file, _ in uncomputed.lines)] if uncomputed.lines else []
    for line in sized_by_results({file: tree_of(file) for file in files}, uncomputed.lines):
        uncomputed.note(f"{name_of_line(*line)} (a size chosen in Python)")


def sized_by_results(trees: Mapping[str, ast.Module], reads: Collection[Line]) -> list[Line]:
    return list(_Follower(trees, reads).found)


def _is_own(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and name_of(node.value) == "self"


def _is_a_key(index: ast.AST) -> bool:
    return isinstance(index, ast.Constant) and isinstance(index.value, str)


def _list_grown_by(statement: ast.AST) -> ast.AST | None:
    match statement:
        case ast.AugAssign(target, _, ast.List()):
            return target
        case ast.Expr(ast.Call(ast.Attribute(owner, "append" | "extend"))):
            return owner
    return None


class _Follower:
    """Goes through statements in order, and through both arms of each branch."""

    def __init__(self, trees: Mapping[str, ast.Module], reads: Collection[Line]) -> None:
        nodes = [(file, node) for file, tree in trees.items() for node in ast.walk(tree)]
        defined = [(file, node) for file, node in nodes if isinstance(node, ast.FunctionDef)]
        parameters = {node.arg for _, node in nodes if isinstance(node, ast.arg)}
        self._variables = assigned_in(trees.values()) | parameters
        self._functions = {node.name: (file, node) for file, node in defined}
        self._answers: dict[object, Rests] = {}
        self._reads, self._files = reads, [""]
        self._globals: Names = {}  # one table, as a notebook's cells share theirs
        self._attributes: Names = {}  # of every `self`
        self.found: dict[Line, None] = {}
        for self._files[0], tree in trees.items():
            self._run(tree.body, self._globals)
        self._answers.clear()  # as a function may use what was selected after its first call
        for file, function in defined:
            self._enter(file, function, {})

    def _enter(self, file: str, function: ast.FunctionDef, given: Names) -> Rests:
        key = function, frozenset(each for each in given.items() if each[1])
        if key not in self._answers and len(self._files) < _DEEPEST:
            self._answers[key] = NOTHING  # for a call of itself
            own = (each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg))
            names = self._globals | dict.fromkeys(own, NOTHING) | given
            self._files.append(file)
            self._run(function.body, names)
            self._files.pop()
            self._answers[key] = names.get("return", NOTHING)
        return self._answers.get(key, NOTHING)

    def _run(self, block: Sequence[ast.AST], names: Names) -> None:
        for place, node in enumerate(block):
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                rests = self._of(node.value, names)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, rests, names)
            elif isinstance(node, ast.AugAssign):
                self._add(node.target, self._of(node.value, names), names)
            elif isinstance(node, ast.Expr) and (grown := _list_grown_by(node)):
                self._add(grown, self._of(node.value, names), names)
            elif isinstance(node, ast.Return) and node.value:
                self._add(ast.Name("return"), self._of(node.value, names), names)
            elif isinstance(node, ast.For | ast.While):
                self._loop(node, names)
            elif isinstance(node, ast.If):
                self._branch(node, block[place + 1 :], names)
            elif isinstance(node, ast.expr):
                self._of(node, names)
            elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
                self._run(list(ast.iter_child_nodes(node)), names)

    def _branch(self, node: ast.If, rest: Sequence[ast.AST], names: Names) -> None:
        """A list that grows only when a result says so is a selection too."""
        if self._of(node.test, names):
            skipped = rest if isinstance(node.body[-1], ast.Continue) else ()
            for grown in filter(None, map(_list_grown_by, (*node.body, *node.orelse, *skipped))):
                self._add(grown, Rests.SIZE, names)
        self._run(node.body, other := dict(names))
        self._run(node.orelse, names)
        names |= {name: names.get(name, rests) | rests for name, rests in other.items()}

    def _loop(self, node: ast.For | ast.While, names: Names) -> None:
        for _ in range(2):  # as an iteration may use what the one before it selected
            before = dict(names)
            if isinstance(node, ast.For):
                self._assign(node.target, values_of(self._of(node.iter, names)), names)
            self._run([*node.body, *node.orelse], names)
            if names == before:
                return

    def _add(self, target: ast.AST, rests: Rests, names: Names) -> None:
        if isinstance(target, ast.Subscript):
            self._add(target.value, rests if _is_a_key(target.slice) else values_of(rests), names)
        elif rests:
            self._assign(target, self._of(target, names) | rests, names)

    def _assign(self, target: ast.AST, rests: Rests, names: Names) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self._assign(each, rests, names)
        elif isinstance(target, ast.Subscript):
            self._add(target, rests, names)
        elif isinstance(target, ast.Name):
            names[target.id] = rests
        elif _is_own(target):
            self._attributes[name_of(target)] = self._of(target, names) | rests

    def _of(self, node: ast.AST, names: Names) -> Rests:
        if isinstance(node, ast.Name):
            return names.get(node.id, NOTHING)
        if _is_own(node):
            return self._attributes.get(name_of(node), NOTHING)
        if isinstance(node, ast.Call):
            return self._of_call(node, names)
        if isinstance(node, ast.Subscript):
            return self._of_part(node, names)
        if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.SetComp):
            return self._of_comprehension(node.generators, node.elt, dict(names))
        inner = self._of_all(ast.iter_child_nodes(node), names)
        if isinstance(node, ast.NamedExpr):
            self._assign(node.target, inner, names)
        if isinstance(node, ast.Attribute) and node.attr in ("shape", "size", "dtype", "device"):
            return after_call(node.attr, 0, inner)
        return inner | Rests.MASK if inner and isinstance(node, ast.Compare) else inner

    def _of_all(self, nodes: Iterable[ast.AST], names: Names) -> Rests:
        return joined(self._of(each, names) for each in nodes)

    def _of_comprehension(
        self, parts: list[ast.comprehension], item: ast.AST, names: Names
    ) -> Rests:
        size = NOTHING
        for part in parts:
            self._assign(part.target, values_of(source := self._of(part.iter, names)), names)
            if Rests.SIZE in source or self._of_all(part.ifs, names):
                size = Rests.SIZE
        return size | self._of(item, names)

    def _results_in(self, end: ast.AST | None, names: Names) -> set[str]:
        parts = ast.walk(end) if end and self._of(end, names) else ()
        return {name_of(each) for each in parts if self._of(each, names)} - {""}

    def _of_part(self, node: ast.Subscript, names: Names) -> Rests:
        whole, index = self._of(node.value, names), node.slice
        for axis in index.elts if isinstance(index, ast.Tuple) else [index]:
            if isinstance(axis, ast.Slice):  # whose ends may move together, as in `i : i + 1`
                if self._results_in(axis.lower, names) != self._results_in(axis.upper, names):
                    whole |= Rests.SIZE
            elif rests := self._of(axis, names):
                whole |= Rests.SIZE if rests & (Rests.MASK | Rests.SIZE) else Rests.VALUES
            elif axis is index and not _is_a_key(index):  # one item of many
                return Rests.SIZE if Rests.PARTS in whole else values_of(whole)
        return whole

    def _of_call(self, node: ast.Call, names: Names) -> Rests:
        name, owner = name_of(node.func), getattr(node.func, "value", None)
        given = [self._of(each, names) for each in node.args]
        options = {each.arg or "": self._of(each.value, names) for each in node.keywords}
        is_scripts = not owner or _is_own(node.func)
        if is_scripts and name in self._functions:
            file, function = self._functions[name]
            own = [each.arg for each in function.args.args if each.arg != "self"]
            rests = self._enter(file, function, dict(zip(own, given, strict=False)) | options)
        else:
            rests = joined(
                [*given, *options.values(), self._of(owner, names) if owner else NOTHING]
            )
            rests |= Rests.SIZE if is_given_a_size(node, given, options) else NOTHING
            is_model = is_scripts and name in self._variables  # as is any object that it calls
            if options.get("batch_size") or (
                Rests.SIZE in rests and (is_model or takes_all_at_once(node))
            ):
                self.found[self._files[-1], node.lineno] = None
                return Rests.VALUES  # so that only the first place is named
            is_to_flags = name == "astype" and "bool" in map(name_of, node.args)
            rests = after_call("bool" if is_to_flags else name, len(given), rests)
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        is_read = any((self._files[-1], line) in self._reads for line in lines)
        return rests | Rests.VALUES if is_read else rests
