"""Neighbour sampling in plain torch: the oracle, and the path of any device that has no faster one.

`draws` defines which edges are taken.
"""

import numpy as np
import torch
from torch import Tensor

from tkernels.ops.sampling import draws
from tkernels.ops.sampling.graph import Graph, require_columns, require_inside
from tkernels.ops.sampling.ragged import merged, positions_in, spread
from tkernels.ops.sampling.reference import weighted_reference
from tkernels.ops.sampling.rules import FANOUT, TARGET, Found, Rules, Table, plain_rules
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.shapes.sampling import EVERY_EDGE, require_sample_fits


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


def _end_by_time(graph: Graph, low: Tensor, end: Tensor, limits: Tensor) -> Tensor:
    """Where the edges from `low` to `end` become later than their limit. It writes both."""
    while len(searching := (low < end).nonzero()[:, 0]):
        middle = (low[searching] + end[searching]) >> 1
        is_eligible = _times_at(graph, middle) <= limits[searching]
        low[searching] = torch.where(is_eligible, middle + 1, low[searching])
        end[searching] = torch.where(is_eligible, end[searching], middle)
    return end


def _floyd(drawn: Tensor, number: Tensor, spare: Tensor, owner: Tensor) -> Tensor:
    """The offsets that Floyd's method takes. `spare` is the degree less the fanout."""
    # Ranks keep the key within 64 bits, whatever the degrees.
    is_taken = _first_appearances(owner * len(drawn) + _first_appearances(drawn)) != positions_in(drawn)
    link = positions_in(drawn) + torch.where(drawn >= spare, drawn - spare - number, 0)
    while True:
        is_taken = is_taken | is_taken[link]
        if torch.equal(further := link[link], link):
            return torch.where(is_taken, spare + number, drawn)
        link = further


def _uniform_offsets(states: Tensor, degree: Tensor, fanout: Tensor, replace: bool) -> tuple[Tensor, Tensor]:
    takes_all = fanout == EVERY_EDGE
    fanout = torch.where(takes_all, degree, fanout)
    owner, number = spread((degree > 0) * fanout if replace else degree.minimum(fanout))
    spare = (degree - fanout).clamp(min=0)[owner]
    if not (replace or spare.any()):
        return owner, number
    words = draws.step(states[owner], number)
    if replace:
        return owner, torch.where(takes_all[owner], number, draws.below(words, degree[owner]))
    return owner, _floyd(torch.where(spare > 0, draws.below(words, spare + number + 1), number), number, spare, owner)


def _weighted_ranks(
    graph: Graph, request: Request, states: Tensor, start: Tensor, degree: Tensor, fanout: Tensor, trees: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Items with hidden edges draw from a copy of the weights that are left to them."""
    hidden, weights = request.hidden, graph.edge_weight
    assert weights is not None
    if hidden is None:
        return weighted_reference.places(weights, graph.log_weight_sums, states, start, degree, fanout, request.replace)
    first, last = hidden.places_of(start, trees), hidden.places_of(start + degree - 1, trees)
    has_gaps = (last - first >= degree) & (degree > 0)
    sums, whole, left = graph.log_weight_sums, degree * ~has_gaps, degree * has_gaps
    parts = weighted_reference.places(weights, sums, states, first, whole, fanout, request.replace)
    item, offset = spread(left)
    copied, copy_start = weights[hidden.places_of(start[item] + offset, trees[item])], left.cumsum(0) - left
    of_copy = weighted_reference.places(copied, None, states, copy_start, left, fanout, request.replace)
    return [
        *((item, start[item] + place - first[item]) for item, place in parts),
        *((item, start[item] + place - copy_start[item]) for item, place in of_copy),
    ]


def _expand(
    graph: Graph, request: Request, rules: Tensor, positions: Tensor, trees: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each edge taken: its item, its source and its number. Each item has a seed, a rule, a position and a tree."""
    _, _, shift, stream, fanout, is_timed, is_weighted, _ = rules.T
    start, end = graph.colptr[request.seeds + shift].long(), graph.colptr[request.seeds + shift + 1].long()
    require_columns(start, end, graph.num_edges)
    if request.seed_time is not None:
        end = _end_by_time(graph, torch.where(is_timed > 0, start, end), end, request.seed_time)
    if request.hidden is not None:
        start, end = request.hidden.ranks_of(start, trees), request.hidden.ranks_of(end, trees)
    if request.latest:
        start = torch.where((is_timed > 0) & (fanout != EVERY_EDGE), start.maximum(end - fanout), start)
    states, degree = draws.node_states(request.random_seed, stream, positions), end - start
    item, offset = _uniform_offsets(states, degree * (1 - is_weighted), fanout, request.replace)
    ranks = start[item] + offset
    if graph.edge_weight is not None:
        by_weight = _weighted_ranks(graph, request, states, start, degree * is_weighted, fanout, trees)
        item, ranks = merged((item, ranks), *by_weight)
    places = ranks if request.hidden is None else request.hidden.places_of(ranks, trees[item])
    return item, _sources_at(graph, places), places if graph.edge_ids is None else graph.edge_ids[places].long()


def sample_hop(graph: Graph, request: Request, stream: int, first_position: int) -> Hop:
    """The request has one fanout, and its seeds are the frontier."""
    seeds = request.seeds
    require_inside("seeds", seeds, graph.num_nodes, IndexError)
    rules = seeds.new_tensor(plain_rules(graph, request, stream).table[0]).expand(len(seeds), -1)
    item, neighbors, edges = _expand(graph, request, rules, positions_in(seeds) + first_position, positions_in(seeds))
    return Hop(torch.bincount(item, minlength=len(seeds)), neighbors, edges)


def _counts(ascending: Tensor, bounds: Tensor) -> Table:
    """How many values lie from each bound up to the next. Those between two bounds may be in any order."""
    return np.diff(torch.searchsorted(ascending, bounds).tolist())


def sample_by(rules: Rules, graph: Graph, request: Request) -> Found:
    """The rules take the place of the request's fanouts. The seeds are in the order of their types."""
    num_nodes, (hops, edge_types, _) = int(rules.first_nodes[-1]), rules.table.shape
    require_inside("seeds", request.seeds, num_nodes, IndexError)
    nodes = request.seeds.clone()
    tree = positions_in(nodes) if request.disjoint else torch.zeros_like(nodes)
    first_nodes, parts, known = nodes.new_tensor(rules.first_nodes), [[nodes[:0]] * 3], 0
    node_counts, edge_counts = (
        np.zeros((hops + 1, len(first_nodes) - 1), np.int64),
        np.zeros((hops, edge_types), np.int64),
    )
    node_counts[0] = _counts(nodes, first_nodes)
    for hop, table in enumerate(rules.table):
        kinds, widths = table[:, TARGET], node_counts[hop]
        begins, earlier = known + widths.cumsum() - widths, node_counts[:hop].sum(0)
        rule, number = spread(nodes.new_tensor(widths[kinds] * (table[:, FANOUT] != 0)))
        owner, positions = (nodes.new_tensor(firsts[kinds])[rule] + number for firsts in (begins, earlier))
        limits = None if request.seed_time is None else request.seed_time[tree[owner]]
        frontier = request._replace(seeds=nodes[owner], seed_time=limits)
        item, neighbors, edges = _expand(graph, frontier, nodes.new_tensor(table)[rule], positions, tree[owner])
        edge_counts[hop] = _counts(rule[item], torch.arange(edge_types + 1, device=nodes.device))
        require_sample_fits(len(request.seeds) + int(edge_counts.sum()))
        known, nodes, tree = len(nodes), torch.cat([nodes, neighbors]), torch.cat([tree, tree[owner[item]]])
        first = _first_appearances(tree * num_nodes + nodes)
        is_kept = first == positions_in(first)
        is_kept[:known] = True
        parts.append([(is_kept.cumsum(0) - 1)[first[known:]], owner[item], edges])
        nodes, tree = nodes[is_kept], tree[is_kept]
        node_counts[hop + 1] = _counts(nodes[known:], first_nodes)
    src, dst, edges = map(torch.cat, zip(*parts, strict=True))
    return Found(nodes, src, dst, edges, tree if request.disjoint else None, node_counts, edge_counts)


def sample(graph: Graph, request: Request) -> Sample:
    return sample_by(plain_rules(graph, request), graph, request).as_sample()
