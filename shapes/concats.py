"""Rules of the concats. Those that torch has raise torch's exception types."""

from collections.abc import Sequence
from typing import Any

import torch

from tkernels.shapes.reductions import count_bags, require_reduce
from tkernels.shapes.sizes import (
    as_int,
    is_unknown,
    merge,
    require,
    require_rank,
    require_tensors,
    require_vectors,
    total,
    wrap_dim,
    written_to,
)
from tkernels.shapes.symbolic import holds
from tkernels.shapes.tensor_meta import Layout, Shaped, TensorMeta, layout_of


def _common_shape(shapes: Sequence[Sequence[int]], free_dim: int | None, error: type[Exception]) -> list[int]:
    """The shape that all must have, but for the size of `free_dim`."""
    result = list(shapes[0])

    def mismatch() -> str:
        scope = "" if free_dim is None else f" outside dim {free_dim}"
        return f"tensors must agree in rank and in every size{scope}, but have {tuple(result)} and {tuple(shape)}"

    for shape in shapes[1:]:
        if len(shape) != len(result):
            raise error(mismatch())
        for dim, size in enumerate(shape):
            if dim != free_dim and (size == result[dim]) is not True:
                result[dim] = merge(result[dim], size, error, mismatch)
    return result


def joined_shape(shapes: Sequence[Sequence[int]], dim: int, error: type[Exception]) -> list[int]:
    """The shape of a concat along `dim`, in every framework: sizes add along it and agree elsewhere."""
    dim = wrap_dim(dim, len(shapes[0]))
    result = _common_shape(shapes, dim, error)
    result[dim] = total([shape[dim] for shape in shapes])
    return result


def promoted_dtype(tensors: Sequence[Shaped]) -> torch.dtype:
    dtype = tensors[0].dtype
    for tensor in tensors:
        if tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


def common_layout(tensors: Sequence[Shaped]) -> Layout:
    """A concat keeps a layout only if all its inputs have it."""
    layout = layout_of(tensors[0])
    if layout is not Layout.NCHW and any(layout_of(tensor) is not layout for tensor in tensors[1:]):
        return Layout.NCHW
    return layout


def _is_skipped(shape: Sequence[int]) -> bool:
    """Asked only where a 1-D tensor is legal if it is empty and not otherwise, so an unknown length must be 0."""
    return len(shape) == 1 and (is_unknown(shape[0]) or holds(shape[0] == 0))


def cat(tensors: Sequence[Shaped], dim: int = 0, *, out: Shaped | None = None) -> TensorMeta:
    if out is not None:
        return written_to(out, cat(tensors, dim), casts=True)
    require_tensors("tensors", tensors)
    if len(tensors) == 0:
        raise ValueError("tensors must hold at least one tensor")
    dim = as_int("dim", dim)
    shapes = [tensor.shape for tensor in tensors]
    ranks = [len(shape) for shape in shapes]
    if 0 in ranks:
        raise RuntimeError(f"tensors[{ranks.index(0)}] is 0-D and cannot be concatenated")
    # torch skips a 1-D empty tensor, whatever the rank of the others and whatever `dim`.
    if 1 in ranks and (max(ranks) > 1 or dim not in (0, -1)):
        shapes = [shape for shape in shapes if not _is_skipped(shape)]
    shape = joined_shape(shapes, dim, RuntimeError) if shapes else [0]
    return TensorMeta(shape, promoted_dtype(tensors), common_layout(tensors))


def stack(tensors: Sequence[Shaped], dim: int = 0, *, out: Shaped | None = None) -> TensorMeta:
    if out is not None:
        return written_to(out, stack(tensors, dim), casts=True)
    require_tensors("tensors", tensors)
    if len(tensors) == 0:
        raise RuntimeError("tensors must hold at least one tensor")
    dim = wrap_dim(dim, tensors[0].ndim + 1)
    shape = _common_shape([tensor.shape for tensor in tensors], None, RuntimeError)
    return TensorMeta((*shape[:dim], len(tensors), *shape[dim:]), promoted_dtype(tensors))


def listed_tensors(values: Any) -> Any:
    """A sequence such as `nn.ParameterList` as a list. Anything else is left for `require_tensors` to refuse."""
    if type(values) is list or type(values) is tuple or isinstance(values, (str, torch.Tensor)):
        return values
    return list(values) if isinstance(values, (Sequence, torch.nn.ParameterList)) else values


def listed_indices(indices: Any) -> Any:
    """The columns of a `[rows, tables]` tensor, or the items of a sequence."""
    if type(indices) is list or not isinstance(indices, (torch.Tensor, TensorMeta)):
        return listed_tensors(indices)
    if indices.ndim != 2:
        raise TypeError(f"indices must be a list of tensors or one 2-D tensor, not a {indices.ndim}-D tensor")
    if isinstance(indices, torch.Tensor):
        return indices.unbind(1)
    return [TensorMeta(indices.shape[:1], indices.dtype)] * indices.shape[1]


def _pooled_rows(tables: Sequence[Shaped], indices: Sequence[Shaped], offsets: Sequence[Shaped]) -> list[int]:
    require_tensors("offsets", offsets)
    if len(offsets) != len(tables):
        raise ValueError(f"offsets must hold a tensor for each of the {len(tables)} tables, but holds {len(offsets)}")
    each = enumerate(zip(tables, indices, offsets, strict=True))
    return [count_bags(*bags, (f"tables[{at}]", f"indices[{at}]", f"offsets[{at}]")) for at, bags in each]


def gather_cat(
    tables: Sequence[Shaped],
    indices: Sequence[Shaped] | Shaped,
    *,
    offsets: Sequence[Shaped] | None = None,
    reduce: str = "sum",
    sparse: bool = False,
) -> TensorMeta:
    require_reduce(reduce)
    return _gather_cat(listed_tensors(tables), listed_indices(indices), listed_tensors(offsets))


def _gather_cat(tables: Sequence[Shaped], indices: Sequence[Shaped], offsets: Sequence[Shaped] | None) -> TensorMeta:
    require_tensors("tables", tables)
    require_tensors("indices", indices)
    require(
        len(tables) == len(indices) > 0,
        ValueError,
        lambda: f"tables and indices must pair up and not be empty, but hold {len(tables)} and {len(indices)} tensors",
    )
    for position, table in enumerate(tables):
        if table.ndim != 2:
            require_rank(f"tables[{position}]", table, 2)
    require_vectors("indices", indices, of_indices=True)
    lengths = [index.shape[0] for index in indices] if offsets is None else _pooled_rows(tables, indices, offsets)

    def mismatch() -> str:
        if offsets is not None:
            return f"offsets must give every table as many bags, but give {lengths}"
        return f"indices must have one length, but have {lengths}"

    rows = lengths[0]
    for length in lengths[1:]:
        rows = merge(rows, length, ValueError, mismatch)
    return TensorMeta((rows, total([table.shape[1] for table in tables])), promoted_dtype(tables))
