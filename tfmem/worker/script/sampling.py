"""Samples of memory after each step, written as they come so that a kill cannot lose them."""

import contextlib
import ctypes
import math
from collections.abc import Callable
from pathlib import Path

import psutil

from tfmem.analysis.growth import find_growth
from tfmem.capture.records import Capture, Device
from tfmem.capture.scripts import SAMPLES_FILE, Leak, Sample, ScriptFacts
from tfmem.structs import encode, replace
from tfmem.units import KIB, MIB
from tfmem.worker.script.leak_search import Suspects
from tfmem.worker.session import Session

LEAK_STEPS = 32  # enough to see a leak

_MOST_SAMPLES = 512
_OWN_RECORDS = 16 * KIB  # that the simulation may keep on the host, of a step and what it leaves
_M_TRIM_THRESHOLD, _USUAL_SPARE, _LITTLE_SPARE = -1, 64 * MIB, 256 * KIB


def host_bytes() -> int:
    """What the process holds, once the C library has given back what it has free.

    A leak could hide in those pages, and their reuse looks like one.
    """
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def limit_spare_heap(size: int = _LITTLE_SPARE) -> None:
    """Sets how much free memory the C library may keep at the top of each thread's heap.

    `malloc_trim` cannot reach it, and as one thread after another handles a batch it looks like a
    leak, until each has had its turn.
    """
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, size)


def _note_settings(session: Session, facts: ScriptFacts) -> None:
    devices = session.devices
    facts.own_settings, facts.own_growth = devices.own_settings, devices.own_growth
    facts.allocator = devices.allocator


def _outline(session: Session, facts: ScriptFacts) -> Capture:
    """The capture that there will be if the script is killed."""
    job, backend = session.job, session.backend
    reading = backend.read_devices()[0]
    name = job.target.simulated_card.name if job.kind == "simulated" else reading.name
    device = Device(kind=job.kind, name=name, label=reading.label, peak_bytes=0)
    title = job.workload.model
    return Capture(
        title=title, script=facts, devices=[device], outcome="failed", backend=backend.name
    )


class Sampler:
    def __init__(self, folder: Path, session: Session, facts: ScriptFacts) -> None:
        self.samples: list[Sample] = []
        self._session, self._file = session, (folder / SAMPLES_FILE).open("ab", buffering=0)
        self._file.truncate(0)  # of another backend's, which may still add to it
        _note_settings(session, facts)
        self._file.write(encode(_outline(session, facts)) + b"\n")
        self._stride, self._first_step = 1, 0
        self._first_epoch_end: int | None = None
        self._culprits: dict[str, str | None] = {}
        self._suspects: dict[str, Suspects] = {}  # that were found one sample ago
        self._leaks: dict[str, Leak] = {}  # of earlier phases

    def begin_phase(self) -> None:
        """Looks for growth afresh, as a new model or loop is a jump and not a leak."""
        for leak in self._growth():
            found = replace(leak, piling_up=self._culprits.get(leak.where))
            self._leaks.setdefault(leak.where, found)
        self._first_step = self.samples[-1].step if self.samples else 0
        self._suspects.clear()

    def end_epoch(self) -> None:
        if self._first_epoch_end is None and self.samples:
            self._first_epoch_end = self.samples[-1].step

    def _growth(self) -> list[Leak]:
        found = find_growth([each for each in self.samples if each.step > self._first_step])
        least = _OWN_RECORDS * (self._session.job.kind == "simulated")
        return [each for each in found if each.where == "device" or each.bytes_per_step > least]

    def after_step(self, step: int, training: bool, read: Callable[[], Sample]) -> None:
        if training and self.samples and not self.samples[-1].training:
            self.samples, self._stride, self._first_step = [], 1, 0
        if step % self._stride:
            return
        if not self.samples:
            limit_spare_heap()
        self.samples.append(read())
        self._file.write(encode(self.samples[-1]) + b"\n")
        if len(self.samples) == _MOST_SAMPLES:
            limit_spare_heap(_USUAL_SPARE)  # so that a long run on a real card keeps its speed
            self._stride *= 2
            self.samples = [each for each in self.samples if each.step % self._stride == 0]
        while self._suspects:
            where, suspects = self._suspects.popitem()
            self._culprits[where] = suspects.culprit()
        if len(self.samples) % 4 == 0:
            # The culprit is sought while the loop runs, as its locals are gone afterwards.
            for leak in self._growth():
                if leak.where not in self._culprits:
                    steps = step - self._first_step
                    grown = steps * leak.bytes_per_step if leak.where == "host" else 0
                    self._suspects[leak.where] = Suspects(leak.where, steps, grown)
                    self._culprits[leak.where] = self._suspects[leak.where].culprit()

    def finish(self, facts: ScriptFacts) -> None:
        self._file.close()
        self.begin_phase()
        host = self._leaks.get("host")
        # tf.data fills its cache through the first epoch.
        if facts.caches_data and host and not host.piling_up:
            later = [
                each for each in self.samples if each.step > (self._first_epoch_end or math.inf)
            ]
            if all(leak.where != "host" for leak in find_growth(later)):
                del self._leaks["host"]
        if self._session.job.kind == "cpu" and "device" in self._leaks:
            self._leaks.pop("host", None)  # as its tensors are in the host's memory too
        facts.leaks = sorted(self._leaks.values(), key=lambda leak: leak.where)
        facts.samples = self.samples
        _note_settings(self._session, facts)
