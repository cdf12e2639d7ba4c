"""The tuning key of the plain sampler's op, and random arguments for a given key."""

from typing import Any

import torch
from torch import Tensor

from tkernels.core.keys import Key, bucket
from tkernels.language.addressing import ceil_div
from tkernels.ops.random_inputs import Draw, size_in
from tkernels.ops.sampling.gpu.sampling_buffers import GraphParts, SamplePlan, op_arguments
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.samples import Request
from tkernels.shapes.sampling import EVERY_EDGE

_TIME_SPAN = 1000
# The seeds' times are this much later than the graph's, so that most edges are early enough to be taken.
_SEED_TIME_LEAD = 300


def key_of(graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, plan: SamplePlan, *_: object) -> Key:
    """The coarse description of a call under which a tuned config is stored."""
    parts = GraphParts(*graph)
    layout = "trees" if plan.disjoint else "shared"
    if plan.single_hop_stream is not None:
        layout = "one hop"

    times = "none"
    if seed_time is not None:
        times = "edge" if parts.node_time is None else "node"

    edges = sum(plan.capacities)
    fanout = plan.fanouts[-1]  # The last hop has most of the work.
    if fanout == EVERY_EDGE:
        fanout = ceil_div(parts.row.shape[0], parts.colptr.shape[0] - 1)  # The mean degree.
    return {"layout": layout, "times": times, "edges": bucket(edges), "fanout": bucket(min(fanout, edges))}


def inputs_for(key: Key, device: torch.device, seed: int) -> tuple[Any, ...]:
    """Random arguments that have this key, for tuning and checking. Their shapes do not depend on `seed`."""
    draw = Draw(device, seed)
    is_single_hop = key["layout"] == "one hop"
    fanout = max(size_in(key, "fanout"), 1)
    if is_single_hop:
        fanouts: tuple[int, ...] = (fanout,)
        edges_per_seed = fanout
    else:
        fanouts = (min(fanout, 3), fanout)
        edges_per_seed = fanouts[0] * (fanout + 1)
    num_seeds = max(size_in(key, "edges") // edges_per_seed, 1)
    num_nodes = 6 * num_seeds + 8

    graph = _random_graph(draw, num_nodes, fanout, times=key["times"])
    graph.max_degree = graph.num_edges  # The true degree would make the capacities depend on `seed`.
    seed_time = random_seed_times(draw, num_seeds) if graph.has_times else None
    seeds = draw.indices((num_seeds,), num_nodes)
    request = Request(seeds, fanouts, seed, disjoint=key["layout"] == "trees", seed_time=seed_time)

    args = op_arguments(graph, request, single_hop_stream=0 if is_single_hop else None)
    assert args is not None
    return args


def _random_graph(draw: Draw, num_nodes: int, fanout: int, times: object) -> Graph:
    """A graph whose mean degree is twice the fanout. `times` is the key's field of that name."""
    targets = random_targets(draw, num_nodes, mean_degree=2 * fanout)
    edge_time = random_times(draw, len(targets)) if times == "edge" else None
    node_time = random_times(draw, num_nodes) if times == "node" else None
    sources = draw.indices(targets.shape, num_nodes)
    return Graph(torch.stack([sources, targets]), num_nodes, edge_time=edge_time, node_time=node_time)._plain


def random_targets(draw: Draw, num_nodes: int, mean_degree: int) -> Tensor:
    """The targets of a graph's edges. Half are uniform, and half are skewed so that the graph has hubs."""
    half = num_nodes * mean_degree // 2
    return torch.cat([draw.indices((half,), num_nodes), draw.skewed_indices(half, num_nodes)])


def random_times(draw: Draw, count: int) -> Tensor:
    return draw.indices((count,), _TIME_SPAN)


def random_seed_times(draw: Draw, count: int) -> Tensor:
    return random_times(draw, count) + _SEED_TIME_LEAD
