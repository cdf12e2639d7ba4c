"""The tuning key of the typed sampler's op, and random arguments for a given key."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.core.keys import Key, bucket
from tkernels.ops.random_inputs import Draw, size_in
from tkernels.ops.sampling.gpu.sampling_tuning import random_seed_times, random_targets, random_times
from tkernels.ops.sampling.gpu.typed_buffers import make_plan, op_arguments
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.samples import Request
from tkernels.ops.sampling.typed_graph import Relation, TypedGraph


def key_of(graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, rules: Any, plan: Any, _: Any) -> Key:
    """The coarse description of a call under which a tuned config is stored."""
    if seed_time is not None:
        layout = "timed trees"
    elif plan.disjoint:
        layout = "trees"
    else:
        layout = "shared"
    return {"layout": layout, "edges": bucket(sum(plan.edges))}


def inputs_for(key: Key, device: torch.device, seed: int) -> tuple[Any, ...]:
    """Random arguments that have this key, for tuning and checking. Their shapes do not depend on `seed`."""
    draw = Draw(device, seed)
    edges = max(size_in(key, "edges"), 2)
    is_timed = key["layout"] == "timed trees"

    # Two edge types lead to each node. So fanouts of 2 and 4 give a seed 4 + 32 edges, and a fanout of 1 gives it 2.
    fanouts, edges_per_seed = ((2, 4), 36) if edges >= 36 else ((1,), 2)
    num_seeds = edges // edges_per_seed
    nodes_per_type = 6 * num_seeds + 8
    typed = _random_graph(draw, nodes_per_type, is_timed)
    rules = typed.rules(dict.fromkeys(typed.edge_types, fanouts), len(fanouts))

    seed_time = random_seed_times(draw, num_seeds) if is_timed else None
    seeds = draw.indices((num_seeds,), nodes_per_type)  # They are all of the first type.
    request = Request(seeds, fanouts=(), random_seed=seed, disjoint=key["layout"] != "shared", seed_time=seed_time)
    plan = make_plan(request, rules, seed_counts=np.array([num_seeds, 0, 0]), room=edges)

    # The last hop gets the remaining room, so that the total is exactly the key's.
    earlier_hops = plan.edges[:-1]
    plan = plan._replace(edges=(*earlier_hops, edges - sum(earlier_hops)))
    return op_arguments(request, typed.graph, rules, plan)


def _random_graph(draw: Draw, nodes_per_type: int, is_timed: bool) -> TypedGraph:
    """A graph with three node types, and an edge type in each direction between any two of them."""
    relations = {}
    for source, target in ("ab", "ba", "bc", "cb", "ca", "ac"):
        targets = random_targets(draw, nodes_per_type, mean_degree=8)
        edge_time = random_times(draw, len(targets)) if is_timed else None
        sources = draw.indices(targets.shape, nodes_per_type)
        graph = Graph(torch.stack([sources, targets]), nodes_per_type, edge_time=edge_time)
        relations[source + target] = Relation(source, target, graph)
    return TypedGraph(dict.fromkeys("abc", nodes_per_type), relations)
