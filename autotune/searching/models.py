"""The models that predict how good an untried config is.

`FreshModel` learns from this search's trials alone. `TransferModel` also draws on earlier studies of the kernel, each
of which has a `StudyModel`. `chance_to_pass` predicts which configs fail.

Costs of different studies are on different scales, so the models work with two ratios:

- A config's *speed* is the least cost of its study divided by its own, so the best has 1 and a failure has 0.
- Its *merit* is its speed squared, which spreads the good configs further apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkernels.autotune.searching.gaussian_process import Array, GaussianProcess, Rows

# A fit takes cubic time, so a long study is thinned out to about this many trials.
_LARGEST_FIT = 200
# The steps of each fit. A running search refits after every trial, and an earlier study is fitted only once.
_STEPS_FOR_A_TRIAL = 4
_STEPS_FOR_A_STUDY = 12
# A study with no more trials than this is taken for a table entry. That lists only the fastest configs, which say
# little about the rest.
_MOST_TRIALS_OF_AN_ENTRY = 10
_ROWS_AT_ONCE = 512
# Speeds with a larger skewness than this are modelled by their logarithms.
_MOST_SKEW = 1.5
# Merits run from 0 to 1, but the Gaussian process expects a spread of about 1.
_MERIT_SCALE = 3.0
# Prior standard deviations: of how closely this search follows the earlier studies' mean, and of how closely it follows
# each study's deviation from that mean.
_DOUBT_OF_MEAN = 3.0
_DOUBT_OF_DEVIATIONS = 3.0
# If the correlation of the trials with the earlier studies lies in this range, those studies are of no use.
_NO_CORRELATION = (-0.4, 0.2)
# Prior standard deviations of the log odds that a config passes: in the midst of the trials, and of its change along a
# feature. The second is large, since a limit such as that on shared memory is sharp.
_DOUBT_OF_ODDS = 3.0
_DOUBT_OF_SLOPES = 8.0
_NEWTON_STEPS = 8


def speeds_of(costs: Sequence[float | None]) -> Array:
    """Turn costs into speeds. Slow configs then all lie near 0, so a model spends no effort on telling them apart."""
    values = np.array([np.inf if cost is None else cost for cost in costs], dtype=np.float64)
    least = values.min()
    if least <= 0:
        # These costs are not times, and only their differences mean anything. Shift them above zero.
        typical_gap = np.median(values[values < np.inf]) - least
        values += (typical_gap or 1) - least
    return np.asarray(values.min() / values)


def chance_to_pass(tried: Array, has_passed: NDArray[np.bool_], untried: Array) -> Array:
    """Predict whether each untried config will pass, by a logistic regression on the features.

    A config mostly fails because the product of some of its sizes is too large. Sizes are listed by doublings, so such
    a limit is close to a plane among the features, and a few failures rule out all that lies beyond it.
    """
    if has_passed.all():
        return np.ones(len(untried))

    centre = tried.mean(axis=0)
    x = np.column_stack([np.ones(len(tried)), tried - centre])
    precisions = np.r_[_DOUBT_OF_ODDS, np.full(len(centre), _DOUBT_OF_SLOPES)] ** -2
    weights = np.zeros(len(precisions))
    for _ in range(_NEWTON_STEPS):
        chances = _logistic(x @ weights)
        gradient = x.T @ (has_passed - chances) - precisions * weights
        curvature = (x.T * chances * (1 - chances)) @ x + np.diag(precisions)
        weights += np.linalg.solve(curvature, gradient)
    return _logistic(weights[0] + (untried - centre) @ weights[1:])


def _logistic(log_odds: Array) -> Array:
    return np.asarray((1 + np.tanh(log_odds / 2)) / 2)


class FreshModel:
    """Learns from the trials of this search alone. It models speed and rank in equal parts."""

    def __init__(self, feature_count: int) -> None:
        self._process = GaussianProcess(np.zeros(feature_count))

    def promise(self, tried: Array, speeds: Array, untried: Array) -> Array:
        """Return the expected improvement of each untried config. `tried` and `untried` hold features."""
        speeds = np.maximum(speeds, speeds[speeds > 0].min())  # A failure counts as the slowest config.

        # Where a few speeds dwarf the rest, only their logarithms show in which direction the rest improve.
        skewness = np.mean(_standardized(speeds) ** 3)
        evened = np.log(speeds) if skewness > _MOST_SKEW else speeds
        ranks = np.searchsorted(np.sort(speeds), speeds).astype(np.float64)
        y = _standardized(_standardized(evened) + _standardized(ranks))

        fitted = _trials_to_fit(speeds)
        self._process.fit(_with_constant_basis(tried[fitted]), y[fitted], _STEPS_FOR_A_TRIAL)
        return self._process.expected_improvement(_with_constant_basis(untried), to_beat=y.max())


class StudyModel:
    """Predicts the merit that any config would have had in one earlier study."""

    def __init__(self, x: Array, speeds: Array) -> None:
        is_entry = len(speeds) <= _MOST_TRIALS_OF_AN_ENTRY
        fitted = _trials_to_fit(speeds)
        merits = speeds[fitted] ** 2

        # Far from all trials, the prediction falls to this floor. It is lower for an entry, which omits slow configs.
        self._floor = float(np.quantile(merits, 0.1))
        if is_entry:
            self._floor /= 2
        self._spread = float(np.sqrt(np.mean((merits - self._floor) ** 2))) or 1.0
        y = (merits - self._floor) / self._spread

        # An entry has too few trials to fit weights to. They stay large, so each trial has a short reach.
        first_log_weight = 1.0 if is_entry else 0.0
        self._process = GaussianProcess(np.full(x.shape[1], first_log_weight))
        self._process.fit(_without_basis(x[fitted]), y, steps=0 if is_entry else _STEPS_FOR_A_STUDY)
        self.log_weights = self._process.log_weights

    def merits(self, x: Array) -> Array:
        batches = np.array_split(x, len(x) // _ROWS_AT_ONCE + 1)
        means = np.concatenate([self._process.capped_mean(_without_basis(batch)) for batch in batches])
        return np.maximum(self._floor + self._spread * means, 0)


class KnownConfigs(NamedTuple):
    """What `TransferModel` knows of some configs before they are tried. Each array has a row for each config."""

    x: Array  # The features.
    merits: Array  # The merit in each earlier study.

    def take(self, rows: NDArray[np.intp]) -> "KnownConfigs":
        return KnownConfigs(self.x[rows], self.merits[rows])


class TransferModel:
    """Models this search's merits as a blend of the earlier studies' merits, plus a smooth residual.

    `weights` say how much each study counts at first, and add up to 1. The trials then correct the blend.
    """

    def __init__(self, studies: list[StudyModel], weights: Array) -> None:
        self.studies = studies
        self._weights = weights
        # The features that mattered in the earlier studies are likely to matter here.
        self._process = GaussianProcess(weights @ np.array([study.log_weights for study in studies]))

    def is_informative(self, merits: Array, speeds: Array) -> bool:
        """Whether the trials correlate with the earlier studies. A strong negative correlation is as useful."""
        if len(speeds) < 3:  # It is too early to tell.
            return True
        correlation = np.mean(_standardized(merits @ self._weights) * _standardized(speeds**2))
        low, high = _NO_CORRELATION
        return not low < correlation < high

    def promise(self, tried: KnownConfigs, speeds: Array, untried: KnownConfigs, goal: float) -> Array:
        """Return each untried config's expected improvement on a merit of `goal`. The best so far has a merit of 1."""
        fitted = _trials_to_fit(speeds)
        tried = tried.take(fitted)
        predicted = tried.merits @ self._weights
        centre = float(np.mean(predicted))

        residuals = speeds[fitted] ** 2 - predicted
        y = _MERIT_SCALE * (residuals - residuals.mean())
        self._process.fit(self._rows(tried, centre), y, _STEPS_FOR_A_TRIAL)

        to_beat = _MERIT_SCALE * (goal - residuals.mean() - untried.merits @ self._weights)
        return self._process.expected_improvement(self._rows(untried, centre), to_beat)

    def _rows(self, configs: KnownConfigs, centre: float) -> Rows:
        """The linear kernel gets the earlier studies' mean and their deviations, and so can learn another blend."""
        mean = configs.merits @ self._weights
        deviations = (configs.merits - mean[:, None]) * np.sqrt(self._weights)
        constant = np.ones(len(configs.x))
        basis = np.column_stack([constant, _DOUBT_OF_MEAN * (mean - centre), _DOUBT_OF_DEVIATIONS * deviations])
        return Rows(configs.x, basis, scale=0.5 + mean)  # Fast configs differ the most between GPUs.


def _standardized(values: Array) -> Array:
    return np.asarray((values - values.mean()) / (values.std() or 1))


def _trials_to_fit(speeds: Array) -> NDArray[np.intp]:
    """The positions of the fastest trials, and of an even sample of the rest."""
    fastest_first = np.argsort(-speeds, kind="stable")
    half = _LARGEST_FIT // 2
    stride = max(len(speeds) // half, 1)
    return np.concatenate([fastest_first[:half], fastest_first[half::stride]])


def _with_constant_basis(x: Array) -> Rows:
    return Rows(x, basis=np.ones((len(x), 1)), scale=np.ones(len(x)))


def _without_basis(x: Array) -> Rows:
    return Rows(x, basis=np.empty((len(x), 0)), scale=np.ones(len(x)))
