"""The one kernel behind every concat, with its launch and its configs.

The kernel sees the output as a matrix. Each input, or *piece*, fills a range of its columns, and each lane looks up the
piece that its column belongs to. Where the strides and the alignment allow it, neighbouring elements move together as
one *vector* of up to 16 bytes. The kernel's columns, strides and offsets all count such vectors.

The pieces are described in the kernel's arguments, and not in a table that is copied to the GPU. So there is no copy to
order on a stream, and no buffer to keep alive for a captured CUDA graph.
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
# Every GPU takes 4 KiB of kernel arguments. This much may describe the pieces, and the rest is left for the scalars.
_ARGUMENT_BYTES = 3800


class ConcatPiece(NamedTuple):
    """One input of a concat, seen as a matrix. Strides are listed innermost first."""

    tensor: torch.Tensor
    # Its size along the joined dimension.
    length: int
    row_strides: Sequence[int]
    # The strides of the inner dimensions, and last of all the stride of the joined dimension.
    column_strides: Sequence[int]
    # For `gather_cat`: which of the tensor's rows goes into each row of the output.
    row_index: torch.Tensor | None = None


# The kernel


@kernel
def _concat_kernel(
    out_address: Value,
    rows: Value,
    columns: Value,
    out_stride: Value,
    column_tiles: Value,  # The number of tiles across the columns.
    starts: Values,  # For each piece, its first column.
    addresses: Values,  # For each piece, the address that column 0 would have in it.
    dtype_numbers: Values,  # For each piece, the position of its dtype in SOURCES.
    row_divisors: Values,  # The sizes of the row dimensions, without the outermost.
    row_strides: Values,  # For each row dimension, the pieces' strides.
    column_divisors: Values,  # The sizes of the inner dimensions.
    column_strides: Values,  # For each inner dimension and then the joined one, the pieces' strides.
    index_addresses: Values,  # For each piece, the address of its row index. Empty if no rows are gathered.
    index_strides: Values,  # For each piece, the stride of its row index.
    index_limits: Values,  # For each piece, its number of rows.
    SOURCES: tl.constexpr,  # The distinct dtypes of the pieces.
    OUT: tl.constexpr,  # A vector of the output is ITEMS items of type OUT.
    ITEMS: tl.constexpr,
    INDEX: tl.constexpr,  # The dtype of the row indices, or None if no rows are gathered.
    POSITION: tl.constexpr,  # The integer type of row and column numbers.
    OFFSET: tl.constexpr,  # The integer type of offsets.
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Each byte is read once and written once. A program fills a tile of [ROWS, COLUMNS] vectors of the output. So its
    # stores are coalesced however narrow the pieces are, and a thread looks up its piece once for all of its rows.
    tile = tl.program_id(0)
    # The tile is flat, because Triton 3.6 would lay a 2-D one out with its lanes running down the rows.
    lane = tl.arange(0, ROWS * COLUMNS)[:, None]
    row = (tile // column_tiles).to(POSITION) * ROWS + lane // COLUMNS
    column = (tile % column_tiles).to(POSITION) * COLUMNS + lane % COLUMNS
    in_output = (row < rows) & (column < columns)

    # Find the row to read. `pick(values, starts, column)` is the value that belongs to each column's piece.
    is_valid = in_output
    source_row = row
    if INDEX is not None:
        index_ptrs = pointer(pick(index_addresses, starts, column), INDEX)
        index_ptrs += row.to(OFFSET) * reveal(pick(index_strides, starts, column), OFFSET)
        index = tl.load(index_ptrs, mask=in_output, other=0)
        is_valid = in_output & (index >= 0) & (index < reveal(pick(index_limits, starts, column), OFFSET))
        source_row = tl.where(is_valid, index, 0)

    offset = _offset_in_piece(
        position=source_row, column=column, starts=starts, divisors=row_divisors, strides=row_strides, OFFSET=OFFSET
    )
    offset += _offset_in_piece(
        position=column, column=column, starts=starts, divisors=column_divisors, strides=column_strides, OFFSET=OFFSET
    )

    source = pick(addresses, starts, column)
    if len(SOURCES) == 1:
        vectors = promoted(tl.load(vector_ptrs(source, offset, SOURCES[0], ITEMS), mask=is_valid), OUT)
    else:
        # A load has one dtype. So there is a load for each dtype, masked to the columns whose pieces have it.
        dtype_number = reveal(pick(dtype_numbers, starts, column), tl.int32)
        vectors = promoted(tl.full((ROWS * COLUMNS, ITEMS), 0, tl.int8), OUT)
        for candidate in tl.static_range(len(SOURCES)):
            # `vector_ptrs` tells the compiler that every address is aligned for this dtype. The addresses of the
            # other columns may not be, so they are replaced by a dummy that is.
            aligned_source = tl.where(dtype_number == candidate, source, 1)
            is_loaded = is_valid & (dtype_number == candidate)
            loaded = tl.load(vector_ptrs(aligned_source, offset, SOURCES[candidate], ITEMS), mask=is_loaded)
            vectors = tl.where(dtype_number == candidate, promoted(loaded, OUT), vectors)

    out_offset = row.to(OFFSET) * tl.cast(out_stride, OFFSET) + column.to(OFFSET)
    tl.store(vector_ptrs(out_address, out_offset, OUT, ITEMS), vectors, mask=in_output)
    if INDEX is not None:
        tl.device_assert(is_valid == in_output, "index out of range")


@device_function
def _offset_in_piece(
    position: Value, column: Value, starts: Values, divisors: Values, strides: Values, OFFSET: tl.constexpr
) -> Value:
    """Like `strided_offset`, but each lane uses the strides of the piece that its column belongs to."""
    offset = tl.full(column.shape, 0, OFFSET)
    for dim in tl.static_range(len(divisors)):
        position, coordinate = divide(position, divisors[dim])
        offset = offset + coordinate.to(OFFSET) * reveal(pick(strides[dim], starts, column), OFFSET)
    # What is left of the position is the coordinate along the outermost dimension.
    return offset + position.to(OFFSET) * reveal(pick(strides[len(divisors)], starts, column), OFFSET)


# The launch


def castable(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """The tensors in a form that the kernel can convert to `dtype`.

    The kernel casts only to the dtypes in `TRITON_DTYPES`. For any other, such as a complex one, torch casts first.
    """
    if dtype in TRITON_DTYPES:
        return tensors
    return [temporary(tensor.to(dtype)) for tensor in tensors]


def launch_concat(
    config: Config,
    out: torch.Tensor,
    pieces: Sequence[ConcatPiece],
    row_sizes: Sequence[int],
    inner_sizes: Sequence[int],
) -> None:
    """Fill `out`, which has no gaps in memory, with the pieces. It takes several launches if there are many.

    Args:
        pieces: None of them is empty.
        row_sizes: The sizes of the dimensions that lie outside the joined one in memory, innermost first.
        inner_sizes: The sizes of the dimensions that lie inside it, innermost first.
    """
    vector_length = _vector_length(out, pieces, inner_sizes)
    if vector_length > 1:  # Count in vectors instead of elements.
        pieces = [_in_vectors(piece, vector_length) for piece in pieces]
        if inner_sizes:
            inner_sizes = [inner_sizes[0] // vector_length, *inner_sizes[1:]]
    out_stride = math.prod(inner_sizes) * sum([piece.length for piece in pieces])

    per_launch = _pieces_per_launch(out, pieces, dimensions=len(row_sizes) + 1 + len(inner_sizes))
    first_column = 0
    for first_piece in range(0, len(pieces), per_launch):
        first_column += _launch_group(
            config,
            out,
            group=pieces[first_piece : first_piece + per_launch],
            row_sizes=row_sizes,
            inner_sizes=inner_sizes,
            vector_length=vector_length,
            first_column=first_column,
            out_stride=out_stride,
        )


def _vector_length(out: torch.Tensor, pieces: Sequence[ConcatPiece], inner_sizes: Sequence[int]) -> int:
    """How many neighbouring elements can move together. Every vector of every piece must be contiguous and aligned."""
    vector_length = WIDEST_ACCESS // out.itemsize
    for tensor, length, row_strides, column_strides, _ in pieces:
        if column_strides[0] != 1:
            return 1
        innermost_size = inner_sizes[0] if inner_sizes else length
        first_element = tensor.data_ptr() // tensor.itemsize
        vector_length = math.gcd(vector_length, first_element, innermost_size, *row_strides, *column_strides[1:])
    return vector_length


def _in_vectors(piece: ConcatPiece, vector_length: int) -> ConcatPiece:
    """The same piece, with its length and its strides counted in vectors."""
    tensor, length, row_strides, column_strides, row_index = piece
    if len(column_strides) == 1:  # There is no inner dimension, so the vectors lie along the joined one.
        length //= vector_length
    row_strides = [stride // vector_length for stride in row_strides]
    column_strides = [1, *[stride // vector_length for stride in column_strides[1:]]]
    return ConcatPiece(tensor, length, row_strides, column_strides, row_index)


def _pieces_per_launch(out: torch.Tensor, pieces: Sequence[ConcatPiece], dimensions: int) -> int:
    """How many pieces fit in the arguments of one launch. It is a power of two, because `padded` rounds up to one."""
    if len(pieces) <= 4:  # So few always fit, even with the most dimensions that torch allows.
        return 4

    # Once it is hidden, an offset near 2^30 no longer fits in 4 bytes. None comes near that in a small tensor.
    largest_bytes = max(out.nbytes, *[piece.tensor.untyped_storage().nbytes() for piece in pieces])
    int_bytes = 4 if largest_bytes < 2**29 else 8

    # Each piece has an address, a start, a dtype number, and a stride for each dimension.
    piece_bytes = 8 + int_bytes * (2 + dimensions)
    if pieces[0].row_index is not None:
        piece_bytes += 16  # The address, the stride and the limit of its index.

    fitting = _ARGUMENT_BYTES // piece_bytes
    rounded_down = next_power_of_2(fitting + 1) // 2
    return min(PIECES_PER_LAUNCH, rounded_down)


def _launch_group(
    config: Config,
    out: torch.Tensor,
    *,
    group: Sequence[ConcatPiece],
    row_sizes: Sequence[int],
    inner_sizes: Sequence[int],
    vector_length: int,
    first_column: int,
    out_stride: int,
) -> int:
    """Copy a group of pieces to the columns from `first_column` on, in one launch. Return the number of columns."""
    rows = math.prod(row_sizes)
    inner_size = math.prod(inner_sizes)
    # Where each piece begins along the joined dimension.
    *piece_starts, joined_size = accumulate([piece.length for piece in group], initial=0)
    columns = joined_size * inner_size

    # A tile is as wide as the config says. It is wider if there are too few rows to fill it, and narrower if there
    # are too few columns.
    block = config["BLOCK"]
    if rows == 1:
        tile_columns = block
    else:
        wanted_columns = max(config["COLUMNS"], block // next_power_of_2(rows))
        tile_columns = min(wanted_columns, next_power_of_2(columns))
    tile_rows = block // tile_columns
    column_tiles = ceil_div(columns, tile_columns)

    # Each number of pieces compiles another kernel, so the last piece is repeated up to one of a few numbers.
    pieces = padded(group)
    piece_starts = padded(piece_starts)
    row_strides = list(zip(*[piece.row_strides for piece in pieces], strict=True))
    column_strides = list(zip(*[piece.column_strides for piece in pieces], strict=True))

    # Each address is moved back to where column 0 would be in that piece, which saves the kernel a subtraction.
    addresses = [
        address(piece.tensor, -start * piece.column_strides[-1] * vector_length)
        for piece, start in zip(pieces, piece_starts, strict=True)
    ]

    dtypes = list({piece.tensor.dtype for piece in group})
    if len(dtypes) > 1:  # A fixed order, so that one compiled kernel serves each set of dtypes.
        dtypes.sort(key=str)
    if dtypes == [out.dtype]:  # Nothing is converted, so the bits are moved as integers.
        out_type, items = words_in(vector_length * out.itemsize)
        source_types = (out_type,)
    else:
        out_type = TRITON_DTYPES[out.dtype]
        items = vector_length
        source_types = tuple([TRITON_DTYPES[dtype] for dtype in dtypes])

    # A reach is the largest offset that the kernel can compute. It decides whether 32 bits are enough.
    out_reach = (rows + tile_rows) * out_stride + tile_columns
    column_reach = reach_of([*inner_sizes, joined_size], list(map(max, column_strides)), tile_columns)

    row_indices = [piece.row_index for piece in pieces if piece.row_index is not None]
    if row_indices:
        strides = [index.stride(0) for index in row_indices]
        table_rows = [piece.tensor.shape[0] for piece in pieces]
        table_reach = max(table_rows) * max(1, *row_strides[0])
        index_reach = (rows + tile_rows) * max(strides)
        row_reach = max(table_reach, index_reach)
        index_type = TRITON_DTYPES[row_indices[0].dtype]
        index_strides = hide_per_piece(strides)
        index_limits = hide_per_piece(table_rows)
    else:
        row_reach = reach_of(row_sizes, list(map(max, row_strides)), tile_rows)
        index_type = None
        index_strides = index_limits = ()

    launch(
        _concat_kernel,
        ceil_div(rows, tile_rows) * column_tiles,
        out_address=address(out, first_column * vector_length),
        rows=rows,
        columns=columns,
        out_stride=out_stride,
        column_tiles=column_tiles,
        starts=hide([start * inner_size for start in piece_starts]),
        addresses=tuple(addresses),
        dtype_numbers=hide_per_piece([dtypes.index(piece.tensor.dtype) for piece in pieces]),
        row_divisors=tuple(map(divisor, row_sizes[:-1])),
        row_strides=tuple(map(hide_per_piece, row_strides)),
        column_divisors=tuple(map(divisor, inner_sizes)),
        column_strides=tuple(map(hide_per_piece, column_strides)),
        index_addresses=tuple(map(address, row_indices)),
        index_strides=index_strides,
        index_limits=index_limits,
        SOURCES=source_types,
        OUT=out_type,
        ITEMS=items,
        INDEX=index_type,
        POSITION=integer_for(max(rows, columns) + block),
        OFFSET=integer_for(max(row_reach + column_reach, out_reach)),
        ROWS=tile_rows,
        COLUMNS=tile_columns,
        num_warps=config["num_warps"],
    )
    return columns


# The configs and the keys


def _is_legal(config: Config) -> bool:
    vectors_per_thread = config["BLOCK"] // (32 * config["num_warps"])
    return bool(2 <= vectors_per_thread <= 16 and config["COLUMNS"] <= config["BLOCK"])


# BLOCK is the number of vectors in a tile, and COLUMNS is the tile's preferred width.
SPACE = Space(_is_legal, BLOCK=(256, 512, 1024, 2048, 4096), COLUMNS=(32, 64, 128, 512), num_warps=(2, 4, 8))


def default_config(key: Key) -> Config:
    """The config for a call that has not been tuned."""
    return {"BLOCK": 1024, "COLUMNS": 64, "num_warps": 4}


def dtype_names(tensors: Sequence[torch.Tensor]) -> str:
    """The `dtype` field of a concat's key: the distinct dtypes in alphabetical order, such as "bfloat16+float32"."""
    dtypes = {tensor.dtype for tensor in tensors}
    return "+".join(sorted(map(dtype_name, dtypes)))
