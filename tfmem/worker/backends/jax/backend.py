"""What a session asks of the framework, answered by JAX."""

import threading
from pathlib import Path

import jax

from tfmem.capture.records import SharedLayer
from tfmem.device import cuda
from tfmem.device.nvml import ProcessMeter
from tfmem.errors import NoDeviceError
from tfmem.job.protocol import (
    PHASE_MARK,
    DeviceReading,
    Job,
    OpNote,
    Origins,
    Variable,
)
from tfmem.job.versions import require_backend
from tfmem.simulator.environment import driver
from tfmem.text import first_line
from tfmem.worker import error_boundary
from tfmem.worker.backends.jax import devices
from tfmem.worker.backends.jax.copies import wait_for_copies
from tfmem.worker.backends.jax.deadlock import wait_for_deadlock
from tfmem.worker.backends.jax.initializers import share_initializers
from tfmem.worker.backends.jax.origins import JaxOrigins
from tfmem.worker.backends.jax.profiler import Profiler
from tfmem.worker.backends.jax.variables import Variables
from tfmem.worker.convolutions import ConvolutionWatcher
from tfmem.worker.error_boundary import guarded
from tfmem.worker.patches import patch
from tfmem.worker.session import Devices
from tfmem.worker.tensorflow_beside import has_tensorflow_started


class Backend:
    name = "jax"

    def __init__(self, follows_lines: bool = True) -> None:
        """It always follows lines, as only they tell which layer an op belongs to."""
        self.sites = JaxOrigins()
        self.variables = Variables(self.sites.here)
        self._profiler: Profiler | None = None
        self.convolutions: ConvolutionWatcher | None = None
        self._known_peak, self.is_stuck = 0, False

    def open(self, job: Job) -> Devices:
        require_backend(self.name)
        if job.kind == "cpu":
            raise NoDeviceError("JAX keeps no count of memory there")
        opened = has_tensorflow_started()
        meters = [ProcessMeter(0, opened)]
        while cuda.total_bytes(len(meters)):
            meters.append(ProcessMeter(len(meters), opened))
        with devices.settings_for(job) as self.pool:
            try:
                self._cards = jax.local_devices(backend="cuda")
            except RuntimeError as error:
                raise NoDeviceError(f"JAX could not open it ({first_line(error, 160)})") from None
        if self._cards[0].memory_stats() is None:
            raise NoDeviceError(f"JAX keeps no count under the allocator {self.pool.allocator}")
        self._is_unbounded = job.unbounded
        if job.unbounded:
            devices.plan_for_the_real_pool(self.pool.bytes, lambda: max(self.live_and_peak()[0]))
        if job.kind == "simulated":
            driver().tfmemShortenWaitInJax()
            driver().tfmemSharePoolTablesInJax()
            self.convolutions = ConvolutionWatcher(self._live_on_card, all_compiled=True)
            if self._cards[1:]:
                patch("put_on_jax", wait_for_copies)
                share_initializers()
                threading.Thread(
                    target=guarded(self._end_deadlock, "deadlock"), daemon=True
                ).start()
        self._meters = [meters[card.local_hardware_id] for card in self._cards]
        labels = [f"GPU:{index}" for index in range(len(self._cards))]
        pool = self.pool
        return Devices(
            labels,
            pool.policy,
            pool.limit,
            meters,
            pool.own_settings,
            pool.own_growth,
            pool.allocator,
        )

    def _end_deadlock(self) -> None:
        error, self.is_stuck = wait_for_deadlock(self.allocations), True
        error_boundary.give_up(error)

    def _counts(self, name: str) -> list[int]:
        return [card.memory_stats().get(name, 0) for card in self._cards]

    def live_and_peak(self) -> tuple[list[int], list[int]]:
        return self._counts("bytes_in_use"), self._counts("peak_bytes_in_use")

    def allocations(self) -> int:
        return sum(self._counts("num_allocs"))

    def _live_on_card(self, ordinal: int) -> tuple[str, int]:
        return f"GPU:{ordinal}", self._counts("bytes_in_use")[ordinal]

    def take_recent_peak(self) -> int:
        """JAX's count cannot be reset, so below an earlier peak this is only what is live."""
        live, peak = map(max, self.live_and_peak())
        is_new, self._known_peak = peak > self._known_peak, peak
        return peak if is_new else live

    def reset_peak(self) -> bool:
        return False

    def read_devices(self) -> list[DeviceReading]:
        readings = []
        for index, (card, meter) in enumerate(zip(self._cards, self._meters, strict=True)):
            counts, (process, source) = card.memory_stats(), meter.read()
            major, _, minor = card.compute_capability.partition(".")
            limit = self.pool.bytes if self._is_unbounded else counts.get("bytes_limit")
            readings.append(
                DeviceReading(
                    f"GPU:{index}",
                    card.device_kind,
                    counts["peak_bytes_in_use"],
                    cuda.total_bytes(meter.ordinal),
                    (int(major), int(minor or 0)),
                    process,
                    source,
                    meter.held_by_others,
                    pool_bytes=counts.get("peak_pool_bytes") or None,
                    limit_bytes=limit,
                )
            )
        return readings

    def synchronise(self) -> None:
        """Raises any error that an array has been holding, as dispatch is asynchronous."""
        for array in () if self.is_stuck else jax.live_arrays("cuda"):
            if not array.is_deleted():
                array.block_until_ready()

    @property
    def is_tracing(self) -> bool:
        return self._profiler is not None

    def start_trace(self, folder: Path) -> None:
        self._path = folder / "plugins/profile/jax/host.xplane.pb"
        self._profiler, self.sites.active = Profiler(), True

    def stop_trace(self, keep: bool) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop(self._path if keep else None)

    def mark_trace(self, phase: str) -> tuple[list[Variable], dict[str, OpNote]]:
        if self._profiler:
            self._profiler.mark(PHASE_MARK + phase)
        return list(self.variables.take_new(self._cards)), {}

    def origins(self) -> Origins:
        return self.sites.origins()

    def layers(self) -> tuple[dict[str, str], list[SharedLayer]]:
        return {}, []
