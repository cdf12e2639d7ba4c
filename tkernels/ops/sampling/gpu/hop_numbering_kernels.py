"""The kernels that number one hop's neighbours, by the method of `numbering_kernels`, in a table that hops share.

`keys` holds the seeds and then each edge's source, as `tree * num_nodes + id` where there are trees. The table stores
positions in it. An earlier hop's positions are the smaller, so they stay in their slots and are not hashed again.

5. insert  each of the hop's keys, and save its slot
6. rank    the first appearances within each block
7. scan    the blocks' totals, as in `picking_kernels`
8. write   `src` and the new nodes
"""

from __future__ import annotations

from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import Value, kernel
from tkernels.ops.numbering.numbering_kernels import _claim, _home_slot
from tkernels.ops.sampling.gpu.picking_kernels import edges_of_hop


@kernel
def _insert_hop_kernel(
    table_ptr: Value,
    link_ptr: Value,
    keys_ptr: Value,
    totals_ptr: Value,
    table_slots: Value,
    is_table_new: Value,
    seeds: Value,
    hop: Value,
    BLOCK: tl.constexpr,
    HAS_PTX: tl.constexpr,
) -> None:
    # For each key: one read, one write of its slot, and for each probe a 4-byte access and perhaps another key's read.
    first_edge, edges = edges_of_hop(totals_ptr, hop)
    begin, slots = seeds + first_edge, tl.cast(table_slots, tl.uint32)
    first = tl.where(is_table_new != 0, 0, begin) + tl.program_id(0) * BLOCK
    end = begin + edges
    while first < end:
        position = first + tl.arange(0, BLOCK)
        pending = position < end
        key = tl.load(keys_ptr + position, mask=pending, other=0)
        slot = _home_slot(key, slots)
        while tl.max(pending.to(tl.int32), 0) > 0:
            holder = tl.load(table_ptr + slot.to(tl.int64), mask=pending, other=0, volatile=True)
            holder = _claim(table_ptr, slot, position, holder, table_slots, HAS_PTX)
            pending &= holder != -1
            matches = pending & (tl.load(keys_ptr + holder, mask=pending, other=0) == key)
            tl.atomic_min(table_ptr + slot.to(tl.int64), position, mask=matches & (position < holder), sem="relaxed")
            pending &= ~matches
            slot = tl.where(pending, tl.where(slot + 1 == slots, 0, slot + 1), slot)
        tl.store(link_ptr + (position - begin), slot.to(tl.int32), mask=(position >= begin) & (position < end))
        first += tl.num_programs(0) * BLOCK


@kernel
def _rank_hop_kernel(
    link_ptr: Value, sums_ptr: Value, table_ptr: Value, totals_ptr: Value, seeds: Value, hop: Value, BLOCK: tl.constexpr
) -> None:
    first_edge, edges = edges_of_hop(totals_ptr, hop)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        live = edge < edges
        first = tl.load(table_ptr + tl.load(link_ptr + edge, mask=live, other=0), mask=live)
        is_first = (live & (first == seeds + first_edge + edge)).to(tl.int32)
        # A first appearance links to its rank in the block, negated and from 1; a repeat, to its first appearance.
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
    seeds: Value,
    hop: Value,
    RANK_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Writes each output once. A repeat costs one scattered read: of `src` or of the link at its first appearance.
    first_edge, edges = edges_of_hop(totals_ptr, hop)
    known_nodes = tl.load(totals_ptr + 2 * hop + 3)
    block = tl.program_id(0)
    while block * BLOCK < edges:
        edge = block * BLOCK + tl.arange(0, BLOCK)
        live = edge < edges
        link = tl.load(link_ptr + edge, mask=live, other=0)
        is_new = link < 0
        first = tl.where(is_new, edge, link - seeds - first_edge)
        is_of_hop = first >= 0
        rank = -tl.where(is_new, link, tl.load(link_ptr + first, mask=is_of_hop & ~is_new, other=0))
        code = known_nodes + tl.load(sums_ptr + first // RANK_BLOCK, mask=is_of_hop, other=0) + rank - 1
        earlier = tl.load(src_ptr + (link - seeds), mask=~is_of_hop & (link >= seeds), other=0)
        code = tl.where(is_of_hop, code, tl.where(link < seeds, link, earlier))
        tl.store(src_ptr + first_edge + edge, code, mask=live)
        node = tl.load(keys_ptr + seeds + first_edge + edge, mask=is_new, other=0)
        if tree_ptr is not None:
            tree = tl.load(tree_ptr + tl.load(dst_ptr + first_edge + edge, mask=is_new, other=0), mask=is_new, other=0)
            tl.store(tree_ptr + code, tree, mask=is_new)
            node -= tree * num_nodes
        tl.store(nodes_ptr + code, node, mask=is_new)
        block += tl.num_programs(0)
