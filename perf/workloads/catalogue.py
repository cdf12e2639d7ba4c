"""The benchmark's workloads: shapes from real models, each with the speed-up over torch that is the goal on an H100."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import bfloat16, float16, float32, int32, int64

import tkernels as tk
from tkernels.ops.pooling.gather_backward import gather_backward
from tkernels.ops.pooling.random_bags import bags, multi_hot, whole_numbers
from tkernels.ops.random_inputs import Draw
from tkernels.perf.rivals import baselines
from tkernels.perf.workloads.cases import Sizer, Workload
from tkernels.perf.workloads.sampling_workloads import SAMPLING_WORKLOADS
from tkernels.perf.workloads.typed_sampling import TYPED_WORKLOAD

Build = Callable[[Draw, Sizer], Sequence[Any]]


def pooled_gather_cat(tables: Sequence[torch.Tensor], indices: Sequence[torch.Tensor], offsets: Any) -> torch.Tensor:
    return tk.gather_cat(tables, indices, offsets=offsets)


# For each public function: the op that serves it, and torch's way.
RIVALS: dict[Callable[..., Any], tuple[str, Callable[..., Any]]] = {
    tk.index_select: ("index_select", torch.index_select),
    tk.embedding: ("index_select", torch.nn.functional.embedding),
    tk.gather: ("gather", torch.gather),
    tk.gather_nd: ("gather_nd", baselines.gather_nd),
    tk.gather_cat: ("gather_cat", baselines.gather_cat),
    tk.gather_reduce: ("gather_reduce", baselines.gather_reduce),
    tk.embedding_bag: ("embedding_bag", torch.nn.functional.embedding_bag),
    pooled_gather_cat: ("pooled_gather_cat", baselines.pooled_gather_cat),
    gather_backward: ("gather_backward", baselines.gather_backward),
    tk.cat: ("cat", torch.cat),
    tk.stack: ("cat", torch.stack),
    tk.bucketize: ("bucketize", torch.bucketize),
    tk.searchsorted: ("searchsorted", torch.searchsorted),
    tk.bucketize_columns: ("bucketize_columns", baselines.bucketize_columns),
    tk.factorize: ("factorize", baselines.factorize),
    tk.reindex: ("reindex", baselines.reindex),
}


def workload(name: str, shapes: str, function: Callable[..., Any], build: Build, **fields: Any) -> Workload:
    op, baseline = RIVALS[function]
    return Workload(name, op, shapes, function, baseline, build, **fields)


def _rows(name: str, table: tuple[int, int], dtype: torch.dtype, picks: int, target: float) -> Workload:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        return draw.values((sized(table[0]), table[1]), dtype), 0, draw.indices((sized(picks),), sized(table[0]))

    shapes = f"{list(table)} {str(dtype).removeprefix('torch.')}, {picks:,} rows"
    return workload(name, shapes, tk.index_select, build, target=target, streams=table[1] * dtype.itemsize >= 256)


def _tokens(count: int) -> Build:
    return lambda draw, sized: (
        draw.indices((sized(count),), sized(128256)),
        draw.values((sized(128256), 4096), bfloat16),
    )


def _pieces(dtype: torch.dtype, dim: int, scaled_dim: int, *shapes: tuple[int, ...]) -> Build:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        scaled = [[sized(size) if at == scaled_dim else size for at, size in enumerate(shape)] for shape in shapes]
        return [draw.values(shape, dtype) for shape in scaled], dim

    return build


def _mla_keys(draw: Draw, sized: Sizer) -> Sequence[Any]:
    shared = draw.values((sized(8192), 1, 64), bfloat16).expand(-1, 128, -1)
    return [draw.values((sized(8192), 128, 128), bfloat16), shared], -1


def _rope_halves(draw: Draw, sized: Sizer) -> Sequence[Any]:
    first, second = draw.values((8, 32, sized(4096), 128), bfloat16).chunk(2, -1)
    return [second, first], -1


def _densenet(draw: Draw, sized: Sizer) -> Sequence[Any]:
    return [
        draw.values((sized(2048), 7, 7, channels), float16).permute(0, 3, 1, 2) for channels in [512] + [32] * 15
    ], 1


def _sage_aggregation(draw: Draw, sized: Sizer) -> Sequence[Any]:
    rows = sized(400_000)
    return whole_numbers(draw, (rows, 256), bfloat16), *bags(draw, sized(100_000), 10, rows), "mean"


def _repeatable(backward: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        return backward(*args)
    finally:
        torch.use_deterministic_algorithms(was_on)


def _embedding_backward(width: int) -> Workload:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        count, rows = sized(1_700_000), sized(10**6)
        return whole_numbers(draw, (count, width), bfloat16), draw.skewed_indices(count, rows), rows

    name, shapes = f"Embedding backward, width {width}", f"1.7M Zipf rows of {width} bfloat16 into 1M, deterministic"
    rivals = [partial(_repeatable, each) for each in (gather_backward, baselines.gather_backward)]
    return Workload(name, "gather_backward", shapes, rivals[0], rivals[1], build, target=1.5)


def _bins(boundaries: int) -> Build:
    return lambda draw, sized: (draw.values((sized(2**24),), float32), draw.ascending((boundaries,), float32))


def _fanout(draw: Draw, seeds: int, fanout: int) -> torch.Tensor:
    return torch.full((seeds,), fanout, dtype=int32, device=draw.device)


def _three_hops(draw: Draw, sized: Sizer) -> Sequence[Any]:
    hops, nodes = [], draw.indices((sized(1024),), sized(2_400_000)).unique()
    for fanout in (15, 10, 5):
        hops.append((nodes, draw.indices((len(nodes) * fanout,), sized(2_400_000)), _fanout(draw, len(nodes), fanout)))
        nodes = baselines.reindex(*hops[-1])[2]
    return hops


def _each_hop(reindex: Callable[..., Sequence[torch.Tensor]], *hops: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [output for hop in hops for output in reindex(*hop)]


def _large_batch(below: int, with_buffers: bool = False) -> Build:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        seeds, nodes = sized(100_000), sized(below)
        buffers = [torch.full((nodes,), -1, dtype=int32, device=draw.device) for _ in range(2 * with_buffers)]
        return draw.indices((seeds,), nodes), draw.indices((seeds * 25,), nodes), _fanout(draw, seeds, 25), *buffers

    return build


def _reindex_with_buffers(*args: torch.Tensor) -> Sequence[torch.Tensor]:
    return tk.reindex(args[0], args[1], args[2], value_buffer=args[3], index_buffer=args[4])


def _three_edge_types(draw: Draw, sized: Sizer) -> Sequence[Any]:
    """The hub is a seed that has a third of the edges, and a neighbour on a tenth of them."""
    seeds, nodes = sized(10_000), sized(2_400_000)
    count = _fanout(draw, seeds, 10)
    count[0] += 5 * seeds
    x = draw.indices((seeds,), nodes, int32)
    neighbors = [draw.indices((15 * seeds,), nodes, int32) for _ in range(3)]
    return x, [torch.where(draw.indices(ids.shape, 10) == 0, x[0], ids) for ids in neighbors], count.repeat(3)


# fmt: off
WORKLOADS = (
    _rows("ogbn-products features", (2_449_029, 100), float32, 500_000, target=1.5),
    _rows("ogbn-products features in half", (2_449_029, 100), float16, 500_000, target=2),
    _rows("papers100M shard", (20_000_000, 128), float16, 1_000_000, target=1.5),
    _rows("Reddit features", (232_965, 602), float32, 150_000, target=1.5),
    _rows("MAG240M shard", (5_000_000, 768), float16, 400_000, target=1),
    _rows("GAT scores", (169_343, 8), float32, 2_300_000, target=4),
    workload("DLRM table", "[10M, 16] float32, 1.7M Zipf rows", tk.index_select,
        lambda draw, sized: (draw.values((sized(10**7), 16), float32), 0,
                             draw.skewed_indices(sized(1_700_000), sized(10**7))), target=4),
    workload("Llama embedding", "[128256, 4096] bfloat16, 16,384 tokens", tk.embedding, _tokens(16_384),
        target=1, streams=True),
    workload("Llama embedding, decoding", "[128256, 4096] bfloat16, 32 tokens", tk.embedding, _tokens(32), target=1),
    workload("Logit pick", "[8192, 128256] bfloat16, index [8192, 1]", tk.gather,
        lambda draw, sized: (draw.values((sized(8192), 128256), bfloat16), 1, draw.indices((sized(8192), 1), 128256)),
        target=1),
    workload("Column select", "[4096, 5120] bfloat16, dim 1, 4,096 indices", tk.index_select,
        lambda draw, sized: (draw.values((sized(4096), 5120), bfloat16), 1, draw.indices((4096,), 5120)), target=1.3),
    workload("Index pairs", "[64, 4096, 256] bfloat16, index [262144, 2]", tk.gather_nd,
        lambda draw, sized: (draw.values((64, sized(4096), 256), bfloat16),
                             torch.stack([draw.indices((sized(2**18),), below) for below in (64, sized(4096))], 1)),
        target=2, streams=True),
    workload("26 embedding tables", "26 x [1M, 32] float32, 65,536 rows each", tk.gather_cat,
        lambda draw, sized: ([draw.values((sized(10**6), 32), float32) for _ in range(26)],
                             [draw.indices((sized(2**16),), sized(10**6)) for _ in range(26)]), target=3),

    workload("SAGE aggregation", "mean of [400k, 256] bfloat16 over 100k bags of 1..10", tk.gather_reduce,
        _sage_aggregation, target=1.2, streams=True),
    workload("Multi-hot features", "26 x [1M, 32] float32, 16,384 bags of 1..40 each", pooled_gather_cat,
        lambda draw, sized: multi_hot(draw, 26, (sized(10**6), 32), sized(16_384), 40), target=3),
    _embedding_backward(16),
    _embedding_backward(128),

    workload("DLRM interaction", "27 x [65536, 128] float16, dim 1", tk.cat,
        _pieces(float16, 1, 0, *[(65536, 128)] * 27), target=1, streams=True),
    workload("Odd width", "[65536, 128] + [65536, 351] float32, dim 1", tk.cat,
        _pieces(float32, 1, 0, (65536, 128), (65536, 351)), target=1.5, streams=True),
    workload("Many features", "1,020 x [1024, 16..128] float32, dim 1", tk.cat,
        _pieces(float32, 1, 0, *[(1024, 16 * (1 + at % 8)) for at in range(1020)]), target=1),
    workload("KV append", "[16, 8, 4096, 128] + [16, 8, 1, 128] bfloat16, dim 2", tk.cat,
        lambda draw, sized: ([draw.values((16, 8, length, 128), bfloat16) for length in (sized(4096), 1)], 2),
        target=1, streams=True),
    workload("MLA keys", "[8192, 128, 128] + [8192, 1, 64] expanded, bfloat16, last dim", tk.cat, _mla_keys,
        target=3, streams=True),
    workload("RoPE halves", "2 strided x [8, 32, 4096, 64] bfloat16, last dim", tk.cat, _rope_halves, target=3),
    workload("Interleave", "stack 3 x [16M] float32, last dim", tk.stack,
        _pieces(float32, -1, 0, *[(2**24,)] * 3), target=3),
    workload("DenseNet", "channels-last [2048, 512, 7, 7] + 15 x [2048, 32, 7, 7] float16, dim 1", tk.cat, _densenet,
        target=1.5),
    workload("Video", "2 x [2, 128, 16, 128, 128] bfloat16, dim 1", tk.cat,
        _pieces(bfloat16, 1, 3, *[(2, 128, 16, 128, 128)] * 2), target=1, streams=True),
    workload("Mixed dtypes", "[1M, 64] float32 + [1M, 64] bfloat16, dim 1", tk.cat,
        lambda draw, sized: ([draw.values((sized(2**20), 64), dtype) for dtype in (float32, bfloat16)], 1),
        target=1.5, streams=True),

    workload("Few buckets", "16M float32, 15 boundaries", tk.bucketize, _bins(15), target=1.5),
    workload("Histogram bins", "16M float32, 255 boundaries", tk.bucketize, _bins(255), target=2),
    workload("Fine bins", "16M float32, 1,024 boundaries", tk.bucketize, _bins(1024), target=2),
    workload("Dense click features", "[1M, 13] float32, 4..64 boundaries a column", tk.bucketize_columns,
        lambda draw, sized: (draw.values((sized(2**20), 13), float32),
                             [draw.ascending((4 + 5 * column,), float32) for column in range(13)]), target=5),
    workload("NeRF resampling", "[65536, 64] float32, 128 queries a row", tk.searchsorted,
        lambda draw, sized: (draw.ascending((sized(2**16), 64), float32), draw.values((sized(2**16), 128), float32)),
        target=1.5),
    workload("Large table", "100M int64 keys, 16M random queries", tk.searchsorted,
        lambda draw, sized: (draw.ascending((sized(10**8),), int64), draw.values((sized(2**24),), int64)), target=1.2),

    Workload("Reindex, small batch", "reindex", "1,024 seeds, fanouts 15, 10, 5; int64; 2.4M nodes",
        partial(_each_hop, tk.reindex), partial(_each_hop, baselines.reindex), _three_hops, target=4),
    workload("Reindex, large batch", "100k seeds x 25, ids below 111M", tk.reindex, _large_batch(111_000_000),
        target=5),
    Workload("Reindex, large batch, buffers", "reindex", "100k seeds x 25, buffers of 111M",
        _reindex_with_buffers, baselines.reindex, _large_batch(111_000_000, with_buffers=True), target=5),
    workload("Reindex, large batch, wide ids", "100k seeds x 25, ids below 2^62", tk.reindex, _large_batch(2**62),
        target=5),
    workload("Reindex, three edge types", "10k seeds x 15 each, int32, one hub node", tk.reindex, _three_edge_types,
        target=4),
    *SAMPLING_WORKLOADS,
    TYPED_WORKLOAD,
)
# fmt: on
