"""Getting through a whole script on the simulated card, and saying what had to be left out."""

from collections.abc import Callable

from tfmem.capture.scripts import ScriptPhase
from tfmem.job.source import SIMULATED_TIMEOUT, Script
from tfmem.worker.script.batches import Untraced
from tfmem.worker.script.branches import BranchWatch
from tfmem.worker.script.dataset_loops import DatasetLoops
from tfmem.worker.script.phases import Phases, place_of_call, place_of_loop
from tfmem.worker.script.source_code import is_plainly_endless
from tfmem.worker.script.time_limit import TimeLimit
from tfmem.worker.stack import name_of_line

_STEPS_OF_AN_ENDLESS_LOOP = 100  # of any kind, of which an eager training step makes two


class Shortening:
    def __init__(
        self,
        script: Script,
        phases: Phases,
        untraced: Untraced,
        live_and_peak: Callable[[], tuple[int, int]],
    ) -> None:
        self.limit, self.watch = TimeLimit(script.timeout or SIMULATED_TIMEOUT), BranchWatch()
        self.untraced = untraced
        self.loops = DatasetLoops(phases, self.limit, self.watch, untraced, live_and_peak)
        self.bounded_calls: set[object] = set()  # of Keras's, which will soon end by themselves

    def stepped(self, training: bool) -> None:
        self.limit.step()
        self.loops.steps[training] += 1

    def spend(self, seconds: float) -> bool:
        return not self.bounded_calls and self.limit.spend(seconds)

    def is_out_of_time(self) -> bool:
        if self.limit.steps == _STEPS_OF_AN_ENDLESS_LOOP and (place := place_of_loop()):
            return is_plainly_endless(*place[0]) and not self.bounded_calls
        return self.limit.used >= 1 and not self.bounded_calls

    def what_is_left(self, phase: ScriptPhase | None) -> str:
        place = place_of_loop()
        if phase and phase.kind == "predict" and place[:1] == place_of_call()[:1]:
            return f"the end of {phase.name} or what follows it"
        loop = f"the loop at {name_of_line(*place[0])}" if place else "a library's loop"
        return f"the end of {loop} or what follows it"

    def not_reached(self) -> list[str]:
        return [*self.loops.not_reached, *self.watch.not_reached()]
