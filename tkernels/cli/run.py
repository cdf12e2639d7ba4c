"""`tkernels run`."""

from typing import Annotated, Any

import typer

from tkernels.cli import commands
from tkernels.triton.serving import Settings


def run(
    command: Annotated[list[str], typer.Argument(metavar=commands.METAVAR, help="Such as: -- python serve.py")],
    on_miss: Annotated[
        str, typer.Option(metavar="nearest|tune|error", help="What a call does whose key has no entry.")
    ] = "nearest",
) -> None:
    """Run a command, giving its triton.autotune kernels their configs from the tables. Exits as the command does."""
    commands.check_comes_last("run", command)
    chosen: Any = on_miss  # `Settings` checks it.
    code, _ = commands.served(command, Settings(chosen))
    raise typer.Exit(code)
