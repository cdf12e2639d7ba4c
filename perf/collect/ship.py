"""`make ship`: copies what a collection measured into the repository.

The measured entries go into the package's tuning tables, and the benchmark's rows into perf/results.
"""

import sys
from pathlib import Path

from tkernels.bridge.registry import reload_tables
from tkernels.core.tables import table_files
from tkernels.perf.collect import summary
from tkernels.perf.measuring import bench, bounds
from tkernels.perf.reading import read_results
from tkernels.perf.results import Results
from tkernels.perf.workloads.catalogue import WORKLOADS

RESULTS_FOLDER = Path(__file__).resolve().parents[1] / "results"


def ship(folder: Path) -> list[str]:
    """Ship the collection in `folder`, and return the lines of a report."""
    results = summary.best_results(folder)
    if results is None:
        raise ValueError(f"{folder} holds no results of make gpu")
    if not results.is_gpu:
        raise ValueError(f"{folder} was not measured on a GPU, and only measurements ship")

    shipped_table = table_files.table_path(table_files.SHIPPED_FOLDER, results.device)
    results_path = RESULTS_FOLDER / shipped_table.name.replace(".table", "")
    written = [results_path]

    collected_table = folder / shipped_table.name
    if collected_table.exists():
        measured = [entry for entry in table_files.read_table(collected_table) if entry.kind == "measured"]
        table_files.merge_into(shipped_table, measured)
        written.append(shipped_table)

    contest = folder / "matmul.json"
    if contest.exists():
        written.append(results_path.with_suffix(".matmul.json"))
        read_results(contest).save(written[-1])

    _add_bounds(results)
    results.save(results_path)
    return [*summary.times_and_goals(results), bounds.LEGEND, *(f"Wrote {path}" for path in written)]


def _add_bounds(results: Results) -> None:
    """Counting the bounds on paper needs no GPU, so a collection does not spend its time on them."""
    reload_tables()  # The bounds are for the configs that have just been shipped.
    workloads = {workload.name: workload for workload in WORKLOADS}
    for row in results.rows:
        if row.facts and row.name in workloads:
            case = bench.case_to_count(workloads[row.name])
            row.bound = bounds.bound_of(case, target=row.facts[0].target, model=results.device)


if __name__ == "__main__":
    try:
        print(*ship(Path(sys.argv[1])), sep="\n")
    except ValueError as error:
        sys.exit(f"tkernels: {error}")
