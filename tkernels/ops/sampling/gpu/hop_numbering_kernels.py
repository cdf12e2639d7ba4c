"""The kernels that number the sources of one hop's edges for both samplers, by the method of `numbering_kernels`.

They work in these tensors, of which the first two are kept from hop to hop:

    keys    the seeds, and then each edge's source; in a disjoint sample, a key is `tree * num_nodes + id`
    table   a hash table that holds, for each different key, its first position in `keys`
    link    for each edge of the hop: first its slot in the table, and later the way to its source's number
    sums    for each block of edges, how many new nodes it finds

An earlier hop's positions are smaller, so they stay in their slots, and its keys need not be hashed again. The launches
follow those of `picking_kernels`:

5. insert  put each of the hop's keys into the table, and save its slot
6. rank    count the first appearances within each block
7. scan    turn the blocks' counts into offsets, with the scan of `picking_kernels`
8. write   write `src`, and append the new nodes to the sample
"""

from __future__ import annotations

from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import Value, kernel
from tkernels.ops.numbering.numbering_kernels import claim_slot, home_slot
from tkernels.ops.sampling.gpu.picking_kernels import edges_of_hop


@kernel
def _insert_hop_kernel(
    table_ptr: Value,
    link_ptr: Value,
    keys_ptr: Value,
    totals_ptr: Value,
    table_slots: Value,
    is_table_new: Value,
    num_seeds: Value,
    hop: Value,
    BLOCK: tl.constexpr,
    HAS_PTX: tl.constexpr,
) -> None:
    # One lane for each key. It reads the key and writes its link. Each probe makes a 4-byte access to the table, and
    # may read another key. If the table is new, the keys before this hop's are inserted too, but get no link.
    first_edge, edges = edges_of_hop(totals_ptr, hop)
    begin = num_seeds + first_edge
    slots = tl.cast(table_slots, tl.uint32)
    first = tl.where(is_table_new != 0, 0, begin) + tl.program_id(0) * BLOCK
    end = begin + edges
    while first < end:
        position = first + tl.arange(0, BLOCK)
        pending = position < end
        key = tl.load(keys_ptr + position, mask=pending, other=0)

        # Probe until the lane claims an empty slot, or finds one with its key. The smallest position keeps the slot.
        slot = home_slot(key, slots)
        while tl.max(pending.to(tl.int32), 0) > 0:
            holder = tl.load(table_ptr + slot.to(tl.int64), mask=pending, other=0, volatile=True)
            holder = claim_slot(table_ptr, slot, position, holder, table_slots, HAS_PTX)
            pending &= holder != -1
            matches = pending & (tl.load(keys_ptr + holder, mask=pending, other=0) == key)
            tl.atomic_min(table_ptr + slot.to(tl.int64), position, mask=matches & (position < holder), sem="relaxed")
            pending &= ~matches
            slot = tl.where(pending, tl.where(slot + 1 == slots, 0, slot + 1), slot)
        tl.store(link_ptr + (position - begin), slot.to(tl.int32), mask=(position >= begin) & (position < end))
        first += tl.num_programs(0) * BLOCK


@kernel
def _rank_hop_kernel(
    link_ptr: Value,
    sums_ptr: Value,
    table_ptr: Value,
    totals_ptr: Value,
    num_seeds: Value,
    hop: Value,
    BLOCK: tl.constexpr,
) -> None:
    # One lane for each edge. An edge is its key's first appearance if the key's slot holds that edge's own position.
    first_edge, edges = edges_of_hop(totals_ptr, hop)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        live = edge < edges
        first = tl.load(table_ptr + tl.load(link_ptr + edge, mask=live, other=0), mask=live)
        is_first = (live & (first == num_seeds + first_edge + edge)).to(tl.int32)
        # A first appearance gets the link -1, -2, ... by its rank in the block. A repeat gets the position in `keys`
        # of its first appearance.
        tl.store(link_ptr + edge, tl.where(is_first == 1, -tl.cumsum(is_first, 0), first), mask=live)
        tl.store(sums_ptr + block, tl.sum(is_first, 0))
        block += tl.num_programs(0)


@kernel
def _write_hop_kernel(
    src_ptr: Value,
    nodes_ptr: Value,
    tree_ptr: Value,
    dst_ptr: Value,
    keys_ptr: Value,
    link_ptr: Value,
    sums_ptr: Value,
    totals_ptr: Value,
    num_nodes: Value,
    num_seeds: Value,
    hop: Value,
    RANK_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # One lane for each edge. Each output is written once. A repeat costs one scattered read, of either the link or
    # the `src` of its first appearance.
    first_edge, edges = edges_of_hop(totals_ptr, hop)
    known_nodes = tl.load(totals_ptr + 2 * hop + 3)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        live = edge < edges
        link = tl.load(link_ptr + edge, mask=live, other=0)
        is_new = link < 0

        # If the node first appears in this hop, it comes after the known nodes, in the order of that appearance.
        first = tl.where(is_new, edge, link - num_seeds - first_edge)
        is_from_this_hop = first >= 0
        rank = -tl.where(is_new, link, tl.load(link_ptr + first, mask=is_from_this_hop & ~is_new, other=0))
        position = known_nodes + tl.load(sums_ptr + first // RANK_BLOCK, mask=is_from_this_hop, other=0) + rank - 1

        # Otherwise it is a seed, whose position is its link, or the source of an earlier hop's edge.
        earlier = tl.load(src_ptr + (link - num_seeds), mask=~is_from_this_hop & (link >= num_seeds), other=0)
        position = tl.where(is_from_this_hop, position, tl.where(link < num_seeds, link, earlier))
        tl.store(src_ptr + first_edge + edge, position, mask=live)

        # Append the new nodes to the sample. Each is in the tree of its edge's owner.
        node = tl.load(keys_ptr + num_seeds + first_edge + edge, mask=is_new, other=0)
        if tree_ptr is not None:
            tree = tl.load(tree_ptr + tl.load(dst_ptr + first_edge + edge, mask=is_new, other=0), mask=is_new, other=0)
            tl.store(tree_ptr + position, tree, mask=is_new)
            node -= tree * num_nodes
        tl.store(nodes_ptr + position, node, mask=is_new)
        block += tl.num_programs(0)
