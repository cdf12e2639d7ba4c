"""`torch.stack`: a `cat` in another shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import computed_into, in_dtype, integer
from tkernels.core.private import torch_internals
from tkernels.ops.concats.cat import cast_for, cat_op, serve
from tkernels.shapes.sizes import require_tensors


def _fake(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """With the strides of a reshaped `cat`, which no `TensorMeta` can hold."""
    shape = shapes.stack(tensors, dim).shape
    dim %= len(shape)
    if dim == len(shape) - 1:
        tensors = [tensor.unsqueeze(dim) for tensor in tensors]
    joined = shapes.cat(tensors, dim)
    like = torch.empty(joined.shape, dtype=joined.dtype, device=tensors[0].device, memory_format=joined.memory_format)
    return torch_internals.reshaped(like, shape)


def _save_dtypes(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.dtypes, ctx.dim = [tensor.dtype for tensor in inputs[0]], integer(inputs[1])


def _backward(ctx: Any, grad: Tensor) -> list[Tensor]:
    return list(map(in_dtype, grad.unbind(ctx.dim), ctx.dtypes))


@bridge.drop_in(torch.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """As `torch.stack`."""
    if out is not None:
        return computed_into(out, tensors, lambda: stack(cast_for(out, tensors), dim))
    require_tensors("tensors", tensors)
    shape, dim = list(tensors[0].shape), integer(dim)
    if any(tensor.shape != tensors[0].shape for tensor in tensors) or not -len(shape) - 1 <= dim <= len(shape):
        shapes.stack(tensors, dim)  # Raises.
    dim %= len(shape) + 1
    if dim == len(shape):
        return serve([tensor.unsqueeze(dim) for tensor in tensors], dim)
    # As torch does it, which decides the strides for channels-last inputs.
    shape.insert(dim, len(tensors))
    return torch_internals.reshaped(serve(tensors, dim), shape)


cat_op.serves(
    stack,
    torch_op=bridge.TorchOp("stack(Tensor[] tensors, int dim=0) -> Tensor", rule=_fake),
    gradient=bridge.Gradient(_backward, _save_dtypes),
    bytes_moved=cat_op.bytes_moved,
    checked_as=lambda function, tensors, dim: function(tensors, dim).flatten(dim, dim + 1),
)
