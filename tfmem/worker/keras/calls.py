"""The one hook on `fit`, `evaluate` and `predict`, which tells the monitor of their backend."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfmem.capture.scripts import PhaseKind, Release, ScriptFacts, ScriptPhase
from tfmem.job.protocol import Job, Measurement
from tfmem.job.source import Script
from tfmem.keras_arguments import by_name, flatten
from tfmem.structs import replace
from tfmem.worker.error_boundary import Call
from tfmem.worker.keras import layer_calls
from tfmem.worker.keras.clues import KerasClues
from tfmem.worker.keras.layer_calls import LayerCall
from tfmem.worker.keras.model_facts import describe_models
from tfmem.worker.keras.shortening import KerasShortening
from tfmem.worker.keras.switches import Switches
from tfmem.worker.keras.training_data import with_first_batch_noted
from tfmem.worker.monitor import Monitor
from tfmem.worker.patches import patch
from tfmem.worker.script.phases import place_of_call
from tfmem.worker.script.sampling import host_bytes
from tfmem.worker.script.source_code import loop_around
from tfmem.worker.stack import name_of_line, users_frames

_FUNCTIONS: dict[PhaseKind, str] = {
    "fit": "train_function",
    "evaluate": "test_function",
    "predict": "predict_function",
}
_MOST_MODELS = 100


class KerasCalls:
    def __init__(
        self,
        job: Job,
        facts: ScriptFacts,
        monitors: Mapping[str, Monitor],
        monitor_of: Callable[[Any], Monitor | None],
    ) -> None:
        """`monitors` are those that there are so far, and `monitor_of` gives that of a model."""
        assert isinstance(job.source, Script)
        self._facts, self._monitors, self._monitor_of = facts, monitors, monitor_of
        self._is_trial = job.is_trial
        self._switches = Switches(job.source, facts, monitors)
        self._clues = KerasClues(facts.clues, job.kind == "simulated")
        simulated = job.kind == "simulated"
        self._shortening = KerasShortening(self._clues.note_call) if simulated else None
        # These are weak, or a model's weights would never be freed.
        self._called = weakref.WeakValueDictionary[int, Any]()
        self._fitted = weakref.WeakValueDictionary[int, Any]()
        for kind in _FUNCTIONS:
            patch(kind, functools.partial(self._on_call, kind))
        patch("end_epoch", self._on_epoch_end)
        patch("clear_session", self._on_release)
        patch("collect_garbage", self._on_collection)
        layer_calls.listen(self._on_layer)

    def _on_call(self, kind: PhaseKind, call: Call) -> Any:
        given = by_name(call.function, call.arguments[1:], call.options)
        monitor = self._monitor_of(model := call.get(0, "self"))
        if given is None or monitor is None or monitor.watcher.is_tracing():
            return call()
        if not monitor.is_own_thread_in_keras_call:
            given = self._switches.before_call(kind, model, given, monitor)
        untraced = getattr(model, _FUNCTIONS[kind], None) is None
        kind = "validation" if given.get("_use_cached_eval_dataset") else kind
        call.arguments, call.options = (model,), given
        with (
            monitor.keras_call(kind, model, untraced) as phase,
            self._clues.around(phase, model, given),
        ):
            if kind == "fit":
                self._before_fit(phase, model, monitor)
            if kind == "fit" and self._is_trial and not phase.steps:
                call.options = with_first_batch_noted(given, phase.batch_sizes.update)
            if self._shortening and monitor.shortening:
                monitor.given([given.get("x"), given.get("batch_size")])
                result = self._shortening.run(call, phase, monitor.shortening, monitor.watcher)
            else:
                result = call()
            if kind == "predict" and monitor.watcher.backend.name != "tensorflow":  # which tells it
                size = sum(getattr(each, "nbytes", 0) for each in flatten(result))
                phase.output_bytes = max(phase.output_bytes, size)
            return result

    def _before_fit(self, phase: ScriptPhase, model: Any, monitor: Monitor) -> None:
        """Notes what the earlier models have left behind."""
        if id(model) in self._fitted or phase.steps:
            return
        phase.live_bytes_before, phase.host_bytes_before = monitor.live_bytes(), host_bytes()
        if len(self._fitted) > 1 and not self._facts.models_held_by:
            self._facts.models_held_by = _holder_of(set(self._fitted))
        self._fitted[id(model)] = model

    def _on_epoch_end(self, call: Call) -> None:
        call()
        for monitor in self._monitors.values():
            monitor.epoch_ended()

    def _on_collection(self, call: Call) -> Any:
        result = self._on_release(call)
        for monitor in self._monitors.values():
            monitor.early_frees.script_collected(call.get(0, "generation"))
        return result

    def _on_release(self, call: Call) -> Any:
        result, place = call(), place_of_call()
        for monitor in self._monitors.values() if place else ():
            in_a_loop = monitor.is_in_keras_call or any(loop_around(*each) for each in place)
            if (monitor.training_steps or monitor.other_steps) and not in_a_loop:
                live, where = monitor.live_bytes(), name_of_line(*place[0])
                self._facts.release = None if live is None else Release(where, live)
        return result

    def _on_layer(self, call: LayerCall) -> None:
        if call.is_outermost:
            if len(self._called) < _MOST_MODELS:
                self._called[id(call.layer)] = call.layer
            self._switches.before_layer(call, self._monitor_of(call.layer))

    def finish(self, measured: Measurement, others: Sequence[Any]) -> Measurement:
        """Adds what is known of the script's models, of which `others` are not Keras's."""
        self._clues.finish()
        if self._facts.ending == "finished" and not measured.failed_hooks:
            self._switches.require_applied()
        models = [*self._called.values(), *others]
        found = describe_models(models, measured.phases, measured.devices[0].label)
        measured.model = replace(found, shared_layers=measured.model.shared_layers)
        return measured


def _holder_of(models: set[int]) -> str | None:
    """A variable of the user's that holds several of the models, or things that hold them."""
    for frame in users_frames():
        for name, value in (frame.f_globals | frame.f_locals).items():
            if isinstance(value, list | dict | tuple | set):
                found = [value]
                for _ in range(4):  # as from a list to a History, its attributes and its model
                    inner = (each for each in found if id(each) not in models)
                    plain = [each for each in inner if not isinstance(each, type | type(sys))]
                    found = [e for e in found if id(e) in models] + gc.get_referents(*plain[:2000])
                if len(models.intersection(map(id, found))) > 1 and not name.startswith("__"):
                    return str(name)
    return None
