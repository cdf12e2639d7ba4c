"""`tkernels run`, which serves a command's Triton kernels from the tables, and can execute them on the CPU."""

from typing import Annotated, cast

import typer

from tkernels.cli import commands
from tkernels.cli.common import check_has_table
from tkernels.triton.settings import OnCompile, OnMiss, ServingSettings


def run(
    command: Annotated[list[str], typer.Argument(metavar=commands.METAVAR, help="Such as: -- python serve.py")],
    on_miss: Annotated[
        str, typer.Option(metavar="nearest|tune|error", help="What a call does whose key has no entry.")
    ] = "nearest",
    on_compile: Annotated[
        str, typer.Option(metavar="allow|warn|error", help="What a kernel does that is not in Triton's cache.")
    ] = "allow",
    execute: Annotated[
        bool, typer.Option("--execute", help="Run its compiled Triton kernels on CPU tensors, checked, with no GPU.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(metavar="sm_90|sm_80", help="The GPU that --execute stands in for: sm_90 by default.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="MODEL", help="With --execute, take the configs in this GPU's table.")
    ] = None,
    configs: Annotated[
        str | None,
        typer.Option(
            metavar="one|all", help="With --execute, how many configs of an autotuned kernel run: one by default."
        ),
    ] = None,
    allow_race: Annotated[
        list[str] | None, typer.Option(metavar="KERNEL", help="With --execute, excuse this kernel's races. Repeatable.")
    ] = None,
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="With --execute, exit 0 and not 3 if something was left out.")
    ] = False,
    trust: commands.Trust = False,
) -> None:
    """Run a command, giving its triton.autotune kernels their configs from the tables. Exits as the command does.

    A command that passes still exits 1 if --on-compile error refused a compile. With --execute, it exits 1 if a kernel
    had a fault, and 3 if something was left out.
    """
    commands.check_comes_last("run", command)
    settings = ServingSettings(on_miss=cast(OnMiss, on_miss), on_compile=cast(OnCompile, on_compile), trust=trust)
    if not execute:
        given = {
            "target": target,
            "gpu": gpu,
            "configs": configs,
            "allow-race": allow_race,
            "allow-partial": allow_partial,
        }
        for option, value in given.items():
            if value:
                raise ValueError(f"--{option} goes with --execute")
        raise typer.Exit(commands.run_served(command, settings).exit_code)

    if configs not in (None, "one", "all"):
        raise ValueError(f"--configs must be one or all, not {configs!r}")
    if gpu is not None:
        check_has_table(gpu)
    exit_code = commands.executed(
        lambda: commands.run_served(command, settings).exit_code,
        target=target or "sm_90",
        model=gpu,
        allow_races=allow_race or [],
        all_configs=configs == "all",
        allow_partial=allow_partial,
    )
    raise typer.Exit(exit_code)
