"""Prepares the data of the History section. Its verdicts come from the same code as those of `tkernels compare`."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from tkernels.perf.history.clocks import TimedWork, work_of
from tkernels.perf.history.comparison_report import report_on
from tkernels.perf.history.runs import Run, rows_in
from tkernels.perf.history.trends import SeriesHistory, Trend
from tkernels.perf.results import Row

# The page stores its comparisons ready-made, and the number of pairs grows with the square of the number of runs.
# So only this many of the newest runs are compared in every pair.
MAX_RUNS_IN_ALL_PAIRS = 40


class RunPair(NamedTuple):
    old: Run
    new: Run


class HistorySection:
    """The history of one view.

    Attributes:
        slowdowns: The rows that are still slower than their level.
        machine_remark: A sentence, if the whole machine had another speed in the newest run.
        trends: The headline time of each workload at its newest size, over the runs.
        charted: The trend that each row's chart shows, by the row's name. That is the one which slowed, if any did.
        runs: The run that the view shows, and every run that has a point in some trend.
        left_out: The device's other runs. The reader can still choose them for a comparison.
    """

    def __init__(self, runs: Sequence[Run], shown: Run) -> None:
        self._all_runs = runs
        self._shown = shown

        series = SeriesHistory(runs, shown)
        runs_with_points = {run for trend in series.trends for run in trend.points}
        self.slowdowns = series.slowdowns
        self.machine_remark = series.machine_remark

        self.charted: dict[str, Trend] = {}
        for trend in series.trends:
            if trend.is_headline:
                self.charted.setdefault(trend.row.name, trend)
        self.trends = list(self.charted.values())
        for trend in series.trends:
            if any(trend.slowdown is slowdown for slowdown in self.slowdowns):
                self.charted[trend.row.name] = trend

        self.runs = [run for run in runs if run is shown or run in runs_with_points]
        self.left_out = [run for run in runs if run not in self.runs]

    def means_by_op(self) -> dict[str, dict[Run, float]]:
        """Return each op's mean speed-up in each run that timed it, for the ops that several runs timed."""
        workloads_by_op = defaultdict(list)
        for trend in self.trends:
            if trend.row.group == "workload" and (speedups := _speedups_by_run(trend)):
                workloads_by_op[trend.row.op].append(speedups)

        means_by_op = {}
        for op, workloads in workloads_by_op.items():
            means = self._means_by_run(workloads)
            if len(means) > 1:
                means_by_op[op] = means
        return means_by_op

    def _means_by_run(self, workloads: Sequence[dict[Run, float]]) -> dict[Run, float]:
        """Average the speed-ups of some workloads, in each run that timed at least one of them.

        A workload that a run lacks counts with its latest speed-up, or with its first if it is yet to appear. The mean
        then moves only when a time does, and not when a workload is added or skipped.
        """
        latest = [next(iter(speedups.values())) for speedups in workloads]
        means = {}
        for run in self.runs:
            for index, speedups in enumerate(workloads):
                if run in speedups:
                    latest[index] = speedups[run]
            if any(run in speedups for speedups in workloads):
                means[run] = geometric_mean(latest)
        return means

    def has_the_shown_workloads(self, run: Run) -> bool:
        """Whether the mean speed-up of `run` covers the same work as that of the run that the view shows."""
        return run.is_comparable_with(self._shown) and _scored_work(run) == _scored_work(self._shown)

    def default_pair(self) -> RunPair:
        """Return the two runs that the page compares until the reader chooses others."""
        if self.slowdowns:
            worst = self.slowdowns[0]
            return RunPair(worst.before.run, worst.after.run)

        same_kind = [run for run in self.runs if run.kind == self._shown.kind]
        for candidates in (same_kind, self.runs):
            if len(candidates) > 1:
                return RunPair(*candidates[-2:])
        return RunPair(*self._all_runs[-2:])

    def comparisons(self) -> dict[str, Any]:
        """Return the reports on pairs of runs, as JSON for `showComparison` in `templates/tables.js`.

        The reports repeat many strings. So each string is stored once, in "texts", and the reports hold its index.
        """
        text_indices: dict[str, int] = {}

        def indices_of(texts: Sequence[str]) -> list[int]:
            return [text_indices.setdefault(text, len(text_indices)) for text in texts]

        reports = {}
        for old, new in self._pairs_to_compare():
            table, remarks = _table_and_remarks(old, new)
            reports[f"{old.url_id} {new.url_id}"] = {
                "table": [indices_of(line) for line in table],
                "remarks": indices_of(remarks),
            }
        return {"texts": list(text_indices), "reports": reports}

    def _pairs_to_compare(self) -> list[tuple[Run, Run]]:
        runs = self._all_runs
        pairs = set(itertools.combinations(runs[-MAX_RUNS_IN_ALL_PAIRS:], 2))

        # An older run is compared only with its neighbours and with the run that the view shows.
        pairs.update(itertools.pairwise(runs))
        pairs.update((run, self._shown) for run in runs if run.number < self._shown.number)

        # The page opens on the default pair, and each slowdown links to its own.
        pairs.add(self.default_pair())
        pairs.update((slowdown.before.run, slowdown.after.run) for slowdown in self.slowdowns)
        return sorted(pairs, key=lambda pair: [run.number for run in pair])


def _table_and_remarks(old: Run, new: Run) -> tuple[list[tuple[str, ...]], list[str]]:
    """Compare two runs. The table starts with its headings, and the regressions come next."""
    try:
        report = report_on(old.results, new.results)
    except ValueError as error:
        return [], [f"They cannot be compared: {error}."]

    # The last cell of a line is its verdict, which is in capitals for a regression.
    regressions = [line for line in report.lines if line[-1].isupper()]
    others = [line for line in report.lines if not line[-1].isupper()]
    return [report.headings, *regressions, *others], report.remarks


def _speedups_by_run(trend: Trend) -> dict[Run, float]:
    speedups = {}
    for run, point in trend.points.items():
        if speedup := _speedup_if_passed(point.row):
            speedups[run] = speedup
    return speedups


def _scored_work(run: Run) -> set[TimedWork]:
    """Return the workloads that count towards the run's mean speed-up."""
    return {work_of(row) for row in rows_in(run.results, "workload") if _speedup_if_passed(row)}


def _speedup_if_passed(row: Row) -> float | None:
    return row.speedup if row.failure is None else None
