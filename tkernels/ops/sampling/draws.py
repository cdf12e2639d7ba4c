"""The random draws of neighbour sampling. Every route follows this definition bit for bit.

Random words. All arithmetic is on unsigned 64-bit integers, modulo 2^64. `step` gives output number `index` of the
generator SplitMix64 (Steele, Lea and Flood, 2014) started from `state`:

    step(state, index):  z = state + (index + 1) * GAMMA
                         z = (z ^ (z >> 30)) * FIRST_MULTIPLIER
                         z = (z ^ (z >> 27)) * SECOND_MULTIPLIER
                         return z ^ (z >> 31)

    stream_state = step(step(random_seed, 0), stream)     stream: the hop, from 0; with E edge types, hop * E + type
    node_state   = step(stream_state, position)           position: that of the expanded node in its type's `nodes`
    word(j)      = step(node_state, j)                    j: the number of the draw, from 0
    below(j, n)  = (word(j) * n) >> 64                    in 128 bits; no probability is off by more than 2^-64

Windows. A node's window is its column of the graph. If the graph has times, the window ends after the last edge that is
no later than the seed's time. With the strategy "last" and a fanout k >= 0, it also begins at most k edges before that
end. Hidden edges (see `hiding`) are not part of any window. From a window of d edges, these offsets are taken:

    k = -1, or d <= k without replacement:  0, 1, ..., d - 1
    with replacement:                       below(j, d) for j in 0..k-1, and none if d = 0
    otherwise, by Floyd's method:           for j in 0..k-1: t = below(j, d - k + j + 1), or d - k + j if t is taken

Floyd's method makes every subset equally likely with k draws, whatever the degree. The code calls d - k the *spare*
edges. A sequential loop keeps a set of the offsets that it has taken. Parallel code instead uses this fact: draw j
finds its t taken if, and only if,

- an earlier draw had the same t, or
- t is d - k + i for an earlier draw i that found its own t taken.

The second case leads from draw to draw, in a *chain* of about log k links at most.

Weighted samples (see `indexing.weight_sums`) use the same words, but the routes need only agree in distribution.
"""

import torch
from torch import Tensor

GAMMA = 0x9E3779B97F4A7C15
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9
SECOND_MULTIPLIER = 0x94D049BB133111EB

_LOW_HALF = 2**32 - 1


def signed(word: int) -> int:
    """The int64 with the same low 64 bits as `word`. The functions below keep their unsigned words in int64 tensors."""
    return (word + 2**63) % 2**64 - 2**63


def _shift_right(words: Tensor, bits: int) -> Tensor:
    """A logical shift, which fills with zeros. torch's `>>` copies the sign bit."""
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def step(state: Tensor, index: Tensor | int) -> Tensor:
    """Output number `index` of SplitMix64, started from `state`."""
    increment = signed((index + 1) * GAMMA) if isinstance(index, int) else (index + 1) * signed(GAMMA)
    z = state + increment
    z = (z ^ _shift_right(z, 30)) * signed(FIRST_MULTIPLIER)
    z = (z ^ _shift_right(z, 27)) * signed(SECOND_MULTIPLIER)
    return z ^ _shift_right(z, 31)


def node_states(random_seed: int, stream: Tensor | int, positions: Tensor) -> Tensor:
    """The state from which the node at each position draws."""
    seed = torch.tensor(signed(random_seed), device="cpu")
    stream_state = step(step(seed, 0), stream)
    return step(stream_state, positions)


def below(words: Tensor, bound: Tensor) -> Tensor:
    """Integers in `[0, bound)`: the high half of the 128-bit product `words * bound`, built from 32-bit halves."""
    word_low, word_high = words & _LOW_HALF, _shift_right(words, 32)
    bound_low, bound_high = bound & _LOW_HALF, bound >> 32
    middle = word_high * bound_low + _shift_right(word_low * bound_low, 32)
    carry = _shift_right(word_low * bound_high + (middle & _LOW_HALF), 32)
    return word_high * bound_high + _shift_right(middle, 32) + carry


def uniform(words: Tensor) -> Tensor:
    """float64 numbers strictly between 0 and 1."""
    return (_shift_right(words, 12).double() + 0.5) * 2.0**-52
