"""A graph with several node and edge types, indexed as `rules` describes."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tkernels.ops.sampling.graph import Graph, unchecked_graph
from tkernels.ops.sampling.hiding import LinkIndex
from tkernels.ops.sampling.indexing import csc_on_cpu
from tkernels.ops.sampling.indexing.csc import narrowest_index
from tkernels.ops.sampling.rules import FANOUT, FIELDS, SHIFT, SOURCE, STREAM, TARGET, Rules


class Relation(NamedTuple):
    """The edges of one type, which run from nodes of the type `source` to nodes of the type `target`."""

    source: str
    target: str
    graph: Graph


class TypedGraph:
    """Relations that were each built from an `edge_index`, in one `Graph` whose edges keep their own numbers.

    Attributes:
        node_types: Each one's number.
        edge_types: Each one's place among the rules. They are listed in the order in which they were given.
    """

    def __init__(self, num_nodes: Mapping[str, int], relations: Mapping[Any, Relation]) -> None:
        relations = {name: each._replace(graph=each.graph._plain) for name, each in relations.items()}
        self.node_types = {kind: at for at, kind in enumerate(num_nodes)}
        self.first_nodes = np.array([0, *accumulate(num_nodes.values())], np.int64)
        self._names = sorted(relations, key=lambda name: self.node_types[relations[name].source])
        self.edge_types = dict.fromkeys(relations, 0) | {name: at for at, name in enumerate(self._names)}
        streams = {name: at for at, name in enumerate(relations)}
        self._first_hop, column = np.zeros((len(relations), FIELDS), np.int64), 0
        for name, rule in zip(self._names, self._first_hop, strict=True):
            source, target, graph = relations[name]
            ends, flags = (
                (self.node_types[source], self.node_types[target]),
                (graph.has_times, graph.edge_weight is not None),
            )
            rule[:] = *ends, column - self.first_nodes[ends[1]], streams[name], 0, *flags, graph.max_degree
            column += graph.num_nodes
        graphs = [relations[name].graph for name in self._names]
        first_sources = [int(self.first_nodes[self.node_types[relations[name].source]]) for name in self._names]
        self.is_plain = len(num_nodes) == len(graphs) == 1
        self.graph = graphs[0] if self.is_plain else _joined(graphs, first_sources, int(self.first_nodes[-1]))

    @cached_property
    def with_edge_times(self) -> Graph:
        """`graph` as the typed kernels take it, with any times of nodes as those of their edges."""
        return self.graph if self.graph.node_time is None else _joined([self.graph], [0], self.graph.num_sources)

    def link_index(self, name: Hashable) -> LinkIndex:
        """It is built at each call, and takes a sort of the type's edges."""
        source, target, shift = self._first_hop[self.edge_types[name], [SOURCE, TARGET, SHIFT]]
        columns = self.graph.colptr[self.first_nodes[target] + shift : self.first_nodes[target + 1] + shift + 1]
        first_source, end = self.first_nodes[source : source + 2].tolist()
        return LinkIndex(columns, self.graph.row, first_source, end - first_source)

    def rules(self, fanouts: Mapping[Hashable, Sequence[int]], hops: int) -> Rules:
        table = np.tile(self._first_hop, (hops, 1, 1))
        table[..., FANOUT] = np.array([fanouts[name] for name in self._names]).reshape(len(self._names), hops).T
        table[..., STREAM] += len(self._names) * np.arange(hops)[:, None]
        return Rules(self.first_nodes, table)


def _joined(graphs: Sequence[Graph], first_sources: Sequence[int], num_sources: int) -> Graph:
    """Times of nodes become those of their edges. A type with no times or no weights gets zeros, which are not read."""
    edges, columns = (sum(getattr(graph, name) for graph in graphs) for name in ("num_edges", "num_nodes"))
    weights = [graph.edge_weight.dtype for graph in graphs if graph.edge_weight is not None]
    device = graphs[0].device if graphs else torch.device("cpu")

    def zeros(length: int, dtype: torch.dtype) -> Tensor:
        return (
            csc_on_cpu.zeros(length, dtype) if device.type == "cpu" else torch.zeros(length, dtype=dtype, device=device)
        )

    colptr, row = zeros(columns + 1, narrowest_index(edges + 1)), zeros(edges, narrowest_index(num_sources))
    ids = zeros(edges, narrowest_index(edges))
    time = zeros(edges, torch.int64) if any(graph.has_times for graph in graphs) else None
    weight = zeros(edges, max(weights, key=lambda dtype: dtype.itemsize)) if weights else None
    column = place = 0
    for graph, first_source in zip(graphs, first_sources, strict=True):
        own = slice(place, place + graph.num_edges)
        colptr[column : column + graph.num_nodes + 1] = graph.colptr + place
        row[own].copy_(graph.row).add_(first_source)
        for whole, part in ((ids, graph.edge_ids), (time, graph._times_of(graph.row)), (weight, graph.edge_weight)):
            if whole is not None and part is not None:
                whole[own] = part
        column, place = column + graph.num_nodes, own.stop
    max_degree = max([graph.max_degree for graph in graphs], default=0)
    return unchecked_graph(colptr, row, num_sources, max_degree, edge_ids=ids, edge_time=time, edge_weight=weight)
