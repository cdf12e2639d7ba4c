"""The History section. Every verdict in it comes from the code of `tkernels compare`."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from tkernels.perf.history.comparison import work_of
from tkernels.perf.history.comparison_report import report_on
from tkernels.perf.history.runs import Run, rows_in
from tkernels.perf.history.trends import slowdowns_in, trends_of
from tkernels.perf.results import Row

# The comparisons are made when the page is written, and their number grows with the square of this.
MOST_RUNS_IN_ALL_PAIRS = 40


def _speedup(row: Row) -> float | None:
    return row.speedup if row.failure is None else None


class History:
    """The runs that are like the one that the page shows, workload by workload."""

    def __init__(self, runs: Sequence[Run], shown: Run) -> None:
        self._all_runs, self._shown = runs, shown
        trends = trends_of(runs, shown)
        self.slowdowns = slowdowns_in(trends)
        self.trends = [trend for trend in trends if trend.is_headline]
        self.runs = [run for run in runs if run is shown or any(run in trend.points for trend in trends)]
        self.left_out = [run for run in runs if run not in self.runs]

    def means_by_op(self) -> dict[str, dict[Run, float]]:
        """Each op's mean speed-up in each run that timed it.

        A workload that a run lacks keeps its last speed-up, or else its first, so a mean moves only when a time does.
        """
        by_op: dict[str, list[dict[Run, float]]] = defaultdict(list)
        for trend in self.trends:
            if ratios := {run: ratio for run, point in trend.points.items() if (ratio := _speedup(point.row))}:
                by_op[trend.row.op].append(ratios)
        means: dict[str, dict[Run, float]] = defaultdict(dict)
        for op, workloads in by_op.items():
            known = [next(iter(ratios.values())) for ratios in workloads]
            for run in self.runs:
                if any(run in ratios for ratios in workloads):
                    known = [ratios.get(run, last) for ratios, last in zip(workloads, known, strict=True)]
                    means[op][run] = geometric_mean(known)
        return {op: by_run for op, by_run in means.items() if len(by_run) > 1}

    def has_the_shown_workloads(self, run: Run) -> bool:
        """Whether its mean speed-up is over the same work as the headline."""

        def timed(each: Run) -> set[tuple[object, ...]]:
            return {work_of(row) for row in rows_in(each.results, "workload") if _speedup(row)}

        return run.is_like(self._shown) and timed(run) == timed(self._shown)

    def first_pair(self) -> tuple[Run, Run]:
        """The two runs to compare until the reader chooses."""
        if self.slowdowns:
            return self.slowdowns[0].before.run, self.slowdowns[0].after.run
        full = [run for run in self.runs if run.kind == self._shown.kind]
        old, new = next(runs for runs in (full, self.runs, self._all_runs) if len(runs) > 1)[-2:]
        return old, new

    def comparisons(self) -> dict[str, Any]:
        """The report on each pair of runs, for the page's script. Each text is stored once, and used by its number."""
        runs = self._all_runs
        pairs = {*itertools.combinations(runs[-MOST_RUNS_IN_ALL_PAIRS:], 2), *itertools.pairwise(runs)}
        pairs |= {(run, self._shown) for run in runs[: self._shown.number - 1]} | {self.first_pair()}
        pairs |= {(each.before.run, each.after.run) for each in self.slowdowns}
        texts: dict[str, int] = {}

        def numbers(cells: Sequence[str]) -> list[int]:
            return [texts.setdefault(cell, len(texts)) for cell in cells]

        reports = {}
        for old, new in sorted(pairs, key=lambda pair: (pair[0].number, pair[1].number)):
            try:
                report = report_on(old.results, new.results)
                # Regressions are in capitals, and go first.
                table = [report.headings, *sorted(report.lines, key=lambda line: not line[-1].isupper())]
                remarks = report.remarks
            except ValueError as error:
                table, remarks = [], [f"They cannot be compared: {error}."]
            reports[f"{old.address} {new.address}"] = {"table": list(map(numbers, table)), "remarks": numbers(remarks)}
        return {"texts": list(texts), "reports": reports}
