"""From the data that PyG's loaders take to a graph that can be sampled."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from tkernels.ops.sampling.graph import Graph, unwrapped
from tkernels.ops.sampling.typed_graph import Relation, TypedGraph
from tkernels.pyg.adjacency import entries_of
from tkernels.pyg.stores import is_pair, skeleton

# The one node type and the one edge type of a `Data`.
NODE = "node"
EDGE = (NODE, "to", NODE)


def is_reverse_by_name(name: Any, of: Any) -> bool:
    """It runs the other way under the same name, or with `rev_` added or taken away, as PyG's transforms name it."""
    return bool(name[::2] == of[::-2] and name[1].removeprefix("rev_") == of[1].removeprefix("rev_"))


class Relations:
    """The edges of `data`, indexed on the device where they lie. With `backward`, each edge is turned round.

    Sizes, times and weights are dicts by type, and the edges' are in the data's order.
    """

    def __init__(self, data: Any, time_attr: str | None, weight_attr: str | None, backward: bool) -> None:
        if is_pair(data):
            data = skeleton(data[0], data[1], [time_attr, weight_attr])
        if not isinstance(data, (Data, HeteroData)):
            given = type(data).__name__
            raise TypeError(f"data must be a Data, a HeteroData or a (FeatureStore, GraphStore) pair, not {given}")
        self.is_backward, self.time_attr = backward, time_attr
        self.is_hetero = isinstance(data, HeteroData)
        node_stores = dict(data.node_items()) if self.is_hetero else {NODE: data}
        edge_stores = dict(data.edge_items()) if self.is_hetero else {EDGE: data}
        edges = {name: edge_index for name, store in edge_stores.items() if (edge_index := _edges(store)) is not None}
        self.device = _device(edges)
        self.num_nodes = {kind: _num_nodes(kind, store, edges) for kind, store in node_stores.items()}

        # A `Data` has one store for both levels, which PyG tells apart by length, and a time of either is a node's.
        is_of_nodes = not self.is_hetero and time_attr in data and data.is_node_attr(time_attr)
        node_time = self._attribute(node_stores if self.is_hetero or is_of_nodes else {}, time_attr)
        self.node_time = {kind: time.clone() for kind, time in node_time.items()}  # The index is sorted by these.
        self.edge_time = self._attribute({} if is_of_nodes else edge_stores, time_attr)
        self.edge_weight = self._attribute(edge_stores, weight_attr)
        if time_attr is not None and bool(self.node_time) == bool(self.edge_time):
            holders = "both nodes and edges have" if self.edge_time else "no nodes or edges have"
            raise ValueError(f"time_attr={time_attr!r} must name a time for each node or each edge, but {holders} one")
        if weight_attr is not None and not self.edge_weight:
            raise ValueError(f"weight_attr={weight_attr!r} must name a weight for each edge, but no edges have one")

        no_edges = torch.empty(2, 0, dtype=torch.int64, device=self.device)
        relations: dict[Hashable, Relation] = {}
        for name in edge_stores:
            source, _, target = name[::-1] if backward else name
            if missing := {source, target} - self.num_nodes.keys():
                raise ValueError(f"the edge type {name} needs the node type {missing.pop()!r}; set its x or num_nodes")
            edge_index = edges.get(name, no_edges)
            try:
                graph = Graph(
                    edge_index.flip(0) if backward else edge_index,
                    (self.num_nodes[source], self.num_nodes[target]),
                    edge_weight=self.edge_weight.get(name),
                    edge_time=self.edge_time.get(name),
                    node_time=self.node_time.get(source),
                )
            except (TypeError, ValueError) as error:
                where = f"in the edge type {name}, " if self.is_hetero else ""
                given = "".join(f", from {option}={attr!r}" for option, attr in _named(error, time_attr, weight_attr))
                raise type(error)(f"{where}{error}{given}") from None
            relations[name] = Relation(source, target, graph)
        self.graph = TypedGraph(self.num_nodes, relations)
        self._check_reverses_are_timed(edges)

    def _check_reverses_are_timed(self, edges: dict[Any, Tensor]) -> None:
        """A type with no times has no limit, so as the reverse of a timed one it would show that type's future."""
        for name in edges:
            timed = [each for each in edges if each in self.edge_time and each[::2] == name[::-2]]
            if timed and name not in self.edge_time and edges[name].numel() and self._mirrors(name, timed, edges):
                raise ValueError(
                    f"{name} has no {self.time_attr}, but by its name or its edges holds the reverses of "
                    f"{' or '.join(map(str, timed))}, so it would show every seed the future. Give it their times, or "
                    "a time before all others if its edges have always been there"
                )

    def _mirrors(self, name: Any, others: list[Any], edges: dict[Any, Tensor]) -> bool:
        """Whether it is named as a reverse, most of its edges are reverses, or it has those of most of another's."""
        link_index = cache(self.graph.link_index)

        def reversed_in(holder: Any, of: Any) -> Tensor:
            return link_index(holder).holds(*(edges[of] if self.is_backward else edges[of].flip(0)).long())

        if any(is_reverse_by_name(name, other) for other in others):
            return True
        own = torch.stack([reversed_in(other, name) for other in others]).any(0)
        return any(2 * each.sum() > len(each) for each in (own, *(reversed_in(name, other) for other in others)))

    def edge_times_in(self, data: Any, name: Any) -> Tensor | None:
        """A copy of a timed type's times in a loader's data, which need not be the data that was indexed."""
        if name not in self.edge_time:
            return None
        if is_pair(data):
            data = skeleton(data[0], data[1], [self.time_attr])
        times = self._attribute({name: data[name] if self.is_hetero else data}, self.time_attr)
        return times[name].clone() if times else None

    def _attribute(self, stores: dict[Any, Any], name: str | None) -> dict[Any, Tensor]:
        values = {kind: store[name] for kind, store in stores.items() if name in store}
        return {kind: unwrapped(torch.as_tensor(value, device=self.device)) for kind, value in values.items()}


def _named(error: Exception, time_attr: str | None, weight_attr: str | None) -> list[tuple[str, str | None]]:
    """A `Graph` knows the attributes by its own names."""
    options = (("_time", "time_attr", time_attr), ("edge_weight", "weight_attr", weight_attr))
    return [(option, attr) for word, option, attr in options if word in str(error)]


def _edges(store: Any) -> Tensor | None:
    if "adj_t" in store:
        return entries_of(store["adj_t"])[0]
    if "adj" in store and "edge_index" not in store:
        raise NotImplementedError("a graph stored as adj is not served; store its edges as edge_index or adj_t")
    return unwrapped(torch.as_tensor(store["edge_index"])) if "edge_index" in store else None


def _device(edges: dict[Any, Tensor]) -> torch.device:
    devices = {edge_index.device for edge_index in edges.values()}
    if len(devices) > 1:
        raise ValueError(f"every edge_index must be on one device, but they are on {sorted(map(str, devices))}")
    return devices.pop() if devices else torch.device("cpu")


def _num_nodes(kind: str, store: Any, edges: dict[Any, Tensor]) -> int:
    """A type of no known size has the nodes that its edges name, which may be none."""
    if (known := store.num_nodes) is not None:
        return int(known)
    ends = [edges[name][end] for name in edges for end in (0, 1) if name[2 * end] == kind and edges[name].numel()]
    return max([int(ids.max()) + 1 for ids in ends], default=0)
