"""For each op that torch lacks, the fastest composition of torch ops that we know to give the same result."""

from collections.abc import Sequence

import torch

Tensor = torch.Tensor


def gather_nd(input: Tensor, index: Tensor) -> Tensor:
    return input[index.unbind(-1)]


def pooled_gather_cat(tables: Sequence[Tensor], indices: Sequence[Tensor], offsets: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(map(gather_reduce, tables, indices, offsets)), dim=1)


def gather_cat(tables: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    return torch.cat([table.index_select(0, index) for table, index in zip(tables, indices, strict=True)], dim=1)


def sparse_embeddings(tables: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    pairs = zip(tables, indices, strict=True)
    return torch.cat([torch.nn.functional.embedding(index, table, sparse=True) for table, index in pairs], dim=1)


def gather_reduce(input: Tensor, index: Tensor, offsets: Tensor, reduce: str = "sum") -> Tensor:
    return torch.nn.functional.embedding_bag(index, input, offsets, mode=reduce, include_last_offset=True)


def gather_backward(grad: Tensor, index: Tensor, rows: int) -> Tensor:
    """Sums in float32 and in a fixed order. On a GPU `embedding`'s own backward does that, by sorting."""
    if grad.is_cuda:
        summed: Tensor = torch.ops.aten.embedding_dense_backward(grad, index, rows, -1, False)
        return summed
    return torch.zeros(rows, grad.shape[1]).index_add_(0, index, grad.float()).to(grad.dtype)


def bucketize_columns(input: Tensor, boundaries: Sequence[Tensor]) -> Tensor:
    # Two transposes beat a strided copy of each column and a stack.
    columns = input.t().contiguous()
    buckets = torch.empty_like(columns, dtype=torch.int64)
    for column, edges, out in zip(columns, boundaries, buckets, strict=True):
        torch.bucketize(column, edges, out=out)
    return buckets.t().contiguous()


def _numbered(ids: Tensor, first: Tensor, positions: Tensor, found: int | None) -> tuple[Tensor, Tensor]:
    ranks = (first == positions).cumsum(0).sub_(1)
    codes = ranks.index_select(0, first)
    uniques = ids.new_empty(int(ranks[-1]) + 1 if found is None else found).scatter_(0, codes, ids)
    return codes.to(ids.dtype), uniques


def factorize(ids: Tensor) -> tuple[Tensor, Tensor]:
    ordered, inverse = torch.unique(ids, return_inverse=True)
    positions = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    first = positions.new_full((len(ordered),), len(ids)).scatter_reduce_(0, inverse, positions, "amin")
    return _numbered(ids, first.index_select(0, inverse), positions, len(ordered))


def _factorize_in(buffer: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    positions = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    first = buffer.scatter_reduce_(0, ids, positions, "amin", include_self=False).index_select(0, ids)
    buffer.index_fill_(0, ids, -1)
    return _numbered(ids, first, positions, None)


def reindex(
    x: Tensor, neighbors: Tensor | Sequence[Tensor], count: Tensor, *buffers: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Given buffers, it uses them too, and needs no sort."""
    ids = torch.cat([x, neighbors] if isinstance(neighbors, Tensor) else [x, *neighbors])
    codes, nodes = _factorize_in(buffers[-1], ids) if buffers else factorize(ids)
    seeds, src = codes[: len(x)], codes[len(x) :]
    return src, seeds.repeat(len(count) // len(x)).repeat_interleave(count, output_size=len(src)), nodes
