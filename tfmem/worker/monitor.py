"""Measuring a script: its phases, a trace of their steps, and a sample after each step."""

import atexit
import ctypes
import functools
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from tfmem.capture.layout import PROFILE_FOLDER
from tfmem.capture.scripts import PhaseKind, Sample, ScriptFacts, ScriptPhase, Spot
from tfmem.device.cards import CONTEXT_RANGE_BYTES
from tfmem.device.size_errors import is_op_error, outcome_of, outcome_on_card
from tfmem.errors import NoDeviceError, TfmemError
from tfmem.job.channel import Channel
from tfmem.job.protocol import Doing, Job, Measurement, PhaseReading
from tfmem.job.source import Script
from tfmem.keras_arguments import leading_sizes
from tfmem.text import plural
from tfmem.units import MIB
from tfmem.worker import uncomputed
from tfmem.worker.backends import part_of
from tfmem.worker.error_boundary import Call, EnoughSteps, guarded
from tfmem.worker.events import SETUP, Batches, Watcher
from tfmem.worker.script import feeds
from tfmem.worker.script.early_frees import EarlyFrees
from tfmem.worker.script.padding import padding
from tfmem.worker.script.phases import Phases, place_of_call, place_of_loop
from tfmem.worker.script.sampling import Sampler, host_bytes
from tfmem.worker.script.selections import note_selections
from tfmem.worker.script.shortening import Shortening
from tfmem.worker.script.spots import add_spot, name_of, spot_at
from tfmem.worker.script.tracing import Tracer
from tfmem.worker.session import Session

_MOST_BUFFERED = 8 * MIB  # of the profiler's events: more would look like a leak on the host
_SECONDS_BETWEEN_NEWS, _SECONDS_BETWEEN_LOOKS = 5, 0.25


class Monitor:
    """Follows what a script does on one backend, which tells it of each event."""

    def __init__(
        self, backend: str, job: Job, facts: ScriptFacts, folder: Path, channel: Channel
    ) -> None:
        assert isinstance(job.source, Script)
        self._job, self.facts, self._folder, self._channel = job, facts, folder, channel
        self._simulated, self._most_steps = job.kind == "simulated", job.source.steps
        self._own_folder = folder / backend  # for its trace, as a script may use two backends
        self._phases, self._lock = Phases(self._take_peak, self._on_new_phase), threading.RLock()
        self.shortening = None
        if self._simulated and self._most_steps is None:
            self.shortening = Shortening(
                job.source,
                facts,
                self._phases,
                self._untraced,
                lambda: self._figures()[0],
                self._pool_bytes,
                self._is_in_a_step,
            )
        self.stretch, self.training_steps, self.other_steps = SETUP, 0, 0
        self.is_measuring = self._is_stopping = self._has_ended = False
        self.why_unmeasured: str | None = None
        self._fitting: list[Any] = []
        self._in_calls: list[tuple[PhaseReading, ScriptPhase]] = []
        self._sampled: ScriptPhase | None = None
        self._failed_step: str | None = None  # whose error the script may go on from
        self._stops, self._updates = 0, Counter[int]()
        self._host_floor = 0  # what the process held when the profiler was last emptied
        self._told = 0.0  # when the user last heard of progress
        self._unraised_error = functools.cache(self._wait_for_the_device)
        self.watcher: Watcher = part_of(backend, "events").ScriptWatcher(self, job)
        self._cannot_reset = backend != "tensorflow"  # its count of the peak, for each phase
        self.models: Sequence[Any] = ()  # once it has finished
        self.early_frees = EarlyFrees(
            facts, self.live_bytes, self.watcher.work_done, frees_in_line=backend == "torch"
        )
        if self.shortening:
            self.shortening.watcher = self.watcher
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "is_measuring", False))

    def open(self, start: Call, may_be_unused: bool) -> Any:
        """Starts the framework with the job's settings, as the script first needs a device."""
        try:
            self.session = Session(self._job, self._own_folder, self.watcher.backend)
        except TfmemError as error:
            why = f"Nothing was measured: {error}." if isinstance(error, NoDeviceError) else error
            if self._simulated and not may_be_unused:
                raise TfmemError(why) from None
            advice = "" if self._simulated else " A simulated card needs no GPU: try --card=t4."
            self.why_unmeasured = f"{why}{advice}"
            return start()
        started = start()
        self._sampler = Sampler(self._folder, self.session, self.facts)
        self._tracer = Tracer(self.session, self._end_reading, self.watcher)
        self.is_measuring = True
        if self._simulated:
            self.early_frees.watch()
        atexit.register(self._unraised_error)  # so that it runs before the framework's own handler
        if not (self._simulated and self.watcher.sees_every_step):
            threading.Thread(target=guarded(self._look_on, "long_work"), daemon=True).start()
        return started

    @property
    def phase(self) -> ScriptPhase:
        return self._phases.current()

    @property
    def is_in_keras_call(self) -> bool:
        return bool(self._phases.calls)

    @property
    def is_own_thread_in_keras_call(self) -> bool:
        return self._phases.is_in_call

    def live_bytes(self) -> int | None:
        return self._figures()[0] if self.is_measuring else None

    def _figures(self) -> tuple[int, int]:
        """What is live and the peak, each on the device where it is highest."""
        live, peak = self.watcher.backend.live_and_peak()
        return max(live), max(peak)

    def _pool_bytes(self) -> int:
        """About the most that the pool of a simulated card can reach."""
        card, told = self._job.target.simulated_card, self.watcher.backend.read_devices()[0]
        usual = card.total_bytes - card.reserve_bytes - CONTEXT_RANGE_BYTES[0]
        return told.limit_bytes or self.session.devices.limit_bytes or usual

    def _is_in_a_step(self) -> bool:
        return self.stretch != SETUP or self.watcher.is_tracing()

    def _take_peak(self) -> int:
        return self.watcher.backend.take_recent_peak() if self.is_measuring else 0

    def _untraced(self) -> AbstractContextManager[None]:
        return self._tracer.paused() if self.is_measuring else nullcontext()

    def found_new_work(self) -> None:
        if self.is_measuring:
            self._tracer.resume()
        if self.shortening:
            self.shortening.found_new_work()

    def _on_new_phase(self) -> None:
        self.found_new_work()
        self._told = 0

    def paused_between_ops(self) -> None:
        if self.is_measuring:
            self._tracer.empty()

    def own_profile_began(self) -> None:
        if self.is_measuring:
            self._tracer.give_way()

    def own_profile_ended(self) -> None:
        if self.is_measuring:
            self._tracer.take_over()

    def epoch_ended(self) -> None:
        if self.is_measuring:
            self._sampler.end_epoch()

    def pass_began(self, iterator: Any, batches: Batches) -> None:
        if self.shortening:
            feeds.data_sets[iterator] = batches

    def given(self, inputs: Any) -> None:
        if not self.is_in_keras_call:
            padding.look_at(inputs)
        if self.shortening:
            self.shortening.given(inputs)

    def updated(self, optimizer: int) -> None:
        if self.shortening:
            self.shortening.updates[optimizer] += 1
            self._updates[optimizer] += 1

    def skipped_updates(self, optimizer: int) -> int:
        made = self._updates[optimizer]
        return self.shortening.updates[optimizer] - made if self.shortening else 0

    @contextmanager
    def keras_call(self, kind: PhaseKind, model: Any, untraced: bool) -> Iterator[ScriptPhase]:
        if not untraced:
            self._stop_if_out_of_time(None)
        fitted, stretch = [model] if kind == "fit" else [], self.stretch
        self._fitting += fitted
        try:
            with self._phases.keras_call(kind, untraced) as phase:
                if not phase.steps:
                    self._channel.send(Doing(f"starting {phase.name}"))
                yield phase
        finally:
            del self._fitting[len(self._fitting) - len(fitted) :]
        self.stretch = stretch  # as a step that found no more data has begun and not ended
        if self._is_stopping and fitted:
            self._stop_at_step()
        if untraced:
            self.found_new_work()

    def end_stretch(self, then: str) -> None:
        if self.is_measuring:
            self._tracer.end_stretch()
            self._phases.stretch_ended(in_step=self.stretch != SETUP)
        self.stretch = then

    def _end_reading(self, completed: bool) -> None:
        self.session.end_phase(self.stretch, completed)
        if self.stretch != SETUP and (
            self._phases.calls or (self._cannot_reset and place_of_loop())
        ):
            self._in_calls.append((self.session.phases[-1], self.phase))

    def note_spot(self, spots: list[Spot], model: Any) -> None:
        for place in place_of_call()[:1] if model is None else place_of_loop()[-1:]:
            add_spot(spots, spot_at(*place, "" if model is None else name_of(model)))

    def trains_on(self, inputs: Any) -> None:
        if self._job.is_trial and not self.is_in_keras_call:
            phase = self.phase
            if phase.kind != "training":  # which it is once it has taken a step
                phase.batch_sizes |= leading_sizes(inputs)

    def step_failed(self, error: Exception) -> None:
        """Notes an op's failure that the step's size, or the simulation, may have caused."""
        misfit, ran_out_of_data = outcome_on_card(error), type(error).__name__ == "OutOfRangeError"
        if self.shortening and self.shortening.has_pipeline_failed:
            ran_out_of_data, self.shortening.has_pipeline_failed = True, False
        may_be_simulations = self._simulated and is_op_error(error) and not ran_out_of_data
        if misfit == "out_of_memory" and self.shortening:
            self.shortening.ran_out_of_memory(training=self.stretch not in (SETUP, "inference"))
        if misfit == "failed" or (may_be_simulations and not misfit):
            self._failed_step = f"the end of {self.phase.name}, where an op failed"

    def stepped(self, training: bool) -> None:
        with self._lock:
            self.training_steps += training
            self.other_steps += not training
            if not self.is_measuring:
                return
            self.facts.release = None  # as the pool is in use again
            self.early_frees.look(has_stepped=True)
            phase = self._phases.step(training)
            self._record_step(phase, training)
        if self.shortening:
            self.shortening.stepped(training)
            self._stop_if_out_of_time(phase)
        if not training or self._most_steps is None or self.training_steps < self._most_steps:
            return
        # On a simulated card, fit goes on to its validation and callbacks, which can harm
        # nothing. On a real one they might save a half-trained model over a good one.
        if self._simulated and self._fitting and not self._is_stopping:
            self._fitting[-1].stop_training = self._is_stopping = True
        else:
            self._stop_at_step()

    def _record_step(self, phase: ScriptPhase, training: bool) -> None:
        if training or not (self.training_steps or phase.kind == "predict"):
            if phase is not self._sampled and phase.steps == 1:
                self._sampler.begin_phase()
            step, self._sampled = self.training_steps or self.other_steps, phase
            self._sampler.after_step(step, training, lambda: self._sample(step, training))
        self._tracer.stepped()
        # On a real device the script's own output is the news, after each phase's first step.
        is_due = self._simulated and time.monotonic() > self._told + _SECONDS_BETWEEN_NEWS
        if phase.steps and (is_due or (not self._told and (phase.steps > 1 or self._phases.calls))):
            self._told = time.monotonic()
            self._channel.send(Doing(f"running {phase.name}, step {phase.steps:,}"))

    def _sample(self, step: int, training: bool) -> Sample:
        host, traced = host_bytes(), self.session.tracing
        self._host_floor = self._host_floor or host
        if self._simulated and traced and host > self._host_floor + _MOST_BUFFERED:
            self._tracer.empty()
            host = self._host_floor = host_bytes()
        live, peak = self._figures()
        live -= self.shortening.ledger.taken if self.shortening else 0  # for steps that never ran
        return Sample(step, training, live, peak, host, traced and not self._simulated)

    def _look_on(self) -> None:
        """Keeps the trace and the time bounded through work that comes with no event."""
        done = 0
        while not self._has_ended:
            before, done = done, self._tracer.bound()
            if done != before and self.shortening and self.shortening.spend(_SECONDS_BETWEEN_LOOKS):
                self._note_stop("the end of a long loop or what follows it")
                main = ctypes.c_ulong(threading.main_thread().ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(EnoughSteps))
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _stop_if_out_of_time(self, phase: ScriptPhase | None) -> None:
        if self.shortening and self.shortening.is_out_of_time():
            self._note_stop(self.shortening.what_is_left(phase))
            raise EnoughSteps

    def _stop_at_step(self) -> None:
        self._note_stop(f"what comes after {plural(self._most_steps or 0, 'training step')}")
        raise EnoughSteps

    def _note_stop(self, not_reached: str) -> None:
        self._stops += 1
        if self._stops == 1:
            self.facts.not_reached.append(not_reached)
        elif self._simulated and self._stops > 2:  # the script has swallowed the exception
            os._exit(0)

    def _wait_for_the_device(self) -> BaseException | None:
        self._has_ended = True
        self.early_frees.look()  # first, as waiting may itself use the card
        return self.watcher.unraised_error() if self.is_measuring else None

    def discard(self) -> None:
        """Drops what was measured, as the script's work was on another backend."""
        self._has_ended = True
        self.own_profile_began()
        shutil.rmtree(self._own_folder, ignore_errors=True)

    def finish(self, error: BaseException | None) -> Measurement:
        """Returns what was measured. The facts already say how the script ended."""
        facts, unraised = self.facts, self._unraised_error()
        error = error if outcome_of(error) else unraised or error
        self._tracer.give_way(completed=error is None)
        facts.phases = self._phases.finish(in_step=self.stretch != SETUP)
        self.is_measuring = False
        numbers = {id(phase): number for number, phase in enumerate(facts.phases)}
        for reading, phase in self._in_calls:
            reading.script_phase = numbers.get(id(phase))
        if self._stops and facts.ending == "finished":
            facts.ending = "steps"
        if self._failed_step and facts.ending == "finished":
            facts.not_reached.append(self._failed_step)
        facts.not_reached += self.shortening.finish() if self.shortening else []
        facts.steps, facts.calls_at_once = self.training_steps, self._phases.most_threads
        guarded(note_selections, "selections")()
        facts.invented_reads = list(uncomputed.reads)
        compilation = self.watcher.finish()
        self.models = compilation.models
        self._sampler.finish(facts)
        for trace in self._own_folder.glob(PROFILE_FOLDER):
            trace.rename(self._folder / PROFILE_FOLDER)
            self._own_folder.rmdir()
        return self.session.finish(
            error or (SystemExit(facts.exit_status) if facts.ending == "error" else None),
            compiled=compilation.words,
            step_compiled=compilation.step,
            calls_compiled=compilation.calls,
            failed_in=self.stretch,
            script=facts,
        )
