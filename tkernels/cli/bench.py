"""`tkernels bench`, which times the ops against torch, or CPU sampling against pyg-lib."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tkernels.bridge.op import Op
from tkernels.bridge.registry import select_ops
from tkernels.cli.common import Columns, Modules, OpNames, console, print_table
from tkernels.cli.recordings import read_recordings, usages_of
from tkernels.perf.demo.graphs import Dataset, load_graph
from tkernels.perf.measuring import bench as benchmark
from tkernels.perf.measuring import bounds, program
from tkernels.perf.reporting import report_rows
from tkernels.perf.results import AUTO, TORCH, Results, Row
from tkernels.perf.units import counted, duration, factor
from tkernels.testing.standin.device import check_target


def bench(
    op: OpNames = None,
    quick: Annotated[bool, typer.Option("--quick", help="Small sizes and few rounds.")] = False,
    out: Annotated[Path, typer.Option(help="The results file, saved after every row.")] = Path("results.json"),
    module: Modules = None,
    target: Annotated[str, typer.Option(help="With no GPU, the architecture of the facts and bounds.")] = "sm_90",
    with_compile: Annotated[bool, typer.Option("--compile", help="Also time torch.compile; slow to build.")] = False,
    only: Annotated[str, typer.Option(metavar="TEXT", help="Only workloads and sweeps with this in their name.")] = "",
    pyg_lib: Annotated[
        Path | None, typer.Option(metavar="PYTHON", help="Time only CPU sampling, against the pyg-lib in this Python.")
    ] = None,
    graph: Annotated[Path | None, typer.Option(help="With --pyg-lib, a graph file in place of generated ones.")] = None,
    columns: Columns = None,
    shapes: Annotated[
        list[Path] | None, typer.Option(help="Time the calls in this file from `tkernels record`; may be repeated.")
    ] = None,
) -> None:
    """Time every workload, or a recorded program's calls, against torch. Exits 1 if a call is wrong or fails."""
    if graph is None and columns is not None:
        raise ValueError("--columns needs --graph")

    if pyg_lib is not None:
        if op or module or with_compile or shapes:
            raise ValueError("--pyg-lib times sampling alone, and takes no --op, --module, --compile or --shapes")
        dataset = None if graph is None else load_graph(graph, columns)
        results = _against_pyg_lib(pyg_lib, dataset, quick=quick, only=only, out=out)
    else:
        if graph is not None:
            raise ValueError("--graph needs --pyg-lib")
        check_target(target)
        settings = benchmark.BenchSettings(quick=quick, target=target, with_compile=with_compile, only=only)
        ops = select_ops(op, module)
        chosen = ops if op else None
        results = _program(shapes, chosen, settings, out) if shapes else _against_torch(ops, settings, out)

    raise typer.Exit(1 if any(row.failure for row in results.rows) else 0)


def _against_torch(ops: Sequence[Op], settings: benchmark.BenchSettings, out: Path) -> Results:
    if not settings.workloads(ops):
        if settings.only:
            raise ValueError(f"no workload or sweep has {settings.only!r} in its name")
        raise ValueError(f"{', '.join(op.name for op in ops)} declares no examples= to benchmark")

    results = benchmark.start_results(settings, of_users_code=not all(op.is_built_in for op in ops))
    report_rows(results, benchmark.rows(ops, settings), out)

    speedups = [row.speedup for row in results.rows if row.group == "workload" and row.speedup]
    if speedups:
        mean = statistics.geometric_mean(speedups)
        workloads = counted(len(speedups), "workload")
        console.print(f"Geometric mean over {workloads}: {mean:.2f}x torch. Saved {out}", soft_wrap=True)
    if any(row.bound for row in results.rows):
        console.print(bounds.LEGEND, soft_wrap=True)
    return results


def _program(files: Sequence[Path], ops: Sequence[Op] | None, settings: benchmark.BenchSettings, out: Path) -> Results:
    """Time the recorded calls of `ops`, or of all ops."""
    recording = read_recordings(files, out=out)
    recorded = [usage for usage in usages_of(recording, files, ops) if usage.calls]
    usages = [usage for usage in recorded if settings.only in program.name_of(usage)]
    if not usages:
        raise ValueError(f"no recorded call has {settings.only!r} in its name")

    results = program.start_results(" and ".join(sorted(file.stem for file in files)), recording)
    report_rows(results, program.rows(usages, settings), out)
    results.rows.sort(key=Row.cost_us, reverse=True)
    timed = [row for row in results.rows if row.failure is None]
    # A total that lacks some calls could hide a slowdown, or pass for a gain.
    is_whole = len(timed) == sum(usage.calls > 0 for usage in recording.shapes)
    if is_whole:
        results.rows.insert(0, program.total_of(timed))
    results.save(out)

    if timed:
        _print_costs(timed, is_whole=is_whole)
    console.print(f"Saved {out}", soft_wrap=True)
    return results


def _print_costs(timed: Sequence[Row], *, is_whole: bool) -> None:
    ours, theirs = (sum(row.cost_us(variant) for row in timed) for variant in (AUTO, TORCH))
    lines = []
    for row in timed:
        cost, torchs_cost = row.cost_us(), row.cost_us(TORCH)
        times = duration(cost), duration(torchs_cost), factor(torchs_cost / cost)
        lines.append((row.name, f"{row.calls:,}", f"{cost / ours:.0%}", *times))
    console.print()
    print_table(("call", "count", "share", "tkernels", "torch", "speed-up"), lines, "Wall time in all, costliest first")

    subject = "The program's" if is_whole else "Only a part of the program was timed. Those"
    console.print(
        f"{subject} {program.describe_calls(timed)} take {duration(ours)} in all, "
        f"against {duration(theirs)} with torch: {factor(theirs / ours)}.",
        soft_wrap=True,
    )


def _against_pyg_lib(python: Path, graph: Dataset | None, *, quick: bool, only: str, out: Path) -> Results:
    from tkernels.perf.rivals.pyg_lib import measuring, peer

    kinds = measuring.kinds_matching(only)
    results = Results.for_this_machine(on_cpu=True)
    results.threads = 1
    if graph is not None and graph.columns:
        results.notes.append(graph.columns)

    with peer.started(python) as pyg_lib:
        results.notes.append(f"Medians of CPU time on one thread, in turns with {pyg_lib.versions}.")
        report_rows(results, measuring.rows(pyg_lib, graph, kinds, quick=quick), out)
    console.print(f"Saved {out}", soft_wrap=True)
    return results
