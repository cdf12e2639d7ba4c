"""The argument checks of the *dialects*, which are Paddle's, ONNX's and PopART's versions of the ops.

The dialects are stricter than torch. Paddle's shape rules, in `infermeta.py`, use the same checks as its functions.
"""

from collections.abc import Sequence

import torch

from tkernels.shapes.sizes import as_int, merge, product, require_index, require_tensor, require_tensors, wrap_dim
from tkernels.shapes.symbolic import holds
from tkernels.shapes.tensor_meta import Shaped

# Axes


def check_axis_tensor(axis: Shaped) -> None:
    """Paddle accepts an axis as a tensor, which must hold a single integer."""
    require_index("axis", axis)
    elements = product(axis.shape)
    merge(elements, 1, ValueError, lambda: f"axis must hold one value, but has shape {tuple(axis.shape)}")


def axis_value(axis: int | torch.Tensor) -> int:
    """The axis as an int. If it is given as a tensor, reading it waits for the tensor's device."""
    if isinstance(axis, torch.Tensor):
        check_axis_tensor(axis)
        return int(axis.item())
    return as_int("axis", axis)


def axis_of(name: str, value: Shaped, axis: int) -> int:
    """Check an axis of `value`, and return its positive form. Unlike in torch, a 0-D tensor has no valid axis."""
    require_tensor(name, value)
    if value.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, but is 0-D")
    return wrap_dim(axis, value.ndim, "axis")


def concat_axis(name: str, values: Sequence[Shaped], axis: int) -> int:
    """Check the inputs and the axis of a concat, and return the axis in its positive form.

    The inputs must have one dtype and one rank. Unlike torch, the dialects do not promote dtypes or skip empty vectors.
    """
    require_tensors(name, values)
    if len(values) == 0:
        raise ValueError(f"{name} must hold at least one tensor")

    dtype = values[0].dtype
    rank = values[0].ndim
    for position, value in enumerate(values):
        if value.dtype != dtype:
            raise TypeError(f"{name} must have one dtype, but item 0 is {dtype} and item {position} is {value.dtype}")
        if value.ndim != rank:
            raise ValueError(f"{name} must have one rank, but item 0 is {rank}-D and item {position} is {value.ndim}-D")
    return axis_of(name, values[0], axis)


# Shapes and dtypes


def is_column(value: Shaped) -> bool:
    """Whether the shape is `[N, 1]`. It is False if the second size is unknown."""
    return value.ndim == 2 and holds(value.shape[1] == 1)


def require_vector(name: str, value: Shaped) -> None:
    """Paddle accepts a column in place of a vector."""
    require_tensor(name, value)
    if value.ndim != 1 and not is_column(value):
        raise ValueError(f"{name} must have shape [N] or [N, 1], but has {list(value.shape)}")


def check_paddle_index(index: Shaped) -> None:
    """Check the index of Paddle's `gather`."""
    require_index("index", index)
    if index.ndim > 1 and not is_column(index):
        raise ValueError(f"index must be 0-D or have shape [N] or [N, 1], but has {list(index.shape)}")


def require_dtype(name: str, value: Shaped, dtypes: Sequence[torch.dtype]) -> None:
    require_tensor(name, value)
    if value.dtype in dtypes:
        return
    *others, last = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    allowed = f"{', '.join(others)} or {last}" if others else last
    raise TypeError(f"{name} must be {allowed}, not {value.dtype}")
