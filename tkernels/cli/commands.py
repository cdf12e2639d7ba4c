"""Runs a user's command on behalf of `record`, `run` and `tune`."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated, NamedTuple

import typer

from tkernels.core.processes.startup import in_new_processes
from tkernels.core.tables import table_files
from tkernels.triton.serving import serving
from tkernels.triton.settings import ServingSettings
from tkernels.triton.summary import ServingSummary, read_summary

METAVAR = "-- COMMAND..."
Trust = Annotated[
    bool, typer.Option("--trust", help="Skip the check of a borrowed config, for a library that you have tested.")
]

# The command decides what a signal means, and we outlive it in order to report. The terminal sends Ctrl-C and Ctrl-\
# to the command as well as to us, so we ignore those and forward the rest. They are names because Windows lacks some.
_IGNORED_SIGNALS = ("SIGINT", "SIGQUIT")
_FORWARDED_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class ServedCommand(NamedTuple):
    exit_code: int
    summary: ServingSummary


def check_comes_last(subcommand: str, command: list[str]) -> None:
    """Raise unless the user's command ends the command line. If not, we may have taken one of its options for ours."""
    # `tune` also insists on the `--`, because `tkernels tune shapes.json` is more likely a slip than a command.
    ending = ["--", *command] if subcommand == "tune" else command
    is_our_command_line = sys.argv[1:2] == [subcommand]
    if is_our_command_line and sys.argv[-len(ending) :] != ending:
        raise ValueError(f"put the options first, then --, then the command: tkernels {subcommand} -- python train.py")


def run_command(command: list[str]) -> int:
    """Run a command, and return its exit code as a shell would: 128 + N if it was killed by signal N."""
    try:
        process = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        raise OSError(f"cannot run {command[0]}: {error.strerror}") from error

    def forward(number: int, frame: object) -> None:
        process.send_signal(number)

    with ExitStack() as handlers:
        for number in signal.Signals:
            if number.name in _IGNORED_SIGNALS:
                previous = signal.signal(number, signal.SIG_IGN)
            elif number.name in _FORWARDED_SIGNALS:
                previous = signal.signal(number, forward)
            else:
                continue
            handlers.callback(signal.signal, number, previous)
        code = process.wait()
    return code if code >= 0 else 128 - code


def run_served(command: list[str], settings: ServingSettings) -> ServedCommand:
    """Run a command with `tkernels.triton` enabled in all its Python processes, and print their summary."""
    if os.environ.get("TKERNELS_TUNING_DIR"):  # Make it absolute, since the program may change its directory.
        os.environ["TKERNELS_TUNING_DIR"] = str(table_files.user_folder().absolute())

    # Wait until the program has imported Triton itself, since that import settles whether Triton interprets.
    with in_new_processes(serving, after=("torch", "triton"), **asdict(settings)) as folder:
        exit_code = run_command(command)
        summary = read_summary(folder)

    separator = "\n" if summary.kernels else " "
    print(f"tkernels:{separator}{summary}", file=sys.stderr)
    # The program may have caught the error by which a compile was refused.
    return ServedCommand(exit_code or int(summary.has_refused_a_compile), summary)


def executed(
    run: Callable[[], int],
    *,
    target: str,
    model: str | None = None,
    allow_races: Sequence[str] = (),
    all_configs: bool = False,
    allow_partial: bool = False,
) -> int:
    """Execute on the CPU the kernels of the command that `run` runs. Print what happened, and return the exit code."""
    from tkernels.cli.executed.configs import executing
    from tkernels.cli.executed.verdict import Verdict, tests_listed_in
    from tkernels.testing import execute

    # If the executor refuses this target or this machine, fail before the command starts.
    with execute(target):
        pass

    options = {"target": target, "model": model, "allow_races": allow_races, "all_configs": all_configs}
    with in_new_processes(executing, after=(), **options) as folder, tests_listed_in(folder):
        command_code = run()
        verdict = Verdict(folder)
    for line in verdict.lines(target):
        print(f"tkernels: {line}", file=sys.stderr)
    return verdict.exit_code(command_code, allow_partial=allow_partial)
