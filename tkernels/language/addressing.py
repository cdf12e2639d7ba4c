"""Address arithmetic for tensors of any strides: what the host prepares, and how a kernel uses it.

Triton compiles a kernel again when an int in a tuple equals 1 or is a multiple of 16, and cannot be told not to. So the
host *hides* each size and stride n as 2n + 3, which is neither, and the kernel *reveals* it. One compiled kernel then
serves every shape of a rank.

The code of these functions is part of the identity of users' kernels that call them. Changing it makes their tuned
entries stale. Comments on lines of their own, and docstrings, are free to change.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import TRITON_DTYPES, Value, Values, device_function

WIDEST_ACCESS = 16
# A hidden position must still fit in int32.
_INT32_REACH = 2**30 - 2
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def ceil_div(dividend: int, divisor: int) -> int:
    """As `triton.cdiv`, but faster on the host, where Triton's takes over a microsecond."""
    return -(-dividend // divisor)


def next_power_of_2(size: int) -> int:
    """As `triton.next_power_of_2`, but faster on the host. It gives 1 for 0."""
    return 1 << (size - 1).bit_length() if size else 1


def hide(values: Sequence[int]) -> tuple[int, ...]:
    """Numbers in the form that Triton does not specialise on. In the kernel, `reveal` undoes it."""
    return tuple([2 * value + 3 for value in values])


def hide_per_piece(values: Sequence[int]) -> tuple[int, ...]:
    """`hide` for the values of a concat's pieces, which `pick` reads. A value that all share is passed only once."""
    return hide(values[:1] if values.count(values[0]) == len(values) else values)


def padded(pieces: Sequence[Any]) -> list[Any]:
    """`pieces`, with the last repeated up to a power of two, so that few counts of pieces are ever compiled."""
    length = len(pieces) if len(pieces) <= 4 else next_power_of_2(len(pieces))
    return [*pieces, *[pieces[-1]] * (length - len(pieces))]


@lru_cache(maxsize=1024)
def divisor(size: int) -> tuple[int, ...]:
    """`size` as `divide` takes it: with the multiplier and the shift that divide any 31-bit number by it.

    The method is Granlund and Montgomery's.
    """
    shift = (size - 1).bit_length()
    return hide((size, ceil_div(1 << (31 + shift), size), shift))


def integer_for(reach: int) -> Any:
    """The narrowest type in which a kernel can count to `reach`."""
    return tl.int32 if reach <= _INT32_REACH else tl.int64


def words_in(access_bytes: int) -> tuple[Any, int]:
    """The integer type and the count of words in an access of this many bytes.

    Kernels move data as integers, which serves every dtype and changes no bit.
    """
    word = _WORDS[access_bytes]
    return TRITON_DTYPES[word], access_bytes // word.itemsize


def collapse(sizes: Sequence[int], first: Sequence[int], second: Sequence[int]) -> list[tuple[int, int, int]]:
    """Merge the neighbouring dimensions that are contiguous under both of two sets of strides.

    It returns `(size, first stride, second stride)` for each dimension that is left, innermost first.
    """
    dims: list[tuple[int, int, int]] = []
    for at in range(len(sizes) - 1, -1, -1):
        size = sizes[at]
        if size == 1:
            continue
        if dims:
            inner, first_inner, second_inner = dims[-1]
            if first[at] == inner * first_inner and second[at] == inner * second_inner:
                dims[-1] = (inner * size, first_inner, second_inner)
                continue
        dims.append((size, first[at], second[at]))
    return dims or [(1, 0, 0)]


def reach_of(sizes: Sequence[int], strides: Sequence[int], overshoot: int) -> int:
    """The largest offset that a kernel computes, if its masked lanes run `overshoot` positions past the end."""
    reach, inner = 0, 1
    for at in range(len(sizes) - 1):
        reach += sizes[at] * strides[at]
        inner *= sizes[at]
    return reach + (sizes[-1] + overshoot // inner + 1) * strides[-1]


@device_function
def reveal(hidden: Value, DTYPE: tl.constexpr) -> Value:
    """The number that `hide` hid, as a DTYPE."""
    return ((hidden - 3) >> 1).to(DTYPE)


@device_function
def pointer(address: Value, DTYPE: tl.constexpr) -> Value:
    """The pointer to DTYPE that the host passed as an `address`."""
    return ((address - 2**62) >> 1).to(tl.pointer_type(DTYPE))


@device_function
def vector_ptrs(address: Value, offset: Value, DTYPE: tl.constexpr, ITEMS: tl.constexpr) -> Value:
    """Pointers to vectors of ITEMS elements, a row for each, which Triton will move with wide accesses.

    `offset` counts vectors, and `address` must be aligned to one.
    """
    pointers = pointer(address, DTYPE) + offset.to(tl.int64) * ITEMS + tl.arange(0, ITEMS)[None, :]
    # The hint must be on the finished block. On a function's result it is lost, and on a uniform block Triton crashes.
    return tl.multiple_of(pointers, [1, ITEMS * DTYPE.primitive_bitwidth // 8])


@device_function
def pick(values: Values, starts: Values, position: Value) -> Value:
    """For each position, the value of the last piece that starts at or before it. The result is still hidden."""
    hidden_position = 2 * position + 3
    chosen = tl.full(position.shape, 0, tl.int32) + values[0]
    for piece in tl.static_range(1, len(values)):
        chosen = tl.where(hidden_position >= starts[piece], values[piece], chosen)
    return chosen


@device_function
def divide(position: Value, by: Values) -> Values:
    """Quotient and remainder by a `divisor`: 4 instructions in 32 bits, where `//` takes about 20."""
    size = reveal(by[0], position.dtype)
    if position.dtype == tl.int32:
        scaled = tl.umulhi(position.to(tl.uint32) << 1, reveal(by[1], tl.uint32))
        quotient = (scaled >> reveal(by[2], tl.uint32)).to(tl.int32)
    else:
        quotient = position // size
    return quotient, position - quotient * size


@device_function
def strided_offset(position: Value, divisors: Values, strides: Values, OFFSET: tl.constexpr) -> Value:
    """The offset of the element at a flat position. Innermost dimension first; the outermost needs no divisor."""
    offset = tl.full(position.shape, 0, OFFSET)
    for dim in tl.static_range(len(divisors)):
        position, coordinate = divide(position, divisors[dim])
        offset += coordinate.to(OFFSET) * reveal(strides[dim], OFFSET)
    return offset + position.to(OFFSET) * reveal(strides[len(divisors)], OFFSET)


def strided(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A tensor's sizes and strides as one kernel argument, for `offset_in`. A new shape of a rank compiles nothing."""
    return _strided(tensor.shape[1:], tensor.stride())


@lru_cache(maxsize=1024)
def _strided(inner_sizes: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, ...]:
    # The outermost size changes with every batch, and no position is divided by it.
    dims = collapse((2, *inner_sizes)[: len(strides)], strides, strides)
    return tuple([divisor(max(size, 1)) for size, _, _ in dims[:-1]]), hide([stride for _, stride, _ in dims])


@device_function
def offset_in(layout: Values, position: Value) -> Value:
    """The int64 offset of each element, from its position in row-major order. `layout` comes from `strided`."""
    return strided_offset(position, layout[0], layout[1], tl.int64)


def widest_access(*tensors: torch.Tensor) -> int:
    """How many elements of the last dimension one access can move, in all these tensors. It is ITEMS for `vector_ptrs`.

    The count divides each tensor's last size, its other strides and its alignment, and spans at most 16 bytes.
    """
    items = WIDEST_ACCESS
    for tensor in tensors:
        if not tensor.ndim or tensor.stride(-1) != 1:
            return 1
        size = tensor.itemsize
        items = math.gcd(
            items, WIDEST_ACCESS // size, tensor.data_ptr() // size, tensor.shape[-1], *tensor.stride()[:-1]
        )
    return items
