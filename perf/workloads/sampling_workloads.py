"""The workloads and the sweep of `sample_neighbors`, on generated graphs whose degrees follow a power law."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tkernels as tk
from tkernels.ops.random_inputs import Draw
from tkernels.perf.rivals import sampling_baseline
from tkernels.perf.rivals.sampling_baseline import TIME_SPAN, Prepared
from tkernels.perf.workloads.cases import Sizer, Workload

RANDOM_SEED = 0
NODES = 2_400_000
EDGES = 51_000_000

_SWEPT_SEEDS = (16, 128, 1024, 8192)
_SWEPT_FANOUTS = [10, 10]
# A seed has at most 10 + 10 * 10 edges. Each edge has three int64 results, and adds at most one node.
_RESULT_BYTES_A_SEED = 32 * (10 + 10 * 10)


class SeedBatch(NamedTuple):
    """A batch to sample. If it is timed, the graph's edges and the seeds have times."""

    name: str
    seeds: int
    fanouts: list[int]
    is_timed: bool = False


BATCHES = (
    SeedBatch("Sampling, products-sized", seeds=1024, fanouts=[15, 10, 5]),
    SeedBatch("Sampling, large batch", seeds=8192, fanouts=[25, 10]),
    SeedBatch("Sampling, temporal", seeds=1024, fanouts=[10, 10], is_timed=True),
)


def power_law_edges(draw: Draw, nodes: int, edges: int) -> Tensor:
    """Draw an edge list whose degrees follow a power law with an exponent of 2.5.

    The nodes are ranked at random. Each end of an edge is the node of rank `nodes * u**3`, for a uniform `u`.
    """
    node_of_rank = torch.randperm(nodes, dtype=torch.int32, device=draw.device, generator=draw.generator)
    ranks = torch.rand(2, edges, device=draw.device, generator=draw.generator).pow_(3).mul_(nodes).int()
    return node_of_rank[ranks.clamp_(max=nodes - 1)]


def power_law_graph(draw: Draw, nodes: int, edges: int, *, timed: bool = False) -> tk.Graph:
    edge_index = power_law_edges(draw, nodes, edges)
    edge_time = draw.indices((edges,), TIME_SPAN) if timed else None
    return tk.Graph(edge_index, nodes, edge_time=edge_time)


def seed_times(draw: Draw, count: int) -> Tensor:
    """Draw times from the later half of the span, so that a seed sees about half of its edges or more."""
    return TIME_SPAN // 2 + draw.indices((count,), TIME_SPAN // 2)


# Both sides of a case take the same arguments, and each ignores those that only the other needs.


def _ours(graph: tk.Graph, seeds: Tensor, fanouts: list[int], seed_time: Tensor | None, _: Prepared) -> list[Any]:
    sample = tk.sample_neighbors(graph, seeds, fanouts, random_seed=RANDOM_SEED, seed_time=seed_time)
    return [sample.nodes, sample.src, sample.dst, sample.edges]


def _torchs(graph: tk.Graph, seeds: Tensor, fanouts: list[int], seed_time: Tensor | None, prepared: Prepared) -> Any:
    return sampling_baseline.sample_neighbors(prepared, seeds, seed_time)


def _workload(batch: SeedBatch, nodes: int, edges: int, *, shrinks: bool) -> Workload:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        sizes = [nodes, edges, batch.seeds]
        node_count, edge_count, seed_count = map(sized, sizes) if shrinks else sizes
        graph = power_law_graph(draw, node_count, edge_count, timed=batch.is_timed)
        shuffled = torch.randperm(graph.num_nodes, device=draw.device, generator=draw.generator)
        seeds = shuffled[:seed_count].clone()
        seed_time = seed_times(draw, len(seeds)) if batch.is_timed else None
        prepared = sampling_baseline.prepare(graph, len(seeds), batch.fanouts, RANDOM_SEED)
        return graph, seeds, batch.fanouts, seed_time, prepared

    with_times = " with times" if batch.is_timed else ""
    return Workload(
        name=batch.name,
        op="sample_neighbors",
        shapes=f"{batch.seeds:,} seeds x {batch.fanouts}; {nodes:,} nodes, {edges:,} edges{with_times}",
        function=_ours,
        baseline=_torchs,
        build=build,
        shrinks=shrinks,
    )


SAMPLING_WORKLOADS = tuple(replace(_workload(batch, NODES, EDGES, shrinks=True), target=5) for batch in BATCHES)


def sampling_sweep(largest_result_bytes: int) -> Iterator[Workload]:
    """Yield the sizes of the sweep. The graph grows with the number of seeds."""
    for seeds in _SWEPT_SEEDS:
        if seeds * _RESULT_BYTES_A_SEED <= largest_result_bytes:
            batch = SeedBatch(f"sample_neighbors, {seeds:,} seeds x {_SWEPT_FANOUTS}", seeds, _SWEPT_FANOUTS)
            yield replace(_workload(batch, nodes=100 * seeds, edges=2100 * seeds, shrinks=False), group="sweep")
