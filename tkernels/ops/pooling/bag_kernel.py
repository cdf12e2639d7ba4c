"""The kernel that gathers rows and reduces them by bag. A bag is the run of an index between two offsets.

A bag is cut into pieces of PIECE rows, counted from its own start, and a remainder. A first launch reduces each piece,
which spreads a long bag over many programs. A second adds up each bag's pieces and then its remainder, all in order.
So a result depends on the bag's rows alone: not on the schedule, the config or the other bags.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tkernels.core.keys import Key
from tkernels.core.private.optional_triton import tl
from tkernels.core.space import Config, Space
from tkernels.language.addressing import (
    ceil_div,
    divide,
    divisor,
    hide,
    hide_per_piece,
    integer_for,
    padded,
    pick,
    pointer,
    reveal,
    vector_ptrs,
    widest_access,
)
from tkernels.language.casts import promoted, widened
from tkernels.language.definitions import TRITON_DTYPES, Value, Values, device_function, kernel
from tkernels.language.launching import address, launch, scratch

# Changing it changes the last bits of long sums.
PIECE = 256
# A table takes up to 120 of the 4,096 bytes of arguments that every GPU allows.
TABLES_PER_LAUNCH = 32


class Bags(NamedTuple):
    """One table's bags. If `offsets` has no more entries than there are bags, the last bag ends with `index`."""

    table: torch.Tensor
    index: torch.Tensor  # type: ignore[assignment]
    offsets: torch.Tensor
    first_column: int = 0


@device_function
def _with(items: Values, item: Value) -> Values:
    return items + (item,)  # noqa: RUF005


@device_function
def _bounds(offsets: Values, bag: Value, live: Value, count: Value) -> Values:
    """A bag's two offsets as they are stored, unchecked."""
    offsets_ptr, stride, length = offsets
    ptrs = offsets_ptr + bag.to(tl.int64) * stride
    is_closed = bag + 1 < length
    stop = tl.load(ptrs + stride, mask=live & is_closed, other=0)
    return tl.load(ptrs, mask=live, other=0), tl.where(live & ~is_closed, count, stop)


@device_function
def _bag_around(offsets: Values, place: Value, bags: Value) -> Value:
    """The last bag that starts at or before a place in the index. Whatever the offsets hold, it is one of the bags."""
    offsets_ptr, stride, _ = offsets
    bag, span = tl.full(place.shape, 0, place.dtype), bags
    while span > 1:
        half = span >> 1
        bag += tl.where(tl.load(offsets_ptr + (bag + half).to(tl.int64) * stride) <= place, half, 0)
        span -= half
    return bag


@device_function
def _merge(state: Values, values: Value, marks: Value, live: Value, opens_bag: Value, REDUCE: tl.constexpr) -> Values:
    """Take one more row or piece. A mark is the number of rows in a sum, or the row that a maximum comes from."""
    result, mark = state
    if REDUCE == "sum" or REDUCE == "mean":
        result += values
        mark += tl.where(live, marks, 0)
    else:
        is_nan = values != values
        if REDUCE == "max":
            wins = (values > result) | (mark < 0) | (is_nan & (result == result))
        else:  # torch's embedding_bag keeps a NaN only if it is the first of its bag.
            wins = (values > result) | ((mark < 0) & (opens_bag | ~is_nan))
        wins &= live & (marks >= 0)
        result, mark = tl.where(wins, values, result), tl.where(wins, marks, mark)
    return result, mark


@kernel
def _bag_kernel(
    out_address: Value,
    winners_address: Value,
    pieces_address: Value,
    piece_marks_address: Value,
    weights_address: Value,
    weights_stride: Value,
    out_stride: Value,
    bags: Value,
    offsets_length: Value,
    starts_at_zero: Value,
    padding: Value,
    first_tiles: Values,
    table_addresses: Values,
    index_addresses: Values,
    offsets_addresses: Values,
    divisors: Values,
    sizes: Values,
    strides: Values,
    OF_PIECES: tl.constexpr,
    PIECE: tl.constexpr,
    SPLITS: tl.constexpr,
    REDUCE: tl.constexpr,
    PADDED: tl.constexpr,
    MARKED: tl.constexpr,
    HAS_WINNERS: tl.constexpr,
    SOURCE: tl.constexpr,
    SUM: tl.constexpr,
    OUT: tl.constexpr,
    INDEX: tl.constexpr,
    BOUND: tl.constexpr,
    WEIGHT: tl.constexpr,
    ITEMS: tl.constexpr,
    POSITION: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    # Reads each picked row once and writes each output row once; a piece adds one row of SUM, written and read.
    # A program serves one table. A lane owns one vector of one bag, and lanes run flat over bags and columns, so
    # neither narrow rows nor short bags leave lanes idle.
    tile = tl.program_id(0)
    count = reveal(pick(sizes[0], first_tiles, tile), POSITION)
    rows = reveal(pick(sizes[1], first_tiles, tile), OFFSET)
    first_slot = reveal(pick(sizes[2], first_tiles, tile), OFFSET)
    first_column = reveal(pick(sizes[3], first_tiles, tile), OFFSET)
    row_stride = reveal(pick(strides[0], first_tiles, tile), OFFSET)
    column_stride = reveal(pick(strides[1], first_tiles, tile), OFFSET)
    index_stride = reveal(pick(strides[2], first_tiles, tile), OFFSET)
    table_address = pick(table_addresses, first_tiles, tile)
    index_ptr = pointer(pick(index_addresses, first_tiles, tile), INDEX)
    offsets_ptr = pointer(pick(offsets_addresses, first_tiles, tile), BOUND)
    offsets = (offsets_ptr, reveal(pick(strides[3], first_tiles, tile), tl.int64), offsets_length)
    by_columns = (
        pick(divisors[0], first_tiles, tile),
        pick(divisors[1], first_tiles, tile),
        pick(divisors[2], first_tiles, tile),
    )
    columns = reveal(by_columns[0], OFFSET)
    own_tile = tile - reveal(pick(first_tiles, first_tiles, tile), tl.int32)
    unit, column = divide(own_tile.to(POSITION) * BLOCK + tl.arange(0, BLOCK)[:, None], by_columns)
    column = column.to(OFFSET)

    if OF_PIECES:
        # Every piece holds exactly one multiple of PIECE, which numbers its slot in scratch.
        live = unit < (count + PIECE - 1) // PIECE
        anchor = tl.where(live, unit, 0) * PIECE
        bag = _bag_around(offsets, anchor, tl.cast(bags, POSITION))
    else:
        live, bag = unit < bags, unit
    stored_start, stored_stop = _bounds(offsets, bag, live, count)
    is_sound = (stored_start >= 0) & (stored_start <= stored_stop) & (stored_stop <= count)
    start, stop = tl.where(is_sound, stored_start, 0).to(POSITION), tl.where(is_sound, stored_stop, 0).to(POSITION)

    IS_SUM: tl.constexpr = REDUCE == "sum" or REDUCE == "mean"
    state = (
        tl.full((BLOCK, ITEMS), 0 if IS_SUM else float("-inf"), SUM),
        tl.full((BLOCK, ITEMS), 0 if IS_SUM else -1, OFFSET),
    )
    if OF_PIECES:
        first = start + tl.maximum(anchor - start, 0) // PIECE * PIECE
        live &= (start <= anchor) & (first + PIECE <= stop)
        length, opens_bag = tl.where(live, PIECE, 0), first == start
    else:
        tl.device_assert((stored_start >= 0) & (stored_stop >= 0), "offsets must not be negative")
        tl.device_assert((stored_start <= count) & (stored_stop <= count), "offsets overrun the index")
        tl.device_assert(is_sound, "offsets must not fall")
        tl.device_assert((bag > 0) | (start == 0) | (starts_at_zero == 0), "offsets must start at 0")
        first, opens_bag = start, live
        if SPLITS:
            pieces = (stop - start) // PIECE
            slot = first_slot + ((start + PIECE - 1) // PIECE).to(OFFSET) * columns + column
            state = _merge_pieces(
                state, pieces_address, piece_marks_address, slot, columns, pieces, REDUCE, MARKED, ITEMS, UNROLL
            )
            first += pieces * PIECE
        length = stop - first

    in_range = tl.full((BLOCK, 1), 1, tl.int1)
    step, longest = tl.full((), 0, length.dtype), tl.max(length)
    while step < longest:
        # All the indices are asked for before any is used, and then all the rows, so that their latencies overlap.
        indices, loaded = (), ()
        for ahead in tl.static_range(UNROLL):
            index_ptrs = index_ptr + (first + step + ahead).to(OFFSET) * index_stride
            indices = _with(indices, tl.load(index_ptrs, mask=step + ahead < length, other=0))
        for ahead in tl.static_range(UNROLL):
            is_due = step + ahead < length
            is_row = is_due & (indices[ahead] >= 0) & (indices[ahead] < rows)
            in_range &= is_row == is_due
            row = tl.where(is_row, indices[ahead], 0).to(OFFSET)
            if PADDED:
                is_row &= row != padding
            ptrs = vector_ptrs(table_address, row * row_stride + column * column_stride, SOURCE, ITEMS)
            weight = tl.full(row.shape, 1, SUM)
            if WEIGHT is not None:
                place = (first + step + ahead).to(OFFSET) * tl.cast(weights_stride, OFFSET)
                weight = tl.load(pointer(weights_address, WEIGHT) + place, mask=is_row, other=0)
            loaded = _with(loaded, (tl.load(ptrs, mask=is_row, other=0), weight, row, is_row))
        for ahead in tl.static_range(UNROLL):
            values, weight, row, is_row = loaded[ahead]  # type: ignore[var-annotated]
            values = widened(values).to(SUM)
            if WEIGHT is not None:
                values *= widened(weight).to(SUM)
            state = _merge(state, values, tl.full(row.shape, 1, OFFSET) if IS_SUM else row, is_row, opens_bag, REDUCE)
        step += UNROLL

    result, mark = state
    if OF_PIECES:
        slot = first_slot + unit.to(OFFSET) * columns + column
        tl.store(vector_ptrs(pieces_address, slot, SUM, ITEMS), result, mask=live)
        if MARKED:
            tl.store(vector_ptrs(piece_marks_address, slot, OFFSET, ITEMS), mark, mask=live)
    else:
        if REDUCE == "mean":
            divisor = tl.maximum(mark if MARKED else stop - start, 1).to(SUM)
            result = tl.div_rn(result, divisor) if tl.float32 == SUM else result / divisor
        elif not IS_SUM:
            result = tl.where(mark < 0, 0, result)
        place = bag.to(OFFSET) * tl.cast(out_stride, OFFSET) + first_column + column
        tl.store(vector_ptrs(out_address, place, OUT, ITEMS), promoted(promoted(result, SOURCE), OUT), mask=live)
        if HAS_WINNERS:
            tl.store(vector_ptrs(winners_address, place, INDEX, ITEMS), mark.to(INDEX), mask=live)
    tl.device_assert(in_range, "index out of range")


@device_function
def _merge_pieces(
    state: Values,
    pieces_address: Value,
    marks_address: Value,
    slot: Value,
    columns: Value,
    pieces: Value,
    REDUCE: tl.constexpr,
    MARKED: tl.constexpr,
    ITEMS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> Values:
    step, most = tl.full((), 0, pieces.dtype), tl.max(pieces)
    while step < most:
        for ahead in tl.static_range(UNROLL):
            is_due = step + ahead < pieces
            place = slot + tl.where(is_due, step + ahead, 0).to(slot.dtype) * columns
            values = tl.load(vector_ptrs(pieces_address, place, state[0].dtype, ITEMS), mask=is_due, other=0)
            marks = tl.full(place.shape, 0, slot.dtype)
            if MARKED:
                marks = tl.load(vector_ptrs(marks_address, place, slot.dtype, ITEMS), mask=is_due, other=0)
            state = _merge(state, values, marks, is_due, is_due, REDUCE)
        step += UNROLL
    return state


SPACE = Space(
    lambda config: config["BLOCK"] // (32 * config["num_warps"]) in (1, 2, 4),
    BLOCK=(64, 128, 256, 512),
    UNROLL=(1, 2, 4, 8),
    num_warps=(1, 2, 4, 8),
)


def default_config(key: Key) -> Config:
    """A program runs as long as its longest bag, so programs are small. Each thread has four loads in flight."""
    return {"BLOCK": 64, "UNROLL": 4, "num_warps": 2}


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def launch_bags(
    config: Config,
    out: torch.Tensor,
    tables: Sequence[Bags],
    reduce: str,
    *,
    weights: torch.Tensor | None = None,
    winners: torch.Tensor | None = None,
    padding: int | None = None,
    starts_at_zero: bool = False,
) -> None:
    """Fill these tables' columns of a contiguous `out`. They share their three dtypes, and none has width 0.

    Args:
        reduce: `sum`, `mean`, `max`, or `first_max`, which treats NaN as torch's `embedding_bag` does.
        weights: One for each index of a single table.
        winners: Like `out`, in the index's dtype. It gets the row that each maximum comes from, or -1.
        padding: A row that is skipped and not counted.
        starts_at_zero: Assert that the first offset is 0.
    """
    (table, index, offsets, _), (bags, width), block = tables[0], out.shape, config["BLOCK"]
    items = math.gcd(widest_access(out, *[each.table for each in tables]), *[each.first_column for each in tables])
    is_max = reduce.endswith("max")
    is_marked = is_max or (reduce == "mean" and padding is not None)
    # Among padding, a piece cannot tell whether a NaN is the first of its bag.
    splits = reduce != "first_max" or padding is None

    counts = [each.index.shape[0] for each in tables]
    columns = [each.table.shape[1] // items for each in tables]
    slots = [ceil_div(count, PIECE) if splits and count >= PIECE else 0 for count in counts]
    *first_slots, slot_vectors = accumulate([a * b for a, b in zip(slots, columns, strict=True)], initial=0)
    rows = [each.table.shape[0] for each in tables]
    row_strides = [each.table.stride(0) // items for each in tables]
    column_strides = [each.table.stride(1) for each in tables]
    index_strides = [each.index.stride(0) for each in tables]
    weights_stride = 0 if weights is None else weights.stride(0)
    places = max(counts) + 2 * PIECE + block
    reach = max(
        max(rows) * max(1, *row_strides) + max(columns) * max(column_strides),
        places * max(1, weights_stride, *index_strides),
        slot_vectors + (places // PIECE + block) * max(columns),
        (bags + block) * (width // items),
    )
    offset_type = integer_for(reach)

    pieces = piece_marks = out
    if slot_vectors:
        pieces = scratch(slot_vectors * items, sum_dtype(table.dtype), out)
        if is_marked:
            piece_marks = scratch(slot_vectors * items, torch.int32 if offset_type == tl.int32 else torch.int64, out)

    def per_table(values: Sequence[Any]) -> tuple[int, ...]:
        return hide_per_piece(padded(values))

    def run(units: Sequence[int], of_pieces: bool) -> None:
        tiles = [ceil_div(a * b, block) for a, b in zip(units, columns, strict=True)]
        *first_tiles, programs = accumulate(tiles, initial=0)
        launch(
            _bag_kernel,
            programs,
            address(out),
            address(out if winners is None else winners),
            address(pieces),
            address(piece_marks),
            address(out if weights is None else weights),
            weights_stride,
            width // items,
            bags,
            offsets.shape[0],
            int(starts_at_zero),
            padding or 0,
            hide(padded(first_tiles)),
            *[tuple([address(each[field]) for each in padded(tables)]) for field in range(3)],
            tuple(zip(*map(divisor, padded(columns if len(set(columns)) > 1 else columns[:1])), strict=True)),
            (
                hide(padded(counts)),
                per_table(rows),
                hide(padded(first_slots)),
                hide(padded([each.first_column // items for each in tables])),
            ),
            (
                per_table(row_strides),
                per_table(column_strides),
                per_table(index_strides),
                per_table([each.offsets.stride(0) for each in tables]),
            ),
            of_pieces,
            PIECE,
            splits,
            "sum" if of_pieces and reduce == "mean" else reduce,
            padding is not None,
            is_marked,
            winners is not None,
            TRITON_DTYPES[table.dtype],
            TRITON_DTYPES[sum_dtype(table.dtype)],
            TRITON_DTYPES[out.dtype],
            TRITON_DTYPES[index.dtype],
            TRITON_DTYPES[offsets.dtype],
            None if weights is None else TRITON_DTYPES[weights.dtype],
            items,
            integer_for(max(places, max(bags, *slots) * max(columns) + block)),
            offset_type,
            block,
            config["UNROLL"],
            num_warps=config["num_warps"],
            enable_fp_fusion=False,
        )

    if slot_vectors:
        run(slots, of_pieces=True)
    run([bags] * len(tables), of_pieces=False)
