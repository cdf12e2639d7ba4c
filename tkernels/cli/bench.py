"""`tkernels bench`, which times the ops against torch, or CPU sampling against pyg-lib."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tkernels.bridge.op import Op
from tkernels.bridge.registry import select_ops
from tkernels.cli.common import Columns, Modules, OpNames, console
from tkernels.perf.demo.graphs import Dataset, load_graph
from tkernels.perf.measuring import bench as benchmark
from tkernels.perf.measuring import bounds
from tkernels.perf.reporting import report_rows
from tkernels.perf.results import Results
from tkernels.perf.units import counted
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
) -> None:
    """Time every workload against torch. Exits 1 if a result is wrong or a kernel fails."""
    if graph is None and columns is not None:
        raise ValueError("--columns needs --graph")

    if pyg_lib is not None:
        if op or module or with_compile:
            raise ValueError("--pyg-lib times sampling alone, and takes no --op, --module or --compile")
        dataset = None if graph is None else load_graph(graph, columns)
        results = _against_pyg_lib(pyg_lib, dataset, quick=quick, only=only, out=out)
    else:
        if graph is not None:
            raise ValueError("--graph needs --pyg-lib")
        check_target(target)
        settings = benchmark.BenchSettings(quick=quick, target=target, with_compile=with_compile, only=only)
        results = _against_torch(select_ops(op, module), settings, out)

    raise typer.Exit(1 if any(row.failure for row in results.rows) else 0)


def _against_torch(ops: Sequence[Op], settings: benchmark.BenchSettings, out: Path) -> Results:
    if not settings.workloads(ops):
        if settings.only:
            raise ValueError(f"no workload or sweep has {settings.only!r} in its name")
        raise ValueError(f"{', '.join(op.name for op in ops)} declares no examples= to benchmark")

    results = benchmark.start_results(settings)
    report_rows(results, benchmark.rows(ops, settings), out)

    speedups = [row.speedup for row in results.rows if row.group == "workload" and row.speedup]
    if speedups:
        mean = statistics.geometric_mean(speedups)
        workloads = counted(len(speedups), "workload")
        console.print(f"Geometric mean over {workloads}: {mean:.2f}x torch. Saved {out}", soft_wrap=True)
    if any(row.bound for row in results.rows):
        console.print(bounds.LEGEND, soft_wrap=True)
    return results


def _against_pyg_lib(python: Path, graph: Dataset | None, *, quick: bool, only: str, out: Path) -> Results:
    from tkernels.perf.rivals.pyg_lib import measuring, peer

    kinds = measuring.kinds_matching(only)
    results = Results.for_this_machine(on_cpu=True)
    if graph is not None and graph.columns:
        results.notes.append(graph.columns)

    with peer.started(python) as pyg_lib:
        results.notes.append(f"Medians of CPU time on one thread, in turns with {pyg_lib.versions}.")
        report_rows(results, measuring.rows(pyg_lib, graph, kinds, quick=quick), out)
    console.print(f"Saved {out}", soft_wrap=True)
    return results
