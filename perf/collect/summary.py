"""Sums up a collection's checks and times as lines of text."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tkernels.perf.collect.outcomes import CheckOutcome
from tkernels.perf.dashboard.figures import over_memory_time, time_us
from tkernels.perf.history.runs import rows_in
from tkernels.perf.reading import read_results
from tkernels.perf.results import DEFAULT, TUNED, Results, Row
from tkernels.perf.units import duration, factor

_STATE_WORDS = {
    "passed": "passed",
    "failed": "FAILED",
    "skipped": "skipped",
    "started": "cut off",
    "selected": "not run",
}
_LONGEST_CAUSE = 300
_HEADINGS = ("workload", "over torch", "goal", "waits", "default", "(multiple)", "tuned", "(multiple)", "on paper")
_EMPTY = "-"


def tally(checks: Sequence[CheckOutcome]) -> str:
    """Count the checks in each state, as in "3 passed, 1 FAILED"."""
    counts: Counter[str] = Counter(check.state for check in checks)
    parts = [f"{counts[state]} {word}" for state, word in _STATE_WORDS.items() if counts[state]]
    return ", ".join(parts) or "none ran"


def cause_of(failure: CheckOutcome) -> str:
    """Return the first line of the exception, which pytest marks with an E, or else the first line of the report."""
    lines = [line for line in failure.detail.splitlines() if not line.startswith("[gw")]  # That is xdist's heading.
    exception_lines = [line.removeprefix("E") for line in lines if line.startswith("E ")]
    candidates = exception_lines + lines
    return candidates[0].strip()[:_LONGEST_CAUSE] if candidates else ""


def best_results(folder: Path) -> Results | None:
    """Merge a collection's two benchmarks. A workload keeps its untuned row until the tuned benchmark reaches it."""
    runs = [read_results(path) for path in (folder / "default.json", folder / "tuned.json") if path.exists()]
    if not runs:
        return None
    newest_rows = {row.name: row for run in runs for row in run.rows}
    merged = runs[-1]
    merged.rows = sorted(newest_rows.values(), key=lambda row: row.op)
    return merged


def times_and_goals(run: Results) -> list[str]:
    """Return a table of each workload's speed-up beside its goal, and its times beside its bound on paper."""
    rows = [row for row in rows_in(run, "workload") if row.failure is None]
    if not rows:
        return []
    legend = [
        f"Measured on {run.device}{'' if run.is_gpu else ', where no kernel is timed'}. The goals are for an H100.",
        "Where a rival waits for the GPU, times are wall times. A multiple is over the time to copy as many bytes.",
    ]
    return legend + _aligned([_HEADINGS, *(_cells(row, run) for row in rows)])


def _cells(row: Row, run: Results) -> list[str]:
    cells = [
        row.name,
        factor(row.speedup) if row.speedup else _EMPTY,
        factor(row.target) if row.target else _EMPTY,
        "yes" if row.waits else _EMPTY,
    ]
    for variant in (DEFAULT, TUNED):
        us = time_us(row, variant)
        multiple = over_memory_time(row, variant, run)
        cells.append(duration(us) if us else _EMPTY)
        cells.append(f"{multiple:.2f}" if multiple else _EMPTY)
    bound = row.bound
    cells.append(f"{bound.ratio:.2f} [{bound.lenient_ratio:.2f}] {bound.limit}" if bound else _EMPTY)
    return cells


def _aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Pad the cells into columns, and leave out the columns that are empty below their heading."""
    columns = []
    for column in zip(*table, strict=True):
        if any(cell != _EMPTY for cell in column[1:]):
            width = max(map(len, column))
            columns.append([cell.ljust(width) for cell in column])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
