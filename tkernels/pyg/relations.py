"""Turns the data that PyG's loaders take into a `TypedGraph` that can be sampled.

An edge type is a triple: `(source type, relation, target type)`. A `Data` is treated as having one type of each kind.
"""

from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.indexing.checks import blamed_argument, unwrapped
from tkernels.ops.sampling.typed_graph import Relation, TypedGraph
from tkernels.pyg.adjacency import entries_of
from tkernels.pyg.stores import is_pair_of_stores, read_stores

# The one node type and the one edge type of a `Data`.
NODE = "node"
EDGE = (NODE, "to", NODE)


def runs_back(name: Any, other: Any) -> bool:
    """Whether two edge types run between the same node types in opposite directions."""
    return bool(name[0] == other[2] and name[2] == other[0])


def is_reverse_by_name(name: Any, other: Any) -> bool:
    """Whether two edge types run in opposite directions under one name, apart from the `rev_` of PyG's transforms."""
    return runs_back(name, other) and name[1].removeprefix("rev_") == other[1].removeprefix("rev_")


class Relations:
    """The edges of a loader's data, indexed for sampling on the device that holds them.

    Args:
        backward: Index each edge the other way round, so that a sample follows out-edges.

    Attributes:
        graph: The index.
        num_nodes: A dict by node type.
        node_time: A dict by node type. It leaves out the types that have no times.
        edge_time: A dict by edge type, like `node_time`. Each tensor is in the order of the data's edges.
        edge_weight: Like `edge_time`.
    """

    def __init__(self, data: Any, time_attr: str | None, weight_attr: str | None, backward: bool) -> None:
        if is_pair_of_stores(data):
            data = read_stores(data[0], data[1], [time_attr, weight_attr])
        if not isinstance(data, (Data, HeteroData)):
            given = type(data).__name__
            raise TypeError(f"data must be a Data, a HeteroData or a (FeatureStore, GraphStore) pair, not {given}")
        self.is_backward = backward
        self.time_attr = time_attr
        self.is_hetero = isinstance(data, HeteroData)

        node_stores = dict(data.node_items()) if self.is_hetero else {NODE: data}
        edge_stores = dict(data.edge_items()) if self.is_hetero else {EDGE: data}
        edges: dict[Any, Tensor] = {}
        for name, store in edge_stores.items():
            edge_index = _edge_index_of(store)
            if edge_index is not None:
                edges[name] = edge_index
        self.device = _common_device(edges)
        self.num_nodes = {kind: _count_nodes(kind, store, edges) for kind, store in node_stores.items()}

        self.node_time, self.edge_time = self._read_times(node_stores, edge_stores)
        self.edge_weight = self._read_attribute(edge_stores, weight_attr)
        if time_attr is not None and bool(self.node_time) == bool(self.edge_time):
            holders = "both nodes and edges have" if self.edge_time else "no nodes or edges have"
            raise ValueError(f"time_attr={time_attr!r} must name a time for each node or each edge, but {holders} one")
        if weight_attr is not None and not self.edge_weight:
            raise ValueError(f"weight_attr={weight_attr!r} must name a weight for each edge, but no edges have one")

        no_edges = torch.empty(2, 0, dtype=torch.int64, device=self.device)
        relations: dict[Hashable, Relation] = {
            name: self._index_edge_type(name, edges.get(name, no_edges), weight_attr) for name in edge_stores
        }
        self.graph = TypedGraph(self.num_nodes, relations)
        self._check_reverses_are_timed(edges)

    def edge_times_in(self, data: Any, name: Any) -> Tensor | None:
        """A copy of an edge type's times in a loader's data, or None if the type has none.

        A loader that was given a sampler may hold other data than that which the sampler indexed.
        """
        if name not in self.edge_time:
            return None
        if is_pair_of_stores(data):
            data = read_stores(data[0], data[1], [self.time_attr])
        store = data[name] if self.is_hetero else data
        times = self._read_attribute({name: store}, self.time_attr)
        return times[name].clone() if times else None

    def _read_times(
        self, node_stores: dict[Any, Any], edge_stores: dict[Any, Any]
    ) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
        """The times of the nodes and those of the edges, each by type."""
        # A `Data` keeps both in one store, so PyG decides whose times they are. If either fits, they are the nodes'.
        if not self.is_hetero:
            data = node_stores[NODE]
            if self.time_attr in data and data.is_node_attr(self.time_attr):
                edge_stores = {}
            else:
                node_stores = {}

        # The index is sorted by the nodes' times, so a later write to the data must not change them.
        node_time = {kind: time.clone() for kind, time in self._read_attribute(node_stores, self.time_attr).items()}
        return node_time, self._read_attribute(edge_stores, self.time_attr)

    def _read_attribute(self, stores: dict[Any, Any], name: str | None) -> dict[Any, Tensor]:
        """An attribute of each store that has it, as a tensor on the edges' device."""
        return {
            kind: unwrapped(torch.as_tensor(store[name], device=self.device))
            for kind, store in stores.items()
            if name in store
        }

    def _index_edge_type(self, name: Any, edge_index: Tensor, weight_attr: str | None) -> Relation:
        source, _, target = name
        if self.is_backward:
            source, target = target, source
        for kind in (source, target):
            if kind not in self.num_nodes:
                raise ValueError(f"the edge type {name} needs the node type {kind!r}; set its x or num_nodes")

        try:
            graph = Graph(
                edge_index.flip(0) if self.is_backward else edge_index,
                (self.num_nodes[source], self.num_nodes[target]),
                edge_weight=self.edge_weight.get(name),
                edge_time=self.edge_time.get(name),
                node_time=self.node_time.get(source),
            )
        except (TypeError, ValueError) as error:
            # The message has the names of `Graph`'s arguments. Add the edge type and the option that the user gave.
            message = f"in the edge type {name}, {error}" if self.is_hetero else str(error)
            argument = blamed_argument(error)
            if argument == "edge_weight":
                message += f", from weight_attr={weight_attr!r}"
            elif argument in ("edge_time", "node_time"):
                message += f", from time_attr={self.time_attr!r}"
            raise type(error)(message) from None
        return Relation(source, target, graph)

    def _check_reverses_are_timed(self, edges: dict[Any, Tensor]) -> None:
        """Raise if an edge type with no times holds the reverses of one that has times.

        Every seed sees all the edges of a type with no times, so they would reveal the other type's future.
        """
        for name, edge_index in edges.items():
            if name in self.edge_time or not edge_index.numel():
                continue
            timed = [other for other in edges if other in self.edge_time and runs_back(other, name)]
            if timed and self._holds_reverses(name, timed, edges):
                raise ValueError(
                    f"{name} has no {self.time_attr}, but by its name or its edges holds the reverses of "
                    f"{' or '.join(map(str, timed))}, so it would show every seed the future. Give it their times, or "
                    "a time before all others if its edges have always been there"
                )

    def _holds_reverses(self, name: Any, others: list[Any], edges: dict[Any, Tensor]) -> bool:
        """Whether the edge type `name` seems to hold the reverses of the edges of `others`."""
        if any(is_reverse_by_name(name, other) for other in others):
            return True
        link_index = cache(self.graph.link_index)

        def has_reverse(edge_type: Any, holder: Any) -> Tensor:
            """For each edge of `edge_type`, whether `holder` has its reverse."""
            # A backward index has every edge reversed already.
            sources, targets = (edges[edge_type] if self.is_backward else edges[edge_type].flip(0)).long()
            return link_index(holder).holds(sources, targets)

        # Either most of its own edges are reverses, or it has the reverses of most of another type's edges.
        own_edges = torch.stack([has_reverse(name, holder=other) for other in others]).any(0)
        return _is_mostly_true(own_edges) or any(_is_mostly_true(has_reverse(other, holder=name)) for other in others)


def _is_mostly_true(flags: Tensor) -> bool:
    return bool(2 * flags.sum() > len(flags))


def _edge_index_of(store: Any) -> Tensor | None:
    if "adj_t" in store:
        edge_index, _ = entries_of(store["adj_t"])
        return edge_index
    if "edge_index" in store:
        return unwrapped(torch.as_tensor(store["edge_index"]))
    if "adj" in store:
        raise NotImplementedError("a graph stored as adj is not served; store its edges as edge_index or adj_t")
    return None


def _common_device(edges: dict[Any, Tensor]) -> torch.device:
    devices = {edge_index.device for edge_index in edges.values()}
    if len(devices) > 1:
        raise ValueError(f"every edge_index must be on one device, but they are on {sorted(map(str, devices))}")
    return devices.pop() if devices else torch.device("cpu")


def _count_nodes(kind: str, store: Any, edges: dict[Any, Tensor]) -> int:
    """The size of a node type. If its store does not know, it is one more than the largest id in the edges."""
    known = store.num_nodes
    if known is not None:
        return int(known)

    counts = []
    for (source, _, target), edge_index in edges.items():
        for end, end_kind in enumerate((source, target)):
            if end_kind == kind and edge_index.numel():
                counts.append(int(edge_index[end].max()) + 1)
    return max(counts, default=0)
