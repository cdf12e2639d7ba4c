"""What sampling needs of a `(FeatureStore, GraphStore)` pair, read once."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData, remote_backend_utils


def is_pair(data: Any) -> bool:
    is_two = isinstance(data, (tuple, list)) and len(data) == 2
    return is_two and isinstance(data[0], FeatureStore) and isinstance(data[1], GraphStore)


def skeleton(features: Any, edges: Any, names: list[str | None]) -> Any:
    """A `Data` or a `HeteroData` with the stores' edges and sizes, and their attributes of these names."""
    edge_attrs, tensor_attrs = edges.get_all_edge_attrs(), features.get_all_tensor_attrs()
    if not edge_attrs:
        raise ValueError("the GraphStore holds no edges; put an edge_index into it")
    sources, targets, _ = edges.coo()
    if isinstance(sources, dict):
        data = HeteroData({name: {"edge_index": torch.stack([sources[name], targets[name]])} for name in sources})
        kinds = [attr.group_name for attr in tensor_attrs if isinstance(attr.group_name, str)]
        for kind in dict.fromkeys([*kinds, *[kind for name in sources for kind in name[::2]]]):
            store = data.get_node_store(kind)
            with suppress(ValueError):  # Neither store has the size, so it follows from the edges.
                store.num_nodes = remote_backend_utils.num_nodes(features, edges, kind)
    else:
        data = Data(edge_index=torch.stack([sources, targets]))
        sizes = edge_attrs[0].size or [features.get_tensor_size(copy.copy(attr))[0] for attr in tensor_attrs[:1]]
        data.num_nodes = max(sizes, default=None)
    for attr in map(copy.copy, tensor_attrs):
        if attr.attr_name in names:
            attr.index = None  # All of it.
            (data[attr.group_name] if isinstance(data, HeteroData) else data)[attr.attr_name] = features.get_tensor(
                attr
            )
    return data
