"""Telling a script's monitor what happens on TensorFlow."""

import gc
import itertools
import json
import os
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops

from tfmem.job.protocol import Job
from tfmem.simulator.environment import MOST_CARDS
from tfmem.worker.backends.tensorflow import data, shared_tracing, single_trace
from tfmem.worker.backends.tensorflow.backend import Backend
from tfmem.worker.backends.tensorflow.big_inputs import BigInputs
from tfmem.worker.backends.tensorflow.costly_calls import CostlyCalls
from tfmem.worker.backends.tensorflow.step_finder import StepFinder
from tfmem.worker.backends.tensorflow.tensor_marks import marks_of
from tfmem.worker.backends.tensorflow.values import eager
from tfmem.worker.error_boundary import Call
from tfmem.worker.events import Compilation, Events
from tfmem.worker.patches import patch


class ScriptWatcher:
    sees_every_step, work_in_a_part = True, 300_000
    batches_of, hold_predictions = staticmethod(data.batches_of), data.SkippedPredictions
    sizes, number_of = staticmethod(data.sizes), staticmethod(eager.number_of)

    def __init__(self, events: Events, job: Job) -> None:
        gc.freeze()  # so that a search for leaks need not go through TensorFlow's own objects
        self._events, self._on_card = events, job.kind != "cpu"
        self._finder, self._big_inputs = StepFinder(events), BigInputs()
        self._looks = itertools.count()
        self.backend = Backend(follows_lines=True)
        assert self.backend.sites
        self.backend.sites.mark_eager_ops()
        CostlyCalls(events, self._finder)
        patch("start_profiler", self._on_own_profile)
        patch("stop_profiler", self._on_own_profile_ended)
        patch("make_variable", self._on_variable)
        if job.kind == "simulated":
            tf.debugging.disable_traceback_filtering()  # it wraps every op that is traced, slowly
            patch("find_devices", _on_discovery)
            patch("start_pass", self._on_pass)
            patch("join_predictions", data.join_with_skipped)
            shared_tracing.install()
            single_trace.install()
            eager.install(events.paused_between_ops)

    def work_done(self) -> int:
        # Every eager tensor takes a number from this counter, and so does each look at it.
        return int(ops.uid()) - next(self._looks)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def hold(self, size: int) -> object:
        """Zeros would be computed, and their values kept on the host like a leak there."""
        return tf.raw_ops.Empty(shape=[max(size // 4, 1)], dtype=tf.float32)

    def unraised_error(self) -> None:
        """There is none, as an op raises its own."""

    def finish(self) -> Compilation:
        facts = self._events.facts
        facts.worker, facts.traces = _place_in_cluster(), self._finder.retraced
        facts.big_inputs = self._big_inputs.found(facts.steps) if self._on_card else []
        return self._finder.compilation()

    def _on_own_profile(self, call: Call) -> None:
        tf.config.list_logical_devices()  # which starts the runtime, and so tfmem's own trace
        self._events.own_profile_began()
        call()

    def _on_own_profile_ended(self, call: Call) -> None:
        call()
        self._events.own_profile_ended()

    def _on_variable(self, call: Call) -> None:
        handle = call.options.get("handle")
        # An assignment's result is a variable too, around a handle that has been seen.
        is_eager = handle is not None and not tf.is_symbolic_tensor(handle)
        if is_eager and call.options.get("shape") and not marks_of(handle).is_announced:
            marks_of(handle).is_announced = True
            self._events.found_new_work()
        call()

    def _on_pass(self, call: Call) -> Any:
        iterator = call()
        if tf.executing_eagerly():
            self._events.pass_began(iterator, data.DatasetBatches(call.arguments[0]))
        return iterator


def _on_discovery(call: Call) -> None:
    """Adds simulated cards up to the highest that the script has chosen."""
    chosen = [each.strip() for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    highest = max((int(each) for each in chosen if each.isdigit()), default=0)
    if int(os.environ["TFMEM_SIM_COUNT"]) <= highest < MOST_CARDS:
        os.environ["TFMEM_SIM_COUNT"] = str(highest + 1)
    call()


def _place_in_cluster() -> str | None:
    try:
        task = json.loads(os.environ["TF_CONFIG"])["task"]
        return f"{task['type']} {task['index']}"
    except (LookupError, TypeError, ValueError):
        return None
