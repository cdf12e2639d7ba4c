"""The loaders where chance has a part, among PyG's other parts, in workers and on bad arguments."""

import inspect

import pytest
import torch
from pyg_cases import describe, make_data, read

import tkernels as tk
from tkernels.ops.sampling.indexing import checks

pytestmark = pytest.mark.ecosystem

GRAPHS = read("graphs.jsonl")
CITES, WRITES = ("paper", "cites", "paper"), ("author", "writes", "paper")


@pytest.fixture
def pyg():
    """Imported here, so that a run that only collects these tests does not pay for it."""
    import torch_geometric

    return torch_geometric


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def plain():
    return make_data(GRAPHS["plain"])


@pytest.fixture
def typed():
    return make_data(GRAPHS["typed"])


@pytest.fixture(params=GRAPHS)
def data(request):
    return make_data(GRAPHS[request.param])


def is_typed(data):
    return hasattr(data, "node_types")


def node_loader(data, fanouts=(2, 2), seeds=None, **options):
    return tk.pyg.NeighborLoader(data, fanouts, ("paper", seeds) if is_typed(data) else seeds, **options)


def stores(data, edge_type):
    """Those of the sources, the edges and the targets."""
    return (data[edge_type[0]], data[edge_type], data[edge_type[2]]) if is_typed(data) else (data,) * 3


def each_edge_type(batch, data):
    for edge_type in data.edge_types if is_typed(data) else [None]:
        yield *stores(batch, edge_type), stores(data, edge_type)[1]


def assert_is_subgraph(batch, data):
    for sources, edges, targets, whole in each_edge_type(batch, data):
        src, dst = edges.edge_index
        assert torch.equal(torch.stack([sources.n_id[src], targets.n_id[dst]]), whole.edge_index[:, edges.e_id])
        assert torch.equal(edges.edge_weight, whole.edge_weight[edges.e_id])
        if "batch" in sources:
            assert torch.equal(sources.batch[src], targets.batch[dst])


@pytest.mark.parametrize("name", ["NeighborLoader", "LinkNeighborLoader", "NeighborSampler"])
def test_the_arguments_are_pygs(pyg, name):
    def defaults(cls):
        return [(each.name, each.default) for each in inspect.signature(cls.__init__).parameters.values()]

    theirs = getattr(pyg.sampler if name == "NeighborSampler" else pyg.loader, name)
    added = [("exclude_labels", False), ("reverse_edge_type", None)] if name == "LinkNeighborLoader" else []
    *named, last = defaults(theirs)
    assert defaults(getattr(tk.pyg, name)) == [*named, *added, last]


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("disjoint", [False, True])
def test_each_node_gets_its_fanout_and_repeated_seeds_keep_their_edges(data, replace, disjoint):
    seeds = torch.tensor([0, 0, 1, 13, 4, 1])
    (batch,) = node_loader(data, [3, 1], seeds, batch_size=6, replace=replace, disjoint=disjoint)
    assert_is_subgraph(batch, data)
    assert torch.equal(stores(batch, CITES)[0].n_id[:6], seeds)
    for _, edges, targets, whole in each_edge_type(batch, data):
        fanout = torch.tensor([3, 1, 0]).repeat_interleave(torch.tensor(targets.num_sampled_nodes))
        degree = (whole.edge_index[1] == targets.n_id[:, None]).sum(1)
        expected = (degree > 0) * fanout if replace else degree.minimum(fanout)
        assert torch.equal(edges.edge_index[1].bincount(minlength=len(degree)), expected)


@pytest.mark.parametrize("time_attr", ["time", "edge_time"])
def test_nothing_later_than_its_seed_is_sampled(data, time_attr):
    limits = torch.arange(10) * 4
    (batch,) = node_loader(data, seeds=torch.arange(10), batch_size=10, time_attr=time_attr, input_time=limits)
    assert_is_subgraph(batch, data)
    checked = 0
    for sources, edges, _, _ in each_edge_type(batch, data):
        if time_attr in (sources if time_attr == "time" else edges):
            time = sources.time[edges.edge_index[0]] if time_attr == "time" else edges.edge_time
            assert (time <= limits[sources.batch[edges.edge_index[0]]]).all()
            checked += len(time)
    assert checked > 10


def test_weights_set_the_chances_and_0_is_never_taken(data):
    store = stores(data, CITES)[1]
    target = store.edge_index[1].bincount().argmax()
    edges = (store.edge_index[1] == target).nonzero()[:3, 0]
    store.chance = torch.zeros(store.num_edges).index_put_((edges,), torch.tensor([1.0, 0.0, 3.0]))
    (batch,) = node_loader(data, [1], target.repeat(2000), batch_size=2000, weight_attr="chance")
    taken = stores(batch, CITES)[1].e_id.bincount(minlength=store.num_edges)[edges]
    assert (taken.sum(), taken[1]) == (2000, 0)
    assert abs(taken[0] - 500) < 80  # Four standard deviations.


@pytest.mark.parametrize("options", [{"subgraph_type": "induced"}, {"directed": False}])
def test_an_induced_batch_has_every_edge_among_its_nodes(data, options):
    (batch,) = node_loader(data, [1, 1], torch.tensor([0, 2, 4]), batch_size=3, **options)
    assert_is_subgraph(batch, data)
    for sources, edges, targets, whole in each_edge_type(batch, data):
        among = torch.isin(whole.edge_index[0], sources.n_id) & torch.isin(whole.edge_index[1], targets.n_id)
        assert sorted(edges.e_id.tolist()) == among.nonzero()[:, 0].tolist()
        assert "num_sampled_edges" not in edges


def test_a_backward_sampler_follows_out_edges(data):
    sampler = tk.pyg.NeighborSampler(data, [-1], sample_direction="backward")
    (batch,) = node_loader(data, seeds=torch.tensor([1, 3]), batch_size=2, neighbor_sampler=sampler)
    assert_is_subgraph(batch, data)
    leaving = torch.isin(stores(data, CITES)[1].edge_index[0], torch.tensor([1, 3])).nonzero()[:, 0]
    assert sorted(stores(batch, CITES)[1].e_id.tolist()) == leaving.tolist() != []


@pytest.mark.parametrize("mode", ["binary", "triplet"])
@pytest.mark.parametrize("is_timed", [False, True])
def test_links_come_back_with_negatives_that_exist_by_then(data, mode, is_timed):
    links = stores(data, WRITES)[1].edge_index[:, :12]
    options = {"time_attr": "time", "edge_label_time": torch.full((12,), 15)} if is_timed else {}
    inputs, negatives = (WRITES, links) if is_typed(data) else links, {"mode": mode, "amount": 3}
    (batch,) = tk.pyg.LinkNeighborLoader(data, [2, 2], inputs, neg_sampling=negatives, batch_size=12, **options)
    assert_is_subgraph(batch, data)
    sources, edges, targets = stores(batch, WRITES)
    if mode == "binary":
        (src, _), (dst, negative) = (ends.split([12, 36]) for ends in edges.edge_label_index)
        assert edges.edge_label.tolist() == [1] * 12 + [0] * 36
    else:
        src, dst, negative = sources.src_index, targets.dst_pos_index, targets.dst_neg_index
        assert negative.shape == (12, 3)
    assert torch.equal(torch.stack([sources.n_id[src], targets.n_id[dst]]), links)
    assert len(targets.n_id[negative].unique()) > 3
    assert bool((targets.time[negative] <= 15).all()) is is_timed


def test_trimming_to_layers_leaves_the_seeds_outputs_alone(pyg, plain):
    plain.x, model = torch.randn(24, 4), pyg.nn.GraphSAGE(4, 8, 3)
    (batch,) = node_loader(plain, [2, 2, 2], torch.tensor([0, 4, 0]), batch_size=3)
    counts = {
        "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
        "num_sampled_edges_per_hop": batch.num_sampled_edges,
    }
    trimmed, whole = model(batch.x, batch.edge_index, **counts), model(batch.x, batch.edge_index)
    assert len(trimmed) < len(whole)
    torch.testing.assert_close(trimmed[:3], whole[:3])


def test_a_trimmed_typed_batch_keeps_the_edges_of_the_earlier_hops(pyg, typed):
    (batch,) = node_loader(typed, [2, 2], torch.tensor([0, 4, 0]), batch_size=3)
    counts = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
    ids, edge_index, _ = pyg.utils.trim_to_layer(1, *counts, batch.n_id_dict, batch.edge_index_dict)
    for edge_type, (src, dst) in edge_index.items():
        first_hop = batch[edge_type].e_id[: batch[edge_type].num_sampled_edges[0]]
        ends = torch.stack([ids[edge_type[0]][src], ids[edge_type[2]][dst]])
        assert torch.equal(ends, typed[edge_type].edge_index[:, first_hop])


def test_layerwise_inference_equals_the_whole_graph(pyg, plain):
    plain.x, model = torch.randn(24, 4), pyg.nn.GraphSAGE(4, 8, 2).eval()
    loader = node_loader(plain, [-1], batch_size=7)
    torch.testing.assert_close(model.inference(loader), model(plain.x, plain.edge_index))


def test_pygs_generic_loader_takes_the_sampler_and_its_fanouts_can_change(pyg, plain):
    sampler = tk.pyg.NeighborSampler(plain, [-1])
    loader = pyg.loader.NodeLoader(plain, sampler, batch_size=24)
    assert next(iter(loader)).num_sampled_edges == [56]
    sampler.num_neighbors = [0, 0]
    assert next(iter(loader)).num_sampled_edges == [0, 0]


@pytest.mark.parametrize("stored", ["int32", "EdgeIndex", "transposed"])
def test_any_way_of_storing_the_edges_gives_the_same_batch(pyg, plain, stored):
    expected = describe(next(iter(node_loader(plain, [-1, -1], [3, 1], batch_size=2))))
    edges = plain.edge_index
    forms = {"int32": edges.int(), "EdgeIndex": pyg.EdgeIndex(edges), "transposed": edges.t().contiguous().t()}
    plain.edge_index = forms[stored]
    seeds = torch.tensor([3, 1], dtype=torch.int32)
    assert describe(next(iter(node_loader(plain, [-1, -1], seeds, batch_size=2)))) == expected


def test_graphs_and_edge_types_may_have_no_edges(pyg, typed):
    (batch,) = node_loader(pyg.data.Data(x=torch.eye(3)), batch_size=3)
    assert batch.num_sampled_nodes == [3, 0, 0]
    typed["paper", "in", "venue"].edge_label_index = torch.tensor([[0, 1], [1, 1]])
    links = ("paper", "in", "venue"), typed["paper", "in", "venue"].edge_label_index
    (batch,) = tk.pyg.LinkNeighborLoader(typed, [2], links, batch_size=2)
    assert batch["venue"].n_id.tolist() == [1]


def epochs(data, **options):
    """The edges of two epochs of four batches, all from the same seeds."""
    torch.manual_seed(1)
    loader = node_loader(data, [1, 1], torch.arange(8).repeat(4 * 4), batch_size=32, **options)
    return [tuple(stores(batch, CITES)[1].e_id.tolist()) for _ in range(2) for batch in loader]


@pytest.mark.filterwarnings("ignore:This (process|DataLoader)")
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_workers_and_epochs_draw_differently_and_a_seed_repeats_them(data, options):
    drawn = epochs(data, **options)
    assert len(set(drawn)) == 8
    assert epochs(data, **options) == drawn


@pytest.mark.filterwarnings("ignore:This (process|DataLoader)")
def test_a_spawned_worker_draws_as_a_forked_one(typed):
    options = {"num_workers": 1, "persistent_workers": True}
    assert epochs(typed, multiprocessing_context="spawn", **options) == epochs(
        typed, multiprocessing_context="fork", **options
    )


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"subgraph_type": "induced", "disjoint": True}, NotImplementedError, "subgraph_type='induced'"),
        ({"subgraph_type": "induced", "time_attr": "time"}, NotImplementedError, "subgraph_type='induced'"),
        ({"subgraph_type": "both"}, ValueError, "'both' is not a valid SubgraphType"),
        ({"temporal_strategy": "first"}, ValueError, "temporal_strategy must be"),
        ({"time_attr": "when"}, ValueError, "time_attr='when'.* no nodes or edges have"),
        ({"time_attr": "edge_time"}, ValueError, "input_time is needed"),
        ({"time_attr": "edge_weight"}, TypeError, "edge_time must be"),
        ({"time_attr": "time", "input_time": torch.zeros(30)}, TypeError, "seed_time must be"),
        ({"weight_attr": "y"}, ValueError, "weight_attr='y'"),
        ({"weight_attr": "edge_time"}, ValueError, "not negative"),
        ({"fanouts": [2, -2]}, ValueError, "but is -2"),
        ({"fanouts": 5}, TypeError, "must be a list"),
        ({"fanouts": {CITES: [2]}}, ValueError, "needs a HeteroData|Missing number of neighbors"),
        ({"seeds": [24]}, IndexError, "node 24"),
        ({"seeds": [-1], "time_attr": "time"}, IndexError, "node -1"),
        ({"seeds": torch.ones(1)}, TypeError, "seeds must be"),
    ],
)
def test_a_bad_or_unserved_option_is_named(data, options, error, cause):
    with pytest.raises(error, match=cause):
        next(iter(node_loader(data, **options)))


def test_bad_or_unserved_data_is_named(pyg, plain, typed):
    with pytest.raises(TypeError, match=r"GraphStore\) pair, not tuple"):
        tk.pyg.NeighborLoader((plain, None), [2])
    with pytest.raises(NotImplementedError, match="adj is not served"):
        node_loader(pyg.data.Data(adj=torch.eye(3).to_sparse(), num_nodes=3))
    with pytest.raises(TypeError, match="adj_t must be a sparse"):
        node_loader(pyg.data.Data(adj_t=torch.eye(3), num_nodes=3))
    with pytest.raises(ValueError, match="seeds of the type 'topic' no time"):
        next(iter(tk.pyg.NeighborLoader(typed, [2], "topic", time_attr="time")))
    for seeds in ("papers", ("papers", [0]), None):
        with pytest.raises(ValueError, match=r"input_nodes must be one of \['paper', .* not ('papers'|None)"):
            tk.pyg.NeighborLoader(typed, [2], seeds)
    with pytest.raises(ValueError, match="type 'papers' is none of the node types"):
        next(iter(pyg.loader.NodeLoader(typed, tk.pyg.NeighborSampler(typed, [2]), ("papers", [0]))))
    typed[CITES].time = typed[CITES].edge_time
    with pytest.raises(ValueError, match="both nodes and edges have"):
        node_loader(typed, time_attr="time")
    typed[WRITES].edge_index[0, 0] = 9
    with pytest.raises(ValueError, match=r"edge type \('author', 'writes', 'paper'\), edge_index holds the node 9"):
        node_loader(typed)


def test_workers_are_refused_for_edges_on_a_gpu(plain, monkeypatch):
    monkeypatch.setattr(tk.pyg.NeighborSampler, "device", torch.device("cuda:0"))
    with pytest.raises(ValueError, match="num_workers=2 is not served for edges on cuda:0"):
        node_loader(plain, num_workers=2)


def test_a_bidirectional_sample_may_run_out_of_nodes(pyg):
    graph = pyg.data.Data(edge_index=torch.tensor([[0, 0, 2], [1, 2, 3]]), num_nodes=4)
    seeds = pyg.sampler.NodeSamplerInput(None, torch.tensor([1, 3]))
    assert tk.pyg.BidirectionalNeighborSampler(graph, [2] * 4).sample_from_nodes(seeds).node.tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize(
    ("failing_check", "message", "blamed"),
    [
        ("checked_weights", "no good", ", from weight_attr='cost'"),
        ("checked_indices", "no good", ", from time_attr='when'"),
        ("checked_indices", "unlike edge_weight, it is no good", ", from time_attr='when'"),
        ("require_inside", "edge_index is no good, whatever its edge_time and edge_weight", ""),
    ],
)
def test_the_option_that_is_blamed_does_not_depend_on_the_wording(pyg, monkeypatch, failing_check, message, blamed):
    def fail(*_):
        raise ValueError(message)

    edge_index = torch.tensor([[0, 1], [1, 2]])
    data = pyg.data.Data(edge_index=edge_index, num_nodes=3, when=torch.arange(2), cost=torch.ones(2))
    monkeypatch.setattr(checks, failing_check, fail)
    with pytest.raises(ValueError, match="no good") as raised:
        tk.pyg.NeighborSampler(data, [1], time_attr="when", weight_attr="cost")
    assert str(raised.value) == message + blamed
