"""torch's element-wise gather: `out[i][j] = input[i][index[i][j]]` for dim 1."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import check_flags, computed_into, integer
from tkernels.core.keys import Key, bucket, dtype_name, dtype_named
from tkernels.core.private import torch_internals
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.gathers import gather_kernel
from tkernels.ops.gathers.gather_kernel import Wrap
from tkernels.ops.key_parts import source_rows
from tkernels.ops.random_inputs import Draw, size_in


def _meta(input: Tensor, dim: int, index: Tensor, modulo: bool) -> shapes.TensorMeta:
    result = shapes.gather(input, dim, index)
    return gather_kernel.require_something_to_pick((input.shape[dim],) if input.ndim else (), result)


def _reference(input: Tensor, dim: int, index: Tensor, modulo: bool) -> Tensor:
    return torch.gather(input, dim, index % max(input.size(dim), 1) if modulo else index)


def _unsupported(input: Tensor, dim: int, index: Tensor, modulo: bool) -> str | None:
    return "a tensor is 0-D" if 0 in (input.ndim, index.ndim) and index.numel() else None


def _key(input: Tensor, dim: int, index: Tensor, modulo: bool) -> Key:
    if index.numel() == 0:
        return {"dtype": dtype_name(input.dtype)}
    dim %= index.ndim
    outer, width = index.shape[:dim].numel(), index.shape[dim + 1 :].numel()
    return {
        "dtype": dtype_name(input.dtype),
        "layout": "expanded" if width > 1 and index.stride(-1) == 0 else "dense",
        "outer": bucket(outer),
        "rows": source_rows(input.shape[dim], outer * width * input.itemsize),
        "picks": bucket(index.shape[dim]),
        "width": bucket(width),
    }


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Tensor, int, Tensor, bool]:
    draw = Draw(device, seed)
    outer, rows, picks, width = size_in(key, "outer"), size_in(key, "rows"), size_in(key, "picks"), int(key["width"])
    index = draw.indices((outer, picks, 1 if key["layout"] == "expanded" else width), rows)
    return draw.values((outer, rows, width), dtype_named(key["dtype"])), 1, index.expand(-1, -1, width), False


def _bytes_moved(input: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> int:
    distinct_indices = torch.Size(size for size, step in zip(index.shape, index.stride(), strict=True) if step).numel()
    return 2 * index.numel() * input.itemsize + distinct_indices * index.itemsize


def save_as_torch_does(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, dim, index, ctx.sparse_grad, *_ = inputs
    ctx.dim = integer(dim)
    ctx.save_for_backward(index, input)


def backward(ctx: Any, grad: Tensor) -> Any:
    index, input = ctx.saved_tensors
    return torch.ops.aten.gather_backward(grad, input, ctx.dim, index, ctx.sparse_grad)


def _launch(config: Config, out: Tensor, input: Tensor, dim: int, index: Tensor, modulo: bool) -> None:
    dim %= input.ndim
    strides = list(input.stride())
    strides[dim] = 0
    wrap = Wrap.MODULO if modulo else Wrap.NEVER
    gather_kernel.launch_gather(config, out, input, index, tuple(strides), index.stride(), slice(dim, dim + 1), wrap)


@bridge.drop_in(torch.gather)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None) -> Tensor:
    """As `torch.gather`."""
    check_flags(sparse_grad)
    if out is not None:
        return computed_into(out, (input, index), lambda: gather(input, dim, index))
    if input.ndim and index.ndim:
        return gather_op.serve(input, integer(dim), index, False)  # type: ignore[no-any-return]
    result = gather_op.serve(torch.atleast_1d(input), integer(dim), torch.atleast_1d(index), False)
    return torch_internals.reshaped(result, index.shape)


gather_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="gather",
        fusable=True,
        meta=_meta,
        reference=_reference,
        space=gather_kernel.SPACE,
        default=gather_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        unsupported=_unsupported,
        prefer_torch=gather_kernel.prefer_torch,
        examples=[
            {"dtype": "float32", "layout": "dense", "outer": 8192, "rows": 1024, "picks": 512, "width": 1},
            {"dtype": "float16", "layout": "expanded", "outer": 64, "rows": 2048, "picks": 1024, "width": 128},
        ],
        sweep=sweeps.by_size(
            gather,
            "rows of 64 picks from 256 float32",
            256,
            lambda n, draw: (draw.values((n, 256), torch.float32), 1, draw.indices((n, 64), 256)),
        ),
    ),
)
gather_op.serves(
    gather,
    aten=["gather"],
    torch_op=bridge.TorchOp("gather(Tensor input, int dim, Tensor index) -> Tensor", rule=shapes.gather),
    gradient=bridge.Gradient(backward, save_as_torch_does),
    bytes_moved=_bytes_moved,
    checked_as=lambda function, *args: function(*args[:3]),
)
