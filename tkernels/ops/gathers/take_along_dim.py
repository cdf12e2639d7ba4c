"""`torch.take_along_dim`: a `gather` of broadcast or flattened tensors."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import computed_into, integer
from tkernels.core.context import call_nested
from tkernels.core.private.torch_internals import lacks_data
from tkernels.ops.gathers.gather import backward, gather_op, save_as_torch_does


@cache
def _torch_wraps() -> bool:
    """Whether the installed torch wraps any index when it is given a `dim`."""
    try:
        call_nested(torch.take_along_dim, torch.zeros(1, device="cpu"), torch.tensor([-3], device="cpu"), 0)
    except (IndexError, RuntimeError):
        return False
    return True


def _as_gather(input: Tensor, indices: Tensor, dim: int | None) -> tuple[Tensor, int, Tensor, bool]:
    dim = None if dim is None else integer(dim)
    shape = shapes.take_along_dim(input, indices, dim).shape
    if dim is None:
        return input.view(-1), 0, indices.view(-1), False
    spread = list(shape)
    spread[dim] = input.shape[dim]
    return input.expand(spread), dim, indices.expand(shape), lacks_data(input) or _torch_wraps()


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """torch's node is that of the gather, which saves the wrapped indices."""
    ctx.shape, ctx.is_flat = inputs[0].shape, inputs[2] is None
    input, dim, indices, wraps = _as_gather(*inputs[:3])
    save_as_torch_does(
        ctx, (input, dim, indices % torch.sym_max(input.shape[dim], 1) if wraps else indices, False), output
    )


def _backward(ctx: Any, grad: Tensor) -> Any:
    return backward(ctx, grad).view(ctx.shape) if ctx.is_flat else backward(ctx, grad).sum_to_size(ctx.shape)


@bridge.drop_in(torch.take_along_dim)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, *, out: Tensor | None = None) -> Tensor:
    """As `torch.take_along_dim`."""
    if out is not None:
        return computed_into(out, (input,), lambda: take_along_dim(input, indices, dim))
    return gather_op.serve(*_as_gather(input, indices, dim))  # type: ignore[no-any-return]


gather_op.serves(
    take_along_dim,
    torch_op=bridge.TorchOp(
        "take_along_dim(Tensor input, Tensor indices, int? dim=None) -> Tensor", rule=shapes.take_along_dim
    ),
    gradient=bridge.Gradient(_backward, _save),
    checked_as=lambda function, input, dim, index, modulo: function(input, index, dim),
)
