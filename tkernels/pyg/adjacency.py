"""Support for edges that are stored as `adj_t`, a sparse matrix with a row for each target.

PyG can build a batch's `adj_t` only as torch-sparse's `SparseTensor`. So if the data's matrix has one of torch's own
sparse layouts, PyG is given the edges as an `edge_index`, and each batch's `edge_index` is turned back into a matrix.

A `Data` has no edge types, so here its one edge store is named None.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.utils import lexsort, to_edge_index

# The attribute that carries the matrix's values through PyG. If there are as many nodes as edges, PyG takes an
# attribute to belong to the edges only if its name has the word "edge".
_VALUES = "edge_values_of_adj_t"
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def with_edge_lists(arguments: dict[str, Any]) -> dict[str, Any]:
    """A loader's arguments, with each of torch's sparse matrices replaced by an `edge_index`.

    The two transforms are wrapped, so that the batches have matrices again.
    """
    data = arguments["data"]
    if isinstance(data, (tuple, list)):  # A `FeatureStore` and a `GraphStore`.
        return arguments
    stores = {name: store for name, store in _edge_stores(data).items() if isinstance(store.get("adj_t"), Tensor)}
    if not stores:
        return arguments

    conversion = _Conversion(stores, arguments.get("transform_sampler_output"), arguments.get("transform"))
    listed = copy.copy(data)
    if None in stores:  # The matrix may be all that gives the number of nodes.
        listed.num_nodes = data.num_nodes
    for name, store in _edge_stores(listed).items():
        if name in stores:
            store.edge_index, store[_VALUES] = entries_of(store.adj_t)
            del store["adj_t"]
    return arguments | {"data": listed, "transform_sampler_output": conversion.sort, "transform": conversion.restore}


def entries_of(adj_t: Any) -> tuple[Tensor, Tensor]:
    """A matrix's `edge_index` and its values, in the order in which it stores them."""
    if isinstance(adj_t, Tensor):
        if adj_t.layout not in _LAYOUTS:
            raise TypeError(f"adj_t must be a sparse COO, CSR or CSC matrix, not {adj_t.layout}")
        if adj_t.is_sparse:
            adj_t = adj_t.coalesce()
    transposed, values = to_edge_index(adj_t)
    return transposed.flip(0), values


def _edge_stores(data: Any) -> dict[Any, Any]:
    return dict(data.edge_items()) if isinstance(data, HeteroData) else {None: data}


class _Conversion:
    """The two transforms that turn a batch's edges back into matrices. Each also runs the user's own transform.

    Args:
        stores: The edge stores that have a matrix, by edge type.
        of_output: The user's `transform_sampler_output`, or None.
        of_batch: The user's `transform`, or None.
    """

    def __init__(self, stores: dict[Any, Any], of_output: Callable[..., Any] | None, of_batch: Any) -> None:
        # For each edge type: its matrix's layout, and whether the data has an `edge_index` beside the matrix.
        self.forms = {name: (store.adj_t.layout, "edge_index" in store) for name, store in stores.items()}
        self.of_output = of_output
        self.of_batch = of_batch

    def sort(self, out: Any) -> Any:
        """Sort the sampler's edges by target and then by source, which is the matrix's order.

        PyG then gathers the other attributes of the edges in that order too. The edges of each hop stay together.
        """
        if self.of_output is not None:
            out = self.of_output(out)
        for name in self.forms:
            order = lexsort([_get_field(out, "row", name), _get_field(out, "col", name)])
            for field in ("row", "col", "edge"):
                values = _get_field(out, field, name)
                if values is not None:
                    _set_field(out, field, name, values[order])
        return out

    def restore(self, batch: Any) -> Any:
        """Give a finished batch its matrices."""
        for name, (layout, had_edge_index) in self.forms.items():
            if name is None:
                store = sources = targets = batch
            else:
                store, sources, targets = batch[name], batch[name[0]], batch[name[2]]
            store.adj_t = _matrix(store.edge_index, store.get(_VALUES), len(sources.n_id), len(targets.n_id), layout)
            del store[_VALUES]
            if not had_edge_index:
                del store["edge_index"]
        return batch if self.of_batch is None else self.of_batch(batch)


def _matrix(
    edge_index: Tensor, values: Tensor | None, num_sources: int, num_targets: int, layout: torch.layout
) -> Tensor:
    """The `adj_t` of edges that are sorted by target.

    An edge that was drawn twice has two entries in a CSR matrix. In the other layouts, the two are added up.
    """
    source, target = edge_index
    if values is None:
        values = torch.ones(len(source), device=source.device)
    shape = (num_targets, num_sources, *values.shape[1:])
    if layout is torch.sparse_csr:
        row_starts = torch.searchsorted(target, torch.arange(num_targets + 1, device=target.device))
        return torch.sparse_csr_tensor(row_starts, source, values, shape, check_invariants=False)
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, shape, check_invariants=False).coalesce()
    return matrix.to_sparse(layout=layout)


def _get_field(out: Any, field: str, edge_type: Any) -> Any:
    """A field of a `SamplerOutput`, or one edge type's part of a field of a `HeteroSamplerOutput`."""
    values = getattr(out, field)
    return values.get(edge_type) if isinstance(values, dict) else values


def _set_field(out: Any, field: str, edge_type: Any, value: Any) -> None:
    if edge_type is None:
        setattr(out, field, value)
    else:
        setattr(out, field, getattr(out, field) | {edge_type: value})
