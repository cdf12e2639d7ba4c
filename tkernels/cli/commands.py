"""Running a user's command, for `record`, `run` and `tune`."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated, Any

import typer

from tkernels.core.processes.startup import in_new_processes
from tkernels.core.tables import table_files
from tkernels.triton import serving, summary
from tkernels.triton.settings import Settings

METAVAR = "-- COMMAND..."
Trust = Annotated[
    bool, typer.Option("--trust", help="Skip the check of a borrowed config, for a library that you have tested.")
]


def check_comes_last(name: str, command: list[str]) -> None:
    """Without `--`, an option that was meant for the command could be taken for ours."""
    ending = ["--", *command] if name == "tune" else command  # `tune shapes.json` is a slip, not a command.
    if sys.argv[1:2] == [name] and sys.argv[-len(ending) :] != ending:
        raise ValueError(f"put the options first, then --, then the command: tkernels {name} -- python train.py")


def exit_code_of(command: list[str]) -> int:
    """As a shell would report it."""
    try:
        process = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        raise OSError(f"cannot run {command[0]}: {error.strerror}") from error

    # The terminal sends Ctrl-C and Ctrl-\ to the command too. Either way the command decides, and we outlive it.
    def forward(number: int, frame: object) -> None:
        process.send_signal(number)

    handlers: dict[str, Any] = {"SIGINT": signal.SIG_IGN, "SIGQUIT": signal.SIG_IGN}
    handlers |= dict.fromkeys(("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"), forward)
    with ExitStack() as stack:
        for number in signal.Signals:
            if number.name in handlers:
                stack.callback(signal.signal, number, signal.signal(number, handlers[number.name]))
        code = process.wait()
    return code if code >= 0 else 128 - code


def served(command: list[str], settings: Settings) -> tuple[int, summary.Summary]:
    """Run a command with `tkernels.triton` on in all its Python processes, and print their summary."""
    if os.environ.get("TKERNELS_TUNING_DIR"):  # The program may change its directory.
        os.environ["TKERNELS_TUNING_DIR"] = str(table_files.user_folder().absolute())
    # Not before the program imports Triton itself, which settles then whether it interprets.
    with in_new_processes(serving.serving, after=("torch", "triton"), **asdict(settings)) as folder:
        code = exit_code_of(command)
        gathered = summary.gathered(folder)
    print("tkernels:", gathered, sep="\n" if gathered.kernels else " ", file=sys.stderr)
    return code, gathered
