"""The way from a request to the arguments of the typed sampler's op, and from the op's buffers back to a sample.

The buffers are padded to the *room* of each hop, so the host never waits for the device between hops. A hop's room is
the most edges that it could have, up to a limit that the caller chooses. If a sample does not fit, the op says so.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.hiding import Hidden
from tkernels.ops.sampling.rules import (
    FANOUT,
    FIELDS,
    MAX_DEGREE,
    SOURCE,
    TARGET,
    FlatSample,
    Int64Array,
    Rules,
    on_device,
)
from tkernels.ops.sampling.samples import Request
from tkernels.shapes.sampling import EVERY_EDGE

# The hidden keys are padded with this value, which sorts after every real key.
PADDING_KEY = 2**62


class TypedGraphParts(NamedTuple):
    """The tensors of the graph that the kernels read, and those of the request's `Hidden` edges, padded."""

    colptr: Tensor
    row: Tensor
    edge_ids: Any
    edge_time: Tensor | None
    hidden_keys: Tensor | None
    ranks_after: Tensor | None


class RuleVectors(NamedTuple):
    """`Rules` on the device. Each field of the table is a vector, indexed by `hop * edge types + edge type`."""

    first_nodes: Tensor
    source: Tensor
    target: Tensor
    shift: Tensor
    stream: Tensor
    fanout: Tensor
    is_timed: Tensor
    is_weighted: Tensor
    max_degree: Tensor


class TypedPlan(NamedTuple):
    """The parts of a request that are not tensors, and the room of each hop."""

    num_nodes: int
    items: Sequence[int]  # For each hop, the most items that there is room for.
    edges: Sequence[int]  # For each hop, the most edges that there is room for.
    replace: bool
    disjoint: bool
    latest: bool
    tree_stride: int = 0  # See `hiding.Hidden`.


class TypedBuffers(NamedTuple):
    """The tensors of a `FlatSample`, padded."""

    nodes: Tensor
    src: Tensor
    dst: Tensor
    edges: Tensor
    tree: Tensor | None


# From a request to the op's arguments


def make_plan(request: Request, rules: Rules, seed_counts: Int64Array, room: int) -> TypedPlan:
    """Give each hop room for its worst case, but for no more than `room` items and `room` edges."""
    # The frontier's largest size for each node type. It is in floats, because the worst case can overflow an int64.
    frontier_sizes = seed_counts.astype(np.float64)
    items, edges = [], []
    for table in rules.table:
        fanout, degree = table[:, FANOUT], table[:, MAX_DEGREE]
        drawn = fanout * (degree > 0) if request.replace else np.minimum(fanout, degree)
        items_by_rule = frontier_sizes[table[:, TARGET]] * (fanout != 0)
        edges_by_rule = items_by_rule * np.where(fanout == EVERY_EDGE, degree, drawn)
        items.append(int(min(max(items_by_rule.sum(), 1), room)))
        edges.append(int(min(max(edges_by_rule.sum(), 1), room)))

        # Each edge can reach a new node. Without trees, a type has no more new nodes than it has nodes.
        reached = np.bincount(table[:, SOURCE], edges_by_rule, len(frontier_sizes))
        frontier_sizes = np.minimum(reached, room if request.disjoint else np.diff(rules.first_nodes))

    return TypedPlan(
        num_nodes=int(rules.first_nodes[-1]),
        items=tuple(items),
        edges=tuple(edges),
        replace=request.replace,
        disjoint=request.disjoint,
        latest=request.latest,
        tree_stride=0 if request.hidden is None else request.hidden.tree_stride,
    )


def op_arguments(request: Request, graph: Graph, rules: Rules, plan: TypedPlan) -> tuple[Any, ...]:
    """The op's arguments. Its sequences have the fields of `TypedGraphParts`, `RuleVectors` and `TypedBuffers`."""
    seeds = request.seeds
    edges = sum(plan.edges)
    nodes = seeds.shape[0] + (edges if plan.disjoint else min(edges, plan.num_nodes))
    buffers: list[Tensor | None] = [seeds.new_empty(length) for length in (nodes, edges, edges, edges)]
    buffers.append(seeds.new_empty(nodes) if plan.disjoint else None)

    # The random seed and the rules reach the device in one copy. As a tensor, the seed is not part of the call's
    # signature, so every batch can replay the same launches.
    arrays = [np.array([request.random_seed]), rules.first_nodes, *rules.table.reshape(-1, FIELDS).T]
    joined = on_device(np.concatenate(arrays), graph.device)
    random_seed, *rule_vectors = joined.split([len(array) for array in arrays])

    graph_parts = graph.colptr, graph.row, graph.edge_ids, graph.edge_time, *_padded(request.hidden)
    return graph_parts, seeds, request.seed_time, random_seed, rule_vectors, plan, buffers


def _padded(hidden: Hidden | None) -> tuple[Tensor | None, Tensor | None]:
    """The hidden keys and their `ranks_after`, padded to a power of two so that batches share a signature."""
    if hidden is None:
        return None, None
    count = len(hidden.keys)
    padding = (0, (1 << count.bit_length()) - count)
    return pad(hidden.keys, padding, value=PADDING_KEY), pad(hidden.ranks_after(), padding, value=PADDING_KEY)


# From the op's buffers to a sample


def read_result(args: Sequence[Any], sizes: Tensor, rules: Rules) -> FlatSample | None:
    """The sample that the op left in its buffers, or None if it did not fit. This waits for the device.

    Args:
        args: The op's arguments.
        sizes: What the op returned.
    """
    failed, *counts = sizes.tolist()
    if failed:
        return None

    hops, edge_types, _ = rules.table.shape
    node_counts, edge_counts = np.split(np.array(counts, np.int64), [len(counts) - hops * edge_types])
    num_nodes, num_edges = int(node_counts.sum()), int(edge_counts.sum())
    nodes, src, dst, edges, tree = args[-1]
    return FlatSample(
        nodes=nodes[:num_nodes],
        src=src[:num_edges],
        dst=dst[:num_edges],
        edges=edges[:num_edges],
        tree=None if tree is None else tree[:num_nodes],
        node_counts=node_counts.reshape(hops + 1, -1),
        edge_counts=edge_counts.reshape(hops, -1),
    )
