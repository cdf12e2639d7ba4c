"""Column j of a matrix against its own `boundaries[j]`, read in place and in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import torch

from tkernels import bridge, shapes
from tkernels.core.keys import Key, bucket, dtype_name, dtype_named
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
from tkernels.ops import sweeps
from tkernels.ops.random_inputs import Draw, size_in
from tkernels.ops.searches import on_cpu, search_kernel
from tkernels.ops.searches.bucketize import bucketize_op

_COLUMNS_PER_LAUNCH = 64

Tensors = Sequence[torch.Tensor]


def _meta(input: torch.Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> shapes.TensorMeta:
    return shapes.bucketize_columns(input, boundaries, out_int32=out_int32)


def _by_torchs_search(input: torch.Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> torch.Tensor:
    if not boundaries:
        return torch.empty_like(input, dtype=torch.int32 if out_int32 else torch.int64)
    pairs, flags = zip(input.unbind(1), boundaries, strict=True), (bool(out_int32), bool(right))
    return torch.stack([bucketize_op.reference(column, edges, *flags) for column, edges in pairs], dim=1)


def _reference(input: torch.Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> torch.Tensor:
    if not any(edges.is_floating_point() for edges in boundaries):
        return _by_torchs_search(input, boundaries, out_int32, right)
    # torch takes a NaN boundary to lie below every number, wherever its search happens to meet one.
    ordered = [
        edges.nan_to_num(torch.inf, torch.inf, -torch.inf) if edges.is_floating_point() else edges
        for edges in boundaries
    ]
    found = _by_torchs_search(input, ordered, out_int32, right)
    numbers = torch.stack([(edges == edges).sum(dtype=found.dtype) for edges in boundaries])
    return torch.where(input != input, found, found.minimum(numbers)).contiguous()


def _on_cpu(input: torch.Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> torch.Tensor | None:
    if (found := on_cpu.bucketize_columns(input, boundaries, out_int32, right)) is not None:
        return found
    # Here it costs no wait to learn whether the reference's work for NaNs is needed.
    floats = [edges for edges in boundaries if edges.is_floating_point()]
    has_nan = floats and torch.cat(floats).isnan().any()
    return None if has_nan else _by_torchs_search(input, boundaries, out_int32, right)


@device_function
def _table_of(column: Value, tables: Values, TABLE: tl.constexpr, OFFSET: tl.constexpr) -> Values:
    numbers, addresses, strides, lengths = tables
    return (
        pointer(pick(addresses, numbers, column), TABLE),
        reveal(pick(strides, numbers, column), OFFSET),
        reveal(pick(lengths, numbers, column), OFFSET),
    )


@kernel
def _columns_kernel(
    out_address: Value,
    input_address: Value,
    rows: Value,
    columns: Value,
    row_stride: Value,
    column_stride: Value,
    out_stride: Value,
    longest: Value,
    numbers: Values,
    table_addresses: Values,
    table_strides: Values,
    lengths: Values,
    OUT: tl.constexpr,
    INPUT: tl.constexpr,
    TABLE: tl.constexpr,
    COMMON: tl.constexpr,
    RIGHT: tl.constexpr,
    COUNTS: tl.constexpr,
    TREE_LEVELS: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Reads each value and writes each position once. A tile holds whole rows, so both are coalesced.
    lane = tl.arange(0, ROWS * COLUMNS)
    row = tl.program_id(0).to(OFFSET) * ROWS + lane // COLUMNS
    column = lane % COLUMNS
    live = (row < rows) & (column < columns)
    offset = row * tl.cast(row_stride, OFFSET) + column * tl.cast(column_stride, OFFSET)
    values = tl.load(pointer(input_address, INPUT) + offset, mask=live)
    tables = (numbers, table_addresses, table_strides, lengths)
    table = _table_of(column, tables, TABLE, OFFSET)
    tile_tables = _table_of(tl.arange(0, COLUMNS)[None, :], tables, TABLE, OFFSET)
    found = count_below(values, table, tile_tables, tl.cast(longest, OFFSET), COMMON, RIGHT, COUNTS, TREE_LEVELS, 0)
    tl.store(pointer(out_address, OUT) + (row * tl.cast(out_stride, OFFSET) + column), found, mask=live)


def _unsupported(input: torch.Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> str | None:
    one_of_each_dtype = {edges.dtype: edges for edges in boundaries}.values()
    return next(filter(None, (search_kernel.unsupported_dtypes(input, edges) for edges in one_of_each_dtype)), None)


def _key(input: torch.Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> Key:
    return {
        "dtype": dtype_name(input.dtype),
        "out": "int32" if out_int32 else "int64",
        "layout": "dense" if input.is_contiguous() else "strided",
        "rows": bucket(input.shape[0]),
        "columns": bucket(input.shape[1]),
        "boundaries": bucket(max([edges.shape[0] for edges in boundaries], default=0)),
    }


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[torch.Tensor, Tensors, bool, bool]:
    draw, dtype, columns = Draw(device, seed), dtype_named(key["dtype"]), size_in(key, "columns")
    input = draw.values((size_in(key, "rows"), columns), dtype, strided=key["layout"] == "strided")
    lengths = [ceil_div(int(key["boundaries"]) * (column + 1), columns) for column in range(columns)]
    return input, [draw.ascending((length,), dtype) for length in lengths], key["out"] == "int32", bool(seed % 2)


def _bytes_moved(input: torch.Tensor, boundaries: Tensors, out_int32: bool, right: bool) -> int:
    return input.numel() * (input.itemsize + (4 if out_int32 else 8)) + sum([edges.nbytes for edges in boundaries])


def _launch_columns(
    config: Config, out: torch.Tensor, input: torch.Tensor, first: int, boundaries: Tensors, right: bool
) -> None:
    rows, (row_stride, column_stride) = input.shape[0], input.stride()
    tile_columns = next_power_of_2(len(boundaries))
    tile_rows = config["BLOCK"] // tile_columns
    tables = padded(boundaries)
    lengths, strides = [edges.shape[0] for edges in tables], [edges.stride(0) for edges in tables]
    reach = max(
        (rows + tile_rows) * max(row_stride, out.shape[1]) + tile_columns * max(column_stride, 1),
        (max(lengths) + 2 * tile_rows) * max(1, *strides),
    )
    launch(
        _columns_kernel,
        ceil_div(rows, tile_rows),
        address(out, first),
        address(input, first * column_stride),
        rows,
        len(boundaries),
        row_stride,
        column_stride,
        out.shape[1],
        max(lengths),
        hide(range(len(tables))),
        tuple(map(address, tables)),
        hide_per_piece(strides),
        hide(lengths),
        TRITON_DTYPES[out.dtype],
        TRITON_DTYPES[input.dtype],
        TRITON_DTYPES[tables[0].dtype],
        TRITON_DTYPES[search_kernel.common_dtype(input, tables[0])],
        right,
        *method_arguments(config["METHOD"], max(lengths), tile_rows),
        integer_for(reach),
        tile_rows,
        tile_columns,
        num_warps=config["num_warps"],
    )


def bucketize_columns(
    input: torch.Tensor, boundaries: Tensors, *, out_int32: bool = False, right: bool = False
) -> torch.Tensor:
    """`bucketize` of column j of a 2-D `input` against `boundaries[j]`. The boundaries may differ in length."""
    result: torch.Tensor = bucketize_columns_op(input, boundaries, out_int32=out_int32, right=right)
    return result


def _launch(
    config: Config,
    out: torch.Tensor,
    input: torch.Tensor,
    boundaries: Tensors,
    *,
    out_int32: bool = False,
    right: bool = False,
) -> None:
    # Each column is promoted with its own boundaries, so a launch takes a run of columns with one boundary dtype.
    first = 0
    for _, same_dtype in groupby(boundaries, key=lambda edges: edges.dtype):
        run = list(same_dtype)
        for start in range(0, len(run), _COLUMNS_PER_LAUNCH):
            _launch_columns(config, out, input, first + start, run[start : start + _COLUMNS_PER_LAUNCH], right)
        first += len(run)


bucketize_columns_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="bucketize_columns",
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
        space=search_kernel.SPACE,
        default=search_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        fits=search_kernel.fits,
        unsupported=_unsupported,
        examples=[
            {"dtype": "float32", "out": "int64", "layout": "dense", "rows": 2**18, "columns": 16, "boundaries": 64}
        ],
        sweep=sweeps.by_size(
            bucketize_columns,
            "rows of 16 float32, 31 boundaries each",
            128,
            lambda n, draw: (
                draw.values((n, 16), torch.float32),
                [draw.ascending((31,), torch.float32) for _ in range(16)],
            ),
        ),
    ),
)
bucketize_columns_op.publish(bucketize_columns)
