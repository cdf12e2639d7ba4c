"""`tkernels report`: writes the dashboard for some results files."""

from pathlib import Path
from typing import Annotated

import typer

from tkernels.cli.common import console
from tkernels.perf.dashboard import write_dashboard
from tkernels.perf.reading import read_all


def report(
    results: Annotated[list[Path], typer.Argument(help="Results files, or folders of them.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("dashboard.html"),
) -> None:
    """Write the dashboard: one page that needs no network, with each device's newest run and its history."""
    # Passing a results file to --out is an easy slip, and would overwrite that run.
    if out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out must name an .html file, not {out}")

    write_dashboard(read_all(results), out)
    console.print(f"Wrote {out}", soft_wrap=True)
