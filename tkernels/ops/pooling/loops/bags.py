"""Adding up the float32 rows of each bag, into some columns of a wider matrix."""

from numba.types import int64
from numpy import uint64

from tkernels.cpu.compiling import loop, vectorised
from tkernels.cpu.memory import VECTOR, Vector, as_dense, as_floats, is_dense, prefetch
from tkernels.ops.pooling.loops import lanes
from tkernels.ops.pooling.loops.lanes import Lanes

_AHEAD = 32
_FLOATS_PER_LINE = 16

# The flat result, the table's first column in it, the length of its rows, and whether to divide sums into means.
Target = tuple[Vector, int, int, int]


@vectorised
def _pool_rows(target: Target, zeros: Lanes, width: int, table: Vector, index: Vector, offsets: Vector) -> bool:
    out, column, pitch, is_mean = target
    rows, start = len(table) // width, offsets[0]
    for bag in range(len(offsets) - 1):
        stop, sums = offsets[bag + 1], zeros
        if not start <= stop <= len(index):
            return False
        for at in range(start, stop):
            coming = index[min(at + _AHEAD, len(index) - 1)]
            for line in range(width // _FLOATS_PER_LINE):
                prefetch(table, coming * width + line * _FLOATS_PER_LINE)
            row = index[at]
            if uint64(row) >= uint64(rows):
                return False
            sums = lanes.plus(sums, table, row * width)
        if is_mean and stop - start > 1:
            sums = lanes.divided(sums, stop - start)
        lanes.store(sums, out, bag * pitch + column)
        start = stop
    return True


@loop(VECTOR, int64, int64, int64, VECTOR, int64, VECTOR, VECTOR)
def pool(
    out: Vector, column: int, pitch: int, is_mean: int, table: Vector, width: int, index: Vector, offsets: Vector
) -> bool:
    """Both matrices are flat. False for a fault in the index or the offsets, and for what it was not compiled for."""
    if not (is_dense(index) and is_dense(offsets) and len(offsets) == len(out) // pitch + 1):
        return False
    if not 0 <= offsets[0] <= len(index):
        return False
    target, table = (as_floats(out), column, pitch, is_mean), as_floats(table)
    index, offsets = as_dense(index), as_dense(offsets)
    if width == 16:
        return _pool_rows(target, lanes.zeros(16), 16, table, index, offsets)
    if width == 32:
        return _pool_rows(target, lanes.zeros(32), 32, table, index, offsets)
    if width == 64:
        return _pool_rows(target, lanes.zeros(64), 64, table, index, offsets)
    return width == 128 and _pool_rows(target, lanes.zeros(128), 128, table, index, offsets)
