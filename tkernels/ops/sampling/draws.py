"""The random draws of neighbour sampling. Every backend follows this definition bit for bit.

Words. All arithmetic is on unsigned 64-bit integers, modulo 2^64. `step` gives output number `index` of the generator
SplitMix64 (Steele, Lea and Flood, 2014) started from `state`:

    step(state, index):  z = state + (index + 1) * GAMMA
                         z = (z ^ (z >> 30)) * FIRST_MULTIPLIER
                         z = (z ^ (z >> 27)) * SECOND_MULTIPLIER
                         return z ^ (z >> 31)

    stream_state = step(step(random_seed, 0), stream)     stream: the hop, from 0; with E edge types, hop * E + type
    node_state   = step(stream_state, position)           position: that of the expanded node in its type's `nodes`
    word(j)      = step(node_state, j)                    j: the number of the draw, from 0
    below(j, n)  = (word(j) * n) >> 64                    in 128 bits; no chance is off by more than 2^-64

Windows. A node's window is its column of the graph. With times it ends after the last edge that is no later than the
limit, and with "last" and a fanout k >= 0 it also begins at most k edges before that end. Edges that are
hidden (see `hiding`) are no part of any window. For a window of d edges, the offsets that are taken are, in this order:

    k = -1, or d <= k without replacement:  0, 1, ..., d - 1
    with replacement:                       below(j, d) for j in 0..k-1, and none if d = 0
    otherwise, by Floyd's method:           for j in 0..k-1: t = below(j, d - k + j + 1), or d - k + j if t is taken

Floyd's method makes every subset equally likely with k draws, whatever the degree. A loop needs a set of the offsets
taken. Parallel code needs no order: draw j finds its t taken just if an earlier draw had the same t, or if t is
d - k + i for an earlier draw i that found its own t taken. Such a chain has about log k links at most.

Weighted samples (see `weight_sums`) use the same words, but need only agree in distribution.
"""

import torch
from torch import Tensor

GAMMA = 0x9E3779B97F4A7C15
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9
SECOND_MULTIPLIER = 0x94D049BB133111EB

_LOW_HALF = 2**32 - 1


def signed(word: int) -> int:
    """The int64 with the same low 64 bits."""
    return (word + 2**63) % 2**64 - 2**63


def _shifted(words: Tensor, bits: int) -> Tensor:
    """A logical shift; torch's copies the sign."""
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def step(state: Tensor, index: Tensor | int) -> Tensor:
    z = state + (signed((index + 1) * GAMMA) if isinstance(index, int) else (index + 1) * signed(GAMMA))
    z = (z ^ _shifted(z, 30)) * signed(FIRST_MULTIPLIER)
    z = (z ^ _shifted(z, 27)) * signed(SECOND_MULTIPLIER)
    return z ^ _shifted(z, 31)


def node_states(random_seed: int, stream: Tensor | int, positions: Tensor) -> Tensor:
    seed = torch.tensor(signed(random_seed), device="cpu")
    return step(step(step(seed, 0), stream), positions)


def below(words: Tensor, bound: Tensor) -> Tensor:
    """The high half of the 128-bit product, from 32-bit halves."""
    word_low, word_high, low, high = words & _LOW_HALF, _shifted(words, 32), bound & _LOW_HALF, bound >> 32
    middle = word_high * low + _shifted(word_low * low, 32)
    return word_high * high + _shifted(middle, 32) + _shifted(word_low * high + (middle & _LOW_HALF), 32)


def uniform(words: Tensor) -> Tensor:
    """float64, strictly between 0 and 1."""
    return (_shifted(words, 12).double() + 0.5) * 2.0**-52
