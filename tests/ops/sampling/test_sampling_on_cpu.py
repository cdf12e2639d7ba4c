"""The compiled loops against the reference."""

import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_sampler import MODES, Job, as_lists, untouched_zeros
from torch.autograd.profiler import profile

import tkernels as tk
from tkernels.cpu.loading import loops
from tkernels.ops.sampling.indexing import csc_on_cpu as csc
from tkernels.ops.sampling.reference import sampling_reference
from tkernels.ops.sampling.sample_neighbors import sample_hop
from tkernels.testing import assert_same


def assert_loops_give_the_reference(function, *args, **options):
    with tk.backend("torch"):
        expected = function(*args, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling_reference, "_expand", lambda *_: pytest.fail("the reference ran"))
        actual = function(*args, **options)
    assert as_lists(actual) == as_lists(expected)
    return actual


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("nodes", "fanouts"), [(300, [5, -1, 3]), (200_000, [70, 9, 2]), (3000, [1] * 12)])
def test_every_mode_with_direct_and_hashed_tables(mode, nodes, fanouts):
    job = Job(mode, nodes, 20 * min(nodes, 10_000), 50)
    sample = assert_loops_give_the_reference(
        tk.sample_neighbors, job.graph, job.seeds, fanouts, random_seed=-5, **job.options
    )
    for tensor in filter(torch.is_tensor, sample):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.resize_(len(tensor) + 1).dtype == torch.int64


@pytest.mark.parametrize("stream", [0, 6])
@pytest.mark.parametrize("fanout", [-1, 0, 4])
def test_one_hop(stream, fanout):
    job = Job("plain")
    assert_loops_give_the_reference(sample_hop, job.graph, job.seeds, fanout, random_seed=1, stream=stream)


@pytest.mark.parametrize("fanout", [3, 300, 511, 2047, 2048, 4000])
def test_degrees_on_both_sides_of_the_table_of_marks(fanout):
    colptr = torch.tensor([0, 2047, 2048, 2049, 2049, 4097, 4001, 16_385, 2049]).cumsum(0)
    graph = tk.Graph.from_csc(colptr.int(), torch.zeros(colptr[-1], dtype=torch.int64))
    assert_loops_give_the_reference(tk.sample_neighbors, graph, torch.arange(8).repeat(3), [fanout], random_seed=0)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("mode", ["plain", "edge time"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1), (torch.float64, 1e308), (torch.float64, 1e-310)])
def test_weights(replace, mode, dtype, scale):
    """Both use the same words, so they can differ only where rounding decides, which it does not here."""
    job = Job(mode, edges=3000)
    weights = (torch.rand(3000, generator=torch.Generator().manual_seed(0), dtype=dtype) - 0.3).relu() ** 2 * scale
    graph = tk.Graph(job.edge_index, 60, edge_weight=weights, **job.times)
    options = {"random_seed": 2, "replace": replace, **job.options}
    sample = assert_loops_give_the_reference(tk.sample_neighbors, graph, job.seeds, [40, 1, 0], **options)
    assert len(sample.edges) > 40
    assert weights[sample.edges].min() > 0
    assert_loops_give_the_reference(tk.sample_neighbors, graph, job.seeds, [2, -1], **options)


def before_a_forbidden_page(values):
    """Reading past the end of this tensor ends the process."""
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.int64).reshape(2, -1)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory[1].ctypes.data), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return torch.from_numpy(memory[0, -len(values) :]).copy_(torch.tensor(values))


@pytest.mark.parametrize("kind", [None, "edge_weight", "edge_time", "node_time"])
@pytest.mark.parametrize("value", [-1, 5, 2**40, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("where", ["seeds", "row", "colptr"])
def test_bad_values_are_errors_even_if_they_come_after_the_graph_was_made(kind, value, where):
    lists = {"seeds": [0, 1, 2], "colptr": [0, 1, 3, 4], "row": [1, 0, 2, 1]}
    given = {name: before_a_forbidden_page(values) for name, values in lists.items()}
    extras = {kind: before_a_forbidden_page([1] * (3 if kind == "node_time" else 4))} if kind else {}
    graph = tk.Graph.from_csc(given["colptr"], given["row"], **extras)
    times = torch.ones(3, dtype=torch.int64) if graph.has_times else None
    assert tk.sample_neighbors(graph, given["seeds"], [2, 2], seed_time=times).edges_per_hop[0] == 4
    (given["seeds"] if where == "seeds" else getattr(graph, where))[-1] = value
    with pytest.raises(IndexError if where == "seeds" else ValueError, match=where):
        tk.sample_neighbors(graph, given["seeds"], [2, 2], seed_time=times)
    if times is None:
        with pytest.raises(IndexError if where == "seeds" else ValueError, match=where):
            sample_hop(graph, given["seeds"], 2, random_seed=0, stream=0)


@settings(max_examples=60)
@given(
    nodes=st.integers(1, 50),
    edges=st.sampled_from([0, 1, 31, 49, 500]),
    time_bits=st.sampled_from([None, 0, 3, 10, 11, 12, 40, 63]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    is_transposed=st.booleans(),
    edges_per_block=st.sampled_from([1, 40, 1000]),
)
def test_the_build_gives_the_reference(nodes, edges, time_bits, dtype, is_transposed, edges_per_block):
    generator = torch.Generator().manual_seed(edges + nodes)
    edge_index = torch.randint(nodes, (edges, 2), generator=generator, dtype=dtype).t()
    edge_index = edge_index if is_transposed else edge_index.contiguous()
    time = torch.empty(edges, dtype=torch.int64).random_(-(2**63), None, generator=generator)
    time = None if time_bits is None else time >> 63 - time_bits
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csc, "_EDGES_PER_BLOCK", edges_per_block)
        actual = tk.Graph(edge_index, nodes, edge_time=time)
    with tk.backend("torch"):
        expected = tk.Graph(edge_index, nodes, edge_time=time)
    assert_same([actual.colptr, actual.row, actual.edge_ids], [expected.colptr, expected.row, expected.edge_ids])


def peak_bytes(call):
    """The result, and a bound on the memory that the call took: NumPy's peak plus torch's."""
    call()  # It loads the loops.
    with profile(profile_memory=True, use_kineto=True) as profiler:
        tracemalloc.start()
        result = call()
        in_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    changes = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    in_torch = np.cumsum([0, *[event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]])
    return result, in_numpy + in_torch.max()


def random_edges(nodes, edges):
    return torch.randint(nodes, (2, edges), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("edges", [70_000, 700_000])
@pytest.mark.parametrize("with_times", [False, True])
def test_a_build_takes_work_and_memory_in_proportion_to_the_graph(edges, with_times, monkeypatch):
    nodes, steps, distribute = edges // 10, [], loops("sampling.cpu", "sorting").distribute
    edge_index, time = random_edges(nodes, edges), random_edges(2**22, edges)[0] if with_times else None
    graph, peak = peak_bytes(lambda: tk.Graph(edge_index, nodes, edge_time=time))
    kept = sum(tensor.untyped_storage().nbytes() for tensor in (graph.colptr, graph.row, graph.edge_ids))
    assert kept == 8 * edges + 8 * (nodes + 1)
    assert kept <= peak < kept + (28 if with_times else 4) * edges + 2**22

    def counted(*args):
        keys, bounds = args[0][-1], args[4][-1]
        steps.append(len(keys) + len(bounds))
        distribute(*args)

    monkeypatch.setattr(loops("sampling.cpu", "sorting"), "distribute", counted)
    tk.Graph(edge_index, nodes, edge_time=time)
    assert 0 <= sum(steps) / edges - (14 if with_times else 5) < 1


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("seeds", [100, 1000])
@pytest.mark.parametrize("nodes", [50_000, 500_000])
def test_the_memory_of_a_batch_follows_its_sample(nodes, seeds, disjoint):
    graph = tk.Graph.from_csc(torch.arange(nodes + 1) * 6, random_edges(nodes, 3 * nodes).view(-1))
    sample, peak = peak_bytes(lambda: tk.sample_neighbors(graph, torch.arange(seeds), [5, 10**9], disjoint=disjoint))
    assert 32 < peak / len(sample.edges) < 100


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("replace", [False, True])
def test_a_hub_costs_no_memory(weighted, replace):
    row = torch.frombuffer(untouched_zeros(4 * 10**6), dtype=torch.int32)
    graph = tk.Graph.from_csc(torch.tensor([0, 10**6]), row, edge_weight=torch.ones(10**6) if weighted else None)
    sample, peak = peak_bytes(lambda: tk.sample_neighbors(graph, torch.tensor([0]), [10], replace=replace))
    assert len(sample.edges) == 10
    assert peak < 2**16
