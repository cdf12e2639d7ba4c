"""Neighbour sampling over several node and edge types. Each node type is numbered apart.

With one node type and one edge type, it gives the bits of `sample_neighbors`.
"""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.ops.numbering.factorize import factorize
from tkernels.ops.sampling.graph import Graph, require_inside
from tkernels.ops.sampling.sample_neighbors import draw_random_seed, sample_hop
from tkernels.shapes.sampling import EVERY_EDGE


class Relation(NamedTuple):
    """The edges of one type, which run from nodes of the type `source` to nodes of the type `target`."""

    source: str
    target: str
    graph: Graph


class Edges(NamedTuple):
    """`src` and `dst` are positions among the sampled nodes of their types, and `ids` the edges' own numbers."""

    src: Tensor
    dst: Tensor
    ids: Tensor


class HeteroSample(NamedTuple):
    """The fields of `Sample`, by node type or by edge type."""

    nodes: dict[str, Tensor]
    edges: dict[Hashable, Edges]
    nodes_per_hop: dict[str, list[int]]
    edges_per_hop: dict[Hashable, list[int]]
    tree: dict[str, Tensor] | None


class _Numbering:
    """Gives keys positions in order of first appearance. A repeated seed is kept, and met at its first position."""

    def __init__(self, seeds: Tensor) -> None:
        self.seeds = self.newest = self.distinct = seeds
        self.per_hop = [len(seeds)]
        self.first_positions: Tensor | None = None
        if len(seeds):
            codes, self.distinct = factorize(seeds)
            if len(self.distinct) < len(seeds):
                positions = torch.arange(len(seeds), device=seeds.device)
                self.first_positions = torch.full_like(self.distinct, len(seeds))
                self.first_positions.scatter_reduce_(0, codes, positions, "amin")
        self.distinct_seeds = len(self.distinct)

    def add_hop(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """The positions of the keys in each of `parts`. Those not met before become `newest`."""
        known, lengths = len(self.distinct), [len(part) for part in parts]
        positions = self.seeds[:0]
        if any(lengths):
            codes, self.distinct = factorize(torch.cat([self.distinct, *parts]))
            positions = codes[known:]
        if self.first_positions is not None:
            of_seeds = self.first_positions[positions.clamp(max=self.distinct_seeds - 1)]
            repeats = len(self.seeds) - self.distinct_seeds
            positions = torch.where(positions < self.distinct_seeds, of_seeds, positions + repeats)
        self.newest = self.distinct[known:]
        self.per_hop.append(len(self.newest))
        return positions.split(lengths) if lengths else []

    def keys(self) -> Tensor:
        return torch.cat([self.seeds, self.distinct[self.distinct_seeds :]])


def _owners(counts: Tensor, total: int) -> Tensor:
    return torch.repeat_interleave(counts, output_size=total)  # Given the size, it does not wait for the device.


def sample_heterogeneous(
    num_nodes: Mapping[str, int],
    relations: Mapping[Hashable, Relation],
    seeds: Mapping[str, Tensor],
    fanouts: Mapping[Hashable, Sequence[int]],
    *,
    random_seed: int | None = None,
    replace: bool = False,
    disjoint: bool = False,
    seed_time: Mapping[str, Tensor] | None = None,
    temporal_strategy: str = "uniform",
) -> HeteroSample:
    """`sample_neighbors` for typed nodes and edges. Every tensor is int64, on one device.

    Within a hop, new nodes are numbered in the order of `relations`. Trees are numbered on from one seed type to the
    next. A relation whose graph has no times is sampled uniformly, whatever `seed_time` and `temporal_strategy` say.
    """
    random_seed = draw_random_seed() if random_seed is None else random_seed
    disjoint = disjoint or seed_time is not None
    tree_time = None if seed_time is None else torch.cat([seed_time[kind] for kind in seeds])
    empty = next(iter(seeds.values())).new_empty(0)
    no_edges = Edges(empty, empty, empty)

    # In disjoint trees, a node's key is `tree * stride + id`. Otherwise it is the id.
    stride = max(1, *num_nodes.values())
    keys, trees = dict.fromkeys(num_nodes, empty), 0
    for kind, ids in seeds.items():
        require_inside(f"the seeds of type {kind!r}", ids, num_nodes[kind], IndexError)
        keys[kind] = ids + stride * torch.arange(trees, trees + len(ids), device=ids.device) if disjoint else ids
        trees += len(ids)
    numberings = {kind: _Numbering(of_seeds) for kind, of_seeds in keys.items()}

    def expand(relation: Relation, fanout: int, stream: int) -> Edges:
        """The edges into the newest targets, with keys in `src`."""
        targets, graph = numberings[relation.target], relation.graph
        if not (fanout and len(targets.newest) and graph.num_edges):
            return no_edges
        first_position = sum(targets.per_hop[:-1])
        tree = targets.newest // stride if disjoint else None
        hop = sample_hop(
            graph,
            targets.newest % stride if disjoint else targets.newest,
            fanout,
            random_seed=random_seed,
            stream=stream,
            first_position=first_position,
            replace=replace,
            frontier_time=tree_time[tree] if tree_time is not None and graph.has_times else None,
            temporal_strategy=temporal_strategy if graph.has_times else "uniform",
        )
        owners = _owners(hop.counts, len(hop.edges))
        src = hop.neighbors if tree is None else hop.neighbors + stride * tree[owners]
        return Edges(src, owners + first_position, hop.edges)

    hops: dict[Hashable, list[Edges]] = {name: [] for name in relations}
    for hop, of_hop in enumerate(zip(*(fanouts[name] for name in relations), strict=True)):
        found = {
            name: expand(relation, fanout, hop * len(relations) + at)
            for at, ((name, relation), fanout) in enumerate(zip(relations.items(), of_hop, strict=True))
        }
        for kind, numbering in numberings.items():
            names = [name for name, relation in relations.items() if relation.source == kind]
            for name, src in zip(names, numbering.add_hop([found[name].src for name in names]), strict=True):
                hops[name].append(found[name]._replace(src=src))

    keys = {kind: numbering.keys() for kind, numbering in numberings.items()}
    return HeteroSample(
        nodes={kind: key % stride for kind, key in keys.items()} if disjoint else keys,
        edges={name: Edges(*map(torch.cat, zip(*(parts or [no_edges]), strict=True))) for name, parts in hops.items()},
        nodes_per_hop={kind: numbering.per_hop for kind, numbering in numberings.items()},
        edges_per_hop={name: [len(part.ids) for part in parts] for name, parts in hops.items()},
        tree={kind: key // stride for kind, key in keys.items()} if disjoint else None,
    )


def induced_edges(graph: Graph, sources: Tensor, targets: Tensor) -> Edges:
    """Every edge from one of `sources` to one of `targets`, in a graph without times. It costs the targets' degrees."""
    unweighted = copy.copy(graph)
    unweighted.edge_weight = None  # An edge of weight 0 is never sampled, but still joins its nodes.
    hop = sample_hop(unweighted, targets, EVERY_EDGE, random_seed=0, stream=0)
    (src,) = _Numbering(sources).add_hop([hop.neighbors])
    kept = (src < len(sources)).nonzero()[:, 0]
    return Edges(src[kept], _owners(hop.counts, len(src))[kept], hop.edges[kept])
