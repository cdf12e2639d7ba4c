"""Neighbour sampling over several node and edge types. With one of each, it is `sample_neighbors`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tkernels.cpu.loading import loops
from tkernels.ops.sampling import sampling_op, typed_op
from tkernels.ops.sampling.graph import Graph, require_inside, unchecked_graph
from tkernels.ops.sampling.grouping import grouped_by_type
from tkernels.ops.sampling.hiding import Hidden
from tkernels.ops.sampling.rules import FANOUT, IS_TIMED, IS_WEIGHTED, Found, Rules, Table, on_device
from tkernels.ops.sampling.sample_neighbors import draw_random_seed
from tkernels.ops.sampling.samples import Request
from tkernels.ops.sampling.typed_graph import TypedGraph
from tkernels.shapes.sampling import EVERY_EDGE, check_seeds


class TypedSample(NamedTuple):
    """The fields of `Sample`, by node type or by edge type. Each node type is numbered apart."""

    nodes: dict[str, Tensor]
    src: dict[Hashable, Tensor]
    dst: dict[Hashable, Tensor]
    edges: dict[Hashable, Tensor]
    nodes_per_hop: dict[str, list[int]]
    edges_per_hop: dict[Hashable, list[int]]
    tree: dict[str, Tensor] | None


def load_loops(typed: TypedGraph) -> None:
    """All that sampling this graph on a CPU can need, so that processes which are forked later share them."""
    needed = {"sampling": True, "weighted": typed.graph.edge_weight is not None, "grouping": not typed.is_plain}
    for name in filter(needed.get, needed):
        loops("sampling.cpu", name)


def find_sample(request: Request, graph: Graph, rules: Rules, seed_counts: Table) -> Found:
    """What `tk.pyg` calls for each batch. The seeds are valid ids of the shared numbering, in order of type."""
    if len(seed_counts) == rules.table.shape[1] == 1 and request.hidden is None:
        fanouts = tuple(rules.table[:, 0, FANOUT].tolist())
        sample = sampling_op.routes.dispatch((request._replace(fanouts=fanouts), graph, None))
        node_counts, edge_counts = (np.array(counts, np.int64)[:, None] for counts in sample[4:6])
        return Found(sample.nodes, sample.src, sample.dst, sample.edges, sample.tree, node_counts, edge_counts)
    found: Found = typed_op.routes.dispatch((request, graph, rules, seed_counts))
    return found


def _induced(found: Found, graph: Graph, rules: Rules, hidden: Hidden | None) -> Found:
    """Every edge among the nodes, even one of weight 0, as one hop from them all. It costs their degrees."""
    kinds = torch.bucketize(found.nodes, on_device(rules.first_nodes, graph.device), right=True)
    nodes, counts = found.nodes[kinds.argsort(stable=True)], found.node_counts.sum(0)
    bare = unchecked_graph(graph.colptr, graph.row, graph.num_sources, graph.max_degree, edge_ids=graph.edge_ids)
    hop = find_sample(Request(nodes, (), 0, False, False, None, False, hidden), bare, rules, counts)
    kept = (hop.src < len(nodes)).nonzero()[:, 0]
    ends = torch.searchsorted(kept, on_device(hop.edge_counts.cumsum(), graph.device)).tolist()
    edge_counts = np.diff([[0, *ends]]).astype(np.int64)
    return Found(nodes, hop.src[kept], hop.dst[kept], hop.edges[kept], None, counts[None], edge_counts)


def check_typed_seeds(typed: TypedGraph, seeds: Mapping[str, Tensor], seed_time: Mapping[str, Tensor] | None) -> None:
    for kind, ids in seeds.items():
        if (at := typed.node_types.get(kind)) is None:
            raise ValueError(f"the seeds' type {kind!r} is none of the node types {list(typed.node_types)}")
        check_seeds(ids, None if seed_time is None else seed_time[kind])
        name = "seeds" if typed.is_plain else f"the seeds of type {kind!r}"
        require_inside(name, ids, int(typed.first_nodes[at + 1] - typed.first_nodes[at]), IndexError)


def _joined(vectors: list[Tensor], device: torch.device) -> Tensor:
    joined = vectors[0].contiguous() if len(vectors) == 1 else torch.cat(vectors)
    return joined.to(device, torch.int64)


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
    """`sample_neighbors` for typed nodes and edges. Seeds are checked where they are, so best given on the host.

    Within a hop, new nodes are numbered in the order in which the edge types were given. Trees are numbered on from one
    seed type to the next. An edge type with no times is sampled uniformly, whatever `temporal_strategy` says.

    Args:
        rules: From `typed.rules`.
        induced: Give every edge among the sampled nodes, as one hop. It needs a sample with no trees.
        hidden: Edges to leave out of the graph. Its trees are the seeds in the order of `typed.node_types`.
    """
    check_typed_seeds(typed, seeds, seed_time)
    graph, first_nodes, seed_counts = typed.graph, typed.first_nodes.tolist(), np.zeros(len(typed.node_types), np.int64)
    graph = graph if hidden is None else typed.with_edge_times
    kinds, ids = sorted(seeds, key=typed.node_types.__getitem__), []
    for kind in kinds:
        at = typed.node_types[kind]
        ids.append(seeds[kind].long() + first_nodes[at] if first_nodes[at] else seeds[kind])
        seed_counts[at] = seeds[kind].shape[0]
    disjoint, count = disjoint or seed_time is not None, sum(map(len, ids))
    if disjoint and count.bit_length() + first_nodes[-1].bit_length() > 63:
        raise ValueError(f"{count} disjoint seeds are too many for {first_nodes[-1]} nodes in all")
    times = _joined([seed_time[kind] for kind in kinds], graph.device) if seed_time and graph.has_times else None
    random_seed = draw_random_seed() if random_seed is None else random_seed
    latest = temporal_strategy == "last" and times is not None
    request = Request(_joined(ids, graph.device), (), random_seed, bool(replace), bool(disjoint), times, latest, hidden)

    found = find_sample(request, graph, rules, seed_counts)
    if induced:
        found = _induced(found, graph, _every_edge(typed), hidden)
    if found.tree is not None and kinds != list(seeds):
        trees = torch.arange(count, device="cpu").split([len(each) for each in seeds.values()])
        numbers = dict(zip(seeds, trees, strict=True))
        found = found._replace(tree=_joined([numbers[kind] for kind in kinds], graph.device)[found.tree])
    return _by_name(found, typed)


def _every_edge(typed: TypedGraph) -> Rules:
    rules = typed.rules(dict.fromkeys(typed.edge_types, (EVERY_EDGE,)), 1)
    rules.table[..., [IS_TIMED, IS_WEIGHTED]] = 0
    return rules


def _by_name(found: Found, typed: TypedGraph) -> TypedSample:
    def named(values: Sequence[Any], places: Mapping[Any, int]) -> dict[Any, Any]:
        return {name: values[at] for name, at in places.items()}

    fields = [(field,) for field in found[:5]] if typed.is_plain else grouped_by_type(found, typed.first_nodes)
    nodes, src, dst, edges, tree = fields
    return TypedSample(
        nodes=named(nodes, typed.node_types),
        src=named(src, typed.edge_types),
        dst=named(dst, typed.edge_types),
        edges=named(edges, typed.edge_types),
        nodes_per_hop=named(found.node_counts.T.tolist(), typed.node_types),
        edges_per_hop=named(found.edge_counts.T.tolist(), typed.edge_types),
        tree=None if found.tree is None else named(tree, typed.node_types),
    )


typed_op.sample_typed_op.serves(find_sample, checked_as=typed_op.written_by)
