"""A `HeteroData`'s batch of nodes, with less Python than PyG takes.

PyG looks a store up by name for each attribute that it sets, which with dozens of types costs more than the sample.
"""

import copy
from typing import Any

from torch_geometric.loader.utils import filter_edge_store_, filter_node_store_


def typed_batch(data: Any, out: Any, input_type: str) -> Any:
    """As `NodeLoader.filter_fn` builds it, from an output that has every type and the data's own edge numbers."""
    batch = copy.copy(data)
    for (kind, whole), store in zip(data.node_items(), batch.node_stores, strict=True):
        filter_node_store_(whole, store, out.node[kind])
        _add(store, "n_id", out.node[kind], batch=out.batch, num_sampled_nodes=out.num_sampled_nodes, kind=kind)
    for (name, whole), store in zip(data.edge_items(), batch.edge_stores, strict=True):
        filter_edge_store_(whole, store, out.row[name], out.col[name], out.edge[name])
        _add(store, "e_id", out.edge[name], num_sampled_edges=out.num_sampled_edges, kind=name)
    seeds, (input_id, seed_time) = batch[input_type], out.metadata
    seeds.input_id, seeds.seed_time, seeds.batch_size = input_id, seed_time, len(input_id)
    return batch


def _add(store: Any, id_name: str, ids: Any, kind: Any, **by_type: Any) -> None:
    if id_name not in store:
        store[id_name] = ids
    for name, values in by_type.items():
        if values is not None:
            store[name] = values[kind]
