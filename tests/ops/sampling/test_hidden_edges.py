"""A sample with hidden edges is, bit for bit, that of the graph without them."""

import itertools

import pytest
import torch

import tkernels as tk
from tkernels.ops.sampling.hiding import Hidden
from tkernels.ops.sampling.sample_typed import sample_typed
from tkernels.ops.sampling.typed_graph import Relation, TypedGraph

NODES, EDGES = 12, 150


def drawn(seed, high, count=EDGES):
    return torch.randint(high, (count,), generator=torch.Generator().manual_seed(seed))


def graph_of(types, kept, device="cpu", **attributes):
    relations = {}
    for at, (source, target) in enumerate(types):
        ends = torch.stack([drawn(at, NODES), drawn(at + 9, NODES) ** 2 // NODES])[:, kept].to(device)
        given = {
            name: (values if name == "node_time" else values[kept]).to(device) for name, values in attributes.items()
        }
        relations[source + target] = Relation(source, target, tk.Graph(ends, NODES, **given))
    return TypedGraph(dict.fromkeys(itertools.chain(*types), NODES), relations)


def places_of(typed, is_hidden):
    return is_hidden.to(typed.graph.device)[typed.graph.edge_ids.long()].nonzero()[:, 0]


def edges_of(typed, fanouts, seeds, numbers=None, **options):
    """By type, as their numbers in the whole graph, and with the nodes that they join."""
    rules = typed.rules(dict.fromkeys(typed.edge_types, fanouts), len(fanouts))
    sample = sample_typed(typed, rules, {"a": seeds}, random_seed=5, **options)
    numbers = torch.arange(EDGES) if numbers is None else numbers
    edges = {name: numbers[each.cpu()].tolist() for name, each in sample.edges.items()}
    return edges, {name: each.tolist() for name, each in (sample.src | sample.nodes).items()}


def timed(**options):
    return {"seed_time": {"a": drawn(3, 40, NODES)}, **options}


CASES = {
    "plain": ({}, {}),
    "with replacement": ({}, {"replace": True}),
    "disjoint": ({}, {"disjoint": True}),
    "induced": ({}, {"induced": True}),
    "edge times": ({"edge_time": drawn(1, 40)}, timed()),
    "the last": ({"edge_time": drawn(1, 40)}, timed(temporal_strategy="last")),
    "node times": ({"node_time": drawn(1, 40, NODES)}, timed(temporal_strategy="last")),
    "weights": ({"edge_weight": drawn(2, 4).float()}, {}),
    "weights with replacement": ({"edge_weight": drawn(2, 4).float()}, {"replace": True}),
    "the last by weight": (
        {"edge_weight": drawn(2, 4).double(), "edge_time": drawn(1, 40)},
        timed(temporal_strategy="last"),
    ),
}
TYPES = {"one type": ["aa"], "three types": ["ba", "ab", "aa"]}


@pytest.mark.parametrize("types", TYPES.values(), ids=TYPES)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("fanouts", [(3, 2), (-1,)])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_loops_and_the_reference_draw_as_if_they_were_not_there(types, case, fanouts, backend):
    attributes, options = CASES[case]
    is_hidden, seeds = drawn(4, 3) == 0, torch.arange(NODES)
    whole, left = graph_of(types, slice(None), **attributes), graph_of(types, ~is_hidden, **attributes)
    with tk.backend(backend):
        found = edges_of(whole, fanouts, seeds, hidden=Hidden.of(places_of(whole, is_hidden), None, 0), **options)
        assert found == edges_of(left, fanouts, seeds, (~is_hidden).nonzero()[:, 0], **options)
        assert found != edges_of(whole, fanouts, seeds, **options)


def hidden_from_each_tree(typed):
    places = torch.arange(typed.graph.num_edges).repeat(NODES)
    trees = torch.arange(NODES).repeat_interleave(typed.graph.num_edges)
    is_hidden = (typed.graph.edge_ids.cpu()[places] + trees) % 3 == 0
    return Hidden.of(*(each[is_hidden].to(typed.graph.device) for each in (places, trees)), typed.graph.num_edges)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("case", ["the last", "the last by weight"])
def test_each_tree_loses_its_own_edges(backend, case):
    attributes, options = CASES[case]
    whole = graph_of(["aa"], slice(None), **attributes)
    with tk.backend(backend):
        found, _ = edges_of(whole, (3,), torch.arange(NODES), hidden=hidden_from_each_tree(whole), **options)
    expected = []
    for tree in range(NODES):
        kept, own = (torch.arange(EDGES) + tree) % 3 != 0, {"seed_time": {"a": options["seed_time"]["a"][[tree]]}}
        left = graph_of(["aa"], kept, **attributes)
        expected += edges_of(left, (3,), torch.tensor([tree]), kept.nonzero()[:, 0], **options | own)[0]["aa"]
    assert sorted(found["aa"]) == sorted(expected)


@pytest.mark.parametrize(
    ("case", "types", "by_tree"),
    [("plain", "one type", False), ("with replacement", "three types", False), ("node times", "one type", True)],
)
def test_the_kernels_give_the_same_bits(case, types, by_tree, device, kernels):
    attributes, options = CASES[case]

    def found(device):
        whole = graph_of(TYPES[types], slice(None), device, **attributes)
        hidden = hidden_from_each_tree(whole) if by_tree else Hidden.of(places_of(whole, drawn(4, 3) == 0), None, 0)
        return edges_of(whole, (3, 2), torch.arange(NODES), hidden=hidden, **options)

    with tk.backend("torch"):
        expected = found("cpu")
    assert found("cpu") == expected
    with kernels() as launched:
        assert found(device) == expected
    assert "_pick_items_kernel" in launched
