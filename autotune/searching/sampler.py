"""The proposals as an Optuna sampler. Optuna's own keep suggesting configs that are illegal or already measured."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from tkernels.autotune.searching.proposals import Costs, Proposer
from tkernels.core.space import ABSENT, Config, Point, config_at


class ConfigSampler(optuna.samplers.BaseSampler):
    """`progress` gives the costs so far and the points that are being tried, which may be more than one study's."""

    def __init__(self, proposer: Proposer, progress: Callable[[], tuple[Costs, Collection[Point]]]) -> None:
        self._proposer, self._progress = proposer, progress
        self._choices = {
            name: [_storable(value) for value in values if value is not ABSENT]
            for name, values in proposer.space.choices.items()
        }

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {name: CategoricalDistribution(values) for name, values in self._choices.items()}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Config:
        self._point = self._proposer.propose(*self._progress())
        return {name: _storable(value) for name, value in config_at(self._proposer.space, self._point).items()}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is no parameter of the config that was sampled")

    def suggest(self, trial: optuna.Trial) -> Point:
        """Give the trial its config's parameters."""
        for name in trial.relative_params:
            trial.suggest_categorical(name, self._choices[name])
        return self._point


def _storable(value: object) -> Any:
    return value if value is None or isinstance(value, (int, float, str)) else repr(value)


@contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
