"""Whole slices along one dimension, for an index of any shape: `index_select`, `x[index]`, the dialects' gathers."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tkernels import shapes
from tkernels.bridge.declaring import op_behind_function
from tkernels.bridge.drop_in import drop_in
from tkernels.bridge.gradients import Gradient, saveable, with_gradient
from tkernels.bridge.library import register_function
from tkernels.bridge.outputs import computed_into
from tkernels.bridge.override import overrides
from tkernels.bridge.parsing import integer
from tkernels.core import torch_internals
from tkernels.core.arguments import Declined
from tkernels.core.dtypes import as_signed, has_few_torch_ops
from tkernels.core.keys import Key, bucket, dtype_name, dtype_named
from tkernels.core.space import Config
from tkernels.language.addressing import WIDEST_ACCESS
from tkernels.ops.gathers import gather_kernel
from tkernels.ops.gathers.gather_kernel import Strides
from tkernels.ops.key_parts import access_name, source_rows
from tkernels.ops.pooling import gradients
from tkernels.ops.random_inputs import Draw, size_in, width_in
from tkernels.shapes import TensorMeta
from tkernels.shapes.gathers import take
from tkernels.shapes.sizes import INDEX_DTYPES

_WIDE_ROW_BYTES = 1024


def _meta(input: Tensor, dim: int, index: Tensor, wraps: bool) -> TensorMeta:
    result = take(input, dim, index)
    return gather_kernel.require_something_to_pick((input.shape[dim],), result)


def _reference(input: Tensor, dim: int, index: Tensor, wraps: bool) -> Tensor:
    if has_few_torch_ops(input.dtype) and not input.requires_grad:
        return _reference(as_signed(input), dim, index, wraps).view(input.dtype)
    picks = gather_kernel.wrapped(index, input.shape[dim]) if wraps else index
    if index.ndim == 1:
        return input.index_select(dim, picks)
    dim %= input.ndim
    rows = input.index_select(dim, picks.reshape(-1))
    return rows.reshape((*input.shape[:dim], *index.shape, *input.shape[dim + 1 :]))


@lru_cache(maxsize=1024)
def _key_of_source(shape: torch.Size, dim: int, pitch: int | None, dtype: torch.dtype, misalignment: int) -> Key:
    dim %= len(shape)
    outer, width = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    return {
        "dtype": dtype_name(dtype),
        "layout": "dense" if pitch is None else "strided",
        "access": access_name(misalignment, width * dtype.itemsize, (pitch or 0) * dtype.itemsize),
        "outer": bucket(outer),
        "rows": source_rows(shape[dim], outer * width * dtype.itemsize),
        "width": bucket(width),
    }


def _key(input: Tensor, dim: int, index: Tensor, wraps: bool) -> Key:
    pitch = None if input.is_contiguous() else input.stride(dim) if input.stride(-1) == 1 else 1
    source = _key_of_source(input.shape, dim, pitch, input.dtype, input.data_ptr() % WIDEST_ACCESS)
    return {**source, "picks": bucket(index.numel())}


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Tensor, int, Tensor, bool]:
    draw, dtype = Draw(device, seed), dtype_named(key["dtype"])
    shape = (size_in(key, "outer"), size_in(key, "rows"), width_in(int(key["width"]), key["access"], dtype))
    input = draw.values(shape, dtype, strided=key["layout"] == "strided")
    index = draw.indices((size_in(key, "picks"),), shape[1])
    # torch has a faster kernel for the usual 2-D form, and it is the rival.
    return (input[0], 0, index, False) if shape[0] == 1 else (input.squeeze(2), 1, index, False)


def _bytes_moved(input: Tensor, dim: int, index: Tensor, wraps: bool) -> int:
    slice_bytes = input.numel() // max(input.shape[dim], 1) * input.itemsize
    return index.numel() * (2 * slice_bytes + index.itemsize)


def _prefer_torch(key: Key, bytes_moved: int) -> str | None:
    is_plain = key["layout"] == "dense" and key["access"] == "16B" and key["outer"] == 1
    if is_plain and int(key["width"]) * dtype_named(key["dtype"]).itemsize >= _WIDE_ROW_BYTES:
        return "no gain over torch is expected on wide aligned rows"
    return gather_kernel.prefer_torch(key, bytes_moved)


@lru_cache(maxsize=1024)
def _walk(strides: Strides, dim: int, index_strides: Strides) -> tuple[Strides, Strides, slice]:
    """How far the source and the index move for each dimension of the output, and the axis that is picked along."""
    dim %= len(strides)
    before, after = strides[:dim], strides[dim + 1 :]
    in_source = before + (0,) * len(index_strides) + after
    return in_source, (0,) * len(before) + index_strides + (0,) * len(after), slice(dim, dim + 1)


def _example(dtype: str, layout: str, access: str, outer: int, rows: int, picks: int, width: int) -> Key:
    return {
        "dtype": dtype,
        "layout": layout,
        "access": access,
        "outer": outer,
        "rows": rows,
        "width": width,
        "picks": picks,
    }


def _save_picks(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, dim, index = inputs[:3]
    ctx.shape, ctx.dim = input.shape, dim % max(input.ndim, 1)
    ctx.save_for_backward(saveable(index))


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    shape, dim, picks = ctx.shape, ctx.dim, ctx.saved_tensors[0].reshape(-1)
    slices = grad.reshape((*shape[:dim], picks.shape[0], *shape[dim + 1 :]))
    picks = gather_kernel.wrapped(picks, shape[dim])
    return gradients.routed(
        grad,
        lambda: gradients.along(dim, slices, picks, shape),
        lambda: grad.new_zeros(shape).index_add_(dim, picks, slices),
    )


@op_behind_function(
    name="index_select",
    meta=_meta,
    reference=_reference,
    space=gather_kernel.SPACE,
    default=gather_kernel.default_config,
    key=_key,
    inputs=_inputs,
    bytes_moved=_bytes_moved,
    prefer_torch=_prefer_torch,
    backward=_backward,
    setup_context=_save_picks,
    examples=[
        _example("float32", "dense", "16B", outer=1, rows=2**18, picks=2**17, width=128),
        _example("float16", "strided", "8B", outer=1, rows=2**18, picks=2**17, width=128),
        _example("bfloat16", "dense", "2B", outer=4096, rows=4096, picks=4096, width=1),
    ],
)
def index_select_op(config: Config, out: Tensor, input: Tensor, dim: int, index: Tensor, wraps: bool) -> None:
    source_strides, index_strides, axis = _walk(input.stride(), dim, index.stride())
    gather_kernel.launch_gather(config, out, input, index, source_strides, index_strides, axis, wraps)


@overrides("index_select")
def _aten_index_select(input: Tensor, dim: int, index: Tensor) -> Any:
    if index.ndim == 1 and input.ndim:
        return index_select_op.launch_kernels((input, dim, index, False))
    shape = shapes.index_select(input, dim, index).shape
    result = index_select_op.launch_kernels((torch.atleast_1d(input), dim, index.view(1), False))
    return torch_internals.reshaped(result, shape)


def _is_row_major(strides: Sequence[int], sizes: Sequence[int]) -> bool:
    """Whether no dimension would move if torch ordered them by stride, then size. A stride of 0 has no place there.

    A contiguous tensor can fail this: the stride of a dimension of size 1 counts too, and may move the others.
    """
    dims = [dim for dim in zip(strides, sizes, strict=True) if dim[0]]
    return all(outer >= inner for outer, inner in pairwise(dims))


@overrides("index.Tensor")
def _aten_index(input: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """`input[:, ..., :, index]`."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in INDEX_DTYPES or len(indices) > input.ndim:
        raise Declined("the index is not one integer tensor")
    dim, index = given[0]
    args = (input, dim, index, True)
    if index.device != input.device:
        raise Declined("the index is on another device")
    if input.ndim > 2 or index.ndim > 1:
        kept = [0 if at == dim else stride for at, stride in enumerate(input.stride())]
        if not (_is_row_major(kept, input.shape) and _is_row_major(index.stride(), index.shape)):
            index_select_op.decline(args, "torch keeps the order of permuted dimensions in its result")
    return index_select_op.launch_kernels(args)


def _save_as_torch_does(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, ctx.dim, index = inputs
    ctx.shape = input.shape
    ctx.save_for_backward(index)


def _drop_in_backward(ctx: Any, grad: Tensor) -> Tensor:
    shape, (index,) = ctx.shape, ctx.saved_tensors
    return gradients.routed(
        grad,
        lambda: gradients.along(ctx.dim, torch.atleast_1d(grad), index.view(-1), shape or (1,)).view(shape),
        lambda: torch.ops.aten.index_select_backward(grad, shape, ctx.dim, index),
    )


_GRADIENT = Gradient(_drop_in_backward, _save_as_torch_does)


def _on_torch(*args: Any, **kwargs: Any) -> Any:
    if not gradients.is_ours(args[0] if args else kwargs.get("input")):
        return torch_internals.index_select(*args, **kwargs)
    given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
    if given.keys() != {"input", "dim", "index"} or type(given["dim"]) is not int:
        return torch_internals.index_select(*args, **kwargs)
    with torch.no_grad():
        result = torch_internals.index_select(*args, **kwargs)
    return with_gradient(result, _GRADIENT, (given["input"], given["dim"], given["index"]))


def _as_dynamo_knows_it(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Any:
    """Once PyG has replaced `torch.index_select`, Dynamo no longer knows the original."""
    if out is None:
        return input.index_select(dim, index)
    return out.resize_(shapes.index_select(input, dim, index).shape).copy_(input.index_select(dim, index))


@drop_in(
    torch_internals.index_select,
    index_select_op,
    lambda input, dim, index, **_: (input, dim, index, False),
    when_compiling=_as_dynamo_knows_it,
    when_passed_on=_on_torch,
)
def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As `torch.index_select`."""
    if out is not None:
        return computed_into(out, (input, index), lambda: index_select(input, dim, index))
    args = (input, integer(dim), index)
    return with_gradient(_aten_index_select(*args), _GRADIENT, args)


register_function(
    "index_select(Tensor input, int dim, Tensor index) -> Tensor",
    index_select,
    shapes.index_select,
    torch_internals.index_select,
    _GRADIENT,
)
