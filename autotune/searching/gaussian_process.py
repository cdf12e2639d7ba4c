"""A small Gaussian process in NumPy. A fit takes milliseconds, so it can follow every trial."""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]

_USUAL_LOG_NOISE = -4.0
_FIRST_STEP = 0.15
_LARGEST_LOG = 8.0


def _matern(squared_distance: NDArray[np.floating]) -> NDArray[np.floating]:
    distance = np.sqrt(5 * np.maximum(squared_distance, 0))
    return np.asarray((1 + distance * (1 + distance / 3)) * np.exp(-distance))


class GaussianProcess:
    """A Matern 5/2 kernel with a length for each feature, plus a linear one on any `basis`.

    `settings` holds the logarithms of each feature's weight, of the amplitude and of the noise. Each has a normal
    prior about where it starts. `scale` lets the amplitude differ from row to row.
    """

    def __init__(self, log_weights: Array) -> None:
        self._usual = np.r_[log_weights, 0.0, _USUAL_LOG_NOISE]
        self.settings = self._usual.copy()

    def fit(self, x: Array, basis: Array, scale: Array, y: Array, steps: int) -> None:
        """Condition on `y`, after moving the settings on from the last fit's, up their posterior (by Rprop)."""
        gaps = (x[:, None] - x) ** 2
        linear, scales = basis @ basis.T, np.outer(scale, scale)
        step, last = np.full(len(self.settings), _FIRST_STEP), np.zeros(len(self.settings))
        for left in range(steps, -1, -1):
            values = np.exp(self.settings)
            squared = gaps @ values[:-2]
            near = scales * _matern(squared)
            inverse = np.linalg.inv(linear + values[-2] * near + values[-1] * np.eye(len(y)))
            alpha = inverse @ y
            if left:
                pull, distance = (np.outer(alpha, alpha) - inverse) / 2, np.sqrt(5 * squared)
                slope = -5 / 6 * values[-2] * scales * (1 + distance) * np.exp(-distance)
                gradient = np.r_[np.tensordot(pull * slope, gaps), (pull * near).sum(), pull.trace()] * values
                gradient -= self.settings - self._usual
                step *= np.where(gradient * last < 0, 0.5, 1.2)
                self.settings = np.clip(self.settings + step * np.sign(gradient), -_LARGEST_LOG, _LARGEST_LOG)
                last = gradient
        self._x, self._basis, self._scale, self._y, self._inverse, self._alpha = x, basis, scale, y, inverse, alpha

    def _covariance(self, x: Array, basis: Array, scale: Array) -> Array:
        lengths, amplitude = np.exp(self.settings[:-2] / 2), math.exp(self.settings[-2])
        new, old = ((each * lengths).astype(np.float32) for each in (x, self._x))  # Most of a search's time is here.
        near = _matern((new**2).sum(axis=1)[:, None] + (old**2).sum(axis=1) - 2 * new @ old.T)
        return np.asarray(near * np.outer(amplitude * scale, self._scale) + basis @ self._basis.T)

    def modest_mean(self, x: Array, basis: Array, scale: Array) -> Array:
        """The mean, capped by the highest of the fitted values times their correlations: it never overshoots them."""
        covariance = self._covariance(x, basis, scale)
        cap = (covariance * self._y).max(axis=1) / math.exp(self.settings[-2])
        return np.asarray(np.minimum(covariance @ self._alpha, cap))

    def expected_improvement(self, x: Array, basis: Array, scale: Array, to_beat: Array | float) -> Array:
        covariance = self._covariance(x, basis, scale)
        variance = (basis**2).sum(axis=1) + math.exp(self.settings[-2]) * scale**2
        sigma = np.sqrt(np.maximum(variance - (covariance @ self._inverse * covariance).sum(axis=1), 1e-10))
        z = (covariance @ self._alpha - to_beat) / sigma
        chance = np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2
        return np.asarray(sigma * (z * chance + np.exp(-z * z / 2) / math.sqrt(2 * math.pi)))
