"""The sampler as a declared op, and the way from a request to its kernels and back.

The op writes a sample into the start of buffers that it is given, and returns the `totals` of `picking_kernels`. Bad
input only sets the flag in them; the reference then raises the error that names it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge
from tkernels.bridge import LeftToTorch
from tkernels.core.arguments import are_plain_on_cpu, tensors_in
from tkernels.core.dispatch import Routes
from tkernels.core.keys import Key, bucket
from tkernels.core.private.torch_internals import is_traced
from tkernels.core.space import Config
from tkernels.ops.numbering import numbering_kernels
from tkernels.ops.random_inputs import Draw, size_in
from tkernels.ops.sampling.cpu import on_cpu
from tkernels.ops.sampling.gpu.sampling_launches import (
    MOST_IDS,
    Buffers,
    Call,
    Columns,
    Growing,
    Plan,
    buffer_lengths,
    launch_sampling,
    most_new_nodes,
)
from tkernels.ops.sampling.graph import Graph, unchecked_graph
from tkernels.ops.sampling.reference import sampling_reference
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.shapes import TensorMeta
from tkernels.shapes.sampling import EVERY_EDGE

# Past this many edges of capacity, at about 50 bytes each, a wait for each hop's size is the smaller cost.
MOST_PADDED_EDGES = 2**26
# A result that leaves this many entries of its buffer unused, and at least half, is copied so that the buffer is freed.
_WORTH_FREEING = 2**20

SingleHop = tuple[int, int] | None


def _capacities(graph: Graph, request: Request, degree: int) -> list[int]:
    """The most edges of each hop, if no node has more than `degree`. It stops before a hop that can have none."""
    width = seeds = request.seeds.shape[0]
    capacities: list[int] = []
    for fanout in request.fanouts:
        repeats = request.replace and fanout != EVERY_EDGE
        edges = width * (degree if fanout == EVERY_EDGE else fanout if repeats and degree else min(fanout, degree))
        if capacities and not repeats:  # Only a seed can be expanded twice in one tree.
            edges = min(edges, graph.num_edges * (seeds if request.disjoint else 1))
        if edges == 0:
            break
        capacities.append(min(edges, MOST_IDS))
        width = most_new_nodes(capacities[-1], seeds, graph.num_nodes, request.disjoint)
    return capacities


def arguments_for(graph: Graph, request: Request, single_hop: SingleHop = None) -> tuple[Any, ...] | None:
    """The op's arguments, or None for a call that can have no edge or that has too many seeds."""
    seeds, capacities = request.seeds.shape[0], _capacities(graph, request, graph.max_degree)
    if not capacities or seeds >= MOST_IDS - MOST_PADDED_EDGES:
        return None
    fanouts, edges = request.fanouts[: len(capacities)], sum(capacities)
    if not (request.replace or request.disjoint):
        edges = min(edges, capacities[0] + graph.num_edges)
    if grows := EVERY_EDGE in fanouts or edges > MOST_PADDED_EDGES:
        capacities = _capacities(graph, request, -(-graph.num_edges // graph.num_nodes))
    plan = Plan(fanouts, tuple(capacities), request.replace, request.disjoint, request.latest, single_hop)
    device = request.seeds.device
    lengths = (None,) * len(Buffers._fields) if grows else buffer_lengths(edges, seeds, graph.num_nodes, plan)
    buffers = [length and torch.empty(size=(length,), dtype=torch.int64, device=device) for length in lengths]
    columns = Columns(graph.colptr, graph.row, graph.edge_ids, graph.edge_time, graph.node_time, graph.num_sources)
    # In a tensor, the seed is no part of the call's signature, so that every batch replays the same launches.
    random_seed = torch.full((), request.random_seed, dtype=torch.int64, device=device)
    return columns, request.seeds, request.seed_time, random_seed, plan, buffers, Growing() if grows else None


def _cut(buffer: Tensor, length: int) -> Tensor:
    return buffer[:length].clone() if buffer.shape[0] - length > max(length, _WORTH_FREEING) else buffer[:length]


def result_of(args: Sequence[Any], totals: Tensor, hops: int) -> Sample | Hop | None:
    """What the op left in its buffers, after the call's one wait for the device. None if the kernels gave up."""
    *_, plan, buffers, growing = args
    failed, *sizes = totals.tolist()
    if failed:
        return None
    nodes, tree, src, dst, edges = buffers if growing is None else growing.buffers
    if plan.single_hop is not None:
        return Hop(nodes, _cut(src, sizes[-1]), _cut(edges, sizes[-1]))
    empty_hops = [0] * (hops - len(plan.fanouts))
    per_hop = [[after - before for before, after in pairwise(sizes[kind::2])] + empty_hops for kind in (0, 1)]
    src, dst, edges = (_cut(buffer, sizes[-2]) for buffer in (src, dst, edges))
    trees = None if tree is None else _cut(tree, sizes[-1])
    return Sample(_cut(nodes, sizes[-1]), src, dst, edges, per_hop[0], per_hop[1], trees)


def _meta(graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, plan: Any, *_: object) -> TensorMeta:
    """`arguments_for` is the only caller, and has made every check."""
    return TensorMeta((4 + 2 * len(plan.fanouts) - (plan.single_hop is not None),), torch.int64)


def why_strided(*args: Any) -> str | None:
    return None if all(tensor.is_contiguous() for tensor in tensors_in(args)) else "a tensor is not contiguous"


def _by(module: ModuleType, request: Request, graph: Graph, single_hop: SingleHop) -> Any:
    return module.sample(graph, request) if single_hop is None else module.sample_hop(graph, request, *single_hop)


def _on_cpu(request: Request, graph: Graph, single_hop: SingleHop) -> Any:
    """The loops give the reference's bits. On bad input they give None, and the reference names the cause."""
    is_plain = are_plain_on_cpu([graph.row, graph.colptr]) and not is_traced()
    return _by(on_cpu, request, graph, single_hop) if is_plain else None


def _on_kernels(request: Request, graph: Graph, single_hop: SingleHop) -> Any:
    if graph.edge_weight is not None:
        raise LeftToTorch("weighted sampling has no kernel")
    if (args := arguments_for(graph, request, single_hop)) is None:
        raise LeftToTorch("the sample has no edges, or too many seeds")
    # The reference names what is wrong. If the sample was only too large for the kernels, it has the answer.
    return result_of(args, sample_op.serve(*args), len(request.fanouts)) or routes.run_reference(
        request, graph, single_hop
    )


# Of a request. Only the kernels need the op's padded buffers.
routes = Routes(name="sample_neighbors", reference=partial(_by, sampling_reference), cpu=_on_cpu, kernels=_on_kernels)


def _sampled_by(
    route: Callable[..., Any], graph: Any, seeds: Tensor, seed_time: Tensor | None, random_seed: Tensor, plan: Plan
) -> tuple[Buffers, list[int]]:
    """The results of one of `routes`, and the running totals of edges and nodes in turn."""
    whole = unchecked_graph(**Columns(*graph)._asdict(), max_degree=len(graph[1]))
    request = Request(seeds, tuple(plan.fanouts), int(random_seed), plan.replace, plan.disjoint, seed_time, plan.latest)
    if plan.single_hop is not None:
        hop = route(request, whole, plan.single_hop)
        return Buffers(hop.counts, None, hop.neighbors, None, hop.edges), [0, len(seeds), len(hop.edges)]
    sample = route(request, whole, None)
    pairs = zip(accumulate([0, *sample.edges_per_hop]), accumulate(sample.nodes_per_hop), strict=True)
    return Buffers(sample.nodes, sample.tree, sample.src, sample.dst, sample.edges), [*chain(*pairs)]


def written_by(
    route: Callable[..., Any],
    graph: Any,
    seeds: Tensor,
    seed_time: Any,
    random_seed: Tensor,
    plan: Plan,
    buffers: Any,
    growing: Growing | None,
) -> Tensor:
    """What the op gives and writes, from a function of a request."""
    results, sizes = _sampled_by(route, graph, seeds, seed_time, random_seed, plan)
    if growing is not None:
        growing.buffers = results
    for buffer, result in zip(buffers, results, strict=True):
        if buffer is not None:
            buffer[: len(result)] = result
    return seeds.new_tensor([0, 0, *sizes])


def _key(graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, plan: Plan, *_: object) -> Key:
    """`fanout` is that of the last hop, which has most of the work."""
    columns, fanout, edges = Columns(*graph), plan.fanouts[-1], sum(plan.capacities)
    if fanout == EVERY_EDGE:
        fanout = -(-columns.row.shape[0] // (columns.colptr.shape[0] - 1))
    return {
        "layout": "one hop" if plan.single_hop is not None else "trees" if plan.disjoint else "shared",
        "times": "none" if seed_time is None else "edge" if columns.node_time is None else "node",
        "edges": bucket(edges),
        "fanout": bucket(min(fanout, edges)),
    }


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Any, ...]:
    """Two hops in a graph with hubs and a mean degree of twice the fanout. Its shapes follow from the key alone."""
    draw, is_single = Draw(device, seed), key["layout"] == "one hop"
    fanout = max(size_in(key, "fanout"), 1)
    fanouts = (fanout,) if is_single else (min(fanout, 3), fanout)
    count = max(size_in(key, "edges") // (fanout if is_single else fanouts[0] * (fanout + 1)), 1)
    nodes = 6 * count + 8
    targets = torch.cat([draw.indices((nodes * fanout,), nodes), draw.skewed_indices(nodes * fanout, nodes)])
    sizes = {"edge": len(targets), "node": nodes}
    times = {f"{kind}_time": draw.indices((size,), 1000) for kind, size in sizes.items() if kind == key["times"]}
    graph = Graph(torch.stack([draw.indices(targets.shape, nodes), targets]), nodes, **times)._plain
    graph.max_degree = graph.num_edges  # Or the capacities would depend on the seed.
    seed_time = draw.indices((count,), 1000) + 300 if times else None
    request = Request(draw.indices((count,), nodes), fanouts, seed, False, key["layout"] == "trees", seed_time, False)
    args = arguments_for(graph, request, (0, 0) if is_single else None)
    assert args is not None
    return args


def _bytes_moved(graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, plan: Plan, *_: object) -> int:
    """A capacity can be many times the sample, so this draws the sample. Only tools ask."""
    results, sizes = _sampled_by(lambda *args: routes.without_kernels(args), graph, seeds, seed_time, random_seed, plan)
    columns, expanded = Columns(*graph), sizes[2 * len(plan.fanouts) - 1]
    each_edge = columns.row.itemsize + (0 if columns.edge_ids is None else columns.edge_ids.itemsize)
    read = seeds.nbytes + 2 * columns.colptr.itemsize * expanded + each_edge * len(results.edges)
    return read + sum(result.nbytes for result in results if result is not None)


def _launch(
    config: Config,
    out: Tensor,
    graph: Sequence[Any],
    seeds: Tensor,
    seed_time: Tensor | None,
    random_seed: Tensor,
    plan: Plan,
    buffers: Sequence[Tensor | None],
    growing: Growing | None,
) -> None:
    grows = growing is not None
    call = Call(config, out, Columns(*graph), seeds, seed_time, random_seed, plan, Buffers(*buffers), grows)
    launch_sampling(call)
    if growing is not None:
        growing.buffers = call.buffers


sample_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="sample_neighbors",
        fusable=True,
        meta=_meta,
        unsupported=why_strided,
        reference=partial(written_by, routes.reference),
        mutates=["buffers"],
        space=numbering_kernels.SPACE,
        default=numbering_kernels.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        examples=[
            {"layout": "shared", "times": "none", "edges": 2**20, "fanout": 8},
            {"layout": "trees", "times": "edge", "edges": 2**17, "fanout": 128},
        ],
    ),
)
