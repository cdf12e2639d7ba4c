"""Tells how much of a change in a time is due to the machine, from torch's times, which no change of ours affects."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median, median_low
from typing import NamedTuple

from tkernels.core.measuring.noise import LEAST_SHARE, Clock
from tkernels.perf.history.clocks import TimedWork, time_of, work_of
from tkernels.perf.results import AUTO, TORCH, Results, Row

# With fewer rows in common, a change cannot be put down to the machine.
_FEWEST_ROWS = 5
# A program's call counts as the same while its bytes differ by less than this share.
_SAME_SIZE = 0.05

_FEWEST_CHANGES_FOR_SCATTER = 8
# The median absolute deviation of the difference of two normal numbers, in standard deviations of one.
DEVIATION_OF_A_DIFFERENCE = 0.954
# A change must exceed this many standard deviations of the scatter between runs, because a run has many rows.
_DEVIATIONS = 5.5
# However much the runs scatter, a change of this share counts.
_MOST_SCATTER_NOISE = 0.25


@dataclass
class Slowness:
    """The factors by which the machine was slower in one run than in the first."""

    throughout: float = 1.0
    # A recorded program's calls have factors of their own, by their names.
    by_row: dict[str, float] = field(default_factory=dict)

    def of(self, row: Row) -> float:
        return self.by_row.get(row.name, self.throughout)


class _Times(NamedTuple):
    ours: float
    torchs: float
    bytes_moved: int

    def has_size_of(self, other: "_Times") -> bool:
        return math.isclose(self.bytes_moved, other.bytes_moved, rel_tol=_SAME_SIZE)


def slowness_by_run(runs: Sequence[Results], clock: Clock) -> list[Slowness]:
    """A factor is 1 unless torch's time and ours have both moved, and in the same direction.

    One call's time can also depend on the process, as on where its memory lies. In a recorded program that would be
    blamed on its authors, so there each row is corrected by its own time of torch's.
    """
    # The times at the machine's first speed. Another version of torch has times of its own.
    first_times: dict[tuple[TimedWork, str | None], _Times] = {}
    all_slowness = []
    for results in runs:
        torch_version = results.versions.get("torch")
        times = {(work_of(row), torch_version): each for row in results.rows if (each := _times_of(row, clock))}
        ratios = {}
        for work, now in times.items():
            candidates = [work] if work in first_times else []
            if results.kind == "program" and not candidates:  # A call may have just crossed into the next key.
                candidates = [gone for gone in first_times if gone not in times and gone[0].op == work[0].op]
            first = next((first_times[each] for each in candidates if first_times[each].has_size_of(now)), None)
            if first is not None:
                ratios[work[0].name] = (now.ours / first.ours, now.torchs / first.torchs)
            else:
                first_times.pop(work, None)

        slowness = Slowness()
        if len(ratios) >= _FEWEST_ROWS:
            slowness.throughout = _common_factor(*map(median, zip(*ratios.values(), strict=True)), clock=clock)
        if results.kind == "program":
            slowness.by_row = {name: _common_factor(*pair, clock=clock) for name, pair in ratios.items()}
            slowness.by_row |= _slowness_of_total(results, slowness)
        all_slowness.append(slowness)

        factor = slowness.throughout
        for work, now in times.items():
            first_times.setdefault(work, now._replace(ours=now.ours / factor, torchs=now.torchs / factor))
    return all_slowness


def _times_of(row: Row, clock: Clock) -> _Times | None:
    ours, torchs = time_of(row, AUTO, clock), time_of(row, TORCH, clock)
    if ours is None or torchs is None or row.is_users_op or row.group == "total":
        return None
    return _Times(ours.us, torchs.us, row.bytes_moved)


def _common_factor(ours: float, torchs: float, *, clock: Clock) -> float:
    factor = median([1.0, ours, torchs])
    return factor if abs(factor - 1) > LEAST_SHARE[clock] / 2 else 1.0


def _slowness_of_total(results: Results, slowness: Slowness) -> dict[str, float]:
    calls = [(row.cost_us(), slowness.of(row)) for row in results.rows if row.group == "workload"]
    corrected = sum(cost / factor for cost, factor in calls)
    totals = [row.name for row in results.rows if row.group == "total" and corrected]
    return {name: sum(cost for cost, _ in calls) / corrected for name in totals}


def describe_slowness(factor: float, *, run: str, first_run: str) -> str:
    change = f"{factor - 1:.0%} slower" if factor > 1 else f"{1 / factor - 1:.0%} faster"
    return (
        f"The machine was {change} in {run} than in {first_run}: torch's times moved with ours throughout. "
        "That much is not counted as a change."
    )


# The scatter between runs, which the spread within one run misses


def usual_scatter(steps: Iterable[Sequence[float]]) -> float:
    """The standard deviation of a row's time from run to run, as a share of it, or 0 if too little is known.

    Each of `steps` holds every row's ratio of one run's time to the time before. What they share is no scatter.
    """
    deviations = []
    for ratios in steps:
        if len(ratios) >= _FEWEST_ROWS:
            typical = median(ratios)
            deviations += [abs(math.log(ratio / typical)) for ratio in ratios]
    if len(deviations) < _FEWEST_CHANGES_FOR_SCATTER:
        return 0.0
    return median_low(deviations) / DEVIATION_OF_A_DIFFERENCE


def noise_of_scatter(scatter: float) -> float:
    """The share of a time that counts as noise."""
    return min(_DEVIATIONS * scatter, _MOST_SCATTER_NOISE)
