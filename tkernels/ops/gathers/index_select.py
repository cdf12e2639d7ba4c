"""`tkernels.index_select`, and the op behind it, which picks whole slices along one dimension.

The op takes an index of any shape: `out[a, *p, b] = input[a, index[*p], b]`. So it also serves `embedding`, `x[index]`
and the dialects' gathers. With `wraps`, a negative index counts from the end. Without it, one is an error.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core import dtypes, keys
from tkernels.core.private import torch_internals
from tkernels.core.space import Config
from tkernels.ops import key_parts, random_inputs, size_rule, sweeps
from tkernels.ops.gathers import gather_kernel
from tkernels.ops.pooling import gradients

Strides = tuple[int, ...]


@bridge.drop_in(torch_internals.index_select)
def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As `torch.index_select`."""
    if out is not None:
        return bridge.computed_into(out, (input, index), lambda: index_select(input, dim, index))

    dim = bridge.integer(dim)
    wraps = False
    if index.ndim == 1 and input.ndim:
        result: Tensor = index_select_op.serve(input, dim, index, wraps)
        return result
    # One of the tensors is 0-D, or the call is wrong and the shape rule raises.
    shape = shapes.index_select(input, dim, index).shape
    result = index_select_op.serve(torch.atleast_1d(input), dim, index.view(1), wraps)
    return torch_internals.reshaped(result, shape)


# What the op computes


def _meta(input: Tensor, dim: int, index: Tensor, wraps: bool) -> shapes.TensorMeta:
    """The result's shape and dtype. It makes every check of the arguments."""
    result = shapes.gathers.take(input, dim, index)
    return gather_kernel.require_something_to_pick((input.shape[dim],), result)


def _reference(input: Tensor, dim: int, index: Tensor, wraps: bool) -> Tensor:
    """The result in plain torch, which is both the fallback and the oracle of the checks."""
    if dtypes.has_few_torch_ops(input.dtype) and not input.requires_grad:  # Such as uint32: move its bits as int32.
        return _reference(dtypes.as_signed(input), dim, index, wraps).view(input.dtype)
    picks = gather_kernel.wrapped(index, input.shape[dim]) if wraps else index
    if index.ndim == 1:
        return input.index_select(dim, picks)
    dim %= input.ndim
    rows = input.index_select(dim, picks.reshape(-1))
    return rows.reshape((*input.shape[:dim], *index.shape, *input.shape[dim + 1 :]))


# The launch


def _launch(config: Config, out: Tensor, input: Tensor, dim: int, index: Tensor, wraps: bool) -> None:
    # All gathers share one kernel. For each element of `out` it loads an index, and then the element that this names.
    source_strides, index_strides, axis = _strides_along_output(input.stride(), dim, index.stride())
    gather_kernel.launch_gather(config, out, input, index, source_strides, index_strides, axis, wraps)


@lru_cache(maxsize=1024)
def _strides_along_output(strides: Strides, dim: int, index_strides: Strides) -> tuple[Strides, Strides, slice]:
    """How far the source and the index move for each dimension of the output, and the axis that is picked along."""
    dim %= len(strides)
    before, after = strides[:dim], strides[dim + 1 :]
    # The output has the dimensions before `dim`, then the index's, then those after. Each part moves only one tensor.
    in_source = before + (0,) * len(index_strides) + after
    in_index = (0,) * len(before) + index_strides + (0,) * len(after)
    return in_source, in_index, slice(dim, dim + 1)


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Save the same tensor as `torch.index_select`, so that a checkpoint may recompute the call with either."""
    input, dim, index, last = inputs
    wraps = bool(last)  # The drop-in shares this function. Its last argument is `out`, which is always None here.
    ctx.shape = input.shape
    ctx.dim = bridge.integer(dim) % max(input.ndim, 1)
    ctx.save_for_backward(gather_kernel.wrapped(index, input.shape[dim]) if wraps else index)


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    """Each slice of `grad` is added to the slice that it was picked from."""
    shape = ctx.shape or (1,)  # A 0-D input counts as a vector of one element.
    dim = ctx.dim
    picks = ctx.saved_tensors[0].reshape(-1)
    slices = grad.reshape((*shape[:dim], picks.shape[0], *shape[dim + 1 :]))

    def on_kernels() -> Tensor:  # The backward kernel adds up the rows of a matrix.
        rows = slices.movedim(dim, 0)
        sums = gradients.on_kernels(rows.reshape(picks.shape[0], -1), picks, shape[dim])
        return sums.view(shape[dim], *rows.shape[1:]).movedim(0, dim).contiguous()

    total = gradients.routed(grad, on_kernels, lambda: torch.ops.aten.index_select_backward(slices, shape, dim, picks))
    return total if ctx.shape else total.squeeze(0)


# Routing and tuning


def _key(input: Tensor, dim: int, index: Tensor, wraps: bool) -> keys.Key:
    """The coarse description of a call under which a tuned config is stored."""
    # The pitch is the step between the runs of neighbouring elements. It limits how wide a load can be.
    if input.is_contiguous():
        pitch = None
    elif input.stride(-1) == 1:
        pitch = input.stride(dim)
    else:
        pitch = 1
    misalignment = input.data_ptr() % key_parts.WIDEST_ACCESS
    source = _key_of_source(input.shape, dim, pitch, input.dtype, misalignment)
    return {**source, "picks": keys.bucket(index.numel())}


@lru_cache(maxsize=1024)
def _key_of_source(shape: torch.Size, dim: int, pitch: int | None, dtype: torch.dtype, misalignment: int) -> keys.Key:
    """The input is seen as `[outer, rows, width]`. `access` is the widest load that its alignment allows."""
    dim %= len(shape)
    outer = math.prod(shape[:dim])
    width = math.prod(shape[dim + 1 :])
    return {
        "dtype": keys.dtype_name(dtype),
        "layout": "dense" if pitch is None else "strided",
        "access": key_parts.access_name(misalignment, width * dtype.itemsize, (pitch or 0) * dtype.itemsize),
        "outer": keys.bucket(outer),
        "rows": key_parts.source_rows(shape[dim], outer * width * dtype.itemsize),
        "width": keys.bucket(width),
    }


def _inputs(key: keys.Key, device: torch.device, seed: int) -> tuple[Tensor, int, Tensor, bool]:
    """Random arguments that have this key, for tuning and checking."""
    draw = random_inputs.Draw(device, seed)
    dtype = keys.dtype_named(key["dtype"])
    outer = random_inputs.size_in(key, "outer")
    rows = random_inputs.size_in(key, "rows")
    picks = random_inputs.size_in(key, "picks")
    width = random_inputs.width_in(int(key["width"]), key["access"], dtype)

    input = draw.values((outer, rows, width), dtype, strided=key["layout"] == "strided")
    index = draw.indices((picks,), rows)
    wraps = False
    if outer == 1:  # torch has a faster kernel for the usual 2-D form, and that is the one to beat.
        return input[0], 0, index, wraps
    return input.squeeze(2), 1, index, wraps


def _bytes_moved(input: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> int:
    """Each index is read, and its slice is read and written."""
    slice_bytes = input.numel() // max(input.shape[dim], 1) * input.itemsize
    return index.numel() * (2 * slice_bytes + index.itemsize)


def _prefer_torch(key: keys.Key, bytes_moved: int) -> str | None:
    """Why `auto` leaves a call to torch, where no table has measured it."""
    is_plain = key["layout"] == "dense" and key["access"] == "16B" and key["outer"] == 1
    if is_plain and int(key["width"]) * keys.dtype_named(key["dtype"]).itemsize >= 1024:
        return "no gain over torch is expected on wide aligned rows"
    return size_rule.prefer_torch(key, bytes_moved)


def _example(dtype: str, layout: str, access: str, **sizes: int) -> keys.Key:
    return {"dtype": dtype, "layout": layout, "access": access, **sizes}


def _swept_arguments(rows: int, draw: random_inputs.Draw) -> tuple[Tensor, int, Tensor]:
    return draw.values((rows, 16), torch.float32), 0, draw.indices((rows,), rows)


# The declaration


def _as_dynamo_knows_it(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Any:
    """Once PyG has replaced `torch.index_select`, Dynamo no longer knows the original."""
    if out is None:
        return input.index_select(dim, index)
    return out.resize_(shapes.index_select(input, dim, index).shape).copy_(input.index_select(dim, index))


index_select_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="index_select",
        meta=_meta,
        reference=_reference,
        backward=_backward,
        setup_context=_save,
        fusable=True,
        space=gather_kernel.SPACE,
        default=gather_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        prefer_torch=_prefer_torch,
        examples=[
            _example("float32", "dense", "16B", outer=1, rows=2**18, width=128, picks=2**17),
            _example("float16", "strided", "8B", outer=1, rows=2**18, width=128, picks=2**17),
            _example("bfloat16", "dense", "2B", outer=4096, rows=4096, width=1, picks=4096),
        ],
        sweep=sweeps.by_size(index_select, unit="rows of 16 float32", unit_bytes=64, arguments=_swept_arguments),
    ),
)
index_select_op.serves(
    index_select,
    checked_as=lambda function, input, dim, index, wraps: function(input, dim, index),
    aten=["index_select"],
    torch_op=bridge.TorchOp("index_select(Tensor input, int dim, Tensor index) -> Tensor", rule=shapes.index_select),
    gradient=bridge.Gradient(_backward, _save),
    use_backward_kernel=gradients.wants_backward_kernel,
    bytes_moved=_bytes_moved,
    when_compiling=_as_dynamo_knows_it,
)
