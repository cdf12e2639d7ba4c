"""The shape rules of the gathers. For an op that torch also has, the rule raises the same exception types as torch."""

import torch

from tkernels.shapes.sizes import (
    as_int,
    is_unknown,
    merge,
    product,
    require,
    require_index,
    require_tensor,
    wrap_dim,
    written_to,
)
from tkernels.shapes.symbolic import decide, is_certain
from tkernels.shapes.tensor_meta import Shaped, TensorMeta

# Gathers of whole slices


def take(input: Shaped, dim: int, index: Shaped) -> TensorMeta:
    """The rule of picking whole slices along `dim`. In the result, the dimensions of `index` replace `dim`.

    `embedding` and the dialects' gathers are special cases of this.
    """
    require_tensor("input", input)
    require_index("index", index, RuntimeError)
    shape = [*input.shape]
    if not shape:
        raise ValueError("input must have at least one dimension to gather along, but is 0-D")
    dim = wrap_dim(dim, len(shape))
    shape[dim : dim + 1] = index.shape
    return TensorMeta(shape, input.dtype)


def index_select(input: Shaped, dim: int, index: Shaped, *, out: Shaped | None = None) -> TensorMeta:
    """The shape rule of `tkernels.index_select`."""
    if out is not None:
        return written_to(out, index_select(input, dim, index))
    require_tensor("input", input)
    require_tensor("index", index)
    dim = wrap_dim(dim, input.ndim)
    if index.ndim > 1:
        raise IndexError(f"index must be 0-D or 1-D, but has shape {tuple(index.shape)}")
    require_index("index", index, RuntimeError)

    picks = product(index.shape)
    if input.ndim == 0:
        merge(picks, 1, RuntimeError, lambda: f"index must hold one value for a 0-D input, but holds {picks}")
        return TensorMeta((), input.dtype)
    shape = input.shape
    return TensorMeta((*shape[:dim], picks, *shape[dim + 1 :]), input.dtype)


def embedding(
    input: Shaped,
    weight: Shaped,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> TensorMeta:
    """The shape rule of `tkernels.embedding`."""
    require_index("input", input, RuntimeError)
    require_tensor("weight", weight)
    if weight.ndim != 2:
        raise RuntimeError(f"weight must be 2-D, but has shape {tuple(weight.shape)}")
    if padding_idx:  # torch accepts 0 even if the table has no rows.
        require_padding_within(padding_idx, weight.shape[0], AssertionError)
    return take(weight, 0, input)


def require_padding_within(padding_idx: int, rows: int, error: type[Exception]) -> None:
    """`padding_idx` must name one of a table's rows. A negative one counts from the end."""
    if is_unknown(rows):
        return

    def out_of_range() -> str:
        return f"padding_idx must be within {rows} rows, but is {padding_idx}"

    # A chained comparison would branch on a symbolic size, so the two bounds are required one at a time.
    require(-rows <= padding_idx, error, out_of_range)
    require(padding_idx < rows, error, out_of_range)


# Gathers of single elements


def gather(
    input: Shaped, dim: int, index: Shaped, *, sparse_grad: bool = False, out: Shaped | None = None
) -> TensorMeta:
    """The shape rule of `tkernels.gather`."""
    if out is not None:
        return written_to(out, gather(input, dim, index))
    require_tensor("input", input)
    require_tensor("index", index)
    dim = wrap_dim(dim, input.ndim)
    if _is_certainly_empty(index):
        return TensorMeta(index.shape, input.dtype)
    require_index("index", index, RuntimeError)

    def mismatch() -> str:
        return (
            f"index must have the rank of input and be no larger outside dim {dim}, "
            f"but their shapes are {tuple(index.shape)} and {tuple(input.shape)}"
        )

    # torch treats a 0-D tensor as a vector of one element.
    input_shape = input.shape if input.ndim else (1,)
    index_shape = index.shape if index.ndim else (1,)
    if len(input_shape) != len(index_shape):
        raise RuntimeError(mismatch())
    for axis, (input_size, index_size) in enumerate(zip(input_shape, index_shape, strict=True)):
        if axis != dim and not is_unknown(input_size) and not is_unknown(index_size):
            require(index_size <= input_size, RuntimeError, mismatch)
    return TensorMeta(index.shape, input.dtype)


def _is_certainly_empty(index: Shaped) -> bool:
    """torch's `gather` checks neither the dtype nor the shape of an empty index."""
    return any(is_certain(size == 0) for size in index.shape)


def take_along_dim(input: Shaped, indices: Shaped, dim: int | None = None, *, out: Shaped | None = None) -> TensorMeta:
    """The shape rule of `tkernels.take_along_dim`."""
    if out is not None:
        return written_to(out, take_along_dim(input, indices, dim))
    require_tensor("input", input)
    require_tensor("indices", indices)
    if dim is None:  # Both tensors are flattened.
        if not _is_certainly_empty(indices):
            require_index("indices", indices, RuntimeError)
        return TensorMeta((product(indices.shape),), input.dtype)

    def mismatch() -> str:
        return (
            f"input and indices must have one rank and broadcast outside dim {dim}, "
            f"but their shapes are {tuple(input.shape)} and {tuple(indices.shape)}"
        )

    if indices.dtype != torch.int64:
        raise RuntimeError(f"indices must be int64, not {indices.dtype}")
    if input.ndim != indices.ndim:
        raise RuntimeError(mismatch())
    if input.ndim == 0:
        raise IndexError(f"dim is {dim}, but input is 0-D")
    gathered_axis = wrap_dim(dim, input.ndim)

    shape = []
    for axis, (input_size, index_size) in enumerate(zip(input.shape, indices.shape, strict=True)):
        if axis == gathered_axis or decide(input_size == 1, default=False):
            shape.append(index_size)
        elif decide(index_size == 1, default=False):
            shape.append(input_size)
        else:
            # An unknown size must be either 1 or the other size. In both cases, the result is the other size.
            shape.append(merge(input_size, index_size, RuntimeError, mismatch))
    return TensorMeta(shape, input.dtype)


# Gathers by index tuples


def gather_nd(input: Shaped, index: Shaped, batch_dims: int = 0) -> TensorMeta:
    """The shape rule of `tkernels.gather_nd`."""
    require_tensor("input", input)
    require_index("index", index)
    batch_dims = as_int("batch_dims", batch_dims)
    if index.ndim == 0:
        raise ValueError("index must have at least one dimension, but is 0-D")

    def both_shapes() -> str:
        return f"index has shape {tuple(index.shape)} and input {tuple(input.shape)}"

    def batch_mismatch() -> str:
        return f"the first {batch_dims} sizes must agree, but {both_shapes()}"

    if not 0 <= batch_dims <= min(input.ndim, index.ndim - 1):
        raise ValueError(
            f"batch_dims must count leading dimensions of both tensors, but is {batch_dims}: {both_shapes()}"
        )
    if is_unknown(index.shape[-1]):
        raise ValueError("the last size of index must be known: it sets the result's rank")
    depth = int(index.shape[-1])
    if batch_dims + depth > input.ndim:
        raise ValueError(
            f"index tuples of length {depth} after {batch_dims} batch dimensions are too long: {both_shapes()}"
        )

    batch_shape = [merge(input.shape[dim], index.shape[dim], ValueError, batch_mismatch) for dim in range(batch_dims)]
    picks_shape = index.shape[batch_dims:-1]
    slice_shape = input.shape[batch_dims + depth :]
    return TensorMeta((*batch_shape, *picks_shape, *slice_shape), input.dtype)
