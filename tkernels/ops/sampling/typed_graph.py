"""A graph with several node and edge types, stored as one `Graph` in the way that `rules` describes."""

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
from tkernels.ops.sampling.rules import (
    FANOUT,
    FIELDS,
    IS_TIMED,
    IS_WEIGHTED,
    MAX_DEGREE,
    SHIFT,
    SOURCE,
    STREAM,
    TARGET,
    Int64Array,
    Rules,
)


class Relation(NamedTuple):
    """The edges of one type, which run from nodes of the type `source` to nodes of the type `target`."""

    source: str
    target: str
    graph: Graph


class TypedGraph:
    """Several relations, joined into one `Graph`. Each edge keeps the id that it has in its own relation.

    Args:
        num_nodes: How many nodes each node type has.
        relations: The edges of each edge type. Each one's graph must have been built from an `edge_index`.

    Attributes:
        graph: All the edges, with their nodes in the shared numbering.
        node_types: The number of each node type.
        edge_types: The index of each edge type among a hop's rules. The keys keep the order of `relations`.
        first_nodes: As in `Rules`.
        is_plain: Whether there is only one node type and one edge type.
    """

    def __init__(self, num_nodes: Mapping[str, int], relations: Mapping[Any, Relation]) -> None:
        relations = {name: relation._replace(graph=relation.graph._plain) for name, relation in relations.items()}
        self.node_types = {kind: number for number, kind in enumerate(num_nodes)}
        self.first_nodes = np.array([0, *accumulate(num_nodes.values())], np.int64)

        # The edge types in the order of the rules, which is that of their source types.
        self._names = sorted(relations, key=lambda name: self.node_types[relations[name].source])
        rule_indexes = {name: index for index, name in enumerate(self._names)}
        self.edge_types = {name: rule_indexes[name] for name in relations}
        self._first_hop = self._rules_of_first_hop(relations)

        graphs = [relations[name].graph for name in self._names]
        self.is_plain = len(num_nodes) == len(graphs) == 1
        if self.is_plain:
            self.graph = graphs[0]
        else:
            first_sources = self.first_nodes[self._first_hop[:, SOURCE]].tolist()
            self.graph = _join_graphs(graphs, first_sources, num_sources=int(self.first_nodes[-1]))

    def _rules_of_first_hop(self, relations: Mapping[Any, Relation]) -> Int64Array:
        """The first hop's rules, with fanouts of 0. Those of any hop differ only in the fanouts and the streams."""
        streams = {name: stream for stream, name in enumerate(relations)}
        table = np.zeros((len(relations), FIELDS), np.int64)
        first_column = 0
        for name, rule in zip(self._names, table, strict=True):
            source, target, graph = relations[name]
            rule[SOURCE] = self.node_types[source]
            rule[TARGET] = self.node_types[target]
            rule[SHIFT] = first_column - self.first_nodes[self.node_types[target]]
            rule[STREAM] = streams[name]
            rule[IS_TIMED] = graph.has_times
            rule[IS_WEIGHTED] = graph.edge_weight is not None
            rule[MAX_DEGREE] = graph.max_degree
            first_column += graph.num_nodes
        return table

    def rules(self, fanouts: Mapping[Hashable, Sequence[int]], hops: int) -> Rules:
        """The rules of a sample in which each edge type has its own fanout for each hop."""
        edge_types = len(self._names)
        table = np.tile(self._first_hop, (hops, 1, 1))
        table[..., FANOUT] = np.array([fanouts[name] for name in self._names]).reshape(edge_types, hops).T
        table[..., STREAM] += edge_types * np.arange(hops)[:, None]
        return Rules(self.first_nodes, table)

    @cached_property
    def with_edge_times(self) -> Graph:
        """`graph` as the typed kernels take it: if the nodes have times, each edge gets the time of its source."""
        if self.graph.node_time is None:
            return self.graph
        return _join_graphs([self.graph], first_sources=[0], num_sources=self.graph.num_sources)

    def link_index(self, name: Hashable) -> LinkIndex:
        """Build an index that finds this type's edges by their ends. Each call sorts the type's edges."""
        source, target, shift = self._first_hop[self.edge_types[name], [SOURCE, TARGET, SHIFT]]
        first_column = self.first_nodes[target] + shift
        end_column = self.first_nodes[target + 1] + shift
        first_source, end_source = self.first_nodes[source : source + 2].tolist()
        colptr = self.graph.colptr[first_column : end_column + 1]
        return LinkIndex(colptr, self.graph.row, first_source, num_sources=end_source - first_source)


def _join_graphs(graphs: Sequence[Graph], first_sources: Sequence[int], num_sources: int) -> Graph:
    """One graph with the columns of all of `graphs`, in which `first_sources[i]` is added to the sources of graph i.

    If a graph's nodes have times, each of its edges gets the time of its source. If only some graphs have times or
    weights, the others' edges get zeros, which no sampler reads.
    """
    num_edges = sum(graph.num_edges for graph in graphs)
    num_columns = sum(graph.num_nodes for graph in graphs)
    device = graphs[0].device if graphs else torch.device("cpu")

    colptr = _zeros(num_columns + 1, narrowest_index(num_edges + 1), device)
    row = _zeros(num_edges, narrowest_index(num_sources), device)
    edge_ids = _zeros(num_edges, narrowest_index(num_edges), device)
    edge_time = edge_weight = None
    if any(graph.has_times for graph in graphs):
        edge_time = _zeros(num_edges, torch.int64, device)
    if weight_dtypes := [graph.edge_weight.dtype for graph in graphs if graph.edge_weight is not None]:
        edge_weight = _zeros(num_edges, max(weight_dtypes, key=lambda dtype: dtype.itemsize), device)

    first_column = first_place = 0
    for graph, first_source in zip(graphs, first_sources, strict=True):
        places = slice(first_place, first_place + graph.num_edges)
        colptr[first_column : first_column + graph.num_nodes + 1] = graph.colptr + first_place
        row[places].copy_(graph.row).add_(first_source)
        attributes = (
            (edge_ids, graph.edge_ids),
            (edge_time, graph._times_of(graph.row)),
            (edge_weight, graph.edge_weight),
        )
        for joined, part in attributes:
            if joined is not None and part is not None:
                joined[places] = part
        first_column += graph.num_nodes
        first_place += graph.num_edges

    max_degree = max([graph.max_degree for graph in graphs], default=0)
    return unchecked_graph(
        colptr, row, num_sources, max_degree, edge_ids=edge_ids, edge_time=edge_time, edge_weight=edge_weight
    )


def _zeros(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return csc_on_cpu.zeros(length, dtype)
    return torch.zeros(length, dtype=dtype, device=device)
