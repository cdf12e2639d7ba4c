"""The lines in which a collection reports its tests and its times."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tkernels.perf.collect.outcomes import Outcome
from tkernels.perf.dashboard.figures import over_memory_time, time_us
from tkernels.perf.history.runs import rows_in
from tkernels.perf.reading import read_results
from tkernels.perf.results import DEFAULT, TUNED, Results
from tkernels.perf.units import duration, factor

_STATES = {"passed": "passed", "failed": "FAILED", "skipped": "skipped", "started": "cut off", "selected": "not run"}


def tally(tests: Sequence[Outcome]) -> str:
    counts: Counter[str] = Counter(test.state for test in tests)
    return ", ".join(f"{counts[state]} {word}" for state, word in _STATES.items() if counts[state]) or "none ran"


def cause_of(failure: Outcome) -> str:
    """The first line of the exception, which pytest marks with an E, or else of the report."""
    lines = [line for line in failure.detail.splitlines() if not line.startswith("[gw")] or [""]  # xdist's heading.
    return next((line[1:] for line in lines if line.startswith("E ")), lines[0]).strip()[:300]


def best_results(folder: Path) -> Results | None:
    """The tuned rows, and the untuned ones of the workloads that the tuned benchmark has not reached."""
    runs = [read_results(path) for path in (folder / "default.json", folder / "tuned.json") if path.exists()]
    if not runs:
        return None
    runs[-1].rows = sorted({row.name: row for run in runs for row in run.rows}.values(), key=lambda row: row.op)
    return runs[-1]


def times_and_goals(run: Results) -> list[str]:
    """A table of each workload's speed-up beside its goal, and its time beside its bound on paper if it has one."""
    rows = [row for row in rows_in(run, "workload") if row.failure is None]
    table = [["workload", "over torch", "goal", "waits", "default", "(multiple)", "tuned", "(multiple)", "on paper"]]
    for row in rows:
        cells = [row.name, *(factor(ratio) if ratio else "-" for ratio in (row.speedup, row.target))]
        cells.append("yes" if row.waits else "-")
        for variant in (DEFAULT, TUNED):
            us, multiple = time_us(row, variant), over_memory_time(row, variant, run)
            cells += [duration(us) if us else "-", f"{multiple:.2f}" if multiple else "-"]
        bound = row.bound
        table.append([*cells, f"{bound.ratio:.2f} [{bound.lenient_ratio:.2f}] {bound.limit}" if bound else "-"])
    columns = [column for column in zip(*table, strict=True) if {*column[1:]} != {"-"}]
    widths = [max(map(len, column)) for column in columns]
    legend = [
        f"Measured on {run.device}{'' if run.is_gpu else ', where no kernel is timed'}. The goals are for an H100.",
        "Where a rival waits for the GPU, times are wall times. A multiple is over the time to copy as many bytes.",
    ]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*columns, strict=True)]
    return legend + lines if rows else []
