"""Rules of the searches. Those that torch has raise torch's exception types."""

from collections.abc import Sequence

import torch

from tkernels.shapes.sizes import (
    merge,
    require,
    require_rank,
    require_tensor,
    require_tensors,
    require_vectors,
    written_to,
)
from tkernels.shapes.symbolic import is_certain
from tkernels.shapes.tensor_meta import Shaped, TensorMeta

_INT32_MAX = 2**31 - 1


def position_dtype(name: str, length: int, out_int32: bool, error: type[Exception]) -> torch.dtype:
    """The dtype of positions among `length` boundaries, in every framework."""
    if not out_int32:
        return torch.int64
    if is_certain(length >= _INT32_MAX):
        raise error(f"out_int32 needs fewer than 2^31 - 1 {name}, not {length}")
    return torch.int32


def _as_values(name: str, input: Shaped | float) -> Shaped:
    if isinstance(input, (int, float, torch.SymInt, torch.SymFloat)):
        return TensorMeta((), torch.float64)
    require_tensor(name, input)
    return input


def bucketize(
    input: Shaped | float,
    boundaries: Shaped,
    *,
    out_int32: bool = False,
    right: bool = False,
    out: Shaped | None = None,
) -> TensorMeta:
    if out is not None:
        return written_to(out, bucketize(input, boundaries, out_int32=out_int32))
    values = _as_values("input", input)
    require_tensor("boundaries", boundaries)
    shape = boundaries.shape
    require(len(shape) == 1, RuntimeError, lambda: f"boundaries must be 1-D, but has shape {tuple(shape)}")
    return TensorMeta(values.shape, position_dtype("boundaries", shape[0], out_int32, RuntimeError))


def _check_sorter(sorter: Shaped, sorted_sequence: Shaped) -> None:
    require_tensor("sorter", sorter)

    def mismatch() -> str:
        return (
            f"sorter must be int64 and have the shape of sorted_sequence, {tuple(sorted_sequence.shape)}, "
            f"but is {sorter.dtype} of shape {tuple(sorter.shape)}"
        )

    require(sorter.dtype == torch.int64 and sorter.ndim == sorted_sequence.ndim, RuntimeError, mismatch)
    for first, second in zip(sorter.shape, sorted_sequence.shape, strict=True):
        merge(first, second, RuntimeError, mismatch)


def searchsorted(
    sorted_sequence: Shaped,
    input: Shaped | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    out: Shaped | None = None,
    sorter: Shaped | None = None,
) -> TensorMeta:
    if out is not None:
        return written_to(
            out, searchsorted(sorted_sequence, input, out_int32=out_int32, right=right, side=side, sorter=sorter)
        )
    require_tensor("sorted_sequence", sorted_sequence)
    values = _as_values("input", input)
    require(sorted_sequence.ndim > 0, RuntimeError, lambda: "sorted_sequence must have at least one dimension")
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"side must be 'left' or 'right' and agree with right={right}, but is {side!r}")
    if sorter is not None:
        _check_sorter(sorter, sorted_sequence)
    shape = list(values.shape)
    if sorted_sequence.ndim > 1:

        def mismatch() -> str:
            return (
                "sorted_sequence must be 1-D or match input in all but the last size, "
                f"but their shapes are {tuple(sorted_sequence.shape)} and {tuple(values.shape)}"
            )

        require(sorted_sequence.ndim == len(shape), RuntimeError, mismatch)
        for axis, size in enumerate(sorted_sequence.shape[:-1]):
            shape[axis] = merge(shape[axis], size, RuntimeError, mismatch)
    return TensorMeta(shape, position_dtype("values in a row", sorted_sequence.shape[-1], out_int32, RuntimeError))


def bucketize_columns(
    input: Shaped, boundaries: Sequence[Shaped], *, right: bool = False, out_int32: bool = False
) -> TensorMeta:
    require_tensor("input", input)
    require_rank("input", input, 2)
    require_tensors("boundaries", boundaries)
    columns = merge(
        len(boundaries),
        input.shape[1],
        ValueError,
        lambda: f"boundaries must hold one tensor for each of input's {input.shape[1]} columns, not {len(boundaries)}",
    )
    require_vectors("boundaries", boundaries, of_indices=False)
    if out_int32:
        for edges in boundaries:
            position_dtype("boundaries", edges.shape[0], out_int32, ValueError)
    return TensorMeta((input.shape[0], columns), torch.int32 if out_int32 else torch.int64)
