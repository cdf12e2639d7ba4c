"""`TensorMeta`, which describes a tensor without holding its data. The shape rules take and return these."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias

import torch

from tkernels.shapes.symbolic import decide


class Layout(StrEnum):
    """The order of a tensor's dimensions in memory. NHWC and NDHWC are torch's channels-last formats.

    The layout does not affect the order in which a shape lists its sizes.
    """

    NCHW = "NCHW"
    NHWC = "NHWC"
    NCDHW = "NCDHW"
    NDHWC = "NDHWC"
    ANY = "ANY"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, init=False, slots=True)
class TensorMeta:
    """A description of a tensor, without its data.

    Args:
        shape: The sizes. Each is an int, a `SymInt`, or -1 if it is unknown.
        dtype: A `torch.dtype`.
        layout: A `Layout`, or its name.
        lod: Paddle's level-of-detail offsets, as one sequence of offsets for each level.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout
    lod: tuple[tuple[int, ...], ...]

    def __init__(
        self,
        shape: Iterable[int],
        dtype: torch.dtype,
        layout: Layout | str = Layout.NCHW,
        lod: Iterable[Iterable[int]] = (),
    ) -> None:
        # Every shape rule makes one of these, so the usual shape of plain ints skips the full check.
        sizes: tuple[Any, ...] = tuple(shape)
        for size in sizes:
            if type(size) is not int or size < -1:
                sizes = _checked_sizes(sizes)
                break
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")

        assign = object.__setattr__  # The class is frozen, so plain assignment would raise.
        assign(self, "shape", sizes)
        assign(self, "dtype", dtype)
        assign(self, "layout", layout if type(layout) is Layout else Layout(layout))
        assign(self, "lod", _checked_lod(lod) if lod else ())

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> TensorMeta:
        """Describe a tensor. If it has channels-last strides, the layout is NHWC or NDHWC."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}")
        return cls(tensor.shape, tensor.dtype, layout_of(tensor))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        """The number of elements, or -1 if a size is unknown."""
        return -1 if self._has_unknown_size() else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all the elements in bytes, or -1 if a size is unknown."""
        return -1 if self._has_unknown_size() else self.numel() * self.dtype.itemsize

    def _has_unknown_size(self) -> bool:
        return any(type(size) is int and size == -1 for size in self.shape)

    @property
    def memory_format(self) -> torch.memory_format:
        """The format in which torch allocates a tensor of this layout."""
        rank = len(self.shape)
        if rank == 4 and self.layout is Layout.NHWC:
            return torch.channels_last
        if rank == 5 and self.layout is Layout.NDHWC:
            return torch.channels_last_3d
        return torch.contiguous_format


# Anything that has a shape and a dtype. The shape rules accept both kinds.
Shaped: TypeAlias = torch.Tensor | TensorMeta


def _checked_sizes(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    """Keep symbolic sizes, turn other integers such as NumPy's into plain ints, and refuse anything else."""
    checked: list[Any] = []
    for size in sizes:
        if isinstance(size, torch.SymInt):
            checked.append(size)
        elif isinstance(size, bool) or not hasattr(size, "__index__") or size < -1:
            raise ValueError(f"shape must hold sizes, or -1 for an unknown one, but is {sizes}")
        else:
            checked.append(operator.index(size))
    return tuple(checked)


def _checked_lod(lod: Iterable[Iterable[int]]) -> tuple[tuple[int, ...], ...]:
    try:
        return tuple([tuple(map(operator.index, level)) for level in lod])
    except TypeError:
        raise TypeError(f"lod must hold one sequence of integer offsets for each level, but is {lod!r}") from None


def layout_of(value: Shaped) -> Layout:
    """The layout of a `TensorMeta`, or the one that a tensor's strides imply.

    For a tensor, this follows torch's `suggest_memory_format`.
    """
    if isinstance(value, TensorMeta):
        return value.layout
    rank = value.ndim
    if rank not in (4, 5) or decide(value.stride(1) == 0, default=False):
        return Layout.NCHW

    # In a channels-last tensor the strides grow from the channels, through the spatial dimensions from last to first,
    # to the batch. Each must step over the whole of the dimension before it.
    sizes, strides = value.shape, value.stride()
    least_stride = 0
    for dim in (1, *range(rank - 1, 1, -1), 0):
        if decide(sizes[dim] == 0, default=False) or decide(strides[dim] < least_stride, default=True):
            return Layout.NCHW
        # A shape of [N, 1, 1, 1] fits both layouts, and torch calls it contiguous.
        if dim == 0 and decide(least_stride == strides[1], default=False):
            return Layout.NCHW
        least_stride = strides[dim] * sizes[dim]
    return Layout.NHWC if rank == 4 else Layout.NDHWC
