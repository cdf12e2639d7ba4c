"""Paddle's forms of the ops, on torch tensors. docs/reference/dialects.md lists how they differ."""

from collections.abc import Sequence
from typing import Any

import torch

from tkernels.core.private.torch_internals import hidden_from_dynamo
from tkernels.ops.concats.cat import cat, cat_op, of_one_dtype
from tkernels.ops.gathers.gather_nd import gather_nd_op
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.ops.numbering.reindex import as_op, reindex, reindex_op
from tkernels.ops.sampling.graph import unread_graph
from tkernels.ops.sampling.sample_neighbors import draw_random_seed, sample_hop
from tkernels.ops.sampling.sampling_op import sample_op
from tkernels.ops.searches.bucketize import bucketize_op
from tkernels.shapes import dialects, infermeta
from tkernels.shapes.sampling import checked_fanout
from tkernels.shapes.sizes import require_index, require_tensors
from tkernels.shapes.symbolic import is_certain

__all__ = ["bucketize", "concat", "gather", "gather_nd", "reindex_graph", "reindex_heter_graph", "sample_neighbors"]

Tensor = torch.Tensor


def gather(x: Tensor, index: Tensor, axis: int | Tensor | None = None) -> Tensor:
    """Slices of `x` along `axis`, 0 by default. Negative indices wrap.

    `index` has shape `[N]` or `[N, 1]`, or is 0-D, which drops the axis. `axis` may be a one-element tensor.
    """
    axis = dialects.axis_of("x", x, 0 if axis is None else dialects.axis_value(axis))
    dialects.check_paddle_index(index)
    result: Tensor = index_select_op(x, axis, _flat(index), True)
    return result


def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    """Slices of `x` chosen by the tuples in the last dimension of `index`. Negative indices wrap."""
    infermeta.gather_nd(x, index)
    result: Tensor = gather_nd_op(x, index)
    return result


def concat(x: Sequence[Tensor], axis: int | Tensor = 0) -> Tensor:
    """Join tensors of one dtype and one rank. `axis` may be a one-element tensor."""
    return cat(x, dialects.concat_axis("x", x, dialects.axis_value(axis)))


def bucketize(x: Tensor, sorted_sequence: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    """The bucket of each value among 1-D boundaries. Both are floats, int32 or int64, and may differ in dtype."""
    infermeta.bucketize(x, sorted_sequence, out_int32, right)
    if x.ndim == 0:  # torch would narrow a 0-D value to the dtype of the boundaries; Paddle does not.
        return bucketize(x.unsqueeze(0), sorted_sequence, out_int32, right).squeeze(0)
    result: Tensor = bucketize_op(x, sorted_sequence, bool(out_int32), bool(right))
    return result


def _of_one_type(function: Any, *op_args: Any) -> Any:
    return as_op(lambda x, neighbors, counts, **buffers: function(x, *neighbors, *counts, **buffers), *op_args)


def reindex_graph(
    x: Tensor,
    neighbors: Tensor,
    count: Tensor,
    value_buffer: Tensor | None = None,
    index_buffer: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`tkernels.reindex` for one edge type: `(reindex_src, reindex_dst, out_nodes)`.

    Every tensor has shape `[N]` or `[N, 1]`, `x` is not empty and `count` is int32. One buffer alone is ignored.
    """
    return _reindex(x, [neighbors], [count], value_buffer, index_buffer)


def reindex_heter_graph(
    x: Tensor,
    neighbors: Sequence[Tensor],
    count: Sequence[Tensor],
    value_buffer: Tensor | None = None,
    index_buffer: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`reindex_graph` with one tensor in `neighbors` and in `count` for each edge type. All share one numbering."""
    require_tensors("neighbors", neighbors)
    require_tensors("count", count)
    return _reindex(x, neighbors, count, value_buffer, index_buffer)


def _takes_every_edge(function: Any, graph: Any, seeds: Tensor, *_: object) -> None:
    """Its draws follow torch's generator, so only this case has an answer to check."""
    colptr, row, *_rest = graph
    neighbors, counts = function(row.long(), colptr, seeds)
    columns = [row[slice(*colptr[seed : seed + 2].tolist())] for seed in seeds.tolist()]
    if counts.tolist() != [*map(len, columns)] or not torch.equal(neighbors, torch.cat(columns).long()):
        raise AssertionError("sample_size=-1 does not give each node's in-edges")


@hidden_from_dynamo
def sample_neighbors(
    row: Tensor,
    colptr: Tensor,
    input_nodes: Tensor,
    sample_size: int = -1,
    eids: Tensor | None = None,
    return_eids: bool = False,
    perm_buffer: Tensor | None = None,
    name: str | None = None,
) -> tuple[Tensor, ...]:
    """Up to `sample_size` in-edges of each node, none twice: `(out_neighbors, out_count)`, then `out_eids` if asked.

    Node v's in-edges come from `row[colptr[v]:colptr[v + 1]]`, and -1 takes them all. The tensors have shape `[N]` or
    `[N, 1]` and one dtype, int32 or int64; `out_count` is int32. `torch.manual_seed` repeats a sample. `perm_buffer`
    and `name` are ignored.
    """
    require_index("row", row)
    if return_eids and eids is None:
        raise ValueError("return_eids needs eids")
    eids = _vector("eids", eids) if return_eids and eids is not None else None
    row, colptr, input_nodes = _vector("row", row), _vector("colptr", colptr), _vector("input_nodes", input_nodes)
    for label, tensor in {"colptr": colptr, "input_nodes": input_nodes, "eids": eids}.items():
        if tensor is not None and tensor.dtype != row.dtype:
            raise TypeError(f"{label} must have the dtype of row, {row.dtype}, not {tensor.dtype}")
    if eids is not None and len(eids) != len(row):
        raise ValueError(f"eids has {len(eids)} entries, but row has {len(row)}")
    fanout = checked_fanout("sample_size", sample_size)
    hop = sample_hop(unread_graph(row, colptr), input_nodes, fanout, random_seed=draw_random_seed(), stream=0)
    result = hop.neighbors.to(row.dtype), hop.counts.int()
    return result if eids is None else (*result, index_select_op(eids, 0, hop.edges, False))


def _reindex(
    x: Tensor,
    neighbors: Sequence[Tensor],
    counts: Sequence[Tensor],
    value_buffer: Tensor | None,
    index_buffer: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    x = _vector("x", x)
    if is_certain(x.shape[0] == 0):
        raise ValueError("x must hold at least one node")
    for count in counts:
        dialects.require_dtype("count", count, (torch.int32,))
    args = (x, [_vector("neighbors", ids) for ids in neighbors], [_vector("count", count) for count in counts])
    if value_buffer is None or index_buffer is None:
        return reindex(*args)
    return reindex(
        *args, value_buffer=_vector("value_buffer", value_buffer), index_buffer=_vector("index_buffer", index_buffer)
    )


def _vector(name: str, tensor: Tensor) -> Tensor:
    dialects.require_vector(name, tensor)
    return _flat(tensor)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.squeeze(1) if tensor.ndim == 2 else tensor


index_select_op.serves(gather, checked_as=lambda function, input, dim, index, _: function(input, index, dim))
gather_nd_op.serves(gather_nd, checked_as=lambda function, input, index, _: function(input, index))
cat_op.serves(concat, checked_as=of_one_dtype)
bucketize_op.serves(bucketize, checked_as=lambda function, x, edges, *flags: function(x.float(), edges.float(), *flags))
reindex_op.serves(reindex_graph, checked_as=_of_one_type)
reindex_op.serves(reindex_heter_graph, checked_as=as_op)
sample_op.serves(sample_neighbors, checked_as=_takes_every_edge)
