"""Getting through a whole script on the simulated card, and saying what had to be left out."""

import functools
import inspect
import itertools
import math
import operator
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tfmem.capture.scripts import ScriptFacts, ScriptPhase
from tfmem.job.source import SIMULATED_TIMEOUT, Script
from tfmem.keras_arguments import flatten
from tfmem.worker import uncomputed
from tfmem.worker.error_boundary import guarded
from tfmem.worker.events import Watcher
from tfmem.worker.script import decisions, results, sites
from tfmem.worker.script.batches import Untraced
from tfmem.worker.script.conditions import Condition
from tfmem.worker.script.counters import Counters
from tfmem.worker.script.feeds import Feed, Seen
from tfmem.worker.script.growth import Ledger
from tfmem.worker.script.loops import Memory, Pass
from tfmem.worker.script.phases import Phases, place_of_call, place_of_loop
from tfmem.worker.script.sites import ForSite, NextSite
from tfmem.worker.script.state import State
from tfmem.worker.script.time_limit import TimeLimit
from tfmem.worker.stack import name_of_line, users_frames

_FIRST_READINGS = 3  # of a condition outside any loop, which show whether it rests on results


class _Thread(threading.local):
    is_fetching = False

    def __init__(self) -> None:
        self.passes: list[Pass] = []  # that are under way, outermost first
        self.feeds: dict[NextSite, Feed] = {}


class Shortening:
    watcher: Watcher

    def __init__(
        self,
        script: Script,
        facts: ScriptFacts,
        phases: Phases,
        untraced: Untraced,
        live_bytes: Callable[[], int],
        pool_bytes: Callable[[], int],
        is_in_a_step: Callable[[], bool],
    ) -> None:
        self.limit, self.ledger = (
            TimeLimit(script.timeout or SIMULATED_TIMEOUT),
            Ledger(facts, pool_bytes),
        )
        self.untraced, self.is_in_a_step, self._live_bytes = untraced, is_in_a_step, live_bytes
        self.facts, self._phases, self.began = facts, phases, time.monotonic()
        self.bounded: set[object] = set()  # loops and calls, which will soon end by themselves
        facts.carries_growth = True
        self.steps = Counter[bool]()  # by whether they trained
        self.new_work = self.changes = self.iterations = 0  # counts that only rise
        self.updates = Counter[int]()  # by the identity of each optimizer
        self._is_failing = self._was_training = False
        self.has_pipeline_failed = False  # the script's own, inside the step that is under way
        self.not_reached: dict[str, None] = {}
        self._conditions: dict[Condition, None] = {}
        self._memories, self._thread = dict[object, Memory](), _Thread()
        self._lengths = script.lengths
        self.open_own_loop = guarded(self._open_own_loop, "loop")
        self.feed_for = guarded(self._feed_for, "next")
        self.decide = guarded(self._decide, "condition")

    def stepped(self, training: bool) -> None:
        if not self.steps:
            for value in self.state_of([]).floats():
                results.note_setting(value)
        self.limit.step()
        self._is_failing &= self._was_training != training
        self.steps[training] += 1
        sites.shortening, sites.thread.steps = self, sites.thread.steps + 1

    def ran_out_of_memory(self, training: bool) -> None:
        """A step has failed. It is lost unless one like it succeeds in the same iteration."""
        self._is_failing, self._was_training = True, training
        self.facts.lost_steps = self.facts.lost_steps or 0
        sites.shortening, sites.thread.steps = self, sites.thread.steps + 1

    def count_lost_steps(self) -> bool:
        """Returns whether the iteration that has just ended lost its step."""
        was_lost, self._is_failing = self._is_failing, False
        if was_lost:
            self.facts.lost_steps = (self.facts.lost_steps or 0) + 1
        return was_lost

    def found_new_work(self) -> None:
        self.new_work, self.changes = self.new_work + 1, self.changes + 1
        self.limit.renew()

    def given(self, inputs: Any) -> None:
        """Notes the shapes that a step is about to be given."""
        if not self.ledger.is_idle and not self.is_in_a_step():
            self.ledger.settle(self._live_bytes())
        if self._thread.passes:
            shapes = tuple(str(getattr(each, "shape", "")) for each in flatten(inputs))
            self._thread.passes[-1].shapes.given.add(shapes)

    def figures(self) -> tuple[int, int, int]:
        """What is live, what skipped iterations would have added to it, and the recent peak."""
        live = self._live_bytes()
        peak = max(self._phases.take_recent_peak(), live) + self.ledger.unheld
        return *self.ledger.settle(live), peak

    def state_of(self, roots: list[Any]) -> State:
        return State(list(users_frames()), [self.updates, *roots], self.watcher.number_of)

    def open(
        self, key: object, phase: ScriptPhase, state: State | None, site: object = None
    ) -> Pass:
        if key not in self._memories:
            seen = functools.partial(Seen, length=self._lengths.get(phase.where or ""))
            self._memories[key] = Memory(seen=defaultdict(seen))
        memory = self._memories[key]
        loop = Pass(self, memory, Counters(state, memory.rates) if state else None, phase, site)
        for outer in self._thread.passes:
            outer.is_outer, outer.unit = True, outer.unit.replace("step", "iteration")
        self._thread.passes.append(loop)
        self.bounded.add(loop)
        return loop

    def _open_own_loop(self, site: ForSite, source: Iterator[Any], taken: int) -> Pass:
        place = ((site.file, site.line), *place_of_call()[1:])
        loop = self.open(place, self._phases.loop_at(place), self.state_of([]), site)
        loop.index = taken
        if not isinstance(source, itertools.repeat) or operator.length_hint(source):
            loop.feed = Feed(source, loop.memory.seen[None], self.watcher, taken)
            loop.feed.steps = self.steps
        return loop

    def close(self, loop: Pass) -> None:
        self.bounded.discard(loop)
        self._thread.passes = [each for each in self._thread.passes if each is not loop]
        self._thread.feeds = self._thread.feeds if self._thread.passes else {}
        self.limit.renew()

    def found_end_late(self, where: str, length: int) -> None:
        """Notes the length of a loop's data, with which another run can shorten it rightly."""
        self.facts.lengths.setdefault(where, length)
        self.not_reached[f"the last batches of the loop at {where}"] = None

    def is_outermost(self, loop: Pass) -> bool:
        return self._thread.passes[:1] == [loop]

    def position_of(self, loop: Pass) -> tuple[int, int | None]:
        """How many of its iterations have gone, over all its passes, and how many there are."""
        at, of = 0.0, 1.0
        for each in self._thread.passes[: self._thread.passes.index(loop) + 1]:
            if each is not loop and each.feed and each.feed.seen.is_opaque:
                continue  # whose iterations do different things
            length = each.expected_length
            at, of = (at * length if length < math.inf else 0) + each.index, of * length
        return int(at), int(of) if of < math.inf else None

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Around the script's data pipeline, whose conditions say nothing of the innermost loop."""
        before, self._thread.is_fetching = self._thread.is_fetching, True
        try:
            yield
        finally:
            self._thread.is_fetching = before

    def _feed_for(self, site: NextSite, iterator: Any) -> Feed | None:
        thread = self._thread
        if not thread.passes or thread.is_fetching or not isinstance(iterator, Iterator):
            return None
        feed = thread.feeds.get(site)
        if feed is None or feed.iterator is not iterator:
            seen = thread.passes[-1].memory.seen[site]
            feed = thread.feeds[site] = Feed(iterator, seen, self.watcher, site.calls - 1)
            feed.ends_the_loop = False
        for loop in thread.passes:
            loop.feeds[site] = feed
        return feed

    def _decide(self, condition: Condition, value: Any, frame: FrameType) -> bool | None:
        """Reads a condition, and returns the answer that the script is to get if tfmem gives it."""
        thread, is_new = self._thread, condition.read_at != self.iterations
        condition.read_at = self.iterations
        if not (condition.is_open or thread.passes):
            return None
        is_in_the_data = (
            thread.is_fetching
            or frame.f_code.co_name == "__getitem__"
            or bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
        )
        has_results = not (condition.builds or self.is_in_a_step())
        values = condition.read(frame, self.watcher.number_of, has_results)
        self._conditions[condition], inner = None, None
        if thread.passes and is_new:
            for loop in reversed(thread.passes):
                forecast = loop.turns.forecast(condition, is_in_the_data)
                forecast.add(loop.index, values, loop.landed_at)
                forecast.inner, inner = inner or forecast.inner, forecast
        condition.is_open = condition.times_read < _FIRST_READINGS
        if not (has_results and condition.is_up_to_a_result(values)):
            return None
        condition.rests_on_results, condition.is_open = True, decisions.is_unsettled(condition)
        is_tensor = getattr(value, "shape", None) is not None and not hasattr(value, "itemsize")
        if is_tensor and self.watcher.number_of(value) is None:
            made_up = False
        else:
            made_up = value if condition.is_kept else bool(value)
        is_ending = bool(thread.passes) and all(loop.is_ending for loop in thread.passes)
        chosen = decisions.choose(condition, made_up, is_ending)
        if chosen is not None and condition.arms[chosen].works and not condition.taken[chosen]:
            self.facts.forced_branches = list(
                dict.fromkeys([*self.facts.forced_branches, str(condition)])
            )
        return chosen

    def spend(self, seconds: float) -> bool:
        return not self.bounded and self.limit.spend(seconds)

    def is_out_of_time(self) -> bool:
        return self.limit.used >= 1 and not self.bounded

    def what_is_left(self, phase: ScriptPhase | None) -> str:
        place = place_of_loop()
        if phase and phase.kind == "predict" and place[:1] == place_of_call()[:1]:
            return f"the end of {phase.name} or what follows it"
        loop = f"the loop at {name_of_line(*place[0])}" if place else "a library's loop"
        return f"the end of {loop} or what follows it"

    def finish(self) -> list[str]:
        """Returns what was not reached."""
        self.count_lost_steps()
        for each in (
            each for each in self._conditions if each.rests_on_results and not each.is_kept
        ):
            uncomputed.steering.pop(f"{each} (Python)", None)  # as its arms are taken or named
        branches = (f"the branch at {each}" for each in self._conditions if each.unreached())
        return list(self.not_reached | dict.fromkeys(branches))
