"""The shape rules of the searches. For an op that torch also has, the rule raises the same exception types as torch."""

from collections.abc import Sequence

import torch

from tkernels.shapes.sizes import merge, require_rank, require_tensor, require_tensors, require_vectors, written_to
from tkernels.shapes.symbolic import is_certain
from tkernels.shapes.tensor_meta import Shaped, TensorMeta

_INT32_MAX = 2**31 - 1


def bucketize(
    input: Shaped | float,
    boundaries: Shaped,
    *,
    out_int32: bool = False,
    right: bool = False,
    out: Shaped | None = None,
) -> TensorMeta:
    """The shape rule of `tkernels.bucketize`."""
    if out is not None:
        return written_to(out, bucketize(input, boundaries, out_int32=out_int32))
    values = _as_shaped("input", input)
    require_tensor("boundaries", boundaries)
    if boundaries.ndim != 1:
        raise RuntimeError(f"boundaries must be 1-D, but has shape {tuple(boundaries.shape)}")
    dtype = position_dtype("boundaries", boundaries.shape[0], out_int32, RuntimeError)
    return TensorMeta(values.shape, dtype)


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
    """The shape rule of `tkernels.searchsorted`."""
    if out is not None:
        result = searchsorted(sorted_sequence, input, out_int32=out_int32, right=right, side=side, sorter=sorter)
        return written_to(out, result)
    require_tensor("sorted_sequence", sorted_sequence)
    values = _as_shaped("input", input)
    if sorted_sequence.ndim == 0:
        raise RuntimeError("sorted_sequence must have at least one dimension")
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"side must be 'left' or 'right' and agree with right={right}, but is {side!r}")
    if sorter is not None:
        _check_sorter(sorter, sorted_sequence)

    shape = values.shape if sorted_sequence.ndim == 1 else _shape_with_matching_rows(sorted_sequence, values)
    dtype = position_dtype("values in a row", sorted_sequence.shape[-1], out_int32, RuntimeError)
    return TensorMeta(shape, dtype)


def _shape_with_matching_rows(sorted_sequence: Shaped, values: Shaped) -> list[int]:
    """The shape of `values`, which must have a row for each row of the sequence. Known sizes replace unknown ones."""

    def mismatch() -> str:
        return (
            "sorted_sequence must be 1-D or match input in all but the last size, "
            f"but their shapes are {tuple(sorted_sequence.shape)} and {tuple(values.shape)}"
        )

    if sorted_sequence.ndim != values.ndim:
        raise RuntimeError(mismatch())
    shape = list(values.shape)
    for axis, size in enumerate(sorted_sequence.shape[:-1]):
        shape[axis] = merge(shape[axis], size, RuntimeError, mismatch)
    return shape


def _check_sorter(sorter: Shaped, sorted_sequence: Shaped) -> None:
    def mismatch() -> str:
        return (
            f"sorter must be int64 and have the shape of sorted_sequence, {tuple(sorted_sequence.shape)}, "
            f"but is {sorter.dtype} of shape {tuple(sorter.shape)}"
        )

    require_tensor("sorter", sorter)
    if sorter.dtype != torch.int64 or sorter.ndim != sorted_sequence.ndim:
        raise RuntimeError(mismatch())
    for sorter_size, sequence_size in zip(sorter.shape, sorted_sequence.shape, strict=True):
        merge(sorter_size, sequence_size, RuntimeError, mismatch)


def bucketize_columns(
    input: Shaped, boundaries: Sequence[Shaped], *, right: bool = False, out_int32: bool = False
) -> TensorMeta:
    """The shape rule of `tkernels.bucketize_columns`."""
    require_tensor("input", input)
    require_rank("input", input, 2)
    require_tensors("boundaries", boundaries)

    def mismatch() -> str:
        return f"boundaries must hold one tensor for each of input's {input.shape[1]} columns, not {len(boundaries)}"

    columns = merge(len(boundaries), input.shape[1], ValueError, mismatch)
    require_vectors("boundaries", boundaries, of_indices=False)
    if out_int32:
        for column_boundaries in boundaries:
            position_dtype("boundaries", column_boundaries.shape[0], out_int32, ValueError)  # Checks the length.
    return TensorMeta((input.shape[0], columns), torch.int32 if out_int32 else torch.int64)


def position_dtype(name: str, length: int, out_int32: bool, error: type[Exception]) -> torch.dtype:
    """The dtype of a search's result. It raises `error` if int32 is asked for and `length` boundaries are too many.

    Args:
        name: What the error message calls the boundaries.
    """
    if not out_int32:
        return torch.int64
    if is_certain(length >= _INT32_MAX):
        raise error(f"out_int32 needs fewer than 2^31 - 1 {name}, not {length}")
    return torch.int32


def _as_shaped(name: str, input: Shaped | float) -> Shaped:
    """A number is searched for as a 0-D tensor. Its dtype does not affect the result's."""
    if isinstance(input, (int, float, torch.SymInt, torch.SymFloat)):
        return TensorMeta((), torch.float64)
    require_tensor(name, input)
    return input
