"""Telling a script's monitor what happens on PyTorch."""

from typing import Any

import torch

from tfmem.job.protocol import Job, Refused
from tfmem.job.source import Script
from tfmem.worker.backends.torch import compiler, data
from tfmem.worker.backends.torch.backend import Backend
from tfmem.worker.backends.torch.distributed import RankZero
from tfmem.worker.backends.torch.step_finder import StepFinder
from tfmem.worker.backends.torch.switches import Switches
from tfmem.worker.error_boundary import Call
from tfmem.worker.events import Compilation, Events
from tfmem.worker.keras.steps import KerasSteps
from tfmem.worker.patches import patch
from tfmem.worker.tensorflow_beside import tensorflow_has_card


class ScriptWatcher:
    sees_every_step, work_in_a_part = False, 200_000
    batches_of, hold_predictions = data.AdapterBatches, data.SkippedPredictions
    sizes = staticmethod(data.sizes)

    def __init__(self, events: Events, job: Job) -> None:
        assert isinstance(job.source, Script)
        self._events, self._simulated = events, job.kind == "simulated"
        self.backend = Backend(is_physical=not self._simulated)
        KerasSteps(events, self.backend.name, lambda _: None)
        self._finder = StepFinder(events, self.backend)
        Switches(job.source, events, self.backend, self._finder)
        patch("record_history", self._on_own_history)
        patch("compile_torch", self._on_compile)
        if self._simulated:
            self.backend.on_refusal = self._on_refusal
            RankZero(job.target.gpus)
            patch("start_loader", self._on_pass)

    def work_done(self) -> int:
        return self.backend.allocations()

    def is_tracing(self) -> bool:
        return compiler.is_compiling()

    def number_of(self, scalar: Any) -> float | None:
        return self.backend.operators.values.number_of(scalar) if self.backend.operators else None

    def hold(self, size: int) -> object:
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    def unraised_error(self) -> BaseException | None:
        return None

    def finish(self) -> Compilation:
        facts = self._events.facts
        facts.tensorflow_has_card = facts.tensorflow_is_greedy or tensorflow_has_card()
        words = "a part of it" if self._finder.has_compiled else None
        return Compilation(words, models=self._finder.models)

    def _on_refusal(self, _: Refused) -> None:
        self._events.step_failed(torch.OutOfMemoryError())

    def _on_compile(self, call: Call) -> Any:
        self._events.found_new_work()
        return call()

    def _on_pass(self, call: Call) -> Any:
        loader, iterator = call.arguments[0], call()
        if data.is_cut_from_tensors(loader):
            batches = data.Batches(loader)
            batches.count, batches.is_fixed, batches.can_vary = len(loader), True, False
            self._events.pass_began(iterator, batches)
        return iterator

    def _on_own_history(self, call: Call) -> None:
        """There can be only one. What a simulated run would save of its own is thrown away."""
        if self.backend.history.is_switching:
            call()
        elif not self._simulated:
            torch.cuda.init()  # and so tfmem's own
            self._events.own_profile_began()
            call()
            if not (call.get(0, "enabled") or not (call.arguments or "enabled" in call.options)):
                self._events.own_profile_ended()
