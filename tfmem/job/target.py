"""Where a workload runs, and which devices to try for it."""

from collections.abc import Iterator
from typing import Any

import psutil

from tfmem.capture.records import DeviceKind
from tfmem.device.cards import (
    ASSUMED_CONTEXT_BYTES,
    CONTEXT_RANGE_BYTES,
    DEFAULT_CARD,
    Card,
    find_card,
)
from tfmem.device.limits import Limit
from tfmem.errors import UsageError, require_choice, require_count
from tfmem.simulator.environment import MOST_CARDS
from tfmem.structs import Struct, replace
from tfmem.units import MIB, format_mib

DEVICES = ("auto", "gpu", "simulated", "cpu")
POLICIES = ("growth", "greedy")

_LEAST_POOL_AND_RESERVE = 256 * MIB


class Target(Struct, frozen=True, kw_only=True):
    device: str = "auto"
    card: str | None = None
    gpus: int = 1
    memory_policy: str = "growth"
    memory_limit: str | None = None
    process_limit: str | None = None
    context_bytes: int | None = None  # if the user knows it
    others_bytes: int = 0  # of a simulated card, held by other processes
    own_card: str | None = None  # the machine's, for `auto` to simulate if it cannot be used
    grows_by_default: bool = False  # as the environment says so, which Colab's does
    python: str | None = None  # of another environment, in which to measure

    @property
    def simulated_context_bytes(self) -> int:
        return self.context_bytes or ASSUMED_CONTEXT_BYTES

    @property
    def with_largest_context(self) -> "Target":
        return replace(self, device="simulated", context_bytes=CONTEXT_RANGE_BYTES[1])

    @property
    def limits(self) -> dict[str, Any]:
        """The limits, as tfmem.configure takes them."""
        if self.process_limit is None:
            return {"memory_limit": self.memory_limit}
        context = self.context_bytes and f"{self.context_bytes}B"
        return {"process_limit": self.process_limit, "context_size": context}

    @property
    def limit(self) -> Limit | None:
        return Limit.choose(**self.limits)

    @property
    def cpu_limit(self) -> int | None:
        return self.limit.resolve(psutil.virtual_memory().total) if self.limit else None

    @property
    def simulated_card(self) -> Card:
        return find_card(self.card or self.own_card or DEFAULT_CARD)

    @property
    def simulated_pool_bytes(self) -> int:
        """What TensorFlow's pool should come to, before a run has shown it."""
        card = self.simulated_card
        free = card.total_bytes - self.simulated_context_bytes - self.others_bytes
        return self.limit.resolve(card.total_bytes) if self.limit else free - card.reserve_bytes

    def check(self) -> None:
        require_choice("device", self.device, DEVICES)
        require_choice("memory_policy", self.memory_policy, POLICIES)
        require_count("gpus", self.gpus, MOST_CARDS)
        card = self.simulated_card
        if self.card and self.device in ("gpu", "cpu"):
            raise UsageError(
                f"--card chooses a simulated card, so it cannot go with --device={self.device}. "
                "Leave one out; to mimic a smaller card there, use --memory_limit."
            )
        if self.device == "cpu" and self.gpus > 1:
            raise UsageError("--gpus needs cards. Use --device=simulated, or leave --gpus out.")
        if self.memory_limit is not None and self.process_limit is not None:
            raise UsageError("Give --memory_limit for the pool or --process_limit, not both.")
        if self.others_bytes and self.device in ("gpu", "cpu"):
            raise UsageError("--held_by_others is for a simulated card. Leave out --device.")
        held = self.simulated_context_bytes + self.others_bytes
        if held + _LEAST_POOL_AND_RESERVE > card.total_bytes:
            flag = "--held_by_others" if self.others_bytes else "--context_size"
            raise UsageError(
                f"With {format_mib(held)} held, {card.name} has no room for a pool. Lower {flag}."
            )
        if self.limit and (self.card or self.device == "simulated"):
            self.limit.resolve(card.total_bytes)

    def kinds(self) -> Iterator[DeviceKind]:
        """The devices to try, in order."""
        if self.device == "gpu" or (self.device == "auto" and not (self.card or self.others_bytes)):
            yield "gpu"
        if self.device in ("auto", "simulated"):
            yield "simulated"
        if self.device == "cpu" or (self.device == "auto" and self.gpus == 1):
            yield "cpu"
