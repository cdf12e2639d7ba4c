"""Reads what sampling needs out of a `(FeatureStore, GraphStore)` pair, into an ordinary `Data` or `HeteroData`."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData, remote_backend_utils


def is_pair_of_stores(data: Any) -> bool:
    is_pair = isinstance(data, (tuple, list)) and len(data) == 2
    return is_pair and isinstance(data[0], FeatureStore) and isinstance(data[1], GraphStore)


def read_stores(feature_store: Any, graph_store: Any, attribute_names: list[str | None]) -> Any:
    """A `Data` or a `HeteroData` with the stores' edges, their numbers of nodes, and only the named attributes."""
    edge_attrs = graph_store.get_all_edge_attrs()
    tensor_attrs = feature_store.get_all_tensor_attrs()
    if not edge_attrs:
        raise ValueError("the GraphStore holds no edges; put an edge_index into it")

    sources, targets, _ = graph_store.coo()
    if isinstance(sources, dict):
        data = HeteroData({name: {"edge_index": torch.stack([sources[name], targets[name]])} for name in sources})
        for kind in _node_types(tensor_attrs, edge_types=list(sources)):
            store = data.get_node_store(kind)
            with suppress(ValueError):  # Neither store knows the size, so it will follow from the edges.
                store.num_nodes = remote_backend_utils.num_nodes(feature_store, graph_store, kind)
    else:
        data = Data(edge_index=torch.stack([sources, targets]))
        data.num_nodes = _num_nodes_without_types(feature_store, edge_attrs, tensor_attrs)

    for attr in tensor_attrs:
        if attr.attr_name in attribute_names:
            whole_tensor = copy.copy(attr)
            whole_tensor.index = None
            store = data[attr.group_name] if isinstance(data, HeteroData) else data
            store[attr.attr_name] = feature_store.get_tensor(whole_tensor)
    return data


def _node_types(tensor_attrs: list[Any], edge_types: list[Any]) -> list[str]:
    """The node types that have a feature or an edge, in order of first appearance."""
    kinds = [attr.group_name for attr in tensor_attrs if isinstance(attr.group_name, str)]
    for source, _, target in edge_types:
        kinds += [source, target]
    return list(dict.fromkeys(kinds))


def _num_nodes_without_types(feature_store: Any, edge_attrs: list[Any], tensor_attrs: list[Any]) -> Any:
    """The size that the edges were stored with, or else the length of the first feature, or else None."""
    if edge_attrs[0].size:
        return max(edge_attrs[0].size)
    if tensor_attrs:
        return feature_store.get_tensor_size(copy.copy(tensor_attrs[0]))[0]
    return None
