"""PopART's version of `bucketize`, which takes torch tensors. docs/reference/dialects.md says how it differs."""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops.searches.bucketize import bucketize_op
from tkernels.shapes import dialects
from tkernels.shapes.sizes import as_int, require_rank, require_tensor

__all__ = ["bucketize"]

_DTYPES = (torch.uint32, torch.int32, torch.float16, torch.float32)


def bucketize(input: Tensor, boundaries: Tensor, right: int = 0) -> Tensor:
    """The bucket of each value, as int32.

    Args:
        input: A tensor of uint32, int32, float16 or float32.
        boundaries: A sorted vector with the dtype of `input`.
        right: 0 or 1. With 1, a value that equals a boundary goes to the bucket after that boundary.
    """
    dialects.require_dtype("input", input, _DTYPES)
    require_tensor("boundaries", boundaries)
    if boundaries.dtype != input.dtype:
        raise TypeError(f"boundaries must have the dtype of input, {input.dtype}, not {boundaries.dtype}")
    require_rank("boundaries", boundaries, 1)
    if not isinstance(right, bool) and as_int("right", right) not in (0, 1):
        raise ValueError(f"right must be 0 or 1, not {right}")

    out_int32 = True
    result: Tensor = bucketize_op(input, boundaries, out_int32, bool(right))
    return result


def _call_as_bucketize(function: Any, input: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Any:
    """For `check`: compute the op with PopART's function, which takes fewer dtypes and always returns int32."""
    buckets = function(input.float(), boundaries.float(), right)
    return buckets.to(torch.int32 if out_int32 else torch.int64)


bucketize_op.serves(bucketize, checked_as=_call_as_bucketize)
