"""Passing tensors to the compiled loops by address, as *vectors*. `memory.py` is how a loop uses them.

NumPy arrays would be worse. `Tensor.numpy()` costs more than a small batch's work, and forbids its tensor ever to be
resized. And numba would compile a loop again for each dtype and layout.
"""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

# `(address, length, step, itemsize, owner)`. `step` is the stride in bytes, and `owner` keeps the memory alive.
# It is a plain tuple, because a named tuple's constructor is too slow for the path of every call.
Vector = tuple[int, int, int, int, Tensor]

# An empty vector, to pass for an optional argument that is absent.
NOTHING: Vector = (0, 0, 8, 8, torch.empty(0, device="cpu"))

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HUGE_PAGE_BYTES = 2 * 2**20
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def vector(tensor: Tensor) -> Vector:
    """The vector of a caller's 1-D tensor. It may have any stride, but its elements must have 4 or 8 bytes."""
    if tensor.is_neg():  # torch negates lazily, by a flag that a loop would not see.
        tensor = tensor.resolve_neg()

    address = tensor.data_ptr()
    length = tensor.numel()
    itemsize = tensor.itemsize
    if length and not address:
        raise RuntimeError("a tensor has elements but no storage")
    return address, length, tensor.stride()[0] * itemsize, itemsize, tensor


def new_vector(tensor: Tensor) -> Vector:
    """The vector of all the elements of a contiguous tensor, such as a new one. It makes no checks."""
    itemsize = tensor.itemsize
    return tensor.data_ptr(), tensor.numel(), itemsize, itemsize, tensor


def words_of(tensor: Tensor, word_bytes: int) -> Vector:
    """The memory of a contiguous tensor of any dtype, as a vector of words of 4 or 8 bytes."""
    return tensor.data_ptr(), tensor.nbytes // word_bytes, word_bytes, word_bytes, tensor


def part(whole: Vector, start: int, length: int) -> Vector:
    """The vector `whole[start : start + length]`, with no range check."""
    address, _, step, itemsize, owner = whole
    return address + start * step, length, step, itemsize, owner


def is_plain_matrix(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a tensor is a CPU matrix of `dtype` whose memory holds its rows one after another, as `words_of` needs.

    `dtype` must not be complex, because a lazy conjugate is not looked for.
    """
    is_plain = type(tensor) in _PLAIN_TYPES and tensor.is_cpu and tensor.dtype is dtype and tensor.ndim == 2
    return is_plain and tensor.is_contiguous() and tensor.data_ptr() != 0 and not tensor.is_neg()


def new_output(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor for a loop to fill.

    A large one asks Linux for huge pages, as NumPy does. Otherwise its page faults would take as long as the loop.
    """
    out = like.new_empty(shape, dtype=dtype)
    if _madvise is not None and out.nbytes >= 2 * _HUGE_PAGE_BYTES:
        bytes_to_page = -out.data_ptr() % mmap.PAGESIZE  # `madvise` wants the start of a page.
        first_page = ctypes.c_void_p(out.data_ptr() + bytes_to_page)
        _madvise(first_page, ctypes.c_size_t(out.nbytes - bytes_to_page), mmap.MADV_HUGEPAGE)
    return out
