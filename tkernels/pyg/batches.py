"""Builds a `NeighborLoader`'s batch from a `HeteroData`, in less time than PyG takes.

PyG looks a store up by its name for each attribute that it sets. With dozens of types, that costs more than the sample.
"""

import copy
from typing import Any

from torch_geometric.loader.utils import filter_edge_store_, filter_node_store_


def typed_batch(data: Any, out: Any, input_type: str) -> Any:
    """The batch that PyG's `NodeLoader.filter_fn` would build.

    Args:
        out: The sampler's output. It must have every type of `data`, and number the edges as `data` does.
        input_type: The seeds' node type.
    """
    batch = copy.copy(data)
    for (node_type, whole), store in zip(data.node_items(), batch.node_stores, strict=True):
        nodes = out.node[node_type]
        filter_node_store_(whole, store, nodes)
        if "n_id" not in store:
            store["n_id"] = nodes
        if out.batch is not None:
            store["batch"] = out.batch[node_type]
        if out.num_sampled_nodes is not None:
            store["num_sampled_nodes"] = out.num_sampled_nodes[node_type]

    for (edge_type, whole), store in zip(data.edge_items(), batch.edge_stores, strict=True):
        edges = out.edge[edge_type]
        filter_edge_store_(whole, store, out.row[edge_type], out.col[edge_type], edges)
        if "e_id" not in store:
            store["e_id"] = edges
        if out.num_sampled_edges is not None:
            store["num_sampled_edges"] = out.num_sampled_edges[edge_type]

    input_id, seed_time = out.metadata
    seeds = batch[input_type]
    seeds.input_id = input_id
    seeds.seed_time = seed_time
    seeds.batch_size = len(input_id)
    return batch
