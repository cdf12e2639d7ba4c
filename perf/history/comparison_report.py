"""Turns comparisons into tables and sentences.

`report_on` covers two runs, and `reports_on_history` covers a folder of them. `tkernels compare` prints both. The
dashboard shows the first.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tkernels.perf.history.clocks import time_of
from tkernels.perf.history.comparison import RowChange, TimeChange, compare_runs
from tkernels.perf.history.levels import Slowdown
from tkernels.perf.history.runs import Run, current_runs, group_by_device, number_runs
from tkernels.perf.history.trends import row_histories, slowdowns_in, trends_of
from tkernels.perf.results import Results, Row
from tkernels.perf.units import counted, duration

_ADVICE_IF_BUSY = "if the machine was busy, measure again or use tkernels compare --relative"
_EMPTY_CELL = "-"


@dataclass(frozen=True, kw_only=True)
class ComparisonReport:
    """A comparison as text: a table of changes, and the remarks that follow it."""

    title: str
    headings: tuple[str, ...]
    # The table's cells. The last cell of a line is its verdict, which is in capitals for a regression.
    lines: list[tuple[str, ...]]
    # The last remark is the conclusion.
    remarks: list[str]
    regressions: int


# Two runs


def report_on(old: Results, new: Results, *, relative: bool = False) -> ComparisonReport:
    """Describe what changed between two runs. If they cannot be compared, raise a ValueError that says why."""
    changes = compare_runs(old, new, relative=relative)
    regressions = [change for change in changes if change.is_regression]
    verdict_counts = Counter(change.verdict for change in changes)
    tally = ", ".join(f"{verdict}: {count}" for verdict, count in verdict_counts.most_common())

    remarks = [f"{change.row.name} fails: {change.row.failure}" for change in changes if change.verdict == "fails"]
    remarks += _version_remarks(old, new)
    if not relative:
        remarks += _busy_machine_remarks(regressions)
    remarks.append(_conclusion(len(regressions), detail=tally))

    return ComparisonReport(
        title=f"Measured on {new.device}",
        headings=("row", *_time_headings(baseline="old", relative=relative), "verdict"),
        lines=[_change_line(change) for change in changes if _is_listed(change)],
        remarks=remarks,
        regressions=len(regressions),
    )


def _is_listed(change: RowChange) -> bool:
    """The table lists everything that changed, and each workload's headline time even if that stayed the same."""
    return change.verdict != "same" or (change.row.group == "workload" and change.is_headline)


def _change_line(change: RowChange) -> tuple[str, ...]:
    cells = _time_cells(change.row, change.time_change, change.torch_change)
    verdict = change.verdict.upper() if change.is_regression else change.verdict
    return change.row.name, *cells, verdict


def _version_remarks(old: Results, new: Results) -> list[str]:
    remarks = []
    for package, version in new.versions.items():
        if package in old.versions and old.versions[package] != version:
            remarks.append(f"{package} went from {old.versions[package]} to {version}.")
    return remarks


# A folder of runs


def reports_on_history(files: Sequence[Results], *, relative: bool = False) -> list[ComparisonReport]:
    """Describe what is still slower than its level, in one report for each device and kind of run.

    Raises:
        ValueError: No run has an earlier one to be judged against.
    """
    reports = []
    judged_any = False
    for device_files in group_by_device(files):
        runs = number_runs(device_files)
        for shown in _runs_to_report_on(runs):
            report = _report_on_trends(runs, shown, relative=relative)
            if report is None:
                reports.append(_not_judged(shown))
            else:
                reports.append(report)
                judged_any = True

    if not judged_any:
        raise ValueError("no two runs of one device and kind have a timed row with the same name and shapes")
    return reports


def _runs_to_report_on(runs: Sequence[Run]) -> list[Run]:
    """Return the device's current runs, except a partial run that the main run's report already covers."""
    if not runs:
        return []
    main, *others = current_runs(runs)
    return [main] + [run for run in others if not run.is_comparable_with(main)]


def _report_on_trends(runs: Sequence[Run], shown: Run, *, relative: bool) -> ComparisonReport | None:
    """Report on the runs that are comparable with `shown`, or return None if there is nothing to judge."""
    run_count = sum(run.is_comparable_with(shown) for run in runs)
    trends = [trend for trend in trends_of(runs, shown, relative=relative) if trend.changes]
    failures = _failure_remarks(runs, shown)
    can_judge_failures = bool(failures) and run_count > 1
    if not trends and not can_judge_failures:
        return None

    slowdowns = slowdowns_in(trends)
    regressions = len(slowdowns) + len(failures)
    row_count = len({trend.row.name for trend in trends})

    remarks = list(failures)
    if not relative:
        remarks += _busy_machine_remarks(slowdowns)
    remarks.append(_conclusion(regressions, detail=f"{counted(row_count, 'row')} over {run_count} runs"))

    return ComparisonReport(
        title=_history_title(shown),
        headings=("row", "op", *_time_headings(baseline="level", relative=relative), "when", "verdict"),
        lines=[_slowdown_line(slowdown) for slowdown in slowdowns],
        remarks=remarks,
        regressions=regressions,
    )


def _not_judged(shown: Run) -> ComparisonReport:
    remark = f"Not judged: no earlier run timed the work of {shown.label}."
    return ComparisonReport(title=_history_title(shown), headings=(), lines=[], remarks=[remark], regressions=0)


def _history_title(shown: Run) -> str:
    return f"{shown.results.device}, {shown.kind}"


def _failure_remarks(runs: Sequence[Run], shown: Run) -> list[str]:
    """Name each row that fails in its newest run, unless it has been in several runs and has never passed."""
    remarks = []
    for history in row_histories(runs, shown):
        newest_run, newest_row = list(history.items())[-1]
        is_new = len(history) == 1
        has_passed = any(row.failure is None for row in history.values())
        if newest_row.failure is not None and (is_new or has_passed):
            remarks.append(f"{newest_row.name} FAILS in {newest_run.label}: {newest_row.failure}")
    return remarks


def _slowdown_line(slowdown: Slowdown) -> tuple[str, ...]:
    cells = _time_cells(slowdown.row, slowdown.change, slowdown.torch_change)
    when = f"{slowdown.before.run.label} to {slowdown.after.run.label}"
    verdict = "DRIFTED" if slowdown.is_drift else "SLOWER"
    return slowdown.row.name, slowdown.row.op, *cells, when, verdict


# The parts that both reports share


def _time_headings(*, baseline: str, relative: bool) -> tuple[str, ...]:
    change = "change against torch" if relative else "change"
    return "time", baseline, "new", change, "noise", "torch's change"


def _time_cells(row: Row, change: TimeChange | None, torch_change: TimeChange | None) -> tuple[str, ...]:
    """Return the six cells that go under `_time_headings`."""
    # The table shows the new time as it was measured. In a relative comparison, `change.new` is an adjusted time.
    measured = None if change is None else time_of(row, change.variant, change.clock)
    if change is None or measured is None:
        return (_EMPTY_CELL,) * 6
    return (
        f"{change.variant}, {change.clock}",
        duration(change.old.us),
        duration(measured.us),
        f"{change.growth:+.1%}",
        f"{change.noise:.1%}",
        _EMPTY_CELL if torch_change is None else f"{torch_change.growth:+.1%}",
    )


def _busy_machine_remarks(regressions: Sequence[RowChange | Slowdown]) -> list[str]:
    """Warn if torch slowed along with tkernels, because the cause may then be a busy machine."""
    shared = [each for each in regressions if each.torch_change and each.torch_change.verdict == "slower"]
    if not shared:
        return []
    return [f"Torch slowed too in {counted(len(shared), 'regression')}; {_ADVICE_IF_BUSY}."]


def _conclusion(regressions: int, *, detail: str) -> str:
    if regressions == 0:
        return f"No regression ({detail})."
    return f"{counted(regressions, 'regression')} ({detail})."
