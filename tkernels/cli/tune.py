"""`tkernels tune`, which tunes either declared ops or the `triton.autotune` kernels that a command calls."""

import math
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tkernels.autotune import studying, tuner
from tkernels.autotune.recording.shapes_file import Usage
from tkernels.autotune.storing.summary import StudySummary
from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry, select_ops
from tkernels.cli import commands
from tkernels.cli.common import Modules, OpNames, console, print_table
from tkernels.cli.recordings import read_recordings, usages_of
from tkernels.core import keys
from tkernels.core.context import current_backend
from tkernels.core.keys import Key
from tkernels.core.routing import TRIVIAL_BYTES
from tkernels.core.tables import table_files
from tkernels.core.tables.lookup import TableWarning
from tkernels.perf.results import Results
from tkernels.triton.settings import ServingSettings


def tune(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar=f"[{commands.METAVAR}]", help="Tune the triton.autotune kernels of this program."),
    ] = None,
    op: OpNames = None,
    module: Modules = None,
    shapes: Annotated[
        list[Path] | None, typer.Option(help="A file from `tkernels record`; may be repeated. Default: ops' examples.")
    ] = None,
    budget: Annotated[int, typer.Option(help="The most configs to time for each key.")] = 20,
    minutes: Annotated[float | None, typer.Option(help="Start no trial after this long. A rerun resumes.")] = None,
    target: Annotated[
        str | None, typer.Option(help="Estimate for this architecture and time nothing; sm_90 with no GPU.")
    ] = None,
    storage: Annotated[
        str | None, typer.Option(help="A database URL or a journal file that workers share. Default: by the tables.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Also write the studies as a results file, for `report`.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the inputs and the search.")] = 0,
    timeout: Annotated[float, typer.Option(help="Seconds until a config counts as hung.")] = tuner.DEFAULT_TIMEOUT,
    trust: commands.Trust = False,
    small: Annotated[
        bool, typer.Option("--small", help="With --shapes, also tune the calls that go to torch.")
    ] = False,
) -> None:
    """Find the best config for each op and shape, costliest first, for later calls to use. Exits 1 if a key fails.

    With a command, tune each triton.autotune kernel that it calls, on that call's arguments. If the command
    fails, its exit code is passed on.
    """
    if command:
        if op or module or shapes or target or timeout != tuner.DEFAULT_TIMEOUT:
            raise ValueError("--op, --module, --shapes, --target and --timeout are for ops, and go with no command")
        if minutes is not None and not minutes > 0:
            raise ValueError(f"minutes must be a number above 0, not {minutes}")
        deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes
        settings = ServingSettings(
            on_miss="tune", budget=budget, storage=storage, seed=seed, trust=trust, deadline=deadline
        )
        raise typer.Exit(_tune_command(command, settings, out))

    if trust:
        raise ValueError("--trust goes with a command")
    ops = select_ops(op, module)
    if shapes:
        usages = usages_of(read_recordings(shapes, out=out), shapes, ops if op else None)
        jobs = _recorded_jobs(usages, with_small=small or current_backend() == "triton")
    else:
        jobs = _example_jobs(ops)

    studies = tuner.tune(
        jobs,
        budget=budget,
        minutes=minutes,
        target=target,
        storage=storage,
        modules=module or (),
        seed=seed,
        timeout=timeout,
    )
    raise typer.Exit(_run_and_report(studies, len(jobs), out))


# Tuning a command's kernels


def _tune_command(command: list[str], settings: ServingSettings, out: Path | None) -> int:
    """Return the command's exit code, or 1 if the command succeeded and some key could not be tuned."""
    commands.check_comes_last("tune", command)

    # If the storage cannot be opened, fail now and not in the middle of training.
    with studying.open_storage(settings.storage):
        pass
    if settings.storage and "://" not in settings.storage:  # The program may change its directory.
        settings = replace(settings, storage=str(Path(settings.storage).expanduser().absolute()))

    exit_code, summary = commands.run_served(command, settings)
    studies = summary.studies

    for device in sorted({study.device for study in studies if study.best_config is not None}):
        print(f"tkernels: the table is {_table_path(device)}", file=sys.stderr)
    if out is not None and studies:
        results = Results.for_this_machine(of_users_code=True)
        results.studies += studies
        results.save(out)
    elif out is not None:
        print(f"tkernels: nothing was tuned, so {out} is not written", file=sys.stderr)
    return exit_code or _exit_code_for(studies)


# Tuning ops


def _example_jobs(ops: Sequence[Op]) -> list[tuple[Op, Key]]:
    if not any(op.examples for op in ops):
        raise ValueError(f"{', '.join(op.name for op in ops)} declares no examples=; give --shapes")
    return [(op, op.example_key(example)) for op in ops for example in op.examples]


def _recorded_jobs(usages: Sequence[Usage], *, with_small: bool) -> list[tuple[Op, Key]]:
    wanted = [usage for usage in usages if with_small or not _is_left_to_torch(usage)]
    if len(wanted) < len(usages):
        console.print(
            f"Skipping {len(usages) - len(wanted)} of {len(usages)} keys: their calls move less than "
            f"{TRIVIAL_BYTES // 2**20} MiB, and `auto` leaves such calls to torch whatever a table says. "
            "--small tunes them too, for the triton backend.",
            soft_wrap=True,
        )
    return [(registry[usage.op], usage.key) for usage in wanted]


def _is_left_to_torch(usage: Usage) -> bool:
    op = registry[usage.op]
    # A key that was written by hand may give no bytes. Deterministic algorithms take some kernels at any size.
    return (
        op.prefer_torch is not None and not op.replaces_atomics and 0 < usage.bytes_moved < usage.calls * TRIVIAL_BYTES
    )


def _run_and_report(studies: Iterable[StudySummary], job_count: int, out: Path | None) -> int:
    """Iterate over the studies, which is what tunes them. Print and save each as it ends, and return the exit code."""
    results = Results.for_this_machine(of_users_code=True)
    with warnings.catch_warnings(), console.status(f"tuning {job_count} keys"):
        warnings.simplefilter("ignore", TableWarning)  # These tell the user to run this very command.
        for done, study in enumerate(studies, start=1):
            results.studies.append(study)
            if out is not None:
                results.save(out)
            label = f"[{done}/{job_count}] {study.op} {keys.describe(study.key)}"
            console.print(f"{label}: {_describe_outcome(study)}", soft_wrap=True)

    if results.studies:
        _print_summary(results.studies)
    left = job_count - len(results.studies)
    if left:
        console.print(f"Time ran out with {left} of {job_count} keys left; run it again to go on.", soft_wrap=True)
    return _exit_code_for(results.studies)


def _describe_outcome(study: StudySummary) -> str:
    if study.best_config is None:
        return f"FAILED: {study.failure}"
    config = keys.describe(study.best_config)
    return f"{config}, but torch is faster" if study.winner == "torch" else config


def _print_summary(studies: Sequence[StudySummary]) -> None:
    device = studies[0].device
    headings = ["op", "key", "tried", "failed", "config"]
    if studies[0].kind == "measured":
        headings += ["default us", "tuned us", "torch us", "winner"]
        title = f"Measured on {device}: device time from a cold L2 cache"
    else:
        title = f"Estimated for {device} from the compiler's output; nothing was timed"

    console.print()
    print_table(headings, map(_summary_row, studies), title)
    if any(study.best_config is not None for study in studies):
        console.print(f"Saved {_table_path(device)}", soft_wrap=True)


def _summary_row(study: StudySummary) -> list[object]:
    failed = [trial for trial in study.trials if trial.cost is None]
    config = "FAILED" if study.best_config is None else keys.describe(study.best_config)
    row: list[object] = [study.op, keys.describe(study.key), len(study.trials), len(failed), config]
    if study.kind == "estimated":
        return row

    for cost in (study.default_cost, study.best_cost, study.torch_cost):
        row.append("-" if cost is None else f"{cost:.1f}")
    row.append("-" if study.best_config is None else study.winner)
    return row


def _table_path(device: str) -> Path:
    return table_files.table_path(table_files.user_folder(), device)


def _exit_code_for(studies: Iterable[StudySummary]) -> int:
    return 1 if any(study.failure for study in studies) else 0
