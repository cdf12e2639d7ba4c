"""The loops that take a hop's edges and number their sources. One call of `advance` does this for all the edge types.

The work is split so that each inner loop makes only one kind of random access, which it can then prefetch. A node of
the sample is known by its *key*, `tree << node_bits | id`. Vectors that are not the graph's are contiguous int64.

A `@loop` is compiled where it is defined, so the functions that it calls stand above it, and `advance` comes last.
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
    COUNT,
    DEGREE,
    HIDDEN,
    MATRIX,
    PREFETCH_DISTANCE,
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

# Floyd's method has at least this many marks. A window of up to this length has a mark for each edge, and never probes.
_FEWEST_MARKS = 2**11
# So many edges are prefetched in a loop of their own, in which more misses are in flight than amid other work.
_BURST = 256


class GraphVectors(NamedTuple):
    """The tensors of a `Graph`. One that the graph lacks is empty."""

    colptr: Vector
    row: Vector
    edge_ids: Vector
    times: Vector
    are_times_of_nodes: bool
    num_sources: int


class SamplingTask(NamedTuple):
    """A `Request` and its `Rules`, with the arrays that the loops fill."""

    first_nodes: Array
    rules: Array
    node_counts: Array  # As in `FlatSample`. It starts as zeros.
    edge_counts: Array  # As in `FlatSample`. It starts as zeros.
    spans: Array  # Those of the next hop. See `loops.items`.
    seed_time: Vector
    hidden: Vector
    tree_stride: int
    random_seed: int
    node_bits: int  # How many low bits of a key hold the node's id.
    replace: bool
    disjoint: bool
    latest: bool


_GRAPH = types.NamedTuple([VECTOR, VECTOR, VECTOR, VECTOR, boolean, int64], GraphVectors)
_TASK = types.NamedTuple(
    [
        int64[::1],  # first_nodes
        int64[:, :, ::1],  # rules
        *[MATRIX] * 3,  # node_counts, edge_counts, spans
        *[VECTOR] * 2,  # seed_time, hidden
        *[int64] * 3,  # tree_stride, random_seed, node_bits
        *[boolean] * 3,  # replace, disjoint, latest
    ],
    SamplingTask,
)


# Keys


@inlined
def _count_types(task: SamplingTask, hop: int, keys: Vector, begin: int, end: int) -> None:
    """Fill `task.node_counts[hop]` from the keys from `begin` to `end`, which are in the order of their types."""
    id_mask = (1 << task.node_bits) - 1
    for kind in range(len(task.first_nodes) - 1):
        low, high = begin, end
        while low < high:
            middle = (low + high) >> 1
            if keys[middle] & id_mask < task.first_nodes[kind + 1]:
                low = middle + 1
            else:
                high = middle
        task.node_counts[hop, kind] = low - begin
        begin = low


@loop(_TASK, VECTOR, VECTOR)
def make_keys(task: SamplingTask, seeds: Vector, keys: Vector) -> bool:
    """Write the seeds' keys, and count them by type. Return False if a seed is out of range."""
    for at in range(len(seeds)):
        seed = seeds[at]
        if not 0 <= seed < task.first_nodes[-1]:
            return False
        tree = at if task.disjoint else 0
        keys[at] = tree << task.node_bits | seed
    _count_types(task, 0, keys, 0, len(keys))
    return True


@loop(VECTOR, int64, VECTOR, VECTOR)
def split_keys(keys: Vector, node_bits: int, nodes: Vector, trees: Vector) -> None:
    """Unpack the first keys into `nodes` and `trees`."""
    keys, nodes, trees = as_dense(keys), as_dense(nodes), as_dense(trees)
    id_mask = (1 << node_bits) - 1
    for at in range(len(nodes)):
        key = keys[at]
        nodes[at] = key & id_mask
        trees[at] = key >> node_bits


# Choosing a hop's edges


@inlined
def _new_marks(task: SamplingTask, hop: int, edges: int) -> Table:
    """The marks for `_floyd`. Their number is a power of two, and at least four times any item's count."""
    length = _FEWEST_MARKS
    if not task.replace:
        for rule in range(len(task.spans)):
            while length < 4 * min(task.rules[hop, rule, FANOUT], edges):
                length *= 2
    return np.zeros(length, np.uint32)


@inlined
def _floyd(state: Any, start: int, degree: int, places: Vector, first: int, count: int, marks: Table) -> None:
    """Draw `count` different places from a window by Floyd's method, and write them from `places[first]` on.

    `marks` is the set of the offsets that are taken. This item writes only marks above `first`, and earlier items wrote
    only lower ones. So a lower mark counts as empty, and the set never has to be cleared.
    """
    spare = degree - count
    if degree <= len(marks):  # Each offset has a mark of its own.
        for draw in range(count):
            offset = below(step(state, draw), spare + draw + 1)
            offset = spare + draw if marks[np.uint64(offset)] > first else offset
            marks[np.uint64(offset)] = first + 1
            places[first + draw] = start + offset
        return

    # The marks are a hash table with linear probing. A mark is one more than the index of its edge in `places`.
    mask = len(marks) - 1
    for draw in range(count):
        offset = below(step(state, draw), spare + draw + 1)
        slot = offset & mask  # The offset is random, so it needs no hashing.
        while marks[slot] > first:
            if places[marks[slot] - 1] == start + offset:
                offset = spare + draw
                slot = offset & mask
            else:
                slot = (slot + 1) & mask
        marks[slot] = first + draw + 1
        places[first + draw] = start + offset


@stage
def _choose_places(
    items: Array, span: Array, rule: Array, replace: bool, marks: Table, places: Vector, owners: Vector, taken: int
) -> int:
    """Write the places and owners of a span's edges after the `taken` edges that are there, and return their count.

    If the rule is weighted, `loops.weighted` has written the places already, and only the owners are missing.
    """
    places, owners = as_dense(places), as_dense(owners)
    stream_state, to_position, to_owner = span[STATE], span[TO_POSITION], span[TO_OWNER]
    is_uniform = not rule[IS_WEIGHTED]
    with_replacement = replace and rule[FANOUT] >= 0
    first = taken
    for at in range(*bounds_of(span)):
        start, degree, count = items[START, at], items[DEGREE, at], items[COUNT, at]
        state = step(stream_state, at + to_position)
        if is_uniform and (with_replacement or count == degree):
            for draw in range(count):
                offset = below(step(state, draw), degree) if with_replacement else draw
                places[first + draw] = start + offset
        elif is_uniform:
            _floyd(state, start, degree, places, first, count, marks)

        for edge in range(first, first + count):
            owners[edge] = at + to_owner
        first += count
    return first - taken


@stage
def _skip_hidden(items: Array, task: SamplingTask, places: Vector) -> None:
    """Move each place past the hidden edges before it in its window. It was chosen as if those took no room."""
    places, hidden = as_dense(places), as_dense(task.hidden)
    first = 0
    for at in range(items.shape[1]):
        if items[HIDDEN, at]:
            for edge in range(first, first + items[COUNT, at]):
                offset = places[edge] - items[START, at]
                places[edge] += skipped_before(items, at, offset, hidden, task.tree_stride)
        first += items[COUNT, at]


@stage
def _read_edges(row: Vector, edge_ids: Vector, num_sources: int, places: Vector, sources: Vector) -> bool:
    """Write the source of each place, and replace the place by its edge's id. Return False if a source is bad.

    If `edge_ids` is empty, the places are the ids already.
    """
    places, sources = as_dense(places), as_dense(sources)
    for first in range(0, len(places), _BURST):
        stop = min(first + _BURST, len(places))
        for edge in range(first, stop):
            prefetch(row, places[edge])
        for edge in range(first, stop if len(edge_ids) else first):
            prefetch(edge_ids, places[edge])

        for edge in range(first, stop):
            place = places[edge]
            source = row[place]
            if not 0 <= source < num_sources:
                return False
            sources[edge] = source
            if len(edge_ids):
                places[edge] = edge_ids[place]
    return True


# Numbering their sources. A slot of `table` holds one more than a key's position, or 0 if it is empty. The table is
# a hash table, as for `number_by_hash`, unless it `is_direct` and is indexed by the key itself.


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
    """Turn `sources` from ids into keys. Each is in the tree of its edge's owner."""
    sources, owners, keys = as_dense(sources), as_dense(owners), as_dense(keys)
    for edge in range(len(sources)):
        tree = keys[owners[edge]] >> node_bits
        sources[edge] |= tree << node_bits


@stage
def _number_nodes(sources: Vector, keys: Vector, found: int, table: Table, is_direct: bool, salt: int) -> int:
    """Turn `sources` from keys into positions, append the new keys to the `found` ones, and return the new count."""
    sources, keys = as_dense(sources), as_dense(keys)
    if not is_direct:
        return number_by_hash(sources, sources, keys, found, table, salt)

    for edge in range(len(sources)):
        if edge + PREFETCH_DISTANCE < len(sources):
            prefetch(table, sources[edge + PREFETCH_DISTANCE])
        key = sources[edge]
        position = code_in(table, np.uint64(key), found)
        # Every key is appended, but only a new one is counted. That avoids a branch that could not be predicted.
        keys[found] = key
        table[np.uint64(key)] = position + 1
        sources[edge] = position
        found += position == found
    return found


# A whole hop


@loop(_GRAPH, _TASK, int64, MATRIX, VECTOR, VECTOR, VECTOR, VECTOR, int64, TABLE, boolean, int64)
def advance(
    graph: GraphVectors,
    task: SamplingTask,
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
    """Take a hop's edges and number their sources. Then list the next hop's items, so that it can be given room.

    Args:
        hop: A call with -1 and no edges only lists the items of the first hop.
        sources: An output, as are `owners` and `edges`. All three have exactly one entry for each edge of the hop.
        found: How many of `keys` are in use.
        table: If it is empty, the sources are not numbered, and stay ids.

    Returns:
        How many keys are now in use, the next hop's items, and its count of edges. That is -1 after a bad value.
    """
    if len(edges):
        marks = _new_marks(task, hop, len(edges))
        taken = 0
        for at in range(len(task.spans)):
            span, rule = task.spans[at], task.rules[hop, at]
            count = _choose_places(items, span, rule, task.replace, marks, edges, owners, taken)
            task.edge_counts[hop, at] = count
            taken += count
        if len(task.hidden):
            _skip_hidden(items, task, edges)
        if not _read_edges(graph.row, graph.edge_ids, graph.num_sources, edges, sources):
            return found, items, -1

    if len(edges) and len(table):
        if task.disjoint:
            _add_trees(sources, owners, keys, task.node_bits)
        found_before = found
        found = _number_nodes(sources, keys, found, table, is_direct, salt)
        _count_types(task, hop + 1, keys, found_before, found)

    if hop + 1 == len(task.rules):
        return found, items, 0
    items, next_edges = list_items(graph, task, hop + 1, keys)
    return found, items, next_edges
