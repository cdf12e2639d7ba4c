"""Sums of weights over blocks of edges. With them, a weighted draw at a hub costs only the logarithm of its degree.

A weighted sample is a *race*. Each edge waits an exponential time whose rate is its weight, and the first k to arrive
are taken. The first arrival in a block of edges is exponential too, and its rate is the block's sum. Also, the first k
edges must lie in the first k blocks.

So a hub's race runs from the largest blocks down. At each level it keeps the first k blocks, and splits each into its
parts. The parts draw times of their own, which are shifted so that the earliest arrives when the block did. Some blocks
at the two ends of a window have a parent that is not wholly inside the window. These join the race at their own level.

Level 0 is the edges. The parts of block i are the `BRANCHES` blocks from `BRANCHES * i` on, in the level below. Sums
and times are kept as logarithms, so they cannot overflow. Nothing is ever subtracted from a sum, so rounding cannot
lose a light edge.
"""

import torch
from torch import Tensor

BRANCH_BITS = 4
BRANCHES = 2**BRANCH_BITS
# A window counts as a hub's if it has more edges than this for each draw. A shorter one is cheaper to read whole.
HUB_EDGES_PER_DRAW = 1024
# A block draws with the random word number `(level << LEVEL_SHIFT) + index`. The index counts the window's blocks.
LEVEL_SHIFT = 56
# The first level is summed in pieces, so that the weights are never all copied to float64 at once.
_BLOCKS_AT_A_TIME = 2**16


def _blocks(values: Tensor) -> Tensor:
    """A view with a row for each whole block. Any values after the last are left out."""
    return values[: len(values) // BRANCHES * BRANCHES].view(-1, BRANCHES)


def log_sums(weights: Tensor) -> Tensor:
    """The logarithms of the sums of levels 1, 2, ..., end to end, in float64. A level has only whole blocks."""
    pieces = _blocks(weights).split(_BLOCKS_AT_A_TIME)
    levels = [torch.cat([piece.double().log().logsumexp(1) for piece in pieces])]
    while len(levels[-1]) >= BRANCHES:
        levels.append(_blocks(levels[-1]).logsumexp(1))
    return torch.cat(levels)


def levels_of(sums: Tensor, edges: int) -> tuple[Tensor, ...]:
    """Split the `log_sums` of so many edges into its levels."""
    lengths = [edges >> bits for bits in range(BRANCH_BITS, edges.bit_length(), BRANCH_BITS)]
    return torch.split(sums, lengths)
