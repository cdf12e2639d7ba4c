"""Supervises the stages that measure: the two benchmarks, tuning, and the contest with `triton.autotune`."""

from pathlib import Path

from tkernels.perf import against_autotune
from tkernels.perf.collect import needs
from tkernels.perf.collect.job import LOST, UNFINISHED
from tkernels.perf.collect.supervisor.collection import Collection
from tkernels.perf.reading import read_results
from tkernels.perf.results import Row

TUNING = "Tuning"
CONTEST = "Against triton.autotune"


def benchmark_title(stage: str) -> str:
    return f"Benchmark, {stage}"


def benchmark(collection: Collection, deadline: float, stage: str) -> None:
    """Run the benchmark. `stage` is "default" before tuning, and "tuned" after it."""
    path = collection.job.results(stage)
    failed_earlier = {row.name for row in _rows_in(path) if row.failure}
    is_finished = _measure_missing_rows(collection, deadline, stage)

    # Rows that failed in an earlier collection get another try, but only after all the others.
    if is_finished and failed_earlier and collection.now() < deadline:
        _drop_rows(path, failed_earlier)
        is_finished = _measure_missing_rows(collection, deadline, stage)

    rows = _rows_in(path)
    failures = [f"{row.name}: {row.failure}" for row in rows if row.failure]
    collection.problems += failures
    collection.conclude(benchmark_title(stage), f"{len(rows)} rows, {len(failures)} failed", is_finished=is_finished)


def _measure_missing_rows(collection: Collection, deadline: float, stage: str) -> bool:
    """Start the stage again after each row that ends its process. Return False if time ran out."""
    path = collection.job.results(stage)
    while collection.now() < deadline:
        rows_before = len(_rows_in(path))
        status = collection.run_until_stalled(collection.stage_command(stage, deadline), path, deadline)
        added = _rows_in(path)[rows_before:]
        if status in (0, UNFINISHED):
            return status == 0

        if status is None and collection.is_past_grace(deadline):
            # The process was killed for lack of time, so the row in hand was not at fault.
            _drop_rows(path, {row.name for row in added if row.failure == LOST})
        elif not added:
            collection.problems.append(f"the {stage} benchmark stopped outside any row")
            return True
    return False


def tune(collection: Collection, deadline: float) -> None:
    """Tune the benchmark's keys. The tables go into the collection's folder."""
    if obstacle := needs.obstacle_to_tuning():
        collection.skip(TUNING, obstacle)
        return

    job = collection.job
    tables_before = _tables_in(job.out)
    command = collection.stage_command("tuning", deadline)
    (status,) = collection.run([command], lambda: collection.is_past_grace(deadline))
    if _tables_in(job.out) != tables_before:  # Rows that were timed with the earlier tables are out of date.
        job.results("tuned").unlink(missing_ok=True)

    path = job.results("tuning")
    studies = read_results(path).studies if path.exists() else []
    failures = [f"tuning {study.op}: {study.failure}" for study in studies if study.failure]
    collection.problems += failures
    is_finished = status not in (None, UNFINISHED)
    collection.conclude(TUNING, f"{len(studies)} keys, {len(failures)} failed", is_finished=is_finished)
    if is_finished and status != 0:
        collection.problems.append(f"tuning crashed with status {status}; see the log")


def compare_tuners(collection: Collection, deadline: float) -> None:
    """Run the contest. An unfinished one starts afresh, because our tuner carries what it learns from size to size."""
    if obstacle := needs.obstacle_to_tuning():
        collection.skip(CONTEST, obstacle)
        return

    path = collection.job.results("matmul")
    status: int | None = 0
    if against_autotune.sizes_done(_rows_in(path)) < len(against_autotune.SIZES):
        command = collection.stage_command("matmul", deadline)
        (status,) = collection.run([command], lambda: collection.now() > deadline)

    verdict = against_autotune.verdict(_rows_in(path)).removesuffix(".")
    collection.conclude(CONTEST, verdict, is_finished=status is not None)
    if status not in (0, None):
        collection.problems.append(f"the matmul stage crashed with status {status}; see the log")


def _tables_in(folder: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(folder.glob("*.table.json"))]


def _rows_in(path: Path) -> list[Row]:
    return read_results(path).rows if path.exists() else []


def _drop_rows(path: Path, names: set[str]) -> None:
    if names:
        results = read_results(path)
        results.rows = [row for row in results.rows if row.name not in names]
        results.save(path)
