"""The search by itself, for any cost that a function can measure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tkernels.autotune.searching.proposals import Proposer
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.core.space import Config, Point, Space, config_at


@dataclass(frozen=True)
class SearchResult:
    """The cheapest config, its cost, and every trial in the order made."""

    best: Config
    cost: float
    trials: list[TrialSummary]


def check_budget(budget: int) -> None:
    if not isinstance(budget, int) or budget < 1:
        raise ValueError(f"the budget must be a whole number of configs from 1 up, not {budget!r}")


def search(
    space: Space, measure: Callable[[Config], float], *, budget: int, seed: int = 0, first: Sequence[Config] = ()
) -> SearchResult:
    """Find the config for which `measure` is least, calling it on at most `budget` distinct legal configs.

    The legal configs in `first` are tried first. One for which `measure` raises, or gives no finite number, has failed.
    If all fail, so does the search, with a RuntimeError.
    """
    check_budget(budget)
    proposer = Proposer(space, budget, seed, first)
    costs: dict[Point, float | None] = {}
    trials = []
    while len(costs) < budget and (point := proposer.propose(costs)) is not None:
        trials.append(_try(measure, config_at(space, point)))
        costs[point] = trials[-1].cost
    best = min(trials, key=lambda trial: math.inf if trial.cost is None else trial.cost)
    if best.cost is None:
        raise RuntimeError(f"all {len(trials)} configs failed; the first, {best.config}, with {best.failure}")
    return SearchResult(best.config, best.cost, trials)


def _try(measure: Callable[[Config], float], config: Config) -> TrialSummary:
    try:
        cost = float(measure(dict(config)))
    except Exception as error:
        return TrialSummary(config=config, failure=f"{type(error).__name__}: {error}")
    if not math.isfinite(cost):
        return TrialSummary(config=config, failure=f"a cost of {cost}")
    return TrialSummary(config=config, cost=cost)
