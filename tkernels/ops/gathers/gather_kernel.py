"""The one kernel behind every gather, with its launch and its configs.

For each element of the output, the kernel loads an index and then the source element that the index names. Gathers of
rows, of single elements and by index tuples differ only in the strides that they pass.

The kernel copies bits, so it serves every dtype. Where neighbouring elements share an index and are suitably aligned,
it moves them together as one *vector* of up to 16 bytes. Its sizes, strides and offsets all count such vectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

import torch

from tkernels.core.keys import Key
from tkernels.core.private.optional_triton import tl
from tkernels.core.space import Config, Space
from tkernels.language.addressing import (
    WIDEST_ACCESS,
    ceil_div,
    collapse,
    divisor,
    hide,
    integer_for,
    next_power_of_2,
    reach_of,
    reveal,
    strided_offset,
    vector_ptrs,
    words_in,
)
from tkernels.language.definitions import Value, Values, kernel
from tkernels.language.launching import Geometry, address, launch_over
from tkernels.shapes import TensorMeta
from tkernels.shapes.symbolic import is_certain

Sizes = tuple[int, ...]
Strides = tuple[int, ...]


# Indices out of range


class Wrap(IntEnum):
    """How the kernel treats an index outside `[0, size)`. The kernel compares with these numbers."""

    NEVER = 0  # It is an error.
    NEGATIVE = 1  # An index in `[-size, 0)` counts from the end, and any other is an error.
    MODULO = 2  # Every index is taken modulo the size.


def wrapped(index: torch.Tensor, size: int) -> torch.Tensor:
    """`Wrap.NEGATIVE` in plain torch: an int64 copy of `index` in which negative values count from the end.

    An index below `-size` is left as it is. Adding `size` might bring it into the range that Inductor and ONNX wrap
    themselves, and the error would then go unnoticed.
    """
    index = index.long()
    counts_from_end = (index < 0) & (index >= -size)
    return torch.where(counts_from_end, index + size, index)


def require_something_to_pick(axis_sizes: Sequence[int], result: TensorMeta) -> TensorMeta:
    """Return `result`, or raise if it has elements although one of the axes to gather along is empty.

    No index is valid along an empty axis. It is better to say so on the host, because a device assert would leave the
    GPU unusable for the rest of the process.
    """
    for size in axis_sizes:
        is_empty = (size == 0) is True  # False for a symbolic size, which must not be guarded on.
        if is_empty and all(is_certain(length > 0) for length in result.shape):
            raise IndexError("index out of range: the dimension to gather along is empty")
    return result


# The kernel


@kernel
def _gather_kernel(
    out_address: Value,
    source_address: Value,
    index_ptr: Value,
    count: Value,  # The number of vectors in the output.
    divisors: Values,  # The output's sizes, innermost first and without the outermost.
    source_strides: Values,  # How far the source moves for each dimension of the output.
    index_strides: Values,  # The same for the index.
    axis_sizes: Values,  # The sizes of the source's axes that the index chooses along.
    axis_strides: Values,  # The strides of those axes.
    component_stride: Value,  # The distance between the components of an index tuple.
    WRAP: tl.constexpr,  # A `Wrap`.
    WORD: tl.constexpr,  # A vector is moved as WORDS integers of type WORD.
    WORDS: tl.constexpr,
    POSITION: tl.constexpr,  # The integer type of positions in the output.
    OFFSET: tl.constexpr,  # The integer type of offsets in the source and the index.
    BLOCK: tl.constexpr,
) -> None:
    # Each byte of the output is read once and written once. Each index comes from memory once, because the lanes that
    # share it find it in the L1 cache.
    # Each lane moves one vector. The output is treated as flat, so that no lane is idle whatever the width of a row.
    position = tl.program_id(0).to(POSITION) * BLOCK + tl.arange(0, BLOCK)
    in_output = position < count
    source_offset = strided_offset(position, divisors, source_strides, OFFSET)
    index_ptrs = index_ptr + strided_offset(position, divisors, index_strides, OFFSET)

    # Each component of the index moves the source along one axis.
    is_valid = in_output
    for axis in tl.static_range(len(axis_sizes)):
        index = tl.load(index_ptrs + axis * tl.cast(component_stride, OFFSET), mask=in_output, other=0)
        size = reveal(axis_sizes[axis], OFFSET)
        if WRAP == 2:  # Wrap.MODULO. As in C, the remainder of a negative index is negative.
            index = index % tl.maximum(size, 1)
        if WRAP != 0:  # Wrap.NEGATIVE or Wrap.MODULO.
            index = index + tl.where(index < 0, size, 0)
        is_valid &= (index >= 0) & (index < size)
        source_offset += tl.where(is_valid, index, 0).to(OFFSET) * reveal(axis_strides[axis], OFFSET)

    # The mask keeps a bad index from reading outside the source. The assert then reports it.
    vectors = tl.load(vector_ptrs(source_address, source_offset[:, None], WORD, WORDS), mask=is_valid[:, None])
    tl.store(vector_ptrs(out_address, position[:, None], WORD, WORDS), vectors, mask=in_output[:, None])
    tl.device_assert((is_valid == in_output)[:, None], "index out of range")


# The launch


def launch_gather(
    config: Config,
    out: torch.Tensor,
    source: torch.Tensor,
    index: torch.Tensor,
    source_strides: Strides,
    index_strides: Strides,
    axes: slice,
    wrap: int,
) -> None:
    """Fill `out`, which is contiguous, with the elements of `source` that `index` names.

    Args:
        source_strides: For each dimension of `out`, how many elements one step along it moves in `source`.
        index_strides: The same for `index`.
        axes: The dimensions of `source` that the index chooses along. If there are several, the last dimension of
            `index` holds one component for each.
        wrap: A `Wrap`. False and True stand for `NEVER` and `NEGATIVE`.
    """
    shape = [*out.shape]
    if shape and index_strides[0]:
        # The number of picks changes with every batch. The geometry needs only an upper bound on it, so rounding it
        # up lets many batches share one cached geometry.
        shape[0] = next_power_of_2(shape[0])

    axis_sizes = tuple(source.shape)[axes]
    axis_strides = source.stride()[axes]
    component_stride = index.stride(-1) if len(axis_strides) > 1 else 0
    misalignment = source.data_ptr() % WIDEST_ACCESS
    block = config["BLOCK"]
    # The arguments go by position, because `lru_cache` is slower with keywords.
    vector_length, geometry = _geometry(
        tuple(shape),
        source_strides,
        index_strides,
        axis_sizes,
        axis_strides,
        component_stride,
        wrap,
        source.itemsize,
        misalignment,
        block,
    )

    count = out.numel() // vector_length
    leading = (address(out), address(source), index, count)
    launch_over(geometry, _gather_kernel, ceil_div(count, block), leading, config["num_warps"])


@lru_cache(maxsize=1024)
def _geometry(
    shape: Sizes,
    source_strides: Strides,
    index_strides: Strides,
    axis_sizes: Sizes,
    axis_strides: Strides,
    component_stride: int,
    wrap: int,
    itemsize: int,
    misalignment: int,
    block: int,
) -> tuple[int, Geometry]:
    """The number of elements in a vector, and the kernel's arguments after `count`."""
    # Fewer dimensions mean fewer divisions in the kernel. From here on, the innermost dimension comes first.
    dimensions = collapse(shape, source_strides, index_strides)
    sizes, source_strides, index_strides = zip(*dimensions, strict=True)

    # Elements can move together if they are neighbours in the source and share an index. Every vector must be aligned.
    vector_length = 1
    if source_strides[0] == 1 and index_strides[0] == 0:
        first_element = misalignment // itemsize
        vector_length = math.gcd(WIDEST_ACCESS // itemsize, first_element, sizes[0], *source_strides[1:], *axis_strides)
    if vector_length > 1:  # Count in vectors instead of elements.
        sizes = (sizes[0] // vector_length, *sizes[1:])
        source_strides = (1, *[stride // vector_length for stride in source_strides[1:]])
        axis_strides = tuple([stride // vector_length for stride in axis_strides])
    word, words = words_in(vector_length * itemsize)

    # A reach is the largest offset that the kernel can compute. It decides whether 32 bits are enough.
    source_reach = reach_of(sizes, source_strides, block)
    for size, stride in zip(axis_sizes, axis_strides, strict=True):
        source_reach += size * (stride or 1)  # The size itself must fit too, even if the stride is 0.
    index_reach = reach_of(sizes, index_strides, block) + len(axis_sizes) * component_stride

    geometry = Geometry.of(
        _gather_kernel,
        divisors=tuple(map(divisor, sizes[:-1])),
        source_strides=hide(source_strides),
        index_strides=hide(index_strides),
        axis_sizes=hide(axis_sizes),
        axis_strides=hide(axis_strides),
        component_stride=component_stride,
        WRAP=int(wrap),
        WORD=word,
        WORDS=words,
        POSITION=integer_for(math.prod(sizes) + block),
        OFFSET=integer_for(max(source_reach, index_reach)),
        BLOCK=block,
    )
    return vector_length, geometry


# The configs


def _is_legal(config: Config) -> bool:
    vectors_per_thread: int = config["BLOCK"] // (32 * config["num_warps"])
    return 1 <= vectors_per_thread <= 16


SPACE = Space(_is_legal, BLOCK=(128, 256, 512, 1024, 2048, 4096), num_warps=(2, 4, 8, 16))


def default_config(key: Key) -> Config:
    """The config for a call that has not been tuned. A thread moves fewer vectors when they are of the widest kind."""
    block = 512 if key.get("access") == "16B" else 1024
    return {"BLOCK": block, "num_warps": 4}
