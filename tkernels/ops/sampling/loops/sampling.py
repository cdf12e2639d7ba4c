"""A hop over all types in one call, `advance`.

Each inner loop makes one kind of random access, and so can prefetch it. A node of the sample is known by its key,
`tree << node_bits | id`. Vectors that are not the graph's are contiguous int64.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.types import boolean, int64

from tkernels.cpu.compiling import inlined, loop
from tkernels.cpu.memory import VECTOR, Vector, as_dense, prefetch
from tkernels.ops.numbering.loops.hashing import TABLE, Table, code_in, home_slot, next_slot, number_by_hash
from tkernels.ops.sampling.loops.draws import below, step
from tkernels.ops.sampling.loops.items import AHEAD, COUNT, DEGREE, MATRIX, OWNER, RULE, START, STATE, Array, list_items
from tkernels.ops.sampling.rules import FANOUT, IS_WEIGHTED


class Columns(NamedTuple):
    """The parts of a `Graph`. One that it lacks is empty."""

    colptr: Vector
    row: Vector
    edge_ids: Vector
    times: Vector
    are_times_of_nodes: bool
    num_sources: int


class Call(NamedTuple):
    """A `Request` and its `Rules`, and the counts of `Found`, which start as zeros."""

    first_nodes: Array
    rules: Array
    node_counts: Array
    edge_counts: Array
    seed_time: Vector
    random_seed: int
    first_position: int
    node_bits: int
    replace: bool
    disjoint: bool
    latest: bool


_COLUMNS = types.NamedTuple([*[VECTOR] * 4, boolean, int64], Columns)
_CALL = types.NamedTuple([int64[::1], int64[:, :, ::1], MATRIX, MATRIX, VECTOR, *[int64] * 3, *[boolean] * 3], Call)


@inlined
def _count_types(call: Call, hop: int, keys: Vector, begin: int, end: int) -> None:
    """The keys from `begin` to `end` are in the order of their types."""
    for kind in range(len(call.first_nodes) - 1):
        low, high = begin, end
        while low < high:
            middle = (low + high) >> 1
            if keys[middle] & ((1 << call.node_bits) - 1) < call.first_nodes[kind + 1]:
                low = middle + 1
            else:
                high = middle
        call.node_counts[hop, kind], begin = low - begin, low


@loop(_CALL, VECTOR, VECTOR)
def make_keys(call: Call, seeds: Vector, keys: Vector) -> bool:
    """False if a seed is no node."""
    for at in range(len(seeds)):
        seed = seeds[at]
        if not 0 <= seed < call.first_nodes[-1]:
            return False
        keys[at] = (at << call.node_bits if call.disjoint else 0) | seed
    _count_types(call, 0, keys, 0, len(keys))
    return True


@inlined
def _floyd(state: Any, start: int, degree: int, places: Vector, first: int, count: int, marks: Table) -> None:
    """The set of taken offsets is `marks`, of which only those above `first` are this node's, so none is ever wiped."""
    spare = degree - count
    if degree <= len(marks):
        for draw in range(count):
            offset = below(step(state, draw), spare + draw + 1)
            offset = spare + draw if marks[np.uint64(offset)] > first else offset
            marks[np.uint64(offset)] = first + 1
            places[first + draw] = start + offset
        return
    mask = len(marks) - 1
    for draw in range(count):
        offset = below(step(state, draw), spare + draw + 1)
        slot = offset & mask  # It is random already.
        while marks[slot] > first:
            if places[marks[slot] - 1] == start + offset:
                offset = spare + draw
                slot = offset & mask
            else:
                slot = (slot + 1) & mask
        marks[slot] = first + draw + 1
        places[first + draw] = start + offset


@inlined
def _choose_places(call: Call, hop: int, items: Array, marks: Table, places: Vector, owners: Vector) -> None:
    rules, first = call.rules[hop], 0
    for at in range(items.shape[1]):
        rule, state, start, degree = items[RULE, at], items[STATE, at], items[START, at], items[DEGREE, at]
        owner, count, repeats = items[OWNER, at], items[COUNT, at], call.replace and rules[rule, FANOUT] >= 0
        if rules[rule, IS_WEIGHTED]:
            pass  # `weighted.choose_places` has done so.
        elif repeats or count == degree:
            for draw in range(count):
                places[first + draw] = start + (below(step(state, draw), degree) if repeats else draw)
        else:
            _floyd(state, start, degree, places, first, count, marks)
        for edge in range(first, first + count):
            owners[edge] = owner
        call.edge_counts[hop, rule] += count
        first += count


@inlined
def _read_edges(row: Vector, edge_ids: Vector, num_sources: int, places: Vector, sources: Vector) -> bool:
    """Look up each place's source, and turn it into an edge id unless `edge_ids` is empty. False for a bad source."""
    for edge in range(len(places)):
        if edge + AHEAD < len(places):
            prefetch(row, places[edge + AHEAD])
            if len(edge_ids):
                prefetch(edge_ids, places[edge + AHEAD])
        place = places[edge]
        source = row[place]
        if not 0 <= source < num_sources:
            return False
        sources[edge] = source
        if len(edge_ids):
            places[edge] = edge_ids[place]
    return True


@loop(VECTOR, int64, TABLE, boolean, int64)
def enter_nodes(keys: Vector, found: int, table: Table, is_direct: bool, salt: int) -> None:
    """Put the first `found` keys into an empty table. A repeated seed keeps its first position."""
    keys = as_dense(keys)
    for position in range(found):
        key = keys[position]
        slot = np.uint64(key) if is_direct else home_slot(key, salt, table)
        while keys[code_in(table, slot, position)] != key:
            slot = next_slot(table, slot)
        table[slot] = code_in(table, slot, position) + 1


@inlined
def _number_directly(sources: Vector, keys: Vector, found: int, table: Table) -> int:
    for edge in range(len(sources)):
        if edge + AHEAD < len(sources):
            prefetch(table, sources[edge + AHEAD])
        key = sources[edge]
        position = code_in(table, np.uint64(key), found)
        keys[found] = key
        table[np.uint64(key)] = position + 1
        sources[edge] = position
        found += position == found
    return found


@loop(_COLUMNS, _CALL, int64, MATRIX, TABLE, VECTOR, VECTOR, VECTOR, VECTOR, int64, TABLE, boolean, int64)
def advance(
    graph: Columns,
    call: Call,
    hop: int,
    items: Array,
    marks: Table,
    sources: Vector,
    owners: Vector,
    edges: Vector,
    keys: Vector,
    found: int,
    table: Table,
    is_direct: bool,
    salt: int,
) -> tuple[int, Array, int]:
    """Take the edges of a hop's items and number their sources, then size the next hop, so that it can be given room.

    Args:
        hop: -1, with no edges, only sizes the first.
        marks: Zeros. Their number is a power of two, and at least twice any count that is drawn.
        table: As for `number_by_hash`, unless it `is_direct` and has a slot for every key. If it is empty, the sources
            stay ids.

    Returns:
        How many `keys` have been found, and `list_items` of the next hop. Its -1 stands for any bad value.
    """
    sources, owners, edges, keys = as_dense(sources), as_dense(owners), as_dense(edges), as_dense(keys)
    if len(edges):
        _choose_places(call, hop, items, marks, edges, owners)
        if not _read_edges(graph.row, graph.edge_ids, graph.num_sources, edges, sources):
            return found, items, -1
    if len(edges) and len(table):
        known = found
        for edge in range(len(sources) if call.disjoint else 0):
            sources[edge] |= keys[owners[edge]] >> call.node_bits << call.node_bits
        if is_direct:
            found = _number_directly(sources, keys, known, table)
        else:
            found = number_by_hash(sources, sources, keys, known, table, salt)
        _count_types(call, hop + 1, keys, known, found)
    if hop + 1 == len(call.rules):
        return found, items, 0
    items, total = list_items(graph, call, hop + 1, keys)
    return found, items, total
