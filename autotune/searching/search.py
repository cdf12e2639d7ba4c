"""The search by itself, for any cost that a function can measure."""

import math
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tkernels.autotune.searching.proposals import Earlier, Proposer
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
    space: Space,
    measure: Callable[[Config], float],
    *,
    budget: int,
    seed: int = 0,
    first: Sequence[Config] = (),
    earlier: Iterable[SearchResult] = (),
) -> SearchResult:
    """Find the config for which `measure` is least, calling it on at most `budget` distinct legal configs.

    The legal configs in `first` are tried first. One for which `measure` raises, or gives no finite number, has failed.
    If all fail, so does the search, with a RuntimeError.

    `earlier` holds results for the same kernel at other sizes or on other GPUs, on any scale and from any space. They
    guide the search, and never count as measured here.
    """
    import optuna

    from tkernels.autotune.searching.sampler import ConfigSampler, quiet_optuna

    check_budget(budget)
    proposer = Proposer(space, budget, seed, first)
    proposer.learn_from(_as_earlier(earlier))
    costs: dict[Point, float | None] = {}
    sampler = ConfigSampler(proposer, lambda: (costs, ()))
    with quiet_optuna():
        study = optuna.create_study(sampler=sampler)
    trials = []
    for _ in range(min(budget, proposer.size)):
        point = sampler.suggest(asked := study.ask())
        trials.append(_try(measure, config_at(space, point)))
        cost = costs[point] = trials[-1].cost
        study.tell(asked, cost, optuna.trial.TrialState.FAIL if cost is None else None)
    best = min(trials, key=lambda trial: math.inf if trial.cost is None else trial.cost)
    if best.cost is None:
        raise RuntimeError(f"all {len(trials)} configs failed; the first, {best.config}, with {best.failure}")
    return SearchResult(best.config, best.cost, trials)


def _as_earlier(results: Iterable[SearchResult]) -> list[Earlier]:
    try:
        return [Earlier(result.trials) for result in results]
    except (TypeError, AttributeError):
        raise TypeError(f"earlier must list results of `search`, and is {reprlib.repr(results)}") from None


def _try(measure: Callable[[Config], float], config: Config) -> TrialSummary:
    try:
        cost = float(measure(dict(config)))
    except Exception as error:
        return TrialSummary(config=config, failure=f"{type(error).__name__}: {error}")
    if not math.isfinite(cost):
        return TrialSummary(config=config, failure=f"a cost of {cost}")
    return TrialSummary(config=config, cost=cost)
