"""The kernels that number ids in order of first appearance, for `reindex` and `factorize`.

The ids may come in several vectors, which are read as if they were concatenated. An id's *position* is its place in
that sequence. The hash table stores positions, not ids. So no id is reserved to mean "empty", a slot takes 4 bytes,
and `atomic_min` leaves each id's first position whatever the order of the programs. In *buffer mode* the caller's
buffer is the table, and each id is its own slot.

There are five launches. Programs exchange data only from one launch to the next, or through atomics.

1. Clear the table. Buffer mode skips this.
2. Insert each id, and note its slot.
3. Rank the first appearances within each block of ids, and sum the counts within each block of counts.
4. Scan the blocks' totals.
5. Write the codes, the unique ids and `dst`, and check the counts.

Three scratch vectors carry the results from launch to launch:

- `link` has an entry for each position. After step 2 it is the id's slot. After step 3 it is, for a repeated id, the
  position of its first appearance. For a first appearance it is the rank within its block, from 1 and negated.
- `ends` has an entry for each count: the running sum of the counts within its block.
- `sums` has an entry for each block of ids and one for their total, and then the same for the counts. Step 3 stores
  each block's own total, and step 4 replaces it by the total of the blocks before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from tkernels.core.keys import Key
from tkernels.core.private.optional_triton import tl
from tkernels.core.space import Config, Space
from tkernels.language.addressing import (
    ceil_div,
    hide,
    hide_per_piece,
    integer_for,
    padded,
    pick,
    pointer,
    reveal,
    vector_ptrs,
)
from tkernels.language.definitions import TRITON_DTYPES, Value, Values, device_function, kernel
from tkernels.language.launching import address, current_device, launch, scratch

# The slots that one program clears.
_CLEAR_BLOCK = 4096
# The lanes of the scan. Each takes 8 blocks at a time.
_SCAN_LANES = 512


# Reading several vectors as one


def _joined(vectors: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The `addresses` and the `layout` that `_load_joined` takes."""
    lengths = [vector.shape[0] for vector in vectors[:-1]]
    starts = padded([*accumulate(lengths, initial=0)])
    vectors = padded(vectors)
    strides = [vector.stride(0) for vector in vectors]

    # Each address is moved back to where position 0 would be, so that the kernel need not subtract the vector's start.
    addresses = [
        address(vector, -start * stride) for vector, start, stride in zip(vectors, starts, strides, strict=True)
    ]
    layout = (hide(starts), hide_per_piece(strides))
    return tuple(addresses), layout


@device_function
def _load_joined(
    addresses: Values, layout: Values, position: Value, mask: Value, DTYPE: tl.constexpr, POSITION: tl.constexpr
) -> Value:
    """Load from several vectors as if they had been concatenated."""
    starts, strides = layout
    position = position.to(POSITION)
    offset = position.to(tl.int64) * reveal(pick(strides, starts, position), tl.int64)
    vector_ptr = pointer(pick(addresses, starts, position), DTYPE)
    return tl.load(vector_ptr + offset, mask=mask, other=0)


# 1. Clear


@kernel
def _clear_kernel(table_address: Value, BLOCK: tl.constexpr) -> None:
    # Sets every slot to -1, which means empty, four slots to a store.
    vector = tl.program_id(0) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    tl.store(vector_ptrs(table_address, vector[:, None], tl.int32, 4), -1)


# 2. Insert


@kernel
def _insert_kernel(
    table_ptr: Value,
    link_ptr: Value,
    id_addresses: Values,
    id_layout: Values,
    total: Value,
    table_slots: Value,
    ID: tl.constexpr,
    POSITION: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_PTX: tl.constexpr,
) -> None:
    # Reads each id and writes its slot to `link`. Each probe accesses 4 bytes of the table, and may read another id.
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = position < total
    ids = _load_joined(id_addresses, id_layout, position, live, ID, POSITION)
    slots = tl.cast(table_slots, tl.uint32)
    slot = home_slot(ids, slots)

    # Probe until each lane has claimed an empty slot, or has found the slot of its id.
    pending = live
    while tl.max(pending.to(tl.int32), 0) > 0:
        # Read before claiming. Atomics on the slot of a very frequent id would queue up, and plain reads do not.
        holder = tl.load(table_ptr + slot.to(tl.int64), mask=pending, other=0, volatile=True)
        holder = claim_slot(table_ptr, slot, position, holder, total, HAS_PTX)
        pending &= holder != -1

        # Another lane may lower the position in the slot meanwhile, but only to another position of the same id.
        holder_id = _load_joined(id_addresses, id_layout, holder, pending, ID, POSITION)
        matches = pending & (holder_id == ids)
        tl.atomic_min(table_ptr + slot.to(tl.int64), position, mask=matches & (position < holder), sem="relaxed")

        pending &= ~matches
        slot = tl.where(pending, tl.where(slot + 1 == slots, 0, slot + 1), slot)
    tl.store(link_ptr + position, slot.to(tl.int32), mask=live)


@device_function
def home_slot(ids: Value, slots: Value) -> Value:
    """The slot at which the search for each id starts, in a table of `slots` slots."""
    # Two rounds of folding and multiplying carry every bit of the id into the top 32. So ids spread well whether they
    # are sequential, strided, or differ only in their high bits.
    mixed = ids.to(tl.int64).to(tl.uint64)
    mixed = (mixed ^ (mixed >> 32)) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 29)) * 0xD6E8FEB86659FD93
    # The high half of this product scales those 32 bits to a table of any size.
    return tl.umulhi((mixed >> 32).to(tl.uint32), slots)


@device_function
def claim_slot(
    table_ptr: Value, slot: Value, position: Value, holder: Value, total: Value, HAS_PTX: tl.constexpr
) -> Value:
    """Try to put `position` in each slot that was seen empty, which is where `holder` is -1.

    It returns `holder`, updated to what each such slot held: still -1 if the claim succeeded, or else the position
    that got there first. The table must have at least `total` slots.
    """
    claims = holder == -1
    if HAS_PTX:
        # `tl.atomic_cas` has no mask, and its idle lanes would issue three quarters of the insert's atomics.
        holder = tl.inline_asm_elementwise(
            "mov.b32 $0, $1; @$2 atom.global.relaxed.gpu.cas.b32 $0, [$3], -1, $4;",
            "=r,r,b,l,r",
            [holder, claims, table_ptr + slot.to(tl.int64), position],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        # Idle lanes must take part too. They expect -2, which no slot holds, and use neighbouring addresses.
        idle_slot = tl.minimum(position, total - 1).to(tl.uint32)
        claim_ptrs = table_ptr + tl.where(claims, slot, idle_slot).to(tl.int64)
        expected = tl.where(claims, -1, -2)
        previous = tl.atomic_cas(claim_ptrs, expected, position, sem="relaxed")
        holder = tl.where(claims, previous, holder)
    return holder


@kernel
def _insert_direct_kernel(
    table_address: Value,
    id_addresses: Values,
    id_layout: Values,
    total: Value,
    table_slots: Value,
    ID: tl.constexpr,
    POSITION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The insert of buffer mode. Reads each id, and accesses the 4 bytes of its slot.
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = _load_joined(id_addresses, id_layout, position, position < total, ID, POSITION)
    in_buffer = (position < total) & (ids >= 0) & (ids < table_slots)

    # Read as unsigned, the -1 of an empty slot is larger than every position.
    slot_ptrs = pointer(table_address, tl.uint32) + ids
    holder = tl.load(slot_ptrs, mask=in_buffer, other=0, volatile=True)
    tl.atomic_min(slot_ptrs, position.to(tl.uint32), mask=in_buffer & (position.to(tl.uint32) < holder), sem="relaxed")


# 3. Rank


@kernel
def _rank_kernel(
    table_ptr: Value,
    link_ptr: Value,
    ends_ptr: Value,
    sums_ptr: Value,
    id_addresses: Values,
    id_layout: Values,
    count_addresses: Values,
    count_layout: Values,
    total: Value,
    entries: Value,  # The number of counts.
    edges: Value,
    table_slots: Value,
    ID: tl.constexpr,
    COUNT: tl.constexpr,  # None if there are no counts.
    IN_BUFFER: tl.constexpr,
    POSITION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The first programs each take a block of ids, and the rest each take a block of counts.
    block = tl.program_id(0)
    id_blocks = (total - 1) // BLOCK + 1
    if block < id_blocks:
        position = block * BLOCK + tl.arange(0, BLOCK)
        live = position < total
        if IN_BUFFER:
            # An id outside the buffer counts as a first appearance for now. The write kernel reports it.
            ids = _load_joined(id_addresses, id_layout, position, live, ID, POSITION)
            in_buffer = live & (ids >= 0) & (ids < table_slots)
            first = tl.where(in_buffer, tl.load(table_ptr + ids, mask=in_buffer), position)
        else:
            slot = tl.load(link_ptr + position, mask=live, other=0).to(tl.uint32)
            first = tl.load(table_ptr + slot.to(tl.int64), mask=live)

        is_first = (live & (first == position)).to(tl.int32)
        tl.store(link_ptr + position, tl.where(is_first == 1, -tl.cumsum(is_first, 0), first), mask=live)
        tl.store(sums_ptr + block, tl.sum(is_first, 0))
    elif COUNT is not None:
        entry = (block - id_blocks).to(POSITION) * BLOCK + tl.arange(0, BLOCK)
        counts = _load_joined(count_addresses, count_layout, entry, entry < entries, COUNT, POSITION).to(tl.int64)

        # A negative or too large count becomes `edges + 1`. That makes the total wrong, but cannot overflow it.
        counts = tl.where((counts < 0) | (counts > edges), edges + 1, counts)
        tl.store(ends_ptr + entry, tl.minimum(tl.cumsum(counts, 0), edges + 1))
        # The `+ 1` skips the entry that is kept for the ids' total.
        tl.store(sums_ptr + block + 1, tl.minimum(tl.sum(counts, 0), edges + 1))


# 4. Scan


@kernel
def _scan_kernel(sums_ptr: Value, found_ptr: Value, id_blocks: Value, count_blocks: Value, LANES: tl.constexpr) -> None:
    # An exclusive scan in place. Program 0 takes the blocks of ids, and program 1 the blocks of counts.
    takes_ids = tl.program_id(0) == 0
    sums_ptr += tl.where(takes_ids, 0, id_blocks + 1)
    blocks = tl.where(takes_ids, id_blocks, count_blocks)

    running = tl.full((), 0, tl.int64)
    start = 0
    while start < blocks:
        # A lane adds up 8 neighbours by itself, which leaves an eighth of the work to the scan across lanes.
        first = start + tl.arange(0, LANES) * 8
        lane_sum = tl.full((LANES,), 0, tl.int64)
        partial_sums = ()
        for step in tl.static_range(8):
            partial_sums = partial_sums + (lane_sum,)  # type: ignore[assignment]  # noqa: RUF005
            lane_sum += tl.load(sums_ptr + first + step, mask=first + step < blocks, other=0)

        before_lane = running + tl.cumsum(lane_sum, 0) - lane_sum
        for step in tl.static_range(8):
            tl.store(sums_ptr + first + step, before_lane + partial_sums[step], mask=first + step < blocks)
        running += tl.sum(lane_sum, 0)
        start += LANES * 8

    tl.store(sums_ptr + blocks, running)
    tl.store(found_ptr, running, mask=takes_ids)


# 5. Write


@kernel
def _write_kernel(
    codes_ptr: Value,
    dst_ptr: Value,
    uniques_ptr: Value,
    found_ptr: Value,
    table_ptr: Value,
    link_ptr: Value,
    ends_ptr: Value,
    sums_ptr: Value,
    id_addresses: Values,
    id_layout: Values,
    type_numbers: Values,  # The edge type of each vector of ids. Empty unless there are several types.
    total: Value,
    seeds: Value,
    entries: Value,  # The number of counts.
    count_blocks: Value,
    table_slots: Value,
    HAS_COUNTS: tl.constexpr,
    IN_BUFFER: tl.constexpr,
    ASSERTS: tl.constexpr,
    POSITION: tl.constexpr,
    RANK_BLOCK: tl.constexpr,  # The BLOCK of the rank kernel.
    BLOCK: tl.constexpr,
) -> None:
    # Writes each element of the outputs once. Bad input sets `found` to -1, and with ASSERTS it stops the device.
    ID: tl.constexpr = uniques_ptr.dtype.element_ty
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = position < total
    id_blocks = (total - 1) // RANK_BLOCK + 1
    ids = _load_joined(id_addresses, id_layout, position, live, ID, POSITION)
    code, first = _code_at(link_ptr, sums_ptr, position, live, RANK_BLOCK)

    # Each position after the seeds is an edge, and has an entry in `codes`.
    edge = position - seeds
    is_edge = live & (edge >= 0)
    tl.store(codes_ptr + edge, code, mask=is_edge)

    # The first appearances fill the front of `uniques`, and zeros fill the rest.
    tl.store(uniques_ptr + code, ids, mask=live & (first == position))
    tl.store(uniques_ptr + position, 0, mask=live & (position >= tl.load(sums_ptr + id_blocks)))

    is_bad = position < 0  # All false.
    if IN_BUFFER:
        # Restore the buffer to -1.
        in_buffer = live & (ids >= 0) & (ids < table_slots)
        tl.store(table_ptr + ids, -1, mask=in_buffer & (first == position))

        # A slot that did not hold -1 on entry shows as a link to a different id.
        is_repeat = live & (first != position)
        first_id = _load_joined(id_addresses, id_layout, first, is_repeat, ID, POSITION)
        is_mislinked = is_repeat & (first_id != ids)
        tl.store(table_ptr + ids, -1, mask=in_buffer & is_mislinked)
        is_bad = (live & ~in_buffer) | is_mislinked

    if HAS_COUNTS:
        # An edge's `dst` is the code of its seed. The counts have an entry for each edge type and each seed.
        count_sums_ptr = sums_ptr + id_blocks + 1
        entry = entry_of(edge.to(POSITION), count_sums_ptr, ends_ptr, count_blocks, RANK_BLOCK)
        entry = tl.minimum(entry, entries - 1)
        edge_type = entry // seeds
        seed = (entry - edge_type * seeds).to(tl.int32)
        dst, _ = _code_at(link_ptr, sums_ptr, seed, is_edge, RANK_BLOCK)
        tl.store(dst_ptr + edge, dst, mask=is_edge)

        # The counts must sum to the number of edges, and each edge must have found a count of its own type.
        counted_edges = tl.full(edge.shape, 0, tl.int64) + tl.load(count_sums_ptr + count_blocks)
        is_bad |= counted_edges != total - seeds
        if len(type_numbers) > 1:
            own_type = reveal(pick(type_numbers, id_layout[0], position.to(POSITION)), tl.int32)
            is_bad |= is_edge & (edge_type != own_type)

    tl.store(found_ptr + position * 0, -1, mask=is_bad)  # `position * 0` makes a block of equal pointers.
    if ASSERTS:
        tl.device_assert(~is_bad, "count has a negative entry, or does not sum to the number of neighbors")


@device_function
def _code_at(link_ptr: Value, sums_ptr: Value, position: Value, mask: Value, BLOCK: tl.constexpr) -> Values:
    """The code of the id at each position, and the position where that id first appears."""
    link = tl.load(link_ptr + position, mask=mask, other=-1)
    first = tl.where(link < 0, position, link)
    rank_in_block = -tl.where(link < 0, link, tl.load(link_ptr + first, mask=link >= 0))
    codes_before_block = tl.load(sums_ptr + first // BLOCK, mask=mask)
    return codes_before_block + rank_in_block - 1, first


@device_function
def entry_of(edge: Value, sums_ptr: Value, ends_ptr: Value, blocks: Value, BLOCK: tl.constexpr) -> Value:
    """The entry of the counts that each edge belongs to, by binary search.

    Each edge does its own search, so a seed with many edges does not slow down any one lane.
    """
    # Find the block of counts.
    block = tl.full(edge.shape, 0, tl.int32)
    span = blocks
    while span > 1:
        half = span >> 1
        block += tl.where(tl.load(sums_ptr + block + half) <= edge, half, 0)
        span -= half

    # Find the entry within that block.
    edge_in_block = (edge - tl.load(sums_ptr + block)).to(tl.int32)
    entry = block.to(edge.dtype) * BLOCK
    for level in tl.static_range(1, 16):
        if BLOCK >> level > 0:
            end = tl.load(ends_ptr + entry + ((BLOCK >> level) - 1))
            entry += tl.where(end <= edge_in_block, BLOCK >> level, 0)
    return entry


# The launch


def launch_numbering(
    config: Config,
    vectors: Sequence[torch.Tensor],
    *,
    codes: torch.Tensor,
    dst: torch.Tensor,
    uniques: torch.Tensor,
    found: torch.Tensor,
    seeds: int = 0,
    counts: Sequence[torch.Tensor] = (),
    buffer: torch.Tensor | None = None,
    asserts: bool = False,
) -> None:
    """Number the ids in `vectors`. Scratch takes `4 * SLOTS_PER_ID + 4` bytes for each id, and 4 for each count.

    Args:
        codes: It gets the code of each id after the first `seeds`.
        dst: It gets the code of each edge's seed. Without `counts`, it is not touched.
        uniques: It gets the unique ids, padded with zeros.
        found: It gets the number of unique ids, or -1 if the input is bad.
        counts: How many edges each seed has, for one edge type after another.
        buffer: The table of buffer mode.
        asserts: Also report bad input by a device assert.
    """
    total = uniques.shape[0]
    if total == 0:
        found.zero_()
        return

    block = config["BLOCK"]
    entries = sum([count.shape[0] for count in counts])
    id_blocks = ceil_div(total, block)
    count_blocks = ceil_div(entries, block)
    id_addresses, id_layout = _joined(vectors)
    id_type = TRITON_DTYPES[uniques.dtype]
    position_type = integer_for(max(total, entries) + block)

    link = scratch(total, torch.int32, uniques)
    ends = scratch(count_blocks * block, torch.int32, uniques) if entries else link  # Without counts it is not touched.
    sums = scratch(id_blocks + count_blocks + 2, torch.int64, uniques)

    # 1. Clear, and 2. Insert
    device = current_device()
    is_rocm = device.arch.startswith("gfx")
    probe_block = config["PROBE_BLOCK"]
    probe_warps = config["num_warps"]
    if is_rocm:
        # Give each thread exactly one lane. Threads must not share a lane, and Triton 3.6 cannot compile a
        # compare-and-swap with several lanes in a thread.
        warp_size = 64 if device.arch.startswith("gfx9") else 32
        probe_warps = probe_block // warp_size

    if buffer is None:
        slots = min(config["SLOTS_PER_ID"] * total, 2**32 - _CLEAR_BLOCK)
        clear_blocks = ceil_div(slots, _CLEAR_BLOCK)
        table = scratch(clear_blocks * _CLEAR_BLOCK, torch.int32, uniques)
        launch(_clear_kernel, clear_blocks, address(table), _CLEAR_BLOCK, num_warps=8)
        launch(
            _insert_kernel,
            ceil_div(total, probe_block),
            table_ptr=table,
            link_ptr=link,
            id_addresses=id_addresses,
            id_layout=id_layout,
            total=total,
            table_slots=slots,
            ID=id_type,
            POSITION=position_type,
            BLOCK=probe_block,
            HAS_PTX=device.is_gpu and not is_rocm,
            num_warps=probe_warps,
        )
    else:
        table = buffer
        slots = buffer.shape[0]
        launch(
            _insert_direct_kernel,
            ceil_div(total, probe_block),
            table_address=address(table),
            id_addresses=id_addresses,
            id_layout=id_layout,
            total=total,
            table_slots=slots,
            ID=id_type,
            POSITION=position_type,
            BLOCK=probe_block,
            num_warps=probe_warps,
        )

    # 3. Rank
    count_addresses, count_layout = _joined(counts) if entries else ((), ())
    launch(
        _rank_kernel,
        id_blocks + count_blocks,
        table_ptr=table,
        link_ptr=link,
        ends_ptr=ends,
        sums_ptr=sums,
        id_addresses=id_addresses,
        id_layout=id_layout,
        count_addresses=count_addresses,
        count_layout=count_layout,
        total=total,
        entries=entries,
        edges=total - seeds,
        table_slots=slots,
        ID=id_type,
        COUNT=TRITON_DTYPES[counts[0].dtype] if entries else None,
        IN_BUFFER=buffer is not None,
        POSITION=position_type,
        BLOCK=block,
        num_warps=4,
    )

    # 4. Scan
    scans = 2 if entries else 1
    launch(_scan_kernel, scans, sums, found, id_blocks, count_blocks, _SCAN_LANES, num_warps=8)

    # 5. Write. The first vector holds the seeds, whose type is never used, and each of the others holds an edge type.
    edge_types = len(vectors) - 1
    type_numbers = hide(padded([0, *range(edge_types)])) if edge_types > 1 else ()
    write_block = block // 2
    launch(
        _write_kernel,
        ceil_div(total, write_block),
        codes_ptr=codes,
        dst_ptr=dst,
        uniques_ptr=uniques,
        found_ptr=found,
        table_ptr=table,
        link_ptr=link,
        ends_ptr=ends,
        sums_ptr=sums,
        id_addresses=id_addresses,
        id_layout=id_layout,
        type_numbers=type_numbers,
        total=total,
        seeds=seeds,
        entries=entries,
        count_blocks=count_blocks,
        table_slots=slots,
        HAS_COUNTS=entries > 0,
        IN_BUFFER=buffer is not None,
        ASSERTS=asserts,
        POSITION=position_type,
        RANK_BLOCK=block,
        BLOCK=write_block,
        num_warps=4,
    )


# Tuning


def _has_few_lanes_per_thread(config: Config) -> bool:
    lanes_per_thread: int = config["PROBE_BLOCK"] // (32 * config["num_warps"])
    return 1 <= lanes_per_thread <= 4


# `PROBE_BLOCK` and `num_warps` are for the insert. `BLOCK` is for the rank kernel, and the write kernel takes half.
SPACE = Space(
    _has_few_lanes_per_thread,
    SLOTS_PER_ID=(2, 3, 4, 6),
    PROBE_BLOCK=(64, 128, 256, 512),
    num_warps=(1, 2, 4, 8),
    BLOCK=(256, 512, 1024),
)


def default_config(key: Key) -> Config:
    return {"SLOTS_PER_ID": 3, "PROBE_BLOCK": 128, "num_warps": 2, "BLOCK": 512}
