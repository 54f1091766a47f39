"""Timing a command, and a line of the table."""

import contextlib
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import psutil

from tfmem.units import MIB


class Cost(NamedTuple):
    seconds: float
    host_mib: float  # the most that the command and its children held together
    output: str


class Line(NamedTuple):
    what: str
    value: float
    unit: str
    reference: float | None = None

    def __str__(self) -> str:
        cells = [self.what, f"{_figure(self.value)} {self.unit}", "", ""]
        if self.reference:
            cells[2:] = (
                f"{_figure(self.reference)} {self.unit}",
                f"{self.value / self.reference:.3f}",
            )
        return f"| {' | '.join(cells)} |"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def python(
    *arguments: object, env: Mapping[str, str] | None = None, times: int = 1, status: int = 0
) -> Cost:
    """The median cost of running Python with these arguments."""
    line = [sys.executable, *map(str, arguments)]
    return _median([_once(line, env, status) for _ in range(times)])


def seconds_until(words: str, *arguments: object) -> float:
    """How long Python takes to print these words. It is then interrupted."""
    line, started = [sys.executable, *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not any(words.encode() in each for each in process.stdout or ()):
            raise SystemExit(f"{' '.join(line)} never printed {words!r}.")
        seconds = time.perf_counter() - started
        process.send_signal(signal.SIGINT)
        process.communicate()
    return seconds


def alternately(
    first: Callable[[], Cost], second: Callable[[], Cost], times: int = 3
) -> tuple[Cost, Cost]:
    """The medians of several runs of each, alternating so that a machine's drift falls on both."""
    pairs = [(first(), second()) for _ in range(times)]
    return _median([pair[0] for pair in pairs]), _median([pair[1] for pair in pairs])


def _median(costs: list[Cost]) -> Cost:
    seconds, sizes, outputs = zip(*costs, strict=True)
    return Cost(statistics.median(seconds), statistics.median(sizes), outputs[-1])


def _once(line: list[str], env: Mapping[str, str] | None, status: int) -> Cost:
    sizes, ended = [0], threading.Event()
    started = time.perf_counter()
    process = psutil.Popen(line, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def sample() -> None:
        while not ended.wait(0.1):
            with contextlib.suppress(psutil.Error):
                # A child that is about to become ptxas still shares all of its parent's memory.
                children = process.children(recursive=True)
                family = [process, *(c for c in children if c.cmdline() != c.parent().cmdline())]
                sizes.append(sum(each.memory_info().rss for each in family))

    threading.Thread(target=sample).start()
    output, errors = process.communicate()
    seconds = time.perf_counter() - started
    ended.set()
    if process.returncode != status:
        raise SystemExit(
            f"{' '.join(line)} ended with status {process.returncode}:\n{errors[-2000:]}"
        )
    return Cost(seconds, max(sizes) / MIB, output)
