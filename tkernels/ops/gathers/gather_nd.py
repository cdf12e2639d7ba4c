"""Slices chosen by index tuples: `out[b, i] = input[b, *index[b, i]]`. Negative indices wrap."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import saveable
from tkernels.core.dtypes import as_signed, has_few_torch_ops
from tkernels.core.keys import Key, bucket, dtype_name, dtype_named
from tkernels.core.private import torch_internals
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.gathers import gather_kernel
from tkernels.ops.gathers.gather_kernel import Wrap, wrapped
from tkernels.ops.key_parts import access_name, dense_rows, source_rows
from tkernels.ops.random_inputs import Draw, size_in, width_in

# The elements of a CPU result from which a flat index pays for making it.
_FLATTENED_FROM = 2**16


def _meta(input: Tensor, index: Tensor, batch_dims: int) -> shapes.TensorMeta:
    result = shapes.gather_nd(input, index, batch_dims)
    return gather_kernel.require_something_to_pick(input.shape[batch_dims : batch_dims + index.shape[-1]], result)


def _reference(input: Tensor, index: Tensor, batch_dims: int) -> Tensor:
    if has_few_torch_ops(input.dtype) and not input.requires_grad:
        return _reference(as_signed(input), index, batch_dims).view(input.dtype)
    picks = index.shape[:-1]
    if index.shape[-1] == 0:
        spread = input[(slice(None),) * batch_dims + (None,) * (len(picks) - batch_dims)]
        return spread.expand((*picks, *input.shape[batch_dims:])).clone(memory_format=torch.contiguous_format)
    if not picks:  # 0-D indices would be read on the host and give a view.
        return _reference(input, index[None], 0).squeeze(0)
    batches = [
        _positions(index, picks[dim]).view([picks[dim]] + [1] * (len(picks) - dim - 1)) for dim in range(batch_dims)
    ]
    components = index.long().unbind(-1)  # ONNX's GatherND takes int64 only.
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        # The TorchScript exporter adds up offsets without wrapping them.
        sizes = input.shape[batch_dims:]
        components = tuple(wrapped(part, size) for part, size in zip(components, sizes, strict=False))
    return input[(*batches, *components)].contiguous()


def _on_cpu(input: Tensor, index: Tensor, batch_dims: int) -> Tensor | None:
    """`index_select` copies a slice at a time, where indexing works out the address of every element."""
    depth, picks = index.shape[-1], index.shape[:-1]
    sizes, rest = input.shape[:depth], input.shape[depth:]
    is_large = depth and math.prod(picks) * math.prod(rest) >= _FLATTENED_FROM
    if batch_dims or not (is_large and rest and input.is_contiguous()) or has_few_torch_ops(input.dtype):
        return None
    slices = np.zeros(math.prod(picks), np.int64)
    # `index.numpy()` would forbid the caller ever to resize it.
    for picked, size in zip(np.from_dlpack(index.reshape(-1, depth).resolve_neg()).T.copy(), sizes, strict=True):
        if not -size <= (least := picked.min()) <= picked.max() < size:
            return None
        slices *= size
        slices += picked if least >= 0 else picked.astype(np.int64) % size
    result = input.flatten(0, depth - 1).index_select(0, torch.from_numpy(slices))
    return result if len(picks) == 1 else torch_internals.reshaped(result, (*picks, *rest))


def _positions(like: Tensor, count: int) -> Tensor:
    if torch_internals.is_traceable_wrapper_subclass(like):  # A DTensor takes no plain tensor as an index.
        return like.new_ones(count, dtype=torch.int64).cumsum(0) - 1
    return torch.arange(count, device=like.device)


def _width(input: Tensor, index: Tensor, batch_dims: int) -> int:
    return math.prod(input.shape[batch_dims + index.shape[-1] :])


def _key(input: Tensor, index: Tensor, batch_dims: int) -> Key:
    width = _width(input, index, batch_dims)
    return {
        "dtype": dtype_name(input.dtype),
        "layout": "dense" if input.is_contiguous() else "strided",
        "access": access_name(input.data_ptr(), width * input.itemsize),
        "depth": index.shape[-1],
        "rows": source_rows(input.numel() // max(width, 1), width * input.itemsize),
        "picks": bucket(math.prod(index.shape[:-1])),
        "width": bucket(width),
    }


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Tensor, Tensor, int]:
    draw, dtype, depth = Draw(device, seed), dtype_named(key["dtype"]), int(key["depth"])
    side = max(round(size_in(key, "rows") ** (1 / max(depth, 1))), 1)
    shape = (*[side] * depth, width_in(int(key["width"]), key["access"], dtype))
    index = draw.indices((size_in(key, "picks"), depth), 2 * side) - side
    return draw.values(shape, dtype, strided=key["layout"] == "strided"), index, 0


def _bytes_moved(input: Tensor, index: Tensor, batch_dims: int) -> int:
    return 2 * math.prod(index.shape[:-1]) * _width(input, index, batch_dims) * input.itemsize + index.nbytes


def _save_index(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, index, ctx.batch_dims = inputs
    ctx.shape = input.shape
    ctx.save_for_backward(saveable(index))


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    shape, (index,) = ctx.shape, ctx.saved_tensors
    end = ctx.batch_dims + index.shape[-1]
    slices, width = math.prod(shape[:end]), math.prod(shape[end:])
    # Gathering the slices' own numbers says which slice each row of the gradient belongs to.
    picks = _reference(_positions(index, slices).view(shape[:end]), index, ctx.batch_dims).reshape(-1)
    return grad.new_zeros((slices, width)).index_add_(0, picks, grad.reshape(picks.shape[0], width)).view(shape)


def gather_nd(input: Tensor, index: Tensor, batch_dims: int = 0) -> Tensor:
    """Slices of `input` chosen by the tuples in the last dimension of `index`. Negative indices wrap.

    The shape is `index.shape[:-1] + input.shape[batch_dims + index.shape[-1]:]`.
    """
    result: Tensor = gather_nd_op(input, index, batch_dims)
    return result


def _launch(config: Config, out: Tensor, input: Tensor, index: Tensor, batch_dims: int = 0) -> None:
    strides, axes = input.stride(), slice(batch_dims, batch_dims + index.shape[-1])
    after = strides[axes.stop :]
    source_strides = strides[:batch_dims] + (0,) * (index.ndim - 1 - batch_dims) + after
    index_strides = index.stride()[:-1] + (0,) * len(after)
    gather_kernel.launch_gather(config, out, input, index, source_strides, index_strides, axes, Wrap.NEGATIVE)


gather_nd_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="gather_nd",
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
        space=gather_kernel.SPACE,
        default=gather_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        backward=_backward,
        setup_context=_save_index,
        fusable=True,
        examples=[{**dense_rows("bfloat16"), "depth": 2, "rows": 2**16, "picks": 2**16, "width": 256}],
        sweep=sweeps.by_size(
            gather_nd,
            "pairs picking 32 float32",
            128,
            lambda n, draw: (draw.values((256, 256, 32), torch.float32), draw.indices((n, 2), 256)),
        ),
    ),
)
gather_nd_op.publish(gather_nd)
