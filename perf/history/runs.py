"""Groups results files by device, puts them in order, and tells what kind of run each one is.

The kind matters because only runs that did the same work can be compared. It also keeps a newer demo or quick run from
being taken for the device's benchmark.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, get_args

from tkernels.perf.results import STANDALONE_NAMES, TORCH, Results, Row, StandaloneName
from tkernels.perf.workloads.catalogue import WORKLOADS

# The kinds of run, in order of preference as a device's main run:
#   benchmark:   a run that is of no other kind, normally a whole `tkernels bench`.
#   partial run: it lacks many workloads of the benchmark before it, or it shrank most of them.
#   quick run:   a run whose notes call it that.
#   peer run:    it times other libraries and not torch, as `tkernels bench --pyg-lib` does.
#   demo:        a run of `tkernels demo`.
# Each standalone benchmark is a kind of its own, so that its runs are compared only with one another.
Kind = Literal["benchmark", "partial run", "quick run", "peer run", "demo", StandaloneName]
KINDS: tuple[Kind, ...] = get_args(Kind)

# A newer run of the main benchmark does not make these out of date, because they time other work.
NEVER_SUPERSEDED = ("peer run", *STANDALONE_NAMES)

# A run may lack this share of the last benchmark's workloads and still be a benchmark, since workloads get retired.
_MAX_RETIRED_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Run:
    """A results file that holds rows, with its place among the runs of its device."""

    # The device's oldest run is number 1.
    number: int
    results: Results
    kind: Kind
    # Names the run in the dashboard's URL. It comes from the date, so links still work when older files are added.
    url_id: str

    @property
    def label(self) -> str:
        """The run's name for the reader, such as "run 3 (c0ffee3, quick run)"."""
        details = []
        if self.results.commit:
            details.append(self.results.commit)
        if self.kind != "benchmark":
            details.append(self.kind)

        if not details:
            return f"run {self.number}"
        return f"run {self.number} ({', '.join(details)})"

    def is_comparable_with(self, other: "Run") -> bool:
        """Whether the two runs belong in one history. A partial run shares the history of the benchmark."""
        return self.kind == other.kind or {self.kind, other.kind} == {"benchmark", "partial run"}


def date_of(results: Results) -> datetime:
    return datetime.fromisoformat(results.date)


def rows_in(results: Results, group: str) -> list[Row]:
    return [row for row in results.rows if row.group == group]


def group_by_device(files: Iterable[Results]) -> list[list[Results]]:
    """Return a list of files for each device, oldest first. A file that is given twice counts once."""
    by_device: dict[tuple[bool, str], list[Results]] = defaultdict(list)
    for results in sorted(files, key=date_of):
        device_files = by_device[results.is_gpu, results.device]
        if results not in device_files:
            device_files.append(results)
    return list(by_device.values())


def number_runs(files: Iterable[Results]) -> list[Run]:
    """Turn one device's files, oldest first, into runs. A file with no rows, such as one of studies, is not a run."""
    runs: list[Run] = []
    last_benchmark = None
    runs_at: Counter[str] = Counter()
    for results in files:
        if not results.rows:
            continue

        kind = _kind_of(results, last_benchmark)
        if kind == "benchmark":
            last_benchmark = results

        timestamp = date_of(results).strftime("%Y%m%d-%H%M%S")
        runs_at[timestamp] += 1
        url_id = timestamp if runs_at[timestamp] == 1 else f"{timestamp}-{runs_at[timestamp]}"

        runs.append(Run(number=len(runs) + 1, results=results, kind=kind, url_id=url_id))
    return runs


def current_runs(runs: Sequence[Run]) -> list[Run]:
    """Return the runs of a device that are up to date, with its main run first.

    The *main run* is the newest run of the most preferred kind. The newest run of each other kind follows, unless it
    is older than the main run and so is superseded by it.
    """
    newest_of_kind = {run.kind: run for run in runs}
    newest = [newest_of_kind[kind] for kind in KINDS if kind in newest_of_kind]
    if not newest:
        return []
    main = newest[0]
    return [run for run in newest if run.number >= main.number or run.kind in NEVER_SUPERSEDED]


def _kind_of(results: Results, last_benchmark: Results | None) -> Kind:
    """Infer the kind of a run from its rows and notes. The file format has no field for it."""
    standalone = results.rows[0].standalone
    if standalone is not None:
        return standalone.benchmark
    if any("Sampled " in note and " batches of " in note for note in results.notes):
        return "demo"
    if any(note.startswith("A quick run") for note in results.notes):
        return "quick run"

    variants = {variant for row in rows_in(results, "workload") for variant in row.timings}
    if len(variants) > 1 and TORCH not in variants:
        return "peer run"
    if last_benchmark is not None and _is_partial(results, last_benchmark):
        return "partial run"
    return "benchmark"


def _is_partial(results: Results, benchmark: Results) -> bool:
    """Whether a run did much less work than an earlier benchmark: smaller workloads, or fewer of them."""
    rows = rows_in(results, "workload")
    benchmark_rows = rows_in(benchmark, "workload")
    scales = {row.name: row.scale for row in rows}

    shrunk = [row for row in benchmark_rows if row.name in scales and scales[row.name] < row.scale]
    if len(shrunk) > len(benchmark_rows) / 2:
        return True

    # A run of the whole catalogue is complete, even if the earlier benchmark also timed a user's own ops.
    has_whole_catalogue = all(workload.name in scales for workload in WORKLOADS)
    if has_whole_catalogue or len(rows) >= len(benchmark_rows):
        return False

    missing_rows = [row for row in benchmark_rows if row.name not in scales]
    missing_ops = {row.op for row in benchmark_rows} - {row.op for row in rows}
    return len(missing_rows) > _MAX_RETIRED_SHARE * len(benchmark_rows) or bool(missing_ops)
