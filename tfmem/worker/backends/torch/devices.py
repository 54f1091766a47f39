"""PyTorch's cards and its caching allocator: their limits, their counts and their refusals."""

from collections.abc import Callable
from typing import Any

import torch

from tfmem.device import cuda
from tfmem.device.nvml import ProcessMeter
from tfmem.errors import NoDeviceError
from tfmem.job.protocol import DeviceReading, Job, Refused
from tfmem.simulator import pytorch
from tfmem.simulator.environment import driver
from tfmem.text import first_line
from tfmem.units import MIB
from tfmem.worker.backends.torch import distributed
from tfmem.worker.error_boundary import Call, guarded
from tfmem.worker.patches import patch
from tfmem.worker.session import Devices


class Cards:
    """It calls `torch._C`, since `torch.cuda` would wait for the start that this is a part of."""

    def __init__(self, job: Job, on_refusal: Callable[[Refused], None]) -> None:
        if job.kind == "cpu":
            raise NoDeviceError("PyTorch keeps no count of memory there")
        self._job, self._on_refusal, self.meters = job, on_refusal, [ProcessMeter(0)]
        while cuda.total_bytes(len(self.meters)):
            self.meters.append(ProcessMeter(len(self.meters)))
        if job.kind == "simulated":
            driver().tfmemServePyTorch(job.target.simulated_card.multiprocessors)
        try:
            torch._C._cuda_init()
        except RuntimeError as error:
            raise NoDeviceError(f"PyTorch could not open it ({first_line(error, 160)})") from None
        self.places = range(len(self.meters))
        self._limits: dict[int, int] = {}
        self._own_settings: list[str] = []
        self._peaks = [(0, 0) for _ in self.places]  # from before the script last reset them
        self.refusals: list[list[Refused]] = [[] for _ in self.places]
        self.is_native = torch.cuda.get_allocator_backend() == "native"
        for place in self.places if job.target.limit else ():
            assert job.target.limit
            self._limit(place, job.target.limit.resolve(self._total(place)))
        patch("limit_torch", self._on_limit)
        patch("reset_torch_peak", self._on_reset)
        if self.is_native:
            torch._C._cuda_attach_out_of_memory_observer(guarded(self._refused, "refusal"))

    def describe(self) -> Devices:
        other = pytorch.asked_allocator if self.is_native else torch.cuda.get_allocator_backend()
        labels = [f"GPU:{place}" for place in self.places]
        limit = min(self._limits.values(), default=None)
        return Devices(labels, "growth", limit, self.meters, self._own_settings, None, other)

    def _total(self, place: int) -> int:
        return cuda.total_bytes(place) or 0

    def _limit(self, place: int, size: int) -> None:
        self._limits[place] = size
        if not self._job.unbounded:
            torch._C._cuda_setMemoryFraction(size / self._total(place), place)

    def _on_limit(self, call: Call) -> None:
        share, place = call.arguments
        self._limits[place] = int(share * self._total(place))
        self._own_settings[:] = [f"a limit of {self._limits[place] // MIB:,} MiB"]
        if not self._job.unbounded:
            call()

    def _on_reset(self, call: Call) -> Any:
        self._peaks = [self._peaks_in(place, self.counts(place)) for place in self.places]
        return call()

    def reset_peaks(self) -> None:
        torch.cuda.empty_cache()
        for place in self.places:
            torch._C._cuda_resetPeakMemoryStats(place)
        self._peaks = [(0, 0) for _ in self.places]

    def counts(self, place: int) -> Any:
        """Each rank's card is taken to be like that of rank 0, which alone is run."""
        return torch._C._cuda_memoryStats(0 if place < distributed.ranks else place)

    def _peaks_in(self, place: int, counts: Any) -> tuple[int, int]:
        """Of what is allocated, and of what is reserved."""
        live, pool = (counts[name]["all"]["peak"] for name in ("allocated_bytes", "reserved_bytes"))
        return max(live, self._peaks[place][0]), max(pool, self._peaks[place][1])

    def live_and_peak(self, place: int) -> tuple[int, int]:
        counts = self.counts(place)
        return counts["allocated_bytes"]["all"]["current"], self._peaks_in(place, counts)[0]

    def _refused(self, place: int, size: int, *_: int) -> None:
        refusal = Refused(size, self.live_and_peak(place)[0])
        self.refusals[place].append(refusal)
        self._on_refusal(refusal)

    def read(self, place: int) -> DeviceReading:
        counts, meter, total = (
            self.counts(place),
            self.meters[0 if place < distributed.ranks else place],
            self._total(place),
        )
        (peak, pool), (process, source) = self._peaks_in(place, counts), meter.read()
        beside = process and process - counts["reserved_bytes"]["all"]["current"]
        context = beside or self._job.target.simulated_context_bytes
        room = total - context - (meter.held_by_others or 0)
        limit = min(room, self._limits.get(place, room))
        card, refusals = torch.cuda._get_device_properties(place), self.refusals[place]
        return DeviceReading(
            f"GPU:{place}",
            card.name,
            peak,
            total,
            (card.major, card.minor),
            beside and beside + pool,
            source,
            meter.held_by_others,
            pool_bytes=pool or None,
            limit_bytes=limit,
            ranks=distributed.ranks,
            refusals=len(refusals),
            refused=refusals[0 if self._job.kind == "simulated" else -1] if refusals else None,
        )
