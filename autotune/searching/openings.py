"""Picks the configs that a search opens with. `pool` has a row for each legal point, in random order."""

import numpy as np
from numpy.typing import NDArray

from tkernels.core.space import Point

# A step crosses about this share of a parameter's values, since next neighbours in a long list hardly differ.
_STEP_SHARE = 0.2


def middle_row(pool: NDArray[np.int32], grid_shape: list[int]) -> int:
    """The row nearest to the middle of every parameter's list. Authors list values around those that they expect."""
    spans = np.array(grid_shape) - 1
    offsets = (pool - spans / 2) / np.maximum(spans, 1)
    return int((offsets**2).sum(axis=1).round(9).argmin())  # Rounding leaves ties to the pool's order.


def step_rows(pool: NDArray[np.int32], grid_shape: list[int], start: Point) -> list[int]:
    """For each parameter, a row that differs from `start` in it alone, if there is one. They come in random order."""
    gaps = np.abs(pool - start)
    differs_in_one = np.count_nonzero(gaps, axis=1) == 1

    rows = []
    for parameter, value_count in enumerate(grid_shape):
        along = np.flatnonzero(differs_in_one & (gaps[:, parameter] > 0))
        if len(along):
            step = max(_STEP_SHARE * value_count, 1)
            rows.append(int(along[np.abs(gaps[along, parameter] - step).argmin()]))
    return sorted(rows)
