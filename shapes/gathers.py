"""Rules of the gathers. Those that torch has raise torch's exception types."""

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


def take(input: Shaped, dim: int, index: Shaped) -> TensorMeta:
    """Whole slices along `dim`, whose place the index's shape takes. Every framework's row gather is a case of it."""
    require_tensor("input", input)
    require_index("index", index, RuntimeError)
    shape = [*input.shape]
    if not shape:
        raise ValueError("input must have at least one dimension to gather along, but is 0-D")
    dim = wrap_dim(dim, len(shape))
    shape[dim : dim + 1] = index.shape
    return TensorMeta(shape, input.dtype)


def index_select(input: Shaped, dim: int, index: Shaped, *, out: Shaped | None = None) -> TensorMeta:
    if out is not None:
        return written_to(out, index_select(input, dim, index))
    require_tensor("input", input)
    require_tensor("index", index)
    dim = wrap_dim(dim, input.ndim)
    require(index.ndim <= 1, IndexError, lambda: f"index must be 0-D or 1-D, but has shape {tuple(index.shape)}")
    require_index("index", index, RuntimeError)
    shape, picks = input.shape, product(index.shape)
    if input.ndim == 0:
        merge(picks, 1, RuntimeError, lambda: f"index must hold one value for a 0-D input, but holds {picks}")
        return TensorMeta((), input.dtype)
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
    require_index("input", input, RuntimeError)
    require_tensor("weight", weight)
    require(weight.ndim == 2, RuntimeError, lambda: f"weight must be 2-D, but has shape {tuple(weight.shape)}")
    rows = weight.shape[0]
    if padding_idx and not is_unknown(rows):  # torch takes 0 even for a table with no rows.
        for is_within in (-rows <= padding_idx, padding_idx < rows):
            require(is_within, AssertionError, lambda: f"padding_idx must be within {rows} rows, but is {padding_idx}")
    return take(weight, 0, input)


def _is_empty(index: Shaped) -> bool:
    """torch's gather checks nothing of an empty index. One that only may be empty is checked."""
    return any(is_certain(size == 0) for size in index.shape)


def gather(
    input: Shaped, dim: int, index: Shaped, *, sparse_grad: bool = False, out: Shaped | None = None
) -> TensorMeta:
    if out is not None:
        return written_to(out, gather(input, dim, index))
    require_tensor("input", input)
    require_tensor("index", index)
    dim = wrap_dim(dim, input.ndim)
    if _is_empty(index):
        return TensorMeta(index.shape, input.dtype)
    require_index("index", index, RuntimeError)
    sizes, picks = input.shape if input.ndim else (1,), index.shape if index.ndim else (1,)

    def mismatch() -> str:
        return (
            f"index must have the rank of input and be no larger outside dim {dim}, "
            f"but their shapes are {tuple(index.shape)} and {tuple(input.shape)}"
        )

    require(len(sizes) == len(picks), RuntimeError, mismatch)
    for axis, (size, pick) in enumerate(zip(sizes, picks, strict=True)):
        if axis != dim and not is_unknown(size) and not is_unknown(pick):
            require(pick <= size, RuntimeError, mismatch)
    return TensorMeta(index.shape, input.dtype)


def take_along_dim(input: Shaped, indices: Shaped, dim: int | None = None, *, out: Shaped | None = None) -> TensorMeta:
    if out is not None:
        return written_to(out, take_along_dim(input, indices, dim))
    require_tensor("input", input)
    require_tensor("indices", indices)
    if dim is None:
        if not _is_empty(indices):
            require_index("indices", indices, RuntimeError)
        return TensorMeta((product(indices.shape),), input.dtype)
    require(indices.dtype == torch.int64, RuntimeError, lambda: f"indices must be int64, not {indices.dtype}")

    def mismatch() -> str:
        return (
            f"input and indices must have one rank and broadcast outside dim {dim}, "
            f"but their shapes are {tuple(input.shape)} and {tuple(indices.shape)}"
        )

    def broadcast(size: int, pick: int) -> int:
        if decide(size == 1, False):
            return pick
        if decide(pick == 1, False):
            return size
        # An unknown size is 1 or the other size, and either way the result is the other.
        return merge(size, pick, RuntimeError, mismatch)

    require(input.ndim == indices.ndim, RuntimeError, mismatch)
    require(input.ndim > 0, IndexError, lambda: f"dim is {dim}, but input is 0-D")
    axis = wrap_dim(dim, input.ndim)
    pairs = enumerate(zip(input.shape, indices.shape, strict=True))
    return TensorMeta([pick if at == axis else broadcast(size, pick) for at, (size, pick) in pairs], input.dtype)


def gather_nd(input: Shaped, index: Shaped, batch_dims: int = 0) -> TensorMeta:
    require_tensor("input", input)
    require_index("index", index)
    batch_dims = as_int("batch_dims", batch_dims)
    require(index.ndim >= 1, ValueError, lambda: "index must have at least one dimension, but is 0-D")

    def shapes() -> str:
        return f"index has shape {tuple(index.shape)} and input {tuple(input.shape)}"

    require(
        0 <= batch_dims <= min(input.ndim, index.ndim - 1),
        ValueError,
        lambda: f"batch_dims must count leading dimensions of both tensors, but is {batch_dims}: {shapes()}",
    )
    if is_unknown(index.shape[-1]):
        raise ValueError("the last size of index must be known: it sets the result's rank")
    depth = int(index.shape[-1])
    require(
        batch_dims + depth <= input.ndim,
        ValueError,
        lambda: f"index tuples of length {depth} after {batch_dims} batch dimensions are too long: {shapes()}",
    )
    batch = [
        merge(size, pick, ValueError, lambda: f"the first {batch_dims} sizes must agree, but {shapes()}")
        for size, pick in zip(input.shape[:batch_dims], index.shape, strict=False)
    ]
    return TensorMeta((*batch, *index.shape[batch_dims:-1], *input.shape[batch_dims + depth :]), input.dtype)
