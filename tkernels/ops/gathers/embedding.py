"""`tkernels.embedding`, which looks up rows of a table: `out[*p] = weight[input[*p]]`.

It has no op of its own. The forward pass runs on `index_select`, and the backward pass on `gather_backward`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core.context import call_nested, current_context
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.ops.pooling import gradients
from tkernels.ops.pooling.bag_kernel import sum_dtype
from tkernels.ops.pooling.gather_backward import gather_backward_op

# The value by which aten's backward functions mean that there is no padding row.
_NO_PADDING = -1


@bridge.drop_in(torch.nn.functional.embedding)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """As `torch.nn.functional.embedding`."""
    bridge.check_flags(scale_grad_by_freq, sparse)
    if weight.ndim != 2:
        shapes.embedding(input, weight)  # The shape rule raises the error.
    if weight.dtype.is_complex and weight.requires_grad and torch.is_grad_enabled():
        raise bridge.Declined("torch has no gradient for a complex embedding")
    if padding_idx is not None:
        rows = weight.shape[0]
        padding_idx = bridge.integer(padding_idx)
        if padding_idx != 0 and not -rows <= padding_idx < rows:  # torch accepts 0 even if the table has no rows.
            raise ValueError(f"padding_idx must be within the {rows} rows of weight, but is {padding_idx}")

    dim, wraps = 0, False
    args = (weight, dim, input, wraps)
    if max_norm is not None:
        # The rows are rescaled in place, and doing that twice can round differently. So a call that might still be
        # passed on to torch must not do it first.
        if bridge.current_backend() != "triton":
            index_select_op.kernels.decline(args, "with max_norm, torch's rescaling of the rows is most of the work")
        if not current_context().explains:
            call_nested(torch.embedding_renorm_, weight.detach(), input.contiguous(), max_norm, norm_type)

    result: Tensor = index_select_op.serve(*args)
    # An empty result may come from the reference, which can return a view.
    return result if result.numel() else result.clone()


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Save the same tensors as torch's `embedding`, so that a checkpoint may recompute the call with either."""
    input, weight, padding_idx, _max_norm, _norm_type, scale_grad_by_freq, sparse = inputs
    ctx.rows = weight.shape[0]
    ctx.scale_grad_by_freq = scale_grad_by_freq
    ctx.sparse = sparse

    if padding_idx is None:
        ctx.padding = _NO_PADDING
    elif padding_idx < 0:
        ctx.padding = bridge.integer(padding_idx) + ctx.rows
    else:
        ctx.padding = bridge.integer(padding_idx)
    ctx.save_for_backward(input)


def _backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
    (input,) = ctx.saved_tensors
    args = (grad, input, ctx.rows, ctx.padding, ctx.scale_grad_by_freq)
    on_torch = partial(torch.ops.aten.embedding_backward, *args, ctx.sparse)
    if ctx.sparse:
        return None, on_torch()
    on_kernels = partial(_dense_backward, *args)
    return None, gradients.routed(grad, on_kernels, on_torch)


def _dense_backward(grad: Tensor, input: Tensor, rows: int, padding: int, scale_grad_by_freq: bool) -> Tensor:
    """The table's gradient, computed by the kernels. It raises `Declined` if they do not take the call."""
    index = input.reshape(-1)
    weights = None
    if scale_grad_by_freq:
        uses_of_row = index.new_zeros(rows).index_add_(0, index, torch.ones_like(index))
        uses = call_nested(uses_of_row.index_select, 0, index)
        weights = uses.to(sum_dtype(grad.dtype)).reciprocal()
    if padding >= 0:
        index = torch.where(index == padding, -1, index)  # An index of -1 adds nothing to the gradient.

    grad_rows = grad.reshape(index.shape[0], grad.shape[-1])
    return gradients.on_kernels(grad_rows, index, rows, weights=weights)


def _aten_dense_backward(grad: Tensor, *args: Any) -> Tensor:
    """Stands in for `aten.embedding_dense_backward` under `enable()`."""
    if not gradients.may_take_kernels(grad):
        raise bridge.Declined("the backward is left to torch without a table entry or deterministic algorithms")
    return _dense_backward(grad, *args)


# Routing


def _bytes_moved(input: Tensor, weight: Tensor, *_: object, **__: object) -> int:
    return index_select_op.bytes_moved(weight, 0, input)


# The declaration


def _torch_op_rule(input: Tensor, weight: Tensor, **options: object) -> shapes.TensorMeta:
    return shapes.embedding(input, weight)


def _call_as_index_select(function: Any, input: Tensor, dim: int, index: Tensor, wraps: bool) -> Any:
    """For `check`: compute an `index_select` with `embedding`, which only picks rows of a matrix."""
    slices = input.movedim(dim, 0)
    picked = function(index, slices.flatten(1))
    return picked.view(-1, *slices.shape[1:]).movedim(0, dim)


def _call_as_gather_backward(function: Any, grad: Tensor, index: Tensor, rows: int, *_: object) -> Any:
    """For `check`: compute a `gather_backward` with the aten override."""
    scale_grad_by_freq = False
    return function(grad, index, rows, _NO_PADDING, scale_grad_by_freq)


gather_backward_op.serves(_aten_dense_backward, aten=["embedding_dense_backward"], checked_as=_call_as_gather_backward)
index_select_op.serves(
    embedding,
    checked_as=_call_as_index_select,
    torch_op=bridge.TorchOp(
        "embedding(Tensor input, Tensor weight, *, int? padding_idx=None, bool scale_grad_by_freq=False,"
        " bool sparse=False) -> Tensor",
        rule=_torch_op_rule,
    ),
    gradient=bridge.Gradient(_backward, _save),
    use_backward_kernel=gradients.wants_backward_kernel,
    bytes_moved=_bytes_moved,
)
