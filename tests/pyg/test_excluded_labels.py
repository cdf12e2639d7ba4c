"""With `exclude_labels`, a batch is drawn as if its links were not in the graph."""

# ruff: noqa: F811 (The fixtures are those of test_loaders.)
import re
import runpy

import pytest
import torch
from test_loaders import _seeded, pyg, stores  # noqa: F401

import tkernels as tk

pytestmark = pytest.mark.ecosystem

T = torch.tensor
BUYS, BACK, SEEN_BY = ("user", "buys", "item"), ("item", "rev_buys", "user"), ("item", "seen_by", "user")


def shop(pyg, nodes, edges, times=None):
    graph = pyg.data.HeteroData({name: {"edge_index": each} for name, each in edges.items()})
    graph["user"].num_nodes = graph["item"].num_nodes = nodes
    for name, time in (times or {}).items():
        graph[name].time = time
    return graph


def both_ways(pyg, links, nodes, is_typed, time=None):
    """A graph of the links and their reverses, and the links' type."""
    if is_typed:
        times = None if time is None else {BUYS: time, BACK: time}
        return shop(pyg, nodes, {BUYS: links, BACK: links.flip(0)}, times), BUYS
    edge_index = torch.cat([links, links.flip(0)], 1)
    return pyg.data.Data(edge_index=edge_index, num_nodes=nodes, time=None if time is None else time.repeat(2)), None


def loader(graph, fanouts, name, links, **options):
    return tk.pyg.LinkNeighborLoader(graph, fanouts, links if name is None else (name, links), **options)


def pairs(batch, name):
    sources, edges, targets = stores(batch, name)
    return torch.stack([sources.n_id[edges.edge_index[0]], targets.n_id[edges.edge_index[1]]], 1).tolist()


@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"disjoint": True}, {"replace": True}, {"neg_sampling": "triplet"}, {"subgraph_type": "induced"}],
    ids=str,
)
def test_a_batch_is_that_of_a_graph_without_its_links(pyg, is_typed, options):
    links = torch.randint(9, (2, 60))  # With parallel edges.
    own = links[:, :8]
    is_own = (links[:, :, None] == own[:, None]).all(0).any(1)
    if not is_typed:
        is_own |= (links.flip(0)[:, :, None] == own[:, None]).all(0).any(1)
    batches = []
    for kept, excludes in ((links, True), (links[:, ~is_own], False)):
        graph, name = both_ways(pyg, kept, 9, is_typed)
        torch.manual_seed(0)
        batches += loader(graph, [3, 3], name, own, batch_size=8, exclude_labels=excludes, **options)
    for name in [BUYS, BACK] if is_typed else [None]:
        assert pairs(batches[0], name) == pairs(batches[1], name) != []


def best_guess(pyg, is_typed, strategy, **options):
    """The AUCs, on random links, of a count of the ends' edges and of a model that is trained on such counts."""
    nodes, count = 250, 2500
    candidates = torch.combinations(torch.arange(nodes)).T
    links = candidates[:, torch.randperm(candidates.shape[1])[:count]]
    if is_typed:
        links = torch.stack(torch.unravel_index(torch.randperm(nodes * nodes)[:count], (nodes, nodes)))
    time = None if strategy is None else torch.arange(count)
    graph, name = both_ways(pyg, links, nodes, is_typed, time)
    if strategy is not None:
        options |= {"time_attr": "time", "temporal_strategy": strategy, "edge_label_time": time[-600:]}
    features, labels = [], []
    for batch in loader(graph, [5], name, links[:, -600:], neg_sampling="binary", batch_size=12, **options):
        sources, edges, targets = stores(batch, name)
        backwards = stores(batch, name and BACK)[1]
        source, target = edges.edge_label_index
        of_sources = backwards.edge_index[1].bincount(minlength=len(sources.n_id))[source]
        of_targets = edges.edge_index[1].bincount(minlength=len(targets.n_id))[target]
        seen = pairs(batch, name)
        is_seen = T([pair in seen for pair in torch.stack([sources.n_id[source], targets.n_id[target]], 1).tolist()])
        features.append(torch.stack([of_sources, of_targets, is_seen], 1).float())
        labels.append(edges.edge_label)
    features, labels = torch.cat(features), torch.cat(labels)
    model, half = torch.nn.Linear(3, 1), len(labels) // 2
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(features[:half])[:, 0], labels[:half]).backward()
        optimizer.step()

    def auc(scores):
        true, false = scores[labels[half:] == 1][:, None], scores[labels[half:] == 0]
        return float(((true > false) + 0.5 * (true == false)).mean())

    return auc(-features[half:, :2].sum(1)), auc(model(features[half:])[:, 0].detach())


@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize("strategy", [None, "uniform", "last"])
def test_nothing_predicts_random_links(pyg, is_typed, strategy):
    assert best_guess(pyg, is_typed, strategy)[1] > 0.6  # The probe finds the leak where there is one.
    counted, learnt = best_guess(pyg, is_typed, strategy, exclude_labels=True)
    assert abs(counted - 0.5) < 0.04
    assert learnt < 0.6


@pytest.mark.parametrize("neg_sampling", [None, "binary", "triplet"])
def test_with_times_a_tree_loses_only_its_own_link(pyg, neg_sampling):
    links, time = T([[0, 0, 0], [1, 2, 1]]), T([1, 2, 3])
    graph, _ = both_ways(pyg, links, 3, True, time)
    options = {"time_attr": "time", "edge_label_time": time, "neg_sampling": neg_sampling, "exclude_labels": True}
    (batch,) = loader(graph, [-1], BUYS, links, batch_size=3, **options)
    seen = [batch[BACK].time[batch[BACK].edge_index[1] == user].tolist() for user in range(3)]
    assert seen == [[], [1], [1, 2]]


def test_a_type_that_may_hold_the_reverses_must_be_spoken_for(pyg):
    links = T([[0], [1]])
    graph = shop(pyg, 2, {BUYS: links, BACK: links.flip(0), SEEN_BY: links.flip(0)})
    with pytest.raises(ValueError, match=r"seen_by.* may hold the reverses"):
        loader(graph, [2], BUYS, links, exclude_labels=True)
    for given, left in ([], [1, 1]), (BACK, [0, 1]), ("seen_by", [1, 0]), ([BACK, SEEN_BY], [0, 0]):
        (batch,) = loader(graph, [2], BUYS, links, exclude_labels=True, reverse_edge_type=given)
        assert [batch[name].num_edges for name in (BUYS, BACK, SEEN_BY)] == [0, *left]


@pytest.mark.parametrize("name", [BACK, SEEN_BY])
def test_a_reverse_with_no_times_is_refused_whatever_its_name(pyg, name):
    links = T([[0, 1], [1, 2]])
    graph = shop(pyg, 3, {BUYS: links, name: links.flip(0)}, {BUYS: T([1, 2])})
    with pytest.raises(ValueError, match=rf"{name[1]}.* has no time"):
        tk.pyg.NeighborSampler(graph, [2], time_attr="time")


@pytest.mark.parametrize("timed", [{"buys": [0]}, {"buys": [0, 1], "views": [2, 3]}], ids=str)
def test_a_reverse_of_a_part_or_of_several_types_needs_times(pyg, timed):
    links = torch.arange(4).repeat(2, 1)
    edges = {("user", name, "item"): links[:, kept] for name, kept in timed.items()}
    graph = shop(pyg, 4, edges | {SEEN_BY: links}, {name: each[0] for name, each in edges.items()})
    with pytest.raises(ValueError, match=r"seen_by.* has no time"):
        tk.pyg.NeighborSampler(graph, [2], time_attr="time")


def test_own_edges_have_the_times_that_the_loaders_data_had(pyg):
    whole = pyg.data.Data(edge_index=T([[0, 1, 2], [1, 2, 3]]), edge_time=T([1, 2, 3]), num_nodes=4)
    sampler, part = tk.pyg.NeighborSampler(whole, [-1], time_attr="edge_time"), whole.edge_subgraph(T([2]))
    options = {"neighbor_sampler": sampler, "time_attr": "edge_time", "edge_label_time": T([3])}
    batches = loader(part, [-1], None, None, exclude_labels=True, **options)
    part.edge_time -= 100
    assert batches.link_sampler.sample_from_edges(
        batches.input_data[[0]], **batches._sampling_options
    ).edge.tolist() == [1]


def test_a_sampler_with_no_times_is_refused_for_a_timed_loader(pyg):
    graph, links = both_ways(pyg, T([[0], [1]]), 2, True, T([5]))[0], T([[0], [1]])
    sampler = tk.pyg.NeighborSampler(graph, [2], disjoint=True)
    with pytest.raises(ValueError, match="built without it"):
        loader(graph, [2], BUYS, links, neighbor_sampler=sampler, time_attr="time", edge_label_time=T([0]))


def test_other_edges_that_run_back_need_no_times(pyg):
    graph = shop(pyg, 3, {BUYS: T([[0, 1], [1, 2]]), SEEN_BY: T([[0], [0]])}, {BUYS: T([1, 2])})
    (batch,) = tk.pyg.NeighborLoader(graph, [2], ("user", T([0])), T([0]), time_attr="time")
    assert pairs(batch, SEEN_BY) == [[0, 0]]


def test_the_benchmark_reports_a_ratio(pyg, capsys):
    runpy.run_module("tkernels.perf.link_batches")["main"](purchases=2000, rounds=1)
    assert re.search(r"with exclude_labels: .*\n +without exclude_labels: .* [\d.]+x as long", capsys.readouterr().out)
