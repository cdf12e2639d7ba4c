"""ONNX's Gather, GatherElements, GatherND and Concat, as functions of torch tensors.

Each one checks its arguments by ONNX's rules, and then calls one of our ops. They do not need the `onnx` package.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels import shapes
from tkernels.ops.concats.cat import call_with_one_dtype, cat, cat_op
from tkernels.ops.gathers.gather import gather as torch_style_gather
from tkernels.ops.gathers.gather import gather_op
from tkernels.ops.gathers.gather_kernel import wrapped
from tkernels.ops.gathers.gather_nd import gather_nd_op
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.shapes import dialects
from tkernels.shapes.sizes import INDEX_DTYPES, as_int, require_index, require_rank, require_tensor

# The first opset whose GatherND takes int32 indices.
_INT32_GATHER_ND_OPSET = 29


def gather(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The slices of `data` that `indices` picks along `axis`. Negative indices count from the end.

    In the result, the dimensions of `indices` replace `axis`.
    """
    axis = dialects.axis_of("data", data, axis)
    require_index("indices", indices)
    wraps = True
    result: Tensor = index_select_op(data, axis, indices, wraps)
    return result


def gather_elements(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Like `torch.gather`, but negative indices count from the end. The result has the shape of `indices`."""
    axis = dialects.axis_of("data", data, axis)
    require_index("indices", indices)
    require_rank("indices", indices, data.ndim)
    return torch_style_gather(data, axis, wrapped(indices, data.shape[axis]))


def gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0, opset: int | None = None) -> Tensor:
    """The slices of `data` picked by the tuples in the last dimension of `indices`. Negatives count from the end.

    The first `batch_dims` dimensions of the two tensors are matched with each other, not indexed. `indices` must be
    int64. If `opset` is 29 or later, it may also be int32.
    """
    require_tensor("data", data)
    takes_int32 = opset is not None and as_int("opset", opset) >= _INT32_GATHER_ND_OPSET
    index_dtypes = INDEX_DTYPES if takes_int32 else (torch.int64,)
    dialects.require_dtype("indices", indices, index_dtypes)
    shapes.gather_nd(data, indices, batch_dims)  # Checks the shapes.

    result: Tensor = gather_nd_op(data, indices, batch_dims)
    return result


def concat(inputs: Sequence[Tensor], axis: int) -> Tensor:
    """Join tensors along `axis`. They must all have the same dtype and the same rank."""
    return cat(inputs, dialects.concat_axis("inputs", inputs, axis))


# Declare which op each function runs on, so that `check` tests it. `checked_as` calls it with the op's arguments.

index_select_op.serves(gather, checked_as=lambda function, input, dim, index, wraps: function(input, index, dim))
gather_op.serves(gather_elements, checked_as=lambda function, input, dim, index, modulo: function(input, index, dim))
gather_nd_op.serves(gather_nd)
cat_op.serves(concat, checked_as=call_with_one_dtype)
