"""Finds a lasting slowdown in the times of one row.

Each time is judged against the row's *level*, and not against the run before it. So a slowdown is reported until it
is undone, and small steps add up. A new level starts with the first run, and whenever the time is clearly faster: in
two runs in a row, or in one by a wide margin.

The level's value is the median of its first three runs. Later runs do not count, so that a slow drift cannot carry the
level along. Taking the median keeps one lucky run from setting it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median, median_low
from typing import NamedTuple

from tkernels.core.measuring.noise import Clock, Time
from tkernels.perf.history.comparison import TimeChange, compare_time
from tkernels.perf.history.machine import DEVIATION_OF_A_DIFFERENCE
from tkernels.perf.history.runs import Run
from tkernels.perf.results import TORCH, Row

_RUNS_THAT_SET_A_LEVEL = 3
# A step is named if it explains this share of a slowdown. The steps must together explain half, or it is a drift.
_LEAST_SHARE_OF_A_STEP = 1 / 6
_FEWEST_RUNS_FOR_SCATTER = 5
# One run alone starts a new level only by saving this share of the time. Less may be luck.
_LEAST_GAIN_OF_ONE_RUN = 1 / 3


@dataclass(frozen=True)
class Point:
    """One run's time of a row."""

    run: Run
    row: Row
    # The time that is judged. It is corrected for the machine's speed, or for the rival's time.
    time: Time
    measured: Time


class Step(NamedTuple):
    """A rise in time between two points."""

    before: Point
    after: Point


@dataclass(frozen=True)
class Slowdown:
    """A time that is still slower than its level, and the runs between which it slowed."""

    # The newest point that was clearly slower.
    newest: Point
    # The steps that caused it, oldest first. A drift has one, from its start to its end.
    steps: list[Step]
    # Whether the time crept up, with no steps to blame.
    is_drift: bool
    # The newest time against the level. For a drift, it is against the start.
    change: TimeChange
    # The change in torch's time since the first step. If that moved as well, the cause may be the machine.
    torch_change: TimeChange | None

    @property
    def row(self) -> Row:
        return self.newest.row

    @property
    def before(self) -> Point:
        return self.steps[0].before

    @property
    def after(self) -> Point:
        return self.steps[-1].after


def scatter_of(points: Sequence[Point]) -> float | None:
    """The standard deviation of a time from run to run, as a share of it. A few steps or a drift do not raise it."""
    if len(points) < _FEWEST_RUNS_FOR_SCATTER:
        return None
    changes = [math.log(after.time.us / before.time.us) for before, after in pairwise(points)]
    typical = median(changes)
    return median_low(abs(change - typical) for change in changes) / DEVIATION_OF_A_DIFFERENCE


class LevelTracker:
    """Follows the level of one time of one row. Add the points, oldest first, and then ask for `slowdown()`.

    A change of up to `least_noise`, which is a share of the time, counts as none.
    """

    def __init__(self, variant: str, clock: Clock, *, least_noise: float, is_relative: bool) -> None:
        self._variant = variant
        self._clock = clock
        self._least_noise = least_noise
        self._is_relative = is_relative
        # Each run's time against the level as it stood at that run. The first run has no entry.
        self.changes: dict[Run, TimeChange] = {}
        self._level: list[Point] = []
        # The latest point, if it was faster by too little to start a level alone.
        self._fast: list[Point] = []
        # The slower points since the time was last at its level.
        self._slow: list[Point] = []

    def add(self, point: Point) -> None:
        if not self._level:
            self._level = [point]
            return

        change = self.changes[point.run] = self._compare(self._level, point.time)
        fast_before, self._fast = self._fast, []
        if change.verdict == "faster":
            self._slow = []
            if not self._was_measured_faster(point):
                return
            if fast_before or -change.growth > max(2 * change.noise, _LEAST_GAIN_OF_ONE_RUN):
                self._level = [*fast_before, point]
            else:
                self._fast = [point]
        elif self._is_at_level(change):
            self._level.append(point)
            self._slow = []
        elif self._slow or change.verdict == "slower":
            # A point that is too noisy to judge continues a slowdown, but does not start one.
            self._slow.append(point)

    def slowdown(self) -> Slowdown | None:
        """Return the slowdown that still holds after the last point, if there is one."""
        clearly_slow = [point for point in self._slow if self.changes[point.run].verdict == "slower"]
        if not clearly_slow:
            return None

        newest = clearly_slow[-1]
        change = self.changes[newest.run]
        steps = self._steps_to_blame(newest)
        is_drift = not steps
        if is_drift:
            # A drift may have begun within the runs that set the level, so it is measured from the fastest of them.
            start = min(self._level[:_RUNS_THAT_SET_A_LEVEL], key=lambda point: point.time.us)
            steps = [Step(start, newest)]
            change = replace(change, old=change.old._replace(us=start.time.us))

        torch_change = compare_time(steps[0].before.row, newest.row, TORCH, self._clock)
        return Slowdown(newest=newest, steps=steps, is_drift=is_drift, change=change, torch_change=torch_change)

    def _compare(self, level: Sequence[Point], time: Time) -> TimeChange:
        """Compare a time with the level that these points set."""
        first_times = [point.time for point in level[:_RUNS_THAT_SET_A_LEVEL]]
        old = Time(
            us=median_low(each.us for each in first_times),
            spread_us=median_low(each.spread_us for each in first_times),
        )
        return TimeChange(self._variant, self._clock, old=old, new=time, least_noise=self._least_noise)

    def _was_measured_faster(self, point: Point) -> bool:
        """A row that a slow machine did not affect only seems faster, once its time has been corrected."""
        as_measured = [replace(each, time=each.measured) for each in self._level]
        return self._is_relative or self._compare(as_measured, point.measured).verdict == "faster"

    def _is_at_level(self, change: TimeChange) -> bool:
        """Whether the new time is no slower than the level, even if its spread is cut down to the level's.

        A noisy run can hide a slowdown in its own wide spread, and that must not count as a recovery.
        """
        spread_us = min(change.new.spread_us, change.old.spread_us)
        return replace(change, new=Time(change.new.us, spread_us)).verdict != "slower"

    def _steps_to_blame(self, newest: Point) -> list[Step]:
        """Return the large steps that have not been undone, or none if they leave most of the slowdown unexplained."""
        last_at_level = self._level[-1]
        # Steps multiply, so their shares are those of the logarithms.
        total = math.log1p(self.changes[newest.run].growth)

        steps = []
        explained = 0.0
        for before, after in pairwise([last_at_level, *self._slow[: self._slow.index(newest) + 1]]):
            change = self._compare([before], after.time)
            share = math.log1p(change.growth) / total
            still_holds = before is last_at_level or self._compare([before], newest.time).verdict == "slower"
            if change.verdict == "slower" and share >= _LEAST_SHARE_OF_A_STEP and still_holds:
                steps.append(Step(before, after))
                explained += share
        return steps if explained > 1 / 2 else []
