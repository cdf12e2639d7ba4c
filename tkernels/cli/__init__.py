"""The `tkernels` command. Each of its commands is in the module of that name."""

import importlib
import os
import sys

import typer

from tkernels.core.context import check_backend, current_backend

COMMANDS = ("demo", "check", "record", "tune", "run", "bench", "report", "compare")


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True)
    app.callback(help="Gather, concat, bucketize and graph reindex as autotuned Triton kernels.")(lambda: None)
    for name in COMMANDS:
        if importlib.util.find_spec(f"tkernels.cli.{name}"):
            app.command(name)(getattr(importlib.import_module(f"tkernels.cli.{name}"), name))
    return app


def main() -> None:
    # The tools compile as well as simulate, and Triton settles at import that it will only interpret.
    runs_a_command = sys.argv[1:2] in (["record"], ["run"]) or (sys.argv[1:2] == ["tune"] and "--" in sys.argv)
    if not runs_a_command and os.environ.pop("TRITON_INTERPRET", ""):
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    try:
        check_backend(current_backend())
        build_app()(prog_name="tkernels")
    except (ValueError, OSError, RuntimeError) as error:
        if os.environ.get("TKERNELS_TRACEBACK"):
            raise
        print("tkernels:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(2)
