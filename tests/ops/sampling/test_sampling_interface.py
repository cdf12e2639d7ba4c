"""`Graph`, the arguments of `sample_neighbors`, and the tools that every op has."""

import pickle

import numpy as np
import pytest
import torch
from plain_sampler import Job, as_lists

import tkernels as tk
from tkernels import ops
from tkernels.autotune.reachable_keys import reachable
from tkernels.autotune.recording.shapes_file import read_recording
from tkernels.ops.sampling.sample_neighbors import sample_hop
from tkernels.shapes import TensorMeta
from tkernels.testing import standin

T = torch.tensor
EDGES = T([[1, 3, 2, 0], [0, 0, 1, 3]])
GRAPH, SEEDS = tk.Graph(EDGES), T([0, 0, 1])
TIMED = tk.Graph(EDGES, edge_time=T([5, 2, 7, 1]))


def test_a_repeated_seed_is_expanded_again_and_met_at_its_first_position():
    expected = [[0, 0, 1, 3, 2], [2, 3, 2, 3, 4, 0], [0, 0, 1, 1, 2, 3], [0, 1, 0, 1, 2, 3], [3, 2, 0], [5, 1], None]
    assert as_lists(tk.sample_neighbors(GRAPH, SEEDS, [-1, -1])) == expected


@pytest.mark.parametrize("backend", ["torch", "auto", "triton"])
@pytest.mark.parametrize("options", [{"fanouts": [-1]}, {"fanouts": [5]}, {"fanouts": [5], "replace": True}])
def test_an_edge_of_weight_zero_is_never_taken(options, backend):
    with tk.backend(backend):
        sample = tk.sample_neighbors(tk.Graph(EDGES, edge_weight=T([0, 3, 0, 1])), T([0, 1]), **options)
    assert sample.edges.tolist() == [1] * (5 if "replace" in options else 1)


@pytest.mark.parametrize("backend", ["torch", "auto", "triton"])
def test_calls_with_nothing_to_sample(backend):
    empty = torch.empty(2, 0, dtype=torch.int64)
    with tk.backend(backend):
        assert as_lists(tk.sample_neighbors(tk.Graph(empty), empty[0], [2])) == [[], [], [], [], [0, 0], [0], None]
        assert tk.sample_neighbors(tk.Graph(empty, 2), SEEDS, [2, -1], replace=True).nodes_per_hop == [3, 0, 0]
        assert as_lists(tk.sample_neighbors(GRAPH, SEEDS, [], disjoint=True))[4:] == [[3], [], [0, 1, 2]]


def test_the_default_seed_comes_from_torch():
    job = Job("plain")
    with torch.random.fork_rng():
        torch.manual_seed(3)
        first, second = job.run([2, 2], None), job.run([2, 2], None)
        torch.manual_seed(3)
        assert job.run([2, 2], None) == first != second


def test_arguments_come_in_many_forms():
    job = Job("plain")
    columns = job.edge_index.int().T.contiguous().T
    seeds = job.seeds.int().repeat_interleave(2)[::2]
    for edge_index in (columns, columns.numpy()):
        sample = tk.sample_neighbors(tk.Graph(edge_index, 60), seeds, np.array([3, 2**62]), random_seed=np.int32(7))
        assert as_lists(sample) == job.expected([3, -1])


@pytest.mark.parametrize("times", [{}, {"edge_time": T([5, 2, 7, 1])}])
def test_a_graph_is_small_and_pickles_and_moves(times):
    graph = tk.Graph(EDGES, 9, **times)
    assert graph.colptr.nbytes + graph.row.nbytes + graph.edge_ids.nbytes == 8 * 4 + 8 * 10
    options = {"seed_time": T([3, 9, 9])} if times else {}
    copy = pickle.loads(pickle.dumps(graph))
    samples = [as_lists(tk.sample_neighbors(each, SEEDS, [1, 1], random_seed=0, **options)) for each in (graph, copy)]
    assert samples[0] == samples[1]
    moved = [value for value in vars(graph.to("meta")).values() if isinstance(value, torch.Tensor)]
    assert [tensor.is_meta for tensor in moved] == [True] * (3 + len(times))
    assert graph.row.is_cpu


@pytest.mark.filterwarnings("error")
def test_mapped_files_are_not_copied(tmp_path):
    arrays = {"colptr": [0, 2, 3, 3], "row": [1, 2, 0], "edge_time": [4, 6, 1]}
    for name, values in arrays.items():
        np.save(tmp_path / f"{name}.npy", np.array(values))
    mapped = {name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in arrays}
    graph = tk.Graph.from_csc(**mapped)
    assert [getattr(graph, name).data_ptr() for name in arrays] == [array.ctypes.data for array in mapped.values()]
    assert tk.sample_neighbors(graph, T([0]), [-1, -1], seed_time=T([5])).edges.tolist() == [0, 2]


@pytest.mark.parametrize("times", [{"edge_time": T([0, 9, 1, 5, 3, 0])}, {"node_time": T([9, 1, 5])}])
def test_columns_that_are_out_of_time_order_keep_their_edge_numbers(times):
    """The first and the last entry of `row` belong to no column."""
    graph = tk.Graph.from_csc(T([1, 4, 5, 5]), T([2, 0, 1, 2, 1, 0]), **times)
    sample = tk.sample_neighbors(graph, T([0, 1]), [1], seed_time=T([6, 6]), temporal_strategy="last")
    assert (sample.edges.tolist(), sample.nodes.tolist()) == ([3, 4], [0, 1, 2])


# fmt: off
WRONG_CALLS = [
    (lambda: tk.Graph(EDGES.T), ValueError, r"shape \[2, edges\], but has \[4, 2\]"),
    (lambda: tk.Graph(EDGES.float()), TypeError, "edge_index must be int32 or int64"),
    (lambda: tk.Graph(EDGES.tolist()), TypeError, "edge_index must be a tensor, not list"),
    (lambda: tk.Graph(EDGES, 3), ValueError, r"holds the node 3, which is outside \[0, 3\)"),
    (lambda: tk.Graph(EDGES - 1), ValueError, "holds the node -1"),
    (lambda: tk.Graph(EDGES << 40), ValueError, r"at most 2\^32 nodes, not 3298534883329; .*factorize"),
    (lambda: tk.Graph(EDGES, -4), ValueError, "num_nodes must not be negative"),
    (lambda: tk.Graph(EDGES, 4.0), TypeError, "num_nodes must be an int"),
    (lambda: tk.Graph(EDGES, edge_weight=T([1, -1, 1, 1])), ValueError, "not negative, but holds -1"),
    (lambda: tk.Graph(EDGES, edge_weight=T([1, torch.nan, 1, 1])), ValueError, "holds nan"),
    (lambda: tk.Graph(EDGES, edge_weight=T([1, torch.inf, 1, 1])), ValueError, "holds inf"),
    (lambda: tk.Graph(EDGES, edge_weight=T([1])), ValueError, "edge_weight has 1 entries, but there are 4 edges"),
    (lambda: tk.Graph(EDGES, edge_time=torch.ones(4)), TypeError, "edge_time must be int32 or int64"),
    (lambda: tk.Graph(EDGES, 4, node_time=SEEDS), ValueError, "node_time has 3 entries, but there are 4 nodes"),
    (lambda: tk.Graph(EDGES, edge_time=EDGES[0], node_time=EDGES[0]), ValueError, "not both"),
    (lambda: tk.Graph(EDGES, edge_time=EDGES[0].to("meta")), RuntimeError, "on one device"),
    (lambda: tk.Graph.from_csc(T([0, 3, 2]), SEEDS), ValueError, "must not fall, but goes from 3 to 2"),
    (lambda: tk.Graph.from_csc(T([0, 4]), SEEDS), ValueError, "holds 4, which is outside the 3 entries of row"),
    (lambda: tk.Graph.from_csc(SEEDS[:0], SEEDS), ValueError, "colptr .* is empty"),
    (lambda: tk.Graph.from_csc(T([0, 3]), SEEDS, 2), ValueError, "colptr must have 3 entries"),
    (lambda: tk.Graph.from_csc(T([0, 3]), SEEDS, node_time=T([0])), ValueError, "row holds the node 1"),
    (lambda: tk.sample_neighbors(EDGES, SEEDS, [1]), TypeError, "graph must be a tkernels.Graph, not Tensor"),
    (lambda: tk.sample_neighbors(GRAPH, [0], [1]), TypeError, "seeds must be a tensor"),
    (lambda: tk.sample_neighbors(GRAPH, SEEDS > 0, [1]), TypeError, "seeds must be int32 or int64"),
    (lambda: tk.sample_neighbors(GRAPH, EDGES, [1]), ValueError, "seeds must be 1-D"),
    (lambda: tk.sample_neighbors(GRAPH, SEEDS.to("meta"), [1]), RuntimeError, "on one device"),
    (lambda: tk.sample_neighbors(GRAPH, T([4]), []), IndexError, "seeds holds the node 4"),
    (lambda: tk.sample_neighbors(tk.Graph(EDGES, node_time=EDGES[0]), T([4]), [1]), IndexError, "the node 4"),
    (lambda: tk.sample_neighbors(GRAPH, SEEDS, 5), TypeError, "fanouts must be a list"),
    (lambda: tk.sample_neighbors(GRAPH, SEEDS, [1.5]), TypeError, "fanouts must be an int, not float"),
    (lambda: tk.sample_neighbors(GRAPH, SEEDS, [-2]), ValueError, "-1 for every edge, but is -2"),
    (lambda: tk.sample_neighbors(GRAPH, SEEDS, [10**12], replace=True), ValueError, r"at most 2\^31 - 2"),
    (lambda: tk.sample_neighbors(GRAPH, SEEDS, [1], random_seed=0.5), TypeError, "random_seed must be an int"),
    (lambda: tk.sample_neighbors(GRAPH, SEEDS, [1], seed_time=SEEDS), ValueError, "seed_time needs a graph with"),
    (lambda: tk.sample_neighbors(GRAPH, SEEDS, [1], temporal_strategy="last"), ValueError, "'last' needs a graph"),
    (lambda: tk.sample_neighbors(TIMED, SEEDS, [1], temporal_strategy="new"), ValueError, "not 'new'"),
    (lambda: tk.sample_neighbors(TIMED, SEEDS, [1]), ValueError, "edge_time needs seed_time"),
    (lambda: tk.sample_neighbors(TIMED, SEEDS, [1], seed_time=T([1])), ValueError, "1 entries, but there are 3 seeds"),
    (lambda: tk.sample_neighbors(tk.Graph(EDGES, (5, 4)), SEEDS, [1]), ValueError, "the same nodes"),
    (lambda: sample_hop(TIMED, SEEDS, 1, random_seed=0, stream=0), ValueError, "only a graph without times"),
]
# fmt: on


@pytest.mark.parametrize(("call", "error", "message"), WRONG_CALLS)
def test_a_wrong_call_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_kernels_refuse_an_absurd_sample_before_they_allocate_it(device, kernels):
    with kernels(), pytest.raises(ValueError, match=r"at most 2\^31 - 2"):
        tk.sample_neighbors(GRAPH.to(device), SEEDS.to(device), [10**12], replace=True)


def test_the_shape_rule():
    unknown, seeds = TensorMeta((-1,), torch.int64), TensorMeta((3,), torch.int32)
    assert tk.shapes.sample_neighbors(GRAPH, seeds, [2]) == (*[unknown] * 4, None)
    assert tk.shapes.sample_neighbors(TIMED, seeds, [2], seed_time=seeds).tree == unknown
    assert tk.shapes.sample_neighbors(GRAPH, seeds, []).nodes.shape == (3,)
    with pytest.raises(ValueError, match="2 entries, but there are 3 seeds"):
        tk.shapes.sample_neighbors(TIMED, seeds, [2], seed_time=TensorMeta((2,), torch.int64))


def test_explain():
    assert "not on a GPU" in tk.explain(tk.sample_neighbors, GRAPH, SEEDS, [2]).reason
    with standin() as gpu:
        decision = tk.explain(tk.sample_neighbors, GRAPH, SEEDS, [2])
        weighted = tk.explain(tk.sample_neighbors, tk.Graph(EDGES, edge_weight=EDGES[0]), SEEDS, [2])
    assert (decision.route, decision.key["layout"], gpu.launches) == ("triton", "shared", [])
    assert (weighted.route, weighted.reason) == ("torch", "weighted sampling has no kernel")


def test_a_recording_has_keys_that_can_be_tuned(tmp_path):
    jobs = [Job(mode) for mode in ("plain", "disjoint", "edge time", "node time")]
    with tk.autotune.record(tmp_path / "shapes.json"):
        assert [job.run([3, 2]) for job in jobs] == [job.expected([3, 2]) for job in jobs]
        jobs[0].run([-1])
        sample_hop(jobs[0].graph, jobs[0].seeds, 4, random_seed=0, stream=0)
    keys = [usage.key for usage in read_recording(tmp_path / "shapes.json").shapes if usage.op == "sample_neighbors"]
    assert len(keys) == 6
    for key in keys:
        assert reachable(ops.sample_neighbors, key) == key
        assert ops.sample_neighbors.key(*ops.sample_neighbors.inputs(key, torch.device("cpu"), 0)) == key


@pytest.mark.parametrize("on_kernels", [False, True])
def test_compiled_code_samples_between_two_graphs(on_kernels, device, kernels, own_ops):
    job, graphs = Job("plain"), []
    graph, seeds = job.graph.to(device), job.seeds.to(device)

    def model(seeds, random_seed):
        return tk.sample_neighbors(graph, seeds + 0, [3, 2], random_seed=random_seed).nodes * 2

    compiled = torch.compile(model, backend=lambda module, _: graphs.append(module) or module)
    with kernels() if on_kernels else tk.backend("auto"):
        for random_seed in range(4):
            assert compiled(seeds, random_seed).tolist() == [2 * node for node in job.expected([3, 2], random_seed)[0]]
    assert 2 <= len(graphs) <= 4
    assert max(len(module.graph.nodes) for module in graphs) <= 4
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="the size of a sample depends on the data"):
        torch.compile(model, backend="eager", fullgraph=True)(seeds, 0)
