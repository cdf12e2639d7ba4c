"""Follows each time of each row over the runs of one series.

The dashboard and `tkernels compare FOLDER` both take their verdicts from here. `levels.py` has the rule that decides
what a slowdown is.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tkernels.core.measuring.noise import Clock, Time
from tkernels.perf.history.clocks import clocks_of, time_of, work_of
from tkernels.perf.history.comparison import OUR_VARIANTS, TimeChange, compare_time, least_noise_of
from tkernels.perf.history.levels import LevelTracker, Point, Slowdown, scatter_of
from tkernels.perf.history.machine import Slowness, describe_slowness, noise_of_scatter, slowness_by_run, usual_scatter
from tkernels.perf.history.runs import Run
from tkernels.perf.results import AUTO, Row

_TRUST_IN_OWN_SCATTER = 0.8

# The rows of one name in the runs that hold it, oldest first.
RowHistory = dict[Run, Row]


class Trend:
    """One time of one row at one size, such as the device time of `auto`, over many runs.

    Attributes:
        row: The newest row of this size. Runs that timed it at another size have no point.
        points: The time in each run that has a comparable one.
        gaps: Why a run that holds the row has no point, in words for the dashboard.
        changes: Each point after the first, compared with the level.
        slowdown: The slowdown that still holds at the last point, if any.
    """

    def __init__(
        self,
        row: Row,
        history: RowHistory,
        variant: str,
        clock: Clock,
        *,
        relative: bool,
        slowness: dict[Run, Slowness],
    ) -> None:
        self.row = row
        self.variant = variant
        self.clock = clock
        self.points: dict[Run, Point] = {}
        self.gaps: dict[Run, str] = {}
        self.changes: dict[Run, TimeChange] = {}
        self.slowdown: Slowdown | None = None
        self._relative = relative
        self._collect_points(history, slowness)
        self.scatter = scatter_of(list(self.points.values()))

    def judge(self, scatter_of_all_rows: float) -> None:
        """A few runs of one row tell its scatter only roughly, so its own counts only where it is plainly wider."""
        scatter_noise = noise_of_scatter(max((self.scatter or 0) * _TRUST_IN_OWN_SCATTER, scatter_of_all_rows))
        least_noise = max(scatter_noise, least_noise_of(self.clock, relative=self._relative))
        tracker = LevelTracker(self.variant, self.clock, least_noise=least_noise, is_relative=self._relative)
        for point in self.points.values():
            tracker.add(point)
        self.changes = tracker.changes
        self.slowdown = tracker.slowdown()

    @property
    def is_headline(self) -> bool:
        """Whether this is the time from which the speed-up of a workload, or of a whole program, is computed."""
        is_gpu = any(run.results.is_gpu for run in self.points)
        speedup_clock = clocks_of(self.row, is_gpu=is_gpu)[0]
        return self.row.group in ("workload", "total") and self.variant == AUTO and self.clock == speedup_clock

    def _collect_points(self, history: RowHistory, slowness: dict[Run, Slowness]) -> None:
        # With `relative`, every time is scaled to the speed that the rival had at the first point.
        first_row = None
        for run, row in history.items():
            if row.failure is not None:
                self.gaps[run] = "failed"
            elif work_of(row) != work_of(self.row):
                self.gaps[run] = "other size"
            elif self.clock not in clocks_of(row, is_gpu=run.results.is_gpu):
                self.gaps[run] = "wall time only"
            elif measured := time_of(row, self.variant, self.clock):
                first_row = first_row or row
                change = compare_time(first_row, row, self.variant, self.clock, relative=self._relative)
                assert change is not None
                factor = slowness[run].of(row)
                time = Time(change.new.us / factor, change.new.spread_us / factor)
                self.points[run] = Point(run, row, time, measured)


class SeriesHistory:
    """What the runs that are comparable with `shown` say of each row. Each row is judged by its own newest time.

    Attributes:
        runs: Those runs, oldest first.
        trends: One for each time of tkernels, in each row and size that has not been retired.
        slowdowns: One for each row that is still slower. Workloads come first, and the worst of them leads.
        machine_remark: A sentence, if the whole machine had another speed in the newest run.
    """

    def __init__(self, runs: Sequence[Run], shown: Run, *, relative: bool = False) -> None:
        self.runs = [run for run in runs if run.is_comparable_with(shown)]
        self._relative = relative
        self._is_gpu = shown.results.is_gpu
        self._histories: dict[str, RowHistory] = defaultdict(dict)
        for run in reversed(self.runs):  # The rows get the order that they have in the newest run.
            for row in run.results.rows:
                self._histories[row.name] = {run: row} | self._histories[row.name]

        clocks = clocks_of(is_gpu=self._is_gpu)
        self._slowness = {clock: self._slowness_on(clock) for clock in clocks}
        factor = self._slowness[clocks[0]][self.runs[-1]].throughout
        self.machine_remark = None
        if factor != 1:
            self.machine_remark = describe_slowness(factor, run=self.runs[-1].label, first_run=self.runs[0].label)

        self.trends = [trend for history in self._histories.values() for trend in self._trends_of(history)]
        for clock in clocks:
            trends = [trend for trend in self.trends if trend.clock == clock]
            scatter = _usual_scatter_of(trends)
            for trend in trends:
                trend.judge(scatter)
        self.slowdowns = self._one_slowdown_a_row()

    def failures(self) -> Iterator[tuple[Run, Row]]:
        """Yield each row that fails in its newest run, unless it has been in several runs and has never passed."""
        for history in self._histories.values():
            run, row = list(history.items())[-1]
            has_passed = any(each.failure is None for each in history.values())
            if row.failure is not None and (len(history) == 1 or has_passed) and not self.is_retired(row, run):
                yield run, row

    def is_retired(self, row: Row, last_run: Run) -> bool:
        """Whether a run after `last_run` would have timed the row's work if that still existed."""
        return any(run.number > last_run.number and run.retires(row) for run in self.runs)

    def _slowness_on(self, clock: Clock) -> dict[Run, Slowness]:
        if self._relative:
            return dict.fromkeys(self.runs, Slowness())
        return dict(zip(self.runs, slowness_by_run([run.results for run in self.runs], clock), strict=True))

    def _trends_of(self, history: RowHistory) -> Iterator[Trend]:
        newest_by_size = {work_of(row): (run, row) for run, row in history.items() if row.failure is None}
        for run, row in sorted(newest_by_size.values(), key=lambda newest: -newest[0].number):
            if self.is_retired(row, run):
                continue
            for variant in OUR_VARIANTS:
                for clock in clocks_of(row, is_gpu=self._is_gpu) if variant in row.timings else ():
                    yield Trend(row, history, variant, clock, relative=self._relative, slowness=self._slowness[clock])

    def _one_slowdown_a_row(self) -> list[Slowdown]:
        by_row: dict[str, Slowdown] = {}
        for trend in self.trends:
            # A row's headline time is listed first, so that is the one kept if several of its times have slowed.
            if trend.slowdown is not None:
                by_row.setdefault(trend.row.name, trend.slowdown)

        def rank(slowdown: Slowdown) -> tuple[bool, bool, float]:
            return slowdown.row.group != "total", slowdown.row.group != "workload", -slowdown.change.growth

        return sorted(by_row.values(), key=rank)


def _usual_scatter_of(trends: Sequence[Trend]) -> float:
    ratios_by_run = defaultdict(list)
    for trend in trends:
        for before, after in pairwise(trend.points.values()):
            ratios_by_run[after.run].append(after.time.us / before.time.us)
    return usual_scatter(ratios_by_run.values())
