"""The kernels that pick a hop's edges for all edge types at once, by the `rules`.

`totals` is that of `picking_kernels`, and the hop is numbered by `hop_numbering_kernels`. To pick its edges, its items
are treated as the seeds of a sample of one hop, which has `item_totals` of its own.

   enter    once: the seeds
1. lay out  find each rule's part of the frontier
2. count    each item's window and how many edges it gets
3. scan     the blocks' counts
4. draw     without replacement only: make a key of each draw and its item,
5. insert   and find the keys that repeat, as numbering does
6. pick     one edge a lane
   tally    once: each hop's nodes and edges by type
"""

from __future__ import annotations

from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import Value, Values, device_function, kernel
from tkernels.ops.sampling.gpu.picking_kernels import (
    _below,
    _empty_table,
    _end_by_time,
    _floyd_from_table,
    _owners,
    _step,
    edges_of_hop,
)


@device_function
def _first_above(values_ptr: Value, begin: Value, end: Value, limit: Value, live: Value) -> Value:
    """Among the values from `begin` to `end`, of which those up to a lane's `limit` come first."""
    low = tl.full(limit.shape, 0, tl.int32) + begin.to(tl.int32)
    found, _ = _end_by_time(low, tl.where(live, end.to(tl.int32), low), limit, values_ptr, values_ptr, 0, False)
    return found


@device_function
def _run_of(values_ptr: Value, begin: Value, end: Value, least: Value, bound: Value, live: Value) -> Values:
    """Where the values from `least` up to `bound` begin, and how many they are."""
    first = _first_above(values_ptr, begin, end, least - 1, live)
    return first, _first_above(values_ptr, begin, end, bound - 1, live) - first


@device_function
def _frontier_of(kind: Value, live: Value, nodes_ptr: Value, first_nodes_ptr: Value, hop_ptr: Value) -> Values:
    """Where the nodes of each type that a hop expands begin, and how many they are. `hop_ptr` is `totals + 2 * hop`."""
    least, bound = (
        tl.load(first_nodes_ptr + kind, mask=live, other=0),
        tl.load(first_nodes_ptr + kind + 1, mask=live, other=0),
    )
    return _run_of(nodes_ptr, tl.load(hop_ptr + 1), tl.load(hop_ptr + 3), least, bound, live)


@device_function
def _tree_key(tree_ptr: Value, owner: Value, live: Value, tree_stride: Value) -> Value:
    """What a key of `hiding.Hidden` adds to a place."""
    key = tl.zeros(owner.shape, tl.int64)
    if tree_ptr is not None:
        key = tl.load(tree_ptr + owner, mask=live, other=0) * tree_stride
    return key


@kernel
def _enter_seeds_kernel(
    totals_ptr: Value,
    nodes_ptr: Value,
    tree_ptr: Value,
    keys_ptr: Value,
    seeds_ptr: Value,
    table_address: Value,
    table_vectors: Value,
    num_nodes: Value,
    seeds: Value,
    BLOCK: tl.constexpr,
) -> None:
    _empty_table(table_address, table_vectors, 4 * BLOCK)
    if tl.program_id(0) == 0:
        tl.store(totals_ptr + tl.arange(0, 4), tl.where(tl.arange(0, 4) == 3, seeds, 0))
    first = tl.program_id(0) * BLOCK
    while first < seeds:
        position = first + tl.arange(0, BLOCK)
        key = tl.load(seeds_ptr + position, mask=position < seeds, other=0)
        tl.store(nodes_ptr + position, key, mask=position < seeds)
        if tree_ptr is not None:
            tl.store(tree_ptr + position, position, mask=position < seeds)
            key += position.to(tl.int64) * num_nodes
        tl.store(keys_ptr + position, key, mask=position < seeds)
        first += tl.num_programs(0) * BLOCK


@kernel
def _lay_out_kernel(
    item_totals_ptr: Value,
    first_item_ptr: Value,
    begin_ptr: Value,
    known_ptr: Value,
    totals_ptr: Value,
    nodes_ptr: Value,
    first_nodes_ptr: Value,
    target_ptr: Value,
    fanout_ptr: Value,
    rules: Value,
    hop: Value,
    room: Value,
    LANES: tl.constexpr,
) -> None:
    # One program, with a rule a lane. `known` has a row for each hop: how many nodes of the target type came before.
    items = tl.full((), 0, tl.int64)
    first = 0
    while first < rules:
        rule = first + tl.arange(0, LANES)
        live, at = rule < rules, hop * rules + rule
        kind = tl.load(target_ptr + at, mask=live, other=0)
        begin, width = _frontier_of(kind, live, nodes_ptr, first_nodes_ptr, totals_ptr + 2 * hop)
        tl.store(begin_ptr + rule, begin, mask=live)
        tl.store(known_ptr + at + rules, tl.load(known_ptr + at, mask=live & (hop > 0), other=0) + width, mask=live)
        own = tl.where(tl.load(fanout_ptr + at, mask=live, other=0) != 0, width, 0).to(tl.int64)
        tl.store(first_item_ptr + rule, items + tl.cumsum(own, 0) - own, mask=live)
        items += tl.sum(own, 0)
        first += LANES
    # As in the scan, a hop that does not fit sets the flag and becomes an empty one.
    entry = tl.arange(0, 4)
    tl.store(item_totals_ptr + entry, tl.where(items > room, (entry == 0).to(tl.int64), tl.where(entry == 3, items, 0)))


@kernel
def _count_items_kernel(
    start_ptr: Value,
    bound_ptr: Value,
    state_ptr: Value,
    owner_ptr: Value,
    rule_ptr: Value,
    ends_ptr: Value,
    sums_ptr: Value,
    item_totals_ptr: Value,
    first_item_ptr: Value,
    begin_ptr: Value,
    known_ptr: Value,
    shift_ptr: Value,
    stream_ptr: Value,
    fanout_ptr: Value,
    is_timed_ptr: Value,
    nodes_ptr: Value,
    tree_ptr: Value,
    colptr_ptr: Value,
    time_ptr: Value,
    seed_time_ptr: Value,
    random_seed_ptr: Value,
    hidden_ptr: Value,
    hidden: Value,
    tree_stride: Value,
    rules: Value,
    hop: Value,
    replace: Value,
    latest: Value,
    BLOCK: tl.constexpr,
) -> None:
    # For each item: its node and two entries of colptr, a binary search if it has times, and 36 bytes of scratch.
    items = tl.load(item_totals_ptr + 3).to(tl.int32)
    seed_state = _step(tl.load(random_seed_ptr).to(tl.uint64), 0)
    block = tl.program_id(0)
    while block * BLOCK < items:
        item = block * BLOCK + tl.arange(0, BLOCK)
        live = item < items
        rule = _first_above(first_item_ptr, tl.full((), 1, tl.int32), rules, item, live) - 1
        at, number = hop * rules + rule, item - tl.load(first_item_ptr + rule)
        owner = tl.load(begin_ptr + rule) + number
        column = tl.load(nodes_ptr + owner, mask=live, other=0) + tl.load(shift_ptr + at)
        start = tl.load(colptr_ptr + column, mask=live, other=0).to(tl.int64)
        end = tl.load(colptr_ptr + column + 1, mask=live, other=0).to(tl.int64)
        fanout = tl.load(fanout_ptr + at)
        if time_ptr is not None:
            is_timed = tl.load(is_timed_ptr + at) != 0
            limit = tl.load(seed_time_ptr + tl.load(tree_ptr + owner, mask=live, other=0))
            end, _ = _end_by_time(tl.where(is_timed, start, end), end, limit, time_ptr, time_ptr, 0, False)
        if hidden_ptr is not None:  # From here on they are ranks.
            tree_key = _tree_key(tree_ptr, owner, live, tree_stride)
            start += tree_key - _first_above(hidden_ptr, tl.full((), 0, tl.int32), hidden, tree_key + start - 1, live)
            end += tree_key - _first_above(hidden_ptr, tl.full((), 0, tl.int32), hidden, tree_key + end - 1, live)
        if time_ptr is not None:
            start = tl.where(is_timed & (latest != 0) & (fanout >= 0), tl.maximum(start, end - fanout), start)

        degree = end - start
        repeats = (replace != 0) & (fanout >= 0) & (degree > 0)
        count = tl.where(fanout < 0, degree, tl.where(repeats, fanout, tl.minimum(degree, fanout)))
        position = tl.load(known_ptr + at, mask=live & (hop > 0), other=0) + number
        tl.store(start_ptr + item, start, mask=live)
        # With replacement the degree, and without it the edges to spare. 0 takes every edge.
        tl.store(bound_ptr + item, tl.where(repeats, degree, degree - count), mask=live)
        tl.store(state_ptr + item, _step(_step(seed_state, tl.load(stream_ptr + at)), position).to(tl.int64), mask=live)
        tl.store(owner_ptr + item, owner, mask=live)
        tl.store(rule_ptr + item, rule, mask=live)
        tl.store(ends_ptr + item, tl.minimum(tl.cumsum(count, 0), 2**31 - 1))
        tl.store(sums_ptr + block, tl.sum(count, 0))
        block += tl.num_programs(0)


@kernel
def _draw_keys_kernel(
    keys_ptr: Value,
    item_totals_ptr: Value,
    bound_ptr: Value,
    state_ptr: Value,
    ends_ptr: Value,
    sums_ptr: Value,
    table_address: Value,
    table_vectors: Value,
    BLOCK: tl.constexpr,
) -> None:
    # A key is the item's first edge, below 2^30, and the draw, below 2^33. Edges that are not drawn share one.
    _empty_table(table_address, table_vectors, 4 * BLOCK)
    _, edges = edges_of_hop(item_totals_ptr, 0)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        item, number = _owners(edge, item_totals_ptr, sums_ptr, ends_ptr, 0, BLOCK)
        spare = tl.load(bound_ptr + item, mask=edge < edges, other=0)
        drawn = _below(tl.load(state_ptr + item, mask=spare > 0, other=0), number, spare + number + 1)
        key = tl.where(spare > 0, ((edge - number).to(tl.int64) << 33) + drawn, -1)
        tl.store(keys_ptr + edge, key, mask=edge < edges)
        block += tl.num_programs(0)


@kernel
def _pick_items_kernel(
    keys_ptr: Value,
    dst_ptr: Value,
    edges_ptr: Value,
    edge_rule_ptr: Value,
    totals_ptr: Value,
    start_ptr: Value,
    bound_ptr: Value,
    state_ptr: Value,
    owner_ptr: Value,
    rule_ptr: Value,
    ends_ptr: Value,
    sums_ptr: Value,
    item_totals_ptr: Value,
    draw_table_ptr: Value,
    link_ptr: Value,
    tree_ptr: Value,
    row_ptr: Value,
    edge_ids_ptr: Value,
    ranks_after_ptr: Value,
    hidden: Value,
    tree_stride: Value,
    num_nodes: Value,
    seeds: Value,
    hop: Value,
    BLOCK: tl.constexpr,
) -> None:
    # For each edge: a search for its item, a scattered read each of `row` and `edge_ids`, and four dense writes.
    _, edges = edges_of_hop(item_totals_ptr, 0)
    first_edge = tl.load(totals_ptr + 2 * hop + 2)
    if tl.program_id(0) == 0:
        tl.store(totals_ptr + 2 * hop + 4, first_edge + edges)
        tl.store(totals_ptr, 1, mask=tl.load(item_totals_ptr) != 0)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        live = edge < edges
        item, number = _owners(edge, item_totals_ptr, sums_ptr, ends_ptr, 0, BLOCK)
        bound = tl.load(bound_ptr + item, mask=live, other=0)
        state = tl.load(state_ptr + item, mask=bound > 0, other=0)
        if draw_table_ptr is not None:
            offset = _floyd_from_table(draw_table_ptr, link_ptr, edge, state, number, bound)
        else:
            offset = tl.where(bound > 0, _below(state, number, bound), number)
        place = tl.load(start_ptr + item, mask=live, other=0) + offset
        owner = tl.load(owner_ptr + item, mask=live, other=0)
        if ranks_after_ptr is not None:
            place += _first_above(ranks_after_ptr, tl.full((), 0, tl.int32), hidden, place, live)
            place -= _tree_key(tree_ptr, owner, live, tree_stride)
        key = tl.load(row_ptr + place, mask=live, other=0).to(tl.int64)
        if tree_ptr is not None:
            key += tl.load(tree_ptr + owner, mask=live, other=0) * num_nodes
        tl.store(keys_ptr + seeds + first_edge + edge, key, mask=live)
        tl.store(dst_ptr + first_edge + edge, owner, mask=live)
        tl.store(edges_ptr + first_edge + edge, tl.load(edge_ids_ptr + place, mask=live), mask=live)
        tl.store(edge_rule_ptr + first_edge + edge, tl.load(rule_ptr + item, mask=live), mask=live)
        block += tl.num_programs(0)


@kernel
def _tally_kernel(
    sizes_ptr: Value,
    totals_ptr: Value,
    nodes_ptr: Value,
    edge_rule_ptr: Value,
    first_nodes_ptr: Value,
    kinds: Value,
    rules: Value,
    hops: Value,
    LANES: tl.constexpr,
) -> None:
    # A program for each hop, and one more. `sizes` gets the flag, then the `node_counts` and `edge_counts` of `Found`.
    hop = tl.program_id(0)
    tl.store(sizes_ptr, tl.load(totals_ptr), mask=hop == 0)
    first = 0
    while first < tl.maximum(kinds, rules):
        kind = first + tl.arange(0, LANES)
        _, nodes = _frontier_of(kind, kind < kinds, nodes_ptr, first_nodes_ptr, totals_ptr + 2 * hop)
        tl.store(sizes_ptr + 1 + hop * kinds + kind, nodes, mask=kind < kinds)
        if hop < hops:
            begin, length = edges_of_hop(totals_ptr, hop)
            _, edges = _run_of(edge_rule_ptr, begin, begin + length, kind, kind + 1, kind < rules)
            tl.store(sizes_ptr + 1 + (hops + 1) * kinds + hop * rules + kind, edges, mask=kind < rules)
        first += LANES
