"""Options and output that several commands share."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from tkernels.core.tables import lookup

_LOG_WIDTH = 200


def _plain_console(width: int | None = None) -> Console:
    # Names come from users' files, so they must not be read as Rich's markup.
    return Console(markup=False, highlight=False, emoji=False, width=width)


console = _plain_console()

OpNames = Annotated[list[str] | None, typer.Option("--op", help="Only this op; may be repeated.")]
Modules = Annotated[
    list[str] | None,
    typer.Option("--module", help="A Python file or module that declares ops with @tkernels.op; may be repeated."),
]
Columns = Annotated[
    str | None,
    typer.Option(metavar="SOURCE,TARGET", help="With --graph, the edge list's columns: names, or numbers from 1."),
]


def check_has_table(model: str) -> None:
    """Refuse a misspelt `--gpu`. No table would apply to it, and the command would seem to have covered the table."""
    lookup.forget()
    models = lookup.measured_models()
    if model not in models:
        raise ValueError(f"no table is for the GPU {model!r}; there are tables for: {', '.join(models) or 'none'}")


def escaped(text: str) -> str:
    """Escape control characters, so that a name from a file cannot send commands to the terminal."""
    return text if text.isprintable() else ascii(text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    table = Table(title=title, title_justify="left", box=None, header_style="bold", pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(escaped(str(cell)) for cell in row))

    # A log file has no width of its own. Folding cells to a terminal's width would only make it harder to search.
    output = console if console.is_terminal else _plain_console(width=_LOG_WIDTH)
    output.print(table)
