"""`make ship`: a collection's measured entries go into the package's tables, and its results into perf/results."""

import sys
from pathlib import Path

from tkernels.bridge.registry import reload_tables
from tkernels.core.tables import table_files
from tkernels.perf.collect import summary
from tkernels.perf.measuring import bench, bounds
from tkernels.perf.results import Results
from tkernels.perf.workloads.catalogue import WORKLOADS

RESULTS_FOLDER = Path(__file__).resolve().parents[1] / "results"


def _add_bounds(results: Results) -> None:
    """Counting them needs no GPU, so it is left until now."""
    reload_tables()
    workloads = {workload.name: workload for workload in WORKLOADS}
    for row in results.rows:
        if row.facts and row.name in workloads:
            row.bound = bounds.bound_of(bench.case_to_count(workloads[row.name]), row.facts[0].target, results.device)


def ship(folder: Path) -> list[str]:
    """Returns the lines of its report."""
    results = summary.best_results(folder)
    if results is None:
        raise ValueError(f"{folder} holds no results of make gpu")
    if not results.is_gpu:
        raise ValueError(f"{folder} was not measured on a GPU, and only measurements ship")
    table = table_files.table_path(table_files.SHIPPED_FOLDER, results.device)
    written = [RESULTS_FOLDER / table.name.replace(".table", "")]
    if (folder / table.name).exists():
        table_files.merge_into(
            table, [entry for entry in table_files.read_table(folder / table.name) if entry.kind == "measured"]
        )
        written.append(table)
    _add_bounds(results)
    results.save(written[0])
    return [*summary.times_and_goals(results), bounds.LEGEND, *(f"Wrote {path}" for path in written)]


if __name__ == "__main__":
    try:
        print(*ship(Path(sys.argv[1])), sep="\n")
    except ValueError as error:
        sys.exit(f"tkernels: {error}")
