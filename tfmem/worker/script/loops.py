"""One pass through a loop: which of its iterations run, and which are jumped over.

It runs plainly for as long as anything changes. Once it is steady it jumps, with its counters and
its data, to the next iteration that may differ: one at which a condition turns, one with a larger
batch, one of a few that are spread over its range, or one of the last.
"""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import psutil

from tfmem.capture.scripts import ScriptPhase
from tfmem.worker.error_boundary import guarded
from tfmem.worker.script.counters import Counters, Rate
from tfmem.worker.script.environment import in_cluster
from tfmem.worker.script.feeds import Feed, Seen
from tfmem.worker.script.following import HORIZON, Follower, Trend
from tfmem.worker.script.sampling import LEAK_STEPS
from tfmem.worker.script.shapes import KnownShapes, PassShapes
from tfmem.worker.script.state import Path
from tfmem.worker.script.time_limit import MOST_HOST_GROWTH
from tfmem.worker.script.turns import Turns, Visits, Way

if TYPE_CHECKING:
    from tfmem.worker.script.shortening import Shortening

_SEARCHED = 5 * HORIZON  # for a condition that ends such a loop
_WARM_UP = 3
_FEWEST_LANDINGS, _LANDINGS, _CLOSE_LANDINGS, _LEAST_STRIDE = 4, 8, 24, 8


@dataclass
class Memory:
    """What the passes through one loop have learnt."""

    rates: dict[Path, Rate] = field(default_factory=dict)
    seen: defaultdict[object, Seen] = field(default_factory=lambda: defaultdict(Seen))  # by feed
    visits: defaultdict[Way, Visits] = field(default_factory=lambda: defaultdict(Visits))
    shapes: KnownShapes = field(default_factory=KnownShapes)
    trend: Trend = field(default_factory=Trend)
    steps: int = 0
    ran: int = 0  # iterations
    lost: int = 0  # of those, whose step ran out of memory
    spent: float = 0  # seconds, since there was last any new work
    work: int = -1  # the count of new work as its last pass ended
    has_jumped: bool = False


class Pass:
    def __init__(
        self,
        shortening: "Shortening",
        memory: Memory,
        counters: Counters | None,
        phase: ScriptPhase,
        site: object = None,
    ) -> None:
        """`counters` is None if no code of the user's runs in the loop."""
        self._shortening, self.memory, self._counters = shortening, memory, counters
        self.phase, self.turns = phase, Turns(site, memory.visits)
        self.index, self.length, self.landed_at = 0, math.inf, 0
        self.unit, self.least_steps = "step", LEAK_STEPS
        self.is_outer = self.runs_whole = False
        self.feed: Feed | None = None  # that the loop itself takes from
        self.ends_with_its_feed = True
        self.batches_at_once = 1  # that it takes from that in an iteration
        self.feeds: dict[object, Feed] = {}  # that its body takes from
        self.shapes = PassShapes(memory.shapes)
        self._positions: dict[Feed, int] = {}
        self._takes: dict[Feed, int] = {}  # in the latest iteration
        self._ran = self._jumps = self._host = 0
        self._window = self._half = 0  # where the present stretch began, and half its length
        self._latest_end, self._is_losing = math.inf, False
        self._overshot: Feed | None = None  # whose end was found only by a jump
        self._has_grown = False  # its batches, since the first jump
        self._growth = Follower(shortening, self, memory.trend)
        self._is_disturbed, self._signs = False, (0, 0)
        self._since, self._work = time.monotonic(), shortening.new_work
        self._first_steps = self._steps = shortening.steps.copy()
        self._landings = _LANDINGS if counters and not memory.has_jumped else 0
        self.is_over = guarded(self._is_over, "loop")
        for seen in memory.seen.values() if memory.work != shortening.new_work else ():
            seen.look_again()

    @property
    def known_length(self) -> float:
        told = self.feed.length if self.feed and self.ends_with_its_feed else None
        if not told or told == math.inf:
            return self.length
        return min(self.length, math.ceil(told / self.batches_at_once))

    @property
    def expected_length(self) -> float:
        return min(self.known_length, self._latest_end)

    @property
    def is_ending(self) -> bool:
        length = self.expected_length
        return self.index + 1 >= (HORIZON if length == math.inf else length)

    def close(self) -> None:
        self._shortening.count_lost_steps()
        self._growth.carry(self._counters)
        # Such a feed's last batches were made before the counters had come to them.
        feed, counters, self._overshot = self._overshot, self._counters, None
        if feed and counters and (self._has_grown or counters.may_steer(feed.names)):
            self._shortening.found_end_late(self.phase.where or "", int(feed.length or 0))
        self.memory.spent += time.monotonic() - self._since
        self.memory.work = self._shortening.new_work
        for feed in self._all_feeds():
            self.phase.batches_seen = feed.doubt or self.phase.batches_seen
        self.feed, self.feeds, self._positions, self._takes = None, {}, {}, {}
        self._counters = self.is_over = None  # or a cycle would keep the script's frames
        self._shortening.close(self)

    def _all_feeds(self) -> list[Feed]:
        return list(filter(None, [self.feed, *self.feeds.values()]))

    @property
    def _has_patience(self) -> bool:
        """Workers in a cluster have none, as they all have to take the same steps."""
        spent = self.memory.spent + time.monotonic() - self._since
        return spent < self._shortening.limit.patience and not in_cluster()

    @property
    def _tail(self) -> int:
        """How many of the last iterations are run. A batch may be made a few steps ahead."""
        return 1 if not self._counters else 2 if self.is_outer else 4

    def _is_over(self) -> bool:
        """Is called as an iteration is about to begin, which may then be a much later one."""
        self._observe()
        is_over = self._is_steady() and self._move_on()
        self._positions = {feed: feed.position for feed in self.feeds.values()}
        self._shortening.iterations += 1
        return is_over

    def _observe(self) -> None:
        shortening, memory = self._shortening, self.memory
        steps, self._steps = shortening.steps - self._steps, shortening.steps.copy()
        self._ran, memory.steps = self._ran + 1, memory.steps + (steps[True] or steps[False])
        if self._work != shortening.new_work and shortening.limit.may_be_renewed:
            self._work, self._since, memory.spent = shortening.new_work, time.monotonic(), 0
        if self._ran % LEAK_STEPS == 0:  # as a loop that leaks on the host must not be waited for
            host = psutil.Process().memory_info().rss
            self._host = self._host or host
            memory.spent = math.inf if host - self._host > MOST_HOST_GROWTH else memory.spent
        is_new = self.shapes.end_iteration(bool(self._jumps))
        has_turned = self.turns.end_iteration(self.index)
        shortening.changes += has_turned or is_new
        self._takes = {
            feed: feed.position - before
            for feed, before in self._positions.items()
            if feed in self.feeds.values()
        }
        signs = shortening.changes, sum(each.records for each in memory.seen.values())
        is_warming_up = self._ran == 1 or (self._ran <= _WARM_UP and self._half > 1)
        self._is_disturbed |= signs != self._signs and not is_warming_up
        self._has_grown |= bool(self._jumps) and signs[1] != self._signs[1]
        self._signs, self._is_losing = signs, shortening.count_lost_steps()
        if not self.is_outer:
            memory.ran, memory.lost = memory.ran + 1, memory.lost + self._is_losing
            if memory.lost:
                shortening.facts.lost_of_run = memory.lost, memory.ran
        self._growth.observe(self._counters, has_turned)

    def _is_steady(self) -> bool:
        """Whether a stretch of iterations has just ended in which nothing was new."""
        counters = self._counters
        is_waiting = self._growth.is_worth_waiting_for(self._has_patience) and not in_cluster()
        is_near_the_end = self.known_length - self.index <= self._tail
        if self.runs_whole or is_near_the_end or (is_waiting and self._half <= 1):
            self._half = 0
            if is_waiting and not self._has_patience:
                self.turns.count_visits()
            return False
        if counters:
            counters.note_resets(self.index)
        # The first stretch is planned before the steps that an epoch takes have been counted.
        is_overlong = self._half > 1 and self.is_outer and not self._has_patience
        if not self._half or (is_overlong and self._steps_to_take() <= 0):
            self._begin_stretch(self._steps_to_take())
        elif (self.index - self._window) % self._half == 0 and counters:
            counters.read()
            if self._half == 1:
                self.turns.note_visits(self.index, counters.just_changed(), self._growth.live)
        if self.index - self._window < 2 * self._half and (counters or self._half > 1):
            return False
        if counters:
            counters.learn(self._half)
        is_disturbed = self._is_disturbed and self._has_patience
        if is_disturbed and self._jumps and self._landings:
            self._landings = _CLOSE_LANDINGS
        self._begin_stretch(0, is_read=True)
        return not (is_disturbed or is_waiting)

    def _steps_to_take(self) -> float:
        """The iterations that are still needed to show a leak."""
        steps = self._steps - self._first_steps
        each = max((steps[True] or steps[False]) / self._ran, 1)
        return (self.least_steps - self.memory.steps) / each

    def _begin_stretch(self, iterations: float, is_read: bool = False) -> None:
        self._window, self._half = self.index, max(math.ceil(iterations / 2), 1)
        self._is_disturbed = False
        if self._counters and not is_read:
            self._counters.read()

    def _move_on(self) -> bool:
        """Jumps as far as is safe, and returns whether the loop has to be left instead."""
        if self.memory.trend.is_bounded and self._counters and self._counters.keeps_tensors:
            self.memory.trend.is_bounded = False  # as a list of them has begun to grow again
            return False
        self._latest_end = known_end = self._end()
        has_patience = self._has_patience
        end = int(HORIZON if known_end == math.inf else known_end)
        if self.index >= end and known_end == math.inf:
            return True
        stop = end - self._tail
        self.runs_whole = self._is_cheap_to_finish(known_end)
        is_held = self.shapes.may_grow or (has_patience and self._is_blocked())
        if self.runs_whole or self.index >= stop or is_held:
            return False
        collects = bool(self._counters and self._counters.collects)
        is_lost = collects and known_end == math.inf and not self._trains
        if any(feed.seen.is_opaque or (is_lost and feed.behind) for feed in self._all_feeds()):
            self._shortening.not_reached[f"the end of the loop at {self.phase.where}"] = None
            return True
        if self._growth.has_only_seen_garbage(has_patience) and not in_cluster():
            return False  # to see whether anything grows beneath it
        target = min(stop, self._landing(known_end))
        turn = self.turns.next(self.index, target + 1, has_patience)
        if turn is None and target == stop and self._landings and end - self.index <= HORIZON:
            turn = self.turns.last(self.index, stop, end)
        self._jump((target if turn is None else turn - 1) - self.index, known_end)
        if turn is None and self._growth.is_carrying:
            for visits in self.memory.visits.values():  # as the growth has to be shown again
                visits.count = 0
        return False

    @property
    def _trains(self) -> bool:
        return self._steps[True] > self._first_steps[True]

    def _end(self) -> float:
        """Its count of iterations: by its length, by a condition, or as `next` finds no more."""
        length = self.known_length
        by_condition = self.turns.end(self.index, int(min(length, self.index + _SEARCHED)))
        by_data = [
            self.index + 1 + (feed.length - feed.position) // each
            for feed, each in self._takes.items()
            if each > 0 and feed.length and feed.length < math.inf
        ]
        end = min(length, by_condition)
        for feed in self._takes:
            feed.ends_the_loop |= end == math.inf
        return end if end < math.inf else min(by_data, default=math.inf)

    def _is_cheap_to_finish(self, end: float) -> bool:
        """Whether to run every iteration of an outermost loop, as every epoch may differ."""
        shortening, now = self._shortening, time.monotonic()
        if not (self._counters and self.is_outer and shortening.is_outermost(self)) or in_cluster():
            return False
        seconds = self._counters.seconds_an_iteration * (end - self.index)
        allowed = min(shortening.limit.scan_seconds, (now - shortening.began) / 2)
        return seconds < allowed and not self._jumps

    def _is_blocked(self) -> bool:
        """Whether something is afoot that a jump would get wrong."""
        return (
            self._has_hidden_shapes()
            or (self.shapes.grow and not self._has_varied)
            or (0 < self.memory.lost < self.memory.ran and self._has_varied)
            or any(feed.seen.is_opaque for feed in self._all_feeds())
            or bool(self._counters and self._counters.is_stuck)
            or self.turns.is_unforeseeable()
        )

    @property
    def _has_varied(self) -> bool:
        return any(feed.seen.varies for feed in self._all_feeds())

    def _has_hidden_shapes(self) -> bool:
        """Whether its steps get ever new shapes that its items do not show."""
        length = self.expected_length
        return self.shapes.may_be_missed(self._jumps, length) and not self._has_varied

    def _landing(self, end: float) -> int:
        """The next of the iterations that are run in case a size follows a counter."""
        if not self._counters:
            return 2**62
        landings = [2**62, *(self.index + n - 1 for n in self._counters.to_milestones(self.index))]
        if self._landings and end < math.inf:
            affordable = self._shortening.limit.patience / (2 * self._counters.seconds_an_iteration)
            count = max(min(self._landings, int(affordable)), _FEWEST_LANDINGS)
            stride = max(int(end) // count, 3 if self.is_outer else _LEAST_STRIDE)
            landings.append((self.index // stride + 1) * stride)
        elif self._landings and self._trains:
            landings.append(4 ** math.ceil(math.log(self.index + 1, 4) + 0.1))
        return min(landings)

    def _jump(self, count: int, end: float) -> None:
        shortening, counters = self._shortening, self._counters
        count = self._skip_items(count - count % self.turns.period, end)
        if count <= 0:
            return
        if self._has_hidden_shapes():
            self.phase.batches_seen = self.memory.steps
        is_carried = self._growth.jump(count, counters, self._has_patience)
        for condition in () if is_carried else self.turns.drifting(self.index, self.index + count):
            shortening.not_reached[f"every turn of the branch at {condition}"] = None
        if counters:
            counters.move(count, is_endless=end == math.inf)
        if self._is_losing:
            shortening.facts.lost_steps = (shortening.facts.lost_steps or 0) + count
        self.index = self.landed_at = self.index + count
        self._jumps += 1
        self.phase.shortened = self.memory.has_jumped = True
        self._begin_stretch(0)

    def _skip_items(self, count: int, end: float) -> int:
        """Has each feed skip the items of this many iterations, and returns how many they did."""
        shortening = self._shortening
        takes = self._takes | ({self.feed: self.batches_at_once} if self.feed else {})
        is_needed_whole = end == math.inf or bool(
            self._counters and self._counters.collects and not self._trains
        )
        most = 0 if in_cluster() else shortening.limit.scan_seconds
        with shortening.fetching():
            for feed, each in sorted(takes.items(), key=lambda pair: pair[0].only_counts):
                if each > 0 < count:
                    seconds = feed.seconds_to_look(most, is_needed_whole)
                    was_endless = feed.length is None and not feed.is_fixed
                    count = feed.skip(count * each, seconds, shortening.untraced) // each
                    self._overshot = feed if was_endless and feed.length else self._overshot
        return count
