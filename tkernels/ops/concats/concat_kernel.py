"""The kernel of every concat. The output is a matrix, and each of its columns finds the piece that it comes from.

Pieces are described in the kernel's arguments, not in an uploaded table: nothing to order on a stream, and nothing to
keep alive under CUDA graph capture.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from tkernels.core.keys import Key, dtype_name
from tkernels.core.private.optional_triton import tl
from tkernels.core.space import Config, Space
from tkernels.language.addressing import (
    WIDEST_ACCESS,
    ceil_div,
    divide,
    divisor,
    hide,
    hide_per_piece,
    integer_for,
    next_power_of_2,
    padded,
    pick,
    pointer,
    reach_of,
    reveal,
    vector_ptrs,
    words_in,
)
from tkernels.language.casts import promoted
from tkernels.language.definitions import TRITON_DTYPES, Value, Values, device_function, kernel
from tkernels.language.launching import address, launch, temporary

PIECES_PER_LAUNCH = 64
_ARGUMENT_BYTES = 3800  # Of the 4 KiB that every GPU takes; the rest is for the scalars.


class Piece(NamedTuple):
    """One input, with its strides innermost first. The last column stride is that of the joined dimension."""

    tensor: torch.Tensor
    length: int
    row_strides: Sequence[int]
    column_strides: Sequence[int]
    picks: torch.Tensor | None = None


@device_function
def _piecewise_offset(
    position: Value, column: Value, starts: Values, divisors: Values, strides: Values, OFFSET: tl.constexpr
) -> Value:
    """`strided_offset` with the strides of each column's piece."""
    offset = tl.full(column.shape, 0, OFFSET)
    for dim in tl.static_range(len(divisors)):
        position, coordinate = divide(position, divisors[dim])
        offset = offset + coordinate.to(OFFSET) * reveal(pick(strides[dim], starts, column), OFFSET)
    return offset + position.to(OFFSET) * reveal(pick(strides[len(divisors)], starts, column), OFFSET)


@kernel
def _concat_kernel(
    out_address: Value,
    rows: Value,
    columns: Value,
    out_stride: Value,
    column_tiles: Value,
    starts: Values,
    addresses: Values,
    kinds: Values,
    row_divisors: Values,
    row_strides: Values,
    column_divisors: Values,
    column_strides: Values,
    index_addresses: Values,
    index_strides: Values,
    index_limits: Values,
    SOURCES: tl.constexpr,
    OUT: tl.constexpr,
    ITEMS: tl.constexpr,
    INDEX: tl.constexpr,
    POSITION: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Reads and writes each byte once. A tile is [ROWS, COLUMNS] vectors of ITEMS items, so stores are coalesced
    # however narrow the pieces, and a thread's search for its piece is shared by all its rows.
    tile = tl.program_id(0)
    # The tile is flat because Triton 3.6 would lay a 2-D one out with its lanes down the rows.
    lane = tl.arange(0, ROWS * COLUMNS)[:, None]
    row = (tile // column_tiles).to(POSITION) * ROWS + lane // COLUMNS
    column = (tile % column_tiles).to(POSITION) * COLUMNS + lane % COLUMNS
    live = (row < rows) & (column < columns)

    valid = live
    source_row = row
    if INDEX is not None:
        index_ptrs = pointer(pick(index_addresses, starts, column), INDEX)
        index_ptrs += row.to(OFFSET) * reveal(pick(index_strides, starts, column), OFFSET)
        index = tl.load(index_ptrs, mask=live, other=0)
        valid = live & (index >= 0) & (index < reveal(pick(index_limits, starts, column), OFFSET))
        source_row = tl.where(valid, index, 0)
    offset = _piecewise_offset(source_row, column, starts, row_divisors, row_strides, OFFSET)
    offset += _piecewise_offset(column, column, starts, column_divisors, column_strides, OFFSET)

    source = pick(addresses, starts, column)
    if len(SOURCES) == 1:
        vectors = promoted(tl.load(vector_ptrs(source, offset, SOURCES[0], ITEMS), mask=valid), OUT)
    else:
        kind = reveal(pick(kinds, starts, column), tl.int32)
        vectors = promoted(tl.full((ROWS * COLUMNS, ITEMS), 0, tl.int8), OUT)
        for candidate in tl.static_range(len(SOURCES)):
            # The other columns' addresses may lack this dtype's alignment, so they must not be claimed to have it.
            own = tl.where(kind == candidate, source, 1)
            loaded = tl.load(vector_ptrs(own, offset, SOURCES[candidate], ITEMS), mask=valid & (kind == candidate))
            vectors = tl.where(kind == candidate, promoted(loaded, OUT), vectors)

    out_offset = row.to(OFFSET) * tl.cast(out_stride, OFFSET) + column.to(OFFSET)
    tl.store(vector_ptrs(out_address, out_offset, OUT, ITEMS), vectors, mask=live)
    if INDEX is not None:
        tl.device_assert(valid == live, "index out of range")


SPACE = Space(
    lambda config: 2 <= config["BLOCK"] // (32 * config["num_warps"]) <= 16 and config["COLUMNS"] <= config["BLOCK"],
    BLOCK=(256, 512, 1024, 2048, 4096),
    COLUMNS=(32, 64, 128, 512),
    num_warps=(2, 4, 8),
)


def default_config(key: Key) -> Config:
    return {"BLOCK": 1024, "COLUMNS": 64, "num_warps": 4}


def dtype_names(tensors: Sequence[torch.Tensor]) -> str:
    return "+".join(sorted(map(dtype_name, {tensor.dtype for tensor in tensors})))


def castable(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """The kernel casts between real dtypes. The rare cast to a complex one is made beforehand."""
    return tensors if dtype in TRITON_DTYPES else [temporary(tensor.to(dtype)) for tensor in tensors]


def _elements_per_access(out: torch.Tensor, pieces: Sequence[Piece], inner_sizes: Sequence[int]) -> int:
    elements = WIDEST_ACCESS // out.itemsize
    for tensor, length, row_strides, column_strides, _ in pieces:
        if column_strides[0] != 1:
            return 1
        innermost = inner_sizes[0] if inner_sizes else length
        start = tensor.data_ptr() // tensor.itemsize
        elements = math.gcd(elements, start, innermost, *row_strides, *column_strides[1:])
    return elements


def _in_vectors(piece: Piece, elements: int) -> Piece:
    return Piece(
        piece.tensor,
        piece.length // elements if len(piece.column_strides) == 1 else piece.length,
        [stride // elements for stride in piece.row_strides],
        [1, *[stride // elements for stride in piece.column_strides[1:]]],
        piece.picks,
    )


def launch_concat(
    config: Config, out: torch.Tensor, pieces: Sequence[Piece], row_sizes: Sequence[int], inner_sizes: Sequence[int]
) -> None:
    """Fill a dense `out` whose dimensions in memory are `row_sizes`, the joined one and `inner_sizes`.

    Sizes are given innermost first. No piece is empty.
    """
    elements = _elements_per_access(out, pieces, inner_sizes)
    if elements > 1:
        pieces = [_in_vectors(piece, elements) for piece in pieces]
        inner_sizes = [size // elements for size in inner_sizes[:1]] + [*inner_sizes[1:]]
    inner = math.prod(inner_sizes)
    out_stride = inner * sum([piece.length for piece in pieces])

    # The address, then the start, the kind and the strides; offsets of 2^30 and more take 8 bytes each.
    int_bytes = 4 if max([piece.tensor.untyped_storage().nbytes() for piece in pieces] + [out.nbytes]) < 2**29 else 8
    piece_bytes = 8 + int_bytes * (3 + len(row_sizes) + len(inner_sizes)) + 16 * (pieces[0].picks is not None)
    per_launch = min(PIECES_PER_LAUNCH, next_power_of_2(_ARGUMENT_BYTES // piece_bytes + 1) // 2)
    first_column = 0
    for first in range(0, len(pieces), per_launch):
        group = pieces[first : first + per_launch]
        first_column += _launch_group(config, out, group, row_sizes, inner_sizes, elements, first_column, out_stride)


def _launch_group(
    config: Config,
    out: torch.Tensor,
    group: Sequence[Piece],
    row_sizes: Sequence[int],
    inner_sizes: Sequence[int],
    elements: int,
    first_column: int,
    out_stride: int,
) -> int:
    """Launch for the columns of these pieces, and return how many they are."""
    rows, inner = math.prod(row_sizes), math.prod(inner_sizes)
    *firsts, length = accumulate([piece.length for piece in group], initial=0)
    columns = length * inner
    block = config["BLOCK"]
    tile_columns = min(next_power_of_2(columns), max(config["COLUMNS"], block // next_power_of_2(rows)))
    tile_columns = block if rows == 1 else tile_columns
    tile_rows = block // tile_columns
    column_tiles = ceil_div(columns, tile_columns)

    pieces, firsts = padded(group), padded(firsts)
    row_strides = list(zip(*[piece.row_strides for piece in pieces], strict=True))
    column_strides = list(zip(*[piece.column_strides for piece in pieces], strict=True))
    row_reach = reach_of(row_sizes, [max(strides) for strides in row_strides], tile_rows)
    column_reach = reach_of([*inner_sizes, length], [max(strides) for strides in column_strides], tile_columns)

    dtypes = sorted({piece.tensor.dtype for piece in group}, key=str)
    if dtypes == [out.dtype]:
        out_type, items = words_in(elements * out.itemsize)
        source_types = (out_type,)
    else:
        out_type, items = TRITON_DTYPES[out.dtype], elements
        source_types = tuple([TRITON_DTYPES[dtype] for dtype in dtypes])

    indices = [piece.picks for piece in pieces if piece.picks is not None]
    index_strides, index_limits = [index.stride(0) for index in indices], []
    if indices:
        index_limits = [piece.tensor.shape[0] for piece in pieces]
        table_reach = max(index_limits) * max(1, *row_strides[0])
        row_reach = max(table_reach, (rows + tile_rows) * max(index_strides))

    launch(
        _concat_kernel,
        ceil_div(rows, tile_rows) * column_tiles,
        address(out, first_column * elements),
        rows,
        columns,
        out_stride,
        column_tiles,
        hide([first * inner for first in firsts]),
        # Each address is moved back to where the piece's column 0 would be, which spares the kernel a subtraction.
        tuple(
            [
                address(piece.tensor, -first * piece.column_strides[-1] * elements)
                for piece, first in zip(pieces, firsts, strict=True)
            ]
        ),
        hide_per_piece([dtypes.index(piece.tensor.dtype) for piece in pieces]),
        tuple(map(divisor, row_sizes[:-1])),
        tuple(map(hide_per_piece, row_strides)),
        tuple(map(divisor, inner_sizes)),
        tuple(map(hide_per_piece, column_strides)),
        tuple(map(address, indices)),
        hide_per_piece(index_strides) if indices else (),
        hide_per_piece(index_limits) if indices else (),
        source_types,
        out_type,
        items,
        TRITON_DTYPES[indices[0].dtype] if indices else None,
        integer_for(max(rows, columns) + block),
        integer_for(max(row_reach + column_reach, (rows + tile_rows) * out_stride + tile_columns)),
        tile_rows,
        tile_columns,
        num_warps=config["num_warps"],
    )
    return columns
