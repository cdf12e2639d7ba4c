"""Blank tensors, for which Triton compiles the same kernels as for real ones.

Their memory is mapped but never touched. So it reads as zeros, and costs nothing at any size.
"""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from tkernels.core.arguments import map_tensors

# Linux's MAP_NORESERVE, which Python names only from 3.13 on. It allows a mapping larger than the machine's memory.
_NO_RESERVE = 0x4000


@dataclass(frozen=True, kw_only=True)
class TensorOutline:
    """All that can decide how a kernel is compiled for a tensor, and none of its data."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # In elements, from an aligned address.
    storage_bytes: int = 0  # On ROCm, Triton compiles other code past 2 GiB. A blank has at least what it spans.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(
            dtype=tensor.dtype,
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
            offset=int(tensor.storage_offset()),
            storage_bytes=tensor.untyped_storage().nbytes(),
        )

    def blank(self) -> torch.Tensor:
        last = self.offset + sum(max(size - 1, 0) * step for size, step in zip(self.shape, self.strides, strict=True))
        elements = max(last + 1, self.storage_bytes // self.dtype.itemsize)
        memory = mmap.mmap(-1, elements * self.dtype.itemsize, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        return torch.frombuffer(memory, dtype=self.dtype).as_strided(self.shape, self.strides, self.offset)


def outline(args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments with an outline in place of each tensor, so that they can be sent to another process."""
    return map_tensors(TensorOutline.of, args)


def blank(outlined: Any) -> Any:
    """The inverse of `outline`, with blank CPU tensors."""
    if isinstance(outlined, TensorOutline):
        return outlined.blank()
    if type(outlined) in (list, tuple):
        return type(outlined)(blank(item) for item in outlined)
    return outlined


def blank_copy_of(args: Sequence[Any]) -> tuple[Any, ...]:
    return map_tensors(lambda tensor: TensorOutline.of(tensor).blank(), args)
