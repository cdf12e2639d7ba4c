"""Options and output that several commands share."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

# Names come from users' files, and must not be read as markup.
console = Console(markup=False, highlight=False, emoji=False)

OpNames = Annotated[list[str] | None, typer.Option("--op", help="Only this op; may be repeated.")]
Modules = Annotated[
    list[str] | None,
    typer.Option("--module", help="A Python file or module that declares ops with @tkernels.op; may be repeated."),
]
Columns = Annotated[
    str | None,
    typer.Option(metavar="SOURCE,TARGET", help="With --graph, the edge list's columns: names, or numbers from 1."),
]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    table = Table(title=title, title_justify="left", box=None, header_style="bold", pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    # A log file has no width, and folding its lines would only hide what is in them.
    (console if console.is_terminal else Console(markup=False, highlight=False, emoji=False, width=200)).print(table)
