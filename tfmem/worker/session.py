"""One measurement. `diagnose`, `plan` and `run` differ only in who drives it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tfmem.capture.layout import PROFILE_FOLDER
from tfmem.capture.records import ModelFacts, SharedLayer
from tfmem.device.cards import ASSUMED_CONTEXT_BYTES, CONTEXT_RANGE_BYTES, GREEDY_SHORTFALL
from tfmem.device.nvml import ProcessMeter
from tfmem.device.size_errors import message_of, outcome_on_card
from tfmem.job.protocol import (
    DeviceReading,
    Engines,
    Job,
    Measurement,
    OpNote,
    Origins,
    PhaseReading,
    Variable,
)
from tfmem.job.versions import versions_in_use
from tfmem.simulator.environment import assumed_workspaces, constants_on, driver
from tfmem.structs import replace
from tfmem.worker import uncomputed
from tfmem.worker.convolutions import ConvolutionWatcher
from tfmem.worker.error_boundary import Abandoned, failed_hooks, fatal_errors


class Devices(NamedTuple):
    labels: list[str]
    memory_policy: str
    limit_bytes: int | None
    meters: list[ProcessMeter]  # none on the CPU
    own_settings: list[str]  # of a script's that were kept, in words
    own_growth: bool | None = None  # if one of those turns growth on or off
    allocator: str | None = None  # that it asked for in place of BFC


class Backend(Protocol):
    """What a session asks of a framework. A list has a figure for each device."""

    name: str
    convolutions: ConvolutionWatcher | None  # on a simulated card, once it is open

    def open(self, job: Job) -> Devices: ...
    def read_devices(self) -> list[DeviceReading]: ...
    def live_and_peak(self) -> tuple[list[int], list[int]]: ...
    def take_recent_peak(self) -> int:
        """The highest that any device has been since this was last called."""

    def reset_peak(self) -> bool:
        """Starts the count of the peak afresh, and returns whether the framework can."""

    def synchronise(self) -> None: ...
    def start_trace(self, folder: Path) -> None: ...
    def stop_trace(self, keep: bool) -> None: ...
    def mark_trace(self, phase: str) -> tuple[list[Variable], dict[str, OpNote]]:
        """Marks the end of a phase, and returns the variables and the ops that it made."""

    def origins(self) -> Origins: ...
    def layers(self) -> tuple[dict[str, str], list[SharedLayer]]:
        """The class of the layer at each path, and the layers that are called more than once."""


class Session:
    def __init__(self, job: Job, folder: Path, backend: Backend) -> None:
        self.job, self.backend, self.devices = job, backend, backend.open(job)
        self.phases: list[PhaseReading] = []
        self.current = ""  # the name of the latest phase to have been entered
        self.part_start = 0  # the first phase of the trace's latest part
        self.tracing, self._folder, self._parts = False, folder / PROFILE_FOLDER, 0

    def start_trace(self) -> None:
        """Starts the profiler. From before the first allocation, every live byte has an event."""
        part = f"resumed-{self._parts:06}" if self._parts else ""
        self.backend.start_trace(self._folder / part)
        self.tracing, self._parts, self.part_start = True, self._parts + 1, len(self.phases)

    def stop_trace(self, keep: bool = True) -> None:
        """Stops the profiler. Unless they are kept, this part and its phases are thrown away."""
        if self.tracing:
            self.tracing = False
            self.backend.stop_trace(keep)
            if not keep:
                del self.phases[self.part_start :]

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        completed, self.current = False, name
        try:
            yield
            self.backend.synchronise()
            completed = True
        finally:
            self.end_phase(name, completed)

    def end_phase(self, name: str, completed: bool = True) -> None:
        """Gives a name to all that has happened since the last phase ended."""
        figures = self.backend.live_and_peak()
        self.phases.append(PhaseReading(name, completed, *figures, *self.backend.mark_trace(name)))

    def take_largest_guess(self) -> int:
        """The largest workspace of cuFFT, cuSOLVER or cuSPARSE since this was last called."""
        return int(driver().tfmemTakeLargestGuess()) if self.job.kind == "simulated" else 0

    def _context_margin(self, device: DeviceReading) -> int:
        """How much of a simulated pool a larger context than the assumed one could take away."""
        target, larger = self.job.target, CONTEXT_RANGE_BYTES[1] - ASSUMED_CONTEXT_BYTES
        total, process, pool = device.total_bytes or 0, device.process_bytes, device.pool_bytes
        if target.context_bytes:
            return 0
        if not (limit := device.limit_bytes or self.devices.limit_bytes):
            return min(int(total * GREEDY_SHORTFALL), larger)
        context = process - pool if process and pool else ASSUMED_CONTEXT_BYTES
        return max(larger - (total - target.others_bytes - context - limit), 0)

    def finish(
        self, error: BaseException | None, model: ModelFacts | None = None, **more: Any
    ) -> Measurement:
        """Stops the trace and returns what was measured. `error` is what ended the workload."""
        self.stop_trace()
        if fatal_errors:
            raise Abandoned
        layer_classes, shared_layers = self.backend.layers()
        outcome, devices = outcome_on_card(error), self.backend.read_devices()
        if self.job.kind == "simulated":
            for device, meter in zip(devices, self.devices.meters, strict=True):
                device.constant_bytes, device.refused_constants = constants_on(meter.ordinal)
                device.context_margin = self._context_margin(device)
        convolutions = None if outcome or self.job.unbounded else self.backend.convolutions
        return Measurement(
            backend=self.backend.name,
            versions=versions_in_use(self.backend.name),
            devices=devices,
            phases=self.phases,
            model=replace(model or ModelFacts(), shared_layers=shared_layers),
            layer_classes=layer_classes,
            memory_policy=self.devices.memory_policy,
            memory_limit_bytes=self.devices.limit_bytes,
            outcome=outcome or ("failed" if error else "ok"),
            error=message_of(error) if outcome else None,
            invented_ops=list(uncomputed.steering),
            assumed_workspaces=assumed_workspaces() if self.job.kind == "simulated" else [],
            guessed_workspace=self.take_largest_guess(),
            origins=self.backend.origins(),
            engines=convolutions.engines(self.job.target.simulated_card)
            if convolutions
            else Engines(),
            failed_hooks=failed_hooks,
            **more,
        )
