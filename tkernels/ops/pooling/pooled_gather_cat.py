"""The op behind `tkernels.gather_cat` with `offsets`. It pools several tables and concatenates the results.

It computes `cat([gather_reduce(table, index, offsets) for each table], dim=1)`, and one launch serves many tables.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import in_dtype, saveable
from tkernels.bridge.gradients import Gradient
from tkernels.core.keys import Key, bucket
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.pooling import bag_kernel, in_torch, random_bags, sparse_gradients
from tkernels.ops.pooling.bag_kernel import TABLES_PER_LAUNCH, Bags
from tkernels.ops.pooling.gather_reduce import table_gradient
from tkernels.ops.pooling.sparse_gradients import PooledTable
from tkernels.ops.random_inputs import Draw, dtypes_in

Tensors = Sequence[Tensor]


def pooled_gather_cat(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str = "sum") -> Tensor:
    """`gather_cat` with `offsets`. Each table has its own index and offsets, and all have the same number of bags."""
    result: Tensor = pooled_gather_cat_op(tables, indices, offsets, reduce)
    return result


# What the op computes


def _meta(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str) -> shapes.TensorMeta:
    return shapes.gather_cat(tables, indices, offsets=offsets, reduce=reduce)


def _reference(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str) -> Tensor:
    return _pool_each_table(in_torch.reference, tables, indices, offsets, reduce)


def _on_cpu(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str) -> Tensor:
    # Checking the offsets table by table would cost a twentieth of the work, so the usual case is checked at once.
    bounds = torch.stack(list(offsets)).numpy()
    covers_indices = not bounds[:, 0].any() and bounds[:, -1].tolist() == [index.shape[0] for index in indices]
    if not covers_indices or (bounds[:, 1:] < bounds[:, :-1]).any():
        return _pool_each_table(in_torch.on_cpu, tables, indices, offsets, reduce)

    pooled = [
        in_torch.on_cpu(table, index, own_offsets, reduce, weights=None, offsets_are_whole=True)
        for table, index, own_offsets in zip(tables, indices, offsets, strict=True)
    ]
    return torch.cat(pooled, dim=1)


def _pool_each_table(
    pool: Callable[..., Tensor], tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str
) -> Tensor:
    pooled = []
    for at, (table, index, own_offsets) in enumerate(zip(tables, indices, offsets, strict=True)):
        pooled.append(pool(table, index, own_offsets, reduce, weights=None, name=f"offsets[{at}]"))
    return torch.cat(pooled, dim=1)


# The launch


def _launch(
    config: Config, out: Tensor, tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str = "sum"
) -> None:
    # The kernel is compiled for one set of dtypes, so only tables that agree in them can share a launch.
    by_dtypes = defaultdict(list)
    first_column = 0
    for table, index, own_offsets in zip(tables, indices, offsets, strict=True):
        if table.shape[1]:
            by_dtypes[table.dtype, index.dtype, own_offsets.dtype].append(Bags(table, index, own_offsets, first_column))
        first_column += table.shape[1]

    for group in by_dtypes.values():
        for first in range(0, len(group), TABLES_PER_LAUNCH):
            bag_kernel.launch_bags(config, out, group[first : first + TABLES_PER_LAUNCH], reduce)


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """`inputs` are the op's arguments. To ask for sparse gradients, `gather_cat` appends one more."""
    tables, indices, offsets, reduce, *sparse_flag = inputs
    ctx.reduce = reduce
    ctx.is_sparse = bool(sparse_flag)
    ctx.shapes = [table.shape for table in tables]
    ctx.dtypes = [table.dtype for table in tables]

    kept = [*indices, *offsets]
    if reduce == "max":
        kept += tables
    ctx.save_for_backward(*map(saveable, kept))


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    count = len(ctx.shapes)
    saved = ctx.saved_tensors
    indices, offsets, tables = saved[:count], saved[count : 2 * count], saved[2 * count :]
    grads = grad.split([shape[1] for shape in ctx.shapes], dim=1)

    needed = [at for at in range(count) if ctx.needs_input_grad[0][at]]
    pooled_tables = [
        PooledTable(
            grad=in_dtype(grads[at], ctx.dtypes[at]),
            rows=ctx.shapes[at][0],
            table=tables[at] if tables else None,
            index=indices[at],
            offsets=offsets[at],
        )
        for at in needed
    ]
    if ctx.is_sparse:
        table_grads = sparse_gradients.of_tables(pooled_tables, ctx.reduce)
    else:
        table_grads = [table_gradient(*pooled, reduce=ctx.reduce) for pooled in pooled_tables]

    result: list[Tensor | None] = [None] * count
    for at, table_grad in zip(needed, table_grads, strict=True):
        result[at] = table_grad
    return result


# `gather_cat` joins its result to the graph with this when it is called with `sparse=True`.
SPARSE_GRADIENT = Gradient(_backward, _save)


# Routing and tuning


def _key(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str) -> Key:
    mean_picks = sum([index.shape[0] for index in indices]) // len(indices)
    key = random_bags.key_of(tables, picks=mean_picks, bags=offsets[0].shape[0] - 1, reduce=reduce)
    return {**key, "pieces": bucket(len(tables))}


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Any, ...]:
    """Random arguments that have this key, for tuning and checking. The tables take the key's dtypes in turn."""
    draw = Draw(device, seed)
    dtypes = dtypes_in(key)
    tables, indices, offsets = [], [], []
    for at in range(int(key["pieces"])):
        drawn = random_bags.bags_for(key, draw, dtypes[at % len(dtypes)])
        tables.append(drawn.table)
        indices.append(drawn.index)
        offsets.append(drawn.offsets)
    return tables, indices, offsets, key["reduce"]


def _bytes_moved(tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str) -> int:
    bags = offsets[0].shape[0] - 1
    width = sum([table.shape[1] for table in tables])
    itemsize = max([table.itemsize for table in tables])
    read = sum(map(random_bags.bytes_read, tables, indices, offsets))
    return read + bags * width * itemsize


def _swept_arguments(bags: int, draw: Draw) -> list[list[Tensor]]:
    return random_bags.multi_hot(draw, tables=8, shape=(bags, 16), count=bags, longest=10)


# The declaration


pooled_gather_cat_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="pooled_gather_cat",
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
        rtol=random_bags.RTOL,
        backward=_backward,
        setup_context=_save,
        space=bag_kernel.SPACE,
        default=bag_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        examples=[
            {**random_bags.example("float32", "sum", rows=2**16, bags=2**13, picks=2**17, width=32), "pieces": 8}
        ],
        sweep=sweeps.by_size(
            pooled_gather_cat,
            unit="bags of 1..10 rows from 8 tables of 16 float32",
            unit_bytes=512,
            arguments=_swept_arguments,
        ),
    ),
)
pooled_gather_cat_op.publish(pooled_gather_cat)
