"""The items of a hop, which `sampling.rules` defines, and the loops that list them.

`items` has a column for each item. `spans` has a row for each rule, whose items lie side by side.
"""

from typing import Any

import numpy as np
from numba.types import int64

from tkernels.cpu.compiling import inlined, stage
from tkernels.cpu.memory import Vector, as_dense, prefetch
from tkernels.ops.sampling.cpu.loops.draws import step
from tkernels.ops.sampling.rules import FANOUT, IS_TIMED, SHIFT, STREAM, TARGET

MATRIX = int64[:, ::1]
Array = Any

# An item's first place and how many edges it can take; only if the call hides edges, the first of the hidden keys that
# lie among those, and how many they are; and how many edges it gets.
START, DEGREE, FIRST_HIDDEN, HIDDEN, COUNT = range(ITEM_FIELDS := 5)
# A span's items; what turns an item's number into its node's position in the sample, and among the nodes of its type;
# and the `stream_state` of `draws`.
FIRST, STOP, TO_OWNER, TO_POSITION, STATE = range(SPAN_FIELDS := 5)
# Past any sample that is allowed. Sums stop here, and so cannot overflow.
TOO_MANY = 2**31
AHEAD = 32
_SEARCHES = 128


@inlined
def edges_taken(eligible: int, fanout: int, replace: bool) -> int:
    return eligible if fanout < 0 else fanout if replace and eligible > 0 else min(eligible, fanout)


@inlined
def bounds_of(span: Array) -> tuple[int, int]:
    """Told that no item's number is negative, the compiler drops the check for an index that counts from the end."""
    return max(span[FIRST], 0), span[STOP]


@stage
def _lay_out(call: Any, hop: int) -> int:
    """Fill the spans, and return the number of items."""
    rules, spans, counts = call.rules[hop], call.spans, call.node_counts
    # Where each type's frontier begins: in the sample, and among the nodes of its type.
    begins, found, items = np.empty((2, counts.shape[1]), np.int64), 0, 0
    for earlier in range(hop + 1):
        for kind in range(counts.shape[1]):
            begins[0, kind] = found
            begins[1, kind] = begins[1, kind] + counts[earlier - 1, kind] if earlier else call.first_position
            found += counts[earlier, kind]
    for rule in range(len(rules)):
        kind, spans[rule, FIRST] = rules[rule, TARGET], items
        spans[rule, TO_OWNER], spans[rule, TO_POSITION] = begins[0, kind] - items, begins[1, kind] - items
        items += counts[hop, kind] if rules[rule, FANOUT] else 0
        spans[rule, STOP], spans[rule, STATE] = items, step(step(call.random_seed, 0), rules[rule, STREAM])
    return items


@stage
def _find_columns(items: Array, span: Array, shift: int, keys: Vector, mask: int, colptr: Vector, edges: int) -> bool:
    keys, stop, to_owner = as_dense(keys), span[STOP], span[TO_OWNER]
    for at in range(*bounds_of(span)):
        if at + AHEAD < stop:
            prefetch(colptr, (keys[at + to_owner + AHEAD] & mask) + shift)
        column = (keys[at + to_owner] & mask) + shift
        start, end = colptr[column], colptr[column + 1]
        if not 0 <= start <= end <= edges:
            return False
        items[START, at], items[DEGREE, at] = start, end - start
    return True


@stage
def _cut_by_time(items: Array, span: Array, latest: int, keys: Vector, graph: Any, call: Any) -> bool:
    """Keep at most the `latest` edges, unless that is -1.

    A group of binary searches takes its steps in turn, so that each one's next read is fetched during the others'. A
    search keeps its low end in `COUNT`, and the edges that are left to it in `DEGREE`.
    """
    row, times, by_node = graph.row, graph.times, graph.are_times_of_nodes
    keys, to_owner, searching = as_dense(keys), span[TO_OWNER], np.empty(_SEARCHES, np.uint32)
    for first in range(span[FIRST], span[STOP], _SEARCHES):
        stop, left = min(first + _SEARCHES, span[STOP]), 0
        starts, lengths, lows = items[START, first:stop], items[DEGREE, first:stop], items[COUNT, first:stop]
        for at in range(stop - first):
            lows[at], searching[left] = starts[at], at
            prefetch(row if by_node else times, (starts[at] + (lengths[at] >> 1)) * (lengths[at] > 0))
            left += lengths[at] > 0
        while left:
            searches, left = left, 0
            for search in range(searches):
                item = searching[search]
                low, length = lows[item], lengths[item]
                entry = row[low + (length >> 1)] if by_node else low + (length >> 1)
                if not 0 <= entry < len(times):
                    return False
                is_early = times[entry] <= call.seed_time[keys[first + to_owner + item] >> call.node_bits]
                low, length = low + is_early * ((length >> 1) + 1), (length - is_early) >> 1
                prefetch(row if by_node else times, low + (length >> 1))
                lows[item], lengths[item], searching[left] = low, length, item
                left += length > 0
        for at in range(stop - first):
            end = lows[at]
            start = starts[at] if latest < 0 else max(starts[at], end - latest)
            starts[at], lengths[at] = start, end - start
    return True


@inlined
def _first_above(hidden: Vector, low: int, length: int, limit: int, less_position: bool) -> int:
    """Among `length` keys from `low`. With `less_position`, it compares `hiding.Hidden.ranks_after`."""
    while length > 0:
        middle = low + (length >> 1)
        is_early = hidden[middle] - less_position * middle <= limit
        low, length = low + is_early * ((length >> 1) + 1), (length - is_early) >> 1
    return low


@inlined
def skipped_before(items: Array, at: int, offset: int, hidden: Vector, tree_stride: int) -> int:
    """How many hidden edges lie before an item's edge at this offset. The item must have some."""
    first = items[FIRST_HIDDEN, at]
    tree_key = hidden[first] // tree_stride * tree_stride if tree_stride else 0
    return _first_above(hidden, first, items[HIDDEN, at], tree_key + items[START, at] + offset - first, True) - first


@stage
def _bins_of(hidden: Vector) -> tuple[Array, int]:
    """A table that narrows a search of the hidden keys to about one: `firsts[b]` keys are below `b << shift`."""
    largest, shift = hidden[len(hidden) - 1] if len(hidden) else 0, 0
    while largest >> shift > 4 * len(hidden):
        shift += 1
    firsts = np.zeros((largest >> shift) + 3, np.int64)
    for at in range(len(hidden)):
        firsts[(hidden[at] >> shift) + 1] += 1
    for at in range(1, len(firsts)):
        firsts[at] += firsts[at - 1]
    return firsts, shift


@inlined
def _hidden_below(hidden: Vector, bins: tuple[Array, int], key: int) -> int:
    firsts, shift = bins
    at = min(key >> shift, len(firsts) - 2)
    return _first_above(hidden, firsts[at], firsts[at + 1] - firsts[at], key - 1, False)


@stage
def _leave_out_hidden(items: Array, span: Array, latest: int, keys: Vector, call: Any, bins: tuple[Array, int]) -> None:
    """Take the hidden edges out of the degrees, and keep at most the `latest` of the rest, unless that is -1."""
    keys, hidden = as_dense(keys), as_dense(call.hidden)
    for at in range(*bounds_of(span)):
        start_key = (keys[at + span[TO_OWNER]] >> call.node_bits) * call.tree_stride + items[START, at]
        first = _hidden_below(hidden, bins, start_key)
        count = _hidden_below(hidden, bins, start_key + items[DEGREE, at]) - first
        items[FIRST_HIDDEN, at], items[HIDDEN, at] = first, count
        items[DEGREE, at] -= count
        if 0 <= latest < items[DEGREE, at]:
            older = items[DEGREE, at] - latest
            skipped = skipped_before(items, at, older, hidden, call.tree_stride) if count else 0
            items[START, at] += older + skipped
            items[DEGREE, at], items[FIRST_HIDDEN, at], items[HIDDEN, at] = latest, first + skipped, count - skipped


@stage
def list_items(graph: Any, call: Any, hop: int, keys: Vector) -> tuple[Array, int]:
    """The items, and how many edges they get if weights are left aside: -1 if the graph holds a bad value."""
    items, mask, total = np.empty((ITEM_FIELDS, _lay_out(call, hop)), np.int64), (1 << call.node_bits) - 1, 0
    bins = _bins_of(call.hidden)
    for at in range(len(call.spans)):
        rule, span = call.rules[hop, at], call.spans[at]
        fanout = rule[FANOUT]
        if not _find_columns(items, span, rule[SHIFT], keys, mask, graph.colptr, len(graph.row)):
            return items, -1
        is_timed = rule[IS_TIMED] and len(call.seed_time)
        latest, hides = fanout if is_timed and call.latest else -1, len(call.hidden) > 0
        if is_timed and not _cut_by_time(items, span, -1 if hides else latest, keys, graph, call):
            return items, -1
        if hides:
            _leave_out_hidden(items, span, latest, keys, call, bins)
        for item in range(*bounds_of(span)):
            items[COUNT, item] = count = edges_taken(items[DEGREE, item], fanout, call.replace)
            total = min(total + count, TOO_MANY)
    return items, total
