"""What to expect of an untried config: from this search's trials alone, or from earlier studies too."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tkernels.autotune.searching.gaussian_process import Array, GaussianProcess

_LARGEST_FIT = 200
_STEPS_A_TRIAL, _STEPS_A_STUDY = 4, 12
# A table entry has only its fastest configs, which say little of the rest.
_FEW = 10
_ROWS_AT_ONCE = 512
_MOST_SKEW = 1.5
# Merits run from 0 to 1, and the process expects a spread of about 1.
_GAIN = 3.0
# How unsure it is of how strongly this search follows the earlier studies' mean, and each study's own bent.
_DOUBT_OF_MEAN, _DOUBT_OF_EACH = 3.0, 3.0
_NO_CORRELATION = (-0.4, 0.2)


def speeds_of(costs: Sequence[float | None]) -> Array:
    """The least cost over each, and 0 for a failure. Slow configs hardly differ then, and take up none of the model."""
    values = np.array([np.inf if cost is None else cost for cost in costs], dtype=np.float64)
    if (least := values.min()) <= 0:  # These are no times, and only their differences mean anything.
        values += (np.median(values[values < np.inf]) - least or 1) - least
    return np.asarray(values.min() / values)


def _standard(values: Array) -> Array:
    return np.asarray((values - values.mean()) / (values.std() or 1))


def _fitted_rows(speeds: Array) -> NDArray[np.intp]:
    """The fastest and a spread of the rest, as a fit takes cubic time."""
    order, half = np.argsort(-speeds, kind="stable"), _LARGEST_FIT // 2
    return np.concatenate([order[:half], order[half :: len(order) // half or 1]])


def _plain(x: Array) -> tuple[Array, Array, Array]:
    return x, np.ones((len(x), 1)), np.ones(len(x))


class FreshModel:
    """Models rank and speed in equal parts. A failure counts as the slowest."""

    def __init__(self, features: int) -> None:
        self._process = GaussianProcess(np.zeros(features))

    def promise(self, tried: Array, speeds: Array, untried: Array) -> Array:
        speeds = np.maximum(speeds, speeds[speeds > 0].min())
        # Where a few speeds dwarf the rest, only their logarithms show which way is up.
        even = _standard(np.log(speeds) if np.mean(_standard(speeds) ** 3) > _MOST_SKEW else speeds)
        y = _standard(even + _standard(np.searchsorted(np.sort(speeds), speeds).astype(np.float64)))
        rows = _fitted_rows(speeds)
        self._process.fit(*_plain(tried[rows]), y[rows], _STEPS_A_TRIAL)
        return self._process.expected_improvement(*_plain(untried), y.max())


class StudyModel:
    """An earlier study's merit, its speed squared, for configs that it did not try."""

    def __init__(self, x: Array, speeds: Array) -> None:
        rows, is_entry = _fitted_rows(speeds), len(speeds) <= _FEW
        merits = speeds[rows] ** 2
        self._floor = float(np.quantile(merits, 0.1)) / (2 if is_entry else 1)
        self._spread = float(np.sqrt(np.mean((merits - self._floor) ** 2))) or 1.0
        self._process = GaussianProcess(np.full(x.shape[1], float(is_entry)))
        y = (merits - self._floor) / self._spread
        self._process.fit(*self._rows(x[rows]), y, 0 if is_entry else _STEPS_A_STUDY)
        self.log_weights = self._process.settings[:-2]

    @staticmethod
    def _rows(x: Array) -> tuple[Array, Array, Array]:
        return x, np.empty((len(x), 0)), np.ones(len(x))

    def merits(self, x: Array) -> Array:
        parts = np.array_split(x, len(x) // _ROWS_AT_ONCE + 1)
        means = np.concatenate([self._process.modest_mean(*self._rows(part)) for part in parts])
        return np.maximum(self._floor + self._spread * means, 0)


@dataclass
class TransferModel:
    """Takes this search's merits to be a blend of the earlier studies', which the trials reveal, plus a smooth rest.

    Its methods take `merits` with a row for each config and a column for each study.
    """

    studies: list[StudyModel]
    weights: Array

    def __post_init__(self) -> None:
        # Features that mattered to them are likely to matter here.
        self._process = GaussianProcess(self.weights @ np.array([study.log_weights for study in self.studies]))

    def promise(
        self, tried: Array, merits: Array, speeds: Array, untried: Array, untried_merits: Array, goal: float
    ) -> Array:
        """The expected improvement on a merit of `goal`, where the best so far has 1."""
        rows = _fitted_rows(speeds)
        usual = float(np.mean(merits[rows] @ self.weights))

        def inputs(x: Array, merits: Array) -> tuple[Array, Array, Array]:
            mean = merits @ self.weights
            bents = (merits - mean[:, None]) * np.sqrt(self.weights)
            basis = np.column_stack([np.ones(len(x)), _DOUBT_OF_MEAN * (mean - usual), _DOUBT_OF_EACH * bents])
            return x, basis, 0.5 + mean  # Fast configs differ the most between GPUs.

        rest = speeds[rows] ** 2 - merits[rows] @ self.weights
        self._process.fit(*inputs(tried[rows], merits[rows]), _GAIN * (rest - rest.mean()), _STEPS_A_TRIAL)
        to_beat = _GAIN * (goal - rest.mean() - untried_merits @ self.weights)
        return self._process.expected_improvement(*inputs(untried, untried_merits), to_beat)

    def is_telling(self, merits: Array, speeds: Array) -> bool:
        """Whether the trials correlate with what the earlier studies expected. The opposite of it tells as much."""
        correlation = np.mean(_standard(merits @ self.weights) * _standard(speeds**2))
        return len(speeds) < 3 or not _NO_CORRELATION[0] < correlation < _NO_CORRELATION[1]
