"""The op behind `gather_cat` with `offsets`: `cat([gather_reduce(t, i, o) for each table], dim=1)`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import in_dtype, saveable
from tkernels.bridge.gradients import Gradient
from tkernels.core.keys import Key, bucket
from tkernels.core.private import torch_internals
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.pooling import bag_kernel, gradients, in_torch, random_bags
from tkernels.ops.pooling import offsets as bag_offsets
from tkernels.ops.pooling.bag_kernel import TABLES_PER_LAUNCH, Bags
from tkernels.ops.pooling.gather_reduce import table_gradient
from tkernels.ops.random_inputs import Draw, dtypes_in

Tensors = Sequence[Tensor]
# One table's part of a backward: its gradient, its count of rows, the table if it was saved, its index and its offsets.
_Call = tuple[Tensor, int, Tensor | None, Tensor, Tensor]

# For the entries that only compiled graphs with sparse gradients hold.
LIBRARY = torch.library.Library("tkernels", "FRAGMENT")


def _meta(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str) -> shapes.TensorMeta:
    return shapes.gather_cat(tables, indices, offsets=offsets, reduce=reduce)


def _each_table(pool: Any, tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str) -> Tensor:
    each = enumerate(zip(tables, indices, offsets, strict=True))
    return torch.cat([pool(*bags, reduce, None, f"offsets[{at}]") for at, bags in each], dim=1)


def _on_cpu(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str) -> Tensor:
    """The usual offsets are checked all at once: table by table, that would cost a twentieth of the work."""
    bounds = torch.stack(list(offsets)).numpy()
    are_whole = not bounds[:, 0].any() and bounds[:, -1].tolist() == [index.shape[0] for index in indices]
    if not are_whole or (bounds[:, 1:] < bounds[:, :-1]).any():
        return _each_table(in_torch.on_cpu, tables, indices, offsets, reduce)
    return torch.cat(
        [in_torch.on_cpu(*bags, reduce, None, None) for bags in zip(tables, indices, offsets, strict=True)], 1
    )


def _key(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str) -> Key:
    picks = sum([index.shape[0] for index in indices]) // len(indices)
    return {**random_bags.key_of(tables, picks, offsets[0].shape[0] - 1, reduce), "pieces": bucket(len(tables))}


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Any, ...]:
    draw, dtypes = Draw(device, seed), dtypes_in(key)
    each = [random_bags.bags_for(key, draw, dtypes[at % len(dtypes)])[:3] for at in range(int(key["pieces"]))]
    return *map(list, zip(*each, strict=True)), key["reduce"]


def _bytes_moved(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str) -> int:
    row_bytes = sum([table.shape[1] for table in tables]) * max([table.itemsize for table in tables])
    return sum(map(random_bags.bytes_read, tables, indices, offsets)) + (offsets[0].shape[0] - 1) * row_bytes


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tables, indices, offsets, ctx.reduce, *sparse = inputs
    ctx.tables, ctx.sparse = [(table.shape, table.dtype) for table in tables], bool(sparse)
    ctx.save_for_backward(*map(saveable, [*indices, *offsets, *(tables if ctx.reduce == "max" else ())]))


def used_rows(index: Tensor, offsets: Tensor) -> Tensor:
    """The index, with a row that is used in each place that lies in no bag. A sparse optimiser then sees no other."""
    if not index.shape[0]:
        return index
    is_used = bag_offsets.in_a_bag(bag_offsets.bag_of_each(offsets, index.shape[0]), offsets)
    return torch.where(is_used, index, torch.where(is_used, index, 0).max())


def _picked_gradient(grad: Tensor, table: Any, index: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    """The gradient of `table[index]`. Only `max` needs the table."""
    count = index.shape[0]
    if reduce == "max" or 0 in (count, *grad.shape):
        picked = None if table is None else table.detach().index_select(0, index)
        places = torch.arange(count, device=index.device)
        return table_gradient(grad, count, picked, places, offsets, reduce, None)
    if reduce == "mean":
        grad = (grad / (offsets[1:] - offsets[:-1]).clamp(min=1).to(bag_kernel.sum_dtype(grad.dtype))[:, None]).to(grad)
    return in_torch.spread(grad, offsets, count)


def _sparse_gradient(grad: Tensor, rows: int, table: Any, index: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    """It has a row for each index. Where the offsets are at hand, the places that lie in no bag are left out."""
    if grad.is_cpu and type(offsets) is Tensor and not torch_internals.dispatch_mode_count():
        first, last = offsets[0].item(), offsets[-1].item()
        index, offsets = index[first:last], offsets - first
    else:
        index = used_rows(index, offsets)
    return gradients.as_sparse(_picked_gradient(grad, table, index, offsets, reduce), index, rows)


def _sparse_parts(grads: Tensors, tables: Any, indices: Tensors, offsets: Tensors, reduce: str) -> list[Tensor]:
    """The values and then the rows of each sparse gradient. A graph must know their lengths, so none is cut."""
    parts = []
    for grad, table, index, bounds in zip(grads, tables, indices, offsets, strict=True):
        is_whole = bounds.is_cpu and bounds[0].item() == 0 and bounds[-1].item() == index.shape[0]
        # An op's result must have memory of its own.
        rows = index.clone(memory_format=torch.contiguous_format) if is_whole else used_rows(index, bounds)
        parts += [_picked_gradient(grad, table, rows, bounds, reduce).contiguous(), rows]
    return parts


def _fake_sparse_parts(grads: Tensors, tables: Any, indices: Tensors, offsets: Tensors, reduce: str) -> list[Tensor]:
    parts = []
    for grad, index in zip(grads, indices, strict=True):
        parts += [grad.new_empty((index.shape[0], grad.shape[1])), index.new_empty(index.shape)]
    return parts


# One op in a graph for all the tables: traced, each would search its offsets once for every index.
LIBRARY.define(
    "_sparse_bag_gradients(Tensor[] grads, Tensor?[] tables, Tensor[] indices, Tensor[] offsets, str reduce)"
    " -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("_sparse_bag_gradients", torch_internals.hidden_from_dynamo(_sparse_parts), "CompositeExplicitAutograd")
torch.library.register_fake("tkernels::_sparse_bag_gradients", _fake_sparse_parts, lib=LIBRARY)


def _sparse_gradients(calls: Sequence[_Call], reduce: str) -> list[Tensor]:
    if torch.is_grad_enabled() or not torch_internals.dispatch_mode_count():  # The op has no gradient of its own.
        return [_sparse_gradient(*call, reduce) for call in calls]
    grads, rows, tables, indices, offsets = zip(*calls, strict=True)
    parts = torch.ops.tkernels._sparse_bag_gradients(grads, tables, indices, offsets, reduce)
    return list(map(gradients.as_sparse, parts[::2], parts[1::2], rows))


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    count, saved = len(ctx.tables), ctx.saved_tensors
    calls: dict[int, _Call] = {}
    for at, part in enumerate(grad.split([shape[1] for shape, _ in ctx.tables], dim=1)):
        if ctx.needs_input_grad[0][at]:
            (shape, dtype), (index, offsets, *table) = ctx.tables[at], saved[at::count]
            calls[at] = (in_dtype(part, dtype), shape[0], table[0] if table else None, index, offsets)
    if ctx.sparse:
        found = _sparse_gradients([*calls.values()], ctx.reduce)
    else:
        found = [table_gradient(*call, ctx.reduce, None) for call in calls.values()]
    by_place = dict(zip(calls, found, strict=True))
    return [by_place.get(at) for at in range(count)]


def pooled_gather_cat(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str = "sum") -> Tensor:
    """`gather_cat` with `offsets`."""
    result: Tensor = pooled_gather_cat_op(tables, indices, offsets, reduce)
    return result


def _launch(
    config: Config, out: Tensor, tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str = "sum"
) -> None:
    by_dtypes, column = defaultdict(list), 0
    for table, index, bounds in zip(tables, indices, offsets, strict=True):
        if table.shape[1]:
            by_dtypes[table.dtype, index.dtype, bounds.dtype].append(Bags(table, index, bounds, column))
        column += table.shape[1]
    for alike in by_dtypes.values():
        for first in range(0, len(alike), TABLES_PER_LAUNCH):
            bag_kernel.launch_bags(config, out, alike[first : first + TABLES_PER_LAUNCH], reduce)


SPARSE_GRADIENT = Gradient(_backward, _save)


pooled_gather_cat_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="pooled_gather_cat",
        meta=_meta,
        reference=lambda *args: _each_table(in_torch.reference, *args),
        cpu=_on_cpu,
        space=bag_kernel.SPACE,
        default=bag_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        rtol=random_bags.RTOL,
        backward=_backward,
        setup_context=_save,
        examples=[
            {**random_bags.example("float32", "sum", rows=2**16, bags=2**13, picks=2**17, width=32), "pieces": 8}
        ],
        sweep=sweeps.by_size(
            pooled_gather_cat,
            "bags of 1..10 rows from 8 tables of 16 float32",
            512,
            lambda n, draw: random_bags.multi_hot(draw, 8, (n, 16), n, 10),
        ),
    ),
)
pooled_gather_cat_op.publish(pooled_gather_cat)
