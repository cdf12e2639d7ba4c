"""`tkernels.gather_nd`, and the op behind it, which picks slices by index tuples: `out[b, i] = input[b, *index[b, i]]`.

The last dimension of `index` holds the tuples, and its size is called the *depth*. The first `batch_dims` dimensions of
both tensors are matched with each other, not indexed. A negative index counts from the end.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core import dtypes, keys
from tkernels.core.private import torch_internals
from tkernels.core.space import Config
from tkernels.ops import key_parts, random_inputs, sweeps
from tkernels.ops.gathers import gather_kernel
from tkernels.ops.gathers.gather_kernel import Wrap

# On a CPU, turning the tuples into row numbers pays only if the result has at least this many elements.
_FEWEST_CPU_ELEMENTS = 2**16


def gather_nd(input: Tensor, index: Tensor, batch_dims: int = 0) -> Tensor:
    """Slices of `input` chosen by the tuples in the last dimension of `index`. Negative indices wrap.

    The shape is `index.shape[:-1] + input.shape[batch_dims + index.shape[-1]:]`.
    """
    result: Tensor = gather_nd_op(input, index, batch_dims)
    return result


# What the op computes


def _meta(input: Tensor, index: Tensor, batch_dims: int) -> shapes.TensorMeta:
    """The result's shape and dtype. It makes every check of the arguments."""
    result = shapes.gather_nd(input, index, batch_dims)
    axis_sizes = input.shape[batch_dims : batch_dims + index.shape[-1]]
    return gather_kernel.require_something_to_pick(axis_sizes, result)


def _reference(input: Tensor, index: Tensor, batch_dims: int) -> Tensor:
    """The result in plain torch, which is both the fallback and the oracle of the checks."""
    if dtypes.has_few_torch_ops(input.dtype) and not input.requires_grad:  # Such as uint32: move its bits as int32.
        return _reference(dtypes.as_signed(input), index, batch_dims).view(input.dtype)

    picks_shape = index.shape[:-1]
    if index.shape[-1] == 0:  # An empty tuple picks the whole of its batch's input.
        batch_axes = (slice(None),) * batch_dims
        new_axes = (None,) * (len(picks_shape) - batch_dims)
        repeated = input[batch_axes + new_axes].expand((*picks_shape, *input.shape[batch_dims:]))
        return repeated.clone(memory_format=torch.contiguous_format)
    if not picks_shape:
        # A single tuple would unbind into 0-D tensors. torch reads those on the host, and returns a view.
        return _reference(input, index[None], batch_dims=0).squeeze(0)

    # Each batch dimension is indexed by its own positions, in a shape that broadcasts against the components.
    batch_indices = []
    for dim in range(batch_dims):
        size = picks_shape[dim]
        trailing_ones = [1] * (len(picks_shape) - dim - 1)
        batch_indices.append(_arange_like(index, size).view([size, *trailing_ones]))

    components = index.long().unbind(-1)  # When this is exported to ONNX, GatherND takes only int64.
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        # The TorchScript exporter adds up the components' offsets without wrapping the negative ones.
        pairs = zip(components, input.shape[batch_dims:], strict=False)
        components = tuple(gather_kernel.wrapped(component, size) for component, size in pairs)
    return input[(*batch_indices, *components)].contiguous()


def _arange_like(like: Tensor, count: int) -> Tensor:
    """`torch.arange(count)`, as a tensor that can be used in one indexing expression with `like`."""
    if torch_internals.is_traceable_wrapper_subclass(like):  # A DTensor cannot be indexed by a plain tensor.
        return like.new_ones(count, dtype=torch.int64).cumsum(0) - 1
    return torch.arange(count, device=like.device)


def _on_cpu(input: Tensor, index: Tensor, batch_dims: int) -> Tensor | None:
    """The result by `index_select`, or None to leave the call to the reference.

    `index_select` copies a whole slice at a time, whereas the reference works out the address of every element.
    """
    depth = index.shape[-1]
    picks_shape = index.shape[:-1]
    slice_shape = input.shape[depth:]
    if batch_dims or depth == 0 or not slice_shape:
        return None
    picks = math.prod(picks_shape)
    if picks * math.prod(slice_shape) < _FEWEST_CPU_ELEMENTS:
        return None
    if not input.is_contiguous() or dtypes.has_few_torch_ops(input.dtype):
        return None

    # This uses DLPack because after `index.numpy()` the caller could never resize the index again.
    tuples = np.from_dlpack(index.reshape(-1, depth).resolve_neg())
    components = tuples.T.copy()

    # Number the slices in row-major order, and find the number that each tuple names.
    slice_numbers = np.zeros(picks, np.int64)
    for component, size in zip(components, input.shape[:depth], strict=True):
        least = component.min()
        if least < -size or component.max() >= size:
            return None  # The reference raises the error.
        slice_numbers *= size
        slice_numbers += component if least >= 0 else component.astype(np.int64) % size

    result = input.flatten(0, depth - 1).index_select(0, torch.from_numpy(slice_numbers))
    if len(picks_shape) == 1:
        return result
    return torch_internals.reshaped(result, (*picks_shape, *slice_shape))


# The launch


def _launch(config: Config, out: Tensor, input: Tensor, index: Tensor, batch_dims: int = 0) -> None:
    axes = slice(batch_dims, batch_dims + index.shape[-1])
    strides = input.stride()
    batch_strides, slice_strides = strides[: axes.start], strides[axes.stop :]
    pick_dims = index.ndim - 1 - batch_dims

    # The output has batch dimensions, then pick dimensions, then the dimensions of a slice. A step along a pick
    # dimension moves only the index, and a step within a slice moves only the source.
    source_strides = batch_strides + (0,) * pick_dims + slice_strides
    index_strides = index.stride()[:-1] + (0,) * len(slice_strides)
    gather_kernel.launch_gather(config, out, input, index, source_strides, index_strides, axes, Wrap.NEGATIVE)


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, index, batch_dims = inputs
    ctx.shape = input.shape
    ctx.batch_dims = batch_dims
    ctx.save_for_backward(bridge.saveable(index))


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    """Each slice of `grad` is added to the slice that it was picked from."""
    (index,) = ctx.saved_tensors
    indexed_dims = ctx.batch_dims + index.shape[-1]
    indexed_shape = ctx.shape[:indexed_dims]
    slices = math.prod(indexed_shape)
    width = math.prod(ctx.shape[indexed_dims:])

    # Repeating the gather on the slices' numbers shows which slice each row of the gradient belongs to.
    slice_numbers = _arange_like(index, slices).view(indexed_shape)
    picked = _reference(slice_numbers, index, ctx.batch_dims).reshape(-1)

    total = grad.new_zeros((slices, width))
    total.index_add_(0, picked, grad.reshape(picked.shape[0], width))
    return total.view(ctx.shape)


# Routing and tuning


def _slice_width(input: Tensor, index: Tensor, batch_dims: int) -> int:
    """The number of elements that one index tuple picks."""
    return math.prod(input.shape[batch_dims + index.shape[-1] :])


def _key(input: Tensor, index: Tensor, batch_dims: int) -> keys.Key:
    """The input is seen as `rows` slices of `width` elements, of which `picks` are picked."""
    width = _slice_width(input, index, batch_dims)
    slice_bytes = width * input.itemsize
    return {
        "dtype": keys.dtype_name(input.dtype),
        "layout": "dense" if input.is_contiguous() else "strided",
        "access": key_parts.access_name(input.data_ptr(), slice_bytes),
        "depth": index.shape[-1],
        "rows": key_parts.source_rows(input.numel() // max(width, 1), slice_bytes),
        "picks": keys.bucket(math.prod(index.shape[:-1])),
        "width": keys.bucket(width),
    }


def _inputs(key: keys.Key, device: torch.device, seed: int) -> tuple[Tensor, Tensor, int]:
    """Random arguments that have this key, for tuning and checking."""
    draw = random_inputs.Draw(device, seed)
    dtype = keys.dtype_named(key["dtype"])
    depth = int(key["depth"])
    rows = random_inputs.size_in(key, "rows")
    picks = random_inputs.size_in(key, "picks")
    width = random_inputs.width_in(int(key["width"]), key["access"], dtype)

    # The rows are arranged as a cube with `depth` dimensions. About half of the indices are negative.
    side = max(round(rows ** (1 / max(depth, 1))), 1)
    index = draw.indices((picks, depth), below=2 * side) - side
    input = draw.values((*[side] * depth, width), dtype, strided=key["layout"] == "strided")
    batch_dims = 0
    return input, index, batch_dims


def _bytes_moved(input: Tensor, index: Tensor, batch_dims: int) -> int:
    """Each index tuple is read, and its slice is read and written."""
    picks = math.prod(index.shape[:-1])
    slice_bytes = _slice_width(input, index, batch_dims) * input.itemsize
    return 2 * picks * slice_bytes + index.nbytes


def _swept_arguments(pairs: int, draw: random_inputs.Draw) -> tuple[Tensor, Tensor]:
    return draw.values((256, 256, 32), torch.float32), draw.indices((pairs, 2), below=256)


# The declaration


gather_nd_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="gather_nd",
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
        backward=_backward,
        setup_context=_save,
        fusable=True,
        space=gather_kernel.SPACE,
        default=gather_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        examples=[{**key_parts.dense_rows("bfloat16"), "depth": 2, "rows": 2**16, "picks": 2**16, "width": 256}],
        sweep=sweeps.by_size(gather_nd, unit="pairs picking 32 float32", unit_bytes=128, arguments=_swept_arguments),
    ),
)
gather_nd_op.publish(gather_nd)
