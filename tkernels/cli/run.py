"""`tkernels run`, which serves a command's Triton kernels from the tables, and can execute them on the CPU."""

import sys
from typing import Annotated, cast

import typer

from tkernels.cli import commands
from tkernels.core.processes.startup import in_new_processes
from tkernels.triton.settings import OnMiss, ServingSettings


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
    if target and not execute:
        raise ValueError("--target goes with --execute")
    settings = ServingSettings(on_miss=cast(OnMiss, on_miss), trust=trust)  # This checks `on_miss`.

    if execute:
        exit_code = _run_executed(command, settings, target or "sm_90")
    else:
        exit_code = commands.run_served(command, settings).exit_code
    raise typer.Exit(exit_code)


def _run_executed(command: list[str], settings: ServingSettings, target: str) -> int:
    from tkernels.testing import execute
    from tkernels.testing.executor import whole_process

    # If the executor refuses this target or this machine, fail before the command starts.
    with execute(target):
        pass

    with in_new_processes(whole_process.executing, after=(), target=target) as folder:
        exit_code = commands.run_served(command, settings).exit_code
        launches = whole_process.executed_in(folder)
    print(f"tkernels: executed for {target}: launches: {launches.total()}; kernels: {len(launches)}", file=sys.stderr)
    return exit_code
