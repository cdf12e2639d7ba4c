"""The baselines of the ops that torch lacks.

Each is the fastest composition of torch ops that we know to give the same result as the op of the same name.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad

from tkernels.core.private.torch_internals import sparse_adam
from tkernels.ops.updates.update import Update


def gather_nd(input: Tensor, index: Tensor, batch_dims: int = 0) -> Tensor:
    if not batch_dims:
        return input[index.unbind(-1)]
    sizes = input.shape[:batch_dims]
    batches = [
        torch.arange(size, device=index.device).view(-1, *[1] * (index.ndim - 2 - dim))
        for dim, size in enumerate(sizes)
    ]
    return input[(*batches, *index.unbind(-1))]


def pooled_gather_cat(
    tables: Sequence[Tensor], indices: Sequence[Tensor], offsets: Sequence[Tensor], reduce: str = "sum"
) -> Tensor:
    return torch.cat([gather_reduce(*lookup, reduce) for lookup in zip(tables, indices, offsets, strict=True)], dim=1)


def gather_cat(
    tables: Sequence[Tensor],
    indices: Sequence[Tensor],
    *,
    offsets: Sequence[Tensor] | None = None,
    reduce: str = "sum",
    padding_idx: None = None,
    sparse: bool = False,
) -> Tensor:
    if offsets is not None:
        return pooled_gather_cat(tables, indices, offsets, reduce)
    return torch.cat([table.index_select(0, index) for table, index in zip(tables, indices, strict=True)], dim=1)


def sparse_embeddings(tables: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    pairs = zip(tables, indices, strict=True)
    return torch.cat([torch.nn.functional.embedding(index, table, sparse=True) for table, index in pairs], dim=1)


def gather_reduce(
    input: Tensor, index: Tensor, offsets: Tensor, reduce: str = "sum", *, weights: Tensor | None = None
) -> Tensor:
    if reduce == "min":  # `embedding_bag` has only a maximum.
        return -gather_reduce(-input, index, offsets, "max")
    return torch.nn.functional.embedding_bag(
        index, input, offsets, mode=reduce, per_sample_weights=weights, include_last_offset=True
    )


def gather_backward(
    grad: Tensor, index: Tensor, rows: int, sources: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """Sum in float32 and in a fixed order, as our op does. On a GPU, `embedding`'s backward does that by sorting."""
    grad = grad if sources is None else grad.index_select(0, sources)
    grad = grad if weights is None else grad * weights[:, None]
    if grad.is_cuda:
        summed: Tensor = torch.ops.aten.embedding_dense_backward(grad, index, rows, -1, False)
        return summed
    return torch.zeros(rows, grad.shape[1]).index_add_(0, index, grad.float()).to(grad.dtype)


def sparse_update(*args: Any) -> None:
    """What torch's optimizers do with these gradients. Their counts of steps are chosen to leave the rates alone."""
    update = Update(*args)
    for at, table in enumerate(update.tables):
        grad = torch.sparse_coo_tensor(update.indices[at], update.values[at], table.shape, check_invariants=False)
        options: dict[str, Any] = {"lr": update.rates[at], "eps": update.eps, "maximize": update.maximize}
        squares = [update.squares[at]]
        if update.means:
            beta1, beta2 = update.betas
            sparse_adam([table], [grad], [update.means[at]], squares, [2**40], beta1=beta1, beta2=beta2, **options)
        else:
            steps = [torch.zeros((), device="cpu")]
            adagrad([table], [grad], squares, steps, has_sparse_grad=True, weight_decay=0, lr_decay=0, **options)


def bucketize_columns(
    input: Tensor, boundaries: Sequence[Tensor], *, out_int32: bool = False, right: bool = False
) -> Tensor:
    # Two transposes are faster than copying each column out and stacking the results.
    columns = input.t().contiguous()
    buckets = torch.empty_like(columns, dtype=torch.int32 if out_int32 else torch.int64)
    for column, edges, out in zip(columns, boundaries, buckets, strict=True):
        torch.bucketize(column, edges, out_int32=out_int32, right=right, out=out)
    return buckets.t().contiguous()


def factorize(ids: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.unique` numbers the ids in sorted order, so they are numbered again by their first appearance."""
    ordered, inverse = torch.unique(ids, return_inverse=True)
    positions = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    first = positions.new_full((len(ordered),), len(ids)).scatter_reduce_(0, inverse, positions, "amin")
    return _number_by_first_appearance(ids, first.index_select(0, inverse), positions, unique_count=len(ordered))


def reindex(
    x: Tensor, neighbors: Tensor | Sequence[Tensor], count: Tensor, *buffers: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """If our side is given buffers with a place for every id, the baseline uses one too, and then needs no sort."""
    ids = torch.cat([x, neighbors] if isinstance(neighbors, Tensor) else [x, *neighbors])
    codes, nodes = _factorize_with_buffer(ids, buffers[-1]) if buffers else factorize(ids)
    seeds = codes[: len(x)]
    src = codes[len(x) :]
    edge_types = len(count) // len(x)
    dst = seeds.repeat(edge_types).repeat_interleave(count, output_size=len(src))
    return src, dst, nodes


def _factorize_with_buffer(ids: Tensor, buffer: Tensor) -> tuple[Tensor, Tensor]:
    positions = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    first = buffer.scatter_reduce_(0, ids, positions, "amin", include_self=False).index_select(0, ids)
    buffer.index_fill_(0, ids.long(), -1)  # Leave the buffer as it was found.
    return _number_by_first_appearance(ids, first, positions)


def _number_by_first_appearance(
    ids: Tensor, first: Tensor, positions: Tensor, unique_count: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return each id's number, and the unique ids. `first` is the position where each id first appears."""
    ranks = (first == positions).cumsum(0).sub_(1)
    codes = ranks.index_select(0, first)
    if unique_count is None:
        unique_count = int(ranks[-1]) + 1  # This waits for the GPU.
    uniques = ids.new_empty(unique_count).scatter_(0, codes, ids)
    return codes.to(ids.dtype), uniques
