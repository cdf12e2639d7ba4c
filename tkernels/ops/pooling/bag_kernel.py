"""The kernel that all pooling ops share. It gathers rows of a table and reduces each bag of them to one row.

A *bag* is the slice `index[offsets[b]:offsets[b + 1]]`. It is cut into *pieces* of PIECE rows, counted from the bag's
own start, and a remainder. The kernel is launched twice:

1. The first launch reduces each piece into scratch memory. This spreads a long bag over many programs. It is skipped
   if the index is too short to hold a piece.
2. The second launch reduces each bag: first its pieces and then its remainder, all in order.

So a result depends only on the bag's own rows, and not on the schedule, the config or the other bags.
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

# The number of rows in a piece. It sets the order of additions, so changing it changes the last bits of long sums.
PIECE = 256
# Each table takes up to 120 bytes of kernel arguments, and 4,096 bytes is the most that every GPU allows.
TABLES_PER_LAUNCH = 32


class Bags(NamedTuple):
    """One table and its bags. `offsets` may leave out the end of the last bag, which is then the end of `index`."""

    table: torch.Tensor
    index: torch.Tensor  # type: ignore[assignment]
    offsets: torch.Tensor
    first_column: int = 0  # Where this table's columns start in the output.
    padding: int | None = None  # A row that is skipped and not counted.


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are added up."""
    return torch.float64 if dtype == torch.float64 else torch.float32


# The kernel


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
    # Each of these tuples has an item for each table, or a single item that all tables share.
    first_tiles: Values,
    table_addresses: Values,
    index_addresses: Values,
    offsets_addresses: Values,
    column_divisors: Values,  # Three such tuples: the three parts of a `divisor`.
    index_lengths: Values,
    table_rows: Values,
    paddings: Values,  # For a table that has none, its number of rows.
    first_slots: Values,
    first_columns: Values,
    row_strides: Values,
    column_strides: Values,
    index_strides: Values,
    offsets_strides: Values,
    REDUCES_PIECES: tl.constexpr,  # True for the first launch.
    PIECE: tl.constexpr,
    SPLITS_BAGS: tl.constexpr,
    REDUCE: tl.constexpr,
    HAS_PADDING: tl.constexpr,
    KEEPS_MARKS: tl.constexpr,  # Whether the result depends on the marks. `_merge` says what a mark is.
    HAS_WINNERS: tl.constexpr,
    # The dtypes of the table, the running result, the output, the index, the offsets and the weights (or None).
    SOURCE: tl.constexpr,
    SUM: tl.constexpr,
    OUT: tl.constexpr,
    INDEX: tl.constexpr,
    BOUND: tl.constexpr,
    WEIGHT: tl.constexpr,
    ITEMS: tl.constexpr,  # The elements in a vector, which is moved by one access. Columns are counted in vectors.
    POSITION: tl.constexpr,  # The integer type of lane numbers and of positions in the index.
    OFFSET: tl.constexpr,  # The integer type of offsets into memory.
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    # Reads each picked row once and writes each output row once. Each piece adds a write and a read of one SUM row.
    #
    # A program works on one tile of BLOCK lanes, all from one table. A lane owns one vector of one *unit*: a piece in
    # the first launch, and a bag in the second. Lanes run flat over units and columns, so that neither narrow rows nor
    # short bags leave lanes idle.

    # Find this program's table.
    tile = tl.program_id(0)
    index_length = reveal(pick(index_lengths, first_tiles, tile), POSITION)
    rows = reveal(pick(table_rows, first_tiles, tile), OFFSET)
    first_slot = reveal(pick(first_slots, first_tiles, tile), OFFSET)
    first_column = reveal(pick(first_columns, first_tiles, tile), OFFSET)
    row_stride = reveal(pick(row_strides, first_tiles, tile), OFFSET)
    column_stride = reveal(pick(column_strides, first_tiles, tile), OFFSET)
    index_stride = reveal(pick(index_strides, first_tiles, tile), OFFSET)
    table_address = pick(table_addresses, first_tiles, tile)
    index_ptr = pointer(pick(index_addresses, first_tiles, tile), INDEX)
    offsets_ptr = pointer(pick(offsets_addresses, first_tiles, tile), BOUND)
    offsets_stride = reveal(pick(offsets_strides, first_tiles, tile), tl.int64)
    offsets = (offsets_ptr, offsets_stride, offsets_length)
    column_divisor = (
        pick(column_divisors[0], first_tiles, tile),
        pick(column_divisors[1], first_tiles, tile),
        pick(column_divisors[2], first_tiles, tile),
    )
    columns = reveal(column_divisor[0], OFFSET)

    # Find each lane's unit, column and bag.
    tile_in_table = tile - reveal(pick(first_tiles, first_tiles, tile), tl.int32)
    lane = tile_in_table.to(POSITION) * BLOCK + tl.arange(0, BLOCK)[:, None]
    unit, column = divide(lane, column_divisor)
    column = column.to(OFFSET)
    if REDUCES_PIECES:
        # A piece covers exactly one position that is a multiple of PIECE: its anchor. So unit u stands for the piece
        # that covers position u * PIECE, if there is one, and u is also that piece's slot in scratch.
        live = unit < (index_length + PIECE - 1) // PIECE
        anchor = tl.where(live, unit, 0) * PIECE
        bag = _find_bag(offsets, anchor, tl.cast(bags, POSITION))
    else:
        live = unit < bags
        bag = unit

    # A bag with invalid offsets is taken as empty, so that nothing is read out of bounds.
    stored_start, stored_stop = _load_bounds(offsets, bag, live, index_length)
    is_valid = (stored_start >= 0) & (stored_start <= stored_stop) & (stored_stop <= index_length)
    start = tl.where(is_valid, stored_start, 0).to(POSITION)
    stop = tl.where(is_valid, stored_stop, 0).to(POSITION)

    IS_SUM: tl.constexpr = REDUCE == "sum" or REDUCE == "mean"
    state = (
        tl.full((BLOCK, ITEMS), 0 if IS_SUM else float("-inf"), SUM),
        tl.full((BLOCK, ITEMS), 0 if IS_SUM else -1, OFFSET),
    )

    # Find the `length` positions from `first` on whose rows the lane loads: a piece, or the remainder of a bag.
    if REDUCES_PIECES:
        first = start + tl.maximum(anchor - start, 0) // PIECE * PIECE
        live &= (start <= anchor) & (first + PIECE <= stop)
        length = tl.where(live, PIECE, 0)
        opens_bag = first == start
    else:
        tl.device_assert((stored_start >= 0) & (stored_stop >= 0), "offsets must not be negative")
        tl.device_assert((stored_start <= index_length) & (stored_stop <= index_length), "offsets overrun the index")
        tl.device_assert(is_valid, "offsets must not fall")
        tl.device_assert((bag > 0) | (start == 0) | (starts_at_zero == 0), "offsets must start at 0")
        first = start
        opens_bag = live
        if SPLITS_BAGS:
            pieces = (stop - start) // PIECE
            slot = first_slot + ((start + PIECE - 1) // PIECE).to(OFFSET) * columns + column
            state = _merge_pieces(
                state,
                pieces_address=pieces_address,
                marks_address=piece_marks_address,
                first_slot=slot,
                columns=columns,
                pieces=pieces,
                REDUCE=REDUCE,
                KEEPS_MARKS=KEEPS_MARKS,
                ITEMS=ITEMS,
                UNROLL=UNROLL,
            )
            first += pieces * PIECE
        length = stop - first

    # Reduce those rows, UNROLL at a time. All indices are loaded before any is used, and then all rows are, so that
    # the latencies of the loads overlap.
    in_range = tl.full((BLOCK, 1), 1, tl.int1)
    step = tl.full((), 0, length.dtype)
    longest = tl.max(length)
    while step < longest:
        indices = ()
        for ahead in tl.static_range(UNROLL):
            index_ptrs = index_ptr + (first + step + ahead).to(OFFSET) * index_stride
            indices = _appended(indices, tl.load(index_ptrs, mask=step + ahead < length, other=0))

        loaded = ()
        for ahead in tl.static_range(UNROLL):
            is_due = step + ahead < length
            is_row = is_due & (indices[ahead] >= 0) & (indices[ahead] < rows)
            in_range &= is_row == is_due
            row = tl.where(is_row, indices[ahead], 0).to(OFFSET)
            if HAS_PADDING:
                is_row &= row != reveal(pick(paddings, first_tiles, tile), OFFSET)
            row_ptrs = vector_ptrs(table_address, row * row_stride + column * column_stride, SOURCE, ITEMS)
            weight = tl.full(row.shape, 1, SUM)
            if WEIGHT is not None:
                weight_offset = (first + step + ahead).to(OFFSET) * tl.cast(weights_stride, OFFSET)
                weight = tl.load(pointer(weights_address, WEIGHT) + weight_offset, mask=is_row, other=0)
            loaded = _appended(loaded, (tl.load(row_ptrs, mask=is_row, other=0), weight, row, is_row))

        for ahead in tl.static_range(UNROLL):
            values, weight, row, is_row = loaded[ahead]  # type: ignore[var-annotated]
            values = widened(values).to(SUM)
            if WEIGHT is not None:
                values *= widened(weight).to(SUM)
            marks = tl.full(row.shape, 1, OFFSET) if IS_SUM else row
            state = _merge(state, values, marks, live=is_row, opens_bag=opens_bag, REDUCE=REDUCE)
        step += UNROLL

    # Store a piece's result in scratch, or a bag's in the output.
    result, mark = state
    if REDUCES_PIECES:
        slot = first_slot + unit.to(OFFSET) * columns + column
        tl.store(vector_ptrs(pieces_address, slot, SUM, ITEMS), result, mask=live)
        if KEEPS_MARKS:
            tl.store(vector_ptrs(piece_marks_address, slot, OFFSET, ITEMS), mark, mask=live)
    else:
        if REDUCE == "mean":
            bag_size = tl.maximum(mark if KEEPS_MARKS else stop - start, 1).to(SUM)
            result = tl.div_rn(result, bag_size) if tl.float32 == SUM else result / bag_size
        elif not IS_SUM:
            result = tl.where(mark < 0, 0, result)  # The maximum of an empty bag is 0.
        out_offset = bag.to(OFFSET) * tl.cast(out_stride, OFFSET) + first_column + column
        out_ptrs = vector_ptrs(out_address, out_offset, OUT, ITEMS)
        # Round to the table's dtype first, as if each table were pooled by itself and then concatenated.
        tl.store(out_ptrs, promoted(promoted(result, SOURCE), OUT), mask=live)
        if HAS_WINNERS:
            tl.store(vector_ptrs(winners_address, out_offset, INDEX, ITEMS), mark.to(INDEX), mask=live)
    tl.device_assert(in_range, "index out of range")


@device_function
def _find_bag(offsets: Values, position: Value, bags: Value) -> Value:
    """The last bag that starts at or before a position of the index. It is a valid bag even if the offsets are not."""
    offsets_ptr, stride, _ = offsets
    bag = tl.full(position.shape, 0, position.dtype)
    span = bags
    while span > 1:
        half = span >> 1
        middle_start = tl.load(offsets_ptr + (bag + half).to(tl.int64) * stride)
        bag += tl.where(middle_start <= position, half, 0)
        span -= half
    return bag


@device_function
def _load_bounds(offsets: Values, bag: Value, live: Value, index_length: Value) -> Values:
    """A bag's start and stop, unchecked. A last bag whose stop is not stored ends with the index."""
    offsets_ptr, stride, length = offsets
    start_ptrs = offsets_ptr + bag.to(tl.int64) * stride
    has_stop = bag + 1 < length
    stop = tl.load(start_ptrs + stride, mask=live & has_stop, other=0)
    start = tl.load(start_ptrs, mask=live, other=0)
    return start, tl.where(live & ~has_stop, index_length, stop)


@device_function
def _merge(state: Values, values: Value, marks: Value, live: Value, opens_bag: Value, REDUCE: tl.constexpr) -> Values:
    """Merge one more row or piece into `state`, which is the running result and its mark.

    The *mark* of a sum is the number of rows in it. The mark of a maximum is the row that it comes from, or -1 if there
    is none yet. `opens_bag` says that the first row merged into this state is also the first of its bag.
    """
    result, mark = state
    if REDUCE == "sum" or REDUCE == "mean":
        result += values
        mark += tl.where(live, marks, 0)
    else:
        is_nan = values != values
        if REDUCE == "max":  # The first NaN wins over everything.
            wins = (values > result) | (mark < 0) | (is_nan & (result == result))
        else:  # "first_max": torch's embedding_bag keeps a NaN only if it is the first value of its bag.
            wins = (values > result) | ((mark < 0) & (opens_bag | ~is_nan))
        wins &= live & (marks >= 0)
        result = tl.where(wins, values, result)
        mark = tl.where(wins, marks, mark)
    return result, mark


@device_function
def _merge_pieces(
    state: Values,
    pieces_address: Value,
    marks_address: Value,
    first_slot: Value,
    columns: Value,
    pieces: Value,
    REDUCE: tl.constexpr,
    KEEPS_MARKS: tl.constexpr,
    ITEMS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> Values:
    """Merge into `state`, in order, the pieces of each lane's bag that the first launch left in scratch."""
    step = tl.full((), 0, pieces.dtype)
    most = tl.max(pieces)
    while step < most:
        for ahead in tl.static_range(UNROLL):
            is_due = step + ahead < pieces
            slot = first_slot + tl.where(is_due, step + ahead, 0).to(first_slot.dtype) * columns
            values = tl.load(vector_ptrs(pieces_address, slot, state[0].dtype, ITEMS), mask=is_due, other=0)
            marks = tl.full(slot.shape, 0, first_slot.dtype)
            if KEEPS_MARKS:
                marks = tl.load(vector_ptrs(marks_address, slot, first_slot.dtype, ITEMS), mask=is_due, other=0)
            state = _merge(state, values, marks, live=is_due, opens_bag=is_due, REDUCE=REDUCE)
        step += UNROLL
    return state


@device_function
def _appended(items: Values, item: Value) -> Values:
    return items + (item,)  # noqa: RUF005


# The launch


def launch_bags(
    config: Config,
    out: torch.Tensor,
    tables: Sequence[Bags],
    reduce: str,
    *,
    weights: torch.Tensor | None = None,
    winners: torch.Tensor | None = None,
    starts_at_zero: bool = False,
) -> None:
    """Pool each table into its columns of `out`, which is contiguous.

    Args:
        tables: They must agree in the dtypes of table, index and offsets. No table may have width 0.
        reduce: `sum`, `mean`, `max`, or `first_max`, which treats NaN as torch's `embedding_bag` does.
        weights: A factor for each index. There must be only one table.
        winners: Of the shape of `out` and the index's dtype. It gets the row that each maximum comes from, or -1.
        starts_at_zero: Assert that the first offset is 0.
    """
    table, index, offsets, *_ = tables[0]
    bags, width = out.shape
    block = config["BLOCK"]
    widest = widest_access(out, *[each.table for each in tables])
    items = math.gcd(widest, *[each.first_column for each in tables])
    has_padding = any(each.padding is not None for each in tables)
    keeps_marks = reduce.endswith("max") or (reduce == "mean" and has_padding)
    # With padding, a piece cannot tell whether a NaN is the first value of its bag.
    splits_bags = reduce != "first_max" or not has_padding

    # Widths, columns and row strides are counted in vectors of `items` elements from here on.
    out_stride = width // items
    columns = [each.table.shape[1] // items for each in tables]
    rows = [each.table.shape[0] for each in tables]
    row_strides = [each.table.stride(0) // items for each in tables]
    column_strides = [each.table.stride(1) for each in tables]
    index_lengths = [each.index.shape[0] for each in tables]
    index_strides = [each.index.stride(0) for each in tables]
    weights_stride = 0 if weights is None else weights.stride(0)

    # Scratch has a slot, one row wide, for each piece that a table's index could hold.
    slots = [ceil_div(length, PIECE) if splits_bags and length >= PIECE else 0 for length in index_lengths]
    slot_sizes = [count * vectors for count, vectors in zip(slots, columns, strict=True)]
    *first_slots, scratch_vectors = accumulate(slot_sizes, initial=0)

    # The kernel counts in int32 where it can. The margins allow for masked lanes, which run past the ends.
    most_columns = max(columns)
    last_position = max(index_lengths) + 2 * PIECE + block
    last_lane = max(bags, *slots) * most_columns + block
    last_in_table = max(rows) * max(1, *row_strides) + most_columns * max(column_strides)
    last_in_index = last_position * max(1, weights_stride, *index_strides)
    last_in_scratch = scratch_vectors + (last_position // PIECE + block) * most_columns
    last_in_out = (bags + block) * out_stride
    offset_type = integer_for(max(last_in_table, last_in_index, last_in_scratch, last_in_out))

    # `out` stands in for each tensor that the kernel does not touch.
    pieces = piece_marks = out
    if scratch_vectors:
        pieces = scratch(scratch_vectors * items, sum_dtype(table.dtype), out)
        if keeps_marks:
            mark_dtype = torch.int32 if offset_type == tl.int32 else torch.int64
            piece_marks = scratch(scratch_vectors * items, mark_dtype, out)

    padded_tables = padded(tables)
    paddings = [each.table.shape[0] if each.padding is None else each.padding for each in padded_tables]
    distinct_columns = columns if len(set(columns)) > 1 else columns[:1]
    common: dict[str, Any] = {
        "out_address": address(out),
        "winners_address": address(out if winners is None else winners),
        "pieces_address": address(pieces),
        "piece_marks_address": address(piece_marks),
        "weights_address": address(out if weights is None else weights),
        "weights_stride": weights_stride,
        "out_stride": out_stride,
        "bags": bags,
        "offsets_length": offsets.shape[0],
        "starts_at_zero": int(starts_at_zero),
        "table_addresses": tuple([address(each.table) for each in padded_tables]),
        "index_addresses": tuple([address(each.index) for each in padded_tables]),
        "offsets_addresses": tuple([address(each.offsets) for each in padded_tables]),
        "column_divisors": tuple(zip(*map(divisor, padded(distinct_columns)), strict=True)),
        "index_lengths": hide(padded(index_lengths)),
        "table_rows": hide_per_piece(padded(rows)),
        "paddings": hide_per_piece(paddings) if has_padding else (),
        "first_slots": hide(padded(first_slots)),
        "first_columns": hide([each.first_column // items for each in padded_tables]),
        "row_strides": hide_per_piece(padded(row_strides)),
        "column_strides": hide_per_piece(padded(column_strides)),
        "index_strides": hide_per_piece(padded(index_strides)),
        "offsets_strides": hide_per_piece([each.offsets.stride(0) for each in padded_tables]),
        "PIECE": PIECE,
        "SPLITS_BAGS": splits_bags,
        "HAS_PADDING": has_padding,
        "KEEPS_MARKS": keeps_marks,
        "HAS_WINNERS": winners is not None,
        "SOURCE": TRITON_DTYPES[table.dtype],
        "SUM": TRITON_DTYPES[sum_dtype(table.dtype)],
        "OUT": TRITON_DTYPES[out.dtype],
        "INDEX": TRITON_DTYPES[index.dtype],
        "BOUND": TRITON_DTYPES[offsets.dtype],
        "WEIGHT": None if weights is None else TRITON_DTYPES[weights.dtype],
        "ITEMS": items,
        "POSITION": integer_for(max(last_position, last_lane)),
        "OFFSET": offset_type,
        "BLOCK": block,
        "UNROLL": config["UNROLL"],
    }

    if scratch_vectors:
        piece_reduce = "sum" if reduce == "mean" else reduce  # Only the whole bag is divided.
        _launch_once(config, common, lanes=slot_sizes, reduce=piece_reduce, reduces_pieces=True)
    _launch_once(config, common, lanes=[bags * vectors for vectors in columns], reduce=reduce, reduces_pieces=False)


def _launch_once(
    config: Config, common: dict[str, Any], *, lanes: Sequence[int], reduce: str, reduces_pieces: bool
) -> None:
    """One of the two launches. `common` holds the arguments that both take, and `lanes` a count for each table."""
    tiles = [ceil_div(count, config["BLOCK"]) for count in lanes]
    *first_tiles, programs = accumulate(tiles, initial=0)

    launch(
        _bag_kernel,
        programs,
        **common,
        first_tiles=hide(padded(first_tiles)),
        REDUCES_PIECES=reduces_pieces,
        REDUCE=reduce,
        num_warps=config["num_warps"],
        enable_fp_fusion=False,  # A fused multiply-add would round a weighted sum differently from the reference.
    )


# Tuning


def has_few_lanes_per_thread(config: Config) -> bool:
    lanes_per_thread = config["BLOCK"] // (32 * config["num_warps"])
    return lanes_per_thread in (1, 2, 4)


CHOICES = {"BLOCK": (64, 128, 256, 512), "UNROLL": (1, 2, 4, 8), "num_warps": (1, 2, 4, 8)}
SPACE = Space(has_few_lanes_per_thread, **CHOICES)


def default_config(key: Key) -> Config:
    """A program runs for as long as its longest bag, so programs are small. Each thread has four loads in flight."""
    return {"BLOCK": 64, "UNROLL": 4, "num_warps": 2}
