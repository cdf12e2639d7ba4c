"""The sampler's kernels against the definition, their launches and waits, and how their work grows."""

import contextlib
import random

import plain_sampler
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_sampler import MODES, Job, as_lists, untouched_zeros
from torch.overrides import TorchFunctionMode

import tkernels as tk
from tkernels import ops
from tkernels.bridge.registry import reload_tables
from tkernels.core.context import context_with
from tkernels.ops.sampling import routing
from tkernels.ops.sampling import sample_neighbors as sampling
from tkernels.ops.sampling.gpu import sampling_buffers, sampling_launches, shared_launches
from tkernels.testing import execute, simulate

# Listed draws, hashed draws, memory that grows, and hops that end the sample.
FANOUTS = [[3, 2, 2], [64, 1], [70, 3], [2, 90], [-1, 2], [70, -1, -1], [2, 0, 2]]


@pytest.fixture
def no_torch_route(monkeypatch):
    """The torch route repairs a call that the kernels give up on, which would hide their fault."""
    monkeypatch.setattr(routing.routes, "reference", None)


@pytest.fixture
def patch_launches(monkeypatch):
    reload_tables()
    yield lambda module, **values: [monkeypatch.setattr(module, *pair) for pair in values.items()]
    reload_tables()


@pytest.mark.parametrize("mode", MODES)
def test_the_compiled_kernels_follow_the_definition(mode, device, kernels, no_torch_route):
    for seed, fanouts in enumerate(FANOUTS):
        job = Job(mode, nodes=200, edges=2500, seeds=[1, 9, 140][seed % 3] if -1 not in fanouts else 4, seed=seed)
        with kernels(seed):
            for random_seed in (-1, 2**63, 5):  # Launched, recorded, then replayed.
                assert job.run(fanouts, random_seed, device) == job.expected(fanouts, random_seed)


@settings(max_examples=150)
@given(
    mode=st.sampled_from(list(MODES)),
    sizes=st.tuples(st.integers(1, 40), st.integers(0, 400), st.integers(0, 140), st.integers(0, 99)),
    fanouts=st.lists(st.sampled_from([-1, 0, 1, 2, 5, 64, 65]), max_size=2),
    random_seed=st.integers(-(2**63), 2**64),
)
def test_any_small_call(mode, sizes, fanouts, random_seed, device, kernels):
    job = Job(mode, sizes[0], sizes[1], sizes[2] if len(fanouts) < 2 else sizes[2] % 8, sizes[3])
    has_edges = bool(sizes[1] and len(job.seeds) and fanouts and fanouts[0])
    with kernels(sizes[3], must_launch=has_edges), pytest.MonkeyPatch.context() as patch:
        if has_edges:
            patch.setattr(routing.routes, "reference", None)
        assert job.run(fanouts, random_seed, device) == job.expected(fanouts, random_seed)


@pytest.mark.parametrize(("mode", "fanouts"), list(zip(MODES, [[70, 3], [3, 2], [-1, 2], *[[4, 2]] * 4], strict=True)))
def test_the_simulated_kernels_follow_the_definition(mode, fanouts, no_torch_route):
    job = Job(mode, edges=900, seeds=5)
    with simulate(len(mode)) as simulation:
        assert job.run(fanouts) == job.expected(fanouts)
    assert simulation.launches


@pytest.mark.ecosystem
@pytest.mark.parametrize("seed", range(4))
def test_every_config_gives_the_same_sample(seed, device, kernels, no_torch_route):
    config, job = random.Random(seed).choice(list(ops.sample_neighbors.space)), Job("plain", 900, 9000, 600, seed)
    with kernels(seed), context_with(choose_config=lambda op, key: config):
        assert job.run([70, 4], device=device) == job.expected([70, 4])


def test_programs_and_the_scan_loop_over_blocks(patch_launches, device, kernels, no_torch_route):
    patch_launches(shared_launches, MOST_PROGRAMS=2, SCAN_LANES=2)
    job = Job("plain", nodes=3000, edges=30_000, seeds=700)
    with kernels():
        assert job.run([70, 5], device=device) == job.expected([70, 5])


@pytest.mark.parametrize("spare", [1, 2, 40])
@pytest.mark.parametrize("longest_list", [0, 64])
def test_floyds_chains_by_both_methods(spare, longest_list, patch_launches, device, kernels, no_torch_route):
    """With few edges to spare, most draws are taken already."""
    patch_launches(sampling_launches, LONGEST_LIST=longest_list)
    graph = tk.Graph(torch.zeros(2, 33 + spare, dtype=torch.int64, device=device))
    with kernels() as launched:
        sample = tk.sample_neighbors(graph, torch.zeros(50, dtype=torch.int64, device=device), [33], random_seed=1)
    assert ("_draw_kernel" in launched) == (longest_list == 0)
    assert sample.edges.view(50, 33).tolist() == [plain_sampler.offsets(1, 0, at, 33 + spare, 33) for at in range(50)]


def test_a_capacity_past_the_limit_grows_instead(monkeypatch, device, kernels, no_torch_route):
    monkeypatch.setattr(sampling_buffers, "MOST_PADDED_EDGES", 10)
    job = Job("plain", nodes=3000, edges=30_000, seeds=3)
    with kernels():
        assert job.run([4, 70, 4, 4], device=device) == job.expected([4, 70, 4, 4])


def test_repeated_seeds_may_take_more_edges_than_the_graph_has(device, kernels, no_torch_route):
    job = Job("plain", nodes=2, edges=30, seeds=40)
    with kernels():
        assert job.run([30, 30], device=device) == job.expected([30, 30])


@pytest.mark.parametrize("fanout", [3, 70, -1])
def test_one_hop_of_a_bipartite_graph(fanout, device, kernels, monkeypatch):
    job, generator = Job("plain", nodes=30, edges=2000, seeds=150), torch.Generator().manual_seed(0)
    edge_index = torch.stack([torch.randint(5000, (2000,), generator=generator), job.edge_index[1]])

    def hop(where):
        graph = tk.Graph(edge_index, (5000, 30)).to(where)
        return as_lists(sampling.sample_hop(graph, job.seeds.to(where), fanout, random_seed=4, stream=11))

    with tk.backend("torch"):
        expected = hop("cpu")
    assert hop("cpu") == expected
    counts, neighbors, edges = map(torch.tensor, expected)
    assert torch.equal(edge_index[:, edges], torch.stack([neighbors, job.seeds.repeat_interleave(counts)]))
    monkeypatch.setattr(routing.routes, "reference", None)
    with kernels():
        assert hop(device) == expected


@pytest.mark.parametrize("options", [{"fanouts": [5, 3]}, {"fanouts": [10_000]}, {"fanouts": [9], "replace": True}])
def test_more_than_2_to_the_32_edges(options, device, kernels):
    edges = 2**32 + 2**30
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 5 * edges:
        pytest.skip("needs 27 GB")
    is_cpu = device.type == "cpu"
    row = torch.frombuffer(untouched_zeros(4 * edges), dtype=torch.int32) if is_cpu else None
    row = row if is_cpu else torch.zeros(edges, dtype=torch.int32, device=device)
    row[-2:] = 1
    graph = tk.Graph.from_csc(torch.tensor([0, 7, edges - 2, edges], device=device), row)
    seeds = torch.tensor([2, 1], device=device) if len(options["fanouts"]) == 1 else torch.tensor([2], device=device)
    with tk.backend("torch"):
        expected = tk.sample_neighbors(graph, seeds, random_seed=0, **options)
    assert (expected.edges > 2**31).sum() > 2
    with kernels(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(routing.routes, "reference", None)
        assert as_lists(tk.sample_neighbors(graph, seeds, random_seed=0, **options)) == as_lists(expected)


class HostReads(TorchFunctionMode):
    """Counts the times that the sampler's own code reads a tensor's values, each a wait on a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "item", "__int__", "__bool__", "__index__", "cpu", "nonzero")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("mode", "fanouts", "launches", "waits"),
    [("plain", [4], 7, 1), ("plain", [70, 3, 2], 22, 1), ("node time", [4, 4], 14, 1), ("plain", [-1, 2], 14, 3)],
)
def test_launches_and_waits(mode, fanouts, launches, waits, device, kernels):
    job = Job(mode)
    graph, seeds = job.graph.to(device), job.seeds.to(device)
    for _ in range(3):
        with kernels() as launched, HostReads() as reads:
            tk.sample_neighbors(graph, seeds, fanouts, random_seed=0)
        assert (len(launched), reads.count) == (launches, waits)


def test_batches_with_other_random_seeds_are_replayed(monkeypatch):
    job = Job("plain")
    with execute():
        for random_seed in (0, 1):
            job.run([3, 2], random_seed)
        monkeypatch.setattr(ops.sample_neighbors, "launcher", None)
        assert job.run([3, 2], 2) == job.expected([3, 2], 2)


def work_of(nodes, degree, fanouts):
    """The launches for 64 seeds, in a graph in which the first 2,048 nodes have `degree` edges and the rest none."""
    generator = torch.Generator().manual_seed(0)
    colptr = torch.arange(nodes + 1).clamp(max=2048) * degree
    graph = tk.Graph.from_csc(colptr, torch.randint(2048, (2048 * degree,), dtype=torch.int32, generator=generator))
    with execute(races=False) as run:
        sample = tk.sample_neighbors(graph, torch.arange(64), fanouts, random_seed=0)
    return run.launches, sample


def instructions_an_edge(*args):
    launches, sample = work_of(*args)
    return sum(launch.counts.instructions for launch in launches) / len(sample.edges)


def test_work_follows_neither_the_degree_nor_the_size_of_the_graph():
    usual = instructions_an_edge(4096, 20, [8, 4])
    assert instructions_an_edge(4096, 2000, [8, 4]) < 1.2 * usual
    assert instructions_an_edge(2**21, 20, [8, 4]) < 1.2 * usual


def test_work_is_linear_in_a_large_fanout():
    assert instructions_an_edge(4096, 2000, [1900]) < 1.5 * instructions_an_edge(4096, 2000, [100])


@pytest.mark.parametrize("last", [1, -1])
def test_earlier_hops_are_not_hashed_again(last):
    """The first hop finds nearly every node, which leaves little to do for the last."""
    launches, sample = work_of(2048, 100, [100, 2, last])
    first, _, third = (launch.counts for launch in launches if launch.name == "_insert_hop_kernel")
    assert sample.edges_per_hop[2] < 2 * sample.edges_per_hop[0]
    assert third.sectors / sample.edges_per_hop[2] < 2 * first.sectors / sample.edges_per_hop[0]


def test_memory_is_bounded_by_the_graph_and_freed_when_unused(device, kernels, no_torch_route, monkeypatch):
    monkeypatch.setattr(sampling_buffers, "_WORTH_FREEING", 0)
    job = Job("plain", nodes=300, edges=2000, seeds=1)
    graph, seeds = job.graph.to(device), job.seeds.to(device)
    request = sampling._checked_request(graph, seeds, [10**6] * 6, random_seed=0)
    *_, buffers, growing = sampling_buffers.op_arguments(graph, request)
    assert growing is None
    assert max(len(buffer) for buffer in buffers if buffer is not None) <= 2 * graph.num_edges
    with kernels():
        assert job.run([10**6] * 6, device=device) == job.expected([-1] * 6)
        sample = tk.sample_neighbors(graph, torch.tensor([299] * 9, device=device), [10**6])
    assert sample.src.untyped_storage().nbytes() <= 2 * sample.src.nbytes


@pytest.mark.parametrize("backend", ["torch", "auto", "kernels"])
@pytest.mark.parametrize("fanouts", [[2, 2], [-1, -1], [70, 70]])
@pytest.mark.parametrize(
    ("name", "at", "value", "error", "message"),
    [
        ("seeds", 1, 3, IndexError, r"seeds holds the node 3, which is outside \[0, 3\)"),
        ("seeds", 0, -(2**40), IndexError, "seeds holds the node -1099511627776"),
        ("row", 0, 3, ValueError, r"row holds the node 3, which is outside \[0, 3\)"),
        ("row", 3, -1, ValueError, "row holds the node -1"),
        ("colptr", 2, 1, ValueError, "colptr must not fall, but goes from 2 to 1"),
        ("colptr", 2, 2**32 + 4, ValueError, "colptr holds 4294967300, which is outside the 5 entries of row"),
        ("colptr", 0, -1, ValueError, "colptr holds -1"),
    ],
)
def test_bad_data_is_named_and_never_followed(name, at, value, error, message, fanouts, backend, device, kernels):
    """The graph's arrays are spoilt after it has checked them, as those of a mapped file can be."""
    arrays = {"colptr": torch.tensor([0, 2, 4, 5]), "row": torch.tensor([1, 1, 2, 0, 0]).int()}
    arrays = {key: array.to(device) for key, array in (arrays | {"seeds": torch.tensor([0, 0])}).items()}
    graph = tk.Graph.from_csc(arrays["colptr"], arrays["row"])
    arrays[name][at] = value
    with contextlib.ExitStack() as stack:
        stack.enter_context(kernels() if backend == "kernels" else tk.backend(backend))
        with pytest.raises(error, match=message):
            tk.sample_neighbors(graph, arrays["seeds"], fanouts)


def test_columns_that_overlap_cannot_overfill_the_buffers():
    colptr, row = torch.tensor([0, 8, 8, 8, 8, 8]), torch.tensor([2, 2, 2, 2, 2, 2, 2, 4]).int()
    graph = tk.Graph.from_csc(colptr, row)
    colptr.copy_(torch.tensor([0, 1, 0, 8, 0, 8]))
    with execute() as run:
        assert tk.sample_neighbors(graph, torch.tensor([0]), [1, 8, 8]).edges_per_hop == [1, 8, 8]
    assert run.launches
