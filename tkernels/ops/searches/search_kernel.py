"""The kernel of `bucketize` and `searchsorted`, and the configs that they share with `bucketize_columns`.

The search itself, with its three methods, is in `tkernels.language.search`.
"""

from __future__ import annotations

import math
from functools import lru_cache

import torch

from tkernels.core.keys import Key
from tkernels.core.private.optional_triton import tl
from tkernels.core.routing import LAUNCH_BOUND, LAUNCH_BOUND_BYTES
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

# torch cannot search these, which int64 holds exactly.
UNKNOWN_TO_TORCH = (torch.uint16, torch.uint32)
_MOST_COUNTED = 32
# A tree is built anew for each tile, so it needs large tiles, and from this many values on they occupy the GPU.
_TREE_FROM_VALUES = 2**18
_TREE_BLOCK = 4096
# Fewer boundaries lie in so few cache lines that `binary` waits for memory alone.
_TREE_FROM_BOUNDARIES = 256


@device_function
def _table_of(row: Value, table_ptr: Value, geometry: Values, OFFSET: tl.constexpr) -> Values:
    rows, length, stride, row_divisors, row_strides = geometry
    offset = strided_offset(tl.minimum(row, tl.cast(rows - 1, OFFSET)), row_divisors, row_strides, OFFSET)
    return table_ptr + offset, tl.cast(stride, OFFSET), tl.full(row.shape, 0, OFFSET) + tl.cast(length, OFFSET)


@kernel
def _search_kernel(
    out_ptr: Value,
    values_ptr: Value,
    table_ptr: Value,
    rows: Value,
    queries: Value,
    query_tiles: Value,
    length: Value,
    table_stride: Value,
    row_divisors: Values,
    value_row_strides: Values,
    table_row_strides: Values,
    query_divisors: Values,
    query_strides: Values,
    COMMON: tl.constexpr,
    RIGHT: tl.constexpr,
    COUNTS: tl.constexpr,
    TREE_LEVELS: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    # Reads each value and writes each position once. Each row of the tile has its own sorted table.
    tile = tl.program_id(0)
    first_row = (tile // query_tiles).to(OFFSET) * ROWS
    lane = tl.arange(0, ROWS * QUERIES)
    row = first_row + lane // QUERIES
    query = (tile % query_tiles).to(OFFSET) * QUERIES + lane % QUERIES
    live = (row < rows) & (query < queries)
    offset = strided_offset(row, row_divisors, value_row_strides, OFFSET)
    values = tl.load(values_ptr + (offset + strided_offset(query, query_divisors, query_strides, OFFSET)), mask=live)

    geometry = (rows, length, table_stride, row_divisors, table_row_strides)
    table = _table_of(row, table_ptr, geometry, OFFSET)
    tile_tables = _table_of(first_row + tl.arange(0, ROWS)[:, None], table_ptr, geometry, OFFSET)
    found = count_below(values, table, tile_tables, tl.cast(length, OFFSET), COMMON, RIGHT, COUNTS, TREE_LEVELS, 1)
    tl.store(out_ptr + (row * tl.cast(queries, OFFSET) + query), found, mask=live)


SPACE = Space(
    lambda config: 1 <= config["BLOCK"] // (32 * config["num_warps"]) <= 16,
    METHOD=("count", "binary", "tree"),
    BLOCK=(256, 512, 1024, 2048, 4096),
    num_warps=(4, 8),
)


def fits(config: Config, key: Key) -> bool:
    return config["METHOD"] != "count" or int(key["boundaries"]) <= _MOST_COUNTED


def default_config(key: Key) -> Config:
    """`tree` where its bound on paper is the lower under both models of the L1 cache, and otherwise `binary`."""
    rows, columns, boundaries = int(key.get("rows", 1)), int(key.get("columns", 1)), int(key["boundaries"])
    values_per_table = rows if "columns" in key else int(key.get("values", 1))
    fills_tiles = values_per_table >= _TREE_BLOCK and rows * columns * int(key.get("values", 1)) >= _TREE_FROM_VALUES
    # The lanes of a warp search the tables of all the columns at once.
    if fills_tiles and boundaries * columns >= _TREE_FROM_BOUNDARIES and boundaries <= _TREE_BLOCK:
        is_wide = "64" in str(key.get("dtype"))  # Sixteen 64-bit values a thread would spill.
        return {"METHOD": "tree", "BLOCK": _TREE_BLOCK // 2 if is_wide else _TREE_BLOCK, "num_warps": 8}
    return {"METHOD": "binary", "BLOCK": 1024, "num_warps": 4}


def prefer_torch(key: Key, bytes_moved: int) -> str | None:
    return LAUNCH_BOUND if bytes_moved < LAUNCH_BOUND_BYTES else None


def common_dtype(values: torch.Tensor, table: torch.Tensor) -> torch.dtype:
    return values.dtype if values.dtype == table.dtype else torch.result_type(values, table)


def unsupported_dtypes(values: torch.Tensor, table: torch.Tensor) -> str | None:
    if values.dtype in TRITON_DTYPES and table.dtype in TRITON_DTYPES and common_dtype(values, table) != torch.bool:
        return None
    return "only real numbers can be searched"


def searchable(tensor: torch.Tensor) -> torch.Tensor:
    """For the references."""
    return (tensor.long() if tensor.dtype in UNKNOWN_TO_TORCH else tensor).contiguous()


@lru_cache(maxsize=1024)
def _geometry(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    table_strides: tuple[int, ...],
    length: int,
    common: torch.dtype,
    right: bool,
    method: str,
    block: int,
) -> Geometry:
    """The kernel's arguments from `length` on. The last two are the tile's rows and queries."""
    batch = len(table_strides) - 1
    row_dims = collapse(shape[:batch], strides[:batch], table_strides[:batch])
    row_sizes, value_row_steps, table_row_steps = zip(*row_dims, strict=True)
    query_sizes, query_steps, _ = zip(*collapse(shape[batch:], strides[batch:], strides[batch:]), strict=True)
    rows, queries = math.prod(row_sizes), math.prod(query_sizes)
    tile_queries = block if rows == 1 else min(block, next_power_of_2(queries))
    tile_rows = block // tile_queries
    reach = max(
        reach_of(row_sizes, value_row_steps, tile_rows) + reach_of(query_sizes, query_steps, block),
        reach_of(row_sizes, table_row_steps, 0) + (length + 2 * block) * (table_strides[-1] or 1),
        (rows + tile_rows - 1) * queries + block,
    )
    arguments = (
        length,
        table_strides[-1],
        tuple(map(divisor, row_sizes[:-1])),
        hide(value_row_steps),
        hide(table_row_steps),
        tuple(map(divisor, query_sizes[:-1])),
        hide(query_steps),
        TRITON_DTYPES[common],
        right,
        *method_arguments(method, length, tile_queries),
        integer_for(reach),
        tile_rows,
        tile_queries,
    )
    return Geometry(arguments)


def launch_search(config: Config, out: torch.Tensor, table: torch.Tensor, values: torch.Tensor, right: bool) -> None:
    """Fill a contiguous `out`. `table` is 1-D, or has the leading dimensions of `values`."""
    shape, table_strides, common = tuple(values.shape), table.stride(), common_dtype(values, table)
    queries = shape[-1] if len(table_strides) > 1 else values.numel()
    rows = values.numel() // queries
    # The first size changes with every batch, and the geometry needs only a bound on it.
    bound = (next_power_of_2(shape[0]), *shape[1:]) if shape else shape
    method, block = config["METHOD"], config["BLOCK"]
    geometry = _geometry(bound, values.stride(), table_strides, table.shape[-1], common, right, method, block)
    tile_rows, tile_queries = geometry.args[-2:]
    query_tiles = ceil_div(queries, tile_queries)
    leading = (
        out,
        values.view(torch.uint8) if values.dtype is torch.bool else values,
        table.view(torch.uint8) if table.dtype is torch.bool else table,
        rows,
        queries,
        query_tiles,
    )
    launch_over(geometry, _search_kernel, ceil_div(rows, tile_rows) * query_tiles, leading, config["num_warps"])
