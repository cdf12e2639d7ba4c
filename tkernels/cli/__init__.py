"""The entry point of the `tkernels` command.

Each subcommand is a function in the module of the same name: `tkernels demo` is `demo` in `demo.py`.
"""

import importlib
import os
import sys

import typer

from tkernels.core.context import check_backend, current_backend

COMMANDS = ("demo", "check", "record", "tune", "tables", "compile", "run", "bench", "report", "compare")


def main() -> None:
    """Run the command line. An error is printed as one line and exits 2, unless `TKERNELS_TRACEBACK` is set."""
    # Triton reads TRITON_INTERPRET as it is imported, and then cannot compile. Our tools must compile, so they start
    # again without the variable. A user's program keeps it.
    if not _runs_users_program(sys.argv[1:]) and os.environ.pop("TRITON_INTERPRET", ""):
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

    try:
        check_backend(current_backend())
        app = build_app()
        app(prog_name="tkernels")
    except (ValueError, OSError, RuntimeError) as error:
        if os.environ.get("TKERNELS_TRACEBACK"):
            raise
        one_line = " ".join(str(error).split())
        print(f"tkernels: {one_line}", file=sys.stderr)
        sys.exit(2)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Gather, concat, bucketize and graph reindex as autotuned Triton kernels.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        no_args_is_help=True,
    )
    for name in COMMANDS:
        module = importlib.import_module(f"tkernels.cli.{name}")
        app.command(name)(getattr(module, name))
    return app


def _runs_users_program(arguments: list[str]) -> bool:
    """Whether this is `record`, `run` or `tune -- PROGRAM`."""
    command = arguments[0] if arguments else None
    return command in ("record", "run") or (command == "tune" and "--" in arguments)
