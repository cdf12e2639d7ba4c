"""Our samplers and loaders against batches recorded from pyg-lib: the same values in the same order."""

import warnings

import pytest
import torch
from pyg_cases import describe, make_data, make_loader, read, store_key

import tkernels as tk
from tkernels.ops.sampling.sample_typed import sample_typed
from tkernels.ops.sampling.typed_graph import Relation, TypedGraph

GRAPHS, CASES = read("graphs.jsonl"), read("batches.jsonl")
# Our weighted samples hold a node's edges in no set order.
WEIGHTED = {graph: CASES.pop(f"{graph} nodes: weights") for graph in GRAPHS}


def sampler_cases(graph):
    """Those that PyG's loader hands to the sampler in one call and does not rework."""
    return [
        name
        for name, case in CASES.items()
        if name.startswith(f"{graph} nodes") and len(case["batches"]) == 1 and "subgraph_type" not in case["arguments"]
    ]


def values(store, name):
    return store[name]["int64"] if name in store else None


def listed(tensor):
    return None if tensor is None else tensor.tolist()


def graph_of(case, source, edges, target):
    """`source`, `edges` and `target` name stores."""
    stores, arguments = GRAPHS[case["graph"]]["stores"], case["arguments"]
    attributes = {
        "edge_weight": stores[edges].get(arguments.get("weight_attr")),
        "edge_time": stores[edges].get("edge_time") if arguments.get("time_attr") == "edge_time" else None,
        "node_time": stores[source].get("time") if arguments.get("time_attr") == "time" else None,
    }
    attributes = {name: torch.tensor(value) for name, value in attributes.items() if value is not None}
    sizes = stores[source]["num_nodes"], stores[target]["num_nodes"]
    return tk.Graph(torch.tensor(stores[edges]["edge_index"]), sizes, **attributes)


def seeds_and_options(case):
    arguments = case["arguments"]
    seeds = torch.tensor(arguments["input_nodes"])
    seeds = seeds.nonzero()[:, 0] if seeds.dtype == torch.bool else seeds
    options = {name: arguments[name] for name in ("disjoint", "temporal_strategy") if name in arguments}
    return seeds, torch.tensor(arguments["input_time"]) if "input_time" in arguments else None, options


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", sampler_cases("plain"))
def test_sample_neighbors_equals_pyg_lib(name, backend):
    case = CASES[name]
    batch, (seeds, seed_time, options) = case["batches"][0][""], seeds_and_options(case)
    with tk.backend(backend):
        graph, fanouts = graph_of(case, "", "", ""), case["arguments"]["num_neighbors"]
        sample = tk.sample_neighbors(graph, seeds, fanouts, seed_time=seed_time, **options)
    assert (sample.nodes.tolist(), listed(sample.tree)) == (values(batch, "n_id"), values(batch, "batch"))
    assert [sample.src.tolist(), sample.dst.tolist()] == values(batch, "edge_index")
    assert sample.edges.tolist() == values(batch, "e_id")
    assert (sample.nodes_per_hop, sample.edges_per_hop) == (batch["num_sampled_nodes"], batch["num_sampled_edges"])


@pytest.mark.parametrize("name", sampler_cases("typed"))
def test_the_heterogeneous_sampler_equals_pyg_lib(name):
    case, stores = CASES[name], GRAPHS["typed"]["stores"]
    batch, (seeds, seed_time, options) = case["batches"][0], seeds_and_options(case)
    num_nodes = {kind: store["num_nodes"] for kind, store in stores.items() if "num_nodes" in store}
    ends = {kind: store_key(kind)[::2] for kind in stores if kind not in num_nodes}
    relations = {kind: Relation(src, dst, graph_of(case, src, kind, dst)) for kind, (src, dst) in ends.items()}
    fanouts = case["arguments"]["num_neighbors"]
    fanouts = fanouts if isinstance(fanouts, dict) else dict.fromkeys(relations, fanouts)
    if "time_attr" in case["arguments"]:
        options["seed_time"] = {
            "paper": torch.tensor(stores["paper"]["time"])[seeds] if seed_time is None else seed_time
        }
    graph = TypedGraph(num_nodes, relations)
    sample = sample_typed(graph, graph.rules(fanouts, max(map(len, fanouts.values()))), {"paper": seeds}, **options)
    for kind in num_nodes:
        assert sample.nodes[kind].tolist() == values(batch[kind], "n_id")
        assert listed(sample.tree and sample.tree[kind]) == values(batch[kind], "batch")
        assert sample.nodes_per_hop[kind] == batch[kind]["num_sampled_nodes"]
    for kind, ids in sample.edges.items():
        assert [sample.src[kind].tolist(), sample.dst[kind].tolist()] == values(batch[kind], "edge_index")
        assert ids.tolist() == values(batch[kind], "e_id")
        assert sample.edges_per_hop[kind] == batch[kind]["num_sampled_edges"]


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", CASES)
def test_the_loaders_equal_pygs_own(name):
    case = CASES[name]
    loader = make_loader(tk.pyg, make_data(GRAPHS[case["graph"]]), case)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Cannot convert to bidirectional")  # One edge type has no reverse.
        assert [describe(batch) for batch in loader] == case["batches"]


@pytest.mark.ecosystem
@pytest.mark.parametrize("graph", GRAPHS)
def test_weighted_loaders_equal_pygs_own_but_for_the_order(graph):
    def unordered(batch):
        return {
            name: [sorted(values(store, ids) or []) for ids in ("n_id", "e_id")]
            + [store.get(counts) for counts in ("num_sampled_nodes", "num_sampled_edges")]
            for name, store in batch.items()
        }

    (batch,) = make_loader(tk.pyg, make_data(GRAPHS[graph]), WEIGHTED[graph])
    assert unordered(describe(batch)) == unordered(WEIGHTED[graph]["batches"][0])
