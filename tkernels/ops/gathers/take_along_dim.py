"""`tkernels.take_along_dim`. It has no op of its own, because it is a `gather` of broadcast or flattened tensors."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core.context import call_nested
from tkernels.core.private.torch_internals import lacks_data
from tkernels.ops.gathers import gather
from tkernels.ops.gathers.gather import gather_op


@bridge.drop_in(torch.take_along_dim)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, *, out: Tensor | None = None) -> Tensor:
    """As `torch.take_along_dim`."""
    if out is not None:
        return bridge.computed_into(out, (input,), lambda: take_along_dim(input, indices, dim))
    result: Tensor = gather_op.serve(*_gather_arguments(input, indices, dim))
    return result


# What it computes


def _gather_arguments(input: Tensor, indices: Tensor, dim: int | None) -> tuple[Tensor, int, Tensor, bool]:
    """Check a call, and return the arguments `(input, dim, index, modulo)` of the equivalent `gather` op."""
    if dim is not None:
        dim = bridge.integer(dim)
    result_shape = shapes.take_along_dim(input, indices, dim).shape
    if dim is None:
        modulo = False
        return input.view(-1), 0, indices.view(-1), modulo

    # The two tensors are broadcast against each other in every dimension but `dim`.
    input_shape = list(result_shape)
    input_shape[dim] = input.shape[dim]
    # `_torch_wraps` needs real tensors, so it is not asked while a tracer may be active.
    modulo = lacks_data(input) or _torch_wraps()
    return input.expand(input_shape), dim, indices.expand(result_shape), modulo


@cache
def _torch_wraps() -> bool:
    """Whether the installed torch takes the indices modulo the size of `dim`, or raises for one out of range."""
    one_value = torch.zeros(1, device="cpu")
    out_of_range = torch.tensor([-3], device="cpu")
    try:
        call_nested(torch.take_along_dim, one_value, out_of_range, 0)
    except (IndexError, RuntimeError):
        return False
    return True


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Save what torch saves. Its autograd node is that of the inner `gather`, which sees the wrapped indices."""
    input, indices, dim = inputs[:3]
    ctx.shape = input.shape
    ctx.is_flat = dim is None

    source, dim, index, modulo = _gather_arguments(input, indices, dim)
    if modulo:
        size: Any = torch.sym_max(source.shape[dim], 1)
        index = index % size
    sparse_grad = False
    gather.save_for_backward(ctx, (source, dim, index, sparse_grad), output)


def _backward(ctx: Any, grad: Tensor) -> Any:
    """The gradient of the `gather`, with the flattening or the broadcast of the input undone."""
    source_grad = gather.backward(ctx, grad)
    if ctx.is_flat:
        return source_grad.view(ctx.shape)
    return source_grad.sum_to_size(ctx.shape)


# The declaration


gather_op.serves(
    take_along_dim,
    checked_as=lambda function, input, dim, index, modulo: function(input, index, dim),
    torch_op=bridge.TorchOp(
        "take_along_dim(Tensor input, Tensor indices, int? dim=None) -> Tensor", rule=shapes.take_along_dim
    ),
    gradient=bridge.Gradient(_backward, _save),
)
