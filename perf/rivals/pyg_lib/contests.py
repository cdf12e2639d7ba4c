"""The rows of the comparison: what each side is given, and our side of it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import tkernels as tk
from tkernels.ops.random_inputs import Draw
from tkernels.perf.demo.graphs import Dataset
from tkernels.perf.rivals.pyg_lib.turns import Job, Task, TypedTasks, epoch_task
from tkernels.perf.rivals.sampling_baseline import TIME_SPAN
from tkernels.perf.workloads import typed_sampling
from tkernels.perf.workloads.sampling_workloads import BATCHES, EDGES, NODES, power_law_edges, seed_times

# The first words of the rows' names.
KINDS = ("Sampling", "Building", "Loader", "Typed")
_FEATURES = 100
_FILE_SEEDS, _FILE_FANOUTS = 512, [10, 10]
_GENERATED_EPOCH_BATCHES = 4
_TYPED_FEATURES = 16
# The seeds, the fanouts and the temporal strategy.
_TYPED_BATCHES = (
    (512, [128, 64], "uniform"),
    (512, [128, 64], "last"),
    (512, [16, 8], "uniform"),
    (128, [16, 8, 4], "uniform"),
    (32, [16, 8], "uniform"),
    (1, [128, 64], "last"),
    (512, [128, 64], None),
)


@dataclass(frozen=True)
class Contest:
    name: str
    shapes: str
    job: Job
    ours: Task
    rounds: int
    # A long call makes its own caches.
    warms_up: bool = False
    op: str = "sample_neighbors"


def _size_of(graph: tk.Graph) -> str:
    return f"{graph.num_nodes:,} nodes, {graph.num_edges:,} edges"


def _sampling(name: str, graph: tk.Graph, seeds: int, fanouts: list[int], times: Tensor | None, rounds: int) -> Contest:
    """Every call has new seeds and new draws, as in training, so neither side finds its edges in the cache."""
    generator = Draw(graph.device, seed=1).generator
    order = torch.randperm(graph.num_nodes, generator=generator)
    batches = order[torch.arange(2 * rounds * seeds) % len(order)].view(2 * rounds, seeds)

    def ours(call: int) -> tuple[int, int]:
        edges_per_hop = tk.sample_neighbors(graph, batches[call], fanouts, seed_time=times).edges_per_hop
        return edges_per_hop[0], sum(edges_per_hop)

    plain = graph._plain
    columns = {"colptr": plain.colptr, "row": plain.row.long(), "edge_time": plain.edge_time}
    job = {"kind": "sample", **columns, "batches": batches, "seed_time": times, "fanouts": fanouts}
    return Contest(name, f"{seeds:,} seeds x {fanouts}; {_size_of(graph)}", job, ours, rounds, warms_up=True)


def _build(edge_index: Tensor, nodes: int) -> Contest:
    def ours(_: int) -> tuple[int, int]:
        graph = tk.Graph(edge_index, nodes)
        return int(graph.colptr[nodes // 2]), graph.num_edges

    job = {"kind": "build", "edge_index": edge_index, "nodes": nodes}
    return Contest(f"Building a graph, {edge_index.shape[1]:,} edges", f"{nodes:,} nodes", job, ours, rounds=3)


def _epoch(name: str, edge_index: Tensor, nodes: int, seeds: Tensor, **options: Any) -> Iterator[Contest]:
    if find_spec("torch_geometric"):
        from tkernels.pyg import NeighborLoader

        job = {"kind": "epoch", "edge_index": edge_index, "nodes": nodes, "features": _FEATURES, "seeds": seeds}
        job |= options
        shapes = f"{len(seeds):,} seeds, {job['batch_size']:,} a batch, x {job['fanouts']}; {_FEATURES} features"
        yield Contest(f"Loader epoch, {name}", shapes, job, epoch_task(NeighborLoader, job), rounds=5)


def _typed(scale: float) -> Iterator[Contest]:
    """Each contest must be over before the next is asked for, since they share their samplers."""
    if not find_spec("torch_geometric"):
        return
    from tkernels.pyg import NeighborLoader

    tasks, draw = TypedTasks(), Draw(torch.device("cpu"), seed=0)
    database: Any = tuple(typed_sampling.database(draw, lambda size: max(round(size * scale), 1)))
    for seeds, fanouts, strategy in _TYPED_BATCHES:
        for part in ("sampler", "batch"):
            job = {"kind": "typed", "database": database, "features": _TYPED_FEATURES, "whole_batch": part == "batch"}
            job |= {"batch_size": seeds, "fanouts": fanouts, "strategy": strategy}
            name, database = f"Typed {part}, {seeds} x {fanouts}, {strategy or 'no times'}", None
            ours, rounds = tasks.task(NeighborLoader, job), 15 if seeds > 32 else 51
            yield Contest(name, typed_sampling.SHAPES, job, ours, rounds, warms_up=True, op="sample_typed")


def on_generated_graphs(scale: float, kinds: Collection[str] = KINDS) -> Iterator[Contest]:
    """The workloads, on one list of edges; the build at a tenth of its size and in full; a loader; a database."""
    if set(kinds) - {"Typed"}:
        yield from _plain(scale, kinds)
    if "Typed" in kinds:
        yield from _typed(scale)


def _plain(scale: float, kinds: Collection[str]) -> Iterator[Contest]:
    draw, nodes, edges = Draw(torch.device("cpu"), seed=0), round(NODES * scale), round(EDGES * scale)
    edge_index = power_law_edges(draw, nodes, edges).long()
    if "Sampling" in kinds:
        graphs = {False: tk.Graph(edge_index, nodes)}
        graphs[True] = tk.Graph(edge_index, nodes, edge_time=draw.indices((edges,), TIME_SPAN))
        for name, seeds, fanouts, timed in BATCHES:
            yield _sampling(name, graphs[timed], seeds, fanouts, seed_times(draw, seeds) if timed else None, rounds=9)
        del graphs
    if "Building" in kinds:
        yield _build(power_law_edges(draw, nodes // 10, edges // 10).long(), nodes // 10)
        yield _build(edge_index, nodes)
    if "Loader" in kinds:
        _, seeds, fanouts, _ = BATCHES[0]
        inputs = torch.arange(min(_GENERATED_EPOCH_BATCHES * seeds, nodes))
        yield from _epoch("products-sized", edge_index, nodes, inputs, batch_size=seeds, fanouts=fanouts)


def on_a_file(read: Dataset, kinds: Collection[str] = KINDS) -> Iterator[Contest]:
    """A file may hold each edge of an undirected graph once, so the graph is also taken with its edges both ways."""
    nodes, source, target = read.graph.num_nodes, read.graph.row.long(), torch.repeat_interleave(read.degrees)
    pairs = torch.cat([source * nodes + target, target * nodes + source]).unique()
    both_ways, both_name = torch.stack([pairs // nodes, pairs % nodes]), f"{read.name} both ways"
    if "Sampling" in kinds:
        for name, graph in ((read.name, read.graph), (both_name, tk.Graph(both_ways, nodes))):
            yield _sampling(f"Sampling, {name}", graph, min(_FILE_SEEDS, nodes), _FILE_FANOUTS, None, rounds=101)
    if "Building" in kinds:
        yield _build(both_ways, nodes)
    if "Loader" in kinds:
        yield from _epoch(
            both_name, both_ways, nodes, torch.arange(nodes), batch_size=_FILE_SEEDS, fanouts=_FILE_FANOUTS
        )
