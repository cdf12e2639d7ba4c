"""Sampling by weight in plain torch, as `weight_sums` describes it.

Each function takes every item's window, and leaves out those of degree 0. It returns each edge's item and its place.
"""

import torch
from torch import Tensor

from tkernels.ops.sampling import draws
from tkernels.ops.sampling.indexing.weight_sums import BRANCH_BITS, BRANCHES, HUB_EDGES_A_DRAW, LEVEL_SHIFT, levels_of
from tkernels.ops.sampling.ragged import positions_in, spread
from tkernels.shapes.sampling import EVERY_EDGE


def _positive(weights: Tensor, start: Tensor, degree: Tensor) -> tuple[Tensor, Tensor]:
    item, offset = spread(degree)
    place = start[item] + offset
    kept = (weights[place] > 0).nonzero()[:, 0]
    return item[kept], place[kept]


def _meet_points(
    weights: Tensor, states: Tensor, start: Tensor, degree: Tensor, fanout: Tensor
) -> tuple[Tensor, Tensor]:
    """With replacement: each draw takes the edge at which the running sum passes a random share of the whole."""
    item, place = _positive(weights, start, degree)
    weight, degree = weights[place].double(), torch.bincount(item, minlength=len(degree))
    # Scaled, so that one node's large weights do not swamp the next node's in the running sum.
    weight /= weight.new_zeros(len(degree)).scatter_reduce_(0, item, weight, "amax")[item]
    sums = torch.cat([weight.new_zeros(1), weight.cumsum(0)])
    item, number = spread((degree > 0) * fanout)
    end = degree.cumsum(0)[item]
    first = end - degree[item]
    point = sums[first].lerp(sums[end], draws.uniform(draws.step(states[item], number)))
    return item, place[(torch.searchsorted(sums, point, right=True) - 1).clamp(first, end - 1)]


def _race(
    levels: list[Tensor], states: Tensor, start: Tensor, degree: Tensor, winners: Tensor
) -> tuple[Tensor, Tensor]:
    """`levels` holds the weights, and then for hubs each level's sums."""
    item, block, arrival, parts = start[:0], start[:0], start[:0].double(), torch.arange(BRANCHES, device=start.device)
    for level, weights in reversed(list(enumerate(levels))):
        low, high = -(-start >> level * BRANCH_BITS), (start + degree) >> level * BRANCH_BITS
        inner_low = -(-low // BRANCHES) * BRANCHES
        inner = (high // BRANCHES * BRANCHES - inner_low).clamp(min=0) * (level + 1 < len(levels))
        at_ends, outer = spread((high - low - inner).clamp(min=0))
        outer += low[at_ends]
        outer += (outer >= inner_low[at_ends]) * inner[at_ends]

        item = torch.cat([item.repeat_interleave(BRANCHES), at_ends])
        block = torch.cat([(block[:, None] * BRANCHES + parts).view(-1), outer])
        chance = draws.uniform(draws.step(states[item], (level << LEVEL_SHIFT) + block - low[item]))
        waits = chance.log().neg().log() - (weights[block] if level else weights[block].double().log())
        of_parts = waits[: len(arrival) * BRANCHES].view(-1, BRANCHES)
        of_parts.copy_(arrival[:, None].logaddexp(of_parts + (of_parts.amin(1, True) - of_parts).expm1().neg().log()))

        order = waits.argsort(stable=True)
        ranked, by_item = item[order].sort(stable=True)
        order = order[by_item]
        is_early = positions_in(ranked) - torch.searchsorted(ranked, ranked) < winners[ranked]
        kept = order[is_early & (waits[order] < torch.inf)]
        item, block, arrival = item[kept], block[kept], waits[kept]
    return item, block


def places(
    weights: Tensor, sums: Tensor | None, states: Tensor, start: Tensor, degree: Tensor, fanout: Tensor, replace: bool
) -> list[tuple[Tensor, Tensor]]:
    """In parts, each with all the edges of some items."""
    takes_all = fanout == EVERY_EDGE
    is_hub = ~takes_all & (degree > HUB_EDGES_A_DRAW * fanout) & (sums is not None)
    few = degree * ~(takes_all | is_hub)
    drawn = (
        _meet_points(weights, states, start, few, fanout) if replace else _race([weights], states, start, few, fanout)
    )
    parts = [_positive(weights, start, degree * takes_all), drawn]
    if sums is not None and len(hubs := is_hub.nonzero()[:, 0]):
        states, winners = states[hubs], fanout[hubs]
        if replace:  # A race with one winner for each draw.
            hub, number = spread(winners)
            hubs, states, winners = hubs[hub], draws.step(states[hub], number), torch.ones_like(hub)
        race, place = _race([weights, *levels_of(sums, len(weights))], states, start[hubs], degree[hubs], winners)
        parts.append((hubs[race], place))
    return parts
