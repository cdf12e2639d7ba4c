"""Weighted draws among many edges, which go by sums over blocks of them."""

import itertools

import pytest
import torch
from test_sampling_on_cpu import assert_loops_give_the_reference
from test_sampling_statistics import LEVEL, SEEDS, p_value

import tkernels as tk
from tkernels.ops.sampling.reference import weighted_reference

# In one block, in neighbouring ones, far apart, and at both ends of a column that starts and ends inside a block.
PLACES, WEIGHTS = torch.tensor([0, 300, 301, 320, 2000, 12_381]), [1.0, 2.0, 0.5, 3.0, 4.0, 1.5]


def hub(weights, places=PLACES, degree=12_382):
    """Node 0's edges follow 5 that belong to no node, and are followed by 30 more. Those are the heaviest."""
    whole = torch.cat([torch.full((5,), 99.0), torch.zeros(degree).double(), torch.full((30,), 99.0)])
    whole[5 + places] = torch.tensor(weights, dtype=torch.float64)
    return tk.Graph.from_csc(
        torch.tensor([5, 5 + degree]), torch.zeros(len(whole), dtype=torch.int32), edge_weight=whole
    )


@pytest.mark.parametrize("replace", [False, True])
def test_each_draw_is_in_proportion_to_the_weights_left(replace):
    edges = tk.sample_neighbors(hub(WEIGHTS), SEEDS, [3], random_seed=0, replace=replace).edges - 5
    assert torch.isin(edges, PLACES).all()
    chances = []
    for sequence in itertools.product(range(6), repeat=3):
        left, chance = list(WEIGHTS), 1.0
        for edge in sequence:
            chance *= left[edge] / sum(left)
            left[edge] *= replace
        chances.append(chance)
    assert p_value(torch.searchsorted(PLACES, edges).view(-1, 3) @ torch.tensor([36, 6, 1]), chances) > LEVEL


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_no_weight_is_too_heavy_or_too_light(backend):
    graph = hub([1e-320, 1e308, 1e308, 1e-200, 1.0, 1e-100])
    with tk.backend(backend):
        first, second, *rest = tk.sample_neighbors(graph, SEEDS[:1], [9], random_seed=0).edges.tolist()
    assert ({first, second}, rest) == ({305, 306}, [2005, 12_386, 325, 5])


@pytest.mark.parametrize("replace", [False, True])
def test_windows_of_every_length_give_the_reference(replace):
    generator = torch.Generator().manual_seed(0)
    weights = (torch.rand(9000, generator=generator) - 0.5).relu() * (torch.arange(9000) // 1000 != 2)
    graph = tk.Graph(torch.zeros(2, 9000, dtype=torch.int64), edge_weight=weights, edge_time=torch.arange(9000))
    limits = torch.tensor([0, 255, 2047, 2048, 2049, 2500, 4094, 4095, 4096, 8999]).repeat(3)
    options = {"seed_time": limits, "random_seed": 1, "replace": replace}
    sample = assert_loops_give_the_reference(tk.sample_neighbors, graph, SEEDS[:30], [2], **options)
    assert weights[sample.edges].min() > 0
    assert (sample.edges <= limits[sample.dst]).all()


@pytest.mark.parametrize("replace", [False, True])
def test_the_reference_draws_for_few_of_a_hubs_edges(replace, monkeypatch):
    drawn, uniform = [], weighted_reference.draws.uniform
    monkeypatch.setattr(weighted_reference.draws, "uniform", lambda words: drawn.append(len(words)) or uniform(words))
    graph = tk.Graph.from_csc(torch.tensor([0, 2**20]), torch.zeros(2**20).int(), edge_weight=torch.ones(2**20))
    with tk.backend("torch"):
        assert len(tk.sample_neighbors(graph, SEEDS[:1], [5], replace=replace).edges) == 5
    assert 0 < sum(drawn) <= 5 * 16 * 6


@pytest.mark.parametrize("replace", [False, True])
def test_the_loops_read_few_of_a_hubs_weights(replace):
    """Weights written behind the graph's back, in blocks whose sums are 0, would all be taken if they were read."""
    graph = hub(WEIGHTS)
    graph._plain.edge_weight.numpy()[608:1888].reshape(-1, 16)[:, 1:] = 1e9
    edges = tk.sample_neighbors(graph, SEEDS[:1], [9], replace=replace).edges - 5
    assert len(edges) == (9 if replace else 6)
    assert torch.isin(edges, PLACES).all()
