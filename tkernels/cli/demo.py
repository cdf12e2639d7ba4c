"""`tkernels demo`."""

import warnings
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
import typer

from tkernels.autotune.tuner import DEFAULT_TARGET, tune
from tkernels.cli.common import Columns, console, print_table
from tkernels.core import keys
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.tables.lookup import TableWarning
from tkernels.perf.dashboard import write_dashboard
from tkernels.perf.demo import stages, training
from tkernels.perf.demo.batches import FANOUTS
from tkernels.perf.demo.graphs import Dataset, default_graph, load_graph
from tkernels.perf.measuring import runner
from tkernels.perf.results import AUTO, TORCH, Results, Row
from tkernels.perf.units import counted, duration, factor
from tkernels.perf.workloads.cases import Case

_NO_GPU = (
    f"No GPU: tuning is estimated, the kernels are compiled for {DEFAULT_TARGET} and that code is executed on the CPU, "
    "and the timings are of the CPU path."
)
_NO_TRITON = "Triton is not installed: no kernel is tuned or run, and the timings are of the CPU path."
_ON_CPU = (
    "On a CPU, sampling and the search run in compiled loops. The other steps go to torch, so they should be near 1x."
)


def _say(line: str) -> None:
    console.print(line, soft_wrap=True)


def _tune(cases: Sequence[Case], results: Results, budget: int) -> None:
    jobs = stages.keys_met(cases)
    _say(f"Tuning the {len(jobs)} shapes met, up to {budget} configs each")
    with warnings.catch_warnings(), console.status("tuning"):
        warnings.simplefilter("ignore", TableWarning)  # An earlier run's stale entries are about to be replaced.
        for done, study in enumerate(tune(jobs, budget=budget), start=1):
            results.studies.append(study)
            chosen = f"FAILED: {study.failure}" if study.best_config is None else keys.describe(study.best_config)
            _say(f"  [{done}/{len(jobs)}] {study.op}: {chosen} ({study.kind})")


def _check(batches: Sequence[Sequence[Case]]) -> list[stages.Check]:
    _say("Running the batches through the compiled kernels")
    checks: list[stages.Check] = []
    for done, cases in enumerate(batches, start=1):
        with console.status("running"):
            checked = [stages.check(case) for case in cases]
        failures = [f"{each.case.op} FAILED: {each.failure}" for each in checked if each.failure is not None]
        _say(f"  [{done}/{len(batches)}] {'; '.join(failures) or 'equal to torch'}")
        checks += checked
    return checks


def _train(dataset: Dataset) -> str:
    try:
        with console.status("training"):
            trained = training.train(dataset)
    except training.NoClasses as reason:
        return f"No model was trained: {reason}."
    return (
        f"GraphSAGE on {dataset.name}, after {training.STEPS} batches: held-out accuracy {trained.accuracy:.3f} on "
        f"{trained.held_out:,} nodes. Always guessing the commonest of the {trained.classes:,} classes gets "
        f"{trained.guessing_accuracy:.3f}."
    )


def _step(name: str) -> str:
    return name.rpartition(": ")[2]


def _measure(case: Case, checks: Sequence[stages.Check], rounds: int) -> Row:
    """A call whose kernels were wrong in any batch gets no time."""
    for each in checks:
        if _step(each.case.name) == _step(case.name) and each.failure is not None:
            row = runner.row_for(case)
            row.failure = each.failure
            return row
    row = runner.measure(case, rounds=rounds)
    runner.add_bound(row, case, DEFAULT_TARGET)
    return row


def _line(row: Row) -> tuple[str, ...]:
    if row.failure is not None or row.speedup is None:
        return _step(row.name), row.op, "-", "-", f"FAILED: {row.failure}"
    return _step(row.name), row.op, *_times([row])


def _times(rows: Sequence[Row]) -> tuple[str, str, str]:
    ours, theirs = (sum(row.timings[name].device_us for row in rows) for name in (AUTO, TORCH))
    return duration(ours), duration(theirs), factor(theirs / ours)


def _print_timings(rows: Sequence[Row]) -> None:
    total = [("all steps", "", *_times(rows))] if all(row.failure is None for row in rows) else []
    print_table(("step", "op", "tkernels", "torch", "speed-up"), [*map(_line, rows), *total])


def _seeds(cases: Sequence[Case]) -> str:
    return counted(len(cases[0].args[0]), "seed")


def _verdict(checks: Sequence[stages.Check]) -> str:
    equal, tuned = sum(each.failure is None for each in checks), sum(each.is_tuned for each in checks)
    return f"{equal} of {len(checks)} Triton calls equal torch bit for bit; {tuned} used a config tuned here."


def demo(
    graph: Annotated[
        Path | None, typer.Option(help="An edge list as text, or an .npz, .npy or .pt file. Default: Les Miserables.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for the results, dashboard and tables.")] = Path("out/demo"),
    columns: Columns = None,
) -> None:
    """Build a graph's mini-batches on tuned kernels, check them, train on them and time them. Exits 1 on a failure."""
    if graph is None and columns is not None:
        raise ValueError("--columns needs --graph")
    dataset = default_graph() if graph is None else load_graph(graph, columns)
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must name a folder, but {out} is a file")
    out.mkdir(parents=True, exist_ok=True)
    results = Results.for_this_machine()
    on_gpu = runner.this_gpu() is not None
    dataset, sizes = (dataset.to("cuda"), stages.ON_GPU) if on_gpu else (dataset, stages.SIMULATED)

    def note(line: str) -> None:
        results.notes.append(line)
        _say(line)

    if dataset.columns is not None:
        note(dataset.columns)
    batches = stages.checked_calls(dataset, sizes)
    note(f"{dataset}. Sampled {len(batches)} batches of {_seeds(batches[0])}, with fanouts {FANOUTS}.")
    if not on_gpu:
        note(_NO_GPU if HAS_TRITON else _NO_TRITON)
    large = stages.graph_to_time(dataset, sizes)
    timed = stages.timed_calls(large, sizes)

    checks: list[stages.Check] = []
    with stages.tables_in(out / "tables"):
        if HAS_TRITON:
            # With no GPU the timings are of the CPU path, which has no config.
            _tune([*chain.from_iterable(batches), *(timed if on_gpu else [])], results, sizes.configs)
            checks = _check(batches)
            note(_verdict(checks))
        note(_train(dataset))
        why = "" if large is dataset else f"{dataset.name} is too small to time. "
        note(f"{why}Timing a batch of {_seeds(timed)} on {large}.")
        with console.status("timing"):
            results.rows = [_measure(case, checks, sizes.rounds) for case in timed]
            results.copy_gb_per_s = runner.copy_bandwidth()

    on_cpu = f"the CPU path on {counted(torch.get_num_threads(), 'thread')}, not the kernels"
    clock = "device time, or wall time for a step that waits" if on_gpu else on_cpu
    _say(f"\n{large.name}, {results.device}: {clock}")
    _print_timings(results.rows)
    if not on_gpu:
        note(_ON_CPU)
    results.save(out / "results.json")
    write_dashboard([results], out / "dashboard.html")
    _say(f"Wrote {out / 'results.json'} and {out / 'dashboard.html'}")
    failures = [row.failure for row in results.rows] + [study.failure for study in results.studies]
    raise typer.Exit(1 if any(failure is not None for failure in failures) else 0)
