"""Neighbour sampling in plain torch: the oracle, and the path of any device that has no faster one.

`draws` defines which edges are taken.
"""

import torch
from torch import Tensor

from tkernels.ops.sampling import draws
from tkernels.ops.sampling.graph import Graph, require_columns, require_inside
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.shapes.sampling import EVERY_EDGE, require_sample_fits


def _positions(values: Tensor) -> Tensor:
    return torch.arange(len(values), device=values.device)


def _spread(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For `counts[i]` items of each owner i, end to end: each item's owner, and its number among the owner's."""
    total = int(counts.sum())
    require_sample_fits(total)
    owner = torch.repeat_interleave(counts, output_size=total)
    return owner, _positions(owner) - (counts.cumsum(0) - counts)[owner]


def _first_appearances(keys: Tensor) -> Tensor:
    ordered, order = keys.sort(stable=True)
    return torch.empty_like(order).scatter_(0, order, order[torch.searchsorted(ordered, ordered)])


def _sources_at(graph: Graph, places: Tensor) -> Tensor:
    sources = graph.row[places].long()
    require_inside("row", sources, graph.num_sources)
    return sources


def _times_at(graph: Graph, places: Tensor) -> Tensor:
    if graph.edge_time is not None:
        return graph.edge_time[places]
    assert graph.node_time is not None
    return graph.node_time[_sources_at(graph, places)]


def _windows(graph: Graph, nodes: Tensor, limits: Tensor | None, latest: int) -> tuple[Tensor, Tensor]:
    """Where each node's eligible edges start, and how many they are: at most `latest`, unless that is -1."""
    start, end = graph.colptr[nodes].long(), graph.colptr[nodes + 1].long()
    require_columns(start, end, graph.num_edges)
    if limits is not None:
        low = start.clone()
        while len(searching := (low < end).nonzero()[:, 0]):
            middle = (low[searching] + end[searching]) >> 1
            is_eligible = _times_at(graph, middle) <= limits[searching]
            low[searching] = torch.where(is_eligible, middle + 1, low[searching])
            end[searching] = torch.where(is_eligible, end[searching], middle)
    if latest != EVERY_EDGE:
        start = torch.maximum(start, end - latest)
    return start, end - start


def _floyd(drawn: Tensor, number: Tensor, spare: Tensor, owner: Tensor) -> Tensor:
    """The offsets that Floyd's method takes. `spare` is the degree less the fanout."""
    # Ranks keep the key within 64 bits, whatever the degrees.
    is_taken = _first_appearances(owner * len(drawn) + _first_appearances(drawn)) != _positions(drawn)
    link = _positions(drawn) + torch.where(drawn >= spare, drawn - spare - number, 0)
    while True:
        is_taken = is_taken | is_taken[link]
        if torch.equal(further := link[link], link):
            return torch.where(is_taken, spare + number, drawn)
        link = further


def _uniform_offsets(states: Tensor, degree: Tensor, fanout: int, replace: bool) -> tuple[Tensor, Tensor]:
    if fanout == EVERY_EDGE:
        return _spread(degree)
    owner, number = _spread((degree > 0) * fanout if replace else degree.clamp(max=fanout))
    words, degree = draws.step(states[owner], number), degree[owner]
    if replace:
        return owner, draws.below(words, degree)
    spare = (degree - fanout).clamp(min=0)
    drawn = torch.where(spare > 0, draws.below(words, spare + number + 1), number)
    return owner, _floyd(drawn, number, spare, owner)


def _weighted_offsets(
    weights: Tensor, states: Tensor, start: Tensor, degree: Tensor, fanout: int, replace: bool
) -> tuple[Tensor, Tensor]:
    owner, offset = _spread(degree)
    weight = weights[start[owner] + offset].double()
    kept = (weight > 0).nonzero()[:, 0]
    owner, offset, weight = owner[kept], offset[kept], weight[kept]
    if fanout == EVERY_EDGE:
        return owner, offset
    degree = torch.bincount(owner, minlength=len(degree))
    last = degree.cumsum(0) - 1
    first = last + 1 - degree
    if replace:
        # Scaled, so that one node's large weights do not swamp the next node's in the running sum.
        weight /= weight.new_zeros(len(degree)).scatter_reduce_(0, owner, weight, "amax")[owner]
        sums = torch.cat([weight.new_zeros(1), weight.cumsum(0)])
        owner, number = _spread((degree > 0) * fanout)
        first, last = first[owner], last[owner]
        point = sums[first].lerp(sums[last + 1], draws.uniform(draws.step(states[owner], number)))
        return owner, offset[(torch.searchsorted(sums, point, right=True) - 1).clamp(first, last)]
    # Each edge waits an exponential time at the rate of its weight, and the first to arrive are taken.
    order = (draws.uniform(draws.step(states[owner], offset)).log().neg().log() - weight.log()).argsort(stable=True)
    order = order[owner[order].argsort(stable=True)]
    taken = order[_positions(owner) - first[owner] < fanout]
    return owner[taken], offset[taken]


def _expand(graph: Graph, request: Request, stream: int, first_position: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each edge taken: which of the request's seeds it was taken for, its source and its number."""
    (fanout,) = request.fanouts
    start, degree = _windows(graph, request.seeds, request.seed_time, fanout if request.latest else EVERY_EDGE)
    states = draws.node_states(request.random_seed, stream, _positions(start) + first_position)
    if graph.edge_weight is None:
        owner, offset = _uniform_offsets(states, degree, fanout, request.replace)
    else:
        owner, offset = _weighted_offsets(graph.edge_weight, states, start, degree, fanout, request.replace)
    places = start[owner] + offset
    return owner, _sources_at(graph, places), places if graph.edge_ids is None else graph.edge_ids[places].long()


def sample_hop(graph: Graph, request: Request, stream: int, first_position: int) -> Hop:
    """The request has one fanout, and its seeds are the frontier."""
    require_inside("seeds", request.seeds, graph.num_nodes, IndexError)
    owner, neighbors, edges = _expand(graph, request, stream, first_position)
    return Hop(torch.bincount(owner, minlength=len(request.seeds)), neighbors, edges)


def sample(graph: Graph, request: Request) -> Sample:
    require_inside("seeds", request.seeds, graph.num_nodes, IndexError)
    nodes = request.seeds.clone()
    tree = _positions(nodes) if request.disjoint else torch.zeros_like(nodes)
    nodes_per_hop, edges_per_hop, hops = [len(nodes)], [], [[nodes[:0]] * 3]
    for hop, fanout in enumerate(request.fanouts):
        known = len(nodes)
        begin = known - nodes_per_hop[-1]
        limits = None if request.seed_time is None else request.seed_time[tree[begin:]]
        frontier = request._replace(seeds=nodes[begin:], fanouts=(fanout,), seed_time=limits)
        owner, neighbors, edges = _expand(graph, frontier, hop, begin)
        edges_per_hop.append(len(edges))
        require_sample_fits(nodes_per_hop[0] + sum(edges_per_hop))
        nodes, tree = torch.cat([nodes, neighbors]), torch.cat([tree, tree[begin + owner]])
        first = _first_appearances(tree * graph.num_nodes + nodes)
        is_kept = first == _positions(first)
        is_kept[:known] = True
        hops.append([(is_kept.cumsum(0) - 1)[first[known:]], begin + owner, edges])
        nodes, tree = nodes[is_kept], tree[is_kept]
        nodes_per_hop.append(len(nodes) - known)
    src, dst, edges = map(torch.cat, zip(*hops, strict=True))
    return Sample(nodes, src, dst, edges, nodes_per_hop, edges_per_hop, tree if request.disjoint else None)
