"""`tkernels run`, which serves a command's Triton kernels from the tables, and can execute them on the CPU."""

import sys
from typing import Annotated, cast

import typer

from tkernels.cli import commands
from tkernels.core.processes.startup import in_new_processes
from tkernels.core.tables import lookup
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

    With --execute, a command that passes still exits 1 if a kernel had a fault, and 3 if something was left out.
    """
    commands.check_comes_last("run", command)
    settings = ServingSettings(on_miss=cast(OnMiss, on_miss), trust=trust)  # This checks `on_miss`.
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
        _check_has_table(gpu)
    exit_code = _run_executed(
        command,
        settings,
        target=target or "sm_90",
        model=gpu,
        allow_races=allow_race or [],
        all_configs=configs == "all",
        allow_partial=allow_partial,
    )
    raise typer.Exit(exit_code)


def _check_has_table(model: str) -> None:
    """With a misspelt model, each kernel would run its first config, and the stored ones would seem to have passed."""
    lookup.forget()
    models = sorted({entry.device for entry, _ in lookup.all_entries() if entry.kind == "measured"})
    if model not in models:
        raise ValueError(f"no table is for the GPU {model!r}; there are tables for: {', '.join(models) or 'none'}")


def _run_executed(
    command: list[str],
    settings: ServingSettings,
    *,
    target: str,
    model: str | None,
    allow_races: list[str],
    all_configs: bool,
    allow_partial: bool,
) -> int:
    from tkernels.cli.executed.configs import executing
    from tkernels.cli.executed.verdict import Verdict, tests_listed_in
    from tkernels.testing import execute

    # If the executor refuses this target or this machine, fail before the command starts.
    with execute(target):
        pass

    options = {"target": target, "model": model, "allow_races": allow_races, "all_configs": all_configs}
    with in_new_processes(executing, after=(), **options) as folder, tests_listed_in(folder):
        command_code = commands.run_served(command, settings).exit_code
        verdict = Verdict(folder)
    for line in verdict.lines(target):
        print(f"tkernels: {line}", file=sys.stderr)
    return verdict.exit_code(command_code, allow_partial=allow_partial)
