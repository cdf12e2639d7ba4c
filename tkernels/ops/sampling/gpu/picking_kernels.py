"""The kernels that pick one hop's edges for the plain sampler, as `draws` defines them.

The host does not know how large a hop is. It launches enough programs for the largest possible hop, and each kernel
reads the true sizes from `totals`. That vector holds a flag for a failed call, and then the running totals of nodes and
of edges, alternately:

    failed, 0, 0, seeds, edges after hop 0, nodes after hop 0, edges after hop 1, nodes after hop 1, ...

So the frontier of hop h is the nodes from `totals[2h + 1]` up to `totals[2h + 3]`, and its edges are those from
`totals[2h + 2]` up to `totals[2h + 4]`. A hop takes these launches:

1. count   find each node's window and how many edges it gets; for a small fanout, also list its draws
2. scan    turn the blocks' counts into offsets
3. draw    for a large fanout only: find the draws that repeat, in a small hash table for each node
4. pick    take one edge in each lane, so that a hub's edges are spread over the GPU like any others
"""

from __future__ import annotations

from tkernels.core.private.optional_triton import tl
from tkernels.language.addressing import vector_ptrs
from tkernels.language.definitions import Value, Values, device_function, kernel
from tkernels.ops.numbering.numbering_kernels import claim_slot, entry_of, home_slot


@device_function
def random_word(state: Value, index: Value) -> Value:
    """`draws.step`: output number `index` of SplitMix64, started from `state`."""
    z = state + (tl.cast(index, tl.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@device_function
def draw_below(state: Value, number: Value, bound: Value) -> Value:
    """The draw with this `number` of a node with this `state`, as an integer in `[0, bound)`."""
    return tl.umulhi(random_word(state.to(tl.uint64), number), bound.to(tl.uint64)).to(bound.dtype)


@device_function
def edges_of_hop(totals_ptr: Value, hop: Value) -> Values:
    """Where the hop's edges begin in the sample, and how many there are."""
    begin = tl.load(totals_ptr + 2 * hop + 2).to(tl.int32)
    return begin, tl.load(totals_ptr + 2 * hop + 4).to(tl.int32) - begin


@device_function
def clear_table(table_address: Value, vectors: Value, BLOCK: tl.constexpr) -> None:
    """Set every slot of a hash table to -1, in vectors of four slots. The programs of the launch share the work."""
    first = tl.program_id(0) * BLOCK
    while first < vectors:
        vector = (first + tl.arange(0, BLOCK))[:, None]
        tl.store(vector_ptrs(table_address, vector, tl.int32, 4), -1, mask=vector < vectors)
        first += tl.num_programs(0) * BLOCK


@device_function
def end_by_time(
    low: Value, end: Value, limit: Value, row_ptr: Value, time_ptr: Value, num_sources: Value, BY_NODE: tl.constexpr
) -> Values:
    """Search the places from `low` to `end` for the first edge that is later than `limit`.

    With `BY_NODE`, an edge has the time of its source, and the second result says whether a bad source was met.
    """
    is_bad = low < 0  # False, in the shape of the lanes.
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


# 1. Count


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
    num_seeds: Value,
    hop: Value,
    stream: Value,
    fanout: Value,
    replace: Value,
    latest: Value,
    list_length: Value,
    draws_stride: Value,
    BY_NODE: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # One lane for each node of the frontier. It reads the node's id and two entries of `colptr`, makes a binary search
    # if there are times, and writes 20 bytes of scratch. In the first hop, it also enters the seeds into the sample.
    # `counts_ptr` is given only for a single hop, and `nodes_ptr` and `keys_ptr` only for a whole sample.
    is_first_hop = hop == 0
    begin = tl.load(totals_ptr + 2 * hop + 1, mask=hop > 0, other=0).to(tl.int32)
    # In the first hop, `totals` is not yet written. This launch sets it to 0, 0, 0, num_seeds.
    frontier_size = tl.where(
        is_first_hop, num_seeds, tl.load(totals_ptr + 2 * hop + 3, mask=hop > 0, other=0).to(tl.int32) - begin
    )
    if is_first_hop & (tl.program_id(0) == 0):
        tl.store(totals_ptr + tl.arange(0, 4), tl.where(tl.arange(0, 4) == 3, num_seeds, 0))

    # Clear the table of `_draw_kernel`, which needs two slots for each edge.
    needed_vectors = (frontier_size.to(tl.int64) * fanout + 1) >> 1
    clear_table(table_address, tl.minimum(needed_vectors, table_vectors).to(tl.int32), BLOCK)

    stream_state = random_word(random_word(tl.load(random_seed_ptr).to(tl.uint64), 0), stream)
    block = tl.program_id(0)
    while block * BLOCK < frontier_size:
        item = block * BLOCK + tl.arange(0, BLOCK)
        live = item < frontier_size
        position = begin + item

        # Find each node's column. A bad node or a bad column gets an empty one.
        node = tl.load(frontier_ptr + position, mask=live, other=0)
        is_node = live & (node >= 0) & (node < num_nodes)
        start = tl.load(colptr_ptr + node, mask=is_node, other=0)
        end = tl.load(colptr_ptr + node + 1, mask=is_node, other=0)
        is_bad = (live & ~is_node) | (start < 0) | (start > end) | (end > num_edges)
        start, end = tl.where(is_bad, 0, start).to(OFFSET), tl.where(is_bad, 0, end).to(OFFSET)

        # A seed is the root of its own tree. A later node's tree was written by the hop that found it.
        tree = position.to(tl.int64)
        key = node
        if tree_ptr is not None:
            tree = tl.where(is_first_hop, tree, tl.load(tree_ptr + position, mask=live & (hop > 0), other=0))
            tl.store(tree_ptr + position, tree, mask=live & is_first_hop)
            key += tree * num_nodes
        if nodes_ptr is not None:
            tl.store(nodes_ptr + position, node, mask=live & is_first_hop)
            tl.store(keys_ptr + position, key, mask=live & is_first_hop)

        # Narrow the column to the window of edges that are early enough.
        if time_ptr is not None:
            limit = tl.load(seed_time_ptr + tree, mask=live, other=0)
            end, met_bad_source = end_by_time(
                start, end, limit, row_ptr=row_ptr, time_ptr=time_ptr, num_sources=num_sources, BY_NODE=BY_NODE
            )
            is_bad |= met_bad_source
            start = tl.where((latest != 0) & (end - start > fanout), end - fanout, start)

        # Count each node's edges.
        degree = end - start
        count = tl.where((replace != 0) & (degree > 0), fanout, tl.minimum(degree, fanout)).to(tl.int64)
        state = random_word(stream_state, position.to(tl.int64))
        tl.store(start_ptr + item, start, mask=live)
        tl.store(degree_ptr + item, degree, mask=live)
        tl.store(state_ptr + item, state.to(tl.int64), mask=live)
        if counts_ptr is not None:
            tl.store(counts_ptr + item, count, mask=live)
        # A bad node gets more edges than there can be room for, so that the scan marks the call as failed.
        count = tl.where(is_bad, 2**31 - 1, count)
        tl.store(ends_ptr + item, tl.minimum(tl.cumsum(count, 0), 2**31 - 1))
        tl.store(sums_ptr + block, tl.sum(count, 0))

        # For a small fanout, list each node's draws for `_floyd_from_list`.
        spare = tl.maximum(degree - fanout, 0)
        number = 0
        while number < list_length:
            drawn = draw_below(state, number, spare + number + 1)
            tl.store(draws_ptr + number * draws_stride + item, drawn, mask=spare > 0)
            number += 1
        block += tl.num_programs(0)


# 2. Scan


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
    # One program. It replaces each block's sum by the sum of the blocks before it, and stores the new running total in
    # `totals[at]`. When edges are counted, the blocks cover the frontier. When nodes are counted, they cover the hop's
    # edges. Either way, their items are what the entry before `at` added to its own running total.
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

    # A hop that does not fit sets the flag and becomes an empty one, so that the launches after it touch nothing.
    before = tl.load(totals_ptr + at - 2)
    overflows = (running > room) | (before + running > room_in_all)
    tl.store(totals_ptr + at, before + tl.where(overflows, 0, running))
    tl.store(totals_ptr, 1, mask=overflows)


@device_function
def item_of_edge(
    edge: Value, totals_ptr: Value, sums_ptr: Value, ends_ptr: Value, hop: Value, BLOCK: tl.constexpr
) -> Values:
    """For each edge of the hop, find the item that it belongs to, and its number among that item's edges."""
    frontier_size = (tl.load(totals_ptr + 2 * hop + 3) - tl.load(totals_ptr + 2 * hop + 1)).to(tl.int32)
    item = entry_of(edge, sums_ptr, ends_ptr, (frontier_size + BLOCK - 1) // BLOCK, BLOCK)
    before = tl.load(ends_ptr + item - 1, mask=item % BLOCK > 0, other=0)
    return item, edge - tl.load(sums_ptr + item // BLOCK).to(tl.int32) - before


# 3. Draw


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
    # One lane for each edge. Each node has a small hash table of its own, with two slots for each of its edges. A slot
    # ends up holding the first edge that drew some value, and `link` gets each edge's slot. The values are not stored,
    # because any of them can be computed again from the node's state.
    _, edges = edges_of_hop(totals_ptr, hop)
    slots = 2 * tl.cast(fanout, tl.uint32)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        item, number = item_of_edge(edge, totals_ptr, sums_ptr, ends_ptr, hop=hop, BLOCK=BLOCK)
        spare = tl.maximum(tl.load(degree_ptr + item, mask=edge < edges, other=0) - fanout, 0)
        pending = spare > 0  # A node with no spare edges takes them all, and draws nothing.
        first_edge = edge - number
        state = tl.load(state_ptr + item, mask=pending, other=0)
        drawn = draw_below(state, number, spare + number + 1)

        # Probe until the lane claims an empty slot, or finds one whose holder drew the same value.
        first_slot = 2 * first_edge.to(tl.uint32)
        slot = first_slot + home_slot(drawn, slots)
        while tl.max(pending.to(tl.int32), 0) > 0:
            holder = tl.load(table_ptr + slot.to(tl.int64), mask=pending, other=0, volatile=True)
            holder = claim_slot(table_ptr, slot, edge, holder, edges, HAS_PTX)
            pending &= holder != -1
            other = tl.where(pending, holder - first_edge, 0)
            matches = pending & (draw_below(state, other, spare + other + 1) == drawn)
            tl.atomic_min(table_ptr + slot.to(tl.int64), edge, mask=matches & (edge < holder), sem="relaxed")
            pending &= ~matches
            slot = tl.where(pending, tl.where(slot + 1 == first_slot + slots, first_slot, slot + 1), slot)
        tl.store(link_ptr + edge, slot.to(tl.int32), mask=spare > 0)
        block += tl.num_programs(0)


# 4. Pick


@device_function
def _floyd_from_list(draws_ptrs: Value, stride: Value, list_length: Value, number: Value, spare: Value) -> Value:
    """The offset that Floyd's method takes for each lane's draw, given the list of all its node's draws.

    One pass backwards over the earlier draws both looks for a repeat and follows the chain that `draws` describes.
    """
    drawn = tl.load(draws_ptrs + tl.where(spare > 0, number, 0) * stride, mask=spare > 0, other=0)
    sought = drawn
    is_taken = number < 0  # False, in the shape of the lanes.
    earlier = list_length - 2
    while earlier >= 0:
        # Four loads are issued at a time, so that their latencies overlap.
        for _ in tl.static_range(4):
            is_earlier = (spare > 0) & (earlier < number) & (earlier >= 0)
            other = tl.load(draws_ptrs + earlier * stride, mask=is_earlier, other=-1)
            is_taken |= other == sought
            sought = tl.where(is_earlier & (sought == spare + earlier), other, sought)
            earlier -= 1
    return tl.where(is_taken | (spare == 0), spare + number, drawn)


@device_function
def floyd_from_table(
    table_ptr: Value, link_ptr: Value, edge: Value, state: Value, number: Value, spare: Value
) -> Value:
    """The offset that Floyd's method takes for each lane's draw, given a hash table of the draws.

    A draw is a repeat if its slot holds another edge. Each lane follows the chain that `draws` describes, until it
    meets a repeat or the chain ends. `link` is the number of the draw that it has reached.
    """
    drawn = draw_below(state, number, spare + number + 1)
    first_edge = edge - number
    link = number
    sought = drawn
    pending = spare > 0
    is_taken = number < 0  # False, in the shape of the lanes.
    while tl.max(pending.to(tl.int32), 0) > 0:
        slot = tl.load(link_ptr + first_edge + link, mask=pending, other=0)
        is_taken |= pending & (tl.load(table_ptr + slot, mask=pending, other=0) != first_edge + link)
        pending &= ~is_taken & (sought >= spare) & (sought - spare < link)
        link = tl.where(pending, sought - spare, 0).to(tl.int32)
        sought = draw_below(state, link, spare + link + 1)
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
    list_length: Value,
    draws_stride: Value,
    BLOCK: tl.constexpr,
) -> None:
    # One lane for each edge. It searches for the edge's node, makes one scattered read each of `row` and `edge_ids`,
    # and makes three dense writes. The launch also clears the table in which the nodes will be numbered, if it is new.
    clear_table(table_address, table_vectors, 4 * BLOCK)
    first_edge, edges = edges_of_hop(totals_ptr, hop)
    first_node = tl.load(totals_ptr + 2 * hop + 1)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        live = edge < edges
        item, number = item_of_edge(edge, totals_ptr, sums_ptr, ends_ptr, hop=hop, BLOCK=BLOCK)

        # Choose the edge's offset in its window. If nothing is drawn, the node takes its whole window in order.
        degree = tl.load(degree_ptr + item, mask=live, other=0)
        spare = tl.maximum(degree - fanout, 0)
        offset = number.to(degree.dtype)
        if draw_table_ptr is not None:
            state = tl.load(state_ptr + item, mask=spare > 0, other=0)
            offset = floyd_from_table(draw_table_ptr, link_ptr, edge, state=state, number=number, spare=spare)
        elif replace != 0:
            offset = draw_below(tl.load(state_ptr + item, mask=live, other=0), number, degree)
        elif list_length > 0:
            offset = _floyd_from_list(draws_ptr + item, draws_stride, list_length, number=number, spare=spare)

        # Read the edge's source. A bad one sets the flag, and is replaced by node 0 so that later reads stay in bounds.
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
