"""Checking the offsets that cut an index into bags."""

from numba import types

from tkernels.cpu.compiling import loop, vectorised
from tkernels.cpu.memory import VECTOR, Vector, as_dense, is_dense


@vectorised
def _rises(offsets: Vector) -> bool:
    signs = previous = 0
    for at in range(len(offsets)):  # An early exit would keep it from being vectorised.
        offset = offsets[at]
        signs |= offset | (offset - previous)  # The difference can overflow only if an offset is negative.
        previous = offset
    return signs >= 0


@loop(VECTOR, types.int64)
def last_if_valid(offsets: Vector, count: int) -> int:
    """The last of offsets that rise from 0 to at most `count`, and -1 for any others."""
    if len(offsets) == 0 or offsets[0] != 0 or offsets[len(offsets) - 1] > count:
        return -1
    rises = _rises(as_dense(offsets)) if is_dense(offsets) else _rises(offsets)
    last: int = offsets[len(offsets) - 1]
    return last if rises else -1
