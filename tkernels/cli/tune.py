"""`tkernels tune`."""

import math
import sys
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tkernels.autotune import studying, tuner
from tkernels.autotune.recording.shapes_file import costliest_first, read_shapes
from tkernels.autotune.storing.summary import StudySummary
from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry, select_ops
from tkernels.cli import commands
from tkernels.cli.common import Modules, OpNames, console, print_table
from tkernels.core import keys
from tkernels.core.keys import Key
from tkernels.core.tables import table_files
from tkernels.core.tables.lookup import TableWarning
from tkernels.perf.results import Results
from tkernels.triton.settings import Settings


def _jobs(names: Sequence[str] | None, modules: Sequence[str] | None, files: Sequence[Path]) -> list[tuple[Op, Key]]:
    ops = select_ops(names, modules)
    if not files:
        if not any(op.examples for op in ops):
            raise ValueError(f"{', '.join(op.name for op in ops)} declares no examples=; give --shapes")
        return [(op, op.example_key(example)) for op in ops for example in op.examples]
    usages = costliest_first(usage for file in files for usage in read_shapes(file))
    if names:
        usages = [usage for usage in usages if registry.get(usage.op) in ops]
    origin = ", ".join(map(str, files))
    if unknown := sorted({usage.op for usage in usages} - registry.keys()):
        raise ValueError(f"{origin}: no op is named {', '.join(unknown)}; give the file that declares it with --module")
    if not usages:
        raise ValueError(f"{origin}: no call{' of ' + ', '.join(names) if names else ''} was recorded")
    return [(registry[usage.op], usage.key) for usage in usages]


def _outcome(study: StudySummary) -> str:
    if study.best_config is None:
        return f"FAILED: {study.failure}"
    return keys.describe(study.best_config) + (", but torch is faster" if study.winner == "torch" else "")


def _row(study: StudySummary) -> list[object]:
    failed = sum(trial.cost is None for trial in study.trials)
    config = "FAILED" if study.best_config is None else keys.describe(study.best_config)
    row: list[object] = [study.op, keys.describe(study.key), len(study.trials), failed, config]
    if study.kind == "estimated":
        return row
    times = ["-" if cost is None else f"{cost:.1f}" for cost in (study.default_cost, study.best_cost, study.torch_cost)]
    return [*row, *times, "-" if study.best_config is None else study.winner]


def _print_summary(studies: Sequence[StudySummary]) -> None:
    headings, device = ["op", "key", "tried", "failed", "config"], studies[0].device
    title = f"Estimated for {device} from the compiler's output; nothing was timed"
    if studies[0].kind == "measured":
        headings += ["default us", "tuned us", "torch us", "winner"]
        title = f"Measured on {device}: device time from a cold L2 cache"
    console.print()
    print_table(headings, map(_row, studies), title)
    if any(study.best_config is not None for study in studies):
        console.print(f"Saved {table_files.table_path(table_files.user_folder(), device)}", soft_wrap=True)


def _tune_command(command: list[str], settings: Settings, out: Path | None) -> int:
    commands.check_comes_last("tune", command)
    with studying.open_storage(settings.storage):  # Fail now, not in the middle of training.
        if settings.storage and "://" not in settings.storage:  # The program may change its directory.
            settings = replace(settings, storage=str(Path(settings.storage).expanduser().absolute()))
    code, summary = commands.served(command, settings)
    for device in sorted({study.device for study in summary.studies if study.best_config is not None}):
        print(f"tkernels: the table is {table_files.table_path(table_files.user_folder(), device)}", file=sys.stderr)
    if out is not None and summary.studies:
        results = Results.for_this_machine()
        results.studies += summary.studies
        results.save(out)
    elif out is not None:
        print(f"tkernels: nothing was tuned, so {out} is not written", file=sys.stderr)
    return code or int(any(study.failure for study in summary.studies))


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
    budget: Annotated[int, typer.Option(help="The most configs to try for each key.")] = 20,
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
        deadline = time.monotonic() + 60 * (minutes or math.inf)
        raise typer.Exit(_tune_command(command, Settings("tune", budget, storage, seed, trust, deadline), out))
    if trust:
        raise ValueError("--trust goes with a command")
    jobs = _jobs(op, module, shapes or ())
    if out is not None and out.resolve() in [file.resolve() for file in shapes or ()]:
        raise ValueError(f"--out {out} would overwrite the recorded shapes")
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
    results = Results.for_this_machine()
    with warnings.catch_warnings(), console.status(f"tuning {len(jobs)} keys"):
        warnings.simplefilter("ignore", TableWarning)  # They ask for this very command.
        for done, study in enumerate(studies, start=1):
            results.studies.append(study)
            if out is not None:
                results.save(out)
            label = f"[{done}/{len(jobs)}] {study.op} {keys.describe(study.key)}"
            console.print(f"{label}: {_outcome(study)}", soft_wrap=True)
    if results.studies:
        _print_summary(results.studies)
    if left := len(jobs) - len(results.studies):
        console.print(f"Time ran out with {left} of {len(jobs)} keys left; run it again to go on.", soft_wrap=True)
    raise typer.Exit(1 if any(study.failure for study in results.studies) else 0)
