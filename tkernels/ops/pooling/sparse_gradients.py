"""The sparse gradients of pooled tables, for `gather_cat(..., offsets=..., sparse=True)`.

Such a gradient has one row for each index, as that of a sparse `embedding` has. Repeated rows are not added up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.core.private import torch_internals
from tkernels.ops.pooling import gradients
from tkernels.ops.pooling import offsets as bag_offsets
from tkernels.ops.pooling.bag_kernel import sum_dtype
from tkernels.ops.pooling.gather_reduce import table_gradient

Tensors = Sequence[Tensor]


class PooledTable(NamedTuple):
    """What a backward pass knows of one table."""

    grad: Tensor  # Of this table's columns of the output.
    rows: int
    table: Tensor | None  # Saved only for `max`.
    index: Tensor  # type: ignore[assignment]
    offsets: Tensor


def of_tables(pooled_tables: Sequence[PooledTable], reduce: str) -> list[Tensor]:
    """The sparse gradient of each table."""
    # The graph op below is only for tracers. It has no gradient of its own, so it cannot serve a higher order.
    if torch.is_grad_enabled() or not torch_internals.dispatch_mode_count():
        return [_of_one_table(pooled, reduce) for pooled in pooled_tables]

    grads, rows, tables, indices, offsets = zip(*pooled_tables, strict=True)
    parts = torch.ops.tkernels._sparse_bag_gradients(grads, tables, indices, offsets, reduce)
    values, picked_rows = parts[::2], parts[1::2]
    return list(map(gradients.as_sparse, values, picked_rows, rows))


def used_rows(index: Tensor, offsets: Tensor) -> Tensor:
    """`index`, where each position that lies in no bag is given a row that some bag does use (or else row 0).

    A sparse optimizer updates every row that a gradient names, even with zeros. So an unused row must not be named.
    """
    if not index.shape[0]:
        return index
    bag = bag_offsets.bag_of_each(offsets, index.shape[0])
    is_used = bag_offsets.in_a_bag(bag, offsets)
    some_used_row = torch.where(is_used, index, 0).max()
    return torch.where(is_used, index, some_used_row)


def _of_one_table(pooled: PooledTable, reduce: str) -> Tensor:
    grad, rows, table, index, offsets = pooled
    can_read_offsets = grad.is_cpu and type(offsets) is Tensor and not torch_internals.dispatch_mode_count()
    if can_read_offsets:  # Leave out the positions that lie in no bag.
        first, last = offsets[0].item(), offsets[-1].item()
        index = index[first:last]
        offsets = offsets - first
    else:
        index = used_rows(index, offsets)
    return gradients.as_sparse(_of_picked_rows(grad, table, index, offsets, reduce), index, rows)


def _of_picked_rows(grad: Tensor, table: Tensor | None, index: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    """The dense gradient of `table[index]`."""
    count = index.shape[0]
    if reduce == "max" or 0 in (count, *grad.shape):
        # Treat the picked rows as a table of their own, from which each row is picked once.
        picked = None if table is None else table.detach().index_select(0, index)
        positions = torch.arange(count, device=index.device)
        return table_gradient(grad, count, picked, positions, offsets, reduce)

    if reduce == "mean":
        bag_sizes = (offsets[1:] - offsets[:-1]).clamp(min=1).to(sum_dtype(grad.dtype))
        grad = (grad / bag_sizes[:, None]).to(grad)
    return _repeat_over_bags(grad, offsets, count)


def _repeat_over_bags(grad: Tensor, offsets: Tensor, count: int) -> Tensor:
    """For each of an index's `count` positions, its bag's row of `grad`, or zeros if it lies in no bag."""
    # The positions before the first bag and after the last form two extra bags, whose rows are zeros.
    bounds = torch.cat([offsets.new_zeros(1), offsets, offsets.new_full((1,), count)])
    bag = torch.repeat_interleave(bounds[1:] - bounds[:-1], output_size=count)
    return torch.nn.functional.pad(grad, (0, 0, 1, 1)).index_select(0, bag)


# The op that a compiled graph holds. It covers all tables at once. If their backward were traced instead, each table
# would search its offsets once for every index.


def _values_and_rows(grads: Tensors, tables: Any, indices: Tensors, offsets: Tensors, reduce: str) -> list[Tensor]:
    """The values and the row numbers of the first table's gradient, then those of the second, and so on.

    A graph must know their lengths in advance, so positions that lie in no bag are kept.
    """
    parts = []
    for grad, table, index, bounds in zip(grads, tables, indices, offsets, strict=True):
        are_all_used = bounds.is_cpu and bounds[0].item() == 0 and bounds[-1].item() == index.shape[0]
        # The index is cloned because an op's result must not alias its input.
        rows = index.clone(memory_format=torch.contiguous_format) if are_all_used else used_rows(index, bounds)
        values = _of_picked_rows(grad, table, rows, bounds, reduce).contiguous()
        parts += [values, rows]
    return parts


def _fake_values_and_rows(grads: Tensors, tables: Any, indices: Tensors, offsets: Tensors, reduce: str) -> list[Tensor]:
    parts = []
    for grad, index in zip(grads, indices, strict=True):
        values = grad.new_empty((index.shape[0], grad.shape[1]))
        parts += [values, index.new_empty(index.shape)]
    return parts


# It holds the ops that appear only in compiled graphs with sparse gradients.
LIBRARY = torch.library.Library("tkernels", "FRAGMENT")
LIBRARY.define(
    "_sparse_bag_gradients(Tensor[] grads, Tensor?[] tables, Tensor[] indices, Tensor[] offsets, str reduce)"
    " -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("_sparse_bag_gradients", torch_internals.hidden_from_dynamo(_values_and_rows), "CompositeExplicitAutograd")
torch.library.register_fake("tkernels::_sparse_bag_gradients", _fake_values_and_rows, lib=LIBRARY)
