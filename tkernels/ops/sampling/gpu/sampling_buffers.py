"""The way from a request to the arguments of the plain sampler's op, and from the op's buffers back to a sample.

The host does not know how large a sample will be. So it pads the buffers to each hop's *capacity*, the most edges that
the hop could have, and never waits for the device between hops. Where that bound is of no use, as with a fanout of -1,
the buffers *grow* instead: the launcher waits for each hop's size, and then makes room for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.language.addressing import ceil_div
from tkernels.ops.sampling.gpu.shared_launches import MOST_IDS
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.shapes.sampling import EVERY_EDGE

# Padding takes about 50 bytes for each edge of capacity. Past this many edges, growing is the smaller cost.
MOST_PADDED_EDGES = 2**26
# A result is copied out of its buffer, to free it, if more than this many entries and more than half are unused.
_WORTH_FREEING = 2**20


class GraphParts(NamedTuple):
    """The attributes of a `Graph` that the kernels read."""

    colptr: Tensor
    row: Tensor
    edge_ids: Tensor | None
    edge_time: Tensor | None
    node_time: Tensor | None
    num_sources: int


class SamplePlan(NamedTuple):
    """The parts of a request that are not tensors, and the size of the work."""

    fanouts: Sequence[int]
    # One for each hop. If the buffers grow, these are only estimates, for the tuning key.
    capacities: Sequence[int]
    replace: bool
    disjoint: bool
    latest: bool
    # If it is given, the op draws one hop from this stream of random numbers, and does not number the hop's nodes.
    single_hop_stream: int | None


class Buffers(NamedTuple):
    """The tensors of a `Sample`, padded. One that the call does not need is None.

    A single hop keeps its counts in `nodes` and its neighbours in `src`.
    """

    nodes: Any
    tree: Any
    src: Any
    dst: Any
    edges: Any


@dataclass
class GrowingBuffers:
    """The argument in which a launcher leaves the buffers that it has grown.

    It is unhashable, so the dispatcher keeps no plan of such a call, and never replays one.
    """

    buffers: Buffers | None = None


# From a request to the op's arguments


def op_arguments(graph: Graph, request: Request, single_hop_stream: int | None = None) -> tuple[Any, ...] | None:
    """The op's arguments, or None if the sample can have no edge or there are too many seeds for the kernels."""
    num_seeds = request.seeds.shape[0]
    capacities = _capacities(graph, request, graph.max_degree)
    if not capacities or num_seeds >= MOST_IDS - MOST_PADDED_EDGES:
        return None

    fanouts = request.fanouts[: len(capacities)]
    most_edges = sum(capacities)
    if not (request.replace or request.disjoint):  # After the first hop, no edge can be taken twice.
        most_edges = min(most_edges, capacities[0] + graph.num_edges)
    grows = EVERY_EDGE in fanouts or most_edges > MOST_PADDED_EDGES
    if grows:
        mean_degree = ceil_div(graph.num_edges, graph.num_nodes)
        capacities = _capacities(graph, request, mean_degree)
    plan = SamplePlan(fanouts, tuple(capacities), request.replace, request.disjoint, request.latest, single_hop_stream)

    device = request.seeds.device
    if grows:
        growing = GrowingBuffers()
        buffers: list[Tensor | None] = [None] * len(Buffers._fields)
    else:
        growing = None
        buffers = [
            None if length is None else torch.empty(size=(length,), dtype=torch.int64, device=device)
            for length in buffer_lengths(most_edges, num_seeds, graph.num_nodes, plan)
        ]

    parts = GraphParts(graph.colptr, graph.row, graph.edge_ids, graph.edge_time, graph.node_time, graph.num_sources)
    # As a tensor, the seed is not part of the call's signature, so every batch can replay the same launches.
    random_seed = torch.full((), request.random_seed, dtype=torch.int64, device=device)
    return parts, request.seeds, request.seed_time, random_seed, plan, buffers, growing


def _capacities(graph: Graph, request: Request, degree: int) -> list[int]:
    """The most edges of each hop, if no node has more than `degree`. The list ends before a hop that can have none."""
    num_seeds = request.seeds.shape[0]
    num_trees = num_seeds if request.disjoint else 1
    frontier_size = num_seeds
    capacities: list[int] = []
    for fanout in request.fanouts:
        with_replacement = request.replace and fanout != EVERY_EDGE
        if fanout == EVERY_EDGE:
            edges = frontier_size * degree
        elif with_replacement and degree:
            edges = frontier_size * fanout
        else:
            edges = frontier_size * min(fanout, degree)

        # Only the seeds can repeat. So after the first hop, a tree takes each edge of the graph once at most.
        if capacities and not with_replacement:
            edges = min(edges, graph.num_edges * num_trees)
        if edges == 0:
            break
        capacities.append(min(edges, MOST_IDS))
        frontier_size = most_new_nodes(capacities[-1], num_seeds, graph.num_nodes, request.disjoint)
    return capacities


def most_new_nodes(edges: int, num_seeds: int, num_nodes: int, disjoint: bool) -> int:
    """The most nodes that so many edges can add to a sample. A tree holds each node of the graph once at most."""
    num_trees = num_seeds if disjoint else 1
    return min(edges, num_nodes * num_trees)


def buffer_lengths(edges: int, num_seeds: int, num_nodes: int, plan: SamplePlan) -> tuple[int | None, ...]:
    """The length of each of the `Buffers` for a sample of so many edges, or None for a buffer that is not needed."""
    if plan.single_hop_stream is not None:
        return num_seeds, None, edges, None, edges
    nodes = num_seeds + most_new_nodes(edges, num_seeds, num_nodes, plan.disjoint)
    trees = nodes if plan.disjoint else None
    return nodes, trees, edges, edges, edges


# From the op's buffers to a sample


def read_result(args: Sequence[Any], totals: Tensor, hops: int) -> Sample | Hop | None:
    """The sample that the op left in its buffers, or None if the kernels gave up. This waits for the device.

    Args:
        args: The op's arguments.
        totals: What the op returned.
        hops: How many hops were requested. The plan leaves out those that can have no edge.
    """
    *_, plan, buffers, growing = args
    failed, *running_totals = totals.tolist()
    if failed:
        return None

    nodes, tree, src, dst, edges = buffers if growing is None else growing.buffers
    node_totals = running_totals[0::2]
    edge_totals = running_totals[1::2]
    num_nodes, num_edges = node_totals[-1], edge_totals[-1]
    if plan.single_hop_stream is not None:
        return Hop(counts=nodes, neighbors=_trimmed(src, num_edges), edges=_trimmed(edges, num_edges))

    empty_hops = [0] * (hops - len(plan.fanouts))
    return Sample(
        nodes=_trimmed(nodes, num_nodes),
        src=_trimmed(src, num_edges),
        dst=_trimmed(dst, num_edges),
        edges=_trimmed(edges, num_edges),
        nodes_per_hop=[after - before for before, after in pairwise(node_totals)] + empty_hops,
        edges_per_hop=[after - before for before, after in pairwise(edge_totals)] + empty_hops,
        tree=None if tree is None else _trimmed(tree, num_nodes),
    )


def _trimmed(buffer: Tensor, length: int) -> Tensor:
    """The start of a buffer: a view, or a copy if a view would keep much unused memory alive."""
    unused = buffer.shape[0] - length
    if unused > max(length, _WORTH_FREEING):
        return buffer[:length].clone()
    return buffer[:length]
