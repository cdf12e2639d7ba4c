"""The kernels that pick one hop's edges for the typed sampler, for all the edge types at once.

`totals` is as in `picking_kernels`, and `hop_numbering_kernels` numbers the hop's nodes. To reuse the scan and the
search of `picking_kernels`, a hop's items are treated as the seeds of a separate sample of one hop. That sample has
totals of its own, `item_totals`.

   enter    before the first hop: copy the seeds into the sample
1. lay out  find each rule's part of the frontier
2. count    find each item's window and how many edges it gets
3. scan     turn the blocks' counts into offsets
4. draw     without replacement only: make a key from each draw and its item
5. insert   without replacement only: find the keys that repeat, with the insert of `hop_numbering_kernels`
6. pick     take one edge in each lane
   tally    after the last hop: count each hop's nodes and edges by type
"""

from __future__ import annotations

from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import Value, Values, device_function, kernel
from tkernels.ops.sampling.gpu.picking_kernels import (
    clear_table,
    draw_below,
    edges_of_hop,
    end_by_time,
    floyd_from_table,
    item_of_edge,
    random_word,
)


@device_function
def _first_above(values_ptr: Value, begin: Value, end: Value, limit: Value, live: Value) -> Value:
    """Search the values from `begin` to `end` for the first that is above each lane's `limit`, and return its index.

    They need not be sorted, as long as those up to the limit all come first.
    """
    low = tl.full(limit.shape, 0, tl.int32) + begin.to(tl.int32)
    high = tl.where(live, end.to(tl.int32), low)
    # The search by time is a plain binary search. Without `BY_NODE` it reads neither `row_ptr` nor `num_sources`.
    found, _ = end_by_time(low, high, limit, row_ptr=values_ptr, time_ptr=values_ptr, num_sources=0, BY_NODE=False)
    return found


@device_function
def _run_of(values_ptr: Value, begin: Value, end: Value, least: Value, bound: Value, live: Value) -> Values:
    """Where the run of values in `[least, bound)` begins, and how long it is."""
    first = _first_above(values_ptr, begin, end, least - 1, live)
    return first, _first_above(values_ptr, begin, end, bound - 1, live) - first


@device_function
def _frontier_of(kind: Value, live: Value, nodes_ptr: Value, first_nodes_ptr: Value, hop_ptr: Value) -> Values:
    """Where a hop's frontier has its nodes of each lane's type, and how many. `hop_ptr` is `totals + 2 * hop`."""
    least = tl.load(first_nodes_ptr + kind, mask=live, other=0)
    bound = tl.load(first_nodes_ptr + kind + 1, mask=live, other=0)
    begin, end = tl.load(hop_ptr + 1), tl.load(hop_ptr + 3)
    return _run_of(nodes_ptr, begin, end, least=least, bound=bound, live=live)


@device_function
def _tree_key(tree_ptr: Value, owner: Value, live: Value, tree_stride: Value) -> Value:
    """The term that turns a place into a key of `hiding.Hidden`, in the tree of each lane's owner."""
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
    num_seeds: Value,
    BLOCK: tl.constexpr,
) -> None:
    # One lane for each seed. The launch also clears the table of nodes, and sets `totals` to 0, 0, 0, seeds.
    clear_table(table_address, table_vectors, 4 * BLOCK)
    if tl.program_id(0) == 0:
        tl.store(totals_ptr + tl.arange(0, 4), tl.where(tl.arange(0, 4) == 3, num_seeds, 0))
    first = tl.program_id(0) * BLOCK
    while first < num_seeds:
        position = first + tl.arange(0, BLOCK)
        key = tl.load(seeds_ptr + position, mask=position < num_seeds, other=0)
        tl.store(nodes_ptr + position, key, mask=position < num_seeds)
        if tree_ptr is not None:
            tl.store(tree_ptr + position, position, mask=position < num_seeds)
            key += position.to(tl.int64) * num_nodes
        tl.store(keys_ptr + position, key, mask=position < num_seeds)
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
    num_rules: Value,
    hop: Value,
    room: Value,
    LANES: tl.constexpr,
) -> None:
    # One program, with one lane for each rule. It writes where the rule's nodes begin in the frontier, and the number
    # of its first item. `known[hop, rule]` counts the nodes of the rule's target type that came before the hop's
    # frontier. Each hop writes the next hop's row. Row 0 would be zeros, so it is never read.
    items = tl.full((), 0, tl.int64)
    first = 0
    while first < num_rules:
        rule = first + tl.arange(0, LANES)
        live = rule < num_rules
        at = hop * num_rules + rule
        kind = tl.load(target_ptr + at, mask=live, other=0)
        begin, width = _frontier_of(kind, live, nodes_ptr, first_nodes_ptr, totals_ptr + 2 * hop)
        tl.store(begin_ptr + rule, begin, mask=live)
        tl.store(known_ptr + at + num_rules, tl.load(known_ptr + at, mask=live & (hop > 0), other=0) + width, mask=live)

        # A rule with a fanout of 0 has no items.
        rule_items = tl.where(tl.load(fanout_ptr + at, mask=live, other=0) != 0, width, 0).to(tl.int64)
        tl.store(first_item_ptr + rule, items + tl.cumsum(rule_items, 0) - rule_items, mask=live)
        items += tl.sum(rule_items, 0)
        first += LANES

    # Set `item_totals` to 0, 0, 0, items. As in the scan, a hop that does not fit sets the flag and becomes empty.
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
    num_hidden: Value,
    tree_stride: Value,
    num_rules: Value,
    hop: Value,
    replace: Value,
    latest: Value,
    BLOCK: tl.constexpr,
) -> None:
    # One lane for each item. It reads the item's node and two entries of `colptr`, makes a binary search if there are
    # times, and writes 36 bytes of scratch.
    items = tl.load(item_totals_ptr + 3).to(tl.int32)
    seed_state = random_word(tl.load(random_seed_ptr).to(tl.uint64), 0)
    block = tl.program_id(0)
    while block * BLOCK < items:
        item = block * BLOCK + tl.arange(0, BLOCK)
        live = item < items

        # Find the item's rule, its node and its column.
        rule = _first_above(first_item_ptr, tl.full((), 1, tl.int32), num_rules, limit=item, live=live) - 1
        at = hop * num_rules + rule
        number = item - tl.load(first_item_ptr + rule)
        owner = tl.load(begin_ptr + rule) + number
        column = tl.load(nodes_ptr + owner, mask=live, other=0) + tl.load(shift_ptr + at)
        start = tl.load(colptr_ptr + column, mask=live, other=0).to(tl.int64)
        end = tl.load(colptr_ptr + column + 1, mask=live, other=0).to(tl.int64)
        fanout = tl.load(fanout_ptr + at)

        # Narrow the column to the item's window. An item with no times searches an empty range, and so keeps its end.
        if time_ptr is not None:
            is_timed = tl.load(is_timed_ptr + at) != 0
            limit = tl.load(seed_time_ptr + tl.load(tree_ptr + owner, mask=live, other=0))
            low = tl.where(is_timed, start, end)
            end, _ = end_by_time(low, end, limit, row_ptr=time_ptr, time_ptr=time_ptr, num_sources=0, BY_NODE=False)
        if hidden_ptr is not None:  # `start` and `end` become ranks, as in `Hidden.ranks_of`.
            tree_key = _tree_key(tree_ptr, owner, live, tree_stride)
            zero = tl.full((), 0, tl.int32)
            start += tree_key - _first_above(hidden_ptr, zero, num_hidden, limit=tree_key + start - 1, live=live)
            end += tree_key - _first_above(hidden_ptr, zero, num_hidden, limit=tree_key + end - 1, live=live)
        if time_ptr is not None:
            start = tl.where(is_timed & (latest != 0) & (fanout >= 0), tl.maximum(start, end - fanout), start)

        # Count the item's edges.
        degree = end - start
        with_replacement = (replace != 0) & (fanout >= 0) & (degree > 0)
        count = tl.where(fanout < 0, degree, tl.where(with_replacement, fanout, tl.minimum(degree, fanout)))
        position = tl.load(known_ptr + at, mask=live & (hop > 0), other=0) + number
        tl.store(start_ptr + item, start, mask=live)
        # `bound` is the degree with replacement, and the spare edges without. If it is 0, the whole window is taken.
        tl.store(bound_ptr + item, tl.where(with_replacement, degree, degree - count), mask=live)
        tl.store(
            state_ptr + item,
            random_word(random_word(seed_state, tl.load(stream_ptr + at)), position).to(tl.int64),
            mask=live,
        )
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
    # One lane for each edge. Its key packs the item's first edge, which is below 2^30, with the drawn value, which is
    # below 2^33. So equal keys are repeats within one item. The edges of items that draw nothing all get the key -1.
    clear_table(table_address, table_vectors, 4 * BLOCK)
    _, edges = edges_of_hop(item_totals_ptr, hop=0)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        item, number = item_of_edge(edge, item_totals_ptr, sums_ptr, ends_ptr, hop=0, BLOCK=BLOCK)
        spare = tl.load(bound_ptr + item, mask=edge < edges, other=0)
        drawn = draw_below(tl.load(state_ptr + item, mask=spare > 0, other=0), number, spare + number + 1)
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
    num_hidden: Value,
    tree_stride: Value,
    num_nodes: Value,
    num_seeds: Value,
    hop: Value,
    BLOCK: tl.constexpr,
) -> None:
    # One lane for each edge. It searches for the edge's item, makes one scattered read each of `row` and `edge_ids`,
    # and makes four dense writes. The first program also carries the hop's size and flag over into `totals`.
    _, edges = edges_of_hop(item_totals_ptr, hop=0)
    first_edge = tl.load(totals_ptr + 2 * hop + 2)
    if tl.program_id(0) == 0:
        tl.store(totals_ptr + 2 * hop + 4, first_edge + edges)
        tl.store(totals_ptr, 1, mask=tl.load(item_totals_ptr) != 0)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        live = edge < edges
        item, number = item_of_edge(edge, item_totals_ptr, sums_ptr, ends_ptr, hop=0, BLOCK=BLOCK)

        # Choose the edge's offset in its window. There is a table of draws only without replacement.
        bound = tl.load(bound_ptr + item, mask=live, other=0)
        state = tl.load(state_ptr + item, mask=bound > 0, other=0)
        if draw_table_ptr is not None:
            offset = floyd_from_table(draw_table_ptr, link_ptr, edge, state=state, number=number, spare=bound)
        else:
            offset = tl.where(bound > 0, draw_below(state, number, bound), number)
        place = tl.load(start_ptr + item, mask=live, other=0) + offset
        owner = tl.load(owner_ptr + item, mask=live, other=0)
        if ranks_after_ptr is not None:  # So far it is a rank. This is `Hidden.places_of`.
            place += _first_above(ranks_after_ptr, tl.full((), 0, tl.int32), num_hidden, limit=place, live=live)
            place -= _tree_key(tree_ptr, owner, live, tree_stride)

        key = tl.load(row_ptr + place, mask=live, other=0).to(tl.int64)
        if tree_ptr is not None:
            key += tl.load(tree_ptr + owner, mask=live, other=0) * num_nodes
        tl.store(keys_ptr + num_seeds + first_edge + edge, key, mask=live)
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
    num_kinds: Value,
    num_rules: Value,
    hops: Value,
    LANES: tl.constexpr,
) -> None:
    # One program for each row of `node_counts`. A lane stands for both a node type and a rule. `sizes` gets the flag,
    # and then the `node_counts` and the `edge_counts` of a `FlatSample`.
    hop = tl.program_id(0)
    tl.store(sizes_ptr, tl.load(totals_ptr), mask=hop == 0)
    first = 0
    while first < tl.maximum(num_kinds, num_rules):
        kind = first + tl.arange(0, LANES)
        _, nodes = _frontier_of(kind, kind < num_kinds, nodes_ptr, first_nodes_ptr, totals_ptr + 2 * hop)
        tl.store(sizes_ptr + 1 + hop * num_kinds + kind, nodes, mask=kind < num_kinds)
        if hop < hops:
            begin, length = edges_of_hop(totals_ptr, hop)
            _, edges = _run_of(edge_rule_ptr, begin, begin + length, least=kind, bound=kind + 1, live=kind < num_rules)
            tl.store(sizes_ptr + 1 + (hops + 1) * num_kinds + hop * num_rules + kind, edges, mask=kind < num_rules)
        first += LANES
