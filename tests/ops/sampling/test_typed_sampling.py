"""The typed sampler against its definition, on every route. It needs no PyG."""

import random
import sys

import plain_sampler
import pytest
import torch
from test_sampling_kernels import HostReads

import tkernels as tk
from tkernels import ops
from tkernels.core.arguments import tensors_in
from tkernels.core.context import context_with
from tkernels.ops.sampling import typed_routing
from tkernels.ops.sampling.reference import sampling_reference
from tkernels.ops.sampling.sample_typed import sample_typed
from tkernels.ops.sampling.typed_graph import Relation, TypedGraph
from tkernels.testing import execute

MODES = {
    "plain": {},
    "replace": {"replace": True},
    "disjoint": {"disjoint": True},
    "times": {"temporal_strategy": "uniform"},
    "times, last, replace": {"temporal_strategy": "last", "replace": True},
}


def random_edges(sources, targets, count, seed=0):
    ends = torch.rand(2, count, generator=torch.Generator().manual_seed(seed)) ** 2
    return (ends * torch.tensor([[sources], [targets]])).long()


class TypedJob:
    """Types with and without edges and times, each with fanouts of its own; and seeds of two types, some repeated."""

    def __init__(self, mode, seed=0, kinds=4, edge_types=7, choices=(-1, 0, 1, 3, 70), hops=2, seeds=6):
        draw, self.options = random.Random(seed), MODES[mode]
        self.sizes = {f"n{at}": draw.choice([2, 9, 40]) for at in range(kinds)}
        self.edges, self.times, self.fanouts = {}, {}, {}
        for at in range(edge_types):
            name = (draw.choice([*self.sizes]), at, draw.choice([*self.sizes]))
            count = draw.choice([0, 12, 150]) if at else 150
            self.edges[name] = random_edges(self.sizes[name[0]], self.sizes[name[2]], count, seed + at)
            self.fanouts[name] = [draw.choice(choices) for _ in range(hops)]
            kind, length = draw.choice([("edge_time", count), ("node_time", self.sizes[name[0]])])
            is_timed = "times" in mode and at % 3 < 2
            self.times[name] = {kind: random_edges(20, 1, length, at)[0]} if is_timed else {}
        kinds = dict.fromkeys([draw.choice([*self.sizes]), next(iter(self.edges))[2]])
        self.seeds = {kind: random_edges(self.sizes[kind], 1, seeds, seed)[0] for kind in kinds}
        self.seed_time = {kind: torch.arange(seeds) * 3 % 20 for kind in kinds} if "times" in mode else None
        self.hops = hops

    def graph(self, device="cpu", weights=()):
        relations = {}
        for name, edges in self.edges.items():
            extras = self.times[name] | ({"edge_weight": weights[name]} if name in weights else {})
            graph = tk.Graph(edges, (self.sizes[name[0]], self.sizes[name[2]]), **extras)
            relations[name] = Relation(name[0], name[2], graph.to(device))
        return TypedGraph(self.sizes, relations)

    def sample(self, graph, random_seed=7, **options):
        rules, options = graph.rules(self.fanouts, self.hops), self.options | options
        return sample_typed(graph, rules, self.seeds, random_seed=random_seed, seed_time=self.seed_time, **options)

    def run(self, *args, **options):
        sample = self.sample(*args, **options)
        return [field and dict(zip(field, plain_sampler.as_lists(field.values()), strict=True)) for field in sample]

    def window(self, name, node, limit, fanout):
        (source, target), times = self.edges[name].tolist(), self.times[name]
        window = [edge for edge, end in enumerate(target) if end == node]
        if times:
            time = (times["edge_time"] if "edge_time" in times else times["node_time"][source]).tolist()
            window = sorted([edge for edge in window if time[edge] <= limit], key=time.__getitem__)
            if self.options["temporal_strategy"] == "last" and fanout >= 0:
                window = window[max(len(window) - fanout, 0) :]
        return [(edge, source[edge]) for edge in window]

    def expected(self, random_seed=7):
        """One node and one edge type at a time."""
        disjoint, found, limits = "disjoint" in self.options or self.seed_time, {kind: [] for kind in self.sizes}, []
        for kind, ids in self.seeds.items():
            found[kind] = [(len(limits) + at if disjoint else 0, node) for at, node in enumerate(ids.tolist())]
            limits += (self.seed_time or self.seeds)[kind].tolist()
        nodes_per_hop = {kind: [len(nodes)] for kind, nodes in found.items()}
        src, dst, ids, edges_per_hop = ({name: [] for name in self.edges} for _ in range(4))
        for hop in range(self.hops):
            for at, name in enumerate(self.edges):
                sources, counts, fanout = found[name[0]], nodes_per_hop[name[2]], self.fanouts[name][hop]
                for position in range(sum(counts[:-1]), sum(counts)):
                    tree, node = found[name[2]][position]
                    window, stream = self.window(name, node, limits[tree], fanout), hop * len(self.edges) + at
                    draws = random_seed, stream, position, len(window), fanout, self.options.get("replace")
                    for edge, source in map(window.__getitem__, plain_sampler.offsets(*draws)):
                        sources += [] if (tree, source) in sources else [(tree, source)]
                        src[name].append(sources.index((tree, source)))
                        dst[name].append(position)
                        ids[name].append(edge)
                edges_per_hop[name].append(len(ids[name]) - sum(edges_per_hop[name]))
            for kind, counts in nodes_per_hop.items():
                counts.append(len(found[kind]) - sum(counts))
        trees, nodes = ({kind: [each[part] for each in found[kind]] for kind in found} for part in (0, 1))
        return [nodes, src, dst, ids, nodes_per_hop, edges_per_hop, trees if disjoint else None]


@pytest.fixture
def no_reference(monkeypatch):
    """It takes over a call that another route gives up on, which would hide their fault."""
    monkeypatch.setattr(sampling_reference, "_expand", None)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_loops_and_the_reference_follow_the_definition(mode, backend, request):
    if backend == "auto":
        request.getfixturevalue("no_reference")
    for seed in range(8):
        job = TypedJob(mode, seed, kinds=1 + seed % 5, edge_types=1 + seed, hops=(seed + 2) % 4, seeds=3)
        with tk.backend(backend):
            assert job.run(job.graph()) == job.expected()


@pytest.mark.parametrize("mode", ["plain", *[pytest.param(each, marks=pytest.mark.ecosystem) for each in [*MODES][3:]]])
def test_the_kernels_follow_the_definition(mode, device, kernels, no_reference):
    for seed in range(3):
        job = TypedJob(mode, seed)
        graph = job.graph(device)
        with kernels(seed):
            for random_seed in (-1, 2**62, 5):  # Launched, recorded, then replayed.
                assert job.run(graph, random_seed) == job.expected(random_seed)


@pytest.mark.ecosystem
@pytest.mark.parametrize("mode", MODES)
def test_the_kernels_give_the_loops_sample_for_many_types_and_any_config(mode, device, kernels, no_reference):
    job = TypedJob(mode, kinds=70, edge_types=200, choices=(0, 1, 2, 5), hops=3, seeds=150)
    expected, config = job.run(job.graph()), random.Random(mode).choice(list(ops.sample_typed.space))
    first, _, last = map(sum, zip(*expected[5].values(), strict=True))
    assert first + last > max(first, 300)
    with kernels(), context_with(choose_config=lambda op, key: config):
        assert job.run(job.graph(device)) == expected


def test_a_sample_that_does_not_fit_is_drawn_again(monkeypatch, device, kernels, no_reference):
    monkeypatch.setattr(typed_routing, "FIRST_ROOM", 2)
    monkeypatch.setattr(typed_routing, "FIRST_ROOM_PER_SEED", 0)
    job = TypedJob("plain", choices=(-1,))
    with kernels() as launched:
        assert job.run(job.graph(device)) == job.expected()
    assert launched.count("_tally_kernel") > 2


def test_launches_and_waits_do_not_grow_with_the_types(device, kernels):
    counts = []
    for kinds in (2, 30):
        job = TypedJob("plain", kinds=kinds, edge_types=3 * kinds, choices=(2,))
        job.seeds, graph = dict(list(job.seeds.items())[-1:]), job.graph(device)
        with kernels() as launched, HostReads() as reads:
            job.sample(graph)
        counts.append((len(launched), reads.count))
    assert counts == [(2 + 10 * 2, 3)] * 2  # Two of the reads check the seeds, on the host.


def test_batches_with_other_random_seeds_are_replayed(monkeypatch):
    job = TypedJob("plain")
    graph = job.graph()
    with execute():
        job.sample(graph, 0), job.sample(graph, 1)
        monkeypatch.setattr(ops.sample_typed, "launcher", None)
        assert job.run(graph, 2) == job.expected(2)


def test_calls_on_a_cpu_do_not_grow_with_the_types():
    counts = []
    for kinds in (2, 2, 30):
        job, calls = TypedJob("times", kinds=kinds, edge_types=3 * kinds, choices=(2,), hops=1), []
        job.seeds, graph = dict(list(job.seeds.items())[-1:]), job.graph()
        sys.setprofile(lambda frame, event, arg, calls=calls: calls.append(event))
        try:
            job.sample(graph)
        finally:
            sys.setprofile(None)
        counts.append(len(calls))
    assert counts[2] < counts[1] + 10


@pytest.mark.parametrize("mode", ["plain", "times, last, replace"])
def test_types_without_weights_are_sampled_as_if_none_had_any(mode):
    job = TypedJob(mode, kinds=1, edge_types=3, choices=(3,), hops=1)
    first, *others = job.edges
    weights = (torch.arange(150) % 2).double()
    graph = job.graph(weights={first: weights})
    edges = job.run(graph)[3]
    with tk.backend("torch"):
        assert job.run(graph)[3] == edges
    assert [edges[name] for name in others] == [job.expected()[3][name] for name in others] != [[], []]
    assert weights[edges[first]].min() == 1


@pytest.mark.parametrize(("kinds", "edge_types"), [(1, 1), (3, 6)])
def test_induced_edges_are_all_those_among_the_nodes(kinds, edge_types):
    job = TypedJob("plain", 1, kinds, edge_types, choices=(1,))
    graph = job.graph(weights={name: torch.arange(edges.shape[1]) % 2 for name, edges in job.edges.items()})
    nodes, src, dst, ids, *_ = job.sample(graph, induced=True)
    assert [each.tolist() for each in nodes.values()] == list(job.run(graph)[0].values())
    for name, edges in job.edges.items():
        among = torch.isin(edges[0], nodes[name[0]]) & torch.isin(edges[1], nodes[name[2]])
        assert ids[name].unique().tolist() == among.nonzero()[:, 0].tolist()
        assert torch.equal(torch.stack([nodes[name[0]][src[name]], nodes[name[2]][dst[name]]]), edges[:, ids[name]])


def test_the_index_takes_8_bytes_an_edge_and_4_a_target():
    job = TypedJob("plain")
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors_in([*vars(job.graph().graph).values()]))
    assert held == sum(8 * edges.shape[1] + 4 * job.sizes[name[2]] for name, edges in job.edges.items()) + 4


@pytest.mark.parametrize("disjoint", [False, True])
def test_a_seed_out_of_range_is_named_though_it_is_a_node_of_the_next_type(disjoint):
    graph = TypedGraph({"a": 3, "b": 9}, {"e": Relation("a", "b", tk.Graph(random_edges(3, 9, 5), (3, 9)))})
    with pytest.raises(IndexError, match="seeds of type 'a' holds the node 3"):
        sample_typed(graph, graph.rules({"e": [1]}, 1), {"a": torch.tensor([3])}, disjoint=disjoint)
