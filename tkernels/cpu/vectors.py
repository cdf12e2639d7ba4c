"""Tensors as the compiled loops take them: by address.

`Tensor.numpy()` would cost more than a small batch's work, forbid its tensor ever to be resized, and make numba compile
a loop again for each dtype and layout.
"""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

# The address, the length, the bytes from one element to the next, the bytes of an element, and the memory's owner.
Vector = tuple[int, int, int, int, Tensor]

NOTHING: Vector = (0, 0, 8, 8, torch.empty(0, device="cpu"))
_PLAIN = (Tensor, torch.nn.Parameter)
_HUGE_PAGE_BYTES = 2 * 2**20
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def vector(tensor: Tensor) -> Vector:
    """A 1-D tensor whose elements have 4 or 8 bytes, with any stride."""
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    address, length, itemsize = tensor.data_ptr(), tensor.numel(), tensor.itemsize
    if length and not address:
        raise RuntimeError("a tensor has elements but no storage")
    return address, length, tensor.stride()[0] * itemsize, itemsize, tensor


def new_output(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A large one asks Linux for huge pages, as NumPy's do: faults on small ones would take as long as the loop."""
    out = like.new_empty(shape, dtype=dtype)
    if _madvise is not None and out.nbytes >= 2 * _HUGE_PAGE_BYTES:
        skipped = -out.data_ptr() % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(out.data_ptr() + skipped), ctypes.c_size_t(out.nbytes - skipped), mmap.MADV_HUGEPAGE)
    return out


def new_vector(tensor: Tensor) -> Vector:
    """The elements of a tensor that needs no check: it was just allocated, or is known to be contiguous."""
    itemsize = tensor.itemsize
    return tensor.data_ptr(), tensor.numel(), itemsize, itemsize, tensor


def is_plain_matrix(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether `words_of` it are its rows, one after another. The dtype must not be complex."""
    is_plain = type(tensor) in _PLAIN and tensor.is_cpu and tensor.dtype is dtype and tensor.ndim == 2
    return is_plain and tensor.is_contiguous() and tensor.data_ptr() != 0 and not tensor.is_neg()


def words_of(tensor: Tensor, word_bytes: int) -> Vector:
    """The memory of a contiguous tensor of any dtype, as words of 4 or 8 bytes."""
    return tensor.data_ptr(), tensor.nbytes // word_bytes, word_bytes, word_bytes, tensor


def part(whole: Vector, start: int, length: int) -> Vector:
    address, _, step, itemsize, owner = whole
    return address + start * step, length, step, itemsize, owner
