"""The baseline of typed, temporal sampling: a composition of torch ops that takes each node's latest edges.

Like our sampler, it handles all the edge types of a hop together, and it works on our own index of the graph. In that
index all node types share one numbering, and each edge type has a column for every node of its target type.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.ops.sampling.ragged import positions_in, spread
from tkernels.ops.sampling.rules import SHIFT, TARGET, Rules
from tkernels.ops.sampling.typed_graph import TypedGraph

# Every time lies from 0 up to this.
SECONDS = 1000 * 86_400


class PreparedTypes(NamedTuple):
    """All that the baseline can compute before it sees a batch."""

    colptr: Tensor
    row: Tensor
    edge_ids: Any
    # Each edge's column and time as one ascending key, so that one search finds where every time window ends.
    timeline: Tensor
    # The first id of each node type, and the end of the last.
    first_nodes: Tensor
    # For each edge type: its target's node type, and what to add to a target node's id to get its column.
    targets: Tensor
    shifts: Tensor


def prepare(typed: TypedGraph, rules: Rules, device: torch.device) -> PreparedTypes:
    graph = typed.graph
    assert graph.edge_time is not None
    column_of_edge = torch.repeat_interleave(graph.colptr.diff().long())
    return PreparedTypes(
        colptr=graph.colptr,
        row=graph.row,
        edge_ids=graph.edge_ids,
        timeline=column_of_edge * SECONDS + graph.edge_time,
        first_nodes=torch.tensor(rules.first_nodes, device=device),
        targets=torch.tensor(rules.table[0, :, TARGET], device=device),
        shifts=torch.tensor(rules.table[0, :, SHIFT], device=device),
    )


def sample_latest(
    typed: TypedGraph, prepared: PreparedTypes, seeds: Tensor, seed_time: Tensor, fanouts: Sequence[int]
) -> list[Tensor]:
    """Return the nodes of each node type, and then the `src`, the `dst` and the edge ids of each edge type.

    The seeds must be of the first node type, whose ids are the same in the shared numbering. Nothing is drawn at
    random, so no node may have more edges than the fanout in an edge type without times.
    """
    colptr, row, edge_ids, timeline, first_nodes, targets, shifts = prepared
    nodes = seeds
    tree = positions_in(seeds)  # For each node, the seed that it descends from.
    frontier_start = 0
    hops = []

    for fanout in fanouts:
        known = len(nodes)

        # Pair each node of the frontier, the `owner`, with each edge type that leads to it.
        node_type = torch.bucketize(nodes[frontier_start:], first_nodes[1:], right=True)
        edge_type, owner = (targets[:, None] == node_type).nonzero(as_tuple=True)
        owner += frontier_start

        # For each pair, take the last `fanout` edges up to the seed's time.
        column = nodes[owner] + shifts[edge_type]
        end = torch.searchsorted(timeline, column * SECONDS + seed_time[tree[owner]], right=True)
        start = torch.maximum(colptr[column], end - fanout)
        pair, offset = spread(end - start)
        places = start[pair] + offset
        owner = owner[pair]
        nodes = torch.cat([nodes, row[places]])
        tree = torch.cat([tree, tree[owner]])

        # Within each tree, keep only the first appearance of a node.
        distinct, inverse = (tree * first_nodes[-1] + nodes).unique(return_inverse=True)
        positions = positions_in(inverse)
        unseen = positions.new_full(distinct.shape, len(positions))
        first = unseen.scatter_reduce_(0, inverse, positions, "amin")[inverse]
        is_new = first == positions
        src = (is_new.cumsum(0) - 1)[first[known:]]
        hops.append((edge_type[pair], src, owner, edge_ids[places].long()))

        kept = is_new.nonzero()[:, 0]
        nodes = nodes[kept]
        tree = tree[kept]
        frontier_start = known

    edge_type, src, dst, edges = map(torch.cat, zip(*hops, strict=True))
    return _split_by_type(typed, prepared, nodes, edge_type, src=src, dst=dst, edges=edges)


def _split_by_type(
    typed: TypedGraph,
    prepared: PreparedTypes,
    nodes: Tensor,
    edge_type: Tensor,
    *,
    src: Tensor,
    dst: Tensor,
    edges: Tensor,
) -> list[Tensor]:
    """Turn a sample in the shared numbering into a tensor for each type, numbered within that type."""
    first_nodes = prepared.first_nodes
    node_type, node_order = torch.bucketize(nodes, first_nodes[1:], right=True).sort(stable=True)
    edge_type, edge_order = edge_type.sort(stable=True)
    node_bounds = torch.searchsorted(node_type, positions_in(first_nodes))
    within_type = torch.empty_like(nodes).scatter_(0, node_order, positions_in(nodes) - node_bounds[node_type])
    edge_bounds = torch.searchsorted(edge_type, positions_in(prepared.targets)).tolist()[1:]

    edge_results = []
    for values in (within_type[src], within_type[dst], edges):
        parts = values[edge_order].tensor_split(edge_bounds)
        edge_results += [parts[at] for at in typed.edge_types.values()]
    node_results = (nodes[node_order] - first_nodes[node_type]).tensor_split(node_bounds.tolist()[1:-1])
    return [*node_results, *edge_results]
