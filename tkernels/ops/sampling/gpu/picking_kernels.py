"""The kernels that pick one hop's edges, as `draws` defines them.

The host does not know how large a hop is. It launches for the most that the hop could hold, and each kernel reads the
true sizes from `totals`, which holds a flag for a failed call and then running totals of nodes and edges in turn:

    failed, 0, 0, seeds, edges after hop 0, nodes after hop 0, edges after hop 1, nodes after hop 1, ...

1. count   each node's window and how many edges it gets; for a small fanout, list its draws
2. scan    the blocks' counts
3. draw    for a large fanout only: find the draws that repeat, in a small hash table for each node
4. pick    one edge a lane, so that a hub's edges are spread like any others
"""

from __future__ import annotations

from tkernels.core.private.optional_triton import tl
from tkernels.language.addressing import vector_ptrs
from tkernels.language.definitions import Value, Values, device_function, kernel
from tkernels.ops.numbering.numbering_kernels import _claim, _entry_of, _home_slot


@device_function
def _step(state: Value, index: Value) -> Value:
    z = state + (tl.cast(index, tl.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@device_function
def _below(state: Value, number: Value, bound: Value) -> Value:
    return tl.umulhi(_step(state.to(tl.uint64), number), bound.to(tl.uint64)).to(bound.dtype)


@device_function
def edges_of_hop(totals_ptr: Value, hop: Value) -> Values:
    """Where the hop's edges begin, and how many they are."""
    begin = tl.load(totals_ptr + 2 * hop + 2).to(tl.int32)
    return begin, tl.load(totals_ptr + 2 * hop + 4).to(tl.int32) - begin


@device_function
def _empty_table(table_address: Value, vectors: Value, BLOCK: tl.constexpr) -> None:
    """The programs of a launch share the work. A vector is four slots."""
    first = tl.program_id(0) * BLOCK
    while first < vectors:
        vector = (first + tl.arange(0, BLOCK))[:, None]
        tl.store(vector_ptrs(table_address, vector, tl.int32, 4), -1, mask=vector < vectors)
        first += tl.num_programs(0) * BLOCK


@device_function
def _end_by_time(
    low: Value, end: Value, limit: Value, row_ptr: Value, time_ptr: Value, num_sources: Value, BY_NODE: tl.constexpr
) -> Values:
    """Where the edges later than `limit` begin, and whether a bad source was met on the way."""
    is_bad = low < 0
    while tl.max((low < end).to(tl.int32), 0) > 0:
        searches = low < end
        middle = low + ((end - low) >> 1)
        if BY_NODE:
            source = tl.load(row_ptr + middle, mask=searches, other=0)
            is_inside = (source >= 0) & (source < num_sources)
            is_bad |= searches & ~is_inside
            time = tl.load(time_ptr + source, mask=searches & is_inside, other=0)
        else:
            time = tl.load(time_ptr + middle, mask=searches, other=0)
        low = tl.where(searches & (time <= limit), middle + 1, low)
        end = tl.where(searches & (time > limit), middle, end)
    return end, is_bad


@kernel
def _count_edges_kernel(
    totals_ptr: Value,
    start_ptr: Value,
    degree_ptr: Value,
    state_ptr: Value,
    ends_ptr: Value,
    sums_ptr: Value,
    draws_ptr: Value,
    counts_ptr: Value,
    nodes_ptr: Value,
    tree_ptr: Value,
    keys_ptr: Value,
    frontier_ptr: Value,
    colptr_ptr: Value,
    row_ptr: Value,
    time_ptr: Value,
    seed_time_ptr: Value,
    random_seed_ptr: Value,
    table_address: Value,
    table_vectors: Value,
    num_nodes: Value,
    num_sources: Value,
    num_edges: Value,
    seeds: Value,
    hop: Value,
    stream: Value,
    first_position: Value,
    fanout: Value,
    replace: Value,
    latest: Value,
    listed: Value,
    draws_stride: Value,
    BY_NODE: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # For each node: its id and two entries of colptr, a binary search if there are times, and 20 bytes of scratch.
    is_first_hop = hop == 0
    begin = tl.load(totals_ptr + 2 * hop + 1, mask=hop > 0, other=0).to(tl.int32)
    width = tl.where(is_first_hop, seeds, tl.load(totals_ptr + 2 * hop + 3, mask=hop > 0, other=0).to(tl.int32) - begin)
    if is_first_hop & (tl.program_id(0) == 0):
        tl.store(totals_ptr + tl.arange(0, 4), tl.where(tl.arange(0, 4) == 3, seeds, 0))
    needed_vectors = (width.to(tl.int64) * fanout + 1) >> 1
    _empty_table(table_address, tl.minimum(needed_vectors, table_vectors).to(tl.int32), BLOCK)
    stream_state = _step(_step(tl.load(random_seed_ptr).to(tl.uint64), 0), stream)
    block = tl.program_id(0)
    while block * BLOCK < width:
        item = block * BLOCK + tl.arange(0, BLOCK)
        live, position = item < width, begin + item
        node = tl.load(frontier_ptr + position, mask=live, other=0)
        is_node = live & (node >= 0) & (node < num_nodes)
        start = tl.load(colptr_ptr + node, mask=is_node, other=0)
        end = tl.load(colptr_ptr + node + 1, mask=is_node, other=0)
        is_bad = (live & ~is_node) | (start < 0) | (start > end) | (end > num_edges)
        start, end = tl.where(is_bad, 0, start).to(OFFSET), tl.where(is_bad, 0, end).to(OFFSET)

        tree, key = position.to(tl.int64), node
        if tree_ptr is not None:
            tree = tl.where(is_first_hop, tree, tl.load(tree_ptr + position, mask=live & (hop > 0), other=0))
            tl.store(tree_ptr + position, tree, mask=live & is_first_hop)
            key += tree * num_nodes
        if nodes_ptr is not None:
            tl.store(nodes_ptr + position, node, mask=live & is_first_hop)
            tl.store(keys_ptr + position, key, mask=live & is_first_hop)
        if time_ptr is not None:
            limit = tl.load(seed_time_ptr + tree, mask=live, other=0)
            end, met_bad_source = _end_by_time(start, end, limit, row_ptr, time_ptr, num_sources, BY_NODE)
            is_bad |= met_bad_source
            start = tl.where((latest != 0) & (end - start > fanout), end - fanout, start)

        degree = end - start
        count = tl.where((replace != 0) & (degree > 0), fanout, tl.minimum(degree, fanout)).to(tl.int64)
        state = _step(stream_state, position.to(tl.int64) + first_position)
        tl.store(start_ptr + item, start, mask=live)
        tl.store(degree_ptr + item, degree, mask=live)
        tl.store(state_ptr + item, state.to(tl.int64), mask=live)
        if counts_ptr is not None:
            tl.store(counts_ptr + item, count, mask=live)
        # A bad node gets more edges than there can be room for, which the scan reports.
        count = tl.where(is_bad, 2**31 - 1, count)
        tl.store(ends_ptr + item, tl.minimum(tl.cumsum(count, 0), 2**31 - 1))
        tl.store(sums_ptr + block, tl.sum(count, 0))

        spare = tl.maximum(degree - fanout, 0)
        number = 0
        while number < listed:
            drawn = _below(state, number, spare + number + 1)
            tl.store(draws_ptr + number * draws_stride + item, drawn, mask=spare > 0)
            number += 1
        block += tl.num_programs(0)


@kernel
def _scan_totals_kernel(
    totals_ptr: Value,
    sums_ptr: Value,
    at: Value,
    block_size: Value,
    room: Value,
    room_in_all: Value,
    LANES: tl.constexpr,
) -> None:
    # One program. Each block's sum becomes that of the blocks before it, and their total is added to `totals`. The
    # blocks cover what the entry before `at` added: nodes if edges are being counted, and edges if nodes are.
    items = (tl.load(totals_ptr + at - 1) - tl.load(totals_ptr + at - 3)).to(tl.int32)
    blocks = (items + block_size - 1) // block_size
    running = tl.full((), 0, tl.int64)
    first = 0
    while first < blocks:
        block = first + tl.arange(0, LANES)
        sums = tl.load(sums_ptr + block, mask=block < blocks, other=0)
        tl.store(sums_ptr + block, running + tl.cumsum(sums, 0) - sums, mask=block < blocks)
        running += tl.sum(sums, 0)
        first += LANES
    # A hop that does not fit becomes an empty one, so that the launches after it touch nothing.
    before = tl.load(totals_ptr + at - 2)
    overflows = (running > room) | (before + running > room_in_all)
    tl.store(totals_ptr + at, before + tl.where(overflows, 0, running))
    tl.store(totals_ptr, 1, mask=overflows)


@device_function
def _owners(
    edge: Value, totals_ptr: Value, sums_ptr: Value, ends_ptr: Value, hop: Value, BLOCK: tl.constexpr
) -> Values:
    """For each edge of the hop: which node of the frontier it is for, and its number among that node's edges."""
    width = (tl.load(totals_ptr + 2 * hop + 3) - tl.load(totals_ptr + 2 * hop + 1)).to(tl.int32)
    item = _entry_of(edge, sums_ptr, ends_ptr, (width + BLOCK - 1) // BLOCK, BLOCK)
    before = tl.load(ends_ptr + item - 1, mask=item % BLOCK > 0, other=0)
    return item, edge - tl.load(sums_ptr + item // BLOCK).to(tl.int32) - before


@kernel
def _draw_kernel(
    table_ptr: Value,
    link_ptr: Value,
    totals_ptr: Value,
    degree_ptr: Value,
    state_ptr: Value,
    ends_ptr: Value,
    sums_ptr: Value,
    hop: Value,
    fanout: Value,
    BLOCK: tl.constexpr,
    HAS_PTX: tl.constexpr,
) -> None:
    # A node has the two slots of each of its edges. A slot holds the first edge with some draw, and each edge links to
    # its draw's slot. Draws are compared by making them again, so none is stored.
    _, edges = edges_of_hop(totals_ptr, hop)
    slots = 2 * tl.cast(fanout, tl.uint32)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        item, number = _owners(edge, totals_ptr, sums_ptr, ends_ptr, hop, BLOCK)
        spare = tl.maximum(tl.load(degree_ptr + item, mask=edge < edges, other=0) - fanout, 0)
        pending, first_edge = spare > 0, edge - number
        state = tl.load(state_ptr + item, mask=pending, other=0)
        drawn = _below(state, number, spare + number + 1)
        first_slot = 2 * first_edge.to(tl.uint32)
        slot = first_slot + _home_slot(drawn, slots)
        while tl.max(pending.to(tl.int32), 0) > 0:
            holder = tl.load(table_ptr + slot.to(tl.int64), mask=pending, other=0, volatile=True)
            holder = _claim(table_ptr, slot, edge, holder, edges, HAS_PTX)
            pending &= holder != -1
            other = tl.where(pending, holder - first_edge, 0)
            matches = pending & (_below(state, other, spare + other + 1) == drawn)
            tl.atomic_min(table_ptr + slot.to(tl.int64), edge, mask=matches & (edge < holder), sem="relaxed")
            pending &= ~matches
            slot = tl.where(pending, tl.where(slot + 1 == first_slot + slots, first_slot, slot + 1), slot)
        tl.store(link_ptr + edge, slot.to(tl.int32), mask=spare > 0)
        block += tl.num_programs(0)


@device_function
def _floyd_from_list(draws_ptrs: Value, stride: Value, listed: Value, number: Value, spare: Value) -> Value:
    """One pass back over the earlier draws both looks for a repeat and follows the chain."""
    drawn = tl.load(draws_ptrs + tl.where(spare > 0, number, 0) * stride, mask=spare > 0, other=0)
    sought, is_taken = drawn, number < 0
    earlier = listed - 2
    while earlier >= 0:
        # Four at a time, so that their latencies overlap.
        for _ in tl.static_range(4):
            is_earlier = (spare > 0) & (earlier < number) & (earlier >= 0)
            other = tl.load(draws_ptrs + earlier * stride, mask=is_earlier, other=-1)
            is_taken |= other == sought
            sought = tl.where(is_earlier & (sought == spare + earlier), other, sought)
            earlier -= 1
    return tl.where(is_taken | (spare == 0), spare + number, drawn)


@device_function
def _floyd_from_table(
    table_ptr: Value, link_ptr: Value, edge: Value, state: Value, number: Value, spare: Value
) -> Value:
    drawn = _below(state, number, spare + number + 1)
    first_edge, link, sought = edge - number, number, drawn
    pending, is_taken = spare > 0, number < 0
    while tl.max(pending.to(tl.int32), 0) > 0:
        slot = tl.load(link_ptr + first_edge + link, mask=pending, other=0)
        is_taken |= pending & (tl.load(table_ptr + slot, mask=pending, other=0) != first_edge + link)
        pending &= ~is_taken & (sought >= spare) & (sought - spare < link)
        link = tl.where(pending, sought - spare, 0).to(tl.int32)
        sought = _below(state, link, spare + link + 1)
    return tl.where(is_taken | (spare == 0), spare + number, drawn)


@kernel
def _pick_kernel(
    keys_ptr: Value,
    dst_ptr: Value,
    edges_ptr: Value,
    totals_ptr: Value,
    start_ptr: Value,
    degree_ptr: Value,
    state_ptr: Value,
    ends_ptr: Value,
    sums_ptr: Value,
    draws_ptr: Value,
    draw_table_ptr: Value,
    link_ptr: Value,
    tree_ptr: Value,
    row_ptr: Value,
    edge_ids_ptr: Value,
    table_address: Value,
    table_vectors: Value,
    num_sources: Value,
    first_key: Value,
    hop: Value,
    fanout: Value,
    replace: Value,
    listed: Value,
    draws_stride: Value,
    BLOCK: tl.constexpr,
) -> None:
    # For each edge: a search for its node, a scattered read each of `row` and `edge_ids`, and three dense writes.
    _empty_table(table_address, table_vectors, 4 * BLOCK)
    first_edge, edges = edges_of_hop(totals_ptr, hop)
    first_node = tl.load(totals_ptr + 2 * hop + 1)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        live = edge < edges
        item, number = _owners(edge, totals_ptr, sums_ptr, ends_ptr, hop, BLOCK)
        degree = tl.load(degree_ptr + item, mask=live, other=0)
        spare, offset = tl.maximum(degree - fanout, 0), number.to(degree.dtype)
        if draw_table_ptr is not None:
            state = tl.load(state_ptr + item, mask=spare > 0, other=0)
            offset = _floyd_from_table(draw_table_ptr, link_ptr, edge, state, number, spare)
        elif replace != 0:
            offset = _below(tl.load(state_ptr + item, mask=live, other=0), number, degree)
        elif listed > 0:
            offset = _floyd_from_list(draws_ptr + item, draws_stride, listed, number, spare)

        place = tl.load(start_ptr + item, mask=live, other=0) + offset
        key = tl.load(row_ptr + place, mask=live, other=0)
        is_bad = live & ((key < 0) | (key >= num_sources))
        tl.store(totals_ptr + edge * 0, 1, mask=is_bad)
        key = tl.where(is_bad, 0, key).to(keys_ptr.dtype.element_ty)
        if tree_ptr is not None:
            key += tl.load(tree_ptr + first_node + item, mask=live, other=0) * num_sources
        tl.store(keys_ptr + first_key + first_edge + edge, key, mask=live)
        if dst_ptr is not None:
            tl.store(dst_ptr + first_edge + edge, first_node + item, mask=live)
        if edge_ids_ptr is not None:
            tl.store(edges_ptr + first_edge + edge, tl.load(edge_ids_ptr + place, mask=live), mask=live)
        else:
            tl.store(edges_ptr + first_edge + edge, place, mask=live)
        block += tl.num_programs(0)
