"""Computes the numbers that the page shows: times, speed-ups, means and bandwidths.

A function returns None where a time that it needs is missing. A row that failed has no times, so it counts towards
nothing. `variants.py` explains the terms *variant* and *peer*.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tkernels.autotune.storing.summary import StudySummary
from tkernels.core.measuring.noise import Clock, Speedup
from tkernels.perf.dashboard.variants import peers_in
from tkernels.perf.history.clocks import time_of
from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Results, Row

# Times and speed-ups


def speedup_clock(run: Results) -> Clock:
    """Return the clock from which the run's speed-ups are computed."""
    return "device" if run.is_gpu else "wall"


def time_us(row: Row, variant: str, clock: Clock = "device") -> float | None:
    time = time_of(row, variant, clock)
    return None if time is None else time.us


def speedup(row: Row, clock: Clock, *, of: str = AUTO, over: str = TORCH) -> Speedup | None:
    """Return the speed-up of one variant over another. A row that waits for the GPU is judged in wall time."""
    if row.waits:
        clock = "wall"
    ours = time_of(row, of, clock)
    theirs = time_of(row, over, clock)
    if ours is None or theirs is None:
        return None
    return Speedup.of(ours, theirs, clock)


def best_peer(row: Row) -> str | None:
    """Return the row's fastest peer, provided that tkernels has a time to compare with it."""
    if not time_us(row, AUTO):
        return None
    return min(peers_in([row]), key=lambda peer: row.timings[peer].device_us, default=None)


def rival_of(row: Row) -> str:
    """Return the variant that the row's bar compares tkernels with: torch if it was timed, or else the best peer."""
    if TORCH in row.timings:
        return TORCH
    return best_peer(row) or TORCH


def speedups_over_rivals(rows: Iterable[Row], clock: Clock) -> list[Speedup]:
    speedups = [speedup(row, clock, over=rival_of(row)) for row in rows]
    return [ratio for ratio in speedups if ratio is not None]


def speedup_over_best_peer(row: Row, clock: Clock) -> Speedup | None:
    peer = best_peer(row)
    return speedup(row, clock, over=peer) if peer else None


def lost_to_peers(rows: Iterable[Row], clock: Clock) -> list[Row]:
    """Return the rows in which a peer is faster than tkernels by more than the noise."""
    lost = []
    for row in rows:
        ratio = speedup_over_best_peer(row, clock)
        if ratio is not None and ratio.verdict == "loss":
            lost.append(row)
    return lost


# Means over workloads


@dataclass(frozen=True)
class Score:
    """The geometric mean of some workloads' speed-ups, and how many of them are a "win", a "tie" and a "loss"."""

    mean: Speedup
    verdicts: Counter[str]


def score(rows: Iterable[Row], clock: Clock, *, over: str = TORCH) -> Score | None:
    """Score the workloads among the rows. Other rows, such as sweeps, do not count."""
    speedups = [speedup(row, clock, over=over) for row in rows if row.group == "workload"]
    ratios = [ratio for ratio in speedups if ratio is not None]
    if not ratios:
        return None
    return Score(mean=Speedup.mean(ratios), verdicts=Counter(ratio.verdict for ratio in ratios))


def scores_by_op(run: Results) -> dict[str, Score]:
    """Return each op's score, with the highest mean first."""
    scores = {}
    for op, rows in group_by_op(run.rows).items():
        op_score = score(rows, speedup_clock(run))
        if op_score is not None:
            scores[op] = op_score
    best_first = sorted(scores, key=lambda op: scores[op].mean.value, reverse=True)
    return {op: scores[op] for op in best_first}


def group_by_op(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.op].append(row)
    return dict(groups)


# A recorded program


def costliest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=Row.cost_us, reverse=True)


# Bandwidth


def gb_per_s(row: Row, variant: str = AUTO) -> float | None:
    us = time_us(row, variant)
    if not us or not row.bytes_moved:
        return None
    return row.bytes_moved / us / 1000


def over_memory_time(row: Row, variant: str, run: Results) -> float | None:
    """Return a measured time as a multiple of the time to copy the row's bytes. That is the unit of a `Bound`."""
    bandwidth = gb_per_s(row, variant)
    if not bandwidth or not run.copy_gb_per_s:
        return None
    return run.copy_gb_per_s / bandwidth


# Size sweeps


def group_by_sweep(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """Group rows by the part of their name before the first comma, or by their op if the name has no comma.

    The op alone is not enough, because one op may have several sweeps.
    """
    groups = defaultdict(list)
    for row in rows:
        prefix, comma, _ = row.name.partition(", ")
        groups[prefix if comma else row.op].append(row)
    return dict(groups)


def overtakes_from(sweep: Sequence[Row], clock: Clock) -> Row | None:
    """Return the smallest row such that the kernels beat torch at its size and at every larger size."""
    smallest_win = None
    for row in sorted(sweep, key=lambda row: row.bytes_moved, reverse=True):
        ratio = speedup(row, clock, of=TUNED) or speedup(row, clock, of=DEFAULT)
        if ratio is None or ratio.verdict != "win":
            break
        smallest_win = row
    return smallest_win


# Tuning


class TuningGain(NamedTuple):
    """The speed-up of a row's tuned config over its default config."""

    row: Row
    speedup: Speedup


def tuning_gains(rows: Iterable[Row], clock: Clock) -> list[TuningGain]:
    """Return the gain of each row that timed both configs, with the largest gain first."""
    gains = []
    for row in rows:
        ratio = speedup(row, clock, of=TUNED, over=DEFAULT)
        if ratio is not None:
            gains.append(TuningGain(row, ratio))
    return sorted(gains, key=lambda gain: gain.speedup.value, reverse=True)


def trial_ranks(study: StudySummary) -> list[int | None]:
    """Return each trial's rank by cost, from 1 for the cheapest. Equal costs share a rank, and no cost gives None."""
    costs = sorted(trial.cost for trial in study.trials if trial.cost is not None)
    rank_of_cost: dict[float | None, int] = {}
    for rank, cost in enumerate(costs, start=1):
        rank_of_cost.setdefault(cost, rank)
    return [rank_of_cost.get(trial.cost) for trial in study.trials]
