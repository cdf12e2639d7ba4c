"""Turns a config into what the models take: a row of *features*, each a number from 0 to 1."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkernels.autotune.searching.gaussian_process import Array
from tkernels.core.space import ABSENT, Config, Point, Space

# A parameter with no more values than this has only one feature.
_SHORT_LIST = 4


class Features:
    """Computes the features of the points of one space."""

    def __init__(self, space: Space) -> None:
        # For each feature, the parameter that it describes, and its number for each of that parameter's values.
        self._tables: list[tuple[int, Array]] = []
        for parameter, values in enumerate(space.choices.values()):
            for table in _feature_tables(values):
                self._tables.append((parameter, table))
        self.count = len(self._tables)

    def __call__(self, points: NDArray[np.int32]) -> Array:
        """Take a row for each point, and return a row of features for each."""
        return np.column_stack([table[points[:, parameter]] for parameter, table in self._tables])


def _feature_tables(values: Sequence[Any]) -> list[Array]:
    """The first feature of a value is its position in the list. A feature that never varies is left out."""
    features = [list(range(len(values)))]

    # To a GPU, 64 is more like 128 than like 72. So in a long list of sizes that are not all powers of two, a second
    # feature says how often 2 divides the size.
    if len(values) > _SHORT_LIST and all(map(_is_size, values)):
        sizes = [int(value) for value in values]
        if any(size.bit_count() > 1 for size in sizes):
            features.append([(size & -size).bit_length() for size in sizes])

    tables = []
    for feature in features:
        low, high = min(feature), max(feature)
        if high > low:
            tables.append((np.array(feature, dtype=np.float64) - low) / (high - low))
    return tables


def _is_size(value: Any) -> bool:
    return isinstance(value, (int, float, np.integer)) and bool(value > 0 and value % 1 == 0)


def nearest_point(space: Space, config: Config) -> Point:
    """Find the point that is most like a config of another space, which may have other values and other parameters."""
    return tuple(_nearest_position(config.get(name, ABSENT), choices) for name, choices in space.choices.items())


def _nearest_position(value: Any, choices: Sequence[Any]) -> int:
    if value in choices:
        return choices.index(value)
    numbers: list[Any] = [choice for choice in choices if isinstance(choice, Real)]
    if not numbers or not isinstance(value, Real):
        return len(choices) // 2  # No choice is nearer than another, so take the middle one.
    return choices.index(min(numbers, key=lambda choice: abs(choice - value)))
