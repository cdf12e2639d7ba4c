"""The workloads and the sweep of `sample_neighbors`, on generated graphs whose degrees follow a power law."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tkernels as tk
from tkernels.ops.random_inputs import Draw
from tkernels.perf.rivals import sampling_baseline
from tkernels.perf.rivals.sampling_baseline import TIME_SPAN, Prepared
from tkernels.perf.workloads.cases import Sizer, Workload

RANDOM_SEED = 0
NODES, EDGES = 2_400_000, 51_000_000
_SWEPT_SEEDS = (16, 128, 1024, 8192)
_SWEPT_FANOUTS = [10, 10]
# Each edge has three results, and brings a node at most.
_RESULT_BYTES_A_SEED = 32 * (10 + 10 * 10)


def power_law_edges(draw: Draw, nodes: int, edges: int) -> Tensor:
    """Each end of an edge is the node of rank `nodes * u^3`, for a uniform u: degrees with an exponent of 2.5."""
    ranked = torch.randperm(nodes, dtype=torch.int32, device=draw.device, generator=draw.generator)
    ranks = torch.rand(2, edges, device=draw.device, generator=draw.generator).pow_(3).mul_(nodes).int()
    return ranked[ranks.clamp_(max=nodes - 1)]


def power_law_graph(draw: Draw, nodes: int, edges: int, *, timed: bool = False) -> tk.Graph:
    edge_index = power_law_edges(draw, nodes, edges)
    return tk.Graph(edge_index, nodes, edge_time=draw.indices((edges,), TIME_SPAN) if timed else None)


def seed_times(draw: Draw, count: int) -> Tensor:
    return TIME_SPAN // 2 + draw.indices((count,), TIME_SPAN // 2)


def _ours(graph: tk.Graph, seeds: Tensor, fanouts: list[int], seed_time: Tensor | None, _: Prepared) -> list[Any]:
    return list(tk.sample_neighbors(graph, seeds, fanouts, random_seed=RANDOM_SEED, seed_time=seed_time)[:4])


def _torchs(graph: tk.Graph, seeds: Tensor, fanouts: list[int], seed_time: Tensor | None, prepared: Prepared) -> Any:
    return sampling_baseline.sample_neighbors(prepared, seeds, seed_time)


def _workload(
    name: str, nodes: int, edges: int, count: int, fanouts: list[int], *, timed: bool = False, **fields: Any
) -> Workload:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        sized = sized if fields.get("shrinks", True) else int
        graph = power_law_graph(draw, sized(nodes), sized(edges), timed=timed)
        seeds = torch.randperm(graph.num_nodes, device=draw.device, generator=draw.generator)[: sized(count)].clone()
        seed_time = seed_times(draw, len(seeds)) if timed else None
        return graph, seeds, fanouts, seed_time, sampling_baseline.prepare(graph, len(seeds), fanouts, RANDOM_SEED)

    shapes = f"{count:,} seeds x {fanouts}; {nodes:,} nodes, {edges:,} edges{' with times' if timed else ''}"
    return Workload(name, "sample_neighbors", shapes, _ours, _torchs, build, **fields)


# The name, the number of seeds, the fanouts, and whether the edges have times.
BATCHES = (
    ("Sampling, products-sized", 1024, [15, 10, 5], False),
    ("Sampling, large batch", 8192, [25, 10], False),
    ("Sampling, temporal", 1024, [10, 10], True),
)
SAMPLING_WORKLOADS = tuple(
    _workload(name, NODES, EDGES, seeds, fanouts, timed=timed, target=5) for name, seeds, fanouts, timed in BATCHES
)


def sampling_sweep(largest_result_bytes: int) -> Iterator[Workload]:
    for seeds in _SWEPT_SEEDS:
        if seeds * _RESULT_BYTES_A_SEED <= largest_result_bytes:
            name = f"sample_neighbors, {seeds:,} seeds x {_SWEPT_FANOUTS}"
            yield _workload(name, 100 * seeds, 2100 * seeds, seeds, _SWEPT_FANOUTS, group="sweep", shrinks=False)
