"""Pairs each of our functions with its baseline, which is the way to compute the same result in eager torch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import tkernels as tk
from tkernels.bridge.op import Op
from tkernels.ops.pooling.gather_backward import gather_backward
from tkernels.ops.updates.sparse_update import sparse_update
from tkernels.perf.rivals import baselines


class Pairing(NamedTuple):
    # The name of the op that serves our function.
    op: str
    # It takes the same arguments as our function.
    baseline: Callable[..., Any]


def pooled_gather_cat(tables: Sequence[torch.Tensor], indices: Sequence[torch.Tensor], offsets: Any) -> torch.Tensor:
    """`gather_cat` with `offsets` as a positional argument, because a case has no keyword arguments."""
    return tk.gather_cat(tables, indices, offsets=offsets)


PAIRINGS: dict[Callable[..., Any], Pairing] = {
    tk.index_select: Pairing("index_select", torch.index_select),
    tk.embedding: Pairing("index_select", torch.nn.functional.embedding),
    tk.gather: Pairing("gather", torch.gather),
    tk.gather_nd: Pairing("gather_nd", baselines.gather_nd),
    tk.gather_cat: Pairing("gather_cat", baselines.gather_cat),
    tk.gather_reduce: Pairing("gather_reduce", baselines.gather_reduce),
    tk.embedding_bag: Pairing("embedding_bag", torch.nn.functional.embedding_bag),
    pooled_gather_cat: Pairing("pooled_gather_cat", baselines.pooled_gather_cat),
    gather_backward: Pairing("gather_backward", baselines.gather_backward),
    sparse_update: Pairing("sparse_update", baselines.sparse_update),
    tk.cat: Pairing("cat", torch.cat),
    tk.stack: Pairing("cat", torch.stack),
    tk.bucketize: Pairing("bucketize", torch.bucketize),
    tk.searchsorted: Pairing("searchsorted", torch.searchsorted),
    tk.bucketize_columns: Pairing("bucketize_columns", baselines.bucketize_columns),
    tk.factorize: Pairing("factorize", baselines.factorize),
    tk.reindex: Pairing("reindex", baselines.reindex),
}


def baseline_of(op: Op) -> Callable[..., Any]:
    """Return the baseline of the first function that the op serves, or else the op's reference."""
    for pairing in PAIRINGS.values():
        if pairing.op == op.name:
            return pairing.baseline
    return op.reference
