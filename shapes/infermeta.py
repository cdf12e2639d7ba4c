"""Paddle's shape rules, which Paddle calls InferMeta functions.

Each rule takes `TensorMeta`s or tensors and reads no data, so the result of one rule can be passed to the next. LoD
stands for Paddle's level-of-detail offsets, which divide a tensor's first dimension into sequences.
"""

from collections.abc import Sequence

import torch

from tkernels.shapes import concats, dialects, gathers, searches
from tkernels.shapes.sizes import UNKNOWN, product, require_index, require_rank, require_tensor, wrap_dim
from tkernels.shapes.symbolic import is_certain
from tkernels.shapes.tensor_meta import Layout, Shaped, TensorMeta

__all__ = [
    "bucketize",
    "concat",
    "flatten",
    "full_like",
    "gather",
    "gather_nd",
    "reduction",
    "reindex",
    "unchanged",
]

_BUCKETIZE_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64, torch.float16, torch.bfloat16)


# General rules


def unchanged(x: Shaped) -> TensorMeta:
    """The rule of an element-wise op. The result has the shape, dtype, layout and LoD of `x`."""
    require_tensor("x", x)
    return x if isinstance(x, TensorMeta) else TensorMeta.from_tensor(x)


def reduction(x: Shaped) -> TensorMeta:
    """The rule of a reduction over all axes. The result has shape `(1,)`, the dtype and layout of `x`, and no LoD."""
    meta = unchanged(x)
    return TensorMeta((1,), meta.dtype, meta.layout)


def flatten(x: Shaped, start_axis: int = 0, stop_axis: int = -1) -> TensorMeta:
    """The rule of merging the axes from `start_axis` to `stop_axis`, both included, into one.

    The LoD is kept only if the first size stays the same.
    """
    meta = unchanged(x)
    start = wrap_dim(start_axis, meta.ndim, "start_axis")
    stop = wrap_dim(stop_axis, meta.ndim, "stop_axis")
    if stop < start:
        raise ValueError(f"stop_axis {stop_axis} comes before start_axis {start_axis} in a {meta.ndim}-D tensor")

    merged_size = product(meta.shape[start : stop + 1])
    shape = (*meta.shape[:start], merged_size, *meta.shape[stop + 1 :])
    keeps_first_size = meta.ndim > 0 and is_certain(shape[0] == meta.shape[0])
    lod = meta.lod if keeps_first_size else ()
    return TensorMeta(shape, meta.dtype, meta.layout, lod)


def full_like(x: Shaped, dtype: torch.dtype | None = None, layout: Layout | str | None = None) -> TensorMeta:
    """The rule of a new tensor with the shape of `x` and no LoD. Its dtype and layout default to those of `x`."""
    meta = unchanged(x)
    if dtype is None:
        dtype = meta.dtype
    if layout is None:
        layout = meta.layout
    return TensorMeta(meta.shape, dtype, layout)


# The rules of `tkernels.paddle`


def concat(xs: Sequence[Shaped], axis: int | Shaped = 0) -> TensorMeta:
    """The rule of `tkernels.paddle.concat`.

    If `axis` is a tensor or a `TensorMeta`, its value is not read, and all of the result's sizes are unknown.
    """
    if isinstance(axis, (TensorMeta, torch.Tensor)):
        dialects.check_axis_tensor(axis)
        dialects.concat_axis("xs", xs, axis=0)  # Checks the inputs, for which any valid axis will do.
        shape = [UNKNOWN] * xs[0].ndim
    else:
        axis = dialects.concat_axis("xs", xs, axis)
        shape = concats.joined_shape([x.shape for x in xs], axis, ValueError)
    return TensorMeta(shape, xs[0].dtype, concats.common_layout(xs))


def gather(x: Shaped, index: Shaped, axis: int | Shaped | None = None) -> TensorMeta:
    """The rule of `tkernels.paddle.gather`.

    If `axis` is a tensor or a `TensorMeta`, its value is not read, and all of the result's sizes are unknown.
    """
    if isinstance(axis, (TensorMeta, torch.Tensor)):
        dialects.check_axis_tensor(axis)
        rank = gather(x, index, axis=0).ndim  # The rank is the same for every axis.
        return TensorMeta([UNKNOWN] * rank, x.dtype)

    axis = dialects.axis_of("x", x, 0 if axis is None else axis)
    dialects.check_paddle_index(index)
    squeezed_index = TensorMeta(index.shape[:1], index.dtype)  # An index of shape [N, 1] counts as [N].
    return gathers.take(x, axis, squeezed_index)


def gather_nd(x: Shaped, index: Shaped) -> TensorMeta:
    """The rule of `tkernels.paddle.gather_nd`. The last size of `index` must be known."""
    require_tensor("x", x)
    return gathers.gather_nd(x, index)


def bucketize(x: Shaped, sorted_sequence: Shaped, out_int32: bool = False, right: bool = False) -> TensorMeta:
    """The rule of `tkernels.paddle.bucketize`."""
    dialects.require_dtype("x", x, _BUCKETIZE_DTYPES)
    dialects.require_dtype("sorted_sequence", sorted_sequence, _BUCKETIZE_DTYPES)
    require_rank("sorted_sequence", sorted_sequence, 1)
    dtype = searches.position_dtype("boundaries", sorted_sequence.shape[0], out_int32, ValueError)
    return TensorMeta(x.shape, dtype)


def reindex(x: Shaped, neighbors: Shaped, count: Shaped) -> tuple[TensorMeta, TensorMeta, TensorMeta]:
    """The rule of `tkernels.paddle.reindex_graph`.

    As in Paddle, the inputs' lengths are not compared, and the lengths of all three results are unknown.
    """
    for name, vector in (("x", x), ("neighbors", neighbors), ("count", count)):
        require_index(name, vector)
        dialects.require_vector(name, vector)
    output = TensorMeta((UNKNOWN,), x.dtype)
    return output, output, output
