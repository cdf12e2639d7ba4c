"""Sorting a list of edges into compressed sparse columns (CSC), where column v holds the in-edges of node v."""

import torch
from torch import Tensor

from tkernels.core.dispatch import Routes
from tkernels.core.private.torch_internals import is_traced
from tkernels.ops.sampling.indexing import csc_on_cpu


def narrowest_index(count: int) -> torch.dtype:
    """The dtype in which a graph stores numbers below `count`."""
    return torch.int32 if count <= 2**31 else torch.int64


def sort_into_columns(
    source: Tensor, target: Tensor, num_sources: int, num_targets: int, time: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the edges by target, then by time, and then by their own number.

    Args:
        source: int32 or int64, with any stride. The caller has checked that it lies in `[0, num_sources)`.
        target: Like `source`, in `[0, num_targets)`.
        time: int64, one for each edge, or None.

    Returns:
        `(colptr, row, edge_ids)`, where `row` is `source[edge_ids]`. `colptr` is int64, and the other two have the
        narrowest dtype that can hold them.
    """
    row_dtype = narrowest_index(num_sources)
    id_dtype = narrowest_index(len(source))
    args = (source, target, num_targets, time, row_dtype, id_dtype)
    columns: tuple[Tensor, Tensor, Tensor] = _sort_with_torch(*args) if is_traced() else _ROUTES.without_kernels(args)
    return columns


def _sort_with_torch(
    source: Tensor, target: Tensor, num_targets: int, time: Tensor | None, row_dtype: torch.dtype, id_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    if time is None:
        order = target.argsort(stable=True)
    else:
        order = time.argsort(stable=True)
        order = order[target[order].argsort(stable=True)]

    colptr = order.new_zeros(num_targets + 1)
    torch.cumsum(torch.bincount(target, minlength=num_targets), 0, out=colptr[1:])
    return colptr, source[order].to(row_dtype), order.to(id_dtype)


_ROUTES = Routes(name="Graph", reference=_sort_with_torch, cpu=csc_on_cpu.sort_into_columns)
