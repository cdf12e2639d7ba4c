"""`tkernels.stack`. It has no op of its own, because it is a `cat` whose result has another shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core.private import torch_internals
from tkernels.ops.concats.cat import cast_for_out, cat_op, serve_cat
from tkernels.shapes.sizes import require_tensors


@bridge.drop_in(torch.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """As `torch.stack`."""
    if out is not None:
        return bridge.computed_into(out, tensors, lambda: stack(cast_for_out(tensors, out), dim))

    require_tensors("tensors", tensors)
    shape = tensors[0].shape
    rank = len(shape)
    dim = bridge.integer(dim)
    if any(tensor.shape != shape for tensor in tensors) or not -rank - 1 <= dim <= rank:
        shapes.stack(tensors, dim)  # The shape rule raises the error.
    dim %= rank + 1

    if dim == rank:  # The new dimension comes last, so there is no existing one to join along.
        return serve_cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

    # Join along `dim`, and then split it in two. torch does the same, so channels-last inputs give the same strides.
    stacked_shape = list(shape)
    stacked_shape.insert(dim, len(tensors))
    return torch_internals.reshaped(serve_cat(tensors, dim), stacked_shape)


# What it computes


def _fake_result(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """An empty tensor like the result, for tracers. A `TensorMeta` cannot describe the strides of a reshaped `cat`."""
    shape = shapes.stack(tensors, dim).shape
    dim %= len(shape)
    if dim == len(shape) - 1:
        tensors = [tensor.unsqueeze(dim) for tensor in tensors]

    meta = shapes.cat(tensors, dim)
    joined = torch.empty(meta.shape, dtype=meta.dtype, device=tensors[0].device, memory_format=meta.memory_format)
    return torch_internals.reshaped(joined, shape)


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tensors, dim = inputs[:2]
    ctx.dtypes = [tensor.dtype for tensor in tensors]
    ctx.dim = bridge.integer(dim)


def _backward(ctx: Any, grad: Tensor) -> list[Tensor]:
    """Each tensor gets its own slice of `grad`, in its own dtype."""
    return list(map(bridge.in_dtype, grad.unbind(ctx.dim), ctx.dtypes))


# The declaration


def _call_as_cat(function: Any, tensors: Sequence[Tensor], dim: int) -> Any:
    """For `check`: compute a `cat` of tensors of one shape with `stack`."""
    return function(tensors, dim).flatten(dim, dim + 1)


cat_op.serves(
    stack,
    checked_as=_call_as_cat,
    torch_op=bridge.TorchOp("stack(Tensor[] tensors, int dim=0) -> Tensor", rule=_fake_result),
    gradient=bridge.Gradient(_backward, _save),
    bytes_moved=cat_op.bytes_moved,
)
