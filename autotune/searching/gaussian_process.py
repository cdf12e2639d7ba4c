"""A small Gaussian process in NumPy. A fit takes milliseconds, so the search can refit after every trial.

In this file, "kernel" means a covariance function. The covariance of two rows `a` and `b` is

    amplitude * a.scale * b.scale * matern(sum(weights * (a.x - b.x) ** 2))  +  a.basis . b.basis

The weights, the amplitude and the noise are the hyperparameters, which `fit` adjusts.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]

_PRIOR_LOG_NOISE = -4.0
# The logarithm of each hyperparameter stays within this distance of 0.
_LARGEST_LOG = 8.0
# Rprop moves each hyperparameter by a step of its own, which grows until the gradient changes its sign.
_FIRST_STEP = 0.15
_STEP_GROWTH = 1.2
_STEP_SHRINKAGE = 0.5


class Rows(NamedTuple):
    """The inputs of the process. Each array has a row for each config."""

    x: Array  # The features, for the Matern kernel.
    basis: Array  # The features of the linear kernel. There may be none.
    scale: Array  # Lets the amplitude differ from row to row.


class GaussianProcess:
    """A Matern 5/2 kernel with a weight for each feature, plus a linear kernel."""

    def __init__(self, log_weights: Array) -> None:
        # The logarithms of the weights, then that of the amplitude, and last that of the noise. Each has a normal
        # prior with a variance of 1, centred on its first value.
        self._prior = np.r_[log_weights, 0.0, _PRIOR_LOG_NOISE]
        self._logs = self._prior.copy()

    @property
    def log_weights(self) -> Array:
        return np.asarray(self._logs[:-2])

    @property
    def _amplitude(self) -> float:
        return math.exp(self._logs[-2])

    def fit(self, rows: Rows, y: Array, steps: int) -> None:
        """Condition on `y`. Before that, take `steps` of Rprop up the hyperparameters' posterior, from the last fit."""
        squared_gaps = (rows.x[:, None] - rows.x) ** 2
        linear = rows.basis @ rows.basis.T
        scales = np.outer(rows.scale, rows.scale)
        step = np.full(len(self._logs), _FIRST_STEP)
        last_gradient = np.zeros(len(self._logs))

        for steps_left in range(steps, -1, -1):
            values = np.exp(self._logs)
            weights, amplitude, noise = values[:-2], values[-2], values[-1]
            squared_distances = squared_gaps @ weights
            matern = scales * _matern(squared_distances)
            inverse = np.linalg.inv(linear + amplitude * matern + noise * np.eye(len(y)))
            alpha = inverse @ y
            if steps_left == 0:
                break

            # The derivative of the log likelihood by each element of the covariance matrix, and the derivative of
            # each element by its squared distance.
            by_covariance = (np.outer(alpha, alpha) - inverse) / 2
            distances = np.sqrt(5 * squared_distances)
            by_distance = -5 / 6 * amplitude * scales * (1 + distances) * np.exp(-distances)

            by_weights = np.tensordot(by_covariance * by_distance, squared_gaps)
            by_amplitude = (by_covariance * matern).sum()
            by_noise = by_covariance.trace()
            gradient = np.r_[by_weights, by_amplitude, by_noise] * values  # The factor makes it one by the logarithms.
            gradient -= self._logs - self._prior

            step *= np.where(gradient * last_gradient < 0, _STEP_SHRINKAGE, _STEP_GROWTH)
            self._logs = np.clip(self._logs + step * np.sign(gradient), -_LARGEST_LOG, _LARGEST_LOG)
            last_gradient = gradient

        self._rows = rows
        self._y = y
        self._inverse = inverse
        self._alpha = alpha

    def capped_mean(self, rows: Rows) -> Array:
        """The posterior mean, but no higher than the best of the fitted values, each times its correlation.

        The plain mean can overshoot, and so promise more than any config has been seen to give.
        """
        covariance = self._covariance_with_fitted(rows)
        cap = (covariance * self._y).max(axis=1) / self._amplitude
        return np.asarray(np.minimum(covariance @ self._alpha, cap))

    def expected_improvement(self, rows: Rows, to_beat: Array | float) -> Array:
        """For each row, the expectation of `max(y - to_beat, 0)`."""
        covariance = self._covariance_with_fitted(rows)
        mean = covariance @ self._alpha
        prior_variance = (rows.basis**2).sum(axis=1) + self._amplitude * rows.scale**2
        explained_variance = (covariance @ self._inverse * covariance).sum(axis=1)
        sigma = np.sqrt(np.maximum(prior_variance - explained_variance, 1e-10))

        z = (mean - to_beat) / sigma
        normal_cdf = np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2
        normal_pdf = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        return np.asarray(sigma * (z * normal_cdf + normal_pdf))

    def _covariance_with_fitted(self, rows: Rows) -> Array:
        # Most of a search's time is spent here, so the distances come from one matrix product in float32.
        root_weights = np.exp(self.log_weights / 2)
        new = (rows.x * root_weights).astype(np.float32)
        fitted = (self._rows.x * root_weights).astype(np.float32)
        squared_distances = (new**2).sum(axis=1)[:, None] + (fitted**2).sum(axis=1) - 2 * new @ fitted.T

        amplitudes = np.outer(self._amplitude * rows.scale, self._rows.scale)
        return np.asarray(_matern(squared_distances) * amplitudes + rows.basis @ self._rows.basis.T)


def _matern(squared_distance: NDArray[np.floating]) -> NDArray[np.floating]:
    distance = np.sqrt(5 * np.maximum(squared_distance, 0))
    return np.asarray((1 + distance * (1 + distance / 3)) * np.exp(-distance))
