"""`gather_cat` and its sparse gradients on a CPU. This allocates the outputs and calls the loops in `loops/`.

The arguments have already passed their shape rule. Each function returns None for a call that the loops do not take,
and also for a bad index or offset: the caller's other way then raises the error.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tkernels.core.keys import dtype_name
from tkernels.cpu.loading import load, loops
from tkernels.cpu.threads import LoopResult, share
from tkernels.cpu.vectors import Vector, keep_heap_for, new_output, numbers, packed_matrices, packed_vectors, rows_of
from tkernels.language.addressing import ceil_div
from tkernels.ops.pooling.offsets import count_bags
from tkernels.ops.pooling.saved_lookups import Lookups, Offsets, Paddings

Tensors = Sequence[Tensor]

# Moving this much is worth handing to another CPU thread.
_BYTES_WORTH_A_THREAD = 2**16
_WORD = torch.float32
_CPU = torch.device("cpu")


def copied(tables: Tensors, indices: Tensors) -> Tensor | None:
    """The result for one-hot tables of any one dtype. Their bits are moved in words, so a row must consist of those."""
    dtype = tables[0].dtype
    widths = [table.shape[1] for table in tables]
    if dtype.is_complex or tables[0].is_quantized or any(width * dtype.itemsize % _WORD.itemsize for width in widths):
        return None
    words = [width * dtype.itemsize // _WORD.itemsize for width in widths]
    return _pool(tables, indices, [None] * len(tables), None, widths=words, dtype=_WORD, is_mean=False)


def pooled(tables: Tensors, indices: Tensors, offsets: Offsets, reduce: str, paddings: Paddings) -> Tensor | None:
    """The result of `pooled_gather_cat`."""
    dtype = tables[0].dtype
    if reduce == "max" or _like(dtype) is None:
        return None
    widths = [table.shape[1] for table in tables]
    return _pool(tables, indices, offsets, paddings, widths=widths, dtype=dtype, is_mean=reduce == "mean")


def _pool(
    tables: Tensors,
    indices: Tensors,
    offsets: Offsets,
    paddings: Paddings,
    *,
    widths: Sequence[int],
    dtype: torch.dtype,
    is_mean: bool,
) -> Tensor | None:
    """The loop takes the tables for matrices of `dtype`, with these `widths`."""
    first = tables[0]
    if 0 in widths or any(table.dtype is not first.dtype for table in tables):
        return None
    packed_tables, lookups = packed_matrices(tables), _lookups(indices, offsets, paddings, widths)
    if packed_tables is None or lookups is None:
        return None

    bags = count_bags(indices[0], offsets[0])
    if not bags:
        return None
    out = new_output(first, (bags, sum(widths) * dtype.itemsize // first.itemsize))
    grain = _grain(bags, indices, widths, dtype)
    is_done = share(_pool_loop(dtype), bags, grain, rows_of(out), packed_tables, lookups, is_mean, _like(dtype))
    return out if is_done else None


def spread(grad: Tensor, saved: Lookups) -> tuple[list[Tensor], list[Tensor]] | None:
    """The indices, of shape `[1, picks]`, and the values of each table's sparse gradient. Unwanted ones are empty."""
    indices, offsets, reduce, paddings = saved.indices, saved.offsets, saved.reduce, saved.paddings
    widths = [shape[1] for shape in saved.shapes]
    bags = grad.shape[0]
    if reduce == "max" or _like(grad.dtype) is None or not bags or 0 in widths:
        return None
    lookups = _lookups(indices, offsets, paddings, widths)
    counts = numbers("q", [0] * len(widths))
    if lookups is None or not loops("pooling", "bags").count_picks(counts, lookups, bags):
        return None

    rows, values = [], []
    dtype = grad.dtype
    keep_heap_for(grad.nbytes + sum(map(operator.mul, counts[-1], widths)) * dtype.itemsize)
    for count, width, is_wanted in zip(counts[-1], widths, saved.are_wanted, strict=True):
        length = count if is_wanted else 0
        rows.append(torch.empty(1, length, dtype=torch.int64, device=_CPU))
        values.append(new_output(grad, (length, width)))

    if packed_matrices([grad]) is None:  # It may be expanded, or be autograd's zeros that have no memory.
        grad = new_output(indices[0], grad.shape, dtype).copy_(grad)
    outputs = (packed_vectors(rows), packed_matrices(values))
    grain = _grain(bags, indices, widths, grad.dtype)
    share(_spread_loop(dtype), bags, grain, rows_of(grad), outputs, lookups, reduce == "mean", _like(dtype))
    return rows, values


def _lookups(
    indices: Tensors, offsets: Offsets, paddings: Paddings, widths: Sequence[int]
) -> tuple[Vector, ...] | None:
    packed_indices, packed_offsets = packed_vectors(indices), packed_vectors(offsets)
    if packed_indices is None or packed_offsets is None:
        return None
    columns = numbers("q", [*accumulate(widths, initial=0)])
    return packed_indices, packed_offsets, numbers("q", paddings or [-1] * len(widths)), columns


def _grain(bags: int, indices: Tensors, widths: Sequence[int], dtype: torch.dtype) -> int:
    """The fewest bags that are worth a thread."""
    elements = sum([max(index.shape[0], bags) * width for index, width in zip(indices, widths, strict=True)])
    return ceil_div(_BYTES_WORTH_A_THREAD * bags, elements * dtype.itemsize)


@cache
def _like(dtype: torch.dtype) -> Any:
    """The value that stands for a dtype in the loops, or None if they cannot be compiled for it."""
    return loops("pooling", "bags").LIKE.get(dtype_name(dtype))


@cache
def _pool_loop(dtype: torch.dtype) -> Callable[..., LoopResult]:
    compiled: Callable[..., LoopResult] = load(partial(loops("pooling", "bags").compile_pool, _like(dtype)))
    return compiled


@cache
def _spread_loop(dtype: torch.dtype) -> Callable[..., LoopResult]:
    compiled: Callable[..., LoopResult] = load(partial(loops("pooling", "bags").compile_spread, _like(dtype)))
    return compiled
