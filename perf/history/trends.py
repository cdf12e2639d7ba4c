"""How each time moved over a device's runs. The dashboard and `tkernels compare` both take their slowdowns from here.

A time is judged against its *level*, not against the run before: so a slowdown lasts until it is undone, and small
steps add up. The level is the median of the first runs at it, which a drift cannot carry along nor one lucky run set.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median_low

from tkernels.core.measuring.noise import Clock, Time
from tkernels.perf.history.clocks import clocks_of
from tkernels.perf.history.comparison import OUR_VARIANTS, Figure, figure_of, work_of
from tkernels.perf.history.runs import Run
from tkernels.perf.results import AUTO, TORCH, Row

_RUNS_IN_A_LEVEL = 3


@dataclass(frozen=True)
class Point:
    run: Run
    row: Row
    time: Time


@dataclass(frozen=True)
class Slowdown:
    """It came between `before` and `after`: neighbours, unless it is a drift. `row` and `now` are the newest."""

    row: Row
    before: Point
    after: Point
    is_drift: bool
    now: Figure
    # Torch's change since `before`: if it moved too, so did the machine.
    control: Figure | None


class Trend:
    """One time of one row. `changes` holds each run's time against the level, and `gaps` why a run has no time."""

    def __init__(self, row: Row, history: dict[Run, Row], variant: str, clock: Clock, relative: bool) -> None:
        self.row, self.variant, self.clock = row, variant, clock
        self.points: dict[Run, Point] = {}
        self.changes: dict[Run, Figure] = {}
        self.gaps: dict[Run, str] = {}
        first = None
        for run, each in history.items():
            if each.failure is not None:
                self.gaps[run] = "failed"
            elif work_of(each) != work_of(row):
                self.gaps[run] = "other size"
            elif clock not in clocks_of(run.results.is_gpu, each):
                self.gaps[run] = "wall time only"
            elif figure := figure_of(first or each, each, variant, clock, relative):
                first = first or each
                self.points[run] = Point(run, each, figure.new)
        self.slowdown = self._follow_levels(list(self.points.values()))

    @property
    def is_headline(self) -> bool:
        """Whether it is the time that a workload's speed-up is taken from."""
        is_gpu = any(run.results.is_gpu for run in self.points)
        return (self.row.group, self.variant, self.clock) == ("workload", AUTO, clocks_of(is_gpu, self.row)[0])

    def _against(self, level: Sequence[Point], time: Time) -> Figure:
        first = [point.time for point in level[:_RUNS_IN_A_LEVEL]]
        return Figure(self.variant, self.clock, Time(*map(median_low, zip(*first, strict=True))), time)

    def _follow_levels(self, points: Sequence[Point]) -> Slowdown | None:
        level = list(points[:1])
        left_behind: list[Point] = []
        # The last point at the level and all since, once one of them is slower.
        slow: list[Point] = []
        for point in points[1:]:
            if len(level) == 1 and left_behind and len(slow) == 2:
                times = slow[1].time, point.time
                if all(self._against(left_behind, time).verdict == "same" for time in times):
                    level, left_behind, slow = left_behind, [], []  # One fast run between equal ones was no level.
            change = self.changes[point.run] = self._against(level, point.time)
            # A run can hide a slowdown in a wide spread of its own, and that is no recovery.
            steadied = replace(change, new=Time(point.time.us, min(point.time.spread_us, change.old.spread_us)))
            if change.verdict == "faster":
                level, left_behind, slow = [point], level, []
            elif steadied.verdict != "slower":
                level.append(point)
                slow = []
            elif slow or change.verdict == "slower":
                slow = [*(slow or level[-1:]), point]
        return self._slowdown(level, slow) if slow else None

    def _slowdown(self, level: Sequence[Point], slow: Sequence[Point]) -> Slowdown:
        """It is put down to the largest step that still holds, or to a drift if that explains under a third of it."""
        newest = slow[-1]
        now = self.changes[newest.run]
        steps = [
            (step.change, before, after)
            for before, after in pairwise(slow)
            if (step := self._against([before], after.time)).verdict == "slower"
            and (1 + step.change) ** 3 > 1 + now.change
            and (before is slow[0] or self._against([before], newest.time).verdict == "slower")
        ]
        if steps:
            _, before, after = max(steps, key=lambda step: step[0])
        else:  # A drift is under way in the level's own runs already.
            before, after = min(level[:_RUNS_IN_A_LEVEL], key=lambda point: point.time.us), newest
            now = self._against([before], newest.time)
        control = figure_of(before.row, newest.row, TORCH, self.clock)
        return Slowdown(newest.row, before, after, not steps, now, control)


def histories_of(runs: Sequence[Run], shown: Run) -> list[dict[Run, Row]]:
    """For each row of `shown` or of a later run like it, that row in all such runs."""
    histories: dict[str, dict[Run, Row]] = defaultdict(dict)
    alike = [run for run in runs if run.is_like(shown)]
    for run in alike:
        for row in run.results.rows:
            histories[row.name][run] = row
    names = {row.name: None for run in alike if run.number >= shown.number for row in run.results.rows}
    return [histories[name] for name in names]


def trends_of(runs: Sequence[Run], shown: Run, *, relative: bool = False) -> list[Trend]:
    """One for each time that `tkernels compare` judges, at the size that it has in `shown`."""
    trends = []
    for history in histories_of(runs, shown):
        # A row that failed may not know its size, so another run's speaks for it.
        timed = {run: row for run, row in history.items() if row.failure is None}
        if row := timed.get(shown) or next(reversed(timed.values()), None):
            newest = next(each for each in reversed(timed.values()) if work_of(each) == work_of(row))
            clocks = clocks_of(shown.results.is_gpu, newest)
            variants = [variant for variant in OUR_VARIANTS if variant in row.timings | newest.timings]
            trends += [Trend(newest, history, variant, clock, relative) for variant in variants for clock in clocks]
    return [trend for trend in trends if trend.points]


def slowdowns_in(trends: Sequence[Trend]) -> list[Slowdown]:
    """One for each row that is still slower, of its headline time if that is. The worst workloads come first."""
    by_row: dict[str, Slowdown] = {}
    for trend in trends:
        if trend.slowdown:
            by_row.setdefault(trend.row.name, trend.slowdown)
    return sorted(by_row.values(), key=lambda each: (each.row.group != "workload", -each.now.change))
