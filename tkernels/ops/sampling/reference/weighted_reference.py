"""Sampling by weight in plain torch, by the race that `indexing.weight_sums` describes.

Each function takes the windows of all the items, and skips those of degree 0. So a caller selects items by setting the
degrees of the others to 0. Edges are returned as two vectors: each edge's item, and its place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.ops.sampling import draws
from tkernels.ops.sampling.indexing.weight_sums import BRANCH_BITS, BRANCHES, HUB_EDGES_PER_DRAW, LEVEL_SHIFT, levels_of
from tkernels.ops.sampling.ragged import positions_in, spread
from tkernels.shapes.sampling import EVERY_EDGE


class Windows(NamedTuple):
    """For each item: the state from which it draws, the first place of its window, and the window's length."""

    states: Tensor
    start: Tensor
    degree: Tensor


def draw_by_weight(
    weights: Tensor, sums: Tensor | None, windows: Windows, fanout: Tensor, replace: bool
) -> list[tuple[Tensor, Tensor]]:
    """Draw every item's edges. They are returned in several parts, each with all the edges of some of the items.

    Args:
        sums: The `log_sums` of the weights. Without them, no window is treated as a hub's.
    """
    states, start, degree = windows
    takes_all = fanout == EVERY_EDGE
    is_hub = ~takes_all & (degree > HUB_EDGES_PER_DRAW * fanout) & (sums is not None)
    parts = [_positive_edges(weights, start, degree * takes_all)]

    ordinary = Windows(states, start, degree * ~(takes_all | is_hub))
    if replace:
        parts.append(_draw_by_running_sum(weights, ordinary, fanout))
    else:
        parts.append(_race([weights], ordinary, winners=fanout))

    if sums is not None and len(hubs := is_hub.nonzero()[:, 0]):
        states, winners = states[hubs], fanout[hubs]
        if replace:  # Each draw is a race of its own, with one winner.
            hub, number = spread(winners)
            hubs = hubs[hub]
            states = draws.step(states[hub], number)
            winners = torch.ones_like(hub)
        levels = [weights, *levels_of(sums, len(weights))]
        race, place = _race(levels, Windows(states, start[hubs], degree[hubs]), winners)
        parts.append((hubs[race], place))
    return parts


def _positive_edges(weights: Tensor, start: Tensor, degree: Tensor) -> tuple[Tensor, Tensor]:
    """Every edge of the windows whose weight is above 0."""
    item, offset = spread(degree)
    place = start[item] + offset
    kept = (weights[place] > 0).nonzero()[:, 0]
    return item[kept], place[kept]


def _draw_by_running_sum(weights: Tensor, windows: Windows, fanout: Tensor) -> tuple[Tensor, Tensor]:
    """Draw with replacement. A draw takes the edge at which the running sum passes a random share of the total."""
    item, place = _positive_edges(weights, windows.start, windows.degree)
    degree = torch.bincount(item, minlength=len(windows.degree))

    # One running sum covers all the items. Each is scaled, so that its large weights do not swamp the next item's.
    weight = weights[place].double()
    weight /= weight.new_zeros(len(degree)).scatter_reduce_(0, item, weight, "amax")[item]
    running_sum = torch.cat([weight.new_zeros(1), weight.cumsum(0)])

    item, number = spread((degree > 0) * fanout)
    end = degree.cumsum(0)[item]
    first = end - degree[item]
    share = draws.uniform(draws.step(windows.states[item], number))
    point = running_sum[first].lerp(running_sum[end], share)
    chosen = (torch.searchsorted(running_sum, point, right=True) - 1).clamp(first, end - 1)
    return item, place[chosen]


def _race(levels: list[Tensor], windows: Windows, winners: Tensor) -> tuple[Tensor, Tensor]:
    """Draw without replacement: keep the first `winners` edges of each item to arrive.

    Args:
        levels: The weights. For hubs, they are followed by the logarithms of each level's sums.
    """
    states, start, degree = windows
    part_numbers = torch.arange(BRANCHES, device=start.device)
    # The blocks that are still in the race, each with its item and the logarithm of its time of arrival.
    item, block, arrival = start[:0], start[:0], start[:0].double()

    for level, weights in reversed(list(enumerate(levels))):
        # The blocks from `low` up to `high` lie wholly inside the window.
        bits = level * BRANCH_BITS
        low, high = -(-start >> bits), (start + degree) >> bits
        joining_item, joining_block = _joining_blocks(low, high, is_top_level=level + 1 == len(levels))

        # The parts of the last level's winners come first, and then the blocks that join at this level.
        item = torch.cat([item.repeat_interleave(BRANCHES), joining_item])
        block = torch.cat([(block[:, None] * BRANCHES + part_numbers).view(-1), joining_block])
        chance = draws.uniform(draws.step(states[item], (level << LEVEL_SHIFT) + block - low[item]))
        log_weights = weights[block] if level else weights[block].double().log()
        waits = chance.log().neg().log() - log_weights

        # Shift the times of each block's parts, so that the earliest arrives when the block did.
        part_waits = waits[: len(arrival) * BRANCHES].view(-1, BRANCHES)
        delays = part_waits + (part_waits.amin(1, keepdim=True) - part_waits).expm1().neg().log()
        part_waits.copy_(arrival[:, None].logaddexp(delays))

        kept = _earliest(item, waits, winners)
        item, block, arrival = item[kept], block[kept], waits[kept]
    return item, block


def _joining_blocks(low: Tensor, high: Tensor, *, is_top_level: bool) -> tuple[Tensor, Tensor]:
    """The blocks from `low` up to `high` that have no parent in the race. Return each one's item and its number."""
    # The inner blocks are those whose parent is wholly inside the window too.
    inner_low = -(-low // BRANCHES) * BRANCHES
    inner_high = high // BRANCHES * BRANCHES
    num_inner = torch.zeros_like(low) if is_top_level else (inner_high - inner_low).clamp(min=0)

    item, number = spread((high - low - num_inner).clamp(min=0))
    block = low[item] + number
    return item, torch.where(block < inner_low[item], block, block + num_inner[item])


def _earliest(item: Tensor, waits: Tensor, winners: Tensor) -> Tensor:
    """The indexes of each item's `winners` shortest waits, by item and then by wait. A weight of 0 never arrives."""
    order = waits.argsort(stable=True)
    sorted_items, by_item = item[order].sort(stable=True)
    order = order[by_item]
    rank_in_item = positions_in(sorted_items) - torch.searchsorted(sorted_items, sorted_items)
    return order[(rank_in_item < winners[sorted_items]) & (waits[order] < torch.inf)]
