"""Copying the rows that an index picks into some columns of a wider matrix."""

from numba import types

from tkernels.cpu.compiling import inlined, loop, vectorised
from tkernels.cpu.memory import VECTOR, Vector, as_dense, is_dense, prefetch
from tkernels.cpu.parts import PLAN, in_parts
from tkernels.cpu.threads import Outcome, Plan

_AHEAD = 16


@vectorised
def _copy(
    start: int, stop: int, out: Vector, column: int, pitch: int, table: Vector, width: int, index: Vector
) -> bool:
    rows = len(table) // width
    for at in range(start, stop):
        coming = index[min(at + _AHEAD, stop - 1)] * width
        prefetch(table, coming)
        prefetch(table, coming + width - 1)
        prefetch(out, (at + _AHEAD) * pitch + column)
        prefetch(out, (at + _AHEAD) * pitch + column + width - 1)
        row = index[at]
        if row < 0 or row >= rows:
            return False
        for word in range(width):
            out[at * pitch + column + word] = table[row * width + word]
    return True


@inlined
def _copy_part(
    start: int, stop: int, out: Vector, column: int, pitch: int, table: Vector, width: int, index: Vector
) -> bool:
    if is_dense(out) and is_dense(table):
        return _copy(start, stop, as_dense(out), column, pitch, as_dense(table), width, index)
    return _copy(start, stop, out, column, pitch, table, width, index)


@loop(PLAN, VECTOR, types.int64, types.int64, VECTOR, types.int64, VECTOR)
def copy_rows(picks: Plan, out: Vector, column: int, pitch: int, table: Vector, width: int, index: Vector) -> Outcome:
    """Both matrices are flat, and `column`, `pitch` and `width` count their words. A bad index fails it."""
    return in_parts(picks, _copy_part, (out, column, pitch, table, width, index))
