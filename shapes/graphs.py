"""Rules of the ops that renumber ids."""

from collections.abc import Sequence
from typing import Any

import torch

from tkernels.shapes.sizes import (
    UNKNOWN,
    is_unknown,
    merge,
    product,
    require,
    require_index,
    require_rank,
    require_tensor,
    require_tensors,
    require_vectors,
    total,
)
from tkernels.shapes.symbolic import is_certain
from tkernels.shapes.tensor_meta import Shaped, TensorMeta

# Positions are stored in 32 bits.
MAX_IDS = 2**31 - 2

PerEdgeType = Shaped | Sequence[Shaped]


def _require_within_limit(ids: int) -> None:
    if is_certain(ids > MAX_IDS):
        raise ValueError(f"one call takes at most 2^31 - 2 ids, not {ids}")


def _vectors(name: str, value: PerEdgeType) -> Sequence[Shaped]:
    vectors: Sequence[Any] = value if isinstance(value, (list, tuple)) else [value]
    if len(vectors) == 0:
        raise ValueError(f"{name} must hold at least one edge type")
    if len(vectors) == 1:
        require_index(name, vectors[0])
        require_rank(name, vectors[0], 1)
    else:
        require_tensors(name, vectors)
        require_vectors(name, vectors, of_indices=True)
    return vectors


def _check_count_lengths(seeds: int, counts: Sequence[Shaped], neighbor_lists: int) -> None:
    lengths = [count.shape[0] for count in counts]

    def mismatch() -> str:
        return f"count must have one entry for each of the {seeds} seeds in x and each edge type, but has {lengths}"

    if len(counts) > 1:
        require(
            neighbor_lists in (1, len(counts)),
            ValueError,
            lambda: f"neighbors has {neighbor_lists} edge types, but count has {len(counts)}",
        )
        for length in lengths:
            seeds = merge(seeds, length, ValueError, mismatch)
    elif not is_unknown(seeds) and not is_unknown(lengths[0]):
        if neighbor_lists > 1:
            require(lengths[0] == neighbor_lists * seeds, ValueError, mismatch)
        elif is_certain(lengths[0] != seeds):  # Symbolic lengths are checked when they become real.
            is_empty = is_certain(seeds == 0) or is_certain(lengths[0] == 0)
            if is_empty or is_certain(lengths[0] % seeds != 0):
                raise ValueError(mismatch())


def check_buffers(value_buffer: Shaped | None, index_buffer: Shaped | None) -> None:
    if value_buffer is None and index_buffer is None:
        return
    if value_buffer is None or index_buffer is None:
        raise ValueError("value_buffer and index_buffer must be given together")
    for name, buffer in (("value_buffer", value_buffer), ("index_buffer", index_buffer)):
        require_tensor(name, buffer)
        if buffer.dtype != torch.int32:
            raise TypeError(f"{name} must be int32, not {buffer.dtype}")
        require_rank(name, buffer, 1)
    lengths = value_buffer.shape[0], index_buffer.shape[0]
    merge(*lengths, ValueError, lambda: f"value_buffer and index_buffer must have one length, but have {lengths}")


def reindex_padded(
    x: Shaped, neighbors: PerEdgeType, count: PerEdgeType
) -> tuple[TensorMeta, TensorMeta, TensorMeta, TensorMeta]:
    require_index("x", x)
    require_rank("x", x, 1)
    neighbor_lists = _vectors("neighbors", neighbors)
    for ids in neighbor_lists:
        if ids.dtype != x.dtype:
            raise TypeError(f"neighbors must have the dtype of x, {x.dtype}, not {ids.dtype}")
    _check_count_lengths(x.shape[0], _vectors("count", count), len(neighbor_lists))
    edges = total([ids.shape[0] for ids in neighbor_lists])
    _require_within_limit(capacity := total([x.shape[0], edges]))
    per_edge = TensorMeta((edges,), x.dtype)
    return per_edge, per_edge, TensorMeta((capacity,), x.dtype), TensorMeta((), x.dtype)


def reindex(
    x: Shaped,
    neighbors: PerEdgeType,
    count: PerEdgeType,
    *,
    value_buffer: Shaped | None = None,
    index_buffer: Shaped | None = None,
) -> tuple[TensorMeta, TensorMeta, TensorMeta]:
    check_buffers(value_buffer, index_buffer)
    src, dst, _, _ = reindex_padded(x, neighbors, count)
    return src, dst, TensorMeta((UNKNOWN,), x.dtype)


def factorize(ids: Shaped) -> tuple[TensorMeta, TensorMeta]:
    require_index("ids", ids)
    _require_within_limit(product(ids.shape))
    return TensorMeta(ids.shape, ids.dtype), TensorMeta((UNKNOWN,), ids.dtype)
