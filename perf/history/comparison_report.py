"""Turns comparisons into tables and sentences.

`report_on` covers two runs, and `reports_on_history` covers a folder of them. `tkernels compare` prints both. The
dashboard shows the first.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tkernels.perf.history.clocks import clocks_of, time_of
from tkernels.perf.history.commits import CommitOrder
from tkernels.perf.history.comparison import RowChange, TimeChange, compare_runs
from tkernels.perf.history.levels import Slowdown
from tkernels.perf.history.machine import describe_slowness, slowness_by_run
from tkernels.perf.history.runs import Run, current_runs, group_by_device, number_runs, rows_in
from tkernels.perf.history.trends import SeriesHistory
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
    remarks += _changed_calls_remarks(old, new)
    slowness = slowness_by_run([old, new], clocks_of(is_gpu=new.is_gpu)[0])[1].throughout
    if not relative and slowness != 1:
        remarks.append(describe_slowness(slowness, run="the new run", first_run="the old"))
    elif not relative:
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
    return change.verdict != "same" or (change.row.group in ("workload", "total") and change.is_headline)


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


def _changed_calls_remarks(old: Results, new: Results) -> list[str]:
    """A program's total also moves if it makes other calls."""
    old_calls, new_calls = ({row.name: row.calls for row in run.rows if row.calls} for run in (old, new))
    if old_calls == new_calls or not (rows_in(old, "total") and rows_in(new, "total")):
        return []
    changed = [name for name in old_calls | new_calls if old_calls.get(name) != new_calls.get(name)]
    return [f"{name}: {old_calls.get(name, 0):,} calls, and now {new_calls.get(name, 0):,}." for name in changed]


# A folder of runs


def reports_on_history(
    files: Sequence[Results], *, relative: bool = False, folders: Sequence[Path] = ()
) -> list[ComparisonReport]:
    """Describe what is still slower than its level, in one report for each series. `folders` are those of the files.

    Raises:
        ValueError: No run has an earlier one to be judged against.
    """
    reports = []
    judged_any = False
    order = CommitOrder(files, folders)
    for device_files in group_by_device(files, order):
        runs = number_runs(device_files, order)
        reports += [_not_judged(run, "it is on another branch") for run in runs if run.series.is_on_another_branch][-1:]
        for shown in current_runs(runs):
            # The benchmark's report covers a partial run.
            if shown.kind == "partial run" or shown.series.is_on_another_branch:
                continue
            report = _report_on_series(SeriesHistory(runs, shown, relative=relative), shown, relative=relative)
            reports.append(report or _not_judged(shown, "no earlier run timed its work"))
            judged_any |= report is not None

    if not judged_any:
        raise ValueError("no two runs of one device, kind and number of threads have timed the same work")
    return reports


def _report_on_series(history: SeriesHistory, shown: Run, *, relative: bool) -> ComparisonReport | None:
    """Return None if there is nothing to judge."""
    judged_rows = {trend.row.name for trend in history.trends if trend.changes}
    failures = [f"{row.name} FAILS in {run.label}: {row.failure}" for run, row in history.failures()]
    if not judged_rows and not failures:
        return None

    remarks = list(failures)
    if timed_once := {trend.row.name for trend in history.trends} - judged_rows:
        remarks.append(f"Not judged, since only one run has timed them: {counted(len(timed_once), 'row')}.")
    if history.machine_remark:
        remarks.append(history.machine_remark)
    elif not relative:
        remarks += _busy_machine_remarks(history.slowdowns)
    regressions = len(history.slowdowns) + len(failures)
    detail = f"{counted(len(judged_rows), 'row')} over {counted(len(history.runs), 'run')}"
    remarks.append(_conclusion(regressions, detail=detail))

    return ComparisonReport(
        title=_history_title(shown),
        headings=("row", "op", *_time_headings(baseline="level", relative=relative), "when", "verdict"),
        lines=[_slowdown_line(slowdown) for slowdown in history.slowdowns],
        remarks=remarks,
        regressions=regressions,
    )


def _not_judged(shown: Run, reason: str) -> ComparisonReport:
    remark = f"Not judged: {shown.label}, since {reason}."
    return ComparisonReport(title=_history_title(shown), headings=(), lines=[], remarks=[remark], regressions=0)


def _history_title(shown: Run) -> str:
    return f"{shown.results.device}, {shown.description}"


def _slowdown_line(slowdown: Slowdown) -> tuple[str, ...]:
    cells = _time_cells(slowdown.row, slowdown.change, slowdown.torch_change)
    when = ", and ".join(f"{before.run.label} to {after.run.label}" for before, after in slowdown.steps)
    verdict = "DRIFTED" if slowdown.is_drift else "SLOWER"
    return slowdown.row.name, slowdown.row.op, *cells, when, verdict


# The parts that both reports share


def _time_headings(*, baseline: str, relative: bool) -> tuple[str, ...]:
    change = "change against torch" if relative else "change"
    return "time", baseline, "new", change, "noise", "torch's change"


def _time_cells(row: Row, change: TimeChange | None, torch_change: TimeChange | None) -> tuple[str, ...]:
    """Return the six cells that go under `_time_headings`."""
    # The table shows the new time as it was measured. `change.new` may have been corrected.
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
