"""The CPU loop of `gather_cat`. It copies the rows that an index picks into some columns of a wider matrix."""

from numba import types

from tkernels.cpu.compiling import inlined, loop, vectorised
from tkernels.cpu.memory import VECTOR, Vector, as_dense, is_dense, prefetch
from tkernels.cpu.parts import PLAN, in_parts
from tkernels.cpu.threads import LoopResult, Plan

# How many picks before it is copied a row is prefetched.
_PREFETCH_DISTANCE = 16


@vectorised
def _copy(
    start: int, stop: int, out: Vector, column: int, out_width: int, table: Vector, width: int, index: Vector
) -> bool:
    """Copy the picks from `start` to `stop`. Return False at the first index that is out of range."""
    rows = len(table) // width
    for pick in range(start, stop):
        # The rows are scattered, so the CPU cannot predict them. Ask for both ends of a later row and of its target.
        later_source = index[min(pick + _PREFETCH_DISTANCE, stop - 1)] * width
        prefetch(table, later_source)
        prefetch(table, later_source + width - 1)
        later_target = (pick + _PREFETCH_DISTANCE) * out_width + column
        prefetch(out, later_target)
        prefetch(out, later_target + width - 1)

        row = index[pick]
        if row < 0 or row >= rows:
            return False
        for word in range(width):
            out[pick * out_width + column + word] = table[row * width + word]
    return True


@inlined
def _copy_part(
    start: int, stop: int, out: Vector, column: int, out_width: int, table: Vector, width: int, index: Vector
) -> bool:
    """One thread's share of the picks. Words of 8 bytes get their own copy of the loop, which can be vectorised."""
    if is_dense(out) and is_dense(table):
        return _copy(start, stop, as_dense(out), column, out_width, as_dense(table), width, index)
    return _copy(start, stop, out, column, out_width, table, width, index)


@loop(PLAN, VECTOR, types.int64, types.int64, VECTOR, types.int64, VECTOR)
def copy_rows(
    picks: Plan, out: Vector, column: int, out_width: int, table: Vector, width: int, index: Vector
) -> LoopResult:
    """`out[:, column : column + width] = table[index]`. It fails if an index is out of range.

    Both matrices are passed as flat vectors of words, and `column`, `out_width` and `width` count those words.
    """
    return in_parts(picks, _copy_part, (out, column, out_width, table, width, index))
