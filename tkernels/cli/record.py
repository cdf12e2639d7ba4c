"""`tkernels record`, which writes down the calls that a command makes, for `tkernels tune --shapes`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tkernels.autotune.recording.recorder import collecting
from tkernels.autotune.recording.shapes_file import Usage
from tkernels.cli import commands


def record(
    command: Annotated[list[str], typer.Argument(metavar=commands.METAVAR, help="Such as: -- python train.py")],
    out: Annotated[Path, typer.Option(help="The file to write, for `tkernels tune --shapes`.")] = Path("shapes.json"),
) -> None:
    """Run a command and note the ops, shapes and call counts of all its Python processes. Exits as the command does."""
    commands.check_comes_last("record", command)

    usages: list[Usage] = []
    try:
        with collecting(out, saved=usages):
            exit_code = commands.run_command(command)
            if exit_code:  # Raised inside the block, so that `collecting` knows that the command failed.
                raise typer.Exit(exit_code)
    finally:
        if usages:
            calls = sum(usage.calls for usage in usages)
            print(f"tkernels: recorded {calls} calls with {len(usages)} keys in {out}", file=sys.stderr)

    if not usages:
        print(f"tkernels: the command made no call that tkernels can tune, so {out} lists none", file=sys.stderr)
        print("tkernels: for kernels under triton.autotune, use `tkernels tune -- COMMAND`", file=sys.stderr)
