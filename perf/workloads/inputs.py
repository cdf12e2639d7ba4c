"""Draws the arguments of the catalogue's workloads.

Each public function is a `Build`, or returns one. The numbers are the full sizes, and those that pass through `sized`
shrink on a small machine. The order of the draws decides the values, so changing it changes the workload.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import bfloat16, float16, float32, int32, int64

from tkernels.ops.pooling.random_bags import bags, multi_hot, whole_numbers
from tkernels.ops.random_inputs import Draw
from tkernels.ops.updates.sparse_update import random_update
from tkernels.perf.rivals import baselines
from tkernels.perf.workloads.cases import Build, Sizer

_LLAMA_VOCABULARY = 128_256
_PRODUCTS_NODES = 2_400_000


# Gathers


def table_rows(rows: int, width: int, dtype: torch.dtype, picks: int) -> Build:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        table = draw.values((sized(rows), width), dtype)
        return table, 0, draw.indices((sized(picks),), sized(rows))

    return build


def dlrm_table(draw: Draw, sized: Sizer) -> Sequence[Any]:
    rows = sized(10**7)
    table = draw.values((rows, 16), float32)
    return table, 0, draw.skewed_indices(sized(1_700_000), rows)


def llama_tokens(count: int) -> Build:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        vocabulary = sized(_LLAMA_VOCABULARY)
        tokens = draw.indices((sized(count),), vocabulary)
        return tokens, draw.values((vocabulary, 4096), bfloat16)

    return build


def logit_pick(draw: Draw, sized: Sizer) -> Sequence[Any]:
    tokens = sized(8192)
    logits = draw.values((tokens, _LLAMA_VOCABULARY), bfloat16)
    return logits, 1, draw.indices((tokens, 1), _LLAMA_VOCABULARY)


def column_select(draw: Draw, sized: Sizer) -> Sequence[Any]:
    table = draw.values((sized(4096), 5120), bfloat16)
    return table, 1, draw.indices((4096,), 5120)


def index_pairs(draw: Draw, sized: Sizer) -> Sequence[Any]:
    table = draw.values((64, sized(4096), 256), bfloat16)
    coordinates = [draw.indices((sized(2**18),), length) for length in table.shape[:2]]
    return table, torch.stack(coordinates, dim=1)


def embedding_tables(draw: Draw, sized: Sizer) -> Sequence[Any]:
    rows = sized(10**6)
    tables = [draw.values((rows, 32), float32) for _ in range(26)]
    return tables, [draw.indices((sized(2**16),), rows) for _ in tables]


# Pooling. The values are whole numbers, so that a sum is exact in any order.


def sage_aggregation(draw: Draw, sized: Sizer) -> Sequence[Any]:
    rows = sized(400_000)
    features = whole_numbers(draw, (rows, 256), bfloat16)
    return features, *bags(draw, sized(100_000), 10, rows), "mean"


def multi_hot_features(draw: Draw, sized: Sizer) -> Sequence[Any]:
    return multi_hot(draw, 26, (sized(10**6), 32), sized(16_384), 40)


def embedding_gradient(width: int) -> Build:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        count = sized(1_700_000)
        rows = sized(10**6)
        grad = whole_numbers(draw, (count, width), bfloat16)
        return grad, draw.skewed_indices(count, rows), rows

    return build


def optimizer_step(*, is_adam: bool) -> Build:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        return random_update(draw, tables=26, shape=(sized(10**6), 32), picks=sized(2**16), is_adam=is_adam)

    return build


# Concats


def pieces(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, *, dim: int, shrinking_dim: int = 0) -> Build:
    """Contiguous tensors to join along `dim`."""

    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        tensors = []
        for full_shape in shapes:
            shape = list(full_shape)
            shape[shrinking_dim] = sized(shape[shrinking_dim])
            tensors.append(draw.values(shape, dtype))
        return tensors, dim

    return build


def kv_append(draw: Draw, sized: Sizer) -> Sequence[Any]:
    cache = draw.values((16, 8, sized(4096), 128), bfloat16)
    new_token = draw.values((16, 8, 1, 128), bfloat16)
    return [cache, new_token], 2


def mla_keys(draw: Draw, sized: Sizer) -> Sequence[Any]:
    shared_by_heads = draw.values((sized(8192), 1, 64), bfloat16).expand(-1, 128, -1)
    per_head = draw.values((sized(8192), 128, 128), bfloat16)
    return [per_head, shared_by_heads], -1


def rope_halves(draw: Draw, sized: Sizer) -> Sequence[Any]:
    first, second = draw.values((8, 32, sized(4096), 128), bfloat16).chunk(2, -1)
    return [second, first], -1


def densenet(draw: Draw, sized: Sizer) -> Sequence[Any]:
    channels_last = [draw.values((sized(2048), 7, 7, channels), float16) for channels in [512] + [32] * 15]
    return [features.permute(0, 3, 1, 2) for features in channels_last], 1


def mixed_dtypes(draw: Draw, sized: Sizer) -> Sequence[Any]:
    return [draw.values((sized(2**20), 64), dtype) for dtype in (float32, bfloat16)], 1


# Searches


def bins(boundaries: int) -> Build:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        values = draw.values((sized(2**24),), float32)
        return values, draw.ascending((boundaries,), float32)

    return build


def click_features(draw: Draw, sized: Sizer) -> Sequence[Any]:
    features = draw.values((sized(2**20), 13), float32)
    return features, [draw.ascending((4 + 5 * column,), float32) for column in range(13)]


def nerf_resampling(draw: Draw, sized: Sizer) -> Sequence[Any]:
    rays = sized(2**16)
    return draw.ascending((rays, 64), float32), draw.values((rays, 128), float32)


def large_table(draw: Draw, sized: Sizer) -> Sequence[Any]:
    return draw.ascending((sized(10**8),), int64), draw.values((sized(2**24),), int64)


# Reindexing


def three_hops(draw: Draw, sized: Sizer) -> Sequence[Any]:
    """The arguments of three calls of `reindex`. The nodes that each hop finds are the seeds of the next."""
    graph_nodes = sized(_PRODUCTS_NODES)
    nodes = draw.indices((sized(1024),), graph_nodes).unique()
    hops = []
    for fanout in (15, 10, 5):
        neighbors = draw.indices((len(nodes) * fanout,), graph_nodes)
        hops.append((nodes, neighbors, _equal_counts(draw, len(nodes), fanout)))
        _, _, nodes = baselines.reindex(*hops[-1])
    return hops


def large_batch(ids_below: int, *, with_buffers: bool = False) -> Build:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        seeds = sized(100_000)
        nodes = sized(ids_below)
        args = [draw.indices((seeds,), nodes), draw.indices((seeds * 25,), nodes), _equal_counts(draw, seeds, 25)]
        if with_buffers:
            args += [torch.full((nodes,), -1, dtype=int32, device=draw.device) for _ in range(2)]
        return tuple(args)

    return build


def three_edge_types(draw: Draw, sized: Sizer) -> Sequence[Any]:
    """The first seed is a hub. It has a third of the edges, and is also the neighbour on a tenth of them."""
    seeds = sized(10_000)
    nodes = sized(_PRODUCTS_NODES)
    count = _equal_counts(draw, seeds, 10)
    count[0] += 5 * seeds

    x = draw.indices((seeds,), nodes, int32)
    neighbors = [draw.indices((15 * seeds,), nodes, int32) for _ in range(3)]
    with_hub = [torch.where(draw.indices(ids.shape, 10) == 0, x[0], ids) for ids in neighbors]
    return x, with_hub, count.repeat(3)


def _equal_counts(draw: Draw, seeds: int, fanout: int) -> torch.Tensor:
    return torch.full((seeds,), fanout, dtype=int32, device=draw.device)
