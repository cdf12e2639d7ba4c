"""ONNX's Gather, GatherElements, GatherND and Concat. They need no `onnx` package."""

from collections.abc import Sequence

import torch

from tkernels import shapes
from tkernels.ops.concats.cat import cat, cat_op, of_one_dtype
from tkernels.ops.gathers.gather import gather as torchs_gather
from tkernels.ops.gathers.gather import gather_op
from tkernels.ops.gathers.gather_kernel import wrapped
from tkernels.ops.gathers.gather_nd import gather_nd_op
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.shapes import dialects
from tkernels.shapes.sizes import INDEX_DTYPES, as_int, require_index, require_rank, require_tensor

Tensor = torch.Tensor

_INT32_GATHER_ND_OPSET = 29


def gather(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Slices of `data` along `axis`, whose place the shape of `indices` takes. Negative indices wrap."""
    axis = dialects.axis_of("data", data, axis)
    require_index("indices", indices)
    result: Tensor = index_select_op(data, axis, indices, True)
    return result


def gather_elements(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """For each element of `indices`, the one of `data` that it names along `axis`. Negative indices wrap."""
    axis = dialects.axis_of("data", data, axis)
    require_index("indices", indices)
    require_rank("indices", indices, data.ndim)
    return torchs_gather(data, axis, wrapped(indices, data.shape[axis]))


def gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0, opset: int | None = None) -> Tensor:
    """Slices of `data` chosen by the tuples in the last dimension of `indices`. Negative indices wrap.

    The first `batch_dims` dimensions of both tensors are matched, not indexed. `indices` is int64, or from
    `opset` 29 on int32 too.
    """
    require_tensor("data", data)
    takes_int32 = opset is not None and as_int("opset", opset) >= _INT32_GATHER_ND_OPSET
    dialects.require_dtype("indices", indices, INDEX_DTYPES if takes_int32 else (torch.int64,))
    shapes.gather_nd(data, indices, batch_dims)
    result: Tensor = gather_nd_op(data, indices, batch_dims)
    return result


def concat(inputs: Sequence[Tensor], axis: int) -> Tensor:
    """Join tensors of one dtype and one rank."""
    return cat(inputs, dialects.concat_axis("inputs", inputs, axis))


index_select_op.serves(gather, checked_as=lambda function, input, dim, index, _: function(input, index, dim))
gather_op.serves(gather_elements, checked_as=lambda function, input, dim, index, _: function(input, index, dim))
gather_nd_op.serves(gather_nd)
cat_op.serves(concat, checked_as=of_one_dtype)
