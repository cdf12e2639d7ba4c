"""Copying the rows that an index picks into some columns of a wider matrix."""

from numba import types

from tkernels.cpu.compiling import loop, vectorised
from tkernels.cpu.memory import VECTOR, Vector, as_dense, is_dense, prefetch

_AHEAD = 16


@vectorised
def _copy(out: Vector, column: int, pitch: int, table: Vector, width: int, index: Vector) -> bool:
    rows = len(table) // width
    for at in range(len(index)):
        coming = index[min(at + _AHEAD, len(index) - 1)] * width
        prefetch(table, coming)
        prefetch(table, coming + width - 1)
        row = index[at]
        if row < 0 or row >= rows:
            return False
        for word in range(width):
            out[at * pitch + column + word] = table[row * width + word]
    return True


@loop(VECTOR, types.int64, types.int64, VECTOR, types.int64, VECTOR)
def copy_rows(out: Vector, column: int, pitch: int, table: Vector, width: int, index: Vector) -> bool:
    """Both matrices are flat, and `column`, `pitch` and `width` count their words. False for an index out of range."""
    if is_dense(out) and is_dense(table):
        return _copy(as_dense(out), column, pitch, as_dense(table), width, index)
    return _copy(out, column, pitch, table, width, index)
