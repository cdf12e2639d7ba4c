from dataclasses import replace

import numpy as np
import pytest
import torch

import tkernels as tk
from tkernels.perf.demo import batches, stages, training
from tkernels.perf.demo.graphs import generated_graph, load_graph

EDGES = np.array([[0, 1, 2, 3], [1, 2, 0, 0]])
X = np.arange(8, dtype=np.float32).reshape(4, 2)


@pytest.fixture
def loaded(tmp_path):
    def load(**arrays):
        np.savez(tmp_path / "graph.npz", **arrays)
        return load_graph(tmp_path / "graph.npz")

    return load


def test_a_batch_ends_as_features_and_degree_buckets(loaded):
    dataset, seeds = loaded(edge_index=EDGES, x=X), torch.tensor([2, 0])
    sample, inputs = batches.mini_batch(dataset, seeds, 0)
    assert (sample.nodes.tolist(), inputs.tolist()) == ([2, 0, 1, 3], [[4, 5, 0], [0, 1, 1], [2, 3, 0], [6, 7, 0]])


def test_the_calls_that_are_checked_and_timed_build_the_batch_that_is_trained_on():
    dataset, seeds = generated_graph(500, 10_000), torch.arange(20)
    last = batches.calls_for(dataset, seeds, 3)[-1]
    tk.testing.assert_same(last.baseline(*last.args), batches.mini_batch(dataset, seeds, 3)[1])


def test_wide_features_get_fewer_seeds(loaded):
    dataset = loaded(edge_index=EDGES, x=np.zeros((4, 2**16), np.float16))
    assert len(stages.checked_calls(dataset, stages.SIMULATED)[0][0].args[0]) == 1


def test_only_a_graph_too_small_to_time_is_replaced():
    dataset, sizes = replace(generated_graph(100, 1000), name="own"), replace(stages.SIMULATED, timed_nodes=500)
    assert stages.graph_to_time(dataset, replace(sizes, timed_edges=5000)) is dataset
    generated = stages.graph_to_time(dataset, replace(sizes, timed_edges=5001))
    assert str(generated) == "Generated power-law graph: 500 nodes, 5,001 edges, 64 random features"


@pytest.mark.parametrize("name", ["cora", "blogcatalog"])
def test_the_kernels_equal_torch_on_a_batch_of_a_real_graph(shared_file, name):
    sizes = stages.Sizes(batches=1, seeds=16, features=2**19, configs=1)
    (cases,) = stages.checked_calls(load_graph(shared_file(f"data/{name}.npz")), sizes)
    assert [(each.decision.route, each.failure) for each in map(stages.check, cases)] == [("triton", None)] * 5


def communities(loaded, relabel=lambda y: y, scale=1.0):
    """A node's own features say nothing of its class; only those of the nodes two hops away do."""
    random, y = np.random.default_rng(0), np.arange(300) % 3
    edges = np.stack([np.arange(300, 900), np.arange(600)])
    x = np.concatenate([random.random((600, 3)), np.eye(3)[y]]) * scale
    return loaded(edge_index=edges, x=x, y=np.concatenate([relabel(y), np.full(600, -1)]))


@pytest.mark.parametrize(("relabel", "scale"), [(lambda y: y, 1), (lambda y: y * 1e6, 1e9)], ids=["plain", "large"])
def test_the_model_learns_from_both_hops_in_any_units(loaded, relabel, scale):
    state = torch.get_rng_state()
    trained = training.train(communities(loaded, relabel, scale))
    assert (trained.classes, trained.held_out) == (3, 60)
    assert trained.guessing_accuracy < 0.4 < 0.9 < trained.accuracy
    assert torch.equal(torch.get_rng_state(), state)


def test_the_accuracy_is_of_nodes_that_were_not_trained_on(loaded):
    """Each node has a feature of its own and a random class, so the model can only learn them by heart."""
    y = np.random.default_rng(0).integers(4, size=200)
    assert training.train(loaded(edge_index=np.stack([np.arange(200)] * 2), x=np.eye(200), y=y)).accuracy < 0.5


@pytest.mark.ecosystem
def test_the_model_learns_cora(shared_file):
    assert training.train(load_graph(shared_file("data/cora.npz"))).accuracy > 0.8


def test_missing_labels_are_left_out_and_one_hot_rows_are_classes():
    y = torch.arange(13) % 2
    for labels in (
        torch.cat([torch.tensor([-1]), y[1:]]),
        torch.cat([torch.tensor([torch.nan]), y[1:] * 7.0]),
        torch.cat([torch.zeros(1, 2), torch.eye(2)[y[1:]]]),
    ):
        assert [each.tolist() for each in training.classes_of(labels)] == [list(range(1, 13)), y[1:].tolist()]


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (None, "no labels"),
        (torch.ones(20, 3), "several labels"),
        (torch.arange(20) / 8, "fractions"),
        (torch.arange(9), "fewer than 10"),
        (torch.zeros(20), "but has 1$"),
        (torch.arange(1001), "but has 1,001"),
    ],
)
def test_labels_that_are_not_classes_are_named(y, cause):
    with pytest.raises(training.NoClasses, match=cause):
        training.classes_of(y)
