"""Training scripts from a seed: a loop, a way of counting, and something that takes memory late.

The grammar only aims at a size. What a script needs is whatever the oracle measures.
"""

import random
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from benchmarks.shortening import parts
from benchmarks.shortening.parts import Counter, Data, Loop

LIMIT_MIB = 128
# Some work takes twice what it aims at. Even then no script is so near that fragmentation decides.
_SMALL_MIB, _LARGE_MIB = (24, 32), (256, 320)
_T = TypeVar("_T")
_Event = Callable[[], str]  # writes what is done at each tick


@dataclass
class Script:
    name: str
    is_meant_to_fit: bool
    backend: str = "tensorflow"
    computed: list[str] = field(default_factory=list)  # expressions that only a real run can read
    traits: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # of which train.py is run

    @property
    def rests_on_values(self) -> bool:
        return bool(self.computed)


def generate(seed: int, number: int, on_torch: bool = False) -> Script:
    """Every second script is meant to fit."""
    script = Script(f"{seed}-{number:03}", is_meant_to_fit=number % 2 == 0)
    script.name += "-torch" * on_torch
    _Writer(script).write(on_torch)
    return script


def _with_body(code: str, body: list[str]) -> str:
    text = "\n".join(filter(None, body)) or "pass"
    return re.sub(r"(?m)^( *)BODY$", lambda line: textwrap.indent(text, line[1]), code)


def _when(condition: str, *body: str) -> str:
    return _with_body(f"if {condition}:\n    BODY" if condition else "BODY", list(body))


class _Writer:
    def __init__(self, script: Script) -> None:
        self._script, self._random = script, random.Random(script.name)
        self._first: list[str] = []  # before the model is compiled
        self._start: list[str] = []  # before the loop
        self._end: list[str] = []
        self._mib = self._random.randint(*_SMALL_MIB if script.is_meant_to_fit else _LARGE_MIB)

    def _pick(self, trait: str, table: dict[str, _T]) -> _T:
        """A choice among those that the script's backend has."""
        modules = {"tensorflow": "tf.", "torch": "torch."}
        others = [each for name, each in modules.items() if name != self._script.backend]
        names = [name for name in table if not any(each in repr(table[name]) for each in others)]
        self._script.traits[trait] = name = self._random.choice(names)
        return table[name]

    def write(self, on_torch: bool) -> None:
        script, chance = self._script, self._random.random
        script.backend = "torch" if on_torch else "jax" if chance() < 0.25 else "tensorflow"
        self._is_fit = chance() < 0.4
        loop = self._pick("loop", parts.FITS if self._is_fit else parts.OWN_LOOPS)
        sources = {k: v for k, v in parts.DATA.items() if not (self._is_fit and k == "list")}
        self._data: Data = self._pick("data", sources)
        step = "" if self._is_fit else self._pick("step", parts.STEPS)
        counter = self._pick("counter", self._counters(loop))
        script.computed = [counter.count] if counter.is_computed else []
        event = self._pick("event", self._events())

        is_slow = script.rests_on_values or script.traits["event"] == "work on a result"
        is_slow |= script.traits.get("step") == "eager tape"
        epochs = 30 if is_slow else self._random.choice([30, 50, 80])
        steps = 10 if is_slow else self._random.choice([20, 40])
        self._total = epochs if loop.by_epoch else epochs * steps
        self._k = int(self._total * self._random.uniform(0.3, 0.85))
        is_apart, is_shared = chance() < 0.6, "run." in counter.count
        self._t = "count" if is_apart and not is_shared else counter.count
        chores = self._random.sample(list(parts.CHORES), self._random.randint(0, 3))
        script.traits |= {f"chore {number}": name for number, name in enumerate(chores, 1)}
        body = [event(), *(self._fill(parts.CHORES[name]) for name in chores)]

        imports, definition = parts.IMPORTS, ""
        if script.backend == "tensorflow":
            imports += "\nimport tensorflow as tf"
        if script.rests_on_values and "torch." in step:  # as the oracle reads them on TensorFlow
            script.traits["step"], step = "train_on_batch", parts.STEPS["train_on_batch"]
        imports += "\nimport torch" * ("torch." in step)
        if is_apart:
            definition, body = self._set_apart(body, None if is_shared else counter.count)
        if definition and self._pick("file", {"the same": False, "another": True}):
            script.files["helpers.py"] = f"{imports}\n\n{definition}\n"
            definition = "from helpers import " + re.findall(r"\w+", definition)[1]
        main = "\n".join(
            filter(None, [counter.start, *self._start, self._loop(loop, body, counter)])
        )
        main = "\n".join([main, *self._end])
        if self._pick("scope", {"module": False, "function": True}):
            main = _with_body("def main():\n    BODY\n\nmain()", [main])
        sizes = f"EPOCHS, STEPS, TOTAL = {epochs}, {steps}, {epochs * steps}"
        blocks = [imports, sizes, parts.MODEL, *self._first, "compile_model()", self._data.code]
        script.files["train.py"] = (
            "\n\n".join(filter(None, [*blocks, step, definition, main])) + "\n"
        )

    def _counters(self, loop: Loop) -> dict[str, Counter]:
        counters = parts.COUNTERS | ({} if self._is_fit else parts.LOCAL_COUNTERS)
        if not loop.by_epoch:
            counters["the optimizer's"] = parts.OPTIMIZERS_COUNT
        if loop.index and self._random.random() < 0.4:
            return {"the loop's own": Counter(loop.index)}
        return counters

    def _set_apart(self, body: list[str], count: str | None) -> tuple[str, list[str]]:
        """A definition that holds the body, and its call. It is handed the count, or finds it."""
        code, call = self._pick("place", parts.PLACES)
        code = code.replace("ARGUMENTS", "run, logs, count" if count else "run, logs")
        call = call.replace("ARGUMENTS", f"run, logs, {count}" if count else "run, logs")
        return _with_body(code, body), [call]

    def _loop(self, loop: Loop, body: list[str], counter: Counter) -> str:
        data = "data(STEPS)"
        if self._script.traits["data"] == "generator":
            data = "data(2 * TOTAL), steps_per_epoch=STEPS"
        step = [] if self._is_fit else ["logs = train(x, y)"]
        if step and not self._data.stretches:
            step.insert(0, "x = np.tile(x, (1, run.scale, 1))")
        if self._script.backend == "jax" and self._is_fit and not loop.by_epoch:
            step = ["self.model  # without which JAX's variables have no values during fit"]
        return _with_body(loop.code.replace("DATA", data), [*step, *body, counter.tick])

    def _fill(self, code: str, **more: object) -> str:
        usual = {"t": self._t, "k": self._k, "total": self._total, "mib": self._mib}
        return code.format_map(usual | more)

    def _events(self) -> dict[str, _Event]:
        events: dict[str, _Event] = {
            "work at a count": self._work_at_a_count,
            "work on a result": self._work_on_a_result,
            "work after the loop": self._work_after_the_loop,
            "leak": self._leak,
            "bounded store": self._bounded_store,
        }
        if self._data.stretches or not self._is_fit:
            events |= {"longer batches": self._longer_batches, "schedule": self._schedule}
        if not (self._is_fit or self._script.computed):
            events["unfreezing"] = self._unfreezing
        if self._script.is_meant_to_fit:
            events |= {"nothing": str, "work that is never due": self._work_never_due}
        return events

    def _work(self, **more: object) -> str:
        return self._fill(self._pick("work", parts.WORK), **more)

    def _work_at_a_count(self) -> str:
        return _when(self._fill(self._pick("when", parts.MOMENTS)), self._work())

    def _work_never_due(self) -> str:
        return _when(self._fill(self._pick("when", parts.NEVER)), self._work(mib=_LARGE_MIB[0]))

    def _work_on_a_result(self) -> str:
        result = self._pick("when", parts.RESULTS)
        self._start.append(result.start)
        self._script.computed.append(result.condition)
        return _when(result.condition, result.then, self._work())

    def _work_after_the_loop(self) -> str:
        self._end.append(self._work())
        return ""

    def _leak(self) -> str:
        when = self._pick("when", parts.SPANS | {"every fifth tick": "{t} % 5 == 4"})
        condition = compile(self._fill(when or "True", t="t"), "<condition>", "eval")
        count = sum(eval(condition, {"t": tick}) for tick in range(self._total))
        return _when(self._fill(when), f"run.kept.append({self._fill(parts.KEPT, count=count)})")

    def _bounded_store(self) -> str:
        start, keep = self._pick("store", parts.BOUNDED)
        count = self._total // self._random.choice([3, 5, 10])
        self._start.append(self._fill(start, count=count))
        return self._fill(keep, count=count)

    def _longer_batches(self) -> str:
        early_enough = {k: v for k, v in parts.MOMENTS.items() if k != "at the last tick"}
        when = self._pick("when", early_enough | parts.SPANS)
        return _when(self._fill(when), self._data.set_scale.format(self._mib))

    def _schedule(self) -> str:
        return self._data.set_scale.format(self._fill(self._pick("when", parts.SCHEDULES)))

    def _unfreezing(self) -> str:
        self._first.append(f"base.trainable, run.scale = False, {self._mib}")
        again = "run.compile()" if self._script.traits["step"] == "train_on_batch" else ""
        return _when(self._fill("{t} == {k}"), "run.base.trainable = True", again)
