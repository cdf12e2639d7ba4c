"""`tkernels.sample_neighbors`, and the single hop that samplers of heterogeneous graphs are built from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.core.arguments import check_one_device
from tkernels.core.private.torch_internals import break_graph, hidden_from_dynamo
from tkernels.ops.sampling import draws, sampling_op
from tkernels.ops.sampling.graph import Graph, require_inside, unwrapped
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.shapes.sampling import check_seeds, check_times, checked_fanouts
from tkernels.shapes.sizes import as_int


def draw_random_seed() -> int:
    """From torch's default CPU generator, which `torch.manual_seed` sets, and a `DataLoader` for each worker."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _as_int64(vector: Tensor) -> Tensor:
    vector = unwrapped(vector)
    return vector if vector.dtype is torch.int64 and vector.is_contiguous() else vector.long().contiguous()


def _request(
    graph: Graph,
    seeds: Tensor,
    fanouts: Sequence[int],
    random_seed: int | None,
    replace: bool,
    disjoint: bool,
    seed_time: Tensor | None,
    temporal_strategy: str,
) -> Request:
    break_graph("the size of a sample depends on the data")
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a tkernels.Graph, not {type(graph).__name__}")
    graph = graph._plain
    graph._check_if_changed()
    check_seeds(seeds, seed_time)
    hops, has_times = checked_fanouts(fanouts), check_times(graph, seed_time, temporal_strategy)
    check_one_device("sample_neighbors", [graph.row, seeds] if seed_time is None else [graph.row, seeds, seed_time])
    seeds = _as_int64(seeds)
    if seed_time is not None:
        seed_time = _as_int64(seed_time)
    elif graph.node_time is not None:
        if graph.num_sources == 0:
            require_inside("seeds", seeds, 0, IndexError)
        # The sampler reports a seed that is out of range, with no wait for the device here.
        seed_time = graph.node_time[seeds.clamp(0, graph.num_sources - 1)]
    random_seed = draw_random_seed() if random_seed is None else draws.signed(as_int("random_seed", random_seed))
    latest = temporal_strategy == "last"
    return Request(seeds, hops, random_seed, bool(replace), bool(disjoint) or has_times, seed_time, latest)


def _as_op(function: Any, *op_args: Any) -> Tensor:
    def route(request: Request, graph: Graph, _: None) -> Any:
        seeds, fanouts, random_seed, replace, disjoint, seed_time, *_rest = request
        return function(
            graph, seeds, fanouts, random_seed=random_seed, replace=replace, disjoint=disjoint, seed_time=seed_time
        )

    return sampling_op.written_by(route, *op_args)


@hidden_from_dynamo
def sample_neighbors(
    graph: Graph,
    seeds: Tensor,
    fanouts: Sequence[int],
    *,
    random_seed: int | None = None,
    replace: bool = False,
    disjoint: bool = False,
    seed_time: Tensor | None = None,
    temporal_strategy: str = "uniform",
) -> Sample:
    """Sample in-edges outwards from `seeds`, hop by hop, and number the nodes that are met.

    Each hop expands the nodes that the hop before it found. Unless the graph has weights, the same `random_seed` gives
    the same sample on every device and backend.

    Args:
        graph: On the device of `seeds`.
        seeds: Node ids, int32 or int64. A repeated seed is expanded once for each time that it is given.
        fanouts: For each hop, how many edges to take for a node; -1 takes all.
        random_seed: Its low 64 bits count. By default it is drawn from torch's default CPU generator.
        replace: Take exactly that many edges, with repeats, for each node that has any.
        disjoint: Give each seed a subgraph of its own, called its tree. A graph with times implies it.
        seed_time: For each seed, the latest time that its tree may hold. With `node_time`, by default the seed's own.
        temporal_strategy: "uniform" draws among the edges that are early enough, and "last" takes the latest of them.
    """
    request = _request(graph, seeds, fanouts, random_seed, replace, disjoint, seed_time, temporal_strategy)
    if graph.num_sources != graph.num_nodes:
        raise ValueError(f"sample_neighbors needs sources and targets to be the same nodes, but got {graph}")
    sample: Sample = sampling_op.routes.dispatch((request, graph._plain, None))
    return sample


@hidden_from_dynamo
def sample_hop(
    graph: Graph,
    frontier: Tensor,
    fanout: int,
    *,
    random_seed: int,
    stream: int,
    first_position: int = 0,
    replace: bool = False,
    frontier_time: Tensor | None = None,
    temporal_strategy: str = "uniform",
) -> Hop:
    """The edges that `sample_neighbors` would take for the targets in `frontier`. The graph may be bipartite.

    Args:
        stream: Takes the place of the hop's number in `draws`. Give each hop and edge type its own, from 0 to 2^31 - 1.
        first_position: `frontier[i]` draws as the node at position `first_position + i`.
        frontier_time: For each node, the latest time that it may see. It is needed just if the graph has times.
    """
    if graph.has_times and frontier_time is None:
        raise ValueError("a graph with times needs frontier_time")
    request = _request(graph, frontier, [fanout], random_seed, replace, False, frontier_time, temporal_strategy)
    hop: Hop = sampling_op.routes.dispatch((request, graph._plain, (stream, first_position)))
    return hop


sampling_op.sample_op.serves(sample_neighbors, checked_as=_as_op)
