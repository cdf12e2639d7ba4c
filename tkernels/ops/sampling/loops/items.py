"""The items of a hop, which `sampling.rules` defines: a matrix with a row for each field, and what fills it."""

from typing import Any

import numpy as np
from numba.types import int64

from tkernels.cpu.compiling import inlined
from tkernels.cpu.memory import Vector, as_dense, prefetch
from tkernels.ops.sampling.loops.draws import step
from tkernels.ops.sampling.rules import FANOUT, IS_TIMED, SHIFT, STREAM, TARGET

MATRIX = int64[:, ::1]
Array = Any

# The node's position in the sample, its rule's number, its state in `draws`, its window, and how many edges it gets.
OWNER, RULE, STATE, START, DEGREE, COUNT = range(FIELDS := 6)
# Past any sample that is allowed. Sums stop here, and so cannot overflow.
TOO_MANY = 2**31
AHEAD = 32


@inlined
def edges_taken(eligible: int, fanout: int, replace: bool) -> int:
    return eligible if fanout < 0 else fanout if replace and eligible > 0 else min(eligible, fanout)


@inlined
def _pair_up(rules: Array, counts: Array, hop: int, random_seed: int, first_position: int) -> Array:
    # Where each type's frontier begins: in the sample, and among the nodes of its type.
    begins, found = np.empty((2, counts.shape[1]), np.int64), 0
    for earlier in range(hop + 1):
        for kind in range(counts.shape[1]):
            begins[0, kind] = found
            begins[1, kind] = begins[1, kind] + counts[earlier - 1, kind] if earlier else first_position
            found += counts[earlier, kind]
    length = 0
    for rule in range(len(rules)):
        length += counts[hop, rules[rule, TARGET]] if rules[rule, FANOUT] else 0
    items, at = np.empty((FIELDS, length), np.int64), 0
    for rule in range(len(rules)):
        kind, stream_state = rules[rule, TARGET], step(step(random_seed, 0), rules[rule, STREAM])
        for node in range(counts[hop, kind] if rules[rule, FANOUT] else 0):
            items[OWNER, at], items[RULE, at] = begins[0, kind] + node, rule
            items[STATE, at] = step(stream_state, begins[1, kind] + node)
            at += 1
    return items


@inlined
def _find_columns(items: Array, rules: Array, keys: Vector, mask: int, colptr: Vector, edges: int) -> bool:
    length = items.shape[1]
    for at in range(length):
        items[START, at] = (keys[items[OWNER, at]] & mask) + rules[items[RULE, at], SHIFT]
    for at in range(length):
        if at + AHEAD < length:
            prefetch(colptr, items[START, at + AHEAD])
        start, end = colptr[items[START, at]], colptr[items[START, at] + 1]
        if not 0 <= start <= end <= edges:
            return False
        items[START, at], items[DEGREE, at] = start, end - start
    return True


@inlined
def _cut_by_time(items: Array, rules: Array, keys: Vector, graph: Any, call: Any) -> bool:
    length, row, times, by_node = items.shape[1], graph.row, graph.times, graph.are_times_of_nodes
    for at in range(length):
        later = min(at + AHEAD, length - 1)
        is_read = (items[DEGREE, later] > 0) & (rules[items[RULE, later], IS_TIMED] > 0)
        prefetch(row if by_node else times, (items[START, later] + (items[DEGREE, later] >> 1)) * is_read)
        if not rules[items[RULE, at], IS_TIMED]:
            continue
        limit, fanout = call.seed_time[keys[items[OWNER, at]] >> call.node_bits], rules[items[RULE, at], FANOUT]
        start = items[START, at]
        low, end = start, start + items[DEGREE, at]
        while low < end:
            middle = (low + end) >> 1
            entry = row[middle] if by_node else middle
            if not 0 <= entry < len(times):
                return False
            if times[entry] <= limit:
                low = middle + 1
            else:
                end = middle
        start = max(start, end - fanout) if call.latest and fanout >= 0 else start
        items[START, at], items[DEGREE, at] = start, end - start
    return True


@inlined
def list_items(graph: Any, call: Any, hop: int, keys: Vector) -> tuple[Array, int]:
    """The items, and how many edges they get if weights are left aside: -1 if the graph holds a bad value."""
    rules, keys, total = call.rules[hop], as_dense(keys), 0
    items = _pair_up(rules, call.node_counts, hop, call.random_seed, call.first_position)
    if not _find_columns(items, rules, keys, (1 << call.node_bits) - 1, graph.colptr, len(graph.row)):
        return items, -1
    if len(call.seed_time) and not _cut_by_time(items, rules, keys, graph, call):
        return items, -1
    for at in range(items.shape[1]):
        items[COUNT, at] = edges_taken(items[DEGREE, at], rules[items[RULE, at], FANOUT], call.replace)
        total = min(total + items[COUNT, at], TOO_MANY)
    return items, total
