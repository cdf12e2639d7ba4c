"""Sorting a list of edges into compressed sparse columns (CSC), where column v holds the in-edges of node v."""

import torch
from torch import Tensor

from tkernels.core.dispatch import Routes
from tkernels.core.private.torch_internals import is_traced
from tkernels.ops.sampling.indexing import csc_on_cpu as cpu


def narrowest_index(count: int) -> torch.dtype:
    """The dtype in which a graph stores numbers below `count`."""
    return torch.int32 if count <= 2**31 else torch.int64


def sort_into_columns(
    source: Tensor, target: Tensor, num_sources: int, num_targets: int, time: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`(colptr, row, edge_ids)` of the edges in order of target, then of time, then of their own number.

    Args:
        source: int32 or int64, with any stride, and known to lie in `[0, num_sources)`.
        target: The same, in `[0, num_targets)`.
        time: int64, one for each edge, or None.

    Returns:
        `colptr` in int64; `row`, which is `source[edge_ids]`, in `narrowest_index(num_sources)`; and `edge_ids` in
        `narrowest_index(len(source))`.
    """
    args = (source, target, num_targets, time, narrowest_index(num_sources), narrowest_index(len(source)))
    columns: tuple[Tensor, Tensor, Tensor] = _by_sorting(*args) if is_traced() else _ROUTES.without_kernels(args)
    return columns


def _by_sorting(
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


_ROUTES = Routes(name="Graph", reference=_by_sorting, cpu=cpu.sort_into_columns)
