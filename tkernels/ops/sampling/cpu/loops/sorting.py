"""The two halves of a stable counting sort by one digit of a key, which is `(key - least) >> shift & mask`."""

from typing import Any

import numpy as np
from numba.types import int64

from tkernels.cpu.compiling import inlined, loop
from tkernels.cpu.memory import VECTOR, Vector, as_dense, prefetch

_AHEAD = 16


@inlined
def _digit(key: int, least: int, shift: int, mask: int, digits: int) -> Any:
    """Never past the last, even if another thread or process changes the keys."""
    return np.int64(min((np.uint64(key - least) >> np.uint64(shift)) & np.uint64(mask), np.uint64(digits - 1)))


@loop(VECTOR, int64, int64, int64, VECTOR)
def find_bounds(keys: Vector, least: int, shift: int, mask: int, bounds: Vector) -> None:
    """Where each digit's keys will start, and the last one's end. `bounds` is contiguous int64, and holds zeros."""
    bounds, digits = as_dense(bounds), len(bounds) - 1
    for at in range(len(keys)):
        bounds[_digit(keys[at], least, shift, mask, digits) + 1] += 1
    for digit in range(digits):
        bounds[digit + 1] += bounds[digit]


@loop(VECTOR, int64, int64, int64, VECTOR, VECTOR, VECTOR)
def distribute(keys: Vector, least: int, shift: int, mask: int, bounds: Vector, values: Vector, result: Vector) -> None:
    """Put `values`, or 0, 1, ... if that is empty, in the order of their keys. It uses `bounds` up."""
    bounds, digits = as_dense(bounds), len(bounds) - 1
    for at in range(len(keys)):
        digit = _digit(keys[at], least, shift, mask, digits)
        place = min(bounds[digit], len(result) - 1)
        bounds[digit] = place + 1
        prefetch(result, place + _AHEAD)
        result[place] = values[at] if len(values) else at
