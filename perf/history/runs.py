"""Groups results files by device, puts them in order, and tells which series each run belongs to.

A *series* is the runs that can be compared: those of one kind, with the same number of threads, and of one program.
That also keeps a newer demo or quick run from being taken for the device's benchmark.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

from tkernels.perf.history.clocks import work_of
from tkernels.perf.history.commits import CommitOrder, date_of
from tkernels.perf.results import TORCH, Results, Row, StandaloneName
from tkernels.perf.units import counted
from tkernels.perf.workloads.catalogue import WORKLOADS

# The kinds of run, in order of preference as a device's main run. `Results.kind` explains most of them.
#   partial run: it lacks many workloads of the benchmark before it, or it shrank most of them.
#   peer run:    it times other libraries and not torch, as `tkernels bench --pyg-lib` does.
# Each standalone benchmark is a kind of its own, so that its runs are compared only with one another.
Kind = Literal["program", "benchmark", "partial run", "quick run", "peer run", "demo", StandaloneName]
KINDS: tuple[Kind, ...] = get_args(Kind)

# A run may lack this share of the last benchmark's workloads and still be a benchmark, since workloads get retired.
_MAX_RETIRED_SHARE = 0.1


class Series(NamedTuple):
    kind: Kind
    threads: int | None
    program: str | None
    # Such runs are not judged. They are of neither an ancestor nor a descendant of the commit that is checked out.
    is_on_another_branch: bool


@dataclass(frozen=True, eq=False)
class Run:
    """A results file that holds rows, with its place among the runs of its device."""

    # The device's oldest run is number 1.
    number: int
    results: Results
    kind: Kind
    series: Series
    # The kind, with the program, and with the threads if the device's runs differ in them.
    description: str
    # Names the run in the dashboard's URL. It comes from the date, so links still work when older files are added.
    url_id: str

    @property
    def label(self) -> str:
        """The run's name for the reader, such as "run 3 (c0ffee3, quick run)"."""
        details = []
        if self.results.commit:
            details.append(self.results.commit)
        if self.kind not in ("benchmark", "program"):
            details.append(self.kind)

        if not details:
            return f"run {self.number}"
        return f"run {self.number} ({', '.join(details)})"

    def is_comparable_with(self, other: "Run") -> bool:
        return self.series == other.series

    def retires(self, row: Row) -> bool:
        """Whether this run shows that an earlier row's work is no longer done. A run of a part shows no such thing."""
        own_row = self._rows_by_name.get(row.name)
        if own_row is not None and (own_row.failure is not None or work_of(own_row) == work_of(row)):
            return False
        if self.kind == "program":
            return bool(rows_in(self.results, "total"))
        is_whole = self.kind != "partial run" and _has_whole_catalogue(self.results)
        return is_whole and any((each.op, each.group) == (row.op, row.group) for each in self.results.rows)

    @cached_property
    def _rows_by_name(self) -> dict[str, Row]:
        return {row.name: row for row in self.results.rows}


def rows_in(results: Results, group: str) -> list[Row]:
    return [row for row in results.rows if row.group == group]


def group_by_device(files: Iterable[Results], order: CommitOrder) -> list[list[Results]]:
    """Return a list of files for each device, oldest first. A file that is given twice counts once."""
    by_device: dict[tuple[bool, str], list[Results]] = defaultdict(list)
    for results in order.sorted(files):
        device_files = by_device[results.is_gpu, results.device]
        if results not in device_files:
            device_files.append(results)
    return list(by_device.values())


def number_runs(files: Sequence[Results], order: CommitOrder) -> list[Run]:
    """Turn one device's files, oldest first, into runs. A file with no rows, such as one of studies, is not a run."""
    known_threads = {results.threads for results in files if results.rows} - {None}
    # An older file may not give its threads. It joins the others if they leave no doubt.
    assumed_threads = next(iter(known_threads)) if len(known_threads) == 1 else None

    runs: list[Run] = []
    last_benchmarks: dict[tuple[int | None, bool], Results] = {}
    runs_at: Counter[str] = Counter()
    for results in files:
        if not results.rows:
            continue

        threads = results.threads or assumed_threads
        is_aside = order.is_on_another_branch(results)
        kind = _kind_of(results, last_benchmarks.get((threads, is_aside)))
        if kind == "benchmark":
            last_benchmarks[threads, is_aside] = results
        series = Series("benchmark" if kind == "partial run" else kind, threads, results.program, is_aside)

        description = f"{kind} {results.program}" if results.program else kind
        if len(known_threads) > 1 and threads:
            description += f", {counted(threads, 'thread')}"
        if is_aside:
            description += ", on another branch"

        timestamp = date_of(results).strftime("%Y%m%d-%H%M%S")
        runs_at[timestamp] += 1
        url_id = timestamp if runs_at[timestamp] == 1 else f"{timestamp}-{runs_at[timestamp]}"
        runs.append(Run(len(runs) + 1, results, kind, series, description, url_id))
    return runs


def current_runs(runs: Sequence[Run]) -> list[Run]:
    """Return the newest run of each series of a device. The first is its *main run*, of the most preferred kind.

    A benchmark's series is there as its newest benchmark, and again as its newest partial run if that came later.
    """
    on_the_line = [run for run in runs if not run.series.is_on_another_branch]
    newest = {(run.series, run.kind): run for run in on_the_line or runs}
    current = [
        run
        for run in newest.values()
        if run.kind != "partial run" or run.number > newest[run.series, "benchmark"].number
    ]
    return sorted(current, key=lambda run: (KINDS.index(run.kind), -run.number))


def _kind_of(results: Results, last_benchmark: Results | None) -> Kind:
    standalone = results.rows[0].standalone
    if standalone is not None:
        return standalone.benchmark
    if results.kind != "benchmark":
        return results.kind

    variants = {variant for row in rows_in(results, "workload") for variant in row.timings}
    if len(variants) > 1 and TORCH not in variants:
        return "peer run"
    if last_benchmark is not None and _is_partial(results, last_benchmark):
        return "partial run"
    return "benchmark"


def _has_whole_catalogue(results: Results) -> bool:
    names = {row.name for row in results.rows}
    return all(workload.name in names for workload in WORKLOADS)


def _is_partial(results: Results, benchmark: Results) -> bool:
    """Whether a run did much less work than an earlier benchmark: smaller workloads, or fewer of them."""
    rows = rows_in(results, "workload")
    benchmark_rows = rows_in(benchmark, "workload")
    scales = {row.name: row.scale for row in rows}

    shrunk = [row for row in benchmark_rows if row.name in scales and scales[row.name] < row.scale]
    if len(shrunk) > len(benchmark_rows) / 2:
        return True

    # A run of the whole catalogue is complete, even if the earlier benchmark also timed a user's own ops.
    if _has_whole_catalogue(results) or len(rows) >= len(benchmark_rows):
        return False

    missing_rows = [row for row in benchmark_rows if row.name not in scales]
    missing_ops = {row.op for row in benchmark_rows} - {row.op for row in rows}
    return len(missing_rows) > _MAX_RETIRED_SHARE * len(benchmark_rows) or bool(missing_ops)
