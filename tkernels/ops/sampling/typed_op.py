"""The typed sampler as a declared op, and the way from a request to its kernels and back.

The op writes a sample into the start of buffers that it is given, and returns the `sizes` of `typed_kernels`. It
trusts the graph, which a `TypedGraph` built, and the seeds, which `sample_typed` checked.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tkernels import bridge
from tkernels.bridge import LeftToTorch
from tkernels.core.dispatch import Routes
from tkernels.core.keys import Key, bucket
from tkernels.core.space import Config
from tkernels.ops.numbering import numbering_kernels
from tkernels.ops.random_inputs import Draw, size_in
from tkernels.ops.sampling.cpu import on_cpu
from tkernels.ops.sampling.gpu.sampling_launches import MOST_IDS
from tkernels.ops.sampling.gpu.typed_launches import TypedPlan, launch_typed
from tkernels.ops.sampling.graph import Graph, unchecked_graph
from tkernels.ops.sampling.hiding import Hidden
from tkernels.ops.sampling.reference import sampling_reference
from tkernels.ops.sampling.rules import FANOUT, FIELDS, MAX_DEGREE, SOURCE, TARGET, Found, Rules, Table, on_device
from tkernels.ops.sampling.samples import Request
from tkernels.ops.sampling.sampling_op import why_strided
from tkernels.ops.sampling.typed_graph import Relation, TypedGraph
from tkernels.shapes import TensorMeta

# With many types the worst case is far above a real sample. So a hop first gets room for so many edges at most, at
# about 90 bytes each, and a sample that does not fit is drawn again with more.
FIRST_ROOM, FIRST_ROOM_A_SEED, GROWTH = 2**20, 2**10, 4
# See `_draw_keys_kernel`.
_MOST_DEGREE = 2**33
_NO_KEY = 2**62


def _plan(request: Request, rules: Rules, seed_counts: Table, room: int) -> TypedPlan:
    widths, items, edges = seed_counts.astype(np.float64), [], []
    for table in rules.table:
        fanout, degree = table[:, FANOUT], table[:, MAX_DEGREE]
        drawn = fanout * (degree > 0) if request.replace else np.minimum(fanout, degree)
        width = widths[table[:, TARGET]] * (fanout != 0)
        of_rules = width * np.where(fanout < 0, degree, drawn)
        items.append(int(min(max(width.sum(), 1), room)))
        edges.append(int(min(max(of_rules.sum(), 1), room)))
        reached = np.bincount(table[:, SOURCE], of_rules, len(widths))
        widths = np.minimum(reached, room if request.disjoint else np.diff(rules.first_nodes))
    flags = request.replace, request.disjoint, request.latest
    tree_stride = request.hidden.tree_stride if request.hidden else 0
    return TypedPlan(int(rules.first_nodes[-1]), tuple(items), tuple(edges), *flags, tree_stride)


def _padded(hidden: Hidden | None) -> tuple[Tensor | None, Tensor | None]:
    """To a power of two, so that batches share a signature and replay the same launches."""
    if hidden is None:
        return None, None
    spare = (1 << len(hidden.keys).bit_length()) - len(hidden.keys)
    keys, ranks_after = (pad(each, (0, spare), value=_NO_KEY) for each in (hidden.keys, hidden.ranks_after()))
    return keys, ranks_after


def _arguments(request: Request, graph: Graph, rules: Rules, plan: TypedPlan) -> tuple[Any, ...]:
    edges = sum(plan.edges)
    nodes = request.seeds.shape[0] + (edges if plan.disjoint else min(edges, plan.num_nodes))
    lengths = nodes, edges, edges, edges, nodes if plan.disjoint else None
    buffers = [length and request.seeds.new_empty(length) for length in lengths]
    # One copy. In a tensor, the seed is no part of the call's signature, so that every batch replays the same launches.
    parts = [np.array([request.random_seed]), rules.first_nodes, *rules.table.reshape(-1, FIELDS).T]
    random_seed, *vectors = on_device(np.concatenate(parts), graph.device).split([len(part) for part in parts])
    columns = graph.colptr, graph.row, graph.edge_ids, graph.edge_time, *_padded(request.hidden)
    return columns, request.seeds, request.seed_time, random_seed, vectors, plan, buffers


def _on_kernels(request: Request, graph: Graph, rules: Rules, seed_counts: Table) -> Found:
    (hops, edge_types, _), seeds = rules.table.shape, request.seeds.shape[0]
    if graph.edge_weight is not None:
        raise LeftToTorch("weighted sampling has no kernel")
    if not (hops and seeds and graph.num_edges):
        raise LeftToTorch("the sample has no edges")
    room, most_room = max(FIRST_ROOM, FIRST_ROOM_A_SEED * seeds), (MOST_IDS - seeds) // hops
    while most_room > 0 and graph.max_degree <= _MOST_DEGREE:
        args = _arguments(request, graph, rules, _plan(request, rules, seed_counts, min(room, most_room)))
        failed, *sizes = sample_typed_op.serve(*args).tolist()
        if not failed:
            node_counts, edge_counts = np.split(np.array(sizes, np.int64), [len(sizes) - hops * edge_types])
            nodes, edges = int(node_counts.sum()), int(edge_counts.sum())
            pairs = zip(args[-1], (nodes, edges, edges, edges, nodes), strict=True)
            tensors: list[Any] = [None if buffer is None else buffer[:length] for buffer, length in pairs]
            return Found._make([*tensors, node_counts.reshape(hops + 1, -1), edge_counts.reshape(hops, -1)])
        if room >= most_room:
            break
        del args  # Before the larger buffers are allocated.
        room *= GROWTH
    raise LeftToTorch("the sample is too large for the kernels")


# Of a request. Only the kernels need the op's padded buffers, and the counts of seeds by type that they follow from.
routes = Routes(
    name="sample_typed",
    reference=lambda request, graph, rules, _: sampling_reference.sample_by(rules, graph, request),
    cpu=lambda request, graph, rules, _: on_cpu.sample_by(rules, graph, request),
    kernels=_on_kernels,
)


def _found_by(
    route: Callable[..., Found], graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, rules: Any, plan: Any
) -> Found:
    colptr, row, edge_ids, edge_time, keys, _ = graph
    hidden = None if keys is None else Hidden(keys[keys != _NO_KEY], plan.tree_stride)
    whole = unchecked_graph(colptr, row, plan.num_nodes, 0, edge_ids=edge_ids, edge_time=edge_time)
    request = Request(seeds, (), int(random_seed), plan.replace, plan.disjoint, seed_time, plan.latest, hidden)
    first_nodes, table = (np.array(each.tolist(), np.int64) for each in (rules[0], torch.stack(rules[1:], 1)))
    seed_counts = np.histogram(seeds.tolist(), first_nodes - 0.5)[0]
    return route(request, whole, Rules(first_nodes, table.reshape(len(plan.edges), -1, FIELDS)), seed_counts)


def written_by(route: Callable[..., Found], *args: Any) -> Tensor:
    """What the op gives and writes, from a function with the arguments of `routes`."""
    found = _found_by(route, *args[:-1])
    for buffer, result in zip(args[-1], found[:5], strict=True):
        if result is not None:
            buffer[: len(result)] = result
    return found.nodes.new_tensor([0, *found.node_counts.flat, *found.edge_counts.flat])


def _meta(graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, rules: Any, plan: Any, _: Any) -> TensorMeta:
    return TensorMeta((1 + (len(plan.edges) + 1) * (rules[0].shape[0] - 1) + rules[1].shape[0],), torch.int64)


def _key(graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, rules: Any, plan: Any, _: Any) -> Key:
    layout = "timed trees" if seed_time is not None else "trees" if plan.disjoint else "shared"
    return {"layout": layout, "edges": bucket(sum(plan.edges))}


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Any, ...]:
    """Three node types, with an edge type that has hubs each way between any two. Its shapes follow from the key."""
    draw, size, is_timed = Draw(device, seed), max(size_in(key, "edges"), 2), key["layout"] == "timed trees"
    fanouts, edges_a_seed = ((2, 4), 36) if size >= 36 else ((1,), 2)
    seeds = size // edges_a_seed
    nodes, relations = 6 * seeds + 8, {}
    for source, target in ("ab", "ba", "bc", "cb", "ca", "ac"):
        targets = torch.cat([draw.indices((4 * nodes,), nodes), draw.skewed_indices(4 * nodes, nodes)])
        time = draw.indices(targets.shape, 1000) if is_timed else None
        graph = Graph(torch.stack([draw.indices(targets.shape, nodes), targets]), nodes, edge_time=time)
        relations[source + target] = Relation(source, target, graph)
    typed = TypedGraph(dict.fromkeys("abc", nodes), relations)
    rules = typed.rules(dict.fromkeys(relations, fanouts), len(fanouts))
    seed_time = draw.indices((seeds,), 1000) + 300 if is_timed else None
    request = Request(draw.indices((seeds,), nodes), (), seed, False, key["layout"] != "shared", seed_time, False)
    plan = _plan(request, rules, np.array([seeds, 0, 0]), size)
    return _arguments(request, typed.graph, rules, plan._replace(edges=(*plan.edges[:-1], size - sum(plan.edges[:-1]))))


def _bytes_moved(*args: Any) -> int:
    """A capacity can be many times the sample, so this draws the sample. Only tools ask."""
    (colptr, row, edge_ids, *_), seeds, _, _, rules, plan, _ = args
    found = _found_by(lambda *given: routes.without_kernels(given), *args[:-1])
    targets = np.array(rules[1 + TARGET].tolist()).reshape(len(plan.edges), -1)
    items = int(np.take_along_axis(found.node_counts[:-1], targets, 1).sum())
    read = seeds.nbytes + 2 * colptr.itemsize * items + (row.itemsize + edge_ids.itemsize) * len(found.edges)
    return int(read + sum(result.nbytes for result in found[:5] if result is not None))


def _launch(
    config: Config,
    out: Tensor,
    graph: Sequence[Any],
    seeds: Tensor,
    seed_time: Tensor | None,
    random_seed: Tensor,
    rules: Sequence[Tensor],
    plan: TypedPlan,
    buffers: Sequence[Tensor | None],
) -> None:
    launch_typed(config, out, graph, seeds, seed_time, random_seed, rules, plan, buffers)


sample_typed_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="sample_typed",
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
        examples=[{"layout": "timed trees", "edges": 2**17}],
    ),
)
