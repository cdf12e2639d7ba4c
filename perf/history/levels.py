"""Finds a lasting slowdown in a series of times of one row.

Each time is judged against the series' *level*, and not against the run before it. So a slowdown is reported until it
is undone, and small steps add up. A new level starts with the first run, and whenever a run is clearly faster.

The level's value is the median of its first three runs. Later runs do not count, so that a slow drift cannot carry the
level along. Taking the median keeps one lucky run from setting it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from tkernels.core.measuring.noise import Clock, Time
from tkernels.perf.history.comparison import TimeChange, compare_time
from tkernels.perf.history.runs import Run
from tkernels.perf.results import TORCH, Row

_RUNS_THAT_SET_A_LEVEL = 3


@dataclass(frozen=True)
class Point:
    """One run's time in a series."""

    run: Run
    row: Row
    time: Time


@dataclass(frozen=True)
class Slowdown:
    """A time that is still slower than its level, and the runs between which it slowed."""

    # The row in the newest run that was found slower.
    row: Row
    # The points on either side of the step that caused it. For a drift, they are its start and its end.
    before: Point
    after: Point
    # Whether the time crept up, with no single step to blame.
    is_drift: bool
    # The time of `row` against the level. For a drift, it is against `before`.
    change: TimeChange
    # The change in torch's time since `before`. If that moved as well, the cause may be the machine.
    torch_change: TimeChange | None


class _Step(NamedTuple):
    """A rise in time between two neighbouring points."""

    growth: float
    before: Point
    after: Point


class LevelTracker:
    """Follows the level of one series. Add the points, oldest first, and then ask for `slowdown()`."""

    def __init__(self, variant: str, clock: Clock) -> None:
        self._variant = variant
        self._clock = clock
        # Each run's time against the level as it stood at that run. The first run has no entry.
        self.changes: dict[Run, TimeChange] = {}
        # The points at the current level, and those at the level that it replaced.
        self._level: list[Point] = []
        self._previous_level: list[Point] = []
        # The slower points since the time was last at its level.
        self._slow: list[Point] = []

    def add(self, point: Point) -> None:
        if not self._level:
            self._level = [point]
            return

        if self._level_was_one_lucky_run(point):
            self._level = self._previous_level
            self._previous_level = []
            self._slow = []

        change = self._compare(self._level, point.time)
        self.changes[point.run] = change

        if change.verdict == "faster":
            self._previous_level = self._level
            self._level = [point]
            self._slow = []
        elif self._is_at_level(change):
            self._level.append(point)
            self._slow = []
        elif self._slow or change.verdict == "slower":
            # A point that is too noisy to judge continues a slowdown, but does not start one.
            self._slow.append(point)

    def slowdown(self) -> Slowdown | None:
        """Return the slowdown that still holds after the last point, if there is one."""
        if not self._slow:
            return None

        newest = self._slow[-1]
        step = self._step_to_blame()
        if step is not None:
            before, after = step.before, step.after
            change = self.changes[newest.run]
        else:
            # A drift may have begun within the runs that set the level, so it is measured from the fastest of them.
            before = min(self._level[:_RUNS_THAT_SET_A_LEVEL], key=lambda point: point.time.us)
            after = newest
            change = self._compare([before], newest.time)

        return Slowdown(
            row=newest.row,
            before=before,
            after=after,
            is_drift=step is None,
            change=change,
            torch_change=compare_time(before.row, newest.row, TORCH, self._clock),
        )

    def _compare(self, level: Sequence[Point], time: Time) -> TimeChange:
        """Compare a time with the level that these points set."""
        first_times = [point.time for point in level[:_RUNS_THAT_SET_A_LEVEL]]
        median = Time(
            us=median_low(each.us for each in first_times),
            spread_us=median_low(each.spread_us for each in first_times),
        )
        return TimeChange(self._variant, self._clock, old=median, new=time)

    def _level_was_one_lucky_run(self, point: Point) -> bool:
        """Whether one run set the level, and both the slow run after it and `point` are back at the previous level."""
        if len(self._level) != 1 or len(self._slow) != 1 or not self._previous_level:
            return False
        later_points = (self._slow[0], point)
        return all(self._compare(self._previous_level, later.time).verdict == "same" for later in later_points)

    def _is_at_level(self, change: TimeChange) -> bool:
        """Whether the new time is no slower than the level, even if its spread is cut down to the level's.

        A noisy run can hide a slowdown in its own wide spread, and that must not count as a recovery.
        """
        spread_us = min(change.new.spread_us, change.old.spread_us)
        strict = TimeChange(self._variant, self._clock, old=change.old, new=Time(change.new.us, spread_us))
        return strict.verdict != "slower"

    def _step_to_blame(self) -> _Step | None:
        """Return the largest step that has not been undone and that explains over a third of the slowdown."""
        last_at_level = self._level[-1]
        newest = self._slow[-1]
        total_factor = 1 + self.changes[newest.run].growth

        steps = []
        for before, after in pairwise([last_at_level, *self._slow]):
            change = self._compare([before], after.time)
            # Steps multiply, so a third of the slowdown is its cube root.
            explains_enough = (1 + change.growth) ** 3 > total_factor
            still_holds = before is last_at_level or self._compare([before], newest.time).verdict == "slower"
            if change.verdict == "slower" and explains_enough and still_holds:
                steps.append(_Step(change.growth, before, after))
        return max(steps, key=lambda step: step.growth, default=None)
