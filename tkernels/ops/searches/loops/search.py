"""The CPU loop of the searches: a binary search without branches.

The values are taken in *groups*, and a value's place in its group is called its *lane*. The whole group halves its
ranges together, one level at a time, so that the lanes' loads overlap and the compiler can use SIMD instructions.

Each value is compared with the same boundaries as in torch's search, in the same order. So the result is torch's, even
if the boundaries are unsorted or hold NaN.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numpy import int32, int64

from tkernels.cpu.compiling import inlined, loop, vectorised
from tkernels.cpu.memory import VECTOR, Vector, elements, is_dense, on_stack, prefer_wide_vectors, prefetch
from tkernels.cpu.parts import PLAN, in_parts
from tkernels.cpu.threads import LoopResult, Plan

_GROUP = 128
_TWO_GROUPS = 2 * _GROUP
# A cache line holds this many elements of 8 bytes, which is the widest kind.
_ELEMENTS_PER_LINE = 8
# Up to this many boundaries, comparing each value with all of them is faster than a binary search, which fetches a
# different boundary for each lane.
_MOST_SCANNED = 16


def search_for(dtype: str) -> Callable[..., LoopResult]:
    """`search`, compiled for values and boundaries of one dtype, such as "float32"."""
    table_set = types.Tuple([VECTOR, VECTOR, types.int64, types.int64])
    like = getattr(types, dtype)
    return loop(PLAN, VECTOR, VECTOR, table_set, types.boolean, like)(search)


def search(plan: Plan, out: Vector, input: Vector, table_set: Any, right: bool, like: Any) -> LoopResult:
    """Write each value's position in its table to `out`. All the vectors are contiguous.

    Args:
        table_set: `(boundaries, table_starts, run_length, levels)`. Table t is
            `boundaries[table_starts[t] : table_starts[t + 1]]`, and has fewer than `2**levels` elements. The tables
            take turns, and each is searched for `run_length` consecutive values.
        like: Any number that has the dtype of the values and the boundaries.
    """
    return in_parts(plan, _search_part, (out, input, table_set, right, like))


@inlined
def _search_part(start: int, stop: int, out: Vector, input: Vector, table_set: Any, right: bool, like: Any) -> bool:
    """One thread's share of the values, from `start` to `stop`."""
    prefer_wide_vectors()
    boundary_vector, table_starts, run_length, levels = table_set
    boundaries = elements(boundary_vector, 0, like)
    last = len(boundary_vector) - 1
    tables = len(table_starts) - 1
    # After this many values, every table has had its turn.
    period = run_length * tables
    can_scan = tables == 1 and last < _MOST_SCANNED and _is_ascending(boundaries, last + 1)

    # Where each lane's table starts and ends in `boundaries`, and the range that the lane has yet to search.
    starts = on_stack(_TWO_GROUPS, int32(0))
    ends = on_stack(_TWO_GROUPS, int32(0))
    lows = on_stack(_GROUP, int32(0))
    highs = on_stack(_GROUP, int32(0))

    for first in range(start, stop, _GROUP):
        values = elements(input, first, like)
        lanes = min(_GROUP, stop - first)

        # If the tables repeat within a group, they are assigned only once, for two groups' worth of lanes. Each group
        # then reads that pattern from its own offset, `shift`.
        shift = (first - start) % period if period <= _GROUP else 0
        if first == start or period > _GROUP:
            assigned_lanes = _GROUP if period > _GROUP else _TWO_GROUPS
            _assign_tables(first, assigned_lanes, table_starts, run_length, starts, ends)
        for lane in range(lanes):
            lows[lane], highs[lane] = starts[shift + lane], ends[shift + lane]

        # Prefetch the output of the next group, and the input of the one after that.
        for later in range(first + _GROUP, first + _TWO_GROUPS, _ELEMENTS_PER_LINE):
            prefetch(input, later + _GROUP)
            prefetch(out, later)

        # `right` is passed to the scan as a constant, so that each case is compiled on its own.
        if can_scan and right:
            _scan(values, lanes, boundaries, last, lows, True)
        elif can_scan:
            _scan(values, lanes, boundaries, last, lows, False)
        else:
            for _ in range(levels):
                _halve_ranges(values, lanes, boundaries, last, lows, highs, right)

        if is_dense(out):  # The output is int64.
            for lane in range(lanes):
                elements(out, first, int64(0))[lane] = lows[lane] - starts[shift + lane]
        else:
            for lane in range(lanes):
                elements(out, first, int32(0))[lane] = lows[lane] - starts[shift + lane]
    return True


@vectorised
def _assign_tables(first: int, lanes: int, table_starts: Vector, run_length: int, starts: Any, ends: Any) -> None:
    """Fill `starts` and `ends` with the extent of each lane's table, for the values from `first` on."""
    table_start = elements(table_starts, 0, int32(0))
    tables = len(table_starts) - 1
    table = first // run_length % tables
    left_in_run = run_length - first % run_length
    for lane in range(lanes):
        starts[lane], ends[lane] = table_start[table], table_start[table + 1]
        left_in_run -= 1
        if left_in_run == 0:
            table = table + 1 if table + 1 < tables else 0
            left_in_run = run_length


@vectorised
def _halve_ranges(values: Any, lanes: int, boundaries: Any, last: int, lows: Any, highs: Any, right: bool) -> None:
    """One step of the binary search for every lane. A range that is already empty stays as it is."""
    for lane in range(lanes):
        low, high = lows[lane], highs[lane]
        middle = int32(low + (int32(high - low) >> 1))
        # The middle of an empty range can lie past the last boundary.
        goes_left = _goes_left(values[lane], boundaries[min(middle, int32(last))], right)
        lows[lane] = low if goes_left else min(int32(middle + 1), high)
        highs[lane] = middle if goes_left else high


@vectorised
def _scan(values: Any, lanes: int, boundaries: Any, last: int, lows: Any, right: bool) -> None:
    """Search one short, ascending table by comparing each value with every boundary.

    The last boundary is repeated up to `_MOST_SCANNED`. With a constant count, all of them can stay in registers.
    """
    # The positions are kept in the boundaries' own type, so that their SIMD lanes line up without shuffles.
    position_type = type(boundaries[0])
    for lane in range(lanes):
        position = position_type(last + 1)
        for candidate in range(_MOST_SCANNED - 1, -1, -1):
            goes_left = _goes_left(values[lane], boundaries[min(candidate, last)], right)
            position = position_type(candidate) if goes_left else position
        lows[lane] = int32(position)


@vectorised
def _goes_left(value: Any, boundary: Any, right: bool) -> bool:
    """Whether the value belongs before the boundary. It is False if either of them is NaN, as in torch."""
    return boundary > value if right else boundary >= value


@vectorised
def _is_ascending(boundaries: Any, count: int) -> bool:
    in_order = 1
    while in_order < count and boundaries[in_order - 1] <= boundaries[in_order]:
        in_order += 1
    return in_order == count
