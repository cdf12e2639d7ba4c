"""Neighbour sampling without replacement as a composition of torch ops, written for speed on a GPU.

It is given all that can be made ahead of a batch, even its random numbers. So it pays nothing for them, and gives the
same sample as we do.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.ops.sampling import draws
from tkernels.ops.sampling.graph import Graph

# Times lie from 0 up to this.
TIME_SPAN = 2**20
_UNSEEN = 2**31 - 1


class Prepared(NamedTuple):
    colptr: Tensor
    row: Tensor
    edge_ids: Tensor
    # Each edge's target and time as one ascending key, so that one search finds where every window ends.
    timeline: Tensor | None
    # For each node, where it first appears. It takes the place of a sort, and is restored after each batch.
    first_seen: Tensor
    # For each hop, `[positions, fanout]` numbers from [0, 1).
    uniforms: list[Tensor]


def prepare(graph: Graph, seeds: int, fanouts: Sequence[int], random_seed: int) -> Prepared:
    graph = graph._plain  # Watched tensors would slow torch's ops.
    assert graph.edge_ids is not None
    uniforms, positions, width = [], 0, seeds
    for hop, fanout in enumerate(fanouts):
        positions, width = positions + width, width * fanout
        states = draws.node_states(random_seed, hop, torch.arange(positions, device=graph.device))
        uniforms.append(draws.uniform(draws.step(states[:, None], torch.arange(fanout, device=graph.device))))
    timeline = None
    if graph.edge_time is not None:
        timeline = torch.repeat_interleave(graph.colptr.diff()) * TIME_SPAN + graph.edge_time
    first_seen = torch.full((graph.num_nodes,), _UNSEEN, dtype=torch.int32, device=graph.device)
    return Prepared(graph.colptr, graph.row, graph.edge_ids, timeline, first_seen, uniforms)


def _pick(start: Tensor, degree: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Floyd's method, a draw of all the nodes at a time. Returns each edge's node and its place."""
    number = torch.arange(uniforms.shape[1], device=start.device)
    spare = (degree - len(number)).clamp_(min=0)[:, None]
    last = spare + number
    picks = torch.where(spare > 0, (uniforms * (last + 1)).long(), number)
    for at in range(1, len(number)):
        drawn = picks[:, at : at + 1]
        drawn.copy_(torch.where((picks[:, :at] == drawn).any(1, keepdim=True), last[:, at : at + 1], drawn))
    owner, column = (number < degree[:, None]).nonzero(as_tuple=True)
    return owner, picks.add_(start[:, None])[owner, column]


def _first_positions(prepared: Prepared, keys: list[Tensor], positions: Tensor) -> Tensor:
    """Where each of the newest keys first appears among them all."""
    if prepared.timeline is None:
        return prepared.first_seen.scatter_reduce_(0, keys[-1], positions, "amin").index_select(0, keys[-1])
    # Trees have too many keys for a buffer.
    distinct, inverse = torch.cat(keys).unique(return_inverse=True)
    every = torch.arange(len(inverse), dtype=torch.int32, device=inverse.device)
    first = every.new_full(distinct.shape, _UNSEEN).scatter_reduce_(0, inverse, every, "amin")
    return first.index_select(0, inverse[len(inverse) - len(positions) :])


def sample_neighbors(prepared: Prepared, seeds: Tensor, seed_time: Tensor | None) -> list[Tensor]:
    """`[nodes, src, dst, edges]`."""
    colptr, row, edge_ids, timeline, first_seen, uniforms = prepared
    tree = codes = torch.arange(len(seeds), device=seeds.device)
    keys = [seeds if timeline is None else tree * len(colptr) + seeds]
    if timeline is None:
        first_seen.scatter_reduce_(0, seeds, codes.int(), "amin")
    nodes, hops, begin = [seeds], [], 0
    for numbers in uniforms:
        frontier = nodes[-1]
        start, known = colptr[frontier], begin + len(frontier)
        if timeline is None or seed_time is None:
            end = colptr[1:][frontier]
        else:
            end = torch.searchsorted(timeline, frontier * TIME_SPAN + seed_time[tree], right=True)
        owner, places = _pick(start, end - start, numbers[begin:known])
        neighbors = row[places].long()
        tree = tree if timeline is None else tree[owner]
        keys.append(neighbors if timeline is None else tree * len(colptr) + neighbors)
        positions = torch.arange(len(codes), len(codes) + len(places), dtype=torch.int32, device=seeds.device)
        first = _first_positions(prepared, keys, positions)
        is_new = first == positions
        codes = torch.cat([codes, is_new.cumsum(0).add_(known - 1)])
        hops.append((codes.index_select(0, first), owner + begin, edge_ids[places]))
        new = is_new.nonzero()[:, 0]
        nodes.append(neighbors[new])
        tree, begin = tree if timeline is None else tree[new], known
    found = torch.cat(nodes)
    if timeline is None:
        first_seen.index_fill_(0, found, _UNSEEN)
    return [found, *[torch.cat(parts).long() for parts in zip(*hops, strict=True)]]
