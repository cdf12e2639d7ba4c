"""`tkernels.cat`, and the op behind it, which joins tensors along one dimension.

The inputs are called *pieces*. The kernel reads them in place whatever their strides, and promotes their dtypes as it
copies. As in torch, the result is channels-last if every piece is. The op also serves `stack` and the dialects.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core import keys
from tkernels.core.space import Config
from tkernels.ops import key_parts, random_inputs, size_rule, sweeps
from tkernels.ops.concats import concat_kernel
from tkernels.ops.concats.concat_kernel import PIECES_PER_LAUNCH, ConcatPiece
from tkernels.shapes.sizes import require_tensors
from tkernels.shapes.tensor_meta import Layout, layout_of

# From this width on, no gain over torch is expected on dense, aligned pieces of one dtype.
_WIDE_PIECE_BYTES = 256
# This is None in the releases of torch that have dropped named tensors.
_has_names = getattr(Tensor, "has_names", None)


@bridge.drop_in(torch.cat)
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """As `torch.cat`."""
    if out is not None:
        return bridge.computed_into(out, tensors, lambda: cat(cast_for_out(tensors, out), dim))
    return serve_cat(tensors, bridge.integer(dim))


concat = concatenate = cat


def serve_cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """`cat_op.serve`, after the tests that are cheaper to make before a call is routed. It may raise `Declined`."""
    args = (tensors, dim)
    if len(tensors) > PIECES_PER_LAUNCH and bridge.current_backend() == "auto":
        cat_op.kernels.decline(args, f"a concat of more than {PIECES_PER_LAUNCH} tensors is bound by the host")
    if _has_names is not None and any(map(_has_names, tensors)):
        cat_op.kernels.decline(args, "a tensor has named dimensions")
    result: Tensor = cat_op.serve(*args)
    return result


def cast_for_out(tensors: Sequence[Tensor], out: Tensor) -> list[Tensor]:
    """Convert each piece straight to the dtype of `out`, as torch does. Promoting them first could round twice."""
    require_tensors("tensors", tensors)
    if not all(torch.can_cast(tensor.dtype, out.dtype) for tensor in tensors):
        raise TypeError(f"the tensors cannot be cast to the dtype of out, {out.dtype}")
    return [tensor.to(out.dtype) for tensor in tensors]


# What the op computes


def _reference(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim)


# The launch


def _launch(config: Config, out: Tensor, tensors: Sequence[Tensor], dim: int) -> None:
    # The kernel sees the output as a matrix. The dimensions that lie outside `dim` in memory make up its rows. `dim`
    # itself and the inner dimensions make up its columns.
    tensors = concat_kernel.castable([tensor for tensor in tensors if tensor.numel()], out.dtype)
    shape = out.shape
    dim %= out.ndim

    # List the dimensions innermost first. Each has one size, and a stride for every piece.
    order = _memory_order(out.ndim, channels_last=not out.is_contiguous())
    strides_by_dim = list(zip(*[tensor.stride() for tensor in tensors], strict=True))
    sizes = [shape[each_dim] for each_dim in order]
    strides = [list(strides_by_dim[each_dim]) for each_dim in order]

    joined = order.index(dim)
    inner_sizes, inner_strides = _merge_dimensions(sizes[:joined], strides[:joined])
    row_sizes, row_strides = _merge_dimensions(sizes[joined + 1 :], strides[joined + 1 :])
    if not row_sizes:  # The matrix has a single row.
        row_sizes = [1]
        row_strides = [[0] * len(tensors)]

    # The joined dimension absorbs the next inner one if every piece is contiguous across the two.
    lengths = [tensor.shape[dim] for tensor in tensors]
    joined_strides = strides[joined]
    if inner_sizes:
        inner_size = inner_sizes[-1]
        can_absorb = all(
            length == 1 or stride == inner_stride * inner_size
            for length, stride, inner_stride in zip(lengths, joined_strides, inner_strides[-1], strict=True)
        )
        if can_absorb:
            inner_sizes.pop()
            joined_strides = inner_strides.pop()
            lengths = [length * inner_size for length in lengths]

    # So far the strides were listed by dimension, but the kernel's launcher wants them by piece.
    row_strides_by_piece = zip(*row_strides, strict=True)
    column_strides_by_piece = zip(*inner_strides, joined_strides, strict=True)
    pieces = list(map(ConcatPiece, tensors, lengths, row_strides_by_piece, column_strides_by_piece))
    concat_kernel.launch_concat(config, out, pieces, row_sizes, inner_sizes)


def _memory_order(rank: int, *, channels_last: bool) -> list[int]:
    """The output's dimensions in the order in which they lie in memory, innermost first."""
    if channels_last:
        batch, channels = 0, 1
        return [channels, *range(rank - 1, channels, -1), batch]
    return [*range(rank - 1, -1, -1)]


def _merge_dimensions(sizes: list[int], strides: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """Drop the dimensions of size 1, and merge neighbouring ones across which every piece is contiguous.

    Dimensions are listed innermost first, and `strides[dim]` holds a stride for each piece.
    """
    merged_sizes: list[int] = []
    merged_strides: list[list[int]] = []
    for size, piece_strides in zip(sizes, strides, strict=True):
        if size == 1:
            continue
        if merged_sizes and piece_strides == [stride * merged_sizes[-1] for stride in merged_strides[-1]]:
            merged_sizes[-1] *= size
        else:
            merged_sizes.append(size)
            merged_strides.append(piece_strides)
    return merged_sizes, merged_strides


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tensors, dim = inputs[:2]
    ctx.dim = bridge.integer(dim) % output.ndim  # torch accepts any dim if all the tensors are empty vectors.
    ctx.dtypes = [tensor.dtype for tensor in tensors]
    # A piece of another rank is an empty vector, which torch skips. Its length is recorded as None.
    ctx.lengths = [tensor.shape[ctx.dim] if tensor.ndim == output.ndim else None for tensor in tensors]


def _backward(ctx: Any, grad: Tensor) -> list[Tensor]:
    """Each piece gets its own stretch of `grad`, in its own dtype."""
    piece_grads = []
    start = 0
    for length, dtype in zip(ctx.lengths, ctx.dtypes, strict=True):
        if length is None:
            piece_grad = grad.new_zeros(0)
        else:
            piece_grad = grad.narrow(ctx.dim, start, length)
            start = start + length
        piece_grads.append(bridge.in_dtype(piece_grad, dtype))
    return piece_grads


# Routing and tuning


def _key(tensors: Sequence[Tensor], dim: int) -> keys.Key:
    """Each piece is seen as a matrix with `rows` rows. `width` is the mean number of columns in a piece."""
    pieces = [tensor for tensor in tensors if tensor.numel()]
    if not pieces:
        return {"dtype": concat_kernel.dtype_names(tensors)}

    first = pieces[0]
    channels_last = all(layout_of(tensor) is not Layout.NCHW for tensor in tensors)
    memory_format = shapes.TensorMeta.from_tensor(first).memory_format if channels_last else torch.contiguous_format
    is_dense = all(piece.is_contiguous(memory_format=memory_format) for piece in pieces)

    order = _memory_order(first.ndim, channels_last=channels_last)
    row_dims = order[order.index(dim % first.ndim) + 1 :]
    rows = math.prod([first.shape[row_dim] for row_dim in row_dims])
    widths = [piece.numel() // rows for piece in pieces]

    # A power of two divides both an address and a width exactly if it divides their bitwise or.
    alignments = [piece.data_ptr() | (width * piece.itemsize) for piece, width in zip(pieces, widths, strict=True)]
    return {
        "dtype": concat_kernel.dtype_names(tensors),
        "layout": "dense" if is_dense else "strided",
        "access": key_parts.access_name(*alignments),
        "pieces": keys.bucket(len(pieces)),
        "rows": keys.bucket(rows),
        "width": keys.bucket(sum(widths) // len(pieces)),
    }


def _inputs(key: keys.Key, device: torch.device, seed: int) -> tuple[list[Tensor], int]:
    """Random arguments that have this key, for tuning and checking."""
    draw = random_inputs.Draw(device, seed)
    dim = 1
    return random_pieces(key, draw), dim


def random_pieces(key: keys.Key, draw: random_inputs.Draw) -> list[Tensor]:
    """As many matrices of one shape as the key has pieces. They take the key's dtypes in turn."""
    dtypes = random_inputs.dtypes_in(key)
    narrowest = min(dtypes, key=lambda dtype: dtype.itemsize)
    rows = random_inputs.size_in(key, "rows")
    width = random_inputs.width_in(int(key["width"]), key["access"], narrowest)

    pieces = []
    for number in range(int(key["pieces"])):
        dtype = dtypes[number % len(dtypes)]
        pieces.append(draw.values((rows, width), dtype, strided=key["layout"] == "strided"))
    return pieces


def _bytes_moved(tensors: Sequence[Tensor], *_: object, **__: object) -> int:
    """Each piece is read in its own dtype, and written in the widest of the dtypes."""
    widest = max([tensor.itemsize for tensor in tensors])
    return sum([_stored_bytes(tensor) + tensor.numel() * widest for tensor in tensors])


def _stored_bytes(tensor: Tensor) -> int:
    """The bytes that reading the whole tensor takes. An expanded dimension, whose stride is 0, is read only once."""
    if tensor.is_contiguous():
        return tensor.nbytes
    stored_sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return math.prod(stored_sizes) * tensor.itemsize


def _prefer_torch(key: keys.Key, bytes_moved: int) -> str | None:
    """Why `auto` leaves a call to torch, where no table has measured it."""
    if reason := size_rule.prefer_torch(key, bytes_moved):
        return reason

    has_one_dtype = "+" not in str(key["dtype"])
    if key["layout"] != "dense" or not has_one_dtype:
        return None
    is_aligned_or_flat = key["access"] == "16B" or key["rows"] == 1
    piece_bytes = int(key["width"]) * keys.dtype_named(key["dtype"]).itemsize
    if is_aligned_or_flat and piece_bytes >= _WIDE_PIECE_BYTES:
        return "no gain over torch is expected on wide aligned pieces"
    return None


def _swept_arguments(rows: int, draw: random_inputs.Draw) -> tuple[list[Tensor], int]:
    return [draw.values((rows, width), torch.float32) for width in (1, 15, 48)], 1


# The declaration


def call_with_one_dtype(function: Any, tensors: Sequence[Tensor], dim: int) -> Any:
    """For `check`: compute a `cat` with a dialect's concat, which does not promote dtypes itself."""
    promoted = shapes.cat(tensors, dim).dtype
    return function([tensor.to(promoted) for tensor in tensors], dim)


cat_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="cat",
        meta=shapes.cat,
        reference=_reference,
        backward=_backward,
        setup_context=_save,
        fusable=True,
        space=concat_kernel.SPACE,
        default=concat_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        prefer_torch=_prefer_torch,
        examples=[
            {"dtype": "float16", "layout": "strided", "access": "16B", "pieces": 8, "rows": 2**15, "width": 64},
            {"dtype": "float32", "layout": "dense", "access": "4B", "pieces": 3, "rows": 2**22, "width": 1},
            {"dtype": "bfloat16+float32", "layout": "dense", "access": "16B", "pieces": 2, "rows": 2**17, "width": 64},
        ],
        sweep=sweeps.by_size(cat, unit="rows of 1 + 15 + 48 float32", unit_bytes=256, arguments=_swept_arguments),
    ),
)
cat_op.serves(
    cat,
    aten=["cat"],
    torch_op=bridge.TorchOp("cat(Tensor[] tensors, int dim=0) -> Tensor", rule=shapes.cat),
    gradient=bridge.Gradient(_backward, _save),
    bytes_moved=_bytes_moved,
)
