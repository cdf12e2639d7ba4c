"""The kernel of every gather: rows, single elements and index tuples differ only in their strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

import torch

from tkernels.core.keys import Key
from tkernels.core.private.optional_triton import tl
from tkernels.core.routing import LAUNCH_BOUND, LAUNCH_BOUND_BYTES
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

Strides = tuple[int, ...]


class Wrap(IntEnum):
    """What an index outside `[0, size)` means."""

    NEVER = 0
    NEGATIVE = 1
    MODULO = 2


def wrapped(index: torch.Tensor, size: int) -> torch.Tensor:
    """For the references. An index below `-size` is left alone, or Inductor and ONNX would wrap it a second time."""
    index = index.long()
    return torch.where((index < 0) & (index >= -size), index + size, index)


def require_something_to_pick(axis_sizes: Sequence[int], result: TensorMeta) -> TensorMeta:
    """No index is valid along an empty axis. The host knows that, and a device assert would end the context."""
    for size in axis_sizes:
        if (size == 0) is True and all(is_certain(length > 0) for length in result.shape):
            raise IndexError("index out of range: the dimension to gather along is empty")
    return result


@kernel
def _gather_kernel(
    out_address: Value,
    source_address: Value,
    index_ptr: Value,
    count: Value,
    divisors: Values,
    source_strides: Values,
    index_strides: Values,
    axis_sizes: Values,
    axis_strides: Values,
    component_stride: Value,
    WRAP: tl.constexpr,
    WORD: tl.constexpr,
    WORDS: tl.constexpr,
    POSITION: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Reads and writes each output byte once, and reads each index once (lanes that share one meet in L1).
    # A lane moves one vector of WORDS words. Positions run flat over the output, so no row width leaves lanes idle.
    position = tl.program_id(0).to(POSITION) * BLOCK + tl.arange(0, BLOCK)
    live = position < count
    offset = strided_offset(position, divisors, source_strides, OFFSET)
    index_ptrs = index_ptr + strided_offset(position, divisors, index_strides, OFFSET)

    valid = live
    for axis in tl.static_range(len(axis_sizes)):
        index = tl.load(index_ptrs + axis * tl.cast(component_stride, OFFSET), mask=live, other=0)
        size = reveal(axis_sizes[axis], OFFSET)
        if WRAP == 2:
            index = index % tl.maximum(size, 1)
        if WRAP != 0:
            index = index + tl.where(index < 0, size, 0)
        valid &= (index >= 0) & (index < size)
        offset += tl.where(valid, index, 0).to(OFFSET) * reveal(axis_strides[axis], OFFSET)

    vectors = tl.load(vector_ptrs(source_address, offset[:, None], WORD, WORDS), mask=valid[:, None])
    tl.store(vector_ptrs(out_address, position[:, None], WORD, WORDS), vectors, mask=live[:, None])
    tl.device_assert((valid == live)[:, None], "index out of range")


SPACE = Space(
    lambda config: 1 <= config["BLOCK"] // (32 * config["num_warps"]) <= 16,
    BLOCK=(128, 256, 512, 1024, 2048, 4096),
    num_warps=(2, 4, 8, 16),
)


def default_config(key: Key) -> Config:
    return {"BLOCK": 512 if key.get("access") == "16B" else 1024, "num_warps": 4}


def prefer_torch(key: Key, bytes_moved: int) -> str | None:
    return LAUNCH_BOUND if bytes_moved < LAUNCH_BOUND_BYTES else None


@lru_cache(maxsize=1024)
def _geometry(
    shape: Strides,
    source_strides: Strides,
    index_strides: Strides,
    axis_sizes: Strides,
    axis_steps: Strides,
    component_stride: int,
    wrap: int,
    itemsize: int,
    misalignment: int,
    block: int,
) -> tuple[int, Geometry]:
    """The elements in a vector, and the kernel's arguments after `count`."""
    sizes, source_steps, index_steps = zip(*collapse(shape, source_strides, index_strides), strict=True)
    elements = 1
    if source_steps[0] == 1 and index_steps[0] == 0:
        start = misalignment // itemsize
        elements = math.gcd(WIDEST_ACCESS // itemsize, start, sizes[0], *source_steps[1:], *axis_steps)
    if elements > 1:
        sizes = (sizes[0] // elements, *sizes[1:])
        source_steps = (1, *[step // elements for step in source_steps[1:]])
        axis_steps = tuple([step // elements for step in axis_steps])

    source_reach = reach_of(sizes, source_steps, block)
    for size, step in zip(axis_sizes, axis_steps, strict=True):
        source_reach += size * (step or 1)
    index_reach = reach_of(sizes, index_steps, block) + len(axis_sizes) * component_stride
    arguments = (
        tuple(map(divisor, sizes[:-1])),
        hide(source_steps),
        hide(index_steps),
        hide(axis_sizes),
        hide(axis_steps),
        component_stride,
        int(wrap),
        *words_in(elements * itemsize),
        integer_for(math.prod(sizes) + block),
        integer_for(max(source_reach, index_reach)),
        block,
    )
    return elements, Geometry(arguments)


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
    """Fill a contiguous `out`. The strides say how far `source` and `index` move for each dimension of `out`.

    The index found at a position chooses along the `axes` of `source`; for several, the index's last dimension lists
    one component for each.
    """
    shape, block, axis_steps = [*out.shape], config["BLOCK"], source.stride()[axes]
    if shape and index_strides[0]:
        # The number of picks changes with every batch, and the geometry needs only a bound on it.
        shape[0] = next_power_of_2(shape[0])
    elements, geometry = _geometry(
        tuple(shape),
        source_strides,
        index_strides,
        tuple(source.shape)[axes],
        axis_steps,
        index.stride(-1) if len(axis_steps) > 1 else 0,
        wrap,
        source.itemsize,
        source.data_ptr() % WIDEST_ACCESS,
        block,
    )
    count = out.numel() // elements
    leading = (address(out), address(source), index, count)
    launch_over(geometry, _gather_kernel, ceil_div(count, block), leading, config["num_warps"])
