"""`tkernels.gather`, and the op behind it, which picks single elements along one dimension.

For `dim=1`, `out[i][j] = input[i][index[i][j]]`. The op also serves `take_along_dim`, for which it has the flag
`modulo`. With it, every index is taken modulo the size of `dim`. Without it, an index out of range is an error.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core import keys
from tkernels.core.private import torch_internals
from tkernels.core.space import Config
from tkernels.ops import key_parts, random_inputs, size_rule, sweeps
from tkernels.ops.gathers import gather_kernel
from tkernels.ops.gathers.gather_kernel import Wrap


@bridge.drop_in(torch.gather)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None) -> Tensor:
    """As `torch.gather`."""
    bridge.check_flags(sparse_grad)
    if out is not None:
        return bridge.computed_into(out, (input, index), lambda: gather(input, dim, index))

    modulo = False
    if input.ndim and index.ndim:
        result: Tensor = gather_op.serve(input, bridge.integer(dim), index, modulo)
        return result
    # torch treats a 0-D tensor as a vector of one element.
    result = gather_op.serve(torch.atleast_1d(input), bridge.integer(dim), torch.atleast_1d(index), modulo)
    return torch_internals.reshaped(result, index.shape)


# What the op computes


def _meta(input: Tensor, dim: int, index: Tensor, modulo: bool) -> shapes.TensorMeta:
    """The result's shape and dtype. It makes every check of the arguments."""
    result = shapes.gather(input, dim, index)
    axis_sizes = (input.shape[dim],) if input.ndim else ()
    return gather_kernel.require_something_to_pick(axis_sizes, result)


def _reference(input: Tensor, dim: int, index: Tensor, modulo: bool) -> Tensor:
    """The result in plain torch, which is both the fallback and the oracle of the checks."""
    if modulo:
        index = index % max(input.size(dim), 1)
    return torch.gather(input, dim, index)


# The launch


def _launch(config: Config, out: Tensor, input: Tensor, dim: int, index: Tensor, modulo: bool) -> None:
    dim %= input.ndim
    axis = slice(dim, dim + 1)
    wrap = Wrap.MODULO if modulo else Wrap.NEVER

    # Along `dim`, the index alone decides which element is read, so a step in the output does not move the source.
    source_strides = list(input.stride())
    source_strides[dim] = 0
    gather_kernel.launch_gather(config, out, input, index, tuple(source_strides), index.stride(), axis, wrap)


# The gradient


def save_for_backward(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Save the same tensors as `torch.gather`, so that a checkpoint may recompute the call with either."""
    input, dim, index, sparse_grad = inputs[:4]
    ctx.dim = bridge.integer(dim)
    ctx.sparse_grad = sparse_grad
    ctx.save_for_backward(index, input)


def backward(ctx: Any, grad: Tensor) -> Any:
    index, input = ctx.saved_tensors
    return torch.ops.aten.gather_backward(grad, input, ctx.dim, index, ctx.sparse_grad)


# Routing and tuning


def _unsupported(input: Tensor, dim: int, index: Tensor, modulo: bool) -> str | None:
    if (input.ndim == 0 or index.ndim == 0) and index.numel():
        return "a tensor is 0-D"
    return None


def _key(input: Tensor, dim: int, index: Tensor, modulo: bool) -> keys.Key:
    """The input is seen as `[outer, rows, width]`, and the index as `[outer, picks, width]`."""
    if index.numel() == 0:
        return {"dtype": keys.dtype_name(input.dtype)}

    dim %= index.ndim
    outer = index.shape[:dim].numel()
    width = index.shape[dim + 1 :].numel()
    # An index that is expanded along its last dimension picks neighbouring elements, which can be moved together.
    is_expanded = width > 1 and index.stride(-1) == 0
    return {
        "dtype": keys.dtype_name(input.dtype),
        "layout": "expanded" if is_expanded else "dense",
        "outer": keys.bucket(outer),
        "rows": key_parts.source_rows(input.shape[dim], outer * width * input.itemsize),
        "picks": keys.bucket(index.shape[dim]),
        "width": keys.bucket(width),
    }


def _inputs(key: keys.Key, device: torch.device, seed: int) -> tuple[Tensor, int, Tensor, bool]:
    """Random arguments that have this key, for tuning and checking."""
    draw = random_inputs.Draw(device, seed)
    outer = random_inputs.size_in(key, "outer")
    rows = random_inputs.size_in(key, "rows")
    picks = random_inputs.size_in(key, "picks")
    width = int(key["width"])

    stored_width = 1 if key["layout"] == "expanded" else width
    index = draw.indices((outer, picks, stored_width), rows).expand(-1, -1, width)
    input = draw.values((outer, rows, width), keys.dtype_named(key["dtype"]))
    dim, modulo = 1, False
    return input, dim, index, modulo


def _bytes_moved(input: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> int:
    """Each picked element is read and written. An index that is repeated by a stride of 0 is read only once."""
    stored_indices = 1
    for size, stride in zip(index.shape, index.stride(), strict=True):
        if stride:
            stored_indices *= size
    return 2 * index.numel() * input.itemsize + stored_indices * index.itemsize


def _swept_arguments(rows: int, draw: random_inputs.Draw) -> tuple[Tensor, int, Tensor]:
    return draw.values((rows, 256), torch.float32), 1, draw.indices((rows, 64), below=256)


# The declaration


gather_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="gather",
        meta=_meta,
        reference=_reference,
        fusable=True,
        space=gather_kernel.SPACE,
        default=gather_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        unsupported=_unsupported,
        prefer_torch=size_rule.prefer_torch,
        examples=[
            {"dtype": "float32", "layout": "dense", "outer": 8192, "rows": 1024, "picks": 512, "width": 1},
            {"dtype": "float16", "layout": "expanded", "outer": 64, "rows": 2048, "picks": 1024, "width": 128},
        ],
        sweep=sweeps.by_size(
            gather, unit="rows of 64 picks from 256 float32", unit_bytes=256, arguments=_swept_arguments
        ),
    ),
)
gather_op.serves(
    gather,
    checked_as=lambda function, input, dim, index, modulo: function(input, dim, index),
    aten=["gather"],
    torch_op=bridge.TorchOp("gather(Tensor input, int dim, Tensor index) -> Tensor", rule=shapes.gather),
    gradient=bridge.Gradient(backward, save_for_backward),
    bytes_moved=_bytes_moved,
)
