"""`tkernels report`: writes the dashboard for some results files."""

from pathlib import Path
from typing import Annotated

import typer

from tkernels.cli.common import console
from tkernels.perf.dashboard import write_dashboard
from tkernels.perf.reading import read_all, results_paths
from tkernels.perf.tables.finding import tuning_at


def report(
    results: Annotated[list[Path], typer.Argument(help="Results files and tuning tables, or folders of them.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("dashboard.html"),
) -> None:
    """Write the dashboard: one page that needs no network, with each device's runs and its tuning."""
    # Passing a results file to --out is an easy slip, and would overwrite that run.
    if out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out must name an .html file, not {out}")

    tables = {path: tuning_at(path) for path in results}
    # A folder may hold both. A path that gives nothing at all is read as results, which says what is wrong with it.
    with_results = [path for path in results if not tables[path] or (path.is_dir() and results_paths(path))]
    folders = [path if path.is_dir() else path.parent for path in results]
    studies = [each for own in tables.values() for each in own]
    write_dashboard(read_all(with_results), out, tables=studies, folders=list(dict.fromkeys(folders)))
    console.print(f"Wrote {out}", soft_wrap=True)
