"""The main benchmark's workloads, with shapes taken from real models.

Each has a name, a description of its arguments, our function, and the function in `inputs.py` that draws the arguments.
`target` is the speed-up over torch that is the goal on an H100. `streams` marks a workload that moves rows of 256 bytes
or more, and so should come near the bandwidth of a copy.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

import tkernels as tk
from tkernels.ops.pooling.gather_backward import gather_backward
from tkernels.ops.updates.sparse_update import sparse_update
from tkernels.perf.rivals import baselines
from tkernels.perf.workloads import inputs
from tkernels.perf.workloads.cases import Build, Workload
from tkernels.perf.workloads.pairings import PAIRINGS, pooled_gather_cat
from tkernels.perf.workloads.sampling_workloads import SAMPLING_WORKLOADS
from tkernels.perf.workloads.typed_sampling import TYPED_WORKLOAD

_STREAMING_ROW_BYTES = 256


def _workload(
    name: str, shapes: str, function: Callable[..., Any], build: Build, *, target: float, streams: bool = False
) -> Workload:
    """Return a workload that sets one of our functions against its usual baseline."""
    op, baseline = PAIRINGS[function]
    return Workload(
        name=name,
        op=op,
        shapes=shapes,
        function=function,
        baseline=baseline,
        build=build,
        target=target,
        streams=streams,
    )


def _row_gather(name: str, table: tuple[int, int], dtype: torch.dtype, *, picks: int, target: float) -> Workload:
    rows, width = table
    shapes = f"[{rows}, {width}] {str(dtype).removeprefix('torch.')}, {picks:,} rows"
    build = inputs.table_rows(rows, width, dtype, picks)
    streams = width * dtype.itemsize >= _STREAMING_ROW_BYTES
    return _workload(name, shapes, tk.index_select, build, target=target, streams=streams)


def _embedding_backward(width: int) -> Workload:
    return Workload(
        name=f"Embedding backward, width {width}",
        op="gather_backward",
        shapes=f"1.7M Zipf rows of {width} bfloat16 into 1M, deterministic",
        function=partial(_deterministically, gather_backward),
        baseline=partial(_deterministically, baselines.gather_backward),
        build=inputs.embedding_gradient(width),
        target=1.5,
    )


def _deterministically(backward: Callable[..., Tensor], *args: Any) -> Tensor:
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        return backward(*args)
    finally:
        torch.use_deterministic_algorithms(was_on)


def _each_hop(reindex: Callable[..., Sequence[Tensor]], *hops: Sequence[Tensor]) -> list[Tensor]:
    return [output for hop in hops for output in reindex(*hop)]


def _reindex_with_buffers(
    x: Tensor, neighbors: Tensor, count: Tensor, value_buffer: Tensor, index_buffer: Tensor
) -> Sequence[Tensor]:
    return tk.reindex(x, neighbors, count, value_buffer=value_buffer, index_buffer=index_buffer)


_GATHERS = (
    _row_gather("ogbn-products features", (2_449_029, 100), float32, picks=500_000, target=1.5),
    _row_gather("ogbn-products features in half", (2_449_029, 100), float16, picks=500_000, target=2),
    _row_gather("papers100M shard", (20_000_000, 128), float16, picks=1_000_000, target=1.5),
    _row_gather("Reddit features", (232_965, 602), float32, picks=150_000, target=1.5),
    _row_gather("MAG240M shard", (5_000_000, 768), float16, picks=400_000, target=1),
    _row_gather("GAT scores", (169_343, 8), float32, picks=2_300_000, target=4),
    _workload("DLRM table", "[10M, 16] float32, 1.7M Zipf rows", tk.index_select, inputs.dlrm_table, target=4),
    _workload(
        "Llama embedding",
        "[128256, 4096] bfloat16, 16,384 tokens",
        tk.embedding,
        inputs.llama_tokens(16_384),
        target=1,
        streams=True,
    ),
    _workload(
        "Llama embedding, decoding",
        "[128256, 4096] bfloat16, 32 tokens",
        tk.embedding,
        inputs.llama_tokens(32),
        target=1,
    ),
    _workload("Logit pick", "[8192, 128256] bfloat16, index [8192, 1]", tk.gather, inputs.logit_pick, target=1),
    _workload(
        "Column select",
        "[4096, 5120] bfloat16, dim 1, 4,096 indices",
        tk.index_select,
        inputs.column_select,
        target=1.3,
    ),
    _workload(
        "Index pairs",
        "[64, 4096, 256] bfloat16, index [262144, 2]",
        tk.gather_nd,
        inputs.index_pairs,
        target=2,
        streams=True,
    ),
    _workload(
        "26 embedding tables",
        "26 x [1M, 32] float32, 65,536 rows each",
        tk.gather_cat,
        inputs.embedding_tables,
        target=3,
    ),
)

_POOLING = (
    _workload(
        "SAGE aggregation",
        "mean of [400k, 256] bfloat16 over 100k bags of 1..10",
        tk.gather_reduce,
        inputs.sage_aggregation,
        target=1.2,
        streams=True,
    ),
    _workload(
        "Multi-hot features",
        "26 x [1M, 32] float32, 16,384 bags of 1..40 each",
        pooled_gather_cat,
        inputs.multi_hot_features,
        target=3,
    ),
    _embedding_backward(width=16),
    _embedding_backward(width=128),
)

_UPDATES = tuple(
    _workload(
        f"{optimizer} step",
        "26 x [1M, 32] float32, 65,536 Zipf rows each",
        sparse_update,
        inputs.optimizer_step(is_adam=optimizer == "SparseAdam"),
        target=3,
    )
    for optimizer in ("Adagrad", "SparseAdam")
)

_CONCATS = (
    _workload(
        "DLRM interaction",
        "27 x [65536, 128] float16, dim 1",
        tk.cat,
        inputs.pieces([(65536, 128)] * 27, float16, dim=1),
        target=1,
        streams=True,
    ),
    _workload(
        "Odd width",
        "[65536, 128] + [65536, 351] float32, dim 1",
        tk.cat,
        inputs.pieces([(65536, 128), (65536, 351)], float32, dim=1),
        target=1.5,
        streams=True,
    ),
    _workload(
        "Many features",
        "1,020 x [1024, 16..128] float32, dim 1",
        tk.cat,
        inputs.pieces([(1024, 16 * (1 + at % 8)) for at in range(1020)], float32, dim=1),
        target=1,
    ),
    _workload(
        "KV append",
        "[16, 8, 4096, 128] + [16, 8, 1, 128] bfloat16, dim 2",
        tk.cat,
        inputs.kv_append,
        target=1,
        streams=True,
    ),
    _workload(
        "MLA keys",
        "[8192, 128, 128] + [8192, 1, 64] expanded, bfloat16, last dim",
        tk.cat,
        inputs.mla_keys,
        target=3,
        streams=True,
    ),
    _workload("RoPE halves", "2 strided x [8, 32, 4096, 64] bfloat16, last dim", tk.cat, inputs.rope_halves, target=3),
    _workload(
        "Interleave",
        "stack 3 x [16M] float32, last dim",
        tk.stack,
        inputs.pieces([(2**24,)] * 3, float32, dim=-1),
        target=3,
    ),
    _workload(
        "DenseNet",
        "channels-last [2048, 512, 7, 7] + 15 x [2048, 32, 7, 7] float16, dim 1",
        tk.cat,
        inputs.densenet,
        target=1.5,
    ),
    _workload(
        "Video",
        "2 x [2, 128, 16, 128, 128] bfloat16, dim 1",
        tk.cat,
        inputs.pieces([(2, 128, 16, 128, 128)] * 2, bfloat16, dim=1, shrinking_dim=3),
        target=1,
        streams=True,
    ),
    _workload(
        "Mixed dtypes",
        "[1M, 64] float32 + [1M, 64] bfloat16, dim 1",
        tk.cat,
        inputs.mixed_dtypes,
        target=1.5,
        streams=True,
    ),
)

_SEARCHES = (
    _workload("Few buckets", "16M float32, 15 boundaries", tk.bucketize, inputs.bins(15), target=1.5),
    _workload("Histogram bins", "16M float32, 255 boundaries", tk.bucketize, inputs.bins(255), target=2),
    _workload("Fine bins", "16M float32, 1,024 boundaries", tk.bucketize, inputs.bins(1024), target=2),
    _workload(
        "Dense click features",
        "[1M, 13] float32, 4..64 boundaries a column",
        tk.bucketize_columns,
        inputs.click_features,
        target=5,
    ),
    _workload(
        "NeRF resampling", "[65536, 64] float32, 128 queries a row", tk.searchsorted, inputs.nerf_resampling, target=1.5
    ),
    _workload("Large table", "100M int64 keys, 16M random queries", tk.searchsorted, inputs.large_table, target=1.2),
)

_REINDEXING = (
    Workload(
        name="Reindex, small batch",
        op="reindex",
        shapes="1,024 seeds, fanouts 15, 10, 5; int64; 2.4M nodes",
        function=partial(_each_hop, tk.reindex),
        baseline=partial(_each_hop, baselines.reindex),
        build=inputs.three_hops,
        target=4,
    ),
    _workload(
        "Reindex, large batch", "100k seeds x 25, ids below 111M", tk.reindex, inputs.large_batch(111_000_000), target=5
    ),
    Workload(
        name="Reindex, large batch, buffers",
        op="reindex",
        shapes="100k seeds x 25, buffers of 111M",
        function=_reindex_with_buffers,
        baseline=baselines.reindex,
        build=inputs.large_batch(111_000_000, with_buffers=True),
        target=5,
    ),
    _workload(
        "Reindex, large batch, wide ids",
        "100k seeds x 25, ids below 2^62",
        tk.reindex,
        inputs.large_batch(2**62),
        target=5,
    ),
    _workload(
        "Reindex, three edge types",
        "10k seeds x 15 each, int32, one hub node",
        tk.reindex,
        inputs.three_edge_types,
        target=4,
    ),
)

WORKLOADS = (*_GATHERS, *_POOLING, *_UPDATES, *_CONCATS, *_SEARCHES, *_REINDEXING, *SAMPLING_WORKLOADS, TYPED_WORKLOAD)
