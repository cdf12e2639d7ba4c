"""`tkernels compare`."""

from pathlib import Path
from typing import Annotated

import typer

from tkernels.cli.common import console, print_table
from tkernels.perf.history.comparison_report import Report, report_on, reports_on_history
from tkernels.perf.reading import read_all, read_results


def _as_text(name: str) -> str:
    """A name from a file must not steer the terminal."""
    return name if name.isprintable() else ascii(name)


def _print(report: Report) -> None:
    console.print(_as_text(report.title), soft_wrap=True)
    if report.lines:
        print_table(report.headings, [list(map(_as_text, line)) for line in report.lines])
    for remark in report.remarks:
        console.print(_as_text(remark), soft_wrap=True)


def compare(
    old: Annotated[Path, typer.Argument(help="The results file to compare against, or a folder of runs.")],
    new: Annotated[Path | None, typer.Argument(help="After a file: a later one from the same device.")] = None,
    relative: Annotated[
        bool, typer.Option("--relative", help="Judge each time by its ratio to torch's in the same run.")
    ] = False,
) -> None:
    """List what changed between two runs, or what is still slower in a folder of runs. Exits 1 on a regression."""
    if old.exists() and old.is_dir() != (new is None):
        raise ValueError("give two results files, or one folder that holds all the runs")
    runs = read_all([old]) if new is None else [read_results(old), read_results(new)]
    try:
        reports = reports_on_history(runs, relative=relative) if new is None else [report_on(*runs, relative=relative)]
    except ValueError as error:
        what = f"the runs in {old}" if new is None else f"{old} with {new}"
        raise ValueError(f"cannot compare {what}: {error}") from error
    # What fails comes last, where the reader of a log looks.
    for report in sorted(reports, key=lambda report: report.regressions):
        _print(report)
    raise typer.Exit(1 if any(report.regressions for report in reports) else 0)
