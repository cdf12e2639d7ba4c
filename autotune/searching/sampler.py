"""Wraps a `Proposer` as an Optuna sampler. Optuna's own samplers keep suggesting illegal or measured configs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from tkernels.autotune.searching.proposals import Costs, Proposer
from tkernels.core.space import ABSENT, Config, Point, config_at


class ConfigSampler(optuna.samplers.BaseSampler):
    """Samples a whole config at once, which Optuna calls relative sampling.

    `progress` returns the costs so far, and the points that are being tried. The sampler cannot read those from the
    Optuna study, because they may include trials that were inherited from other studies.
    """

    def __init__(self, proposer: Proposer, progress: Callable[[], tuple[Costs, Collection[Point]]]) -> None:
        self._proposer = proposer
        self._progress = progress
        self._choices: dict[str, list[Any]] = {}
        for name, values in proposer.space.choices.items():
            self._choices[name] = [_storable(value) for value in values if value is not ABSENT]

    def suggest(self, trial: optuna.Trial) -> Point:
        """Propose a config, store it as the trial's parameters, and return its point."""
        for name in trial.relative_params:  # Reading this makes Optuna call `sample_relative`.
            trial.suggest_categorical(name, self._choices[name])
        return self._point

    # Optuna's interface

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {name: CategoricalDistribution(values) for name, values in self._choices.items()}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Config:
        costs, busy = self._progress()
        self._point = self._proposer.propose(costs, busy)
        config = config_at(self._proposer.space, self._point)
        return {name: _storable(value) for name, value in config.items()}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is no parameter of the config that was sampled")


def _storable(value: object) -> Any:
    """Optuna can store only plain values, so any other is stored as text."""
    return value if value is None or isinstance(value, (int, float, str)) else repr(value)


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Silence Optuna's log inside the block, and then restore the level that the program had set."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
