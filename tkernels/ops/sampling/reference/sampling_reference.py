"""Neighbour sampling in plain torch. It is the oracle of the checks, and serves any call that has no faster route.

`draws` defines which edges are taken. This is also the only route that raises an error for a bad value in the seeds or
the graph. The kernels and the CPU loops give up on such a call, and leave it to this module.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tkernels.ops.sampling import draws
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.indexing.checks import require_columns, require_inside
from tkernels.ops.sampling.ragged import merged, positions_in, spread
from tkernels.ops.sampling.reference.weighted_reference import Windows, draw_by_weight
from tkernels.ops.sampling.rules import FANOUT, TARGET, FlatSample, Int64Array, Rules, plain_rules
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.shapes.sampling import EVERY_EDGE, require_sample_fits


class _Items(NamedTuple):
    """The items of one hop. Each tensor has an entry for each item."""

    nodes: Tensor  # The id of the node to expand.
    rules: Tensor  # `[items, FIELDS]`
    positions: Tensor  # The node's position among the sample's nodes of its type, on which its draws depend.
    trees: Tensor


def sample_plain(request: Request, graph: Graph, single_hop_stream: int | None = None) -> Sample | Hop:
    """The plain sampler, as `routing` calls it."""
    if single_hop_stream is None:
        return sample_by_rules(request, graph, plain_rules(graph, request)).as_sample()

    seeds = request.seeds
    require_inside("seeds", seeds, graph.num_nodes, IndexError)
    rule = seeds.new_tensor(plain_rules(graph, request, single_hop_stream).table[0])
    positions = positions_in(seeds)
    items = _Items(seeds, rule.expand(len(seeds), -1), positions, trees=positions)
    item, neighbors, edges = _expand(graph, request, items)
    return Hop(torch.bincount(item, minlength=len(seeds)), neighbors, edges)


def sample_by_rules(request: Request, graph: Graph, rules: Rules) -> FlatSample:
    """The typed sampler. The seeds must be in the order of their types."""
    num_nodes = int(rules.first_nodes[-1])
    hops, edge_types, _ = rules.table.shape
    require_inside("seeds", request.seeds, num_nodes, IndexError)

    nodes = request.seeds.clone()
    tree = positions_in(nodes) if request.disjoint else torch.zeros_like(nodes)
    first_nodes = nodes.new_tensor(rules.first_nodes)
    node_counts = np.zeros((hops + 1, len(first_nodes) - 1), np.int64)
    edge_counts = np.zeros((hops, edge_types), np.int64)
    node_counts[0] = _count_between(nodes, first_nodes)
    src, dst, edges = [nodes[:0]], [nodes[:0]], [nodes[:0]]

    for hop, table in enumerate(rules.table):
        rule, owner, positions = _list_items(table, node_counts[: hop + 1], like=nodes)
        items = _Items(nodes[owner], nodes.new_tensor(table)[rule], positions, tree[owner])
        item, neighbors, hop_edges = _expand(graph, request, items)
        edge_counts[hop] = _count_between(rule[item], torch.arange(edge_types + 1, device=nodes.device))
        require_sample_fits(len(request.seeds) + int(edge_counts.sum()))

        # Append every neighbour, and then drop those that their tree already has. Repeated seeds all stay.
        known = len(nodes)
        nodes = torch.cat([nodes, neighbors])
        tree = torch.cat([tree, items.trees[item]])
        first = _first_appearances(tree * num_nodes + nodes)
        is_kept = first == positions_in(first)
        is_kept[:known] = True
        new_positions = is_kept.cumsum(0) - 1
        nodes, tree = nodes[is_kept], tree[is_kept]

        src.append(new_positions[first[known:]])
        dst.append(owner[item])
        edges.append(hop_edges)
        node_counts[hop + 1] = _count_between(nodes[known:], first_nodes)

    return FlatSample(
        nodes=nodes,
        src=torch.cat(src),
        dst=torch.cat(dst),
        edges=torch.cat(edges),
        tree=tree if request.disjoint else None,
        node_counts=node_counts,
        edge_counts=edge_counts,
    )


def _list_items(table: Int64Array, node_counts: Int64Array, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pair each rule of a hop with the frontier's nodes of its target type.

    Args:
        node_counts: The new nodes of each type in each hop so far. The last row is the frontier.

    Returns:
        For each item: its rule, its node's position in the sample, and that among the nodes of the same type.
    """
    frontier_sizes = node_counts[-1]
    earlier_by_type = node_counts[:-1].sum(0)
    frontier_starts = earlier_by_type.sum() + frontier_sizes.cumsum() - frontier_sizes

    targets = table[:, TARGET]
    rule, number = spread(like.new_tensor(frontier_sizes[targets] * (table[:, FANOUT] != 0)))
    owner = like.new_tensor(frontier_starts[targets])[rule] + number
    position_in_type = like.new_tensor(earlier_by_type[targets])[rule] + number
    return rule, owner, position_in_type


def _count_between(values: Tensor, bounds: Tensor) -> Int64Array:
    """How many values lie from each bound up to the next. They must be sorted, except between two adjacent bounds."""
    return np.diff(torch.searchsorted(values, bounds).tolist())


def _first_appearances(keys: Tensor) -> Tensor:
    """For each key, the index of the first key that equals it."""
    ordered, order = keys.sort(stable=True)
    return torch.empty_like(order).scatter_(0, order, order[torch.searchsorted(ordered, ordered)])


# One hop


def _expand(graph: Graph, request: Request, items: _Items) -> tuple[Tensor, Tensor, Tensor]:
    """Draw the items' edges. Return each edge's item, its source and its id."""
    _, _, shift, stream, fanout, is_timed, is_weighted, _ = items.rules.T
    hidden = request.hidden

    # Find each item's window. If edges are hidden, `start` and `end` become ranks.
    column = items.nodes + shift
    start, end = graph.colptr[column].long(), graph.colptr[column + 1].long()
    require_columns(start, end, graph.num_edges)
    if request.seed_time is not None:
        # An item with no times searches an empty range, and so keeps its end.
        end = _end_by_time(graph, torch.where(is_timed > 0, start, end), end, request.seed_time[items.trees])
    if hidden is not None:
        start, end = hidden.ranks_of(start, items.trees), hidden.ranks_of(end, items.trees)
    if request.latest:
        start = torch.where((is_timed > 0) & (fanout != EVERY_EDGE), start.maximum(end - fanout), start)
    degree = end - start

    # Draw uniformly, and then by weight. In each pass, the other pass's items have a degree of 0.
    states = draws.node_states(request.random_seed, stream, items.positions)
    item, offset = _uniform_offsets(states, degree * (1 - is_weighted), fanout, request.replace)
    ranks = start[item] + offset
    if graph.edge_weight is not None:
        windows = Windows(states, start, degree * is_weighted)
        item, ranks = merged((item, ranks), *_weighted_ranks(graph, request, windows, fanout, items.trees))

    places = ranks if hidden is None else hidden.places_of(ranks, items.trees[item])
    edge_ids = places if graph.edge_ids is None else graph.edge_ids[places].long()
    return item, _sources_at(graph, places), edge_ids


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
    """Search each range from `low` to `end` for its first edge that is later than its limit. Both are overwritten."""
    while len(searching := (low < end).nonzero()[:, 0]):
        middle = (low[searching] + end[searching]) >> 1
        is_eligible = _times_at(graph, middle) <= limits[searching]
        low[searching] = torch.where(is_eligible, middle + 1, low[searching])
        end[searching] = torch.where(is_eligible, end[searching], middle)
    return end


def _uniform_offsets(states: Tensor, degree: Tensor, fanout: Tensor, replace: bool) -> tuple[Tensor, Tensor]:
    """Draw uniformly from windows of these lengths. Return each edge's item, and its offset in the window."""
    takes_all = fanout == EVERY_EDGE
    fanout = torch.where(takes_all, degree, fanout)
    counts = (degree > 0) * fanout if replace else degree.minimum(fanout)
    item, number = spread(counts)
    spare = (degree - fanout).clamp(min=0)[item]
    if not (replace or spare.any()):  # Every item takes its whole window.
        return item, number

    words = draws.step(states[item], number)
    if replace:
        return item, torch.where(takes_all[item], number, draws.below(words, degree[item]))
    drawn = torch.where(spare > 0, draws.below(words, spare + number + 1), number)
    return item, _floyd(drawn, number, spare, item)


def _floyd(drawn: Tensor, number: Tensor, spare: Tensor, item: Tensor) -> Tensor:
    """The offsets that Floyd's method takes, in the parallel form that `draws` describes.

    Each tensor has an entry for each draw: its value, its number within its item, the item's spare edges, and the item.
    """
    # Find the draws that repeat one of the same item. A value is replaced by the index of its first appearance, which
    # keeps the joint key within 64 bits whatever the degrees.
    index = positions_in(drawn)
    is_taken = _first_appearances(item * len(drawn) + _first_appearances(drawn)) != index

    # A value of `spare + i` links to the item's draw i. Follow these chains, doubling the stride in each round.
    link = index + torch.where(drawn >= spare, drawn - spare - number, 0)
    while True:
        is_taken = is_taken | is_taken[link]
        further = link[link]
        if torch.equal(further, link):
            return torch.where(is_taken, spare + number, drawn)
        link = further


def _weighted_ranks(
    graph: Graph, request: Request, windows: Windows, fanout: Tensor, trees: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Draw by weight from windows that are given in ranks. Return several `(item, rank)` pairs of vectors."""
    hidden, weights = request.hidden, graph.edge_weight
    assert weights is not None
    if hidden is None:
        return draw_by_weight(weights, graph.log_weight_sums, windows, fanout, request.replace)

    states, start, degree = windows
    first_place = hidden.places_of(start, trees)
    last_place = hidden.places_of(start + degree - 1, trees)
    has_gaps = (last_place - first_place >= degree) & (degree > 0)
    results = []

    # A window with no hidden edge inside it draws from the graph's own weights.
    whole_windows = Windows(states, first_place, degree * ~has_gaps)
    for item, place in draw_by_weight(weights, graph.log_weight_sums, whole_windows, fanout, request.replace):
        results.append((item, start[item] + place - first_place[item]))

    # Any other draws from a copy of its visible weights.
    copy_degree = degree * has_gaps
    copy_start = copy_degree.cumsum(0) - copy_degree
    item, offset = spread(copy_degree)
    copied = weights[hidden.places_of(start[item] + offset, trees[item])]
    copied_windows = Windows(states, copy_start, copy_degree)
    for item, place in draw_by_weight(
        copied, sums=None, windows=copied_windows, fanout=fanout, replace=request.replace
    ):
        results.append((item, start[item] + place - copy_start[item]))
    return results
