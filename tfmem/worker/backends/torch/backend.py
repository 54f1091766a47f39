"""What a session asks of the framework, answered by PyTorch."""

from collections.abc import Callable
from pathlib import Path

import torch

from tfmem.capture.records import SharedLayer
from tfmem.job.protocol import DeviceReading, Job, OpNote, Origins, Refused, Variable
from tfmem.simulator.environment import driver, is_simulated
from tfmem.worker.backends.torch import compiler
from tfmem.worker.backends.torch.devices import Cards
from tfmem.worker.backends.torch.history import History
from tfmem.worker.backends.torch.operators import Operators
from tfmem.worker.backends.torch.origins import TorchOrigins
from tfmem.worker.backends.torch.state import State
from tfmem.worker.convolutions import ConvolutionWatcher
from tfmem.worker.session import Devices

_CHANGING_STATE = ("load", "optimizer", "training", "backward", "update")  # phases


class Backend:
    name = "torch"

    def __init__(self, follows_lines: bool = True, is_physical: bool = False) -> None:
        """It always follows lines, as PyTorch's history has them."""
        self.history = History()
        self.sites = TorchOrigins(self.history)
        self.state = State(self.sites)
        self.operators = Operators(self.history) if is_simulated() and not is_physical else None
        self.convolutions: ConvolutionWatcher | None = None
        self.on_refusal: Callable[[Refused], None] = lambda _: None
        self.cards: Cards | None = None
        self._known_peak = 0
        compiler.stay_out_of_its_way()
        if is_simulated():
            major, minor, patch = torch._C._cudnn.getCompileVersion()
            driver().tfmemPoseAs(0, 10_000 * major + 100 * minor + patch)

    @property
    def _open(self) -> Cards:
        assert self.cards
        return self.cards

    def open(self, job: Job) -> Devices:
        self.cards = Cards(job, self._refused)
        if self.operators:
            self.operators.watch_this_thread()
            self.convolutions = ConvolutionWatcher(self._live_on_card)
        return self.cards.describe()

    def _refused(self, refusal: Refused) -> None:
        self._note_state()  # which may be gone by the time that the error is seen
        self.on_refusal(refusal)

    def live_and_peak(self) -> tuple[list[int], list[int]]:
        figures = list(map(self._open.live_and_peak, self._open.places))
        return [live for live, _ in figures], [peak for _, peak in figures]

    def allocations(self) -> int:
        counts = map(self.cards.counts, self.cards.places) if self.cards else ()
        return sum(each["allocation"]["all"]["allocated"] for each in counts)

    def _live_on_card(self, ordinal: int) -> tuple[str, int]:
        return f"GPU:{ordinal}", self._open.live_and_peak(ordinal)[0]

    def take_recent_peak(self) -> int:
        """The count is the script's to reset, so below an earlier peak this is what is live."""
        live, peak = map(max, self.live_and_peak())
        is_new, self._known_peak = peak > self._known_peak, peak
        return peak if is_new else live

    def reset_peak(self) -> bool:
        self._open.reset_peaks()
        return True

    def read_devices(self) -> list[DeviceReading]:
        return list(map(self._open.read, self._open.places))

    def synchronise(self) -> None:
        """PyTorch allocates, and fails, as it queues each op."""

    def start_trace(self, folder: Path) -> None:
        self.sites.active = True
        if self._open.is_native:
            self.history.start(folder)

    def stop_trace(self, keep: bool) -> None:
        if self._open.is_native:
            self._note_state()
            self.history.stop(keep)

    def _note_state(self) -> None:
        self.history.note("claims", self.state.claims())
        self.sites.has_news = False

    def mark_trace(self, phase: str) -> tuple[list[Variable], dict[str, OpNote]]:
        if self.sites.has_news or phase in _CHANGING_STATE:
            self._note_state()
        self.history.note("phases", phase)
        return self.state.take_new(), {}

    def origins(self) -> Origins:
        return self.sites.origins()

    def layers(self) -> tuple[dict[str, str], list[SharedLayer]]:
        return self.sites.classes, []
