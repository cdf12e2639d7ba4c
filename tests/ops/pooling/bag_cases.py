"""Bags for the tests, and a loop over them in float64 as the oracle.

Most tests use float32 rows of WIDTH, so that they share their compiled kernels.
"""

import torch

from tkernels.ops.pooling.bag_kernel import PIECE
from tkernels.ops.pooling.random_bags import offsets_of

REDUCTIONS = ["sum", "mean", "max"]
ROWS, WIDTH = 23, 8
SHORT = [3, 0, 1, 5, 0, 2]
LONG = [2, PIECE - 1, 0, PIECE, 1, PIECE + 1, 3 * PIECE + 7]


def drawn(lengths, device="cpu", *, width=WIDTH, dtype=torch.float32, margin=0, seed=0):
    """A table of distinct whole numbers, an index and offsets. `margin` indices at each end are in no bag, and bad."""
    generator = torch.Generator().manual_seed(seed)
    table = (torch.randperm(ROWS * width, generator=generator) - ROWS * width // 2).view(ROWS, width).to(dtype)
    index = torch.randint(ROWS, (sum(lengths),), generator=generator)
    index = torch.cat([torch.full((margin,), -7), index, torch.full((margin,), 10**6)])
    return (
        table.to(device),
        index.to(device),
        (offsets_of(torch.tensor(lengths, dtype=torch.int64)) + margin).to(device),
    )


def by_loop(table, index, offsets, reduce="sum", *, weights=None):
    """On the CPU: CUDA divides by a number through its reciprocal, which rounds twice."""
    wide, index, pooled = table.cpu().double(), index.cpu(), []
    for start, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
        rows = wide[index[start:stop].long()]
        if weights is not None:
            rows = rows * weights[start:stop, None].cpu().double()
        is_sum = reduce == "sum" or start == stop
        pooled.append(rows.sum(0) if is_sum else rows.mean(0) if reduce == "mean" else rows.max(0).values)
    return (torch.stack(pooled) if pooled else wide[:0]).to(table.dtype).to(table.device)


def cat_by_loop(tables, indices, *, offsets, reduce="sum"):
    return torch.cat([by_loop(*bags, reduce) for bags in zip(tables, indices, offsets, strict=True)], 1)


def joined_to_graphs(result, *leaves):
    weights = (torch.arange(result.numel(), device=result.device) % 7 - 2).view(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, leaves, weights)
