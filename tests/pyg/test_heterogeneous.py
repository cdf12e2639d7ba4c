"""The typed sampler where chance has a part. It needs no PyG."""

import pytest
import torch

import tkernels as tk
from tkernels.ops.sampling.heterogeneous import Relation, induced_edges, sample_heterogeneous


def random_edges(sources, targets, count, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.stack([torch.randint(size, (count,), generator=random) for size in (sources, targets)])


@pytest.mark.parametrize(
    "options",
    [{}, {"replace": True}, {"disjoint": True}, {"temporal_strategy": "uniform"}, {"temporal_strategy": "last"}],
    ids=str,
)
def test_one_node_type_and_one_edge_type_give_the_bits_of_sample_neighbors(options):
    seeds, fanouts, is_timed = torch.tensor([4, 9, 4, 0, 9, 31]), [3, 2, -1], "temporal_strategy" in options
    graph = tk.Graph(random_edges(40, 40, 200), 40, edge_time=torch.arange(200) % 50 if is_timed else None)
    seed_time = seeds + 10 if is_timed else None
    expected = tk.sample_neighbors(graph, seeds, fanouts, random_seed=7, seed_time=seed_time, **options)
    typed = sample_heterogeneous(
        {"n": 40},
        {"e": Relation("n", "n", graph)},
        {"n": seeds},
        {"e": fanouts},
        random_seed=7,
        seed_time={"n": seed_time} if is_timed else None,
        **options,
    )
    tk.testing.assert_same((typed.nodes["n"], *typed.edges["e"]), tuple(expected[:4]))
    assert (typed.nodes_per_hop["n"], typed.edges_per_hop["e"]) == (expected.nodes_per_hop, expected.edges_per_hop)
    assert typed.tree is expected.tree is None or torch.equal(typed.tree["n"], expected.tree)


def test_edge_types_and_hops_draw_independently():
    """Every node has the same four in-edges of each type, so shared draws would always agree."""
    nodes = 2000
    graph = tk.Graph(torch.cartesian_prod(torch.arange(nodes), torch.arange(4)).t().flip(0), (4, nodes))
    step = tk.Graph(torch.arange(nodes).expand(2, -1), nodes)
    relations = {"first": Relation("s", "a", graph), "second": Relation("s", "a", graph)}
    relations |= {"step": Relation("b", "a", step), "later": Relation("s", "b", graph)}
    sizes, fanouts = {"s": 4, "a": nodes, "b": nodes}, dict.fromkeys(relations, (1, 1))
    sample = sample_heterogeneous(sizes, relations, {"a": torch.arange(nodes)}, fanouts, random_seed=0)
    first, second, later = (sample.edges[name].ids for name in ("first", "second", "later"))
    for one, other in ((first, second), (first, later), (second, later)):
        assert abs(int((one == other).sum()) - nodes / 4) < 80  # Four standard deviations.


def test_induced_edges_are_all_those_among_the_nodes():
    edges, sources, targets = random_edges(9, 7, 60), torch.tensor([8, 2, 8, 5]), torch.tensor([3, 0, 6])
    src, dst, ids = induced_edges(tk.Graph(edges, (9, 7), edge_weight=torch.arange(60) % 2), sources, targets)
    among = torch.isin(edges[0], sources) & torch.isin(edges[1], targets)
    assert sorted(ids.tolist()) == among.nonzero()[:, 0].tolist()
    assert torch.equal(torch.stack([sources[src], targets[dst]]), edges[:, ids])


@pytest.mark.parametrize("disjoint", [False, True])
def test_a_seed_out_of_range_is_named_though_no_edge_leads_to_its_type(disjoint):
    relations = {"e": Relation("a", "b", tk.Graph(random_edges(3, 9, 5), (3, 9)))}
    with pytest.raises(IndexError, match="seeds of type 'a' holds the node 3"):
        sample_heterogeneous({"a": 3, "b": 9}, relations, {"a": torch.tensor([3])}, {"e": [1]}, disjoint=disjoint)
