"""Tells how fast the machine was in each run, from torch's times, which no change to tkernels affects."""

from collections.abc import Sequence
from statistics import median

from tkernels.core.measuring.noise import LEAST_SHARE, Clock
from tkernels.perf.history.clocks import TimedWork, time_of, work_of
from tkernels.perf.results import AUTO, TORCH, Results

# With fewer rows in common, a change cannot be put down to the machine.
_FEWEST_ROWS = 5


def slowness_by_run(runs: Sequence[Results], clock: Clock) -> list[float]:
    """For each run, the factor by which the whole machine was slower than in the first.

    It is 1 unless the typical time of torch and that of tkernels have both moved, and in the same direction.
    """
    # Our time and torch's, at the machine's first speed. Another version of torch has times of its own.
    first_times: dict[tuple[TimedWork, str | None], tuple[float, float]] = {}
    factors: list[float] = []
    for results in runs:
        times = {}
        for row in results.rows:
            ours, theirs = time_of(row, AUTO, clock), time_of(row, TORCH, clock)
            if ours and theirs:
                times[work_of(row), results.versions.get("torch")] = (ours.us, theirs.us)

        seen_before = times.keys() & first_times.keys()
        factor = 1.0
        if len(seen_before) >= _FEWEST_ROWS:
            our_factor, torchs_factor = (
                median(times[work][side] / first_times[work][side] for work in seen_before) for side in (0, 1)
            )
            factor = median([1.0, our_factor, torchs_factor])
        if abs(factor - 1) <= LEAST_SHARE[clock] / 2:
            factor = 1.0

        factors.append(factor)
        for work, (our_us, torchs_us) in times.items():
            first_times.setdefault(work, (our_us / factor, torchs_us / factor))
    return factors


def describe_slowness(factor: float, *, run: str, first_run: str) -> str:
    change = f"{factor - 1:.0%} slower" if factor > 1 else f"{1 / factor - 1:.0%} faster"
    return (
        f"The machine was {change} in {run} than in {first_run}: torch's times moved with ours throughout. "
        "That much is not counted as a change."
    )
