"""The usual embedding tables on a CPU: one compiled pass checks their bags and pools each straight into its place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.cpu.loading import loops
from tkernels.cpu.vectors import ONE_THREAD_BYTES, is_plain_matrix, vector, words_of

# The loop is compiled for each of these, with a bag's sums in registers.
_WIDTHS = (16, 32, 64, 128)
_FLOAT32, _INT64 = torch.float32, torch.int64


def _is_usual(table: Tensor, index: Tensor, offsets: Tensor) -> bool:
    return (
        is_plain_matrix(table, _FLOAT32)
        and (width := table.shape[1]) in _WIDTHS
        and type(index) is type(offsets) is Tensor
        and index.dtype is offsets.dtype is _INT64
        and index.ndim == offsets.ndim == 1
        and index.is_cpu
        and offsets.is_cpu
        and (index.numel() * width * 4 <= ONE_THREAD_BYTES or torch.get_num_threads() == 1)
    )


def pooled(
    tables: Sequence[Tensor], indices: Sequence[Tensor], offsets: Sequence[Tensor], reduce: str
) -> Tensor | None:
    """The tables' pooled rows side by side. None for any other call, and for a wrong one."""
    if reduce not in ("sum", "mean") or not all(map(_is_usual, tables, indices, offsets)):
        return None
    widths = [table.shape[1] for table in tables]
    pitch, is_mean = sum(widths), reduce == "mean"
    out = tables[0].new_empty((offsets[0].numel() - 1, pitch))
    pool, target, column = loops("pooling", "bags").pool, words_of(out, 4), 0
    for table, index, bounds, width in zip(tables, indices, offsets, widths, strict=True):
        if not pool(target, column, pitch, is_mean, words_of(table, 4), width, vector(index), vector(bounds)):
            return None
        column += width
    return out
