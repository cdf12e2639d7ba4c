"""Results files in order, device by device. A demo, a quick run or a part never takes the benchmark's place."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, get_args

from tkernels.perf.results import STANDALONE_NAMES, TORCH, Results, Row, StandaloneName
from tkernels.perf.workloads.catalogue import WORKLOADS

# The best first. A peer run times other libraries and not torch, as `bench --pyg-lib` does.
# Each standalone benchmark is a kind of its own, so that its runs are compared only with one another.
Kind = Literal["benchmark", "partial run", "quick run", "peer run", "demo", StandaloneName]
# A newer run of the main benchmark does not make these out of date, because they time other work.
NEVER_SUPERSEDED = ("peer run", *STANDALONE_NAMES)
KINDS: tuple[Kind, ...] = get_args(Kind)

# A run that lacks more than this share of the last benchmark's workloads did not merely retire a few.
_MOST_RETIRED = 0.1


@dataclass(frozen=True, eq=False)
class Run:
    """One of a device's results files, numbered from its oldest."""

    number: int
    results: Results
    kind: Kind
    # Names the run in the page's address, and stays the same when the page is written again with more files.
    address: str

    @property
    def label(self) -> str:
        details = [self.results.commit, None if self.kind == "benchmark" else self.kind]
        return f"run {self.number}" + (f" ({', '.join(filter(None, details))})" if any(details) else "")

    def is_like(self, other: "Run") -> bool:
        return self.kind == other.kind or {self.kind, other.kind} == {"benchmark", "partial run"}


def date_of(results: Results) -> datetime:
    return datetime.fromisoformat(results.date)


def rows_in(results: Results, group: str) -> list[Row]:
    return [row for row in results.rows if row.group == group]


def by_device(files: Iterable[Results]) -> list[list[Results]]:
    """Each device's files, the oldest first. A file that is given twice counts once."""
    grouped: dict[tuple[bool, str], list[Results]] = defaultdict(list)
    for results in sorted(files, key=date_of):
        if results not in grouped[results.is_gpu, results.device]:
            grouped[results.is_gpu, results.device].append(results)
    return list(grouped.values())


def _is_part_of(results: Results, benchmark: Results) -> bool:
    ours, theirs = rows_in(results, "workload"), rows_in(benchmark, "workload")
    scales = {row.name: row.scale for row in ours}
    shrunk = sum(scales.get(row.name, row.scale) < row.scale for row in theirs)
    missing = sum(row.name not in scales for row in theirs)
    lacks_much = missing > _MOST_RETIRED * len(theirs) or bool({row.op for row in theirs} - {row.op for row in ours})
    # The earlier run may also have timed a user's own ops.
    is_whole = all(workload.name in scales for workload in WORKLOADS)
    return (len(ours) < len(theirs) and lacks_much and not is_whole) or shrunk > len(theirs) / 2


def _kind_of(results: Results, last_benchmark: Results | None) -> Kind:
    """The format has no field for it, but the demo and a quick run each leave a note."""
    if (standalone := results.rows[0].standalone) is not None:
        return standalone.benchmark
    if any("Sampled " in note and " batches of " in note for note in results.notes):
        return "demo"
    if any(note.startswith("A quick run") for note in results.notes):
        return "quick run"
    timed = {variant for row in rows_in(results, "workload") for variant in row.timings}
    if len(timed) > 1 and TORCH not in timed:
        return "peer run"
    return "partial run" if last_benchmark and _is_part_of(results, last_benchmark) else "benchmark"


def numbered(files: Iterable[Results]) -> list[Run]:
    """The runs among one device's files. A file may also hold studies alone."""
    runs: list[Run] = []
    last_benchmark = None
    seen: Counter[str] = Counter()
    for results in (each for each in files if each.rows):
        kind = _kind_of(results, last_benchmark)
        last_benchmark = results if kind == "benchmark" else last_benchmark
        moment = date_of(results).strftime("%Y%m%d-%H%M%S")
        seen[moment] += 1
        runs.append(Run(len(runs) + 1, results, kind, moment if seen[moment] == 1 else f"{moment}-{seen[moment]}"))
    return runs


def current(runs: Sequence[Run]) -> list[Run]:
    """The newest run of the best kind, then the newest of each other kind, unless that run has superseded it."""
    newest = sorted({run.kind: run for run in runs}.values(), key=lambda run: KINDS.index(run.kind))
    return [run for run in newest if run.number >= newest[0].number or run.kind in NEVER_SUPERSEDED]
