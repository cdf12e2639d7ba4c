"""`tkernels demo`: takes one graph through sampling, tuning, checking, training and timing.

This module runs the stages in order and prints their progress. The work itself is in `tkernels.perf.demo`.
"""

import warnings
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
import typer

from tkernels.autotune.tuner import DEFAULT_TARGET, tune
from tkernels.bridge.registry import tables_in
from tkernels.cli.common import Columns, console, print_table
from tkernels.core import keys
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.tables.lookup import TableWarning
from tkernels.perf.dashboard import write_dashboard
from tkernels.perf.demo import stages, training
from tkernels.perf.demo.batches import FANOUTS, step_name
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

    results = Results.for_this_machine(kind="demo")
    _run_stages(dataset, results, tables=out / "tables")

    results.save(out / "results.json")
    write_dashboard([results], out / "dashboard.html")
    _say(f"Wrote {out / 'results.json'} and {out / 'dashboard.html'}")

    a_call_failed = any(row.failure is not None for row in results.rows)
    tuning_failed = any(study.failure is not None for study in results.studies)
    raise typer.Exit(1 if a_call_failed or tuning_failed else 0)


def _run_stages(dataset: Dataset, results: Results, tables: Path) -> None:
    """Run every stage, and add its studies, rows and notes to `results`. Tuning writes to the folder `tables`."""
    on_gpu = runner.this_gpu() is not None
    sizes = stages.ON_GPU if on_gpu else stages.SIMULATED
    if on_gpu:
        dataset = dataset.to("cuda")
    if dataset.columns is not None:
        _note(results, dataset.columns)

    batches = stages.checked_calls(dataset, sizes)
    # The dashboard recognises a demo's results by the words "Sampled" and "batches of" in this note.
    _note(results, f"{dataset}. Sampled {len(batches)} batches of {_count_seeds(batches[0])}, with fanouts {FANOUTS}.")
    if not on_gpu:
        _note(results, _NO_GPU if HAS_TRITON else _NO_TRITON)
    timed_dataset = stages.graph_to_time(dataset, sizes)
    timed_calls = stages.timed_calls(timed_dataset, sizes)

    checks: list[stages.CheckedCall] = []
    with tables_in(tables):
        if HAS_TRITON:
            calls_to_tune = list(chain.from_iterable(batches))
            if on_gpu:  # With no GPU, the timed calls take the CPU path, which has no configs to tune.
                calls_to_tune += timed_calls
            _tune(calls_to_tune, results, budget=sizes.configs)
            checks = _check(batches)
            _note(results, _describe_checks(checks))

        _note(results, _train(dataset))

        why_replaced = "" if timed_dataset is dataset else f"{dataset.name} is too small to time. "
        _note(results, f"{why_replaced}Timing a batch of {_count_seeds(timed_calls)} on {timed_dataset}.")
        with console.status("timing"):
            results.rows = [_measure(case, checks, sizes.rounds) for case in timed_calls]
            results.copy_gb_per_s = runner.copy_bandwidth()

    _print_timings(results, timed_dataset.name, on_gpu=on_gpu)
    if not on_gpu:
        _note(results, _ON_CPU)


def _say(line: str) -> None:
    console.print(line, soft_wrap=True)


def _note(results: Results, line: str) -> None:
    """Print a line, and keep it for the dashboard too."""
    results.notes.append(line)
    _say(line)


def _count_seeds(batch: Sequence[Case]) -> str:
    (seeds,) = batch[0].args  # A batch's first call is the sampling.
    return counted(len(seeds), "seed")


def _tune(cases: Sequence[Case], results: Results, budget: int) -> None:
    jobs = stages.tuning_jobs(cases)
    _say(f"Tuning the {len(jobs)} shapes met, up to {budget} configs each")
    with warnings.catch_warnings(), console.status("tuning"):
        warnings.simplefilter("ignore", TableWarning)  # An earlier run's stale entries are about to be replaced.
        for done, study in enumerate(tune(jobs, budget=budget), start=1):
            results.studies.append(study)
            chosen = f"FAILED: {study.failure}" if study.best_config is None else keys.describe(study.best_config)
            _say(f"  [{done}/{len(jobs)}] {study.op}: {chosen} ({study.kind})")


def _check(batches: Sequence[Sequence[Case]]) -> list[stages.CheckedCall]:
    """Compare every call of every batch with torch, and print a line for each batch."""
    _say("Running the batches through the compiled kernels")
    checks: list[stages.CheckedCall] = []
    for done, cases in enumerate(batches, start=1):
        with console.status("running"):
            batch_checks = [stages.check(case) for case in cases]
        checks += batch_checks

        failures = [f"{check.case.op} FAILED: {check.failure}" for check in batch_checks if check.failure is not None]
        verdict = "; ".join(failures) if failures else "equal to torch"
        _say(f"  [{done}/{len(batches)}] {verdict}")
    return checks


def _describe_checks(checks: Sequence[stages.CheckedCall]) -> str:
    equal = [check for check in checks if check.failure is None]
    tuned = [check for check in checks if check.is_tuned]
    return f"{len(equal)} of {len(checks)} Triton calls equal torch bit for bit; {len(tuned)} used a config tuned here."


def _train(dataset: Dataset) -> str:
    """Train a model if the graph has labels, and return a sentence on the result."""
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


def _measure(case: Case, checks: Sequence[stages.CheckedCall], rounds: int) -> Row:
    """Time one step. If its kernels were wrong in any checked batch, its row gets that failure and no time."""
    for check in checks:
        if step_name(check.case.name) == step_name(case.name) and check.failure is not None:
            row = runner.row_for(case)
            row.failure = check.failure
            return row

    row = runner.measure(case, rounds=rounds)
    runner.add_bound(row, case, DEFAULT_TARGET)
    return row


def _print_timings(results: Results, graph_name: str, *, on_gpu: bool) -> None:
    if on_gpu:
        what_was_timed = "device time, or wall time for a step that waits"
    else:
        what_was_timed = f"the CPU path on {counted(torch.get_num_threads(), 'thread')}, not the kernels"
    _say(f"\n{graph_name}, {results.device}: {what_was_timed}")

    lines = []
    for row in results.rows:
        if row.failure is not None or row.speedup is None:
            lines.append((step_name(row.name), row.op, "-", "-", f"FAILED: {row.failure}"))
        else:
            lines.append((step_name(row.name), row.op, *_total_times([row])))
    if all(row.failure is None for row in results.rows):
        lines.append(("all steps", "", *_total_times(results.rows)))
    print_table(("step", "op", "tkernels", "torch", "speed-up"), lines)


def _total_times(rows: Sequence[Row]) -> tuple[str, str, str]:
    """Three cells of the table: our total time for these rows, torch's, and the speed-up."""
    our_us = sum(row.timings[AUTO].device_us for row in rows)
    torch_us = sum(row.timings[TORCH].device_us for row in rows)
    return duration(our_us), duration(torch_us), factor(torch_us / our_us)
