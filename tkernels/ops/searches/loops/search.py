"""Binary search without branches: a group of values descends one level at a time, so that their loads overlap.

Each value probes the keys that torch would, in torch's order, so the result is torch's even for unsorted keys and NaN.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numpy import int32, int64

from tkernels.cpu.compiling import inlined, loop, vectorised
from tkernels.cpu.memory import VECTOR, Vector, elements, is_dense, on_stack, prefer_wide_vectors, prefetch
from tkernels.cpu.parts import PLAN, in_parts
from tkernels.cpu.threads import Plan

_GROUP = 128
_WIDEST_IN_A_LINE = 8


@vectorised
def _descend(values: Any, first: int, lanes: int, keys: Any, last_key: int, lows: Any, highs: Any, right: bool) -> None:
    """Halve each lane's range of keys. A range that is already empty stays as it is."""
    for lane in range(lanes):
        low, high, value = lows[lane], highs[lane], values[first + lane]
        middle = int32(low + (int32(high - low) >> 1))
        key = keys[min(middle, int32(last_key))]
        goes_left = key > value if right else key >= value
        lows[lane] = low if goes_left else min(int32(middle + 1), high)
        highs[lane] = middle if goes_left else high


@inlined
def _search_part(
    start: int, stop: int, out: Vector, input: Vector, tables: tuple[Vector, Vector, int, int], right: bool, like: Any
) -> bool:
    prefer_wide_vectors()
    keys, bounds, run, levels = tables
    bound, count = elements(bounds, int32(0)), len(bounds) - 1
    firsts, ends = on_stack(_GROUP, int32(0)), on_stack(_GROUP, int32(0))
    lows, highs = on_stack(_GROUP, int32(0)), on_stack(_GROUP, int32(0))
    table, left_in_run = start // run % count, run - start % run
    for first in range(start, stop, _GROUP):
        lanes = min(_GROUP, stop - first)
        for lane in range(lanes if count > 1 or first == start else 0):
            firsts[lane], ends[lane] = bound[table], bound[table + 1]
            left_in_run -= 1
            if not left_in_run:
                table, left_in_run = table + 1 if table + 1 < count else 0, run
        for lane in range(lanes):
            lows[lane], highs[lane] = firsts[lane], ends[lane]
        for coming in range(first + _GROUP, first + 2 * _GROUP, _WIDEST_IN_A_LINE):
            prefetch(input, coming + _GROUP)
            prefetch(out, coming)
        for _ in range(levels):
            _descend(elements(input, like), first, lanes, elements(keys, like), len(keys) - 1, lows, highs, right)
        if is_dense(out):
            for lane in range(lanes):
                elements(out, int64(0))[first + lane] = lows[lane] - firsts[lane]
        else:
            for lane in range(lanes):
                elements(out, int32(0))[first + lane] = lows[lane] - firsts[lane]
    return True


def search(values: Plan, out: Vector, input: Vector, tables: Any, right: bool, like: Any) -> None:
    """Write each value's position in its table. All vectors are contiguous, and `like` is any number of their dtype.

    `tables` is `(keys, bounds, run, levels)`. Table t is `keys[bounds[t] : bounds[t + 1]]`, and has fewer than
    `2**levels` keys. The tables take turns, each for `run` values.
    """
    in_parts(values, _search_part, (out, input, tables, right, like))


def search_for(dtype: str) -> Callable[..., None]:
    tables = types.Tuple([VECTOR, VECTOR, types.int64, types.int64])
    return loop(PLAN, VECTOR, VECTOR, tables, types.boolean, getattr(types, dtype))(search)
