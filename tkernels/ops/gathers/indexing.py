"""`input[:, ..., :, index]` under `enable()`, on the kernels of `index_select`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from tkernels.bridge import Declined
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.shapes.sizes import INDEX_DTYPES


def _is_row_major(strides: Sequence[int], sizes: Sequence[int]) -> bool:
    """Whether no dimension would move if torch ordered them by stride, then size. A stride of 0 has no place there.

    A contiguous tensor can fail this: the stride of a dimension of size 1 counts too, and may move the others.
    """
    dims = [dim for dim in zip(strides, sizes, strict=True) if dim[0]]
    return all(outer >= inner for outer, inner in pairwise(dims))


def _aten_index(input: Tensor, indices: Sequence[Tensor | None]) -> Any:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in INDEX_DTYPES or len(indices) > input.ndim:
        raise Declined("the index is not one integer tensor")
    dim, index = given[0]
    args = (input, dim, index, True)
    if index.device != input.device:
        raise Declined("the index is on another device")
    if input.ndim > 2 or index.ndim > 1:
        kept = [0 if at == dim else stride for at, stride in enumerate(input.stride())]
        if not (_is_row_major(kept, input.shape) and _is_row_major(index.stride(), index.shape)):
            index_select_op.kernels.decline(args, "torch keeps the order of permuted dimensions in its result")
    return index_select_op.serve(*args)


index_select_op.serves(
    _aten_index,
    aten=["index.Tensor"],
    checked_as=lambda function, input, dim, index, _: function(input, [*[None] * dim, index]),
)
