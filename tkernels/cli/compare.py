"""`tkernels compare`: finds regressions between two benchmark runs, or over a folder of runs."""

from pathlib import Path
from typing import Annotated

import typer

from tkernels.cli.common import console, escaped, print_table
from tkernels.perf.history.comparison_report import ComparisonReport, report_on, reports_on_history
from tkernels.perf.reading import read_all, read_results


def compare(
    old: Annotated[Path, typer.Argument(help="The results file to compare against, or a folder of runs.")],
    new: Annotated[Path | None, typer.Argument(help="If OLD is a file: a later one from the same device.")] = None,
    relative: Annotated[
        bool, typer.Option("--relative", help="Judge each time by its ratio to torch's in the same run.")
    ] = False,
) -> None:
    """List what changed between two runs, or what is still slower in a folder of runs. Exits 1 on a regression."""
    if old.exists() and old.is_dir() != (new is None):
        raise ValueError("give two results files, or one folder that holds all the runs")

    reports = _compare_history(old, relative) if new is None else [_compare_files(old, new, relative)]

    # Regressions are printed last, and before them what was not judged, since the reader of a log looks there.
    for report in sorted(reports, key=lambda report: (report.regressions, not report.headings)):
        _print_report(report)

    has_regressions = any(report.regressions for report in reports)
    raise typer.Exit(1 if has_regressions else 0)


def _compare_history(folder: Path, relative: bool) -> list[ComparisonReport]:
    runs = read_all([folder])
    try:
        return reports_on_history(runs, relative=relative, folders=[folder])
    except ValueError as error:
        raise ValueError(f"cannot compare the runs in {folder}: {error}") from error


def _compare_files(old: Path, new: Path, relative: bool) -> ComparisonReport:
    old_run = read_results(old)
    new_run = read_results(new)
    try:
        return report_on(old_run, new_run, relative=relative)
    except ValueError as error:
        raise ValueError(f"cannot compare {old} with {new}: {error}") from error


def _print_report(report: ComparisonReport) -> None:
    console.print(escaped(report.title), soft_wrap=True)
    if report.lines:
        print_table(report.headings, report.lines)
    for remark in report.remarks:
        console.print(escaped(remark), soft_wrap=True)
