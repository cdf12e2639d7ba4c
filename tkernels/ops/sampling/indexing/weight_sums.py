"""Sums of weights over blocks of edges, with which a weighted draw at a hub costs the logarithm of its degree.

A weighted sample is a race. Each edge waits an exponential time at the rate of its weight, and the first k are taken.
The first arrival in a block of edges is exponential too, at the rate of their sum, and the first k edges lie in the
first k blocks. So a hub's race runs from the largest blocks down. At each level it keeps k blocks, and splits each
into its parts: these draw times of their own, which are shifted so that the earliest arrives when the block did. The
blocks at a window's two ends, whose parents are not wholly inside it, join the race at their own level.

Level 0 is the edges, and block i of a level has the blocks `BRANCHES * i` onwards of the level below as its parts. Sums
and times are kept as logarithms, so none overflows, and nothing is subtracted from a sum, so no light edge is lost.
"""

import torch
from torch import Tensor

BRANCH_BITS = 4
BRANCHES = 2**BRANCH_BITS
# A window with more edges than this for each one that is drawn is a hub's. Any other is cheaper to read whole.
HUB_EDGES_A_DRAW = 1024
# A block draws with the word whose number is its level, shifted by this, plus its place among the window's blocks.
LEVEL_SHIFT = 56
_BLOCKS_AT_A_TIME = 2**16


def _blocks(values: Tensor) -> Tensor:
    return values[: len(values) // BRANCHES * BRANCHES].view(-1, BRANCHES)


def log_sums(weights: Tensor) -> Tensor:
    """Levels 1, 2, ... end to end, in float64. Each has whole blocks only."""
    levels = [torch.cat([part.double().log().logsumexp(1) for part in _blocks(weights).split(_BLOCKS_AT_A_TIME)])]
    while len(levels[-1]) >= BRANCHES:
        levels.append(_blocks(levels[-1]).logsumexp(1))
    return torch.cat(levels)


def levels_of(sums: Tensor, edges: int) -> tuple[Tensor, ...]:
    return torch.split(sums, [edges >> bits for bits in range(BRANCH_BITS, edges.bit_length(), BRANCH_BITS)])
