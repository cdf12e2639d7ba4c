"""The baseline of `sample_neighbors`: sampling without replacement in torch ops, written for speed on a GPU.

The baseline is given all that can be computed ahead of a batch, even its random numbers. So it pays nothing for them,
and it gives exactly the same sample as we do.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.ops.sampling import draws
from tkernels.ops.sampling.graph import Graph

# Every time lies from 0 up to this.
TIME_SPAN = 2**20
_UNSEEN = 2**31 - 1


class Prepared(NamedTuple):
    """All that the baseline can compute before it sees a batch."""

    colptr: Tensor
    row: Tensor
    edge_ids: Tensor
    # Each edge's target and time as one ascending key, so that one search finds where every time window ends.
    # It is None for a graph without times.
    timeline: Tensor | None
    # For each node, its first position in the batch. This buffer saves a sort, and is reset after each batch.
    first_seen: Tensor
    # For each hop, numbers from [0, 1) with the shape `[most nodes before the hop, fanout]`.
    uniforms: list[Tensor]


def prepare(graph: Graph, seeds: int, fanouts: Sequence[int], random_seed: int) -> Prepared:
    graph = graph._plain  # The graph's public tensors are watched for edits, which would slow torch's ops.
    assert graph.edge_ids is not None

    uniforms = []
    most_nodes = 0
    largest_frontier = seeds
    for hop, fanout in enumerate(fanouts):
        most_nodes += largest_frontier
        largest_frontier *= fanout
        states = draws.node_states(random_seed, hop, torch.arange(most_nodes, device=graph.device))
        steps = draws.step(states[:, None], torch.arange(fanout, device=graph.device))
        uniforms.append(draws.uniform(steps))

    timeline = None
    if graph.edge_time is not None:
        timeline = torch.repeat_interleave(graph.colptr.diff()) * TIME_SPAN + graph.edge_time
    first_seen = torch.full((graph.num_nodes,), _UNSEEN, dtype=torch.int32, device=graph.device)
    return Prepared(graph.colptr, graph.row, graph.edge_ids, timeline, first_seen, uniforms)


def sample_neighbors(prepared: Prepared, seeds: Tensor, seed_time: Tensor | None) -> list[Tensor]:
    """Return `[nodes, src, dst, edges]`.

    The seeds and the neighbours of every hop form one sequence, with repeats. `codes` gives each first appearance in
    that sequence its number in the result. With times, each seed grows a tree of its own, so a node is a repeat only
    within its tree.
    """
    colptr, row, edge_ids, timeline, first_seen, uniforms = prepared
    has_trees = timeline is not None
    codes = torch.arange(len(seeds), device=seeds.device)
    tree = codes  # For each node of the frontier, the seed that it descends from.
    if has_trees:
        keys = [tree * len(colptr) + seeds]
    else:
        keys = [seeds]
        first_seen.scatter_reduce_(0, seeds, codes.int(), "amin")

    nodes = [seeds]
    hops = []
    frontier_start = 0
    for hop_uniforms in uniforms:
        frontier = nodes[-1]
        known = frontier_start + len(frontier)

        # Pick edges from each frontier node's window.
        start = colptr[frontier]
        if timeline is None or seed_time is None:
            end = colptr[1:][frontier]
        else:
            end = torch.searchsorted(timeline, frontier * TIME_SPAN + seed_time[tree], right=True)
        owner, places = _pick(start, end - start, hop_uniforms[frontier_start:known])
        neighbors = row[places].long()
        if has_trees:
            tree = tree[owner]
            keys.append(tree * len(colptr) + neighbors)
        else:
            keys.append(neighbors)

        # Number the neighbours that appear for the first time.
        positions = torch.arange(len(codes), len(codes) + len(places), dtype=torch.int32, device=seeds.device)
        first = _first_positions(prepared, keys, positions)
        is_new = first == positions
        codes = torch.cat([codes, is_new.cumsum(0).add_(known - 1)])
        hops.append((codes.index_select(0, first), owner + frontier_start, edge_ids[places]))

        # They are the next frontier.
        new = is_new.nonzero()[:, 0]
        nodes.append(neighbors[new])
        if has_trees:
            tree = tree[new]
        frontier_start = known

    found = torch.cat(nodes)
    if not has_trees:
        first_seen.index_fill_(0, found, _UNSEEN)
    src, dst, edges = [torch.cat(parts).long() for parts in zip(*hops, strict=True)]
    return [found, src, dst, edges]


def _pick(start: Tensor, degree: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Pick distinct edges of each node by Floyd's method, making one draw for all the nodes at a time.

    Returns each picked edge's node, as an index into `start`, and the edge's place in the graph.
    """
    fanout = uniforms.shape[1]
    draw_number = torch.arange(fanout, device=start.device)
    spare = (degree - fanout).clamp_(min=0)[:, None]

    # Each draw is from 0 to its `largest`. A node with no edges to spare takes them all, in order.
    largest = spare + draw_number
    picks = torch.where(spare > 0, (uniforms * (largest + 1)).long(), draw_number)

    # A draw that repeats an earlier one takes its `largest`, which no earlier draw could reach.
    for at in range(1, fanout):
        drawn = picks[:, at : at + 1]
        is_repeat = (picks[:, :at] == drawn).any(1, keepdim=True)
        drawn.copy_(torch.where(is_repeat, largest[:, at : at + 1], drawn))

    owner, column = (draw_number < degree[:, None]).nonzero(as_tuple=True)
    return owner, picks.add_(start[:, None])[owner, column]


def _first_positions(prepared: Prepared, keys: list[Tensor], positions: Tensor) -> Tensor:
    """For each key of the newest hop, return the position where it first appears among the keys of all hops."""
    if prepared.timeline is None:
        return prepared.first_seen.scatter_reduce_(0, keys[-1], positions, "amin").index_select(0, keys[-1])

    # A key is a pair of a tree and a node, and there are too many of those for a buffer.
    distinct, inverse = torch.cat(keys).unique(return_inverse=True)
    all_positions = torch.arange(len(inverse), dtype=torch.int32, device=inverse.device)
    first = all_positions.new_full(distinct.shape, _UNSEEN).scatter_reduce_(0, inverse, all_positions, "amin")
    return first.index_select(0, inverse[len(inverse) - len(positions) :])
