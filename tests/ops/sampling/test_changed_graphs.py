"""A graph whose tensors are replaced, or written in place, gives the right sample or an error."""

import copy
import pickle

import numpy as np
import pytest
import torch

import tkernels as tk

T = torch.tensor
STAR, SEED = T([[1, 2, 3], [0, 0, 0]]), T([0])


def edges(graph, **options):
    return sorted(tk.sample_neighbors(graph, SEED, [-1], **options).edges.tolist())


@pytest.mark.parametrize("change", [torch.Tensor.half, torch.Tensor.bool, lambda weights: weights.repeat(2)[::2]])
def test_weights_of_another_form_are_taken(change):
    graph = tk.Graph(STAR, edge_weight=T([0.0, 1, 0]))
    graph.edge_weight = change(graph.edge_weight)
    assert edges(graph) == graph.edge_weight.nonzero()[:, 0].tolist() != []


@pytest.mark.parametrize(
    ("name", "value", "error", "cause"),
    [
        ("edge_weight", torch.ones(2), ValueError, "edge_weight has 2 entries"),
        ("edge_weight", -torch.ones(3), ValueError, "not negative"),
        ("edge_weight", torch.ones(3, device="meta"), RuntimeError, "meta"),
        ("edge_ids", T([0]), ValueError, "edge_ids has 1 entries"),
        ("edge_ids", torch.ones(3), TypeError, "edge_ids must be int32 or int64"),
        ("row", T([1, 2, 3]).short(), TypeError, "row must be int32 or int64"),
        ("row", T([1]), ValueError, "outside the 1 entries of row"),
        ("colptr", SEED[:0], ValueError, "colptr .* is empty"),
        ("edge_time", T([3, 2, 1]), ValueError, "no longer in order of edge_time"),
        ("node_time", T([0, 1]), ValueError, "node_time has 2 entries"),
    ],
)
def test_a_bad_replacement_is_named(name, value, error, cause):
    graph = tk.Graph(STAR)
    setattr(graph, name, value)
    for _ in range(2):
        with pytest.raises(error, match=cause):
            edges(graph)


@pytest.mark.parametrize(
    "build",
    [lambda **times: tk.Graph(STAR, **times), lambda **times: tk.Graph.from_csc(T([0, 3, 3, 3, 3]), STAR[0], **times)],
)
@pytest.mark.parametrize("array", [T, np.array])
def test_a_graph_keeps_the_node_times_that_it_was_given(build, array):
    time = array([0, 10, 20, 30])
    graph = build(node_time=time)
    time[1:] = array([30, 20, 10])
    assert edges(graph, seed_time=T([25])) == [0, 1]
    graph.node_time[1] = 40
    with pytest.raises(ValueError, match="no longer in order of node_time"):
        edges(graph, seed_time=T([25]))


@pytest.mark.parametrize("moved", [lambda graph: graph, copy.copy, lambda graph: graph.to("cpu")])
def test_edge_times_may_change_while_they_keep_their_order(moved):
    graph = moved(tk.Graph.from_csc(T([0, 3, 3, 3, 3]), STAR[0], edge_time=T([10, 20, 30])))
    graph.edge_time += 10
    assert edges(graph, seed_time=T([25])) == [0]
    graph.edge_time[0] = 35
    with pytest.raises(ValueError, match="no longer in order of edge_time"):
        edges(graph, seed_time=T([25]))


def test_what_a_graph_was_built_of_may_change_afterwards():
    colptr, time, weight = np.array([0, 3, 3, 3, 3]), np.array([10, 20, 30]), np.array([1.0, 0, 1])
    graph = tk.Graph.from_csc(colptr, STAR[0], edge_time=time, edge_weight=weight)
    colptr[1], time[:], weight[:] = 1, [30, 20, 10], 1
    assert edges(graph, seed_time=T([25])) == [0]


def test_an_array_that_replaced_an_attribute_may_change_afterwards():
    graph, time = tk.Graph(STAR), np.array([10, 20, 30])
    graph.edge_time = torch.from_numpy(time)
    assert edges(graph, seed_time=T([25])) == [0, 1]
    time[:] = [30, 20, 10]
    assert edges(graph, seed_time=T([25])) == [0, 1]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("alias", [lambda time: time.data, lambda time: time[:].data, lambda time: time.detach().data])
def test_a_write_that_torch_would_not_count_is_noticed(alias, mode):
    with mode():
        graph = tk.Graph(STAR, edge_time=T([10, 20, 30]))
        alias(graph.edge_time)[0] = 35
        with pytest.raises(ValueError, match="no longer in order of edge_time"):
            edges(graph, seed_time=T([25]))


@pytest.mark.parametrize("write", [lambda time: time.apply_(lambda each: -each), lambda time: copy.copy(time).neg_()])
def test_other_ways_to_write_are_noticed(write):
    graph = tk.Graph(STAR, edge_time=T([10, 20, 30]))
    write(graph.edge_time)
    with pytest.raises(ValueError, match="no longer in order of edge_time"):
        edges(graph, seed_time=T([25]))


def test_other_libraries_get_copies():
    graph = tk.Graph(STAR, edge_time=T([10, 20, 30]))
    assert not np.shares_memory(graph.edge_time.numpy(), graph._plain.edge_time.numpy())
    torch.from_dlpack(graph.edge_time)[0] = 99
    assert f"{graph.edge_time[0]:.1f}" == "10.0"


def test_compiled_code_may_read_an_attribute():
    graph = tk.Graph(STAR, edge_time=T([10, 20, 30]))
    assert torch.compile(lambda: graph.edge_time + graph.row, backend="aot_eager")().tolist() == [11, 22, 33]
    assert torch.compile(lambda time: time * 2, backend="eager")(graph.edge_time[:2]).tolist() == [20, 40]


def test_data_may_be_replaced():
    graph = tk.Graph(STAR, edge_time=T([10, 20, 30]))
    graph.edge_time.data = T([20, 30, 40])
    assert edges(graph, seed_time=T([25])) == [0]


@pytest.mark.parametrize("as_array", [lambda time: time.numpy(), np.asarray, lambda time: time[:2].cpu().numpy()])
def test_numpy_may_read_and_not_write(as_array):
    array = as_array(tk.Graph(STAR, edge_time=T([10, 20, 30])).edge_time)
    assert array[1] == 20
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 35


def test_what_is_computed_from_an_attribute_is_a_plain_tensor():
    time = tk.Graph(STAR, edge_time=T([10, 20, 30])).edge_time
    for result in (time + 1, time[SEED], time.clone(), copy.deepcopy(time), pickle.loads(pickle.dumps(time))):
        assert type(result) is torch.Tensor


@pytest.mark.parametrize("moved", [lambda graph: graph, copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_a_hubs_sums_follow_its_weights(moved):
    graph = tk.Graph(torch.zeros(2, 5000, dtype=torch.int64), edge_weight=(torch.arange(5000) == 7).float())
    graph.edge_weight[7], graph.edge_weight[4000] = 0, 1
    assert tk.sample_neighbors(moved(graph), SEED, [2]).edges.tolist() == [4000]


def test_a_graph_that_was_pickled_by_the_last_release_is_checked_and_indexed():
    built, graph = tk.Graph(STAR, edge_weight=T([0.0, 1, 0])), tk.Graph.__new__(tk.Graph)
    graph.__setstate__({name: value for name, value in vars(built).items() if name[0] != "_" and "sums" not in name})
    assert edges(graph) == [1]


def test_a_graph_that_has_not_changed_is_not_read_again(monkeypatch):
    with torch.inference_mode():
        graph = tk.Graph(STAR, edge_weight=T([0.0, 1, 0]))
    monkeypatch.setattr(tk.Graph, "_take_columns", None)
    assert edges(pickle.loads(pickle.dumps(graph.to("cpu")))) == [1]
