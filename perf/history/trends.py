"""Follows each time of each row over a device's runs.

The dashboard and `tkernels compare FOLDER` both take their slowdowns from here. `levels.py` has the rule that decides
what a slowdown is.
"""

from collections import defaultdict
from collections.abc import Sequence

from tkernels.core.measuring.noise import Clock
from tkernels.perf.history.clocks import clocks_of
from tkernels.perf.history.comparison import OUR_VARIANTS, compare_time, work_of
from tkernels.perf.history.levels import LevelTracker, Point, Slowdown
from tkernels.perf.history.runs import Run
from tkernels.perf.results import AUTO, Row

# The rows of one name in the runs that hold it, oldest first.
RowHistory = dict[Run, Row]


class Trend:
    """One time of one row, such as the device time of `auto`, over many runs.

    Attributes:
        row: The row whose work is followed. Runs that timed it at another size have no point.
        points: The time in each run that has a comparable one.
        gaps: Why a run that holds the row has no point, in words for the dashboard.
        changes: Each point after the first, compared with the level.
        slowdown: The slowdown that still holds at the last point, if any.
    """

    def __init__(self, row: Row, history: RowHistory, variant: str, clock: Clock, *, relative: bool) -> None:
        self.row = row
        self.variant = variant
        self.clock = clock
        self.points: dict[Run, Point] = {}
        self.gaps: dict[Run, str] = {}
        self._collect_points(history, relative=relative)

        tracker = LevelTracker(variant, clock)
        for point in self.points.values():
            tracker.add(point)
        self.changes = tracker.changes
        self.slowdown = tracker.slowdown()

    @property
    def is_headline(self) -> bool:
        """Whether this is the time from which a workload's speed-up is computed."""
        is_gpu = any(run.results.is_gpu for run in self.points)
        speedup_clock = clocks_of(self.row, is_gpu=is_gpu)[0]
        return self.row.group == "workload" and self.variant == AUTO and self.clock == speedup_clock

    def _collect_points(self, history: RowHistory, *, relative: bool) -> None:
        # With `relative`, every time is scaled to the speed that the machine had at the first point.
        first_row = None
        for run, row in history.items():
            if row.failure is not None:
                self.gaps[run] = "failed"
            elif work_of(row) != work_of(self.row):
                self.gaps[run] = "other size"
            elif self.clock not in clocks_of(row, is_gpu=run.results.is_gpu):
                self.gaps[run] = "wall time only"
            else:
                baseline = first_row or row
                change = compare_time(baseline, row, self.variant, self.clock, relative=relative)
                if change is not None:
                    first_row = baseline
                    self.points[run] = Point(run, row, change.new)


def row_histories(runs: Sequence[Run], shown: Run) -> list[RowHistory]:
    """Return the history of each row, over the runs that are comparable with `shown`.

    A row that was last seen before `shown` has been retired, and is left out.
    """
    histories: dict[str, RowHistory] = defaultdict(dict)
    current_names = []
    for run in runs:
        if not run.is_comparable_with(shown):
            continue
        for row in run.results.rows:
            histories[row.name][run] = row
            if run.number >= shown.number:
                current_names.append(row.name)
    return [histories[name] for name in dict.fromkeys(current_names)]


def trends_of(runs: Sequence[Run], shown: Run, *, relative: bool = False) -> list[Trend]:
    """Return a trend for each time of tkernels in each row, at the size that the row has in `shown`."""
    trends = []
    for history in row_histories(runs, shown):
        trends += _trends_of_row(history, shown, relative=relative)
    return [trend for trend in trends if trend.points]


def _trends_of_row(history: RowHistory, shown: Run, *, relative: bool) -> list[Trend]:
    passed = {run: row for run, row in history.items() if row.failure is None}
    if not passed:
        return []

    # A row that failed may not record its size. If it did not pass in `shown`, its newest pass gives the size.
    newest_first = list(reversed(passed.values()))
    shown_row = passed.get(shown, newest_first[0])
    newest_row = next(row for row in newest_first if work_of(row) == work_of(shown_row))

    trends = []
    for variant in OUR_VARIANTS:
        if variant in shown_row.timings or variant in newest_row.timings:
            for clock in clocks_of(newest_row, is_gpu=shown.results.is_gpu):
                trends.append(Trend(newest_row, history, variant, clock, relative=relative))
    return trends


def slowdowns_in(trends: Sequence[Trend]) -> list[Slowdown]:
    """Return one slowdown for each row that is still slower. Workloads come first, and the worst of them leads."""
    by_row: dict[str, Slowdown] = {}
    for trend in trends:
        # `trends_of` lists a row's headline time first, so that is the one kept if several times have slowed.
        if trend.slowdown is not None:
            by_row.setdefault(trend.row.name, trend.slowdown)
    return sorted(by_row.values(), key=lambda slowdown: (slowdown.row.group != "workload", -slowdown.change.growth))
