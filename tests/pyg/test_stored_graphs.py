"""Graphs in the other forms that PyG's loaders take."""

# ruff: noqa: F811 (The fixtures are those of test_loaders.)
import sys

import pytest
import torch
from pyg_cases import describe
from test_loaders import CITES, WRITES, _seeded, data, is_typed, node_loader, plain, pyg, stores, typed  # noqa: F401

import tkernels as tk

pytestmark = pytest.mark.ecosystem

T = torch.tensor


def first(loader):
    torch.manual_seed(0)
    return next(iter(loader))


def as_stores(pyg, data, layout):
    """The edges are first sorted as the layout needs them."""
    from torch_geometric.testing import MyFeatureStore, MyGraphStore

    features, edges = MyFeatureStore(), MyGraphStore()
    for kind, store in data.node_items() if is_typed(data) else [(None, data)]:
        if "time" in store:
            features.put_tensor(store.time, group_name=kind, attr_name="time", index=None)
    for name in data.edge_types if is_typed(data) else [None]:
        sources, store, targets = stores(data, name)
        size, end = (sources.num_nodes, targets.num_nodes), int(layout == "csc")
        store.edge_index = store.edge_index[:, store.edge_index[end].argsort(stable=True)]
        pair = list(store.edge_index)
        pair[end] = pair[end] if layout == "coo" else pyg.index.index2ptr(pair[end], size[end])
        edges.put_edge_index(tuple(pair), edge_type=name, layout=layout, size=size)
    return features, edges


def structure(batch):
    kept = ("n_id", "e_id", "edge_index", "time", "batch", "num_sampled_nodes", "num_sampled_edges", "edge_label_index")
    return {name: {key: store[key] for key in kept if key in store} for name, store in describe(batch).items()}


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize("options", [{}, {"time_attr": "time"}], ids=str)
def test_a_pair_of_stores_gives_the_datas_batches(pyg, data, layout, options):
    pair, seeds = as_stores(pyg, data, layout), ("paper", T([3, 1, 8])) if is_typed(data) else T([3, 1, 8])
    links = (WRITES, None) if is_typed(data) else (None, data.edge_index)
    timing = {"edge_label_time": torch.full((stores(data, WRITES)[1].num_edges,), 20)} if options else {}
    batches = [
        (
            first(tk.pyg.NeighborLoader(each, [2, 2], seeds, batch_size=3, **options)),
            first(
                tk.pyg.LinkNeighborLoader(
                    each, [2], links if each is pair or is_typed(data) else None, batch_size=4, **options, **timing
                )
            ),
        )
        for each in (pair, data)
    ]
    assert [*map(structure, batches[0])] == [*map(structure, batches[1])]


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_stores_without_sizes_and_misspelt_types(pyg):
    from torch_geometric.testing import MyFeatureStore, MyGraphStore

    pair = MyFeatureStore(), MyGraphStore()
    with pytest.raises(ValueError, match="holds no edges"):
        tk.pyg.NeighborLoader(pair, [2], ("b", T([1])))
    pair[1].put_edge_index((T([4, 2]), T([1, 0])), edge_type=("a", "to", "b"), layout="coo")
    assert first(tk.pyg.NeighborLoader(pair, [2], ("b", T([1]))))["a"].n_id.tolist() == [4]
    with pytest.raises(ValueError, match="not 'c'"):
        tk.pyg.NeighborLoader(pair, [2], "c")


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo, torch.sparse_csc], ids=str)
def test_adj_t_comes_back_as_the_batchs_own(pyg, data, layout):
    for store in data.edge_stores:
        store.edge_index = pyg.utils.coalesce(store.edge_index, sort_by_row=layout is torch.sparse_csc)
        store.edge_weight, store.edge_time = torch.rand(store.num_edges), torch.arange(store.num_edges)
    expected, seen = first(node_loader(data, seeds=T([3, 1, 8]), batch_size=3)), []
    for store in data.edge_stores:
        matrix = torch.sparse_coo_tensor(store.pop("edge_index").flip(0), store.pop("edge_weight"), store.size()[::-1])
        store.adj_t = matrix.coalesce().to_sparse(layout=layout)
    batch = first(
        node_loader(data, seeds=T([3, 1, 8]), batch_size=3, transform=lambda batch: seen.append(batch) or batch)
    )
    assert seen[0] is batch
    for ours, listed, whole in zip(batch.edge_stores, expected.edge_stores, data.edge_stores, strict=True):
        dense = torch.zeros(listed.size()[::-1]).index_put_(tuple(listed.edge_index.flip(0)), listed.edge_weight)
        assert (ours.adj_t.layout, "edge_index" in ours, "edge_index" in whole) == (layout, False, False)
        assert torch.equal(ours.adj_t.to_dense(), dense)
        assert torch.equal(ours.edge_time, ours.e_id)
        assert torch.equal(ours.adj_t.to_sparse_csr().values(), whole.adj_t.values()[ours.e_id])


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_model_gives_the_same_on_a_batch_of_adj_t(pyg):
    edge_index = pyg.utils.coalesce(torch.randint(30, (2, 90)))
    whole, model = (
        pyg.transforms.ToSparseTensor()(pyg.data.Data(x=torch.randn(30, 4), edge_index=edge_index)),
        pyg.nn.GraphSAGE(4, 8, 2),
    )
    batch = first(node_loader(whole, [-1, -1], batch_size=5))
    torch.testing.assert_close(model(batch.x, batch.adj_t)[:5], model(whole.x, edge_index)[:5])
    assert first(tk.pyg.LinkNeighborLoader(whole, [2], batch_size=7)).edge_label_index.shape == (2, 7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"edge_label_index": ("author", "wirtes", "paper")}, "edge_label_index must name one of .* not .*wirtes"),
        ({"edge_label_index": (("author", "wirtes", "paper"), None)}, "wirtes"),
        ({"edge_label_index": (("autor", "writes", "paper"), T([[0], [0]]))}, "node type 'autor'"),
        ({"edge_label_index": T([[0], [0]])}, "a tensor with no type"),
        ({"reverse_edge_type": CITES}, "needs exclude_labels=True"),
        ({"reverse_edge_type": CITES, "exclude_labels": True}, "must run from 'paper' to 'author'"),
        ({"reverse_edge_type": ("paper", "bye", "author"), "exclude_labels": True}, "reverse_edge_type .* not .*bye"),
    ],
)
def test_a_bad_type_of_links_is_named(typed, options, cause):
    with pytest.raises(ValueError, match=cause):
        first(tk.pyg.LinkNeighborLoader(typed, [2], **{"edge_label_index": WRITES} | options))


def test_inputs_may_be_parts_of_an_edge_index(pyg):
    chain = pyg.data.Data(edge_index=pyg.EdgeIndex([[1, 2, 3], [0, 1, 2]], sparse_size=(4, 4)), num_nodes=4)
    sampler, seeds = tk.pyg.NeighborSampler(chain, [2]), chain.edge_index[1]
    for loader in (node_loader(chain, [2], seeds), pyg.loader.NodeLoader(chain, sampler, seeds)):
        assert [batch.n_id.tolist() for batch in loader] == [[0, 1], [1, 2], [2, 3]]
    assert first(tk.pyg.LinkNeighborLoader(chain, [2], chain.edge_index)).n_id.tolist() == [0, 1, 2]
    assert tk.sample_neighbors(tk.Graph(chain.edge_index), seeds[:1], [2]).nodes.tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_node_types_of_no_known_size(pyg, typed):
    expected = first(node_loader(typed))["author"].n_id.tolist()
    typed["notes"].source = "a crawl"
    for key in list(typed["author"]):
        del typed["author"][key]
    batch = first(node_loader(typed))
    assert (batch["notes"].n_id.tolist(), batch["author"].n_id.tolist()) == ([], expected)


def test_weights_are_of_edges_though_there_are_as_many_nodes(pyg):
    graph = pyg.data.Data(edge_index=T([[1, 2, 0], [0, 0, 1]]), weight=T([0.0, 1, 1]), num_nodes=3)
    assert first(node_loader(graph, [2], T([0]), weight_attr="weight")).e_id.tolist() == [1]


def test_times_that_change_later_do_not_reach_the_loader(data):
    loader = node_loader(data, seeds=torch.arange(9), batch_size=9, time_attr="time")
    expected = stores(first(loader), CITES)[1].e_id
    stores(data, CITES)[0].time.neg_()
    assert torch.equal(stores(first(loader), CITES)[1].e_id, expected)


def test_the_sampler_has_pygs_attributes(plain, typed):
    sampler = tk.pyg.NeighborSampler(typed, [2], time_attr="time")
    assert (sampler.node_types, sampler.edge_types) == typed.metadata()
    assert sampler.num_nodes == {kind: store.num_nodes for kind, store in typed.node_items()}
    assert torch.equal(sampler.node_time["paper"], typed["paper"].time)
    assert sampler.edge_time is sampler.edge_weight is None
    sampler = tk.pyg.NeighborSampler(plain, [2], time_attr="edge_time")
    assert (sampler.num_nodes, sampler.node_time, sampler.edge_time.tolist()) == (24, None, plain.edge_time.tolist())


def test_the_bidirectional_sampler_follows_edges_both_ways(pyg):
    chain = pyg.data.Data(edge_index=T([[3, 1, 0, 2], [1, 0, 2, 4]]), num_nodes=6)
    batch = first(pyg.loader.NodeLoader(chain, tk.pyg.BidirectionalNeighborSampler(chain, [2, 2])))
    assert (sorted(batch.n_id.tolist()), sorted(batch.e_id.tolist())) == ([0, 1, 2, 3, 4], [0, 1, 2, 3])
    assert torch.equal(batch.n_id[batch.edge_index], chain.edge_index[:, batch.e_id])


def test_every_loop_is_asked_for_before_workers_could_fork(data):
    from tkernels.cpu.loading import loops

    loops.cache_clear()
    loader = node_loader(data, batch_size=9, weight_attr="edge_weight", time_attr="time")
    loaded, modules = loops.cache_info().misses, set(sys.modules)
    first(loader)
    assert loops.cache_info().misses == loaded
    assert not [name for name in set(sys.modules) - modules if "tkernels" in name]


@pytest.mark.filterwarnings("ignore:Cannot convert to bidirectional")
@pytest.mark.parametrize("options", [{}, {"time_attr": "time"}, {"subgraph_type": "bidirectional"}], ids=str)
def test_a_typed_batch_is_the_one_that_pyg_builds(pyg, typed, options):
    typed["author"].n_id, typed.note = torch.arange(typed["author"].num_nodes) + 100, "kept"
    loader = node_loader(typed, batch_size=5, **options)
    out = loader.node_sampler.sample_from_nodes(loader.input_data[[3, 1, 8]])
    ours, theirs = loader.filter_fn(out), pyg.loader.NodeLoader.filter_fn(loader, out)
    assert (describe(ours), repr(ours)) == (describe(theirs), repr(theirs))
