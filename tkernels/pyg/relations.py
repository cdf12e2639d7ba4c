"""From PyG's `Data` and `HeteroData` to graphs that can be sampled."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.heterogeneous import Relation

# The one node type and the one edge type of a `Data`.
NODE = "node"
EDGE = (NODE, "to", NODE)


class Relations:
    """The edges of `data`, indexed by type on the device where they lie. With `backward`, each edge is turned round."""

    def __init__(self, data: Any, time_attr: str | None, weight_attr: str | None, backward: bool) -> None:
        node_stores, edge_stores = _stores(data)
        self.device = _device(edge_stores)
        self.num_nodes: dict[str, int] = {kind: _num_nodes(kind, store) for kind, store in node_stores.items()}
        self.node_time = self._attribute(node_stores, time_attr, "is_node_attr")
        edge_time = self._attribute(edge_stores, time_attr, "is_edge_attr")
        weight = self._attribute(edge_stores, weight_attr, "is_edge_attr")
        if time_attr is not None and bool(self.node_time) == bool(edge_time):
            holders = "both nodes and edges have" if edge_time else "no nodes or edges have"
            raise ValueError(f"time_attr={time_attr!r} must name a time for each node or each edge, but {holders} one")
        if weight_attr is not None and not weight:
            raise ValueError(f"weight_attr={weight_attr!r} must name a weight for each edge, but no edges have one")

        no_edges = torch.empty(2, 0, dtype=torch.int64, device=self.device)
        self.by_type: dict[Hashable, Relation] = {}
        for name, store in edge_stores.items():
            source, _, target = name[::-1] if backward else name
            if missing := {source, target} - self.num_nodes.keys():
                raise ValueError(f"the edge type {name} needs the node type {missing.pop()!r}; set its x or num_nodes")
            edges = store.get("edge_index", no_edges)
            try:
                graph = Graph(
                    edges.flip(0) if backward else edges,
                    (self.num_nodes[source], self.num_nodes[target]),
                    edge_weight=weight.get(name),
                    edge_time=edge_time.get(name),
                    node_time=self.node_time.get(source),
                )
            except (TypeError, ValueError) as error:
                if isinstance(data, HeteroData):
                    raise type(error)(f"in the edge type {name}, {error}") from None
                raise
            self.by_type[name] = Relation(source, target, graph)

    def _attribute(self, stores: dict[Any, Any], name: str | None, has_level: str) -> dict[Any, Tensor]:
        """A `Data` has one store for both levels, and PyG tells them apart by length. A typed store has one level."""
        return {
            kind: torch.as_tensor(store[name], device=self.device)
            for kind, store in stores.items()
            if name in store and (not isinstance(store, Data) or getattr(store, has_level)(name))
        }


def _stores(data: Any) -> tuple[dict[str, Any], dict[tuple[str, str, str], Any]]:
    if isinstance(data, (tuple, list)):
        raise NotImplementedError("a (FeatureStore, GraphStore) pair is not served; pass a Data or a HeteroData")
    if not isinstance(data, (Data, HeteroData)):
        raise TypeError(f"data must be a Data or a HeteroData, not {type(data).__name__}")
    for name in ("adj", "adj_t"):
        if any(name in store for store in data.edge_stores):
            raise NotImplementedError(f"a graph stored as {name} is not served; store its edges as edge_index")
    if isinstance(data, Data):
        return {NODE: data}, {EDGE: data}
    return dict(data.node_items()), dict(data.edge_items())


def _device(edge_stores: dict[Any, Any]) -> torch.device:
    devices = {torch.as_tensor(store["edge_index"]).device for store in edge_stores.values() if "edge_index" in store}
    if len(devices) > 1:
        raise ValueError(f"every edge_index must be on one device, but they are on {sorted(map(str, devices))}")
    return devices.pop() if devices else torch.device("cpu")


def _num_nodes(kind: str, store: Any) -> int:
    if store.num_nodes is None:
        raise ValueError(f"the number of nodes of the type {kind!r} is unknown; set its x or num_nodes")
    return int(store.num_nodes)
