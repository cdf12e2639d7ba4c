"""`tkernels.sample_neighbors`, and `sample_hop`, the single hop behind `tkernels.paddle.sample_neighbors`.

Both check their arguments, gather them into a `Request`, and hand that to `routing`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.core.arguments import check_one_device
from tkernels.core.private.torch_internals import break_graph, hidden_from_dynamo
from tkernels.ops.sampling import draws, routing, sampling_op
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.indexing.checks import require_inside, unwrapped
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.shapes.sampling import check_seeds, check_times, checked_fanouts
from tkernels.shapes.sizes import as_int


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
        graph: The graph to sample. It must be on the device of `seeds`.
        seeds: Node ids, int32 or int64. A repeated seed is expanded once for each time that it is given.
        fanouts: For each hop, how many edges to take for a node. -1 takes them all.
        random_seed: Only its low 64 bits are used. By default it is drawn from torch's default CPU generator.
        replace: Sample with replacement. Each node that has any edge then gets exactly its fanout.
        disjoint: Give each seed a subgraph of its own, called its tree. A graph with times implies this.
        seed_time: For each seed, the latest time that its tree may hold. If the graph has `node_time`, the default is
            the seed's own time.
        temporal_strategy: "uniform" draws among the edges that are early enough, and "last" takes the latest of them.
    """
    request = _checked_request(
        graph,
        seeds,
        fanouts,
        random_seed=random_seed,
        replace=replace,
        disjoint=disjoint,
        seed_time=seed_time,
        temporal_strategy=temporal_strategy,
    )
    if graph.num_sources != graph.num_nodes:
        raise ValueError(f"sample_neighbors needs sources and targets to be the same nodes, but got {graph}")
    sample: Sample = routing.routes.dispatch((request, graph._plain))
    return sample


@hidden_from_dynamo
def sample_hop(graph: Graph, frontier: Tensor, fanout: int, *, random_seed: int, stream: int) -> Hop:
    """The edges that one hop of `sample_neighbors` would take for `frontier`, without numbering their sources.

    Args:
        graph: It may be bipartite, but must have no times.
        stream: The stream of random numbers, from 0 to 2^31 - 1. `sample_neighbors` uses the number of the hop.
    """
    if graph.has_times:
        raise ValueError("sample_hop takes only a graph without times")
    request = _checked_request(graph, frontier, [fanout], random_seed=random_seed)
    hop: Hop = routing.routes.dispatch((request, graph._plain, stream))
    return hop


def draw_random_seed() -> int:
    """A seed from torch's default CPU generator. `torch.manual_seed` sets that, as does a `DataLoader` in a worker."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _checked_request(
    graph: Graph,
    seeds: Tensor,
    fanouts: Sequence[int],
    *,
    random_seed: int | None,
    replace: bool = False,
    disjoint: bool = False,
    seed_time: Tensor | None = None,
    temporal_strategy: str = "uniform",
) -> Request:
    """Check the arguments' types and shapes, and fill in the defaults."""
    break_graph("the size of a sample depends on the data")
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a tkernels.Graph, not {type(graph).__name__}")
    graph = graph._plain
    graph._check_if_changed()
    check_seeds(seeds, seed_time)
    hop_fanouts = checked_fanouts(fanouts)
    has_times = check_times(graph, seed_time, temporal_strategy)
    check_one_device("sample_neighbors", [graph.row, seeds] if seed_time is None else [graph.row, seeds, seed_time])

    seeds = _as_int64(seeds)
    if seed_time is not None:
        seed_time = _as_int64(seed_time)
    elif graph.node_time is not None:
        if graph.num_sources == 0:  # There is no node to clamp to.
            require_inside("seeds", seeds, 0, IndexError)
        # Checking the seeds here would wait for the device. The sampler reports one that is out of range.
        seed_time = graph.node_time[seeds.clamp(0, graph.num_sources - 1)]

    random_seed = draw_random_seed() if random_seed is None else draws.signed(as_int("random_seed", random_seed))
    return Request(
        seeds,
        hop_fanouts,
        random_seed,
        replace=bool(replace),
        disjoint=bool(disjoint) or has_times,
        seed_time=seed_time,
        latest=temporal_strategy == "last",
    )


def _as_int64(vector: Tensor) -> Tensor:
    vector = unwrapped(vector)
    if vector.dtype is torch.int64 and vector.is_contiguous():
        return vector
    return vector.long().contiguous()


def _call_as_op(function: Any, *op_args: Any) -> Tensor:
    """Call `sample_neighbors` with the op's arguments and give the op's results, so that `check` can compare them."""

    def sampler(request: Request, graph: Graph, single_hop_stream: None) -> Any:
        return function(
            graph,
            request.seeds,
            request.fanouts,
            random_seed=request.random_seed,
            replace=request.replace,
            disjoint=request.disjoint,
            seed_time=request.seed_time,
        )

    return sampling_op.emulate_op(sampler, *op_args)


sampling_op.sample_op.serves(sample_neighbors, checked_as=_call_as_op)
