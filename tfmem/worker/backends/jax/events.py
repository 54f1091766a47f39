"""Telling a script's monitor what happens on JAX."""

import concurrent.futures
import functools
from typing import Any

import jax

from tfmem.device.size_errors import outcome_of
from tfmem.job.protocol import Job
from tfmem.worker.backends.jax import data, values
from tfmem.worker.backends.jax.backend import Backend
from tfmem.worker.backends.jax.counts import Counts
from tfmem.worker.backends.jax.step_finder import StepFinder
from tfmem.worker.error_boundary import Call
from tfmem.worker.events import Compilation, Events
from tfmem.worker.keras.steps import KerasSteps
from tfmem.worker.patches import patch
from tfmem.worker.tensorflow_beside import tensorflow_has_card


class ScriptWatcher:
    sees_every_step, work_in_a_part = False, 20_000
    batches_of, hold_predictions = data.AdapterBatches, data.SkippedPredictions
    sizes = staticmethod(data.sizes)

    def __init__(self, events: Events, job: Job) -> None:
        self._events, self._simulated, self.backend = events, job.kind == "simulated", Backend()
        KerasSteps(events, self.backend.name, self._wait_for)
        self._finder = StepFinder(events, self.backend, self._wait_for)
        patch("compile_jax", self._on_compile)
        patch("hand_over_results", self._on_hand_over)
        patch("start_jax_profiler", self._on_own_profile)
        patch("stop_jax_profiler", self._on_own_profile_ended)
        self._counts = Counts(events) if self._simulated else None
        if self._counts:
            patch("add_to_variable", values.add_on_host)
            patch("set_variable", values.assign_from_host)
            patch("read_array", functools.partial(values.read_in_python, self._counts))

    def number_of(self, scalar: Any) -> float | None:
        return values.number_of(self._counts, scalar)

    def work_done(self) -> int:
        return self.backend.allocations()

    def is_tracing(self) -> bool:
        return False

    def hold(self, size: int) -> object:
        return jax.numpy.zeros(1 << size.bit_length() - 3)  # as each size is compiled

    def _wait_for(self, results: Any) -> None:
        if self.backend.is_tracing:  # for otherwise it would only slow the script
            jax.block_until_ready(results)

    def unraised_error(self) -> BaseException | None:
        try:
            self.backend.synchronise()
            if (
                self._simulated and not self.backend.is_stuck
            ):  # which queues behind the work whose results were dropped
                jax.numpy.zeros(()).block_until_ready()
        except (RuntimeError, ValueError) as error:
            if outcome_of(error):
                return error.with_traceback(None)
        return None

    def finish(self) -> Compilation:
        facts = self._events.facts
        facts.traces = self._finder.retraced
        facts.tensorflow_has_card = facts.tensorflow_is_greedy or tensorflow_has_card()
        # Either way, it is XLA that orders the ops and times their algorithms.
        has_steps = any(each.kind != "other" for each in facts.phases)
        words = "the whole step" if has_steps and not facts.peaks_eagerly else "each op on its own"
        return Compilation(words, step=True)

    def _on_compile(self, call: Call) -> Any:
        try:
            return call()
        finally:
            self._finder.compilations += 1
            self._events.found_new_work()

    def _on_hand_over(self, call: Call) -> None:
        """Keras runs callbacks on other threads, which hold a step's results until they get to it.

        On a busy machine those scalars would add to the peak, and be taken for variables.
        """
        call()
        if self._simulated or self.backend.is_tracing:
            concurrent.futures.wait(call.arguments[0]._futures)

    def _on_own_profile(self, call: Call) -> None:
        jax.devices()  # which starts JAX, and so tfmem's own trace
        self._events.own_profile_began()
        call()

    def _on_own_profile_ended(self, call: Call) -> None:
        call()
        self._events.own_profile_ended()
