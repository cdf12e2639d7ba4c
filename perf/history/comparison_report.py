"""Comparisons of runs in words. `tkernels compare` prints them, and the dashboard shows that of two runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tkernels.perf.history.clocks import time_of
from tkernels.perf.history.comparison import Change, Figure, compare_runs
from tkernels.perf.history.runs import Run, by_device, current, numbered
from tkernels.perf.history.trends import Slowdown, histories_of, slowdowns_in, trends_of
from tkernels.perf.results import Results, Row
from tkernels.perf.units import counted, duration

_IF_BUSY = "if the machine was busy, measure again or use tkernels compare --relative"


@dataclass(frozen=True)
class Report:
    title: str
    headings: tuple[str, ...]
    lines: list[tuple[str, ...]]
    # The last is the conclusion.
    remarks: list[str]
    regressions: int


def _headings(old: str, relative: bool) -> tuple[str, ...]:
    return "time", old, "new", "change against torch" if relative else "change", "noise", "torch's change"


def _cells(row: Row, figure: Figure | None, control: Figure | None) -> tuple[str, ...]:
    """The new time is the row's, as measured: the figure's may be net of torch's change."""
    if figure is None or (new := time_of(row, figure.variant, figure.clock)) is None:
        return ("-",) * 6
    times = f"{figure.variant}, {figure.clock}", duration(figure.old.us), duration(new.us)
    return *times, f"{figure.change:+.1%}", f"{figure.noise:.1%}", f"{control.change:+.1%}" if control else "-"


def _conclusion(regressions: int, controls: Sequence[Figure | None], relative: bool, detail: str) -> Iterator[str]:
    shared = sum(control is not None and control.verdict == "slower" for control in controls)
    if shared and not relative:
        yield f"Torch slowed too in {counted(shared, 'regression')}; {_IF_BUSY}."
    yield f"{counted(regressions, 'regression') if regressions else 'No regression'} ({detail})."


def _line(change: Change) -> tuple[str, ...]:
    verdict = change.verdict.upper() if change.is_regression else change.verdict
    return change.row.name, *_cells(change.row, change.figure, change.control), verdict


def report_on(old: Results, new: Results, *, relative: bool = False) -> Report:
    """Raises a ValueError that says why, if the runs cannot be compared."""
    changes = compare_runs(old, new, relative=relative)
    remarks = [f"{change.row.name} fails: {change.row.failure}" for change in changes if change.verdict == "fails"]
    for name, version in new.versions.items():
        if old.versions.get(name, version) != version:
            remarks.append(f"{name} went from {old.versions[name]} to {version}.")
    controls = [change.control for change in changes if change.is_regression]
    tally = ", ".join(f"{name}: {count}" for name, count in Counter(each.verdict for each in changes).most_common())
    remarks += _conclusion(len(controls), controls, relative, tally)
    listed = [each for each in changes if each.verdict != "same" or (each.row.group == "workload" and each.is_headline)]
    headings = "row", *_headings("old", relative), "verdict"
    return Report(f"Measured on {new.device}", headings, list(map(_line, listed)), remarks, len(controls))


def _slowdown_line(slowdown: Slowdown) -> tuple[str, ...]:
    when = f"{slowdown.before.run.label} to {slowdown.after.run.label}"
    verdict = "DRIFTED" if slowdown.is_drift else "SLOWER"
    return slowdown.row.name, slowdown.row.op, *_cells(slowdown.row, slowdown.now, slowdown.control), when, verdict


def _failures(runs: Sequence[Run], shown: Run) -> Iterator[str]:
    """A failure lasts until it is mended, unless the row has failed in several runs and passed in none."""
    for history in histories_of(runs, shown):
        *earlier, (run, row) = history.items()
        if row.failure is not None and (not earlier or any(each.failure is None for _, each in earlier)):
            yield f"{row.name} FAILS in {run.label}: {row.failure}"


def _report_on_runs(runs: Sequence[Run], shown: Run, relative: bool) -> Report | None:
    alike = sum(run.is_like(shown) for run in runs)
    trends = [trend for trend in trends_of(runs, shown, relative=relative) if trend.changes]
    slowdowns, failures = slowdowns_in(trends), list(_failures(runs, shown))
    if not trends and not (failures and alike > 1):
        return None
    regressions, rows = len(slowdowns) + len(failures), counted(len({each.row.name for each in trends}), "row")
    conclusion = _conclusion(regressions, [each.control for each in slowdowns], relative, f"{rows} over {alike} runs")
    headings = "row", "op", *_headings("level", relative), "when", "verdict"
    lines = list(map(_slowdown_line, slowdowns))
    return Report(f"{shown.results.device}, {shown.kind}", headings, lines, [*failures, *conclusion], regressions)


def reports_on_history(files: Sequence[Results], *, relative: bool = False) -> list[Report]:
    """What is still slower than its level, for each device and kind of run. A ValueError if nothing can be judged."""
    reports, judged = [], 0
    for runs in map(numbered, by_device(files)):
        for at, shown in enumerate(newest := current(runs)):
            if at == 0 or not shown.is_like(newest[0]):
                report = _report_on_runs(runs, shown, relative)
                judged += report is not None
                skipped = [f"Not judged: no earlier run timed the work of {shown.label}."]
                reports.append(report or Report(f"{shown.results.device}, {shown.kind}", (), [], skipped, 0))
    if not judged:
        raise ValueError("no two runs of one device and kind have a timed row with the same name and shapes")
    return reports
