"""`tkernels run`."""

import sys
from typing import Annotated, Any

import typer

from tkernels.cli import commands
from tkernels.core.processes.startup import in_new_processes
from tkernels.triton.settings import Settings


def _executed(command: list[str], settings: Settings, target: str) -> int:
    from tkernels.testing import execute
    from tkernels.testing.executor import whole_process

    with execute(target):  # What it refuses is refused here, before the command starts.
        pass
    with in_new_processes(whole_process.executing, after=(), target=target) as folder:
        code, _ = commands.served(command, settings)
        launches = whole_process.executed_in(folder)
    print(f"tkernels: executed for {target}: launches: {launches.total()}; kernels: {len(launches)}", file=sys.stderr)
    return code


def run(
    command: Annotated[list[str], typer.Argument(metavar=commands.METAVAR, help="Such as: -- python serve.py")],
    on_miss: Annotated[
        str, typer.Option(metavar="nearest|tune|error", help="What a call does whose key has no entry.")
    ] = "nearest",
    execute: Annotated[
        bool, typer.Option("--execute", help="Run its compiled Triton kernels on CPU tensors, checked, with no GPU.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(metavar="sm_90|sm_80", help="The GPU that --execute stands in for: sm_90 by default.")
    ] = None,
    trust: commands.Trust = False,
) -> None:
    """Run a command, giving its triton.autotune kernels their configs from the tables. Exits as the command does."""
    commands.check_comes_last("run", command)
    chosen: Any = on_miss  # `Settings` checks it.
    if target and not execute:
        raise ValueError("--target goes with --execute")
    settings = Settings(chosen, trust=trust)
    code = _executed(command, settings, target or "sm_90") if execute else commands.served(command, settings)[0]
    raise typer.Exit(code)
