"""Neighbour sampling over several node and edge types, for `tkernels.pyg`.

`sample_typed` joins the seeds of all types into one `Request`, hands that to `typed_routing`, and splits the result by
type again. With one node type and one edge type, it gives the same sample as `sample_neighbors`.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tkernels.cpu.loading import loops
from tkernels.ops.sampling import routing, typed_op, typed_routing
from tkernels.ops.sampling.graph import Graph, unchecked_graph
from tkernels.ops.sampling.grouping import grouped_by_type
from tkernels.ops.sampling.hiding import Hidden
from tkernels.ops.sampling.indexing.checks import require_inside
from tkernels.ops.sampling.rules import FANOUT, IS_TIMED, IS_WEIGHTED, FlatSample, Int64Array, Rules, on_device
from tkernels.ops.sampling.sample_neighbors import draw_random_seed
from tkernels.ops.sampling.samples import Request
from tkernels.ops.sampling.typed_graph import TypedGraph
from tkernels.shapes.sampling import EVERY_EDGE, check_seeds


class TypedSample(NamedTuple):
    """The fields of `Sample`, as dicts by node type or by edge type. The nodes of each type are numbered from 0."""

    nodes: dict[str, Tensor]
    src: dict[Hashable, Tensor]
    dst: dict[Hashable, Tensor]
    edges: dict[Hashable, Tensor]
    nodes_per_hop: dict[str, list[int]]
    edges_per_hop: dict[Hashable, list[int]]
    tree: dict[str, Tensor] | None


def sample_typed(
    typed: TypedGraph,
    rules: Rules,
    seeds: Mapping[str, Tensor],
    *,
    random_seed: int | None = None,
    replace: bool = False,
    disjoint: bool = False,
    seed_time: Mapping[str, Tensor] | None = None,
    temporal_strategy: str = "uniform",
    induced: bool = False,
    hidden: Hidden | None = None,
) -> TypedSample:
    """`sample_neighbors` for typed nodes and edges.

    Within a hop, new nodes are numbered in the order in which the edge types were given. The trees of all seed types
    share one numbering, in the order of `seeds`. An edge type with no times is sampled uniformly, whatever
    `temporal_strategy` says.

    Args:
        rules: The fanouts, as `typed.rules` returns them.
        seeds: Node ids by type. They are best given on the host, where checking them does not wait for a device.
        induced: Return every edge among the sampled nodes, as one hop. The sample must not be disjoint.
        hidden: Edges to leave out of the graph. It numbers the trees in the order of `typed.node_types`.
    """
    check_typed_seeds(typed, seeds, seed_time)
    # Hidden edges send even a plain graph to the typed kernels, which take no times of nodes.
    graph = typed.graph if hidden is None else typed.with_edge_times
    disjoint = disjoint or seed_time is not None

    # Move the seeds into the shared numbering, in the order of their types.
    first_nodes = typed.first_nodes.tolist()
    seed_types = sorted(seeds, key=typed.node_types.__getitem__)
    seed_counts = np.zeros(len(typed.node_types), np.int64)
    shared_ids = []
    for kind in seed_types:
        number = typed.node_types[kind]
        ids = seeds[kind]
        shared_ids.append(ids.long() + first_nodes[number] if first_nodes[number] else ids)
        seed_counts[number] = ids.shape[0]

    # The samplers pack a tree and a node into one int64.
    num_seeds = sum(map(len, shared_ids))
    if disjoint and num_seeds.bit_length() + first_nodes[-1].bit_length() > 63:
        raise ValueError(f"{num_seeds} disjoint seeds are too many for {first_nodes[-1]} nodes in all")

    times = None
    if seed_time and graph.has_times:
        times = _joined([seed_time[kind] for kind in seed_types], graph.device)
    request = Request(
        _joined(shared_ids, graph.device),
        fanouts=(),
        random_seed=draw_random_seed() if random_seed is None else random_seed,
        replace=bool(replace),
        disjoint=bool(disjoint),
        seed_time=times,
        latest=temporal_strategy == "last" and times is not None,
        hidden=hidden,
    )

    sample = find_sample(request, graph, rules, seed_counts)
    if induced:
        sample = _induced_subgraph(sample, typed, graph, hidden)
    if sample.tree is not None and seed_types != list(seeds):
        sample = sample._replace(tree=_trees_in_given_order(sample.tree, seeds, seed_types))
    return _split_by_type(sample, typed)


def check_typed_seeds(typed: TypedGraph, seeds: Mapping[str, Tensor], seed_time: Mapping[str, Tensor] | None) -> None:
    """Raise unless each seed is a node of a known type. The typed kernels rely on this check."""
    for kind, ids in seeds.items():
        number = typed.node_types.get(kind)
        if number is None:
            raise ValueError(f"the seeds' type {kind!r} is none of the node types {list(typed.node_types)}")
        check_seeds(ids, None if seed_time is None else seed_time[kind])
        name = "seeds" if typed.is_plain else f"the seeds of type {kind!r}"
        num_nodes = int(typed.first_nodes[number + 1] - typed.first_nodes[number])
        require_inside(name, ids, num_nodes, IndexError)


def load_loops(typed: TypedGraph) -> None:
    """Load every CPU loop that sampling this graph can need, so that processes which are forked later share them."""
    loops("sampling.cpu", "sampling")
    if typed.graph.edge_weight is not None:
        loops("sampling.cpu", "weighted")
    if not typed.is_plain:
        loops("sampling.cpu", "grouping")


def find_sample(request: Request, graph: Graph, rules: Rules, seed_counts: Int64Array) -> FlatSample:
    """Draw a sample with the typed sampler, or with the plain one if that is enough.

    The seeds must be valid ids of the shared numbering, in the order of their types.
    """
    node_types, edge_types = len(seed_counts), rules.table.shape[1]
    if node_types != 1 or edge_types != 1 or request.hidden is not None:
        flat: FlatSample = typed_routing.routes.dispatch((request, graph, rules, seed_counts))
        return flat

    fanouts = tuple(rules.table[:, 0, FANOUT].tolist())
    sample = routing.routes.dispatch((request._replace(fanouts=fanouts), graph))
    node_counts = np.array(sample.nodes_per_hop, np.int64)[:, None]
    edge_counts = np.array(sample.edges_per_hop, np.int64)[:, None]
    return FlatSample(sample.nodes, sample.src, sample.dst, sample.edges, sample.tree, node_counts, edge_counts)


def _joined(vectors: list[Tensor], device: torch.device) -> Tensor:
    """The vectors end to end, as one contiguous int64 vector on `device`."""
    joined = vectors[0].contiguous() if len(vectors) == 1 else torch.cat(vectors)
    return joined.to(device, torch.int64)


def _induced_subgraph(sample: FlatSample, typed: TypedGraph, graph: Graph, hidden: Hidden | None) -> FlatSample:
    """The sample's nodes, with every edge among them, even one of weight 0. The cost is the sum of their degrees."""
    rules = typed.rules(dict.fromkeys(typed.edge_types, (EVERY_EDGE,)), hops=1)
    rules.table[..., [IS_TIMED, IS_WEIGHTED]] = 0
    bare_graph = unchecked_graph(graph.colptr, graph.row, graph.num_sources, graph.max_degree, edge_ids=graph.edge_ids)

    # Take one hop, with every edge, from all the nodes. As seeds, they must be in the order of their types.
    node_types = torch.bucketize(sample.nodes, on_device(rules.first_nodes, graph.device), right=True)
    nodes = sample.nodes[node_types.argsort(stable=True)]
    node_counts = sample.node_counts.sum(0)
    hop = find_sample(Request(nodes, fanouts=(), random_seed=0, hidden=hidden), bare_graph, rules, node_counts)

    # Keep the edges whose source is one of those seeds, and count them by type.
    kept = (hop.src < len(nodes)).nonzero()[:, 0]
    ends_of_types = torch.searchsorted(kept, on_device(hop.edge_counts.cumsum(), graph.device)).tolist()
    return FlatSample(
        nodes=nodes,
        src=hop.src[kept],
        dst=hop.dst[kept],
        edges=hop.edges[kept],
        tree=None,
        node_counts=node_counts[None],
        edge_counts=np.diff([[0, *ends_of_types]]).astype(np.int64),
    )


def _trees_in_given_order(tree: Tensor, seeds: Mapping[str, Tensor], sorted_types: list[str]) -> Tensor:
    """The sampler numbers the trees in the order of `sorted_types`. Number them in the order of `seeds` instead."""
    counts = [len(ids) for ids in seeds.values()]
    numbers = torch.arange(sum(counts), device="cpu").split(counts)
    numbers_by_type = dict(zip(seeds, numbers, strict=True))
    new_numbers = _joined([numbers_by_type[kind] for kind in sorted_types], tree.device)
    return new_numbers[tree]


def _split_by_type(sample: FlatSample, typed: TypedGraph) -> TypedSample:
    if typed.is_plain:
        nodes, src, dst, edges, tree = [(tensor,) for tensor in sample.tensors()]
    else:
        nodes, src, dst, edges, tree = grouped_by_type(sample, typed.first_nodes)  # type: ignore[assignment]
    return TypedSample(
        nodes=_by_name(nodes, typed.node_types),
        src=_by_name(src, typed.edge_types),
        dst=_by_name(dst, typed.edge_types),
        edges=_by_name(edges, typed.edge_types),
        nodes_per_hop=_by_name(sample.node_counts.T.tolist(), typed.node_types),
        edges_per_hop=_by_name(sample.edge_counts.T.tolist(), typed.edge_types),
        tree=None if sample.tree is None else _by_name(tree, typed.node_types),
    )


def _by_name(values: Sequence[Any], numbers: Mapping[Any, int]) -> dict[Any, Any]:
    return {name: values[number] for name, number in numbers.items()}


typed_op.sample_typed_op.serves(find_sample, checked_as=typed_op.emulate_op)
