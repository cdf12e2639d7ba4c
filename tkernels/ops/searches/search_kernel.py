"""The kernel of `bucketize` and `searchsorted`, with its launch. Its configs also serve `bucketize_columns`.

The kernel sees the values as a matrix of `[rows, queries]`, in which each row has its own sorted table. For `bucketize`
there is a single row. The search itself, with its methods `binary`, `tree` and `count`, is in
`tkernels.language.search`.
"""

from __future__ import annotations

import math
from functools import lru_cache

import torch

from tkernels.core.keys import Key
from tkernels.core.private.optional_triton import tl
from tkernels.core.space import Config, Space
from tkernels.language.addressing import (
    ceil_div,
    collapse,
    divisor,
    hide,
    integer_for,
    next_power_of_2,
    reach_of,
    strided_offset,
)
from tkernels.language.definitions import TRITON_DTYPES, Value, Values, device_function, kernel
from tkernels.language.launching import Geometry, launch_over
from tkernels.language.search import count_below, method_arguments
from tkernels.ops.searches.operands import common_dtype

# The kernel


@kernel
def _search_kernel(
    out_ptr: Value,
    values_ptr: Value,
    table_ptr: Value,
    rows: Value,
    queries: Value,  # The number of values in a row.
    query_tiles: Value,  # The number of tiles across a row.
    table_length: Value,
    table_stride: Value,
    row_divisors: Values,  # The sizes of the row dimensions, innermost first and without the outermost.
    value_row_strides: Values,  # The strides of the values along those dimensions.
    table_row_strides: Values,  # The same for the tables.
    query_divisors: Values,  # The sizes of the dimensions within a row, likewise.
    query_strides: Values,
    COMMON: tl.constexpr,  # `count_below` explains these four.
    RIGHT: tl.constexpr,
    COUNTS: tl.constexpr,
    TREE_LEVELS: tl.constexpr,
    OFFSET: tl.constexpr,  # The integer type of offsets.
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    # Each value is read once, and each position is written once. A program takes a tile of [ROWS, QUERIES] values.
    tile = tl.program_id(0)
    first_row = (tile // query_tiles).to(OFFSET) * ROWS
    lane = tl.arange(0, ROWS * QUERIES)
    row = first_row + lane // QUERIES
    query = (tile % query_tiles).to(OFFSET) * QUERIES + lane % QUERIES
    in_output = (row < rows) & (query < queries)

    row_offset = strided_offset(row, row_divisors, value_row_strides, OFFSET)
    query_offset = strided_offset(query, query_divisors, query_strides, OFFSET)
    values = tl.load(values_ptr + (row_offset + query_offset), mask=in_output)

    # The search needs the tables in two forms: one for each lane, and one for each row of the tile.
    table_layout = (rows, table_length, table_stride, row_divisors, table_row_strides)
    lane_tables = _table_of(row, table_ptr, table_layout, OFFSET)
    tile_tables = _table_of(first_row + tl.arange(0, ROWS)[:, None], table_ptr, table_layout, OFFSET)
    positions = count_below(
        values,
        lane_tables,
        tile_tables,
        longest=tl.cast(table_length, OFFSET),
        COMMON=COMMON,
        RIGHT=RIGHT,
        COUNTS=COUNTS,
        TREE_LEVELS=TREE_LEVELS,
        AXIS=1,
    )
    tl.store(out_ptr + (row * tl.cast(queries, OFFSET) + query), positions, mask=in_output)


@device_function
def _table_of(row: Value, table_ptr: Value, table_layout: Values, OFFSET: tl.constexpr) -> Values:
    """The `(pointer, stride, length)` of each row's table."""
    rows, length, stride, row_divisors, row_strides = table_layout
    # Masked lanes search too, so a row past the end gets the last table.
    valid_row = tl.minimum(row, tl.cast(rows - 1, OFFSET))
    offset = strided_offset(valid_row, row_divisors, row_strides, OFFSET)
    return table_ptr + offset, tl.cast(stride, OFFSET), tl.full(row.shape, 0, OFFSET) + tl.cast(length, OFFSET)


# The launch


def launch_search(config: Config, out: torch.Tensor, table: torch.Tensor, values: torch.Tensor, right: bool) -> None:
    """Fill `out`, which is contiguous, with the position of each value.

    `table` is either 1-D, or has the same leading dimensions as `values` and a sorted row for each of its rows.
    """
    shape = tuple(values.shape)
    table_strides = table.stride()
    queries = shape[-1] if len(table_strides) > 1 else values.numel()
    rows = values.numel() // queries
    if shape:
        # The first size changes with every batch. The geometry needs only an upper bound on it, so rounding it up
        # lets many batches share one cached geometry.
        shape = (next_power_of_2(shape[0]), *shape[1:])

    common = common_dtype(values, table)
    method, block = config["METHOD"], config["BLOCK"]
    # The arguments go by position, because `lru_cache` is slower with keywords.
    tile_rows, tile_queries, geometry = _geometry(
        shape, values.stride(), table_strides, table.shape[-1], common, right, method, block
    )

    if values.dtype is torch.bool:
        values = values.view(torch.uint8)
    if table.dtype is torch.bool:
        table = table.view(torch.uint8)

    query_tiles = ceil_div(queries, tile_queries)
    programs = ceil_div(rows, tile_rows) * query_tiles
    leading = (out, values, table, rows, queries, query_tiles)
    launch_over(geometry, _search_kernel, programs, leading, config["num_warps"])


@lru_cache(maxsize=1024)
def _geometry(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    table_strides: tuple[int, ...],
    table_length: int,
    common: torch.dtype,
    right: bool,
    method: str,
    block: int,
) -> tuple[int, int, Geometry]:
    """The rows and the queries of a tile, and the kernel's arguments after `query_tiles`."""
    # The table's leading dimensions are the row dimensions. The values' remaining dimensions make up a row.
    row_rank = len(table_strides) - 1
    row_dimensions = collapse(shape[:row_rank], strides[:row_rank], table_strides[:row_rank])
    row_sizes, value_row_strides, table_row_strides = zip(*row_dimensions, strict=True)
    query_dimensions = collapse(shape[row_rank:], strides[row_rank:], strides[row_rank:])
    query_sizes, query_strides, _ = zip(*query_dimensions, strict=True)
    table_stride = table_strides[-1]

    rows = math.prod(row_sizes)
    queries = math.prod(query_sizes)
    tile_queries = block if rows == 1 else min(block, next_power_of_2(queries))
    tile_rows = block // tile_queries
    counts, tree_levels = method_arguments(method, table_length, tile_queries)

    # A reach is the largest offset that the kernel can compute. It decides whether 32 bits are enough.
    values_reach = reach_of(row_sizes, value_row_strides, tile_rows) + reach_of(query_sizes, query_strides, block)
    table_reach = reach_of(row_sizes, table_row_strides, 0) + (table_length + 2 * block) * (table_stride or 1)
    out_reach = (rows + tile_rows - 1) * queries + block

    geometry = Geometry.of(
        _search_kernel,
        table_length=table_length,
        table_stride=table_stride,
        row_divisors=tuple(map(divisor, row_sizes[:-1])),
        value_row_strides=hide(value_row_strides),
        table_row_strides=hide(table_row_strides),
        query_divisors=tuple(map(divisor, query_sizes[:-1])),
        query_strides=hide(query_strides),
        COMMON=TRITON_DTYPES[common],
        RIGHT=right,
        COUNTS=counts,
        TREE_LEVELS=tree_levels,
        OFFSET=integer_for(max(values_reach, table_reach, out_reach)),
        ROWS=tile_rows,
        QUERIES=tile_queries,
    )
    return tile_rows, tile_queries, geometry


# The configs

# The `count` method compares each value with every boundary, so it is tried only on tables up to this length.
_MOST_COUNTED = 32
# Every tile builds its own tree, which pays only in a large tile.
_TREE_BLOCK = 4096
# With fewer values than this, such large tiles would leave part of the GPU idle.
_TREE_FROM_VALUES = 2**18
# Fewer boundaries than this lie in so few cache lines that `binary` is already limited only by memory.
_TREE_FROM_BOUNDARIES = 256


def _is_legal(config: Config) -> bool:
    values_per_thread: int = config["BLOCK"] // (32 * config["num_warps"])
    return 1 <= values_per_thread <= 16


SPACE = Space(_is_legal, METHOD=("count", "binary", "tree"), BLOCK=(256, 512, 1024, 2048, 4096), num_warps=(4, 8))


def fits(config: Config, key: Key) -> bool:
    """Whether a config may be used for the calls that have this key."""
    return config["METHOD"] != "count" or int(key["boundaries"]) <= _MOST_COUNTED


def default_config(key: Key) -> Config:
    """The config for a call of any of the three searches that has not been tuned.

    It is `tree` where that has the lower estimated time under both of our models of the L1 cache, and otherwise
    `binary`.
    """
    # Each search has only some of these fields in its key.
    rows = int(key.get("rows", 1))
    columns = int(key.get("columns", 1))
    values = int(key.get("values", 1))
    boundaries = int(key["boundaries"])

    values_per_table = rows if "columns" in key else values
    fills_tiles = values_per_table >= _TREE_BLOCK and rows * columns * values >= _TREE_FROM_VALUES
    # The lanes of a warp search the tables of all the columns at once, so their boundaries count together.
    has_enough_boundaries = boundaries * columns >= _TREE_FROM_BOUNDARIES
    if not (fills_tiles and has_enough_boundaries and boundaries <= _TREE_BLOCK):
        return {"METHOD": "binary", "BLOCK": 1024, "num_warps": 4}

    # The full block gives each thread 16 values, and that many of 64 bits would spill out of the registers.
    has_64_bits = "64" in str(key.get("dtype"))
    block = _TREE_BLOCK // 2 if has_64_bits else _TREE_BLOCK
    return {"METHOD": "tree", "BLOCK": block, "num_warps": 8}
