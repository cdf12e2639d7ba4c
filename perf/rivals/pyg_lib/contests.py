"""The contests against pyg-lib. Each has the inputs to send to pyg-lib's process, and our own side of the work."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import tkernels as tk
from tkernels.ops.random_inputs import Draw
from tkernels.perf.demo.graphs import Dataset
from tkernels.perf.rivals.pyg_lib.turns import ContestJob, Task, TypedTasks, epoch_task
from tkernels.perf.rivals.sampling_baseline import TIME_SPAN
from tkernels.perf.workloads import typed_sampling
from tkernels.perf.workloads.cases import sizer_for
from tkernels.perf.workloads.sampling_workloads import BATCHES, EDGES, NODES, power_law_edges, seed_times

# The kinds of contest. Each is the first word of its rows' names.
KINDS = ("Sampling", "Building", "Loader", "Typed")
_FEATURES = 100
_FILE_SEEDS = 512
_FILE_FANOUTS = [10, 10]
_GENERATED_EPOCH_BATCHES = 4
_TYPED_FEATURES = 16
# The number of seeds, the fanouts, and the temporal strategy, which is None for sampling without times.
_TYPED_BATCHES = (
    (512, [128, 64], "uniform"),
    (512, [128, 64], "last"),
    (512, [16, 8], "uniform"),
    (128, [16, 8, 4], "uniform"),
    (32, [16, 8], "uniform"),
    (1, [128, 64], "last"),
    (512, [128, 64], None),
)


@dataclass(frozen=True, kw_only=True)
class Contest:
    """One row of the comparison. pyg-lib's process builds its own task from `job`."""

    name: str
    shapes: str
    job: ContestJob
    ours: Task
    rounds: int
    # Whether an untimed call comes before each timed one. A long call needs none, as it warms the caches itself.
    warms_up: bool = False
    op: str = "sample_neighbors"


def on_generated_graphs(scale: float, kinds: Collection[str] = KINDS) -> Iterator[Contest]:
    """Yield the contests on a power-law graph, and then those on a relational database."""
    if set(kinds) - {"Typed"}:
        yield from _on_a_power_law_graph(scale, kinds)
    if "Typed" in kinds and _has_pyg():
        yield from _on_a_database(scale)


def on_a_file(dataset: Dataset, kinds: Collection[str] = KINDS) -> Iterator[Contest]:
    """Yield the contests on a user's graph.

    A file may hold each edge of an undirected graph only once, so the graph is also used with its edges both ways.
    """
    nodes = dataset.graph.num_nodes
    source = dataset.graph.row.long()
    target = torch.repeat_interleave(dataset.degrees)
    pairs = torch.cat([source * nodes + target, target * nodes + source]).unique()
    both_ways = torch.stack([pairs // nodes, pairs % nodes])
    both_ways_name = f"{dataset.name} both ways"

    if "Sampling" in kinds:
        graphs = {dataset.name: dataset.graph, both_ways_name: tk.Graph(both_ways, nodes)}
        for name, graph in graphs.items():
            yield _sampling(f"Sampling, {name}", graph, min(_FILE_SEEDS, nodes), _FILE_FANOUTS, rounds=101)
    if "Building" in kinds:
        yield _building(both_ways, nodes)
    if "Loader" in kinds and _has_pyg():
        seeds = torch.arange(nodes)
        yield _epoch(both_ways_name, both_ways, nodes, seeds, batch_size=_FILE_SEEDS, fanouts=_FILE_FANOUTS)


def _has_pyg() -> bool:
    return find_spec("torch_geometric") is not None


def _on_a_power_law_graph(scale: float, kinds: Collection[str]) -> Iterator[Contest]:
    draw = Draw(torch.device("cpu"), seed=0)
    nodes = round(NODES * scale)
    edges = round(EDGES * scale)
    edge_index = power_law_edges(draw, nodes, edges).long()

    if "Sampling" in kinds:
        untimed_graph = tk.Graph(edge_index, nodes)
        timed_graph = tk.Graph(edge_index, nodes, edge_time=draw.indices((edges,), TIME_SPAN))
        for name, seeds, fanouts, is_timed in BATCHES:
            if is_timed:
                yield _sampling(name, timed_graph, seeds, fanouts, rounds=9, seed_time=seed_times(draw, seeds))
            else:
                yield _sampling(name, untimed_graph, seeds, fanouts, rounds=9)
        del untimed_graph, timed_graph  # The next contests need the memory.
    if "Building" in kinds:
        yield _building(power_law_edges(draw, nodes // 10, edges // 10).long(), nodes // 10)
        yield _building(edge_index, nodes)
    if "Loader" in kinds and _has_pyg():
        batch = BATCHES[0]
        inputs = torch.arange(min(_GENERATED_EPOCH_BATCHES * batch.seeds, nodes))
        yield _epoch("products-sized", edge_index, nodes, inputs, batch_size=batch.seeds, fanouts=batch.fanouts)


def _on_a_database(scale: float) -> Iterator[Contest]:
    """Each contest must be over before the next is asked for, because they share their samplers."""
    from tkernels.pyg import NeighborLoader

    tasks = TypedTasks()
    database: Any = tuple(typed_sampling.database(Draw(torch.device("cpu"), seed=0), sizer_for(scale)))
    for seeds, fanouts, strategy in _TYPED_BATCHES:
        for part in ("sampler", "batch"):
            job = {
                "kind": "typed",
                "database": database,
                "features": _TYPED_FEATURES,
                "whole_batch": part == "batch",
                "batch_size": seeds,
                "fanouts": fanouts,
                "strategy": strategy,
            }
            database = None  # Each side keeps it from the first job.
            yield Contest(
                name=f"Typed {part}, {seeds} x {fanouts}, {strategy or 'no times'}",
                shapes=typed_sampling.SHAPES,
                job=job,
                ours=tasks.task(NeighborLoader, job),
                rounds=15 if seeds > 32 else 51,
                warms_up=True,
                op="sample_typed",
            )


def _sampling(
    name: str, graph: tk.Graph, seeds: int, fanouts: list[int], *, rounds: int, seed_time: Tensor | None = None
) -> Contest:
    """Every call has new seeds and new draws, as in training, so neither side finds its edges in the cache."""
    calls = 2 * rounds  # Each round has a warm-up and a timed call.
    shuffled = torch.randperm(graph.num_nodes, generator=Draw(graph.device, seed=1).generator)
    batches = shuffled[torch.arange(calls * seeds) % len(shuffled)].view(calls, seeds)

    def ours(call: int) -> tuple[int, int]:
        edges_per_hop = tk.sample_neighbors(graph, batches[call], fanouts, seed_time=seed_time).edges_per_hop
        return edges_per_hop[0], sum(edges_per_hop)

    plain = graph._plain
    job = {
        "kind": "sample",
        "colptr": plain.colptr,
        "row": plain.row.long(),
        "edge_time": plain.edge_time,
        "batches": batches,
        "seed_time": seed_time,
        "fanouts": fanouts,
    }
    shapes = f"{seeds:,} seeds x {fanouts}; {graph.num_nodes:,} nodes, {graph.num_edges:,} edges"
    return Contest(name=name, shapes=shapes, job=job, ours=ours, rounds=rounds, warms_up=True)


def _building(edge_index: Tensor, nodes: int) -> Contest:
    def ours(_: int) -> tuple[int, int]:
        graph = tk.Graph(edge_index, nodes)
        return int(graph.colptr[nodes // 2]), graph.num_edges

    return Contest(
        name=f"Building a graph, {edge_index.shape[1]:,} edges",
        shapes=f"{nodes:,} nodes",
        job={"kind": "build", "edge_index": edge_index, "nodes": nodes},
        ours=ours,
        rounds=3,
    )


def _epoch(name: str, edge_index: Tensor, nodes: int, seeds: Tensor, *, batch_size: int, fanouts: list[int]) -> Contest:
    from tkernels.pyg import NeighborLoader

    job = {
        "kind": "epoch",
        "edge_index": edge_index,
        "nodes": nodes,
        "features": _FEATURES,
        "seeds": seeds,
        "batch_size": batch_size,
        "fanouts": fanouts,
    }
    return Contest(
        name=f"Loader epoch, {name}",
        shapes=f"{len(seeds):,} seeds, {batch_size:,} a batch, x {fanouts}; {_FEATURES} features",
        job=job,
        ours=epoch_task(NeighborLoader, job),
        rounds=5,
    )
