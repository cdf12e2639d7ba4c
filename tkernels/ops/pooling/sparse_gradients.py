"""The gradients of `gather_cat(..., sparse=True)`.

Such a gradient has one row for each index, as that of a sparse `embedding` has. Repeated rows are not added up, and
padding is left out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.bridge import Gradient, current_backend, in_dtype
from tkernels.core.arguments import are_plain_on_cpu
from tkernels.core.private import torch_internals
from tkernels.ops.pooling import gradients, on_cpu, saved_lookups
from tkernels.ops.pooling import offsets as bag_offsets
from tkernels.ops.pooling.bag_kernel import sum_dtype
from tkernels.ops.pooling.gather_reduce import table_gradient
from tkernels.ops.pooling.saved_lookups import Lookups, Offsets, Paddings, PooledTable

Tensors = Sequence[Tensor]


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    lookups = saved_lookups.restore(ctx)
    if not torch.is_grad_enabled():  # Neither the graph's op nor the CPU loop can serve a higher order.
        if torch_internals.dispatch_mode_count() and lookups.is_pooled:
            return _by_graph_op(lookups, grad)
        if (parts := _by_cpu_loop(lookups, grad)) is not None:
            return [
                torch.sparse_coo_tensor(rows, values, shape, check_invariants=False) if is_wanted else None
                for rows, values, shape, is_wanted in zip(*parts, lookups.shapes, lookups.are_wanted, strict=True)
            ]

    if not lookups.is_pooled:
        return _of_one_hot_tables(lookups, grad)
    return [each and gradients.as_sparse(*_values_and_rows(each), each.rows) for each in lookups.tables(grad)]


GRADIENT = Gradient(_backward, saved_lookups.save)


def _by_cpu_loop(lookups: Lookups, grad: Tensor) -> tuple[list[Tensor], list[Tensor]] | None:
    if current_backend() != "auto" or torch_internals.is_traced() or not are_plain_on_cpu([grad]):
        return None
    if lookups.dtypes.count(grad.dtype) < len(lookups.dtypes):
        return None
    return on_cpu.spread(grad, lookups)


def _of_one_hot_tables(lookups: Lookups, grad: Tensor) -> list[Tensor | None]:
    grads = grad.split([shape[1] for shape in lookups.shapes], dim=1)
    return [
        gradients.as_sparse(in_dtype(grads[at], lookups.dtypes[at]), lookups.indices[at], shape[0])
        if lookups.are_wanted[at]
        else None
        for at, shape in enumerate(lookups.shapes)
    ]


def used_rows(index: Tensor, offsets: Tensor, padding: int | None = None) -> Tensor:
    """`index`, where each position that lies in no bag is given the padding, or else a row that some bag does use.

    A sparse optimizer updates every row that a gradient names, even with zeros. So an unused row must not be named.
    If there is no padding and all bags are empty, row 0 has to do.
    """
    if not index.shape[0]:
        return index
    bag = bag_offsets.bag_of_each(offsets, index.shape[0])
    is_used = bag_offsets.in_a_bag(bag, offsets)
    return torch.where(is_used, index, torch.where(is_used, index, 0).max() if padding is None else padding)


def _values_and_rows(pooled: PooledTable, *, keeps_length: bool = False) -> tuple[Tensor, Tensor]:
    """One table's gradient. With `keeps_length` and no padding, it has a row even for an index that lies in no bag."""
    grad, _, table, index, offsets, reduce, padding = pooled
    can_read_offsets = grad.is_cpu and type(offsets) is Tensor and not torch_internals.dispatch_mode_count()
    if can_read_offsets and not keeps_length:  # Leave out the positions that lie in no bag.
        first, last = offsets[0].item(), offsets[-1].item()
        index, offsets = index[first:last], offsets - first
    else:
        index = used_rows(index, offsets, padding)

    if padding is not None:  # The length depends on the data, so the host waits for a GPU, as it does in torch.
        index, offsets = index[index != padding], bag_offsets.without_padding(index, offsets, padding)
    return _of_picked_rows(grad, table, index, offsets, reduce), index


def _of_picked_rows(grad: Tensor, table: Tensor | None, index: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    """The dense gradient of `table[index]`."""
    count = index.shape[0]
    if reduce == "max" or 0 in (count, *grad.shape):
        # Treat the picked rows as a table of their own, from which each row is picked once.
        picked = None if table is None else table.detach().index_select(0, index)
        positions = torch.arange(count, device=index.device)
        return table_gradient(grad, count, picked, positions, offsets, reduce)

    if reduce == "mean":
        bag_sizes = bag_offsets.bag_sizes(index, offsets).clamp(min=1).to(sum_dtype(grad.dtype))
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


def _by_graph_op(lookups: Lookups, grad: Tensor) -> list[Tensor | None]:
    widths = [shape[1] for shape in lookups.shapes]
    parts = torch.ops.tkernels._sparse_bag_gradients(
        grad,
        widths,
        lookups.are_wanted,
        lookups.kept_tables,
        lookups.indices,
        lookups.offsets,
        lookups.reduce,
        lookups.paddings,
    )
    grads: list[Tensor | None] = [None] * len(widths)
    wanted = [at for at, is_wanted in enumerate(lookups.are_wanted) if is_wanted]
    for at, values, rows in zip(wanted, parts[::2], parts[1::2], strict=True):
        values = values.to(lookups.dtypes[at])
        grads[at] = torch.sparse_coo_tensor(rows[None], values, lookups.shapes[at], check_invariants=False)
    return grads


def _graph_op(
    grad: Tensor,
    widths: Sequence[int],
    are_wanted: Sequence[bool],
    tables: Sequence[Tensor | None],
    indices: Tensors,
    offsets: Offsets,
    reduce: str,
    paddings: Paddings,
) -> list[Tensor]:
    """The values and the row numbers of the first wanted gradient, then those of the second, and so on.

    A graph must know their lengths in advance, unless a table has padding.
    """
    shapes = [(0, width) for width in widths]  # The tables' lengths are not needed here.
    lookups = Lookups(shapes, [grad.dtype] * len(widths), are_wanted, tables, indices, offsets, reduce, paddings)
    wanted = [at for at, is_wanted in enumerate(are_wanted) if is_wanted]

    if (by_loop := _by_cpu_loop(lookups, grad)) is not None:
        rows, values = by_loop
        if all(lookups.has_padding(at) or values[at].shape[0] == indices[at].shape[0] for at in wanted):
            return [part for at in wanted for part in (values[at], rows[at][0])]

    parts = []
    for each in filter(None, lookups.tables(grad)):
        own_values, own_rows = _values_and_rows(each, keeps_length=True)
        parts += [own_values.contiguous(), own_rows.to(torch.int64, copy=True)]  # A result must not alias an input.
    return parts


def _fake_graph_op(
    grad: Tensor,
    widths: Sequence[int],
    are_wanted: Sequence[bool],
    tables: Sequence[Tensor | None],
    indices: Tensors,
    offsets: Offsets,
    reduce: str,
    paddings: Paddings,
) -> list[Tensor]:
    parts = []
    for at, padding in enumerate(saved_lookups.paddings_or_none(paddings, len(widths))):
        if are_wanted[at]:
            length = indices[at].shape[0] if padding is None else torch.library.get_ctx().new_dynamic_size()
            parts += [grad.new_empty((length, widths[at])), grad.new_empty(length, dtype=torch.int64)]
    return parts


# It holds the ops that appear only in compiled graphs with sparse gradients.
LIBRARY = torch.library.Library("tkernels", "FRAGMENT")
LIBRARY.define(
    "_sparse_bag_gradients(Tensor grad, SymInt[] widths, bool[] are_wanted, Tensor?[] tables, Tensor[] indices,"
    " Tensor?[] offsets, str reduce, SymInt[]? paddings) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("_sparse_bag_gradients", torch_internals.hidden_from_dynamo(_graph_op), "CompositeExplicitAutograd")
torch.library.register_fake("tkernels::_sparse_bag_gradients", _fake_graph_op, lib=LIBRARY)
