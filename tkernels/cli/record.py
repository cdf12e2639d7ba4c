"""`tkernels record`, which writes down the calls and launches of a command, for `tune --shapes` and `compile`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tkernels.autotune.recording.recorder import collecting
from tkernels.autotune.recording.shapes_file import Recording, merged
from tkernels.cli import commands


def record(
    command: Annotated[list[str], typer.Argument(metavar=commands.METAVAR, help="Such as: -- python train.py")],
    out: Annotated[Path, typer.Option(help="The file to write, for `tune` and `compile`.")] = Path("shapes.json"),
    execute: Annotated[
        bool, typer.Option("--execute", help="Run its Triton kernels on the CPU, as `run --execute` does.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(metavar="sm_90|sm_80", help="The GPU that --execute stands in for: sm_90 by default.")
    ] = None,
) -> None:
    """Run a command, and note the calls of ops and the Triton launches of all its Python processes.

    Exits as the command does. With --execute, it exits as `run --execute` does.
    """
    commands.check_comes_last("record", command)
    if target is not None and not execute:
        raise ValueError("--target goes with --execute")

    saved: list[Recording] = []
    run = partial(commands.run_command, command)
    try:
        with collecting(out, saved=saved):
            exit_code = commands.executed(run, target=target or "sm_90") if execute else run()
            if exit_code:  # Raised inside the block, so that `collecting` knows that the command failed.
                raise typer.Exit(exit_code)
    finally:
        if saved:
            print(f"tkernels: {_described(merged(saved), out)}", file=sys.stderr)


def _described(recording: Recording, out: Path) -> str:
    parts = []
    if recording.shapes:
        parts.append(f"{sum(usage.calls for usage in recording.shapes)} calls with {len(recording.shapes)} keys")
    if launches := [launch.name for launch in recording.launches if launch.kind == "kernel"]:
        parts.append(f"{len(launches)} distinct launches of {len(set(launches))} Triton kernels")
    if not parts:
        return f"the command made no call that tkernels can tune and launched no kernel, so {out} lists none"
    return f"recorded {', and '.join(parts)} in {out}"
