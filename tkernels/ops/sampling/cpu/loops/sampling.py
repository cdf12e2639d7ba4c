"""A hop over all types in one call, `advance`.

Each inner loop makes one kind of random access, and so can prefetch it. A node of the sample is known by its key,
`tree << node_bits | id`. Vectors that are not the graph's are contiguous int64.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.types import boolean, int64

from tkernels.cpu.compiling import inlined, loop, stage
from tkernels.cpu.memory import VECTOR, Vector, as_dense, prefetch
from tkernels.ops.numbering.loops.hashing import TABLE, Table, code_in, home_slot, next_slot, number_by_hash
from tkernels.ops.sampling.cpu.loops.draws import below, step
from tkernels.ops.sampling.cpu.loops.items import (
    AHEAD,
    COUNT,
    DEGREE,
    HIDDEN,
    MATRIX,
    START,
    STATE,
    TO_OWNER,
    TO_POSITION,
    Array,
    bounds_of,
    list_items,
    skipped_before,
)
from tkernels.ops.sampling.cpu.loops.items import SPAN_FIELDS as SPAN_FIELDS
from tkernels.ops.sampling.rules import FANOUT, IS_WEIGHTED

# Degrees up to this need no probing in Floyd's method.
_FEWEST_MARKS = 2**11


class Columns(NamedTuple):
    """The parts of a `Graph`. One that it lacks is empty."""

    colptr: Vector
    row: Vector
    edge_ids: Vector
    times: Vector
    are_times_of_nodes: bool
    num_sources: int


class Call(NamedTuple):
    """A `Request` and its `Rules`, the counts of `Found`, which start as zeros, and room for the spans."""

    first_nodes: Array
    rules: Array
    node_counts: Array
    edge_counts: Array
    spans: Array
    seed_time: Vector
    hidden: Vector
    tree_stride: int
    random_seed: int
    first_position: int
    node_bits: int
    replace: bool
    disjoint: bool
    latest: bool


_COLUMNS = types.NamedTuple([*[VECTOR] * 4, boolean, int64], Columns)
_CALL = types.NamedTuple(
    [int64[::1], int64[:, :, ::1], *[MATRIX] * 3, VECTOR, VECTOR, *[int64] * 4, *[boolean] * 3], Call
)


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


@loop(VECTOR, int64, VECTOR, VECTOR)
def split_keys(keys: Vector, node_bits: int, nodes: Vector, trees: Vector) -> None:
    keys, nodes, trees = as_dense(keys), as_dense(nodes), as_dense(trees)
    for at in range(len(nodes)):
        nodes[at], trees[at] = keys[at] & ((1 << node_bits) - 1), keys[at] >> node_bits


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
def _new_marks(call: Call, hop: int, edges: int) -> Table:
    """Their number is a power of two, and at least four times any count that is drawn."""
    length = _FEWEST_MARKS
    for rule in range(0 if call.replace else len(call.spans)):
        while length < 4 * min(call.rules[hop, rule, FANOUT], edges):
            length *= 2
    return np.zeros(length, np.uint32)


@stage
def _choose_places(
    items: Array, span: Array, rule: Array, replace: bool, marks: Table, places: Vector, owners: Vector, taken: int
) -> int:
    """Write the places and owners of a span's edges after the `taken` that are there, and return how many they are."""
    places, owners, first = as_dense(places), as_dense(owners), taken
    stream_state, to_position, to_owner = span[STATE], span[TO_POSITION], span[TO_OWNER]
    is_uniform, repeats = not rule[IS_WEIGHTED], replace and rule[FANOUT] >= 0  # `weighted` places the others' edges.
    for at in range(*bounds_of(span)):
        start, degree, count = items[START, at], items[DEGREE, at], items[COUNT, at]
        state = step(stream_state, at + to_position)
        if is_uniform and (repeats or count == degree):
            for draw in range(count):
                places[first + draw] = start + (below(step(state, draw), degree) if repeats else draw)
        elif is_uniform:
            _floyd(state, start, degree, places, first, count, marks)
        for edge in range(first, first + count):
            owners[edge] = at + to_owner
        first += count
    return first - taken


@stage
def _skip_hidden(items: Array, call: Call, places: Vector) -> None:
    """The places were chosen as if the hidden edges took no room."""
    places, hidden, first = as_dense(places), as_dense(call.hidden), 0
    for at in range(items.shape[1]):
        if items[HIDDEN, at]:
            for edge in range(first, first + items[COUNT, at]):
                places[edge] += skipped_before(items, at, places[edge] - items[START, at], hidden, call.tree_stride)
        first += items[COUNT, at]


@stage
def _read_edges(row: Vector, edge_ids: Vector, num_sources: int, places: Vector, sources: Vector) -> bool:
    """Look up each place's source, and turn it into an edge id unless `edge_ids` is empty. False for a bad source."""
    places, sources = as_dense(places), as_dense(sources)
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


@stage
def _add_trees(sources: Vector, owners: Vector, keys: Vector, node_bits: int) -> None:
    """Turn ids into keys, in the tree of each edge's owner."""
    sources, owners, keys = as_dense(sources), as_dense(owners), as_dense(keys)
    for edge in range(len(sources)):
        sources[edge] |= keys[owners[edge]] >> node_bits << node_bits


@stage
def _number_nodes(sources: Vector, keys: Vector, found: int, table: Table, is_direct: bool, salt: int) -> int:
    """Turn `sources` from keys into positions."""
    sources, keys = as_dense(sources), as_dense(keys)
    if not is_direct:
        return number_by_hash(sources, sources, keys, found, table, salt)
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


@loop(_COLUMNS, _CALL, int64, MATRIX, VECTOR, VECTOR, VECTOR, VECTOR, int64, TABLE, boolean, int64)
def advance(
    graph: Columns,
    call: Call,
    hop: int,
    items: Array,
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
        table: As for `number_by_hash`, unless it `is_direct` and has a slot for every key. If it is empty, the sources
            stay ids.

    Returns:
        How many `keys` have been found, and `list_items` of the next hop. Its -1 stands for any bad value.
    """
    if len(edges):
        marks, taken = _new_marks(call, hop, len(edges)), 0
        for at in range(len(call.spans)):
            count = _choose_places(
                items, call.spans[at], call.rules[hop, at], call.replace, marks, edges, owners, taken
            )
            call.edge_counts[hop, at], taken = count, taken + count
        if len(call.hidden):
            _skip_hidden(items, call, edges)
        if not _read_edges(graph.row, graph.edge_ids, graph.num_sources, edges, sources):
            return found, items, -1
    if len(edges) and len(table):
        if call.disjoint:
            _add_trees(sources, owners, keys, call.node_bits)
        known, found = found, _number_nodes(sources, keys, found, table, is_direct, salt)
        _count_types(call, hop + 1, keys, known, found)
    if hop + 1 == len(call.rules):
        return found, items, 0
    items, total = list_items(graph, call, hop + 1, keys)
    return found, items, total
