"""Rows of many tables side by side, with no intermediates: `cat([t[i] for t, i in zip(tables, indices)], dim=1)`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import in_dtype, library, needs_gradient, saveable
from tkernels.bridge.gradients import Gradient, joined_to_graph
from tkernels.core.keys import Key, bucket
from tkernels.core.private import torch_internals
from tkernels.core.private.torch_internals import is_traced
from tkernels.core.space import Config
from tkernels.cpu.loading import loops
from tkernels.cpu.threads import share
from tkernels.cpu.vectors import is_plain_matrix, new_output, vector, words_of
from tkernels.language.launching import temporary
from tkernels.ops import sweeps
from tkernels.ops.concats import concat_kernel
from tkernels.ops.concats.concat_kernel import Piece
from tkernels.ops.gathers.gather_kernel import require_something_to_pick
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.ops.key_parts import access_name, dense_rows, source_rows
from tkernels.ops.pooling import gradients
from tkernels.ops.pooling import pooled_gather_cat as pooled
from tkernels.ops.pooling.gather_reduce import gather_reduce
from tkernels.ops.random_inputs import Draw, dtypes_in, size_in, width_in
from tkernels.shapes.concats import listed_indices, listed_tensors
from tkernels.shapes.reductions import require_reduce
from tkernels.shapes.sizes import INDEX_DTYPES

Tensors = Sequence[Tensor]

_BYTES_IN_A_PART = 2**16
_REAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, *INDEX_DTYPES)


def _meta(tables: Tensors, indices: Tensors) -> shapes.TensorMeta:
    result = shapes.gather_cat(tables, indices)
    return require_something_to_pick([table.shape[0] for table in tables], result)


def _reference(tables: Tensors, indices: Tensors) -> Tensor:
    if is_traced():  # Inductor would wrap a negative index. It does refuse one past the end.
        indices = [torch.where(index < 0, table.shape[0], index) for table, index in zip(tables, indices, strict=True)]
    pairs = zip(tables, indices, strict=True)
    return torch.cat([index_select_op.reference(table, 0, index, False) for table, index in pairs], dim=1)


def _on_cpu(tables: Tensors, indices: Tensors) -> Tensor | None:
    """Each row goes straight to its place, in a compiled loop."""
    dtype, picks = tables[0].dtype, indices[0].shape[0]
    if dtype not in _REAL_DTYPES or not all(is_plain_matrix(table, dtype) for table in tables):
        return None
    widths = [table.shape[1] * dtype.itemsize for table in tables]
    pitch, word = sum(widths), math.gcd(8, *widths)
    if word < 4 or 0 in widths:
        return None
    out = new_output(tables[0], (picks, pitch // dtype.itemsize), dtype)
    copy_rows, target, column = loops("concats", "rows").copy_rows, words_of(out, word), 0
    grain = _BYTES_IN_A_PART // max(widths) + 1
    for table, index, width in zip(tables, indices, widths, strict=True):
        rows = words_of(table, word), width // word, vector(index)
        if not share(copy_rows, picks, grain, target, column, pitch // word, *rows):
            return None
        column += width // word
    return out


def _key(tables: Tensors, indices: Tensors) -> Key:
    row_bytes = [table.shape[1] * table.itemsize for table in tables]
    return {
        "dtype": concat_kernel.dtype_names(tables),
        "layout": "dense" if all(table.is_contiguous() for table in tables) else "strided",
        "access": access_name(*row_bytes, *[table.data_ptr() for table in tables]),
        "pieces": bucket(len(tables)),
        "rows": source_rows(max([table.shape[0] for table in tables]), sum(row_bytes)),
        "picks": bucket(indices[0].shape[0]),
        "width": bucket(sum([table.shape[1] for table in tables]) // len(tables)),
    }


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Tensors, Tensors]:
    draw, dtypes, pieces = Draw(device, seed), dtypes_in(key), range(int(key["pieces"]))
    narrowest = min(dtypes, key=lambda dtype: dtype.itemsize)
    shape = (size_in(key, "rows"), width_in(int(key["width"]), key["access"], narrowest))
    tables = [draw.values(shape, dtypes[at % len(dtypes)], strided=key["layout"] == "strided") for at in pieces]
    return tables, [draw.indices((size_in(key, "picks"),), shape[0]) for _ in pieces]


def _bytes_moved(tables: Tensors, indices: Tensors) -> int:
    widest = max([table.itemsize for table in tables])
    row_bytes = sum([table.shape[1] * (table.itemsize + widest) for table in tables])
    return indices[0].shape[0] * row_bytes + sum([index.nbytes for index in indices])


def _save_indices(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tables, indices = inputs[:2]
    ctx.tables = [(table.shape, table.dtype) for table in tables]
    ctx.save_for_backward(*map(saveable, indices))


def _dense_gradient(part: Tensor, index: Tensor, rows: int) -> Tensor:
    def with_torch() -> Tensor:
        wide = part.float() if part.dtype in (torch.float16, torch.bfloat16) else part
        return wide.new_zeros((rows, part.shape[1])).index_add_(0, index, wide).to(part.dtype)

    return gradients.routed(part, lambda: gradients.on_kernels(part, index, rows), with_torch)


def _backward(ctx: Any, grad: Tensor, of_table: Any = _dense_gradient) -> list[Tensor | None]:
    parts = grad.split([shape[1] for shape, _ in ctx.tables], dim=1)
    each_table = zip(ctx.tables, ctx.needs_input_grad[0], ctx.saved_tensors, parts, strict=True)
    return [
        of_table(part if part.dtype is dtype else in_dtype(part, dtype), index, shape[0]) if is_wanted else None
        for (shape, dtype), is_wanted, index, part in each_table
    ]


_SPARSE_GRADIENT = Gradient(partial(_backward, of_table=gradients.as_sparse), _save_indices)


def _launch(config: Config, out: Tensor, tables: Tensors, indices: Tensors) -> None:
    """`cat([t.index_select(0, i) for t, i in zip(tables, indices)], dim=1)` for 2-D tables, with no intermediates."""
    if len({index.dtype for index in indices}) > 1:
        indices = [temporary(index.long()) for index in indices]
    pieces = [
        Piece(table, table.shape[1], table.stride()[:1], table.stride()[1:], index)
        for table, index in zip(concat_kernel.castable(tables, out.dtype), indices, strict=True)
        if table.shape[1]
    ]
    concat_kernel.launch_concat(config, out, pieces, [out.shape[0]], [])


def _through_sparse_embeddings(tables: Tensors, indices: Tensors, offsets: Tensors | None, reduce: str) -> Tensor:
    """For tracers and `torch.func`, which know torch's sparse gradients and not ours."""
    shapes.gather_cat(tables, indices, offsets=offsets, reduce=reduce)
    parts = []
    for at, (table, index) in enumerate(zip(tables, indices, strict=True)):
        index = torch.where(index < 0, table.shape[0], index)  # Inductor would wrap a negative one.
        rows = torch.nn.functional.embedding(
            pooled.used_rows(index, offsets[at]) if offsets else index, table, sparse=True
        )
        places = torch.arange(index.shape[0], device=index.device)
        parts.append(gather_reduce(rows, places, offsets[at], reduce) if offsets else rows)
    return torch.cat(parts, dim=1)


# Compiled, the sparse embeddings would hold a row for each index, and take several times as long as this.
_sparse_pooled_entry = library.define(
    pooled.LIBRARY,
    "_sparse_pooled_gather_cat(Tensor[] tables, Tensor[] indices, Tensor[] offsets, str reduce) -> Tensor",
    implementation=lambda *args: pooled.pooled_gather_cat_op.dispatch(args),
    rule=pooled.pooled_gather_cat_op.meta,
    differentiate=lambda args, compute: joined_to_graph(compute(), pooled.SPARSE_GRADIENT, (*args, True)),
    in_torch=_through_sparse_embeddings,
)


def _as_pooled(
    function: Any, tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str, sparse: bool = False
) -> Any:
    return function(tables, indices, offsets=offsets, reduce=reduce, sparse=sparse)


def gather_cat(
    tables: Tensors,
    indices: Tensors | Tensor,
    *,
    offsets: Tensors | None = None,
    reduce: str = "sum",
    sparse: bool = False,
) -> Tensor:
    """`cat([t.index_select(0, i) for t, i in zip(tables, indices)], dim=1)` for 2-D tables, with no intermediates.

    Args:
        tables: Any sequence, such as an `nn.ParameterList`.
        indices: A vector for each table, or one `[rows, tables]` tensor.
        offsets: A vector for each table. With them, each table's rows are pooled as by `gather_reduce`.
        reduce: `sum`, `mean` or `max`.
        sparse: Give the tables sparse gradients.
    """
    tables, indices = listed_tensors(tables), listed_indices(indices)
    offsets = None if offsets is None else listed_tensors(offsets)
    if reduce != "sum":
        require_reduce(reduce)
    args = (tables, indices) if offsets is None else (tables, indices, offsets, reduce)
    call: Any = gather_cat_op if offsets is None else pooled.pooled_gather_cat
    if not (sparse and needs_gradient((tables,))):
        return call(*args)  # type: ignore[no-any-return]
    if offsets is not None and torch.compiler.is_dynamo_compiling():
        return _sparse_pooled_entry(list(tables), list(indices), list(offsets), reduce)  # type: ignore[no-any-return]
    if torch.compiler.is_compiling() or torch_internals.is_under_func_or_forward_ad():
        return _through_sparse_embeddings(tables, indices, offsets, reduce)
    with torch.no_grad():
        result: Tensor = call(*args)
    return joined_to_graph(result, _SPARSE_GRADIENT if offsets is None else pooled.SPARSE_GRADIENT, (*args, sparse))


gather_cat_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="gather_cat",
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
        space=concat_kernel.SPACE,
        default=concat_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        backward=_backward,
        setup_context=_save_indices,
        fusable=True,
        examples=[{**dense_rows("float32"), "pieces": 8, "rows": 2**16, "picks": 2**15, "width": 32}],
        sweep=sweeps.by_size(
            gather_cat,
            "rows from 8 tables of 16 float32",
            512,
            lambda n, draw: (
                [draw.values((n, 16), torch.float32) for _ in range(8)],
                [draw.indices((n,), n) for _ in range(8)],
            ),
        ),
    ),
)
gather_cat_op.publish()
pooled.pooled_gather_cat_op.serves(gather_cat, checked_as=partial(_as_pooled, sparse=True))
pooled.pooled_gather_cat_op.serves(gather_cat, checked_as=_as_pooled)
gather_cat_op.serves(gather_cat, checked_as=lambda function, *args: function(*args, sparse=True))
gather_cat_op.serves(gather_cat)
