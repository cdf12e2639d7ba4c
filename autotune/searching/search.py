"""`tkernels.autotune.search`: the search by itself, for any cost that a function can measure. It stores nothing."""

import math
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tkernels.autotune.searching.proposals import EarlierStudy, Proposer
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

    The legal configs in `first` are tried first. A config has failed if `measure` raises, or gives no finite number.
    If all the configs fail, the search raises a RuntimeError.

    `earlier` holds results for the same kernel at other sizes or on other GPUs, on any scale and from any space. They
    guide the search, and never count as measured here.
    """
    import optuna

    from tkernels.autotune.searching.sampler import ConfigSampler, quiet_optuna

    check_budget(budget)
    proposer = Proposer(space, budget, seed, first)
    proposer.learn_from(_as_earlier(earlier))

    costs: dict[Point, float | None] = {}
    busy: list[Point] = []  # This stays empty, since no other process shares the search.
    sampler = ConfigSampler(proposer, progress=lambda: (costs, busy))
    with quiet_optuna():
        study = optuna.create_study(sampler=sampler)

    trials = []
    for _ in range(min(budget, proposer.size)):
        optuna_trial = study.ask()
        point = sampler.suggest(optuna_trial)
        trial = _run_trial(measure, config_at(space, point))
        trials.append(trial)
        costs[point] = trial.cost
        if trial.cost is None:
            study.tell(optuna_trial, state=optuna.trial.TrialState.FAIL)
        else:
            study.tell(optuna_trial, trial.cost)

    best = min(trials, key=lambda trial: math.inf if trial.cost is None else trial.cost)
    if best.cost is None:
        raise RuntimeError(f"all {len(trials)} configs failed; the first, {best.config}, with {best.failure}")
    return SearchResult(best.config, best.cost, trials)


def _as_earlier(results: Iterable[SearchResult]) -> list[EarlierStudy]:
    try:
        return [EarlierStudy(result.trials) for result in results]
    except (TypeError, AttributeError):
        raise TypeError(f"earlier must list results of `search`, and is {reprlib.repr(results)}") from None


def _run_trial(measure: Callable[[Config], float], config: Config) -> TrialSummary:
    try:
        cost = float(measure(dict(config)))  # It gets a copy, which it may change.
    except Exception as error:
        return TrialSummary(config=config, failure=f"{type(error).__name__}: {error}")
    if not math.isfinite(cost):
        return TrialSummary(config=config, failure=f"a cost of {cost}")
    return TrialSummary(config=config, cost=cost)
