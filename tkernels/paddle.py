"""Paddle's versions of the ops, which take torch tensors. docs/reference/dialects.md says how they differ.

Each function checks its arguments by Paddle's rules, and then calls one of our ops.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.core.private.torch_internals import hidden_from_dynamo
from tkernels.ops.concats.cat import call_with_one_dtype, cat, cat_op
from tkernels.ops.gathers.gather_nd import gather_nd_op
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.ops.numbering.reindex import call_as_op, reindex, reindex_op
from tkernels.ops.sampling.graph import unread_graph
from tkernels.ops.sampling.sample_neighbors import draw_random_seed, sample_hop
from tkernels.ops.sampling.sampling_op import sample_op
from tkernels.ops.searches.bucketize import bucketize_op
from tkernels.shapes import dialects, infermeta
from tkernels.shapes.sampling import checked_fanout
from tkernels.shapes.sizes import require_index, require_tensors
from tkernels.shapes.symbolic import is_certain

__all__ = ["bucketize", "concat", "gather", "gather_nd", "reindex_graph", "reindex_heter_graph", "sample_neighbors"]


# Tensor ops


def gather(x: Tensor, index: Tensor, axis: int | Tensor | None = None) -> Tensor:
    """The slices of `x` that `index` picks along `axis`. Negative indices count from the end.

    Args:
        index: A tensor of shape `[N]` or `[N, 1]`, or a 0-D tensor, which drops the axis from the result.
        axis: An int or a tensor of one element. It is 0 by default.
    """
    axis = 0 if axis is None else dialects.axis_value(axis)
    axis = dialects.axis_of("x", x, axis)
    dialects.check_paddle_index(index)
    wraps = True
    result: Tensor = index_select_op(x, axis, _squeeze_column(index), wraps)
    return result


def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    """The slices of `x` picked by the tuples in the last dimension of `index`. Negative indices count from the end."""
    infermeta.gather_nd(x, index)  # Checks the arguments.
    result: Tensor = gather_nd_op(x, index)
    return result


def concat(x: Sequence[Tensor], axis: int | Tensor = 0) -> Tensor:
    """Join tensors that all have the same dtype and the same rank. `axis` is an int or a tensor of one element."""
    dim = dialects.concat_axis("x", x, dialects.axis_value(axis))
    return cat(x, dim)


def bucketize(x: Tensor, sorted_sequence: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    """The bucket of each value of `x` among the boundaries in `sorted_sequence`, which is 1-D.

    Each of the two tensors holds floats, int32 or int64. Their dtypes may differ.
    """
    infermeta.bucketize(x, sorted_sequence, out_int32, right)  # Checks the arguments.
    if x.ndim == 0:  # torch would narrow a 0-D value to the dtype of the boundaries, and Paddle does not.
        return bucketize(x.unsqueeze(0), sorted_sequence, out_int32, right).squeeze(0)
    result: Tensor = bucketize_op(x, sorted_sequence, bool(out_int32), bool(right))
    return result


# Graph ops


def reindex_graph(
    x: Tensor,
    neighbors: Tensor,
    count: Tensor,
    value_buffer: Tensor | None = None,
    index_buffer: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`tkernels.reindex` for one edge type. It returns `(reindex_src, reindex_dst, out_nodes)`.

    Every tensor has shape `[N]` or `[N, 1]`. `x` must not be empty, and `count` must be int32. The buffers are used
    only if both are given.
    """
    return _reindex(x, [neighbors], [count], value_buffer, index_buffer)


def reindex_heter_graph(
    x: Tensor,
    neighbors: Sequence[Tensor],
    count: Sequence[Tensor],
    value_buffer: Tensor | None = None,
    index_buffer: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`reindex_graph` for several edge types, which share one numbering of the nodes.

    `neighbors` and `count` each hold one tensor for each edge type.
    """
    require_tensors("neighbors", neighbors)
    require_tensors("count", count)
    return _reindex(x, neighbors, count, value_buffer, index_buffer)


def _reindex(
    x: Tensor,
    neighbors: Sequence[Tensor],
    counts: Sequence[Tensor],
    value_buffer: Tensor | None,
    index_buffer: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    x = _as_vector("x", x)
    if is_certain(x.shape[0] == 0):
        raise ValueError("x must hold at least one node")
    for count in counts:
        dialects.require_dtype("count", count, (torch.int32,))
    neighbors = [_as_vector("neighbors", ids) for ids in neighbors]
    counts = [_as_vector("count", count) for count in counts]

    if value_buffer is None or index_buffer is None:
        return reindex(x, neighbors, counts)
    value_buffer = _as_vector("value_buffer", value_buffer)
    index_buffer = _as_vector("index_buffer", index_buffer)
    return reindex(x, neighbors, counts, value_buffer=value_buffer, index_buffer=index_buffer)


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
    """Sample up to `sample_size` in-edges of each input node, without replacement. A size of -1 takes them all.

    It returns `(out_neighbors, out_count)`, followed by `out_eids` if `return_eids` is set. `out_count` is int32.

    The sources of node v's in-edges are `row[colptr[v]:colptr[v + 1]]`. Every tensor has shape `[N]` or `[N, 1]`, and
    they all have the same dtype, which is int32 or int64. Use `torch.manual_seed` to repeat a sample. `perm_buffer`
    and `name` are ignored.
    """
    require_index("row", row)
    edge_ids = None
    if return_eids:
        if eids is None:
            raise ValueError("return_eids needs eids")
        edge_ids = _as_vector("eids", eids)
    row = _as_vector("row", row)
    colptr = _as_vector("colptr", colptr)
    input_nodes = _as_vector("input_nodes", input_nodes)

    for label, tensor in (("colptr", colptr), ("input_nodes", input_nodes), ("eids", edge_ids)):
        if tensor is not None and tensor.dtype != row.dtype:
            raise TypeError(f"{label} must have the dtype of row, {row.dtype}, not {tensor.dtype}")
    if edge_ids is not None and len(edge_ids) != len(row):
        raise ValueError(f"eids has {len(edge_ids)} entries, but row has {len(row)}")
    fanout = checked_fanout("sample_size", sample_size)

    graph = unread_graph(row, colptr)
    hop = sample_hop(graph, input_nodes, fanout, random_seed=draw_random_seed(), stream=0)
    out_neighbors = hop.neighbors.to(row.dtype)
    out_count = hop.counts.int()
    if edge_ids is None:
        return out_neighbors, out_count

    dim, wraps = 0, False
    out_eids = index_select_op(edge_ids, dim, hop.edges, wraps)
    return out_neighbors, out_count, out_eids


# Paddle accepts a column, of shape `[N, 1]`, in place of a vector


def _as_vector(name: str, tensor: Tensor) -> Tensor:
    dialects.require_vector(name, tensor)
    return _squeeze_column(tensor)


def _squeeze_column(tensor: Tensor) -> Tensor:
    return tensor.squeeze(1) if tensor.ndim == 2 else tensor


# Declare which op each function runs on, so that `check` tests it. `checked_as` calls it with the op's arguments.


def _call_with_floats(function: Any, input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Any:
    """Paddle's `bucketize` takes fewer dtypes than the op."""
    return function(input.float(), boundaries.float(), out_int32, right)


def _call_with_one_edge_type(function: Any, *op_args: Any) -> Any:
    """`reindex_graph` takes single tensors where the op takes a list with a tensor for each edge type."""

    def taking_lists(x: Tensor, neighbors: Sequence[Tensor], counts: Sequence[Tensor], **buffers: Any) -> Any:
        return function(x, *neighbors, *counts, **buffers)

    return call_as_op(taking_lists, *op_args)


def _check_taking_every_edge(function: Any, graph: Any, seeds: Tensor, *_: object) -> None:
    """`sample_neighbors` draws from torch's generator, so only a call that takes every edge has a known answer."""
    colptr, row, *_rest = graph
    neighbors, counts = function(row.long(), colptr, seeds)

    expected = []
    for seed in seeds.tolist():
        start, stop = colptr[seed : seed + 2].tolist()
        expected.append(row[start:stop])
    expected_counts = [len(sources) for sources in expected]
    if counts.tolist() != expected_counts or not torch.equal(neighbors, torch.cat(expected).long()):
        raise AssertionError("sample_size=-1 does not give each node's in-edges")


index_select_op.serves(gather, checked_as=lambda function, input, dim, index, wraps: function(input, index, dim))
gather_nd_op.serves(gather_nd, checked_as=lambda function, input, index, batch_dims: function(input, index))
cat_op.serves(concat, checked_as=call_with_one_dtype)
bucketize_op.serves(bucketize, checked_as=_call_with_floats)
reindex_op.serves(reindex_graph, checked_as=_call_with_one_edge_type)
reindex_op.serves(reindex_heter_graph, checked_as=call_as_op)
sample_op.serves(sample_neighbors, checked_as=_check_taking_every_edge)
