"""The kernel of `bucketize_columns`, with its launch. Each column of a matrix is searched in its own sorted table.

The tables are separate tensors, and their addresses are passed as kernel arguments. The search itself is in
`tkernels.language.search`, and the configs are in `search_kernel.py`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tkernels.core.private.optional_triton import tl
from tkernels.core.space import Config
from tkernels.language.addressing import (
    ceil_div,
    hide,
    hide_per_piece,
    integer_for,
    next_power_of_2,
    padded,
    pick,
    pointer,
    reveal,
)
from tkernels.language.definitions import TRITON_DTYPES, Value, Values, device_function, kernel
from tkernels.language.launching import address, launch
from tkernels.language.search import count_below, method_arguments
from tkernels.ops.searches.operands import common_dtype

COLUMNS_PER_LAUNCH = 64


@kernel
def _columns_kernel(
    out_address: Value,
    input_address: Value,
    rows: Value,
    columns: Value,
    row_stride: Value,
    column_stride: Value,
    out_stride: Value,
    longest: Value,  # The length of the longest table.
    table_columns: Values,  # For each table, its column: 0, 1, 2 and so on.
    table_addresses: Values,
    table_strides: Values,
    table_lengths: Values,
    OUT: tl.constexpr,  # The dtypes of the output, the input and the tables.
    INPUT: tl.constexpr,
    TABLE: tl.constexpr,
    COMMON: tl.constexpr,  # `count_below` explains these four.
    RIGHT: tl.constexpr,
    COUNTS: tl.constexpr,
    TREE_LEVELS: tl.constexpr,
    OFFSET: tl.constexpr,  # The integer type of offsets.
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Each value is read once, and each position is written once. A tile of [ROWS, COLUMNS] spans all of the launch's
    # columns, so that both are coalesced.
    lane = tl.arange(0, ROWS * COLUMNS)
    row = tl.program_id(0).to(OFFSET) * ROWS + lane // COLUMNS
    column = lane % COLUMNS
    in_output = (row < rows) & (column < columns)
    offset = row * tl.cast(row_stride, OFFSET) + column * tl.cast(column_stride, OFFSET)
    values = tl.load(pointer(input_address, INPUT) + offset, mask=in_output)

    # The search needs the tables in two forms: one for each lane, and one for each column of the tile.
    all_tables = (table_columns, table_addresses, table_strides, table_lengths)
    lane_tables = _table_of(column, all_tables, TABLE, OFFSET)
    tile_tables = _table_of(tl.arange(0, COLUMNS)[None, :], all_tables, TABLE, OFFSET)
    positions = count_below(
        values,
        lane_tables,
        tile_tables,
        longest=tl.cast(longest, OFFSET),
        COMMON=COMMON,
        RIGHT=RIGHT,
        COUNTS=COUNTS,
        TREE_LEVELS=TREE_LEVELS,
        AXIS=0,
    )
    tl.store(pointer(out_address, OUT) + (row * tl.cast(out_stride, OFFSET) + column), positions, mask=in_output)


@device_function
def _table_of(column: Value, all_tables: Values, TABLE: tl.constexpr, OFFSET: tl.constexpr) -> Values:
    """The `(pointer, stride, length)` of each column's table. A column past the end gets the last table."""
    table_columns, addresses, strides, lengths = all_tables
    table_ptr = pointer(pick(addresses, table_columns, column), TABLE)
    stride = reveal(pick(strides, table_columns, column), OFFSET)
    length = reveal(pick(lengths, table_columns, column), OFFSET)
    return table_ptr, stride, length


def launch_columns(
    config: Config,
    out: torch.Tensor,
    input: torch.Tensor,
    first_column: int,
    tables: Sequence[torch.Tensor],
    right: bool,
) -> None:
    """Fill one column of a contiguous `out` for each table, from `first_column` on. The tables must have one dtype."""
    rows = input.shape[0]
    columns = len(tables)
    row_stride, column_stride = input.stride()
    out_stride = out.shape[1]
    tile_columns = next_power_of_2(columns)
    tile_rows = config["BLOCK"] // tile_columns

    # Each number of tables compiles another kernel, so the last table is repeated up to one of a few numbers.
    tables = padded(tables)
    lengths = [table.shape[0] for table in tables]
    strides = [table.stride(0) for table in tables]
    longest = max(lengths)
    counts, tree_levels = method_arguments(config["METHOD"], longest, tile_rows)

    # A reach is the largest offset that the kernel can compute. It decides whether 32 bits are enough.
    matrix_reach = (rows + tile_rows) * max(row_stride, out_stride) + tile_columns * max(column_stride, 1)
    table_reach = (longest + 2 * tile_rows) * max(1, *strides)

    launch(
        _columns_kernel,
        ceil_div(rows, tile_rows),
        out_address=address(out, first_column),
        input_address=address(input, first_column * column_stride),
        rows=rows,
        columns=columns,
        row_stride=row_stride,
        column_stride=column_stride,
        out_stride=out_stride,
        longest=longest,
        table_columns=hide(range(len(tables))),
        table_addresses=tuple(map(address, tables)),
        table_strides=hide_per_piece(strides),
        table_lengths=hide(lengths),
        OUT=TRITON_DTYPES[out.dtype],
        INPUT=TRITON_DTYPES[input.dtype],
        TABLE=TRITON_DTYPES[tables[0].dtype],
        COMMON=TRITON_DTYPES[common_dtype(input, tables[0])],
        RIGHT=right,
        COUNTS=counts,
        TREE_LEVELS=tree_levels,
        OFFSET=integer_for(max(matrix_reach, table_reach)),
        ROWS=tile_rows,
        COLUMNS=tile_columns,
        num_warps=config["num_warps"],
    )
