"""torch's concat: any strides read in place, dtypes promoted, channels-last kept."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import computed_into, current_backend, in_dtype, integer
from tkernels.core.keys import Key, bucket, dtype_named
from tkernels.core.routing import LAUNCH_BOUND, LAUNCH_BOUND_BYTES
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.concats import concat_kernel
from tkernels.ops.concats.concat_kernel import Piece
from tkernels.ops.key_parts import access_name
from tkernels.ops.random_inputs import Draw, dtypes_in, size_in, width_in
from tkernels.shapes.sizes import require_tensors
from tkernels.shapes.tensor_meta import Layout, layout_of

_WIDE_PIECE_BYTES = 256
_has_names = getattr(Tensor, "has_names", None)  # Later releases have no named tensors.


def _reference(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim)


def _memory_order(rank: int, channels_last: bool) -> list[int]:
    """The output's dimensions, innermost first."""
    return [1, *range(rank - 1, 1, -1), 0] if channels_last else [*range(rank - 1, -1, -1)]


def _key(tensors: Sequence[Tensor], dim: int) -> Key:
    pieces = [tensor for tensor in tensors if tensor.numel()]
    if not pieces:
        return {"dtype": concat_kernel.dtype_names(tensors)}
    first = pieces[0]
    channels_last = all(layout_of(tensor) is not Layout.NCHW for tensor in tensors)
    memory_format = shapes.TensorMeta.from_tensor(first).memory_format if channels_last else torch.contiguous_format
    order = _memory_order(first.ndim, channels_last)
    rows = math.prod([first.shape[outer] for outer in order[order.index(dim % first.ndim) + 1 :]])
    widths = [piece.numel() // rows for piece in pieces]
    is_dense = all(piece.is_contiguous(memory_format=memory_format) for piece in pieces)
    return {
        "dtype": concat_kernel.dtype_names(tensors),
        "layout": "dense" if is_dense else "strided",
        "access": access_name(*[p.data_ptr() | width * p.itemsize for p, width in zip(pieces, widths, strict=True)]),
        "pieces": bucket(len(pieces)),
        "rows": bucket(rows),
        "width": bucket(sum(widths) // len(pieces)),
    }


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[list[Tensor], int]:
    draw, dtypes = Draw(device, seed), dtypes_in(key)
    narrowest = min(dtypes, key=lambda dtype: dtype.itemsize)
    shape = (size_in(key, "rows"), width_in(int(key["width"]), key["access"], narrowest))
    strided = key["layout"] == "strided"
    return [draw.values(shape, dtypes[at % len(dtypes)], strided=strided) for at in range(int(key["pieces"]))], 1


def stored_bytes(tensor: Tensor) -> int:
    """What reading the tensor takes: an expanded dimension is stored once."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return tensor.itemsize * math.prod([size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step])


def _bytes_moved(tensors: Sequence[Tensor], *_: object, **__: object) -> int:
    widest = max([tensor.itemsize for tensor in tensors])
    return sum([stored_bytes(tensor) + tensor.numel() * widest for tensor in tensors])


def _prefer_torch(key: Key, bytes_moved: int) -> str | None:
    if bytes_moved < LAUNCH_BOUND_BYTES:
        return LAUNCH_BOUND
    if key["layout"] == "dense" and "+" not in str(key["dtype"]) and (key["access"] == "16B" or key["rows"] == 1):  # noqa: SIM102
        if int(key["width"]) * dtype_named(key["dtype"]).itemsize >= _WIDE_PIECE_BYTES:
            return "no gain over torch is expected on wide aligned pieces"
    return None


def _merged(sizes: list[int], strides: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """Merge neighbouring dimensions wherever every piece allows it. `strides[dim]` lists the pieces' strides."""
    kept_sizes: list[int] = []
    kept_strides: list[list[int]] = []
    for size, steps in zip(sizes, strides, strict=True):
        if size == 1:
            continue
        if kept_sizes and steps == [step * kept_sizes[-1] for step in kept_strides[-1]]:
            kept_sizes[-1] *= size
        else:
            kept_sizes.append(size)
            kept_strides.append(steps)
    return kept_sizes, kept_strides


def _save_lengths(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tensors, dim = inputs[:2]
    ctx.dim = integer(dim) % output.ndim  # torch takes any dim if all the tensors are empty vectors.
    ctx.pieces = [(each.shape[ctx.dim] if each.ndim == output.ndim else None, each.dtype) for each in tensors]


def _backward(ctx: Any, grad: Tensor) -> list[Tensor]:
    starts = accumulate([0 if length is None else length for length, _ in ctx.pieces], initial=0)
    return [
        in_dtype(grad.new_zeros(0) if length is None else grad.narrow(ctx.dim, start, length), dtype)
        for start, (length, dtype) in zip(starts, ctx.pieces, strict=False)
    ]


def _launch(config: Config, out: Tensor, tensors: Sequence[Tensor], dim: int) -> None:
    tensors = concat_kernel.castable([tensor for tensor in tensors if tensor.numel()], out.dtype)
    shape, dim = out.shape, dim % out.ndim
    order = _memory_order(out.ndim, not out.is_contiguous())
    joined = order.index(dim)
    by_dim = list(zip(*[tensor.stride() for tensor in tensors], strict=True))
    sizes, strides = [shape[at] for at in order], [list(by_dim[at]) for at in order]
    inner_sizes, inner_strides = _merged(sizes[:joined], strides[:joined])
    row_sizes, row_strides = _merged(sizes[joined + 1 :], strides[joined + 1 :])

    lengths, joined_strides = [tensor.shape[dim] for tensor in tensors], strides[joined]
    # The joined dimension absorbs the next one in, if each piece is dense across the two (as any of length 1 is).
    if inner_sizes and all(
        length == 1 or step == inner_step * inner_sizes[-1]
        for length, step, inner_step in zip(lengths, joined_strides, inner_strides[-1], strict=True)
    ):
        absorbed, joined_strides = inner_sizes.pop(), inner_strides.pop()
        lengths = [length * absorbed for length in lengths]

    per_piece_rows = zip(*(row_strides or [[0] * len(tensors)]), strict=True)
    per_piece_columns = zip(*inner_strides, joined_strides, strict=True)
    pieces = list(map(Piece, tensors, lengths, per_piece_rows, per_piece_columns))
    concat_kernel.launch_concat(config, out, pieces, row_sizes or [1], inner_sizes)


def serve(tensors: Sequence[Tensor], dim: int) -> Tensor:
    args, most = (tensors, dim), concat_kernel.PIECES_PER_LAUNCH
    if len(tensors) > most and current_backend() == "auto":
        cat_op.kernels.decline(args, f"a concat of more than {most} tensors is bound by the host")
    if _has_names is not None and any(map(_has_names, tensors)):
        cat_op.kernels.decline(args, "a tensor has named dimensions")
    return cat_op.serve(*args)  # type: ignore[no-any-return]


def cast_for(out: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """torch converts each piece straight to the dtype of `out`, with no rounding on the way."""
    require_tensors("tensors", tensors)
    if not all(torch.can_cast(tensor.dtype, out.dtype) for tensor in tensors):
        raise TypeError(f"the tensors cannot be cast to the dtype of out, {out.dtype}")
    return [tensor.to(out.dtype) for tensor in tensors]


@bridge.drop_in(torch.cat)
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """As `torch.cat`."""
    if out is not None:
        return computed_into(out, tensors, lambda: cat(cast_for(out, tensors), dim))
    return serve(tensors, integer(dim))


def of_one_dtype(function: Any, tensors: Sequence[Tensor], dim: int) -> Any:
    """How `check` calls a dialect that does not promote."""
    return function([tensor.to(shapes.cat(tensors, dim).dtype) for tensor in tensors], dim)


concat = concatenate = cat


cat_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="cat",
        fusable=True,
        meta=shapes.cat,
        reference=_reference,
        space=concat_kernel.SPACE,
        default=concat_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        prefer_torch=_prefer_torch,
        backward=_backward,
        setup_context=_save_lengths,
        examples=[
            {"dtype": "float16", "layout": "strided", "access": "16B", "pieces": 8, "rows": 2**15, "width": 64},
            {"dtype": "float32", "layout": "dense", "access": "4B", "pieces": 3, "rows": 2**22, "width": 1},
            {"dtype": "bfloat16+float32", "layout": "dense", "access": "16B", "pieces": 2, "rows": 2**17, "width": 64},
        ],
        sweep=sweeps.by_size(
            cat,
            "rows of 1 + 15 + 48 float32",
            256,
            lambda n, draw: ([draw.values((n, width), torch.float32) for width in (1, 15, 48)], 1),
        ),
    ),
)
cat_op.serves(
    cat,
    aten=["cat"],
    torch_op=bridge.TorchOp("cat(Tensor[] tensors, int dim=0) -> Tensor", rule=shapes.cat),
    gradient=bridge.Gradient(_backward, _save_lengths),
    bytes_moved=_bytes_moved,
)
