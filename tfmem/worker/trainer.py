"""transformers' `Trainer`: shortening its loop, and giving it another batch size or a remedy."""

import itertools
import math
import sys
from collections import deque
from collections.abc import Mapping, Sized
from typing import Any

from tfmem.capture.scripts import SLIGHT, ScriptFacts
from tfmem.job.source import Script
from tfmem.worker.backends import part_of
from tfmem.worker.error_boundary import Call
from tfmem.worker.monitor import Monitor
from tfmem.worker.patches import patch
from tfmem.worker.script.batches import scan
from tfmem.worker.script.phases import place_of_call
from tfmem.worker.script.spots import add_spot, spot_at
from tfmem.worker.stack import is_users_file

_FEW_BATCHES = 24  # in all, which are run whole
_SETTLING = 3  # steps, before each jump and after the last
_EVENTS = ("on_step_begin", "on_step_end", "on_epoch_begin", "on_epoch_end", "on_evaluate")


class Trainers:
    def __init__(self, script: Script, facts: ScriptFacts, monitors: Mapping[str, Monitor]) -> None:
        self._changes, self._facts, self._monitors = script.changes, facts, monitors
        self._batch = None if script.takes_batch else script.changes.batch_size
        self._jumps, self._largest = deque[int](), deque[Any]()
        self._live = deque[int](maxlen=_SETTLING + 1)  # after each step since the last jump
        self._unseen: int | None = None
        patch("set_trainer_up", self._on_arguments)
        patch("begin_trainer", self._on_begin)
        patch("feed_trainer", self._on_batches)
        patch("end_trainer_step", self._on_step_end)

    def _on_arguments(self, call: Call) -> Any:
        given, changes, training = call.arguments[0], self._changes, self._facts.training
        torch = sys.modules.get("torch")
        if not (torch and "torch" in self._monitors and torch.cuda.is_available()):
            return call()
        half = "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
        for place in place_of_call()[:1]:
            add_spot(training.arguments, spot_at(*place, half))
        lacks = {
            "mixed_precision": not (given.fp16 or given.bf16),
            "recompute": not given.gradient_checkpointing,
            "lighter_optimizer": "adam" in str(given.optim).lower(),
        }
        training.open_to_trainer = [name for name, is_open in lacks.items() if is_open]
        size, parts = (
            self._batch or given.per_device_train_batch_size,
            changes.gradient_accumulation,
        )
        self._facts.note_batch(size, 0)
        given.per_device_train_batch_size = -(-size // parts)
        given.gradient_accumulation_steps *= parts
        given.gradient_checkpointing = changes.recompute or given.gradient_checkpointing
        given.optim = "adafactor" if changes.lighter_optimizer else given.optim
        if changes.mixed_precision and lacks["mixed_precision"]:
            setattr(given, half, True)
        return call()

    def _on_begin(self, call: Call) -> Any:
        handler, given, state = call.arguments[:3]
        monitor, loader = self._monitors.get("torch"), handler.train_dataloader
        if isinstance(samples := getattr(loader, "dataset", None), Sized):
            self._facts.training.samples = len(samples)
        for held in (self._jumps, self._largest, self._live):
            held.clear()
        batches = (state.max_steps - state.global_step) * given.gradient_accumulation_steps
        if not (monitor and monitor.shortening and batches > _FEW_BATCHES):
            return call()
        source = part_of("torch", "data").Batches(getattr(loader, "base_dataloader", loader))
        seconds, untraced = monitor.shortening.limit.scan_seconds, monitor.shortening.untraced
        picks = scan(source, source, None, seconds, untraced)
        if picks.error:  # which it will meet for itself
            return call()
        self._largest += picks.special + picks.first[1:] * picks.vary
        self._unseen = picks.doubt
        turns = [state.save_steps] if given.save_strategy == "steps" else []
        if given.eval_strategy == "steps":
            turns.append(state.eval_steps * max(math.ceil(given.eval_delay / state.eval_steps), 1))
        end = state.max_steps - _SETTLING
        self._jumps += sorted({*(turn for turn in turns if turn < end), end})
        return call()

    def _on_batches(self, call: Call) -> Any:
        """Once the optimizer has its state, gives it the batches that may need most."""
        batches = call()[0]
        for place in range(len(batches) if self._live else 0):
            if self._largest:
                batches[place] = self._largest.popleft()
        return call.result

    def _on_step_end(self, call: Call) -> Any:
        handler, _, state = call.arguments[:3]
        monitor = self._monitors.get("torch")
        if not (self._jumps and monitor and monitor.shortening):
            return call()
        self._live.append(monitor.live_bytes() or 0)
        live = list(self._live)
        grows = all(later - earlier > SLIGHT for earlier, later in itertools.pairwise(live))
        if len(live) > _SETTLING and not (grows or self._largest):
            if (step := self._jumps.popleft()) > state.global_step:
                state.global_step, phase = step, monitor.phase
                phase.shortened, phase.batches_seen = True, self._unseen
                for name in _users_callbacks(handler.callbacks):
                    monitor.shortening.not_reached[f"most calls of the callback {name}"] = None
            self._live.clear()
            monitor.shortening.limit.renew()
        return call()


def _users_callbacks(callbacks: list[Any]) -> list[str]:
    """Those that could act at a step or an epoch that is skipped."""
    return [
        type(each).__name__
        for each in callbacks
        if any(is_users_file(getattr(each, name).__code__.co_filename) for name in _EVENTS)
    ]
