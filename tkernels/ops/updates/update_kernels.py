"""The kernels of `sparse_update`. Tables of one width share their launches, and the host waits for none of them.

The tables' gradients are taken as one sequence, in which a gradient row's *position* is its place.

1. Join. Copy the gradients into one matrix, and give each position a *key*: its row, as if the tables lay end to end.
2. Number the keys with the numbering kernels. The codes are small, however large the tables are.
3. Sort the positions by their codes, and add up each code's gradients with the bag kernel, in the order of the index.
4. Update. The first position of each code updates its row and that row's state.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tkernels.core.context import call_nested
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
from tkernels.language.definitions import TRITON_DTYPES, Value, Values, device_function, kernel
from tkernels.language.launching import ADDRESS_BIAS, address, launch, scratch, temporary
from tkernels.ops.numbering import numbering_kernels
from tkernels.ops.pooling import bag_kernel
from tkernels.ops.pooling.bag_kernel import TABLES_PER_LAUNCH, Bags
from tkernels.ops.pooling.gather_backward import group_by_row
from tkernels.ops.updates.update import Update

# What both kernels share


@device_function
def _find_lanes(tiling: Values, POSITION: tl.constexpr, BLOCK: tl.constexpr) -> Values:
    """A program has BLOCK lanes of one table, and a lane has one vector of one gradient row.

    Returns:
        `(own_position, position, column, live)`. The first counts within the table's own gradient.
    """
    first_tiles, first_positions, lengths, column_divisor = tiling
    tile = tl.program_id(0)
    tile_in_table = tile - reveal(pick(first_tiles, first_tiles, tile), tl.int32)
    lane = tile_in_table.to(POSITION) * BLOCK + tl.arange(0, BLOCK)[:, None]
    own_position, column = divide(lane, column_divisor)
    live = own_position < reveal(pick(lengths, first_tiles, tile), POSITION)
    position = own_position + reveal(pick(first_positions, first_tiles, tile), POSITION)
    return own_position, position, column, live


@device_function
def _of_own_table(values: Values, tiling: Values) -> Value:
    """This program's item of a tuple that has one for each table, or a single one that all share."""
    return pick(values, tiling[0], tl.program_id(0))


@device_function
def _matrix_ptrs(
    matrices: Values, tiling: Values, row: Value, column: Value, DTYPE: tl.constexpr, ITEMS: tl.constexpr
) -> Value:
    """Pointers to vectors of this program's matrix, among those that `_matrices` described."""
    addresses, row_strides, column_strides = matrices
    offset = row.to(tl.int64) * reveal(_of_own_table(row_strides, tiling), tl.int64)
    offset += column.to(tl.int64) * reveal(_of_own_table(column_strides, tiling), tl.int64)
    return vector_ptrs(_of_own_table(addresses, tiling), offset, DTYPE, ITEMS)


def _matrices(tensors: Sequence[Tensor], items: int) -> tuple[Any, ...]:
    tensors = padded(tensors)
    row_strides = hide_per_piece([tensor.stride(0) // items for tensor in tensors])
    column_strides = hide_per_piece([tensor.stride(1) for tensor in tensors])
    return tuple(map(address, tensors)), row_strides, column_strides


def _halves(number: float) -> tuple[int, int]:
    """A float as two integers that, like an `address`, cause no compile. Triton would round a float to float32."""
    low, high = struct.unpack("<II", struct.pack("<d", number))
    return 2 * low + ADDRESS_BIAS, 2 * high + ADDRESS_BIAS


@device_function
def _from_halves(low: Value, high: Value, DTYPE: tl.constexpr) -> Value:
    bits = ((high >> 1) << 32) | ((low >> 1) & 0xFFFFFFFF)
    return bits.to(tl.float64, bitcast=True).to(DTYPE)


# 1. Join


@kernel
def _join_kernel(
    joined_address: Value,
    keys_ptr: Value,
    tiling: Values,
    values: Values,
    index_addresses: Values,
    index_strides: Values,
    table_rows: Values,
    first_keys: Values,
    DTYPE: tl.constexpr,
    ITEMS: tl.constexpr,
    POSITION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Reads and writes each gradient row once, and likewise 8 bytes for its index.
    own_position, position, column, live = _find_lanes(tiling, POSITION, BLOCK)
    grad = tl.load(_matrix_ptrs(values, tiling, own_position, column, DTYPE, ITEMS), mask=live)
    columns = reveal(tiling[3][0], tl.int64)
    tl.store(vector_ptrs(joined_address, position * columns + column, DTYPE, ITEMS), grad, mask=live)

    is_first_column = live & (column == 0)
    index_offset = own_position * reveal(_of_own_table(index_strides, tiling), tl.int64)
    row = tl.load(pointer(_of_own_table(index_addresses, tiling), tl.int64) + index_offset, is_first_column, other=0)
    is_row = (row >= 0) & (row < reveal(_of_own_table(table_rows, tiling), tl.int64))
    key = tl.where(is_row, row + reveal(_of_own_table(first_keys, tiling), tl.int64), -1)
    tl.store(keys_ptr + position, key, mask=is_first_column)
    tl.device_assert(is_row | ~is_first_column, "index out of range")


# 4. Update


@kernel
def _update_kernel(
    sums_address: Value,
    keys_ptr: Value,
    codes_ptr: Value,
    starts_ptr: Value,  # Where each code's positions start in `order`.
    order_ptr: Value,
    tiling: Values,
    tables: Values,
    squares: Values,
    means: Values,
    first_keys: Values,
    # Floats, each as its two `_halves`. Each half of `rates` is a tuple with an item for each table.
    rates: Values,
    eps: Values,
    mean_gain: Values,
    square_gain: Values,
    IS_ADAM: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    DTYPE: tl.constexpr,
    ITEMS: tl.constexpr,
    POSITION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # For each distinct row, reads its summed gradient, and reads and writes the row and its state.
    _, position, column, live = _find_lanes(tiling, POSITION, BLOCK)
    key = tl.load(keys_ptr + position, mask=live, other=-1)
    code = tl.load(codes_ptr + position, mask=live, other=0)
    live &= (key >= 0) & (tl.load(order_ptr + tl.load(starts_ptr + code)) == position)
    row = key - reveal(_of_own_table(first_keys, tiling), tl.int64)

    columns = reveal(tiling[3][0], tl.int64)
    grad = tl.load(vector_ptrs(sums_address, code * columns + column, DTYPE, ITEMS), mask=live, other=0)
    if MAXIMIZE:
        grad = -grad
    table_ptrs = _matrix_ptrs(tables, tiling, row, column, DTYPE, ITEMS)
    square_ptrs = _matrix_ptrs(squares, tiling, row, column, DTYPE, ITEMS)
    weight = tl.load(table_ptrs, mask=live, other=0)
    square = tl.load(square_ptrs, mask=live, other=1)

    if IS_ADAM:
        mean_ptrs = _matrix_ptrs(means, tiling, row, column, DTYPE, ITEMS)
        mean = tl.load(mean_ptrs, mask=live, other=0)
        direction = mean + (grad - mean) * _from_halves(mean_gain[0], mean_gain[1], DTYPE)
        square += (grad * grad - square) * _from_halves(square_gain[0], square_gain[1], DTYPE)
        tl.store(mean_ptrs, direction, mask=live)
    else:
        direction = grad
        square += grad * grad
    tl.store(square_ptrs, square, mask=live)

    # In float32, Triton's plain square root and division are approximate.
    if tl.float32 == DTYPE:
        step = tl.div_rn(direction, tl.sqrt_rn(square) + _from_halves(eps[0], eps[1], DTYPE))
    else:
        step = direction / (tl.sqrt(square) + _from_halves(eps[0], eps[1], DTYPE))
    rate = _from_halves(_of_own_table(rates[0], tiling), _of_own_table(rates[1], tiling), DTYPE)
    tl.store(table_ptrs, weight - rate * step, mask=live)


# The launch


def launch_update(config: Config, update: Update) -> None:
    """Scratch takes twice the bytes of the gradients' values, and about 80 bytes for each of their rows."""
    by_width = defaultdict(list)
    for number, values in enumerate(update.values):
        if values.numel():
            by_width[values.shape[1]].append(number)
    for numbers in by_width.values():
        _launch_one_width(config, update.of_tables(numbers))


def _launch_one_width(config: Config, update: Update) -> None:
    like = update.tables[0]
    width = like.shape[1]
    lengths = [index.shape[1] for index in update.indices]
    *first_positions, total = accumulate(lengths, initial=0)
    first_keys = [*accumulate([table.shape[0] for table in update.tables], initial=0)][:-1]

    joined = scratch(total * width, like.dtype, like).view(total, width)
    sums = scratch(total * width, like.dtype, like).view(total, width)
    keys, codes, uniques = (scratch(total, torch.int64, like) for _ in range(3))

    block = config["UPDATE_BLOCK"]
    items = widest_access(joined, sums, *update.tables, *update.squares, *update.means, *update.values)
    columns = width // items

    # A launch has room for the arguments of only so many tables. Each batch of them is `(update, programs, arguments)`.
    batches = []
    for first in range(0, len(lengths), TABLES_PER_LAUNCH):
        own = slice(first, first + TABLES_PER_LAUNCH)
        *first_tiles, programs = accumulate([ceil_div(length * columns, block) for length in lengths[own]], initial=0)
        per_table = [hide(padded(each)) for each in (first_tiles, first_positions[own], lengths[own])]
        common = {
            "keys_ptr": keys,
            "tiling": (*per_table, divisor(columns)),
            "first_keys": hide(padded(first_keys[own])),
            "DTYPE": TRITON_DTYPES[like.dtype],
            "ITEMS": items,
            "POSITION": integer_for(total * columns + block),
            "BLOCK": block,
        }
        batches.append((update.of_tables(range(len(lengths))[own]), programs, common))

    for batch, programs, common in batches:
        launch(
            _join_kernel,
            programs,
            **common,
            joined_address=address(joined),
            values=_matrices(batch.values, items),
            index_addresses=tuple(map(address, padded(batch.indices))),
            index_strides=hide_per_piece([index.stride(1) for index in padded(batch.indices)]),
            table_rows=hide_per_piece([table.shape[0] for table in padded(batch.tables)]),
        )

    # There are no counts, so `dst` is never written and any tensor will do.
    found = scratch(1, torch.int64, like)
    numbering_config = numbering_kernels.default_config({})
    numbering_kernels.launch_numbering(numbering_config, [keys], codes=codes, dst=codes, uniques=uniques, found=found)

    # The host does not know how many codes there are, so there is a bag for each position. The spare ones are empty.
    order, starts, _ = call_nested(group_by_row, codes, total)
    bag_kernel.launch_bags(config, sums, [Bags(joined, temporary(order), temporary(starts))], "sum")

    mean_gain, square_gain = map(_halves, update.gains)
    for batch, programs, common in batches:
        launch(
            _update_kernel,
            programs,
            **common,
            sums_address=address(sums),
            codes_ptr=codes,
            starts_ptr=starts,
            order_ptr=order,
            tables=_matrices(batch.tables, items),
            squares=_matrices(batch.squares, items),
            means=_matrices(batch.means, items) if batch.means else (),
            rates=tuple(zip(*map(_halves, padded(batch.rates)), strict=True)),
            eps=_halves(update.eps),
            mean_gain=mean_gain,
            square_gain=square_gain,
            IS_ADAM=bool(update.means),
            MAXIMIZE=update.maximize,
            enable_fp_fusion=False,  # A fused multiply-add would round differently from the reference.
        )


# Tuning


# `UPDATE_BLOCK` is for the join and the update, which run on four warps. The rest is for the bag kernel.
SPACE = Space(bag_kernel.has_few_lanes_per_thread, **bag_kernel.CHOICES, UPDATE_BLOCK=(128, 256, 512))


def default_config(key: Key) -> Config:
    return {**bag_kernel.default_config(key), "UPDATE_BLOCK": 256}
