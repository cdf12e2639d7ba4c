"""Chi-squared tests of the draws. Each is seeded, and each is shown to fail when a bias of its kind is planted.

The kernels give the same bits as these backends, so they need no tests of their own here.
"""

import itertools
import math

import pytest
import torch
from plain_sampler import untouched_zeros

import tkernels as tk
from tkernels.ops.sampling import draws
from tkernels.ops.sampling.reference import sampling_reference
from tkernels.ops.sampling.sample_neighbors import sample_hop

TRIALS = 20_000
SEEDS = torch.zeros(TRIALS, dtype=torch.int64)
WEIGHTS = [1.0, 0.0, 2.0, 4.0, 0.5]
LEVEL = 1e-4


def p_value(outcomes, chances):
    """`chances` has one entry for each outcome, from 0, or is the number of equally likely ones."""
    chances = torch.tensor([1 / chances] * chances if isinstance(chances, int) else chances, dtype=torch.float64)
    if outcomes.max() >= len(chances):
        return 0.0
    seen, expected = torch.bincount(outcomes, minlength=len(chances)), chances * len(outcomes)
    if seen[chances == 0].any():
        return 0.0
    statistic = ((seen - expected) ** 2 / expected)[chances > 0].sum()
    return float(torch.special.gammaincc(((chances > 0).sum() - 1).double() / 2, statistic / 2))


def star(degree, **attributes):
    return tk.Graph(torch.zeros(2, degree, dtype=torch.int64), **attributes)


def picks(graph, fanout, random_seed=0, **options):
    return tk.sample_neighbors(graph, SEEDS, [fanout], random_seed=random_seed, **options).edges.view(TRIALS, fanout)


def subsets(degree=7, fanout=4, graph=None, **options):
    """An edge that is taken twice gives a mask of too few bits, which has no chance."""
    chances = [(mask.bit_count() == fanout) / math.comb(degree, fanout) for mask in range(2**degree)]
    return p_value((1 << picks(graph or star(degree), fanout, **options)).sum(1), chances)


def subsets_of_the_early_edges():
    return subsets(5, 2, star(7, edge_time=torch.arange(7)), seed_time=SEEDS + 4)


def sequences_with_replacement():
    return p_value((picks(star(5), 3, replace=True) * torch.tensor([1, 5, 25])).sum(1), 125)


def high_and_low_digits_of_a_huge_degree():
    degree = 3 * 2**30
    row = torch.frombuffer(untouched_zeros(4 * degree), dtype=torch.int32)
    edges = picks(tk.Graph.from_csc(torch.tensor([0, degree]), row), 1)[:, 0]
    return p_value(edges * 8 // degree * 3 + edges % 3, 24)


def neighbouring_positions():
    first, second = picks(star(8), 1).view(-1, 2).T
    return p_value(first * 8 + second, 64)


def one_node_in_neighbouring_trees():
    """Every seed's one edge leads to node 1, which then draws once for each tree."""
    graph = tk.Graph(torch.tensor([[1] * 9, [0] + [1] * 8]))
    sample = tk.sample_neighbors(graph, SEEDS, [1, 1], random_seed=0, disjoint=True)
    first, second = (sample.edges[TRIALS:] - 1).view(-1, 2).T
    return p_value(first * 8 + second, 64)


def one_position_in_two_hops():
    first, second = (sample_hop(star(8), SEEDS, 1, random_seed=0, stream=stream).edges for stream in (0, 1))
    return p_value(first * 8 + second, 64)


def neighbouring_random_seeds():
    return p_value((picks(star(8), 1, random_seed=1) * 8 + picks(star(8), 1, random_seed=2))[:, 0], 64)


def weighted_pairs():
    chances, total = [0.0] * 2 ** len(WEIGHTS), sum(WEIGHTS)
    for first, second in itertools.permutations(range(len(WEIGHTS)), 2):
        chances[2**first + 2**second] += WEIGHTS[first] / total * WEIGHTS[second] / (total - WEIGHTS[first])
    return p_value((1 << picks(star(5, edge_weight=torch.tensor(WEIGHTS)), 2)).sum(1), chances)


def weighted_sequences():
    first, second = picks(star(5, edge_weight=torch.tensor(WEIGHTS)), 2, replace=True).T
    return p_value(first * 5 + second, [one * other / sum(WEIGHTS) ** 2 for one in WEIGHTS for other in WEIGHTS])


# For each test: the function of the reference that is spoilt, and how, given the right one.
PLANTED = {
    subsets: ("below", lambda right: lambda words, bound: right(words, bound - 1)),
    subsets_of_the_early_edges: ("below", lambda right: lambda words, bound: (words & 15) % bound),
    sequences_with_replacement: ("below", lambda right: lambda words, bound: (words & 15) % bound),
    high_and_low_digits_of_a_huge_degree: ("below", lambda right: lambda words, bound: right(words >> 32 << 32, bound)),
    neighbouring_positions: ("node_states", lambda right: lambda seed, hop, at: right(seed, hop, at * 9 // 10)),
    one_node_in_neighbouring_trees: ("node_states", lambda right: lambda seed, hop, at: right(seed, hop, at * 9 // 10)),
    one_position_in_two_hops: ("node_states", lambda right: lambda seed, hop, at: right(seed, 0, at)),
    neighbouring_random_seeds: ("node_states", lambda right: lambda seed, hop, at: right(seed >> 2, hop, at)),
    weighted_pairs: ("uniform", lambda right: lambda words: (right(words) + right(words * 3)) / 2),
    weighted_sequences: ("uniform", lambda right: lambda words: right(words) ** 1.1),
}


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("test", PLANTED)
def test_the_draws_are_fair(test, backend):
    with tk.backend(backend):
        assert test() > LEVEL


@pytest.mark.parametrize("test", PLANTED)
def test_a_planted_bias_is_found(test, monkeypatch):
    name, spoil = PLANTED[test]
    monkeypatch.setattr(sampling_reference.draws, name, spoil(getattr(draws, name)))
    with tk.backend("torch"):
        assert test() < LEVEL


@pytest.mark.parametrize(("degree", "fanout"), [(2, 1), (3, 2), (9, 8), (10, 2)])
def test_every_subset_is_equally_likely(degree, fanout):
    assert subsets(degree, fanout) > LEVEL
