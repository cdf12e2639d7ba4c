"""The kernels that number ids in order of first appearance, for `reindex` and `factorize`.

The hash table stores positions, not ids: no id is reserved, a slot takes 4 bytes, and `atomic_min` leaves each id's
first position whatever the order of the programs. Five launches, and data crosses programs only between them or
through atomics:

1. clear    the table (not needed in buffer mode, where the caller's buffer is the table)
2. insert   each id, probing once, and save its slot
3. rank     the first appearances within each block, and sum the counts within each block
4. scan     the blocks' totals
5. write    the codes, the unique ids and `dst`, and check the counts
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

_CLEAR_BLOCK = 4096
_SCAN_LANES = 512


@device_function
def _load_joined(
    addresses: Values, layout: Values, position: Value, mask: Value, DTYPE: tl.constexpr, POSITION: tl.constexpr
) -> Value:
    """Load from several vectors as if they had been concatenated."""
    starts, strides = layout
    position = position.to(POSITION)
    offset = position.to(tl.int64) * reveal(pick(strides, starts, position), tl.int64)
    return tl.load(pointer(pick(addresses, starts, position), DTYPE) + offset, mask=mask, other=0)


@device_function
def _home_slot(ids: Value, slots: Value) -> Value:
    # Two rounds of folding and multiplying: every bit of the id reaches the top 32, so sequential, strided and
    # high-bits-only ids all spread. The last multiplication maps them onto a table of any size.
    mixed = ids.to(tl.int64).to(tl.uint64)
    mixed = (mixed ^ (mixed >> 32)) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 29)) * 0xD6E8FEB86659FD93
    return tl.umulhi((mixed >> 32).to(tl.uint32), slots)


@device_function
def _claim(table_ptr: Value, slot: Value, position: Value, holder: Value, total: Value, HAS_PTX: tl.constexpr) -> Value:
    """Where `holder` is -1, put `position` in the slot if it is still empty. Returns `holder` as the slot had it."""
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
        # Idle lanes compare with a value that no slot holds, at neighbouring addresses.
        parking = tl.minimum(position, total - 1).to(tl.uint32)
        claim_ptrs = table_ptr + tl.where(claims, slot, parking).to(tl.int64)
        holder = tl.where(claims, tl.atomic_cas(claim_ptrs, tl.where(claims, -1, -2), position, sem="relaxed"), holder)
    return holder


@kernel
def _clear_kernel(table_address: Value, BLOCK: tl.constexpr) -> None:
    vector = tl.program_id(0) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    tl.store(vector_ptrs(table_address, vector[:, None], tl.int32, 4), -1)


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
    # For each id: one read, one write of its slot, and for each probe a 4-byte access and perhaps another id's read.
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = position < total
    ids = _load_joined(id_addresses, id_layout, position, live, ID, POSITION)
    slots = tl.cast(table_slots, tl.uint32)
    slot = _home_slot(ids, slots)
    pending = live
    while tl.max(pending.to(tl.int32), 0) > 0:
        # Look before claiming: atomics on a hub's slot would queue up, and plain reads do not.
        holder = tl.load(table_ptr + slot.to(tl.int64), mask=pending, other=0, volatile=True)
        holder = _claim(table_ptr, slot, position, holder, total, HAS_PTX)
        pending &= holder != -1
        # A slot's position may fall, but always names the same id.
        matches = pending & (_load_joined(id_addresses, id_layout, holder, pending, ID, POSITION) == ids)
        tl.atomic_min(table_ptr + slot.to(tl.int64), position, mask=matches & (position < holder), sem="relaxed")
        pending &= ~matches
        slot = tl.where(pending, tl.where(slot + 1 == slots, 0, slot + 1), slot)
    tl.store(link_ptr + position, slot.to(tl.int32), mask=live)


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
    # Buffer mode: an id is its own slot. Unsigned, the buffer's -1 is larger than every position.
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = _load_joined(id_addresses, id_layout, position, position < total, ID, POSITION)
    inside = (position < total) & (ids >= 0) & (ids < table_slots)
    slot_ptrs = pointer(table_address, tl.uint32) + ids
    holder = tl.load(slot_ptrs, mask=inside, other=0, volatile=True)
    tl.atomic_min(slot_ptrs, position.to(tl.uint32), mask=inside & (position.to(tl.uint32) < holder), sem="relaxed")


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
    entries: Value,
    edges: Value,
    table_slots: Value,
    ID: tl.constexpr,
    COUNT: tl.constexpr,
    DIRECT: tl.constexpr,
    POSITION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The first programs take the ids, and the rest the counts. `sums` holds the ids' blocks, a gap for their total,
    # then the counts' blocks.
    block = tl.program_id(0)
    id_blocks = (total - 1) // BLOCK + 1
    if block < id_blocks:
        position = block * BLOCK + tl.arange(0, BLOCK)
        live = position < total
        if DIRECT:
            ids = _load_joined(id_addresses, id_layout, position, live, ID, POSITION)
            inside = live & (ids >= 0) & (ids < table_slots)
            first = tl.where(inside, tl.load(table_ptr + ids, mask=inside), position)
        else:
            slot = tl.load(link_ptr + position, mask=live, other=0).to(tl.uint32)
            first = tl.load(table_ptr + slot.to(tl.int64), mask=live)
        is_first = (live & (first == position)).to(tl.int32)
        # A first appearance links to its rank in the block, negated and from 1; a repeat, to its first appearance.
        tl.store(link_ptr + position, tl.where(is_first == 1, -tl.cumsum(is_first, 0), first), mask=live)
        tl.store(sums_ptr + block, tl.sum(is_first, 0))
    elif COUNT is not None:
        entry = (block - id_blocks).to(POSITION) * BLOCK + tl.arange(0, BLOCK)
        counts = _load_joined(count_addresses, count_layout, entry, entry < entries, COUNT, POSITION).to(tl.int64)
        # A count that is impossible by itself is replaced by one that spoils the total and cannot overflow it.
        counts = tl.where((counts < 0) | (counts > edges), edges + 1, counts)
        tl.store(ends_ptr + entry, tl.minimum(tl.cumsum(counts, 0), edges + 1))
        tl.store(sums_ptr + block + 1, tl.minimum(tl.sum(counts, 0), edges + 1))


@kernel
def _scan_kernel(sums_ptr: Value, found_ptr: Value, id_blocks: Value, count_blocks: Value, LANES: tl.constexpr) -> None:
    # Program 0 takes the ids' blocks and program 1 the counts'. Each sum becomes that of the blocks before it.
    takes_ids = tl.program_id(0) == 0
    sums_ptr += tl.where(takes_ids, 0, id_blocks + 1)
    blocks = tl.where(takes_ids, id_blocks, count_blocks)
    running = tl.full((), 0, tl.int64)
    start = 0
    while start < blocks:
        # A lane adds up 8 neighbours by itself, which leaves an eighth of the work to the scan across lanes.
        first = start + tl.arange(0, LANES) * 8
        own = tl.full((LANES,), 0, tl.int64)
        partial_sums = ()
        for step in tl.static_range(8):
            partial_sums = partial_sums + (own,)  # type: ignore[assignment]  # noqa: RUF005
            own += tl.load(sums_ptr + first + step, mask=first + step < blocks, other=0)
        before = running + tl.cumsum(own, 0) - own
        for step in tl.static_range(8):
            tl.store(sums_ptr + first + step, before + partial_sums[step], mask=first + step < blocks)
        running += tl.sum(own, 0)
        start += LANES * 8
    tl.store(sums_ptr + blocks, running)
    tl.store(found_ptr, running, mask=takes_ids)


@device_function
def _code_at(link_ptr: Value, sums_ptr: Value, position: Value, mask: Value, BLOCK: tl.constexpr) -> Values:
    """The number of the id at each position, and where that id first appears."""
    link = tl.load(link_ptr + position, mask=mask, other=-1)
    first = tl.where(link < 0, position, link)
    rank = -tl.where(link < 0, link, tl.load(link_ptr + first, mask=link >= 0))
    return tl.load(sums_ptr + first // BLOCK, mask=mask) + rank - 1, first


@device_function
def _entry_of(edge: Value, sums_ptr: Value, ends_ptr: Value, blocks: Value, BLOCK: tl.constexpr) -> Value:
    """The entry of `count` that each edge belongs to. Edges search, so a hub's are spread like any others."""
    block = tl.full(edge.shape, 0, tl.int32)
    span = blocks
    while span > 1:
        half = span >> 1
        block += tl.where(tl.load(sums_ptr + block + half) <= edge, half, 0)
        span -= half
    within = (edge - tl.load(sums_ptr + block)).to(tl.int32)
    entry = block.to(edge.dtype) * BLOCK
    for level in tl.static_range(1, 16):
        if BLOCK >> level > 0:
            entry += tl.where(tl.load(ends_ptr + entry + ((BLOCK >> level) - 1)) <= within, BLOCK >> level, 0)
    return entry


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
    type_numbers: Values,
    total: Value,
    seeds: Value,
    entries: Value,
    count_blocks: Value,
    table_slots: Value,
    HAS_COUNTS: tl.constexpr,
    DIRECT: tl.constexpr,
    ASSERTS: tl.constexpr,
    POSITION: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Writes each output once. Bad input sets `found` to -1, or with ASSERTS stops the device.
    ID: tl.constexpr = uniques_ptr.dtype.element_ty
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = position < total
    id_blocks = (total - 1) // RANK_BLOCK + 1
    ids = _load_joined(id_addresses, id_layout, position, live, ID, POSITION)
    code, first = _code_at(link_ptr, sums_ptr, position, live, RANK_BLOCK)
    edge = position - seeds
    is_edge = live & (edge >= 0)
    tl.store(codes_ptr + edge, code, mask=is_edge)
    tl.store(uniques_ptr + code, ids, mask=live & (first == position))
    tl.store(uniques_ptr + position, 0, mask=live & (position >= tl.load(sums_ptr + id_blocks)))

    bad = position < 0
    if DIRECT:
        inside = live & (ids >= 0) & (ids < table_slots)
        tl.store(table_ptr + ids, -1, mask=inside & (first == position))
        # A buffer that did not hold -1 on entry shows as a link to another id.
        repeats = live & (first != position)
        misled = repeats & (_load_joined(id_addresses, id_layout, first, repeats, ID, POSITION) != ids)
        tl.store(table_ptr + ids, -1, mask=inside & misled)
        bad = (live & ~inside) | misled
    if HAS_COUNTS:
        count_sums_ptr = sums_ptr + id_blocks + 1
        entry = _entry_of(edge.to(POSITION), count_sums_ptr, ends_ptr, count_blocks, RANK_BLOCK)
        entry = tl.minimum(entry, entries - 1)
        edge_type = entry // seeds
        dst, _ = _code_at(link_ptr, sums_ptr, (entry - edge_type * seeds).to(tl.int32), is_edge, RANK_BLOCK)
        tl.store(dst_ptr + edge, dst, mask=is_edge)
        bad |= tl.full(edge.shape, 0, tl.int64) + tl.load(count_sums_ptr + count_blocks) != total - seeds
        if len(type_numbers) > 1:
            bad |= is_edge & (edge_type != reveal(pick(type_numbers, id_layout[0], position.to(POSITION)), tl.int32))
    tl.store(found_ptr + position * 0, -1, mask=bad)
    if ASSERTS:
        tl.device_assert(~bad, "count has a negative entry, or does not sum to the number of neighbors")


SPACE = Space(
    lambda config: 1 <= config["PROBE_BLOCK"] // (32 * config["num_warps"]) <= 4,
    SLOTS_PER_ID=(2, 3, 4, 6),
    PROBE_BLOCK=(64, 128, 256, 512),
    num_warps=(1, 2, 4, 8),
    BLOCK=(256, 512, 1024),
)


def default_config(key: Key) -> Config:
    return {"SLOTS_PER_ID": 3, "PROBE_BLOCK": 128, "num_warps": 2, "BLOCK": 512}


def _joined(vectors: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The arguments of `_load_joined`. Each address is moved back to where the vector's position 0 would be."""
    starts = padded([*accumulate([vector.shape[0] for vector in vectors[:-1]], initial=0)])
    vectors = padded(vectors)
    strides = [vector.stride(0) for vector in vectors]
    addresses = [address(vector, -at * step) for vector, at, step in zip(vectors, starts, strides, strict=True)]
    return tuple(addresses), (hide(starts), hide_per_piece(strides))


def launch_numbering(
    config: Config,
    outputs: Sequence[torch.Tensor],
    vectors: Sequence[torch.Tensor],
    seeds: int = 0,
    counts: Sequence[torch.Tensor] = (),
    buffer: torch.Tensor | None = None,
    asserts: bool = False,
) -> None:
    """Fill `(codes, dst, uniques, found)` from the ids in `vectors`, of which the first `seeds` get no code.

    Without `counts`, `dst` is left alone. Scratch takes `4 * SLOTS_PER_ID + 4` bytes an id and 4 bytes a count.
    """
    codes, dst, uniques, found = outputs
    total, entries = uniques.shape[0], sum([count.shape[0] for count in counts])
    if total == 0:
        found.zero_()
        return
    block, probe_block = config["BLOCK"], config["PROBE_BLOCK"]
    id_blocks, count_blocks = ceil_div(total, block), ceil_div(entries, block)
    ids, id_type, position = _joined(vectors), TRITON_DTYPES[uniques.dtype], integer_for(max(total, entries) + block)
    link = scratch(total, torch.int32, uniques)
    ends = scratch(count_blocks * block, torch.int32, uniques) if entries else link
    sums = scratch(id_blocks + count_blocks + 2, torch.int64, uniques)

    device, probe_warps = current_device(), config["num_warps"]
    if is_rocm := device.arch.startswith("gfx"):
        # One lane a thread: threads must not share a lane, and Triton 3.6 cannot compile a CAS on several.
        # A warp has 64 threads up to gfx9, and 32 from gfx10 on.
        probe_warps = probe_block // (64 if device.arch.startswith("gfx9") else 32)
    probing = (id_type, position, probe_block)
    probes = ceil_div(total, probe_block)
    if buffer is None:
        slots = min(config["SLOTS_PER_ID"] * total, 2**32 - _CLEAR_BLOCK)
        clears = ceil_div(slots, _CLEAR_BLOCK)
        table = scratch(clears * _CLEAR_BLOCK, torch.int32, uniques)
        launch(_clear_kernel, clears, address(table), _CLEAR_BLOCK, num_warps=8)
        has_ptx = device.is_gpu and not is_rocm
        launch(_insert_kernel, probes, table, link, *ids, total, slots, *probing, has_ptx, num_warps=probe_warps)
    else:
        table, slots = buffer, buffer.shape[0]
        launch(_insert_direct_kernel, probes, address(table), *ids, total, slots, *probing, num_warps=probe_warps)

    is_direct = buffer is not None
    launch(
        _rank_kernel,
        id_blocks + count_blocks,
        *(table, link, ends, sums),
        *ids,
        *(_joined(counts) if entries else ((), ())),
        *(total, entries, total - seeds, slots),
        *(id_type, TRITON_DTYPES[counts[0].dtype] if entries else None, is_direct, position, block),
        num_warps=4,
    )
    launch(_scan_kernel, 2 if entries else 1, sums, found, id_blocks, count_blocks, _SCAN_LANES, num_warps=8)
    # With several edge types, each edge must find its count among those of its own type.
    type_numbers = hide(padded([0, *range(len(vectors) - 1)])) if len(vectors) > 2 else ()
    launch(
        _write_kernel,
        ceil_div(total, block // 2),
        *(codes, dst, uniques, found, table, link, ends, sums),
        *ids,
        *(type_numbers, total, seeds, entries, count_blocks, slots),
        *(entries > 0, is_direct, asserts, position, block, block // 2),
        num_warps=4,
    )
