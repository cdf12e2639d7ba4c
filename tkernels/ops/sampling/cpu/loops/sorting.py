"""The two halves of a stable counting sort by one digit of a key. The digit is `(key - least) >> shift & mask`."""

from typing import Any

import numpy as np
from numba.types import int64

from tkernels.cpu.compiling import inlined, loop
from tkernels.cpu.memory import VECTOR, Vector, as_dense, prefetch

_PREFETCH_DISTANCE = 16


@inlined
def _digit(key: int, least: int, shift: int, mask: int, digits: int) -> Any:
    """A key's digit. It is clamped, so that no write goes out of bounds even if another thread changes the keys."""
    digit = (np.uint64(key - least) >> np.uint64(shift)) & np.uint64(mask)
    return np.int64(min(digit, np.uint64(digits - 1)))


@loop(VECTOR, int64, int64, int64, VECTOR)
def find_bounds(keys: Vector, least: int, shift: int, mask: int, bounds: Vector) -> None:
    """Write where each digit's keys will start, and then where the last one's will end.

    `bounds` must be contiguous int64, and hold zeros.
    """
    digits = len(bounds) - 1
    bounds = as_dense(bounds)
    for at in range(len(keys)):
        bounds[_digit(keys[at], least, shift, mask, digits) + 1] += 1
    for digit in range(digits):
        bounds[digit + 1] += bounds[digit]


@loop(VECTOR, int64, int64, int64, VECTOR, VECTOR, VECTOR)
def distribute(keys: Vector, least: int, shift: int, mask: int, bounds: Vector, values: Vector, result: Vector) -> None:
    """Write `values` into `result` in the order of their keys. An empty `values` stands for 0, 1, 2, ...

    `bounds` is what `find_bounds` wrote. It is overwritten.
    """
    digits = len(bounds) - 1
    bounds = as_dense(bounds)
    for at in range(len(keys)):
        digit = _digit(keys[at], least, shift, mask, digits)
        place = min(bounds[digit], len(result) - 1)
        bounds[digit] = place + 1
        prefetch(result, place + _PREFETCH_DISTANCE)
        result[place] = values[at] if len(values) else at
