"""Indexing by one integer tensor, such as `x[index]` or `x[:, index]`, on the kernel of `index_select`.

There is no public function for this. It takes effect under `tkernels.enable()`, which overrides `aten.index`.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from tkernels.bridge import Declined
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.shapes.sizes import INDEX_DTYPES


def _aten_index(input: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Stands in for `aten.index`. `indices` has an item for each leading dimension, which is None for a `:`."""
    indexed = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(indexed) != 1 or len(indices) > input.ndim:
        raise Declined("the index is not one integer tensor")
    dim, index = indexed[0]
    if index.dtype not in INDEX_DTYPES:
        raise Declined("the index is not one integer tensor")
    if index.device != input.device:
        raise Declined("the index is on another device")

    wraps = True
    args = (input, dim, index, wraps)

    # The kernel's result is always contiguous, whereas torch lays its result out like the input and the index.
    if input.ndim > 2 or index.ndim > 1:
        other_strides = list(input.stride())
        other_strides[dim] = 0
        if not (_is_row_major(other_strides, input.shape) and _is_row_major(index.stride(), index.shape)):
            index_select_op.kernels.decline(args, "torch keeps the order of permuted dimensions in its result")
    return index_select_op.serve(*args)


def _is_row_major(strides: Sequence[int], sizes: Sequence[int]) -> bool:
    """Whether the dimensions are already in the order into which torch sorts them: by stride, and then by size.

    Dimensions with a stride of 0 are ignored. Those of size 1 are not, because their strides can make torch reorder
    the others. So even a contiguous tensor can fail this test.
    """
    sort_keys = [(stride, size) for stride, size in zip(strides, sizes, strict=True) if stride]
    return all(outer >= inner for outer, inner in pairwise(sort_keys))


# The declaration


def _call_as_index_select(function: Any, input: Tensor, dim: int, index: Tensor, wraps: bool) -> Any:
    """For `check`: compute an `index_select` with the override."""
    colons = [None] * dim
    return function(input, [*colons, index])


index_select_op.serves(_aten_index, aten=["index.Tensor"], checked_as=_call_as_index_select)
