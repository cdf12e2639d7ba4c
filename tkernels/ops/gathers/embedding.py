"""`torch.nn.functional.embedding`, on the kernels of `index_select`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import Declined, check_flags, current_backend, integer
from tkernels.core.context import call_nested, current_context
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.ops.pooling import gradients
from tkernels.ops.pooling.bag_kernel import sum_dtype
from tkernels.ops.pooling.gather_backward import gather_backward_op


def _save_as_torch_does(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, weight, padding_idx, _, _, scale_grad_by_freq, sparse = inputs
    rows, padding = weight.shape[0], -1
    if padding_idx is not None:
        padding = integer(padding_idx) + rows if padding_idx < 0 else integer(padding_idx)
    ctx.options = (rows, padding, scale_grad_by_freq, sparse)
    ctx.save_for_backward(input)


def _dense_backward(grad: Tensor, input: Tensor, rows: int, padding: int, scale_grad_by_freq: bool) -> Tensor:
    index, weights = input.reshape(-1), None
    if scale_grad_by_freq:
        counts = index.new_zeros(rows).index_add_(0, index, torch.ones_like(index))
        weights = call_nested(counts.index_select, 0, index).to(sum_dtype(grad.dtype)).reciprocal()
    if padding >= 0:
        index = torch.where(index == padding, -1, index)
    return gradients.on_kernels(grad.reshape(index.shape[0], grad.shape[-1]), index, rows, None, weights)


def _aten_dense_backward(grad: Tensor, *args: Any) -> Tensor:
    if not gradients.may_take_kernels(grad):
        raise Declined("the backward is left to torch without a table entry or deterministic algorithms")
    return _dense_backward(grad, *args)


def _backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
    (input,), (*options, sparse) = ctx.saved_tensors, ctx.options
    on_torch = partial(torch.ops.aten.embedding_backward, grad, input, *options, sparse)
    if sparse:
        return None, on_torch()
    return None, gradients.routed(grad, partial(_dense_backward, grad, input, *options), on_torch)


def _as_op(function: Any, input: Tensor, dim: int, index: Tensor, wraps: bool) -> Any:
    rows = input.movedim(dim, 0)
    return function(index, rows.flatten(1)).view(-1, *rows.shape[1:]).movedim(0, dim)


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
    check_flags(scale_grad_by_freq, sparse)
    if weight.ndim != 2:
        shapes.embedding(input, weight)  # Raises.
    if weight.dtype.is_complex and weight.requires_grad and torch.is_grad_enabled():
        raise Declined("torch has no gradient for a complex embedding")
    if padding_idx is not None:
        rows, padding_idx = weight.shape[0], integer(padding_idx)
        if padding_idx and not -rows <= padding_idx < rows:
            raise ValueError(f"padding_idx must be within the {rows} rows of weight, but is {padding_idx}")
    args = (weight, 0, input, False)
    if max_norm is not None:
        # Rescaling twice can round differently, so a call that may yet go to torch must not begin with it.
        if current_backend() != "triton":
            index_select_op.kernels.decline(args, "with max_norm, torch's rescaling of the rows is most of the work")
        if not current_context().explains:
            call_nested(torch.embedding_renorm_, weight.detach(), input.contiguous(), max_norm, norm_type)
    result: Tensor = index_select_op.serve(*args)
    return result if result.numel() else result.clone()  # The reference's may be a view.


gather_backward_op.serves(
    _aten_dense_backward,
    aten=["embedding_dense_backward"],
    checked_as=lambda function, *args: function(*args[:3], -1, False),
)
index_select_op.serves(
    embedding,
    torch_op=bridge.TorchOp(
        "embedding(Tensor input, Tensor weight, *, int? padding_idx=None, bool scale_grad_by_freq=False,"
        " bool sparse=False) -> Tensor",
        rule=lambda input, weight, **options: shapes.embedding(input, weight),
    ),
    gradient=bridge.Gradient(_backward, _save_as_torch_does),
    use_backward_kernel=gradients.is_ours,
    bytes_moved=lambda input, weight, *_, **__: index_select_op.bytes_moved(weight, 0, input),
    checked_as=_as_op,
)
