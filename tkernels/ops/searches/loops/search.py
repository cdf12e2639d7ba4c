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
from tkernels.cpu.threads import Outcome, Plan

_GROUP = 128
_TWO_GROUPS = 2 * _GROUP
_WIDEST_IN_A_LINE = 8
# Up to here, comparing with every key is faster than fetching a different one for each value.
_MOST_SCANNED = 16


@vectorised
def _goes_left(value: Any, key: Any, right: bool) -> bool:
    return key > value if right else key >= value


@vectorised
def _descend(values: Any, lanes: int, keys: Any, last_key: int, lows: Any, highs: Any, right: bool) -> None:
    """Halve each lane's range of keys. A range that is already empty stays as it is."""
    for lane in range(lanes):
        low, high = lows[lane], highs[lane]
        middle = int32(low + (int32(high - low) >> 1))
        goes_left = _goes_left(values[lane], keys[min(middle, int32(last_key))], right)
        lows[lane] = low if goes_left else min(int32(middle + 1), high)
        highs[lane] = middle if goes_left else high


@vectorised
def _scan(values: Any, lanes: int, keys: Any, last_key: int, lows: Any, right: bool) -> None:
    """For a few ascending keys. The last is repeated up to a constant number, so that all stay in registers."""
    as_wide = type(keys[0])  # Positions as wide as the keys need no shuffles.
    for lane in range(lanes):
        found = as_wide(last_key + 1)
        for at in range(_MOST_SCANNED - 1, -1, -1):
            found = as_wide(at) if _goes_left(values[lane], keys[min(at, last_key)], right) else found
        lows[lane] = int32(found)


@vectorised
def _is_ascending(keys: Any, count: int) -> bool:
    in_order = 1
    while in_order < count and keys[in_order - 1] <= keys[in_order]:
        in_order += 1
    return in_order == count


@vectorised
def _assign_tables(first: int, lanes: int, bounds: Vector, run: int, starts: Any, ends: Any) -> None:
    bound, tables = elements(bounds, 0, int32(0)), len(bounds) - 1
    table, left_in_run = first // run % tables, run - first % run
    for lane in range(lanes):
        starts[lane], ends[lane] = bound[table], bound[table + 1]
        left_in_run -= 1
        if not left_in_run:
            table, left_in_run = table + 1 if table + 1 < tables else 0, run


@inlined
def _search_part(start: int, stop: int, out: Vector, input: Vector, tables: Any, right: bool, like: Any) -> bool:
    prefer_wide_vectors()
    all_keys, bounds, run, levels = tables
    keys, period = elements(all_keys, 0, like), run * (len(bounds) - 1)
    scans = len(bounds) == 2 and len(all_keys) <= _MOST_SCANNED and _is_ascending(keys, len(all_keys))
    starts, ends = on_stack(_TWO_GROUPS, int32(0)), on_stack(_TWO_GROUPS, int32(0))
    lows, highs = on_stack(_GROUP, int32(0)), on_stack(_GROUP, int32(0))
    for first in range(start, stop, _GROUP):
        values, lanes = elements(input, first, like), min(_GROUP, stop - first)
        # Tables that repeat within a group are assigned once, and each group starts at its place in the pattern.
        shift = (first - start) % period if period <= _GROUP else 0
        if first == start or period > _GROUP:
            _assign_tables(first, _GROUP if period > _GROUP else _TWO_GROUPS, bounds, run, starts, ends)
        for lane in range(lanes):
            lows[lane], highs[lane] = starts[shift + lane], ends[shift + lane]
        for coming in range(first + _GROUP, first + _TWO_GROUPS, _WIDEST_IN_A_LINE):
            prefetch(input, coming + _GROUP)
            prefetch(out, coming)
        if scans and right:
            _scan(values, lanes, keys, len(all_keys) - 1, lows, True)
        elif scans:
            _scan(values, lanes, keys, len(all_keys) - 1, lows, False)
        else:
            for _ in range(levels):
                _descend(values, lanes, keys, len(all_keys) - 1, lows, highs, right)
        if is_dense(out):
            for lane in range(lanes):
                elements(out, first, int64(0))[lane] = lows[lane] - starts[shift + lane]
        else:
            for lane in range(lanes):
                elements(out, first, int32(0))[lane] = lows[lane] - starts[shift + lane]
    return True


def search(values: Plan, out: Vector, input: Vector, tables: Any, right: bool, like: Any) -> Outcome:
    """Write each value's position in its table. All vectors are contiguous, and `like` is any number of their dtype.

    `tables` is `(keys, bounds, run, levels)`. Table t is `keys[bounds[t] : bounds[t + 1]]`, and has fewer than
    `2**levels` keys. The tables take turns, each for `run` values.
    """
    return in_parts(values, _search_part, (out, input, tables, right, like))


def search_for(dtype: str) -> Callable[..., Outcome]:
    tables = types.Tuple([VECTOR, VECTOR, types.int64, types.int64])
    return loop(PLAN, VECTOR, VECTOR, tables, types.boolean, getattr(types, dtype))(search)
