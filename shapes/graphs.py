"""The shape rules of the ops that renumber ids: `reindex`, `reindex_padded` and `factorize`.

The number of distinct ids depends on the data, so the length of a result that lists them is `UNKNOWN`.
"""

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

# The most ids that one call can take, because their positions are stored in 32 bits.
MAX_IDS = 2**31 - 2

# One vector, or a list with a vector for each edge type.
PerEdgeType = Shaped | Sequence[Shaped]


def reindex(
    x: Shaped,
    neighbors: PerEdgeType,
    count: PerEdgeType,
    *,
    value_buffer: Shaped | None = None,
    index_buffer: Shaped | None = None,
) -> tuple[TensorMeta, TensorMeta, TensorMeta]:
    """The shape rule of `tkernels.reindex`."""
    check_buffers(value_buffer, index_buffer)
    src, dst, _padded_nodes, _node_count = reindex_padded(x, neighbors, count)
    nodes = TensorMeta((UNKNOWN,), x.dtype)
    return src, dst, nodes


def reindex_padded(
    x: Shaped, neighbors: PerEdgeType, count: PerEdgeType
) -> tuple[TensorMeta, TensorMeta, TensorMeta, TensorMeta]:
    """The shape rule of `tkernels.reindex_padded`."""
    require_index("x", x)
    require_rank("x", x, 1)
    neighbor_lists = _index_vectors("neighbors", neighbors)
    for ids in neighbor_lists:
        if ids.dtype != x.dtype:
            raise TypeError(f"neighbors must have the dtype of x, {x.dtype}, not {ids.dtype}")
    seeds = x.shape[0]
    _check_count_lengths(seeds, _index_vectors("count", count), len(neighbor_lists))

    # There is room for the case in which all the seeds and neighbours are distinct.
    edges = total([ids.shape[0] for ids in neighbor_lists])
    capacity = total([seeds, edges])
    _require_within_limit(capacity)

    src = dst = TensorMeta((edges,), x.dtype)
    padded_nodes = TensorMeta((capacity,), x.dtype)
    node_count = TensorMeta((), x.dtype)
    return src, dst, padded_nodes, node_count


def factorize(ids: Shaped) -> tuple[TensorMeta, TensorMeta]:
    """The shape rule of `tkernels.factorize`."""
    require_index("ids", ids)
    _require_within_limit(product(ids.shape))
    codes = TensorMeta(ids.shape, ids.dtype)
    distinct_ids = TensorMeta((UNKNOWN,), ids.dtype)
    return codes, distinct_ids


def check_buffers(value_buffer: Shaped | None, index_buffer: Shaped | None) -> None:
    """The two buffers of `reindex` must both be absent, or both be int32 vectors of the same length."""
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


def _index_vectors(name: str, value: PerEdgeType) -> Sequence[Shaped]:
    """Check an argument that is one vector of indices or a list of them, and return it as a list."""
    vectors: Sequence[Any] = value if isinstance(value, (list, tuple)) else [value]
    if len(vectors) == 0:
        raise ValueError(f"{name} must hold at least one edge type")
    if len(vectors) == 1:  # The messages then say `name` and not `name[0]`.
        require_index(name, vectors[0])
        require_rank(name, vectors[0], 1)
    else:
        require_tensors(name, vectors)
        require_vectors(name, vectors, of_indices=True)
    return vectors


def _check_count_lengths(seeds: int, counts: Sequence[Shaped], neighbor_lists: int) -> None:
    """`count` needs an entry for each seed and edge type. It has a vector for each type, or one for all of them."""
    lengths = [count.shape[0] for count in counts]

    def mismatch() -> str:
        return f"count must have one entry for each of the {seeds} seeds in x and each edge type, but has {lengths}"

    if len(counts) > 1:
        if neighbor_lists not in (1, len(counts)):
            raise ValueError(f"neighbors has {neighbor_lists} edge types, but count has {len(counts)}")
        for length in lengths:
            seeds = merge(seeds, length, ValueError, mismatch)
        return

    length = lengths[0]
    if is_unknown(seeds) or is_unknown(length):
        return
    if neighbor_lists > 1:
        require(length == neighbor_lists * seeds, ValueError, mismatch)
        return

    # Neither argument says how many edge types there are, so any positive multiple of `seeds` is accepted. Symbolic
    # lengths pass for now, and are checked when the op runs on real tensors.
    if is_certain(length != seeds):
        is_one_empty = is_certain(seeds == 0) or is_certain(length == 0)
        if is_one_empty or is_certain(length % seeds != 0):
            raise ValueError(mismatch())


def _require_within_limit(ids: int) -> None:
    if is_certain(ids > MAX_IDS):
        raise ValueError(f"one call takes at most 2^31 - 2 ids, not {ids}")
