"""The loops that list a hop's items, and find each one's window and count of edges.

An item is a node of the frontier together with a rule (see `tkernels.ops.sampling.rules`). The items of one rule lie
side by side, and are called its *span*. The array `items` has a column for each item, and the array `spans` has a row
for each rule.

`graph` and `task` are the `GraphVectors` and the `SamplingTask` of `loops.sampling`.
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

# The fields of an item. The two about hidden edges are set only if the call hides any.
START = 0  # The first place of its window.
DEGREE = 1  # How many visible edges its window has.
FIRST_HIDDEN = 2  # The index of the first hidden key in its window.
HIDDEN = 3  # How many hidden keys lie in its window.
COUNT = 4  # How many edges it gets.
ITEM_FIELDS = 5

# The fields of a span.
FIRST = 0  # The number of its first item.
STOP = 1  # The number after that of its last item.
TO_OWNER = 2  # Added to an item's number, it gives the node's position in the sample.
TO_POSITION = 3  # Added to an item's number, it gives the node's position among the nodes of its type.
STATE = 4  # The `stream_state` of `draws`.
SPAN_FIELDS = 5

# More edges than any sample may have. Sums of counts stop here, and so cannot overflow.
TOO_MANY = 2**31
PREFETCH_DISTANCE = 32
# So many binary searches take their steps in turn.
_SEARCHES_AT_A_TIME = 128
# As a limit on a window's latest edges, this keeps them all.
_KEEP_ALL = -1


@stage
def list_items(graph: Any, task: Any, hop: int, keys: Vector) -> tuple[Array, int]:
    """List a hop's items, and fill `task.spans`.

    Returns:
        The items, and how many edges they get if weights are ignored. That count is -1 if the graph holds a bad value.
    """
    items = np.empty((ITEM_FIELDS, _lay_out_spans(task, hop)), np.int64)
    id_mask = (1 << task.node_bits) - 1
    bins = _hidden_bins(task.hidden)
    hides_edges = len(task.hidden) > 0
    total = 0
    for at in range(len(task.spans)):
        rule, span = task.rules[hop, at], task.spans[at]
        fanout = rule[FANOUT]
        if not _find_columns(items, span, rule[SHIFT], keys, id_mask, graph.colptr, len(graph.row)):
            return items, -1

        # The strategy "last" counts only visible edges. So if any are hidden, it is applied after they are left out.
        is_timed = rule[IS_TIMED] and len(task.seed_time)
        latest = fanout if is_timed and task.latest else _KEEP_ALL
        if is_timed and not _cut_by_time(items, span, _KEEP_ALL if hides_edges else latest, keys, graph, task):
            return items, -1
        if hides_edges:
            _leave_out_hidden(items, span, latest, keys, task, bins)

        for item in range(*bounds_of(span)):
            count = edges_taken(items[DEGREE, item], fanout, task.replace)
            items[COUNT, item] = count
            total = min(total + count, TOO_MANY)
    return items, total


@inlined
def edges_taken(eligible: int, fanout: int, replace: bool) -> int:
    """How many edges an item gets, if it has so many to choose from."""
    if fanout < 0:
        return eligible
    if replace and eligible > 0:
        return fanout
    return min(eligible, fanout)


@inlined
def bounds_of(span: Array) -> tuple[int, int]:
    """The range of a span's items.

    The `max` shows the compiler that no item's number is negative, so it drops the check for an index from the end.
    """
    return max(span[FIRST], 0), span[STOP]


@stage
def _lay_out_spans(task: Any, hop: int) -> int:
    """Fill `task.spans`, and return the number of items."""
    rules, spans, counts = task.rules[hop], task.spans, task.node_counts

    # Find where the frontier of each node type begins. One array holds both answers, which saves an allocation.
    in_sample, in_type = 0, 1
    begins = np.zeros((2, counts.shape[1]), np.int64)
    found = 0
    for earlier in range(hop + 1):
        for kind in range(counts.shape[1]):
            begins[in_sample, kind] = found
            found += counts[earlier, kind]
            if earlier < hop:
                begins[in_type, kind] += counts[earlier, kind]

    items = 0
    for rule in range(len(rules)):
        kind = rules[rule, TARGET]
        spans[rule, FIRST] = items
        spans[rule, TO_OWNER] = begins[in_sample, kind] - items
        spans[rule, TO_POSITION] = begins[in_type, kind] - items
        if rules[rule, FANOUT] != 0:
            items += counts[hop, kind]
        spans[rule, STOP] = items
        spans[rule, STATE] = step(step(task.random_seed, 0), rules[rule, STREAM])
    return items


@stage
def _find_columns(
    items: Array, span: Array, shift: int, keys: Vector, id_mask: int, colptr: Vector, num_edges: int
) -> bool:
    """Set each item's window to its whole column. Return False if `colptr` holds a bad value."""
    keys = as_dense(keys)
    stop, to_owner = span[STOP], span[TO_OWNER]
    for at in range(*bounds_of(span)):
        if at + PREFETCH_DISTANCE < stop:
            prefetch(colptr, (keys[at + to_owner + PREFETCH_DISTANCE] & id_mask) + shift)
        column = (keys[at + to_owner] & id_mask) + shift
        start, end = colptr[column], colptr[column + 1]
        if not 0 <= start <= end <= num_edges:
            return False
        items[START, at] = start
        items[DEGREE, at] = end - start
    return True


# Times


@stage
def _cut_by_time(items: Array, span: Array, latest: int, keys: Vector, graph: Any, task: Any) -> bool:
    """Drop the edges that are later than each item's seed, and keep at most the `latest` of the rest.

    A group of binary searches takes its steps in turn, so that each one's next read is fetched during the others'
    steps. Meanwhile a search keeps its low end in the item's `COUNT`, and its remaining length in `DEGREE`.

    Returns:
        False if `row` holds a bad value.
    """
    row, times, by_node = graph.row, graph.times, graph.are_times_of_nodes
    keys = as_dense(keys)
    to_owner = span[TO_OWNER]
    unfinished = np.empty(_SEARCHES_AT_A_TIME, np.uint32)
    for first in range(span[FIRST], span[STOP], _SEARCHES_AT_A_TIME):
        stop = min(first + _SEARCHES_AT_A_TIME, span[STOP])
        starts = items[START, first:stop]
        lengths = items[DEGREE, first:stop]
        lows = items[COUNT, first:stop]

        # These loops multiply by comparisons and add them, because branches on the data would be mispredicted.
        num_unfinished = 0
        for at in range(stop - first):
            lows[at] = starts[at]
            unfinished[num_unfinished] = at
            prefetch(row if by_node else times, (starts[at] + (lengths[at] >> 1)) * (lengths[at] > 0))
            num_unfinished += lengths[at] > 0

        while num_unfinished:
            searches = num_unfinished
            num_unfinished = 0
            for search in range(searches):
                item = unfinished[search]
                low, length = lows[item], lengths[item]
                middle = low + (length >> 1)
                time_index = row[middle] if by_node else middle
                if not 0 <= time_index < len(times):
                    return False
                is_early = times[time_index] <= task.seed_time[keys[first + to_owner + item] >> task.node_bits]
                low += is_early * ((length >> 1) + 1)
                length = (length - is_early) >> 1
                prefetch(row if by_node else times, low + (length >> 1))
                lows[item], lengths[item] = low, length
                unfinished[num_unfinished] = item
                num_unfinished += length > 0

        for at in range(stop - first):
            end = lows[at]
            start = starts[at] if latest < 0 else max(starts[at], end - latest)
            starts[at] = start
            lengths[at] = end - start
    return True


# Hidden edges. `hidden` is the `keys` of `tkernels.ops.sampling.hiding.Hidden`.


@stage
def _leave_out_hidden(items: Array, span: Array, latest: int, keys: Vector, task: Any, bins: tuple[Array, int]) -> None:
    """Take the hidden edges out of each item's degree, and keep at most the `latest` of the visible ones."""
    keys, hidden = as_dense(keys), as_dense(task.hidden)
    for at in range(*bounds_of(span)):
        tree = keys[at + span[TO_OWNER]] >> task.node_bits
        start_key = tree * task.tree_stride + items[START, at]
        first = _count_hidden_below(hidden, bins, start_key)
        count = _count_hidden_below(hidden, bins, start_key + items[DEGREE, at]) - first
        items[FIRST_HIDDEN, at] = first
        items[HIDDEN, at] = count
        items[DEGREE, at] -= count

        if 0 <= latest < items[DEGREE, at]:
            # Move the window's start past the older visible edges, and past the hidden ones among them.
            older = items[DEGREE, at] - latest
            skipped = skipped_before(items, at, older, hidden, task.tree_stride) if count else 0
            items[START, at] += older + skipped
            items[DEGREE, at] = latest
            items[FIRST_HIDDEN, at] = first + skipped
            items[HIDDEN, at] = count - skipped


@inlined
def skipped_before(items: Array, at: int, offset: int, hidden: Vector, tree_stride: int) -> int:
    """How many hidden edges lie before the visible edge at this offset of an item's window. It must have some."""
    first = items[FIRST_HIDDEN, at]
    tree_key = hidden[first] // tree_stride * tree_stride if tree_stride else 0
    rank = tree_key + items[START, at] + offset - first
    return _first_above(hidden, first, items[HIDDEN, at], limit=rank, as_ranks=True) - first


@stage
def _hidden_bins(hidden: Vector) -> tuple[Array, int]:
    """A table that narrows a search of the hidden keys to about one key.

    Returns:
        `(firsts, shift)`, such that `firsts[b]` of the keys are below `b << shift`.
    """
    largest = hidden[len(hidden) - 1] if len(hidden) else 0
    shift = 0
    while largest >> shift > 4 * len(hidden):
        shift += 1

    firsts = np.zeros((largest >> shift) + 3, np.int64)
    for at in range(len(hidden)):
        firsts[(hidden[at] >> shift) + 1] += 1
    for at in range(1, len(firsts)):
        firsts[at] += firsts[at - 1]
    return firsts, shift


@inlined
def _count_hidden_below(hidden: Vector, bins: tuple[Array, int], key: int) -> int:
    firsts, shift = bins
    at = min(key >> shift, len(firsts) - 2)
    return _first_above(hidden, firsts[at], firsts[at + 1] - firsts[at], limit=key - 1, as_ranks=False)


@inlined
def _first_above(hidden: Vector, low: int, length: int, limit: int, as_ranks: bool) -> int:
    """Search `length` hidden keys from `low` for the first that is above `limit`, and return its index.

    With `as_ranks`, it compares each key's `Hidden.ranks_after`, which is the key less its index.
    """
    while length > 0:
        middle = low + (length >> 1)
        is_early = hidden[middle] - as_ranks * middle <= limit
        low += is_early * ((length >> 1) + 1)
        length = (length - is_early) >> 1
    return low
