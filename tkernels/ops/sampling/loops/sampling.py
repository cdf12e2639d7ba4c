"""The loops of one hop of uniform sampling.

Each makes one kind of random access, and so can prefetch it. A node of the sample is known by its key,
`tree << node_bits | id`. Vectors that are not the graph's are contiguous int64.
"""

from typing import Any

import numpy as np
from numba.types import boolean, int64

from tkernels.cpu.compiling import inlined, loop
from tkernels.cpu.memory import VECTOR, Vector, as_dense, prefetch
from tkernels.ops.numbering.loops.hashing import TABLE, Table, code_in, home_slot, next_slot, number_by_hash
from tkernels.ops.sampling.loops.draws import below, step

_AHEAD = 32
# Past any sample that is allowed. Sums stop here, and so cannot overflow.
TOO_MANY = 2**31


@loop(VECTOR, int64, int64, VECTOR)
def make_keys(seeds: Vector, num_nodes: int, tree_step: int, keys: Vector) -> bool:
    """False if a seed is no node."""
    for at in range(len(seeds)):
        seed = seeds[at]
        if not 0 <= seed < num_nodes:
            return False
        keys[at] = at * tree_step + seed
    return True


@loop(VECTOR, int64, VECTOR, int64, VECTOR, VECTOR)
def find_columns(frontier: Vector, node_bits: int, colptr: Vector, edges: int, starts: Vector, degrees: Vector) -> bool:
    """False if `colptr` falls or overruns."""
    frontier, starts, degrees, mask = as_dense(frontier), as_dense(starts), as_dense(degrees), (1 << node_bits) - 1
    for at in range(len(frontier)):
        if at + _AHEAD < len(frontier):
            prefetch(colptr, frontier[at + _AHEAD] & mask)
        start, end = colptr[frontier[at] & mask], colptr[(frontier[at] & mask) + 1]
        if not 0 <= start <= end <= edges:
            return False
        starts[at] = start
        degrees[at] = end - start
    return True


@loop(VECTOR, int64, boolean, VECTOR)
def count_edges(degrees: Vector, fanout: int, replace: bool, counts: Vector) -> int:
    """How many edges each node gets, and their sum."""
    degrees, counts, total = as_dense(degrees), as_dense(counts), 0
    for at in range(len(degrees)):
        degree = degrees[at]
        count = degree if fanout < 0 else fanout if replace and degree > 0 else min(degree, fanout)
        counts[at] = count
        total = min(total + count, TOO_MANY)
    return total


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


@loop(VECTOR, VECTOR, VECTOR, boolean, int64, int64, int64, TABLE, VECTOR, VECTOR)
def choose_edges(
    starts: Vector,
    degrees: Vector,
    counts: Vector,
    replace: bool,
    random_seed: int,
    stream: int,
    first_position: int,
    marks: Table,
    places: Vector,
    owners: Vector,
) -> None:
    """Each edge's place in the graph, and the position of the node that it was taken for.

    `marks` holds zeros, and its length is a power of two and at least twice any count that is drawn.
    """
    starts, degrees, counts = as_dense(starts), as_dense(degrees), as_dense(counts)
    places, owners = as_dense(places), as_dense(owners)
    stream_state, first = step(step(random_seed, 0), stream), 0
    for at in range(len(starts)):
        start, degree, count = starts[at], degrees[at], counts[at]
        state = step(stream_state, first_position + at)
        if replace or count == degree:
            for draw in range(count):
                places[first + draw] = start + (below(step(state, draw), degree) if replace else draw)
        else:
            _floyd(state, start, degree, places, first, count, marks)
        for edge in range(first, first + count):
            owners[edge] = first_position + at
        first += count


@loop(VECTOR, VECTOR, int64, VECTOR, VECTOR)
def read_edges(row: Vector, edge_ids: Vector, num_sources: int, places: Vector, sources: Vector) -> bool:
    """Look up each place's source, and turn it into an edge id unless `edge_ids` is empty. False for a bad source."""
    places, sources = as_dense(places), as_dense(sources)
    for edge in range(len(places)):
        if edge + _AHEAD < len(places):
            prefetch(row, places[edge + _AHEAD])
            if len(edge_ids):
                prefetch(edge_ids, places[edge + _AHEAD])
        place = places[edge]
        source = row[place]
        if not 0 <= source < num_sources:
            return False
        sources[edge] = source
        if len(edge_ids):
            places[edge] = edge_ids[place]
    return True


@loop(VECTOR, VECTOR, VECTOR, int64)
def add_trees(sources: Vector, owners: Vector, keys: Vector, node_bits: int) -> None:
    """Turn ids into keys, in the tree of each edge's owner."""
    sources, owners, keys = as_dense(sources), as_dense(owners), as_dense(keys)
    for edge in range(len(sources)):
        sources[edge] |= keys[owners[edge]] >> node_bits << node_bits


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


@loop(VECTOR, VECTOR, int64, TABLE, boolean, int64)
def number_nodes(sources: Vector, keys: Vector, found: int, table: Table, is_direct: bool, salt: int) -> int:
    """Turn `sources` from keys into positions, as `number_by_hash` does. A direct table has a slot for every key."""
    sources, keys = as_dense(sources), as_dense(keys)
    if not is_direct:
        return number_by_hash(sources, sources, keys, found, table, salt)
    for edge in range(len(sources)):
        if edge + _AHEAD < len(sources):
            prefetch(table, sources[edge + _AHEAD])
        key = sources[edge]
        position = code_in(table, np.uint64(key), found)
        keys[found] = key
        table[np.uint64(key)] = position + 1
        sources[edge] = position
        found += position == found
    return found
