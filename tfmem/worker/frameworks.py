"""Which backend a script runs on. Each that it uses gets a monitor, and one gives the answer."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from tfmem.capture.scripts import ScriptFacts
from tfmem.capture.workload import BACKENDS, FRAMEWORKS
from tfmem.errors import TfmemError
from tfmem.job.channel import Channel
from tfmem.job.protocol import Job, Measurement, Unmeasured
from tfmem.job.source import Script
from tfmem.job.versions import has_jax, what_is_lacking
from tfmem.worker.backends import part_of
from tfmem.worker.error_boundary import Call
from tfmem.worker.events import SLIGHT_BYTES
from tfmem.worker.keras.calls import KerasCalls
from tfmem.worker.keras.layer_calls import is_keras_3
from tfmem.worker.monitor import Monitor
from tfmem.worker.patches import KERAS_CONFIG, after_import, patch
from tfmem.worker.trainer import Trainers


def _keras_backend() -> str:
    config = sys.modules.get(KERAS_CONFIG)
    name = getattr(config, "_BACKEND", None) if "keras.src.backend.common" in sys.modules else None
    return str(name or os.environ.get("KERAS_BACKEND") or "tensorflow")


class _ChosenBackend:
    """An import finder that only sets Keras's backend, over any that the script has chosen."""

    def __init__(self, name: str) -> None:
        self._name = os.environ["KERAS_BACKEND"] = name

    def find_spec(self, name: str, *_: Any) -> None:
        if name in ("keras", "tensorflow"):
            os.environ["KERAS_BACKEND"] = self._name


class Frameworks:
    def __init__(self, job: Job, facts: ScriptFacts, folder: Path, channel: Channel) -> None:
        assert isinstance(job.source, Script)
        self._arguments, self._facts, self._pid = (job, facts, folder, channel), facts, os.getpid()
        self._simulated, self._python = job.kind == "simulated", job.target.python
        self._monitors: dict[str, Monitor] = {}
        self._started: set[str] = set()
        if job.source.changes.backend:
            sys.meta_path.insert(0, _ChosenBackend(job.source.changes.backend))
        self._keras = KerasCalls(job, facts, self._monitors, self._monitor_of)
        Trainers(job.source, facts, self._monitors)
        after_import("tensorflow", self._on_tensorflow)
        after_import(KERAS_CONFIG, self._on_keras)
        after_import("jax", self._on_jax)
        after_import("torch", self._on_torch)
        for name in BACKENDS:
            patch(f"start_{name}", functools.partial(self._on_start, name))

    def _monitor(self, name: str) -> Monitor | None:
        is_new = name not in self._monitors and os.getpid() == self._pid
        if is_new and not what_is_lacking(name, None):
            self._monitors[name] = Monitor(name, *self._arguments)
        return self._monitors.get(name)

    def _monitor_of(self, model: Any) -> Monitor | None:
        name = _keras_backend() if is_keras_3(model) else "tensorflow"
        return self._monitor(name) if name in BACKENDS else None

    def _on_tensorflow(self, _: Any) -> None:
        if _keras_backend() not in ("jax", "torch"):  # under which TensorFlow only reads data
            self._monitor("tensorflow")

    def _on_jax(self, _: Any) -> None:
        if has_jax():
            part_of("jax", "on_import").prepare(self._arguments[0])

    def _on_torch(self, _: Any) -> None:
        self._monitor("torch")

    def _on_keras(self, config: Any) -> None:
        if config.backend() not in BACKENDS:
            patch("make_layer", self._refuse_layer)  # as Keras may be imported and never used
        elif config.backend() == "jax":  # the others get theirs as they are imported
            self._monitor("jax")

    def _refuse_layer(self, call: Call) -> Any:
        if isinstance(call.arguments[0], sys.modules["keras"].layers.Layer):
            raise TfmemError(_why_refused(None, self._python))
        return call()

    def _on_start(self, name: str, start: Call) -> Any:
        if name in self._started or os.getpid() != self._pid:
            return start()
        self._started.add(name)
        is_tensorflow = name == "tensorflow"
        monitor = self._monitors.get(name) if is_tensorflow else self._monitor(name)
        # A script may hide the card from TensorFlow in order to leave it to another.
        return (
            monitor.open(start, is_tensorflow and (has_jax() or "torch" in sys.modules))
            if monitor
            else start()
        )

    def finish(self, error: BaseException | None) -> Measurement | Unmeasured:
        facts, monitors = self._facts, self._monitors
        measuring = [each for each in monitors.values() if each.is_measuring]
        if not measuring:
            reasons = (each.why_unmeasured for each in reversed(monitors.values()))
            return Unmeasured(
                facts, next(filter(None, reasons), None) or _why_refused(error, self._python)
            )
        peaks = {each: max(each.watcher.backend.live_and_peak()[1]) for each in measuring}

        def claim(monitor: Monitor) -> tuple[bool, bool, bool]:
            """TensorFlow may only be reading data, so another backend that did any work wins."""
            is_other = monitor is not monitors.get("tensorflow") and peaks[monitor] > 0
            return monitor.training_steps > 0, peaks[monitor] > SLIGHT_BYTES, is_other

        chosen = max(measuring, key=lambda each: (*claim(each), peaks[each]))
        for name, other in ((name, each) for name, each in monitors.items() if each is not chosen):
            if other.training_steps or peaks.get(other, 0) > SLIGHT_BYTES:
                facts.not_reached.append(f"the work that it gave to {FRAMEWORKS[name]}")
            if name == "tensorflow" and other.is_measuring and self._simulated:
                # Only tfmem has kept its pool small, unless the script has settings of its own.
                facts.tensorflow_is_greedy = not other.session.devices.own_settings
            other.discard()
        return self._keras.finish(chosen.finish(error), chosen.models)


def _why_refused(error: BaseException | None, python: str | None) -> str | None:
    name, missing = _keras_backend(), getattr(error, "name", None)
    for other in BACKENDS[1:]:
        is_plain = other in sys.modules and "tensorflow" not in sys.modules
        if (other in (name, missing) or is_plain) and (lack := what_is_lacking(other, python)):
            return f"The script runs on {FRAMEWORKS[other]}, for which tfmem needs {lack}"
    if name in BACKENDS:
        return None
    return (
        f"The script runs Keras on the {name} backend, which tfmem cannot measure. To measure it "
        "on another, add --backend=tensorflow or --backend=jax, or set KERAS_BACKEND=tensorflow."
    )
