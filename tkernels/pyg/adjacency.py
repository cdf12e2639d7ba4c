"""Edges that are stored as `adj_t`, a sparse matrix with a row for each target.

PyG builds a batch's `adj_t` only as torch-sparse's `SparseTensor`. So for one of torch's own sparse layouts, it is
given the edges as a list, and the batch's list is turned back into a matrix.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.utils import lexsort, to_edge_index

# PyG goes by the word "edge" where there are as many nodes as edges.
_VALUES = "edge_values_of_adj_t"
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def entries_of(adj_t: Any) -> tuple[Tensor, Tensor]:
    """The `edge_index` and the values, in the order in which the matrix stores them."""
    if isinstance(adj_t, Tensor) and adj_t.layout not in _LAYOUTS:
        raise TypeError(f"adj_t must be a sparse COO, CSR or CSC matrix, not {adj_t.layout}")
    transposed, values = to_edge_index(adj_t.coalesce() if isinstance(adj_t, Tensor) and adj_t.is_sparse else adj_t)
    return transposed.flip(0), values


def _edge_stores(data: Any) -> dict[Any, Any]:
    return dict(data.edge_items()) if isinstance(data, HeteroData) else {None: data}


def _matrix(edge_index: Tensor, values: Tensor | None, size: tuple[int, int], layout: torch.layout) -> Tensor:
    """The edges are in order of target. One that was drawn twice stays so in a CSR matrix; the others add it up."""
    source, target = edge_index
    values = torch.ones(len(source), device=source.device) if values is None else values
    shape = (size[1], size[0], *values.shape[1:])
    if layout is torch.sparse_csr:
        starts = torch.searchsorted(target, torch.arange(size[1] + 1, device=target.device))
        return torch.sparse_csr_tensor(starts, source, values, shape, check_invariants=False)
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, shape, check_invariants=False).coalesce()
    return matrix.to_sparse(layout=layout)


def _get(out: Any, field: str, kind: Any) -> Any:
    """A field of a `HeteroSamplerOutput`, or of a `SamplerOutput`, whose edge type is None."""
    values = getattr(out, field)
    return values.get(kind) if isinstance(values, dict) else values


def _put(out: Any, field: str, kind: Any, value: Any) -> None:
    setattr(out, field, value if kind is None else getattr(out, field) | {kind: value})


def _edges_of(out: Any, name: Any) -> tuple[Tensor, Tensor]:
    """The positions of their sources and of their targets."""
    return _get(out, "row", name), _get(out, "col", name)


def _select_edges(out: Any, name: Any, index: Tensor) -> None:
    for field in ("row", "col", "edge"):
        if (values := _get(out, field, name)) is not None:
            _put(out, field, name, values[index])


class _Conversion:
    """A loader's two transforms, around the user's own."""

    def __init__(self, stores: dict[Any, Any], of_output: Callable[..., Any] | None, of_batch: Any) -> None:
        self.forms = {name: (store.adj_t.layout, "edge_index" in store) for name, store in stores.items()}
        self.of_output, self.of_batch = of_output, of_batch

    def sort(self, out: Any) -> Any:
        """Into the matrix's order, which the other attributes of edges then have too. Hops stay together."""
        out = out if self.of_output is None else self.of_output(out)
        for name in self.forms:
            _select_edges(out, name, lexsort(list(_edges_of(out, name))))
        return out

    def restore(self, batch: Any) -> Any:
        for name, (layout, had_edge_index) in self.forms.items():
            store = batch if name is None else batch[name]
            sizes = [len((batch if name is None else batch[name[end]]).n_id) for end in (0, 2)]
            store.adj_t = _matrix(store.edge_index, store.get(_VALUES), (sizes[0], sizes[1]), layout)
            del store[_VALUES]
            if not had_edge_index:
                del store["edge_index"]
        return batch if self.of_batch is None else self.of_batch(batch)


def with_edge_lists(arguments: dict[str, Any]) -> dict[str, Any]:
    """A loader's arguments, changed so that PyG can build the batches."""
    data = arguments["data"]
    stores = {} if isinstance(data, (tuple, list)) else _edge_stores(data)
    stores = {name: store for name, store in stores.items() if isinstance(store.get("adj_t"), Tensor)}
    if not stores:
        return arguments
    conversion = _Conversion(stores, arguments.get("transform_sampler_output"), arguments.get("transform"))
    listed = copy.copy(data)
    if None in stores:
        listed.num_nodes = data.num_nodes
    for name, store in _edge_stores(listed).items():
        if name in stores:
            store.edge_index, store[_VALUES] = entries_of(store.adj_t)
            del store["adj_t"]
    return arguments | {"data": listed, "transform_sampler_output": conversion.sort, "transform": conversion.restore}
