"""PopART's form of bucketize, on torch tensors."""

import torch

from tkernels.ops.searches.bucketize import bucketize_op
from tkernels.shapes import dialects
from tkernels.shapes.sizes import as_int, require_rank, require_tensor

__all__ = ["bucketize"]

_DTYPES = (torch.uint32, torch.int32, torch.float16, torch.float32)


def bucketize(input: torch.Tensor, boundaries: torch.Tensor, right: int = 0) -> torch.Tensor:
    """The bucket of each value, as int32. `right` is 0 or 1.

    `boundaries` is 1-D and has the dtype of `input`: uint32, int32, float16 or float32.
    """
    dialects.require_dtype("input", input, _DTYPES)
    require_tensor("boundaries", boundaries)
    if boundaries.dtype != input.dtype:
        raise TypeError(f"boundaries must have the dtype of input, {input.dtype}, not {boundaries.dtype}")
    require_rank("boundaries", boundaries, 1)
    if not isinstance(right, bool) and as_int("right", right) not in (0, 1):
        raise ValueError(f"right must be 0 or 1, not {right}")
    result: torch.Tensor = bucketize_op(input, boundaries, True, bool(right))
    return result


bucketize_op.serves(
    bucketize,
    checked_as=lambda function, x, edges, out_int32, right: function(x.float(), edges.float(), right).to(
        torch.int32 if out_int32 else torch.int64
    ),
)
