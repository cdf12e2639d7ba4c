"""`tkernels.gather_cat`, and the op behind it, which puts rows from many tables side by side.

It computes `cat([table[index] for table, index in zip(tables, indices)], dim=1)`, but copies each row straight to its
place in the result. With `offsets`, the public function calls the op in `pooling/pooled_gather_cat.py` instead.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import library
from tkernels.bridge.gradients import joined_to_graph
from tkernels.core import keys
from tkernels.core.private import torch_internals
from tkernels.core.space import Config
from tkernels.cpu.loading import loops
from tkernels.cpu.threads import share
from tkernels.cpu.vectors import is_plain_matrix, new_output, vector, words_of
from tkernels.language.launching import temporary
from tkernels.ops import key_parts, random_inputs, sweeps
from tkernels.ops.concats import concat_kernel
from tkernels.ops.concats.cat import random_pieces
from tkernels.ops.concats.concat_kernel import ConcatPiece
from tkernels.ops.gathers.gather_kernel import require_something_to_pick
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.ops.pooling import gradients, sparse_gradients
from tkernels.ops.pooling import pooled_gather_cat as pooled
from tkernels.ops.pooling.gather_reduce import gather_reduce
from tkernels.shapes.concats import listed_indices, listed_tensors
from tkernels.shapes.reductions import require_reduce
from tkernels.shapes.sizes import INDEX_DTYPES

Tensors = Sequence[Tensor]

# The dtypes that the CPU loop is used for.
_CPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, *INDEX_DTYPES)
# Copying this much is worth handing to another CPU thread.
_BYTES_WORTH_A_THREAD = 2**16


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
    tables = listed_tensors(tables)
    indices = listed_indices(indices)
    if reduce != "sum":
        require_reduce(reduce)

    compute: Callable[..., Tensor]
    args: tuple[Any, ...]
    if offsets is None:
        compute, args = gather_cat_op, (tables, indices)
    else:
        offsets = listed_tensors(offsets)
        compute, args = pooled.pooled_gather_cat, (tables, indices, offsets, reduce)

    if not (sparse and bridge.needs_gradient((tables,))):
        return compute(*args)

    # The rest gives the tables sparse gradients, where the ops' own are dense.
    if offsets is not None and torch.compiler.is_dynamo_compiling():
        pooled_result: Tensor = _sparse_pooled_torch_op(list(tables), list(indices), list(offsets), reduce)
        return pooled_result
    if torch.compiler.is_compiling() or torch_internals.is_under_func_or_forward_ad():
        return _through_sparse_embeddings(tables, indices, offsets, reduce)

    with torch.no_grad():
        result = compute(*args)
    gradient = _SPARSE_GRADIENT if offsets is None else pooled.SPARSE_GRADIENT
    return joined_to_graph(result, gradient, (*args, sparse))


# What the op computes


def _meta(tables: Tensors, indices: Tensors) -> shapes.TensorMeta:
    """The result's shape and dtype. It makes every check of the arguments."""
    result = shapes.gather_cat(tables, indices)
    return require_something_to_pick([table.shape[0] for table in tables], result)


def _reference(tables: Tensors, indices: Tensors) -> Tensor:
    """The result in plain torch, which is both the fallback and the oracle of the checks."""
    is_traced = torch_internals.is_traced()
    dim, wraps = 0, False
    pieces = []
    for table, index in zip(tables, indices, strict=True):
        if is_traced:
            index = _negatives_past_the_end(index, table)
        pieces.append(index_select_op.reference(table, dim, index, wraps))
    return torch.cat(pieces, dim=1)


def _negatives_past_the_end(index: Tensor, table: Tensor) -> Tensor:
    """Keep a negative index an error in compiled code. Inductor would wrap it, but it refuses one past the end."""
    return torch.where(index < 0, table.shape[0], index)


def _on_cpu(tables: Tensors, indices: Tensors) -> Tensor | None:
    """The result by a compiled loop, or None to leave the call to the reference."""
    dtype = tables[0].dtype
    if dtype not in _CPU_DTYPES or not all(is_plain_matrix(table, dtype) for table in tables):
        return None

    # The loop copies words of 4 or 8 bytes, so each table's rows must consist of whole words.
    row_bytes = [table.shape[1] * dtype.itemsize for table in tables]
    word_bytes = math.gcd(8, *row_bytes)
    if word_bytes < 4 or 0 in row_bytes:
        return None

    picks = indices[0].shape[0]
    out_row_bytes = sum(row_bytes)
    out = new_output(tables[0], (picks, out_row_bytes // dtype.itemsize), dtype)
    out_words = words_of(out, word_bytes)
    out_width = out_row_bytes // word_bytes

    copy_rows = loops("concats", "rows").copy_rows
    grain = _BYTES_WORTH_A_THREAD // max(row_bytes) + 1
    column = 0
    for table, index, table_row_bytes in zip(tables, indices, row_bytes, strict=True):
        table_words = words_of(table, word_bytes)
        width = table_row_bytes // word_bytes
        if not share(copy_rows, picks, grain, out_words, column, out_width, table_words, width, vector(index)):
            return None  # An index is out of range, and the reference raises the error.
        column += width
    return out


# The launch


def _launch(config: Config, out: Tensor, tables: Tensors, indices: Tensors) -> None:
    """`cat([t.index_select(0, i) for t, i in zip(tables, indices)], dim=1)` for 2-D tables, with no intermediates."""
    if len({index.dtype for index in indices}) > 1:  # The kernel reads all the indices in one dtype.
        indices = [temporary(index.long()) for index in indices]

    pieces = []
    for table, index in zip(concat_kernel.castable(tables, out.dtype), indices, strict=True):
        width = table.shape[1]
        if width:
            row_stride, column_stride = table.stride()
            pieces.append(ConcatPiece(table, width, (row_stride,), (column_stride,), index))
    concat_kernel.launch_concat(config, out, pieces, row_sizes=[out.shape[0]], inner_sizes=[])


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tables, indices = inputs[:2]
    ctx.shapes = [table.shape for table in tables]
    ctx.dtypes = [table.dtype for table in tables]
    ctx.save_for_backward(*map(bridge.saveable, indices))


def _dense_table_gradient(picked_grad: Tensor, index: Tensor, rows: int) -> Tensor:
    """Add each row of `picked_grad` to the row of the table that it was picked from."""

    def on_kernels() -> Tensor:
        return gradients.on_kernels(picked_grad, index, rows)

    def on_torch() -> Tensor:
        is_half = picked_grad.dtype in (torch.float16, torch.bfloat16)
        addends = picked_grad.float() if is_half else picked_grad  # Sums in 16 bits would lose too much precision.
        total = addends.new_zeros((rows, picked_grad.shape[1])).index_add_(0, index, addends)
        return total.to(picked_grad.dtype)

    return gradients.routed(picked_grad, on_kernels, on_torch)


def _backward(
    ctx: Any, grad: Tensor, table_gradient: Callable[[Tensor, Tensor, int], Tensor] = _dense_table_gradient
) -> list[Tensor | None]:
    """Split `grad` into each table's columns, and turn those into the table's gradient with `table_gradient`."""
    picked_grads = grad.split([shape[1] for shape in ctx.shapes], dim=1)
    is_wanted = ctx.needs_input_grad[0]
    indices = ctx.saved_tensors

    table_grads: list[Tensor | None] = []
    for number, picked_grad in enumerate(picked_grads):
        if not is_wanted[number]:
            table_grads.append(None)
            continue
        if picked_grad.dtype is not ctx.dtypes[number]:
            picked_grad = bridge.in_dtype(picked_grad, ctx.dtypes[number])
        rows = ctx.shapes[number][0]
        table_grads.append(table_gradient(picked_grad, indices[number], rows))
    return table_grads


_SPARSE_GRADIENT = bridge.Gradient(partial(_backward, table_gradient=gradients.as_sparse), _save)


# Sparse gradients under a tracer


def _through_sparse_embeddings(tables: Tensors, indices: Tensors, offsets: Tensors | None, reduce: str) -> Tensor:
    """The result by torch's sparse `embedding`. Tracers and `torch.func` know its gradient, but not ours."""
    shapes.gather_cat(tables, indices, offsets=offsets, reduce=reduce)  # Checks the arguments.

    pieces = []
    for number, (table, index) in enumerate(zip(tables, indices, strict=True)):
        index = _negatives_past_the_end(index, table)
        if offsets is None:
            piece = torch.nn.functional.embedding(index, table, sparse=True)
        else:
            picked = torch.nn.functional.embedding(
                sparse_gradients.used_rows(index, offsets[number]), table, sparse=True
            )
            every_row = torch.arange(index.shape[0], device=index.device)
            piece = gather_reduce(picked, every_row, offsets[number], reduce)
        pieces.append(piece)
    return torch.cat(pieces, dim=1)


def _compute_pooled(*args: Any) -> Any:
    return pooled.pooled_gather_cat_op.dispatch(args)


def _with_sparse_pooled_gradient(args: Sequence[Any], compute: Callable[[], Tensor]) -> Tensor:
    sparse = True
    return joined_to_graph(compute(), pooled.SPARSE_GRADIENT, (*args, sparse))


# Dynamo gets a pooled call as this one op. Compiled, `_through_sparse_embeddings` would hold a row for every index,
# and take several times as long.
_sparse_pooled_torch_op = library.define(
    sparse_gradients.LIBRARY,
    "_sparse_pooled_gather_cat(Tensor[] tables, Tensor[] indices, Tensor[] offsets, str reduce) -> Tensor",
    implementation=_compute_pooled,
    rule=pooled.pooled_gather_cat_op.meta,
    differentiate=_with_sparse_pooled_gradient,
    in_torch=_through_sparse_embeddings,
)


# Routing and tuning


def _key(tables: Tensors, indices: Tensors) -> keys.Key:
    """`rows` is the length of the longest table, and `width` is the tables' mean width."""
    widths = [table.shape[1] for table in tables]
    row_bytes = [table.shape[1] * table.itemsize for table in tables]
    addresses = [table.data_ptr() for table in tables]
    most_rows = max([table.shape[0] for table in tables])
    return {
        "dtype": concat_kernel.dtype_names(tables),
        "layout": "dense" if all(table.is_contiguous() for table in tables) else "strided",
        "access": key_parts.access_name(*row_bytes, *addresses),
        "pieces": keys.bucket(len(tables)),
        "rows": key_parts.source_rows(most_rows, sum(row_bytes)),
        "picks": keys.bucket(indices[0].shape[0]),
        "width": keys.bucket(sum(widths) // len(tables)),
    }


def _inputs(key: keys.Key, device: torch.device, seed: int) -> tuple[Tensors, Tensors]:
    """Random arguments that have this key, for tuning and checking."""
    draw = random_inputs.Draw(device, seed)
    tables = random_pieces(key, draw)
    picks = random_inputs.size_in(key, "picks")
    indices = [draw.indices((picks,), below=table.shape[0]) for table in tables]
    return tables, indices


def _bytes_moved(tables: Tensors, indices: Tensors) -> int:
    """Each index is read. Its row is read in the table's dtype, and written in the widest of the dtypes."""
    widest = max([table.itemsize for table in tables])
    bytes_per_pick = sum([table.shape[1] * (table.itemsize + widest) for table in tables])
    index_bytes = sum([index.nbytes for index in indices])
    return indices[0].shape[0] * bytes_per_pick + index_bytes


def _swept_arguments(rows: int, draw: random_inputs.Draw) -> tuple[Tensors, Tensors]:
    tables = [draw.values((rows, 16), torch.float32) for _ in range(8)]
    indices = [draw.indices((rows,), below=rows) for _ in tables]
    return tables, indices


# The declaration


def _call_as_pooled(
    function: Any, tables: Tensors, indices: Tensors, offsets: Tensors, reduce: str, sparse: bool = False
) -> Any:
    """For `check`: compute the pooled op with `gather_cat`."""
    return function(tables, indices, offsets=offsets, reduce=reduce, sparse=sparse)


gather_cat_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="gather_cat",
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
        backward=_backward,
        setup_context=_save,
        fusable=True,
        space=concat_kernel.SPACE,
        default=concat_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        examples=[{**key_parts.dense_rows("float32"), "pieces": 8, "rows": 2**16, "picks": 2**15, "width": 32}],
        sweep=sweeps.by_size(
            gather_cat, unit="rows from 8 tables of 16 float32", unit_bytes=512, arguments=_swept_arguments
        ),
    ),
)
gather_cat_op.publish()

# The function is declared twice for each of its two ops, so that `check` runs it with sparse and with dense gradients.
pooled.pooled_gather_cat_op.serves(gather_cat, checked_as=partial(_call_as_pooled, sparse=True))
pooled.pooled_gather_cat_op.serves(gather_cat, checked_as=_call_as_pooled)
gather_cat_op.serves(gather_cat, checked_as=lambda function, tables, indices: function(tables, indices, sparse=True))
gather_cat_op.serves(gather_cat)
