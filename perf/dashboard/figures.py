"""The figures that the page derives from runs. Only workloads that passed their check count towards a mean."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tkernels.autotune.storing.summary import StudySummary
from tkernels.core.measuring.noise import Clock, Speedup, Time
from tkernels.perf.history.clocks import time_of
from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Results, Row


def clock_of(run: Results) -> Clock:
    """That of the run's speed-ups."""
    return "device" if run.is_gpu else "wall"


def time_us(row: Row, variant: str, clock: Clock = "device") -> float | None:
    time = time_of(row, variant, clock)
    return time.us if time else None


def speedup(row: Row, clock: Clock, of: str = AUTO, over: str = TORCH) -> Speedup | None:
    clock = "wall" if row.waits else clock
    ours, theirs = time_of(row, of, clock), time_of(row, over, clock)
    return Speedup.of(ours, theirs, clock) if ours and theirs else None


def peers_in(rows: Iterable[Row]) -> list[str]:
    """The rivals other than torch eager."""
    return sorted({name for row in rows for name in row.timings} - {AUTO, DEFAULT, TUNED, TORCH})


def best_peer(row: Row) -> str | None:
    timed = peers_in([row]) if time_us(row, AUTO) else []
    return min(timed, key=lambda name: row.timings[name].device_us, default=None)


def rival_of(row: Row) -> str:
    """Torch, or else the best peer."""
    return TORCH if TORCH in row.timings else best_peer(row) or TORCH


def speedups(rows: Iterable[Row], clock: Clock) -> list[Speedup]:
    return [found for row in rows if (found := speedup(row, clock, over=rival_of(row)))]


def lost_to_peers(rows: Iterable[Row], clock: Clock) -> list[Row]:
    over_peers = ((row, speedup(row, clock, over=peer)) for row in rows if (peer := best_peer(row)))
    return [row for row, found in over_peers if found and found.verdict == "loss"]


def tuning_gains(rows: Iterable[Row], clock: Clock) -> list[tuple[Row, Speedup]]:
    """The largest first."""
    gains = [(row, gain) for row in rows if (gain := speedup(row, clock, TUNED, DEFAULT))]
    return sorted(gains, key=lambda pair: -pair[1].value)


def study_gain(study: StudySummary) -> Speedup | None:
    """A study keeps no spreads, so only the least noise counts."""
    best, default = study.best_cost, study.default_cost
    return Speedup.of(Time(best), Time(default), "device") if best and default else None


def gb_per_s(row: Row, variant: str = AUTO) -> float | None:
    us = time_us(row, variant)
    return row.bytes_moved / us / 1000 if us and row.bytes_moved else None


def over_memory_time(row: Row, variant: str, run: Results) -> float | None:
    """A measured time in the unit of a bound on paper: as a multiple of the time to copy the row's bytes."""
    rate = gb_per_s(row, variant)
    return run.copy_gb_per_s / rate if rate and run.copy_gb_per_s else None


def _grouped(rows: Iterable[Row], name_of: Callable[[Row], str]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[name_of(row)].append(row)
    return dict(grouped)


def by_op(rows: Iterable[Row]) -> dict[str, list[Row]]:
    return _grouped(rows, lambda row: row.op)


def by_series(sweeps: Iterable[Row]) -> dict[str, list[Row]]:
    """An op may have several sweeps, told apart by their names up to the comma."""
    return _grouped(sweeps, lambda row: row.name.partition(", ")[0] if ", " in row.name else row.op)


@dataclass(frozen=True)
class Score:
    """The geometric mean of some workloads' speed-ups, and how many are a `win`, a `tie` and a `loss`."""

    mean: Speedup
    verdicts: Counter[str]


def score(rows: Iterable[Row], clock: Clock, over: str = TORCH) -> Score | None:
    ratios = [ratio for row in rows if row.group == "workload" and (ratio := speedup(row, clock, over=over))]
    return Score(Speedup.mean(ratios), Counter(ratio.verdict for ratio in ratios)) if ratios else None


def scores_by_op(run: Results) -> dict[str, Score]:
    """The best first."""
    scores = [(op, found) for op, rows in by_op(run.rows).items() if (found := score(rows, clock_of(run)))]
    return dict(sorted(scores, key=lambda item: -item[1].mean.value))


def overtakes_from(sweep: Sequence[Row], clock: Clock) -> Row | None:
    """The smallest size from which the kernels beat torch at every larger one."""
    first = None
    for row in sorted(sweep, key=lambda row: -row.bytes_moved):
        ratio = speedup(row, clock, of=TUNED) or speedup(row, clock, of=DEFAULT)
        if ratio is None or ratio.verdict != "win":
            break
        first = row
    return first


def ranks(study: StudySummary) -> list[int | None]:
    """Each trial's place, from 1 for the cheapest. It is all that an estimated cost may tell."""
    places: dict[float | None, int] = {}
    for place, cost in enumerate(sorted(trial.cost for trial in study.trials if trial.cost is not None), start=1):
        places.setdefault(cost, place)
    return [places.get(trial.cost) for trial in study.trials]


class RatioAxis:
    """A logarithmic axis through 1, on which halving the speed is as long a bar as doubling it."""

    def __init__(self, ratios: Iterable[float]) -> None:
        doublings = [math.log2(ratio) for ratio in ratios]
        self._low, self._high = min([-1, *doublings]), max([1, *doublings])

    def percent(self, ratio: float) -> float:
        return round(100 * (math.log2(ratio) - self._low) / (self._high - self._low), 2)

    @property
    def ticks(self) -> list[float]:
        powers = range(math.ceil(self._low), math.floor(self._high) + 1)
        step = math.ceil(len(powers) / 7)
        return [2.0**power for power in powers if power % step == 0]
