"""What the models are told of a config: a row of numbers from 0 to 1."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkernels.autotune.searching.gaussian_process import Array
from tkernels.core.space import ABSENT, Config, Point, Space

_SHORT_LIST = 4


class Features:
    def __init__(self, space: Space) -> None:
        self._traits = [(axis, trait) for axis, each in enumerate(space.choices.values()) for trait in _traits(each)]
        self.count = len(self._traits)

    def __call__(self, points: NDArray[np.int32]) -> Array:
        return np.column_stack([trait[points[:, axis]] for axis, trait in self._traits])


def nearest_point(space: Space, config: Config) -> Point:
    """For a config of another space, which may have other choices and other parameters."""
    return tuple(_place(config.get(name, ABSENT), choices) for name, choices in space.choices.items())


def _place(value: Any, choices: Sequence[Any]) -> int:
    if value in choices:
        return choices.index(value)
    numbers = [choice for choice in choices if isinstance(choice, Real) and isinstance(value, Real)]
    return choices.index(min(numbers, key=lambda choice: abs(choice - value))) if numbers else len(choices) // 2


def _traits(values: Sequence[Any]) -> Iterator[Array]:
    traits = [list(range(len(values)))]
    # To a GPU, 64 is more like 128 than like 72, so a long list of sizes also gets each one's largest factor of two.
    sizes = [
        int(value) for value in values if isinstance(value, (int, float, np.integer)) and value > 0 and value % 1 == 0
    ]
    if len(sizes) == len(values) > _SHORT_LIST and any(size.bit_count() > 1 for size in sizes):
        traits.append([(size & -size).bit_length() for size in sizes])
    for trait in traits:
        if max(trait) > min(trait):
            yield (np.array(trait, dtype=np.float64) - min(trait)) / (max(trait) - min(trait))
