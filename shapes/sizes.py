"""The building blocks of the shape rules: checks of arguments, and arithmetic on sizes.

A size may be a plain int, a symbolic one, or `UNKNOWN`. The rules are on the path of many calls, so a message is built
only when it is raised. That is why some functions here take their message as a function.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tkernels.shapes.symbolic import holds
from tkernels.shapes.tensor_meta import Shaped, TensorMeta, layout_of

UNKNOWN = -1
INDEX_DTYPES = (torch.int32, torch.int64)
_SHAPED = (torch.Tensor, TensorMeta)


# Checks of arguments. `name` is what the error message calls the argument.


def require(condition: Any, error: type[Exception], message: Callable[[], str]) -> None:
    """Raise `error` unless `condition` holds. A symbolic condition becomes a guard or a run-time assert."""
    if condition is not True and not holds(condition):
        raise error(message())


def require_tensor(name: str, value: object) -> None:
    """Accepts a tensor or a `TensorMeta`."""
    if not isinstance(value, _SHAPED):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def require_tensors(name: str, values: object) -> None:
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name} must be a list or tuple of tensors, not {type(values).__name__}")
    for position, value in enumerate(values):
        if not isinstance(value, _SHAPED):  # Tested here first, so that no name is built for a good item.
            require_tensor(f"{name}[{position}]", value)


def require_rank(name: str, value: Shaped, rank: int) -> None:
    if value.ndim != rank:
        raise ValueError(f"{name} must be {rank}-D, but has shape {tuple(value.shape)}")


def require_index(name: str, value: Shaped, error: type[Exception] = TypeError) -> None:
    """Accepts a tensor of int32 or int64. `error` is raised for a tensor of another dtype."""
    if not isinstance(value, _SHAPED) or value.dtype not in INDEX_DTYPES:
        require_tensor(name, value)
        raise error(f"{name} must be int32 or int64, not {value.dtype}")


def require_vectors(name: str, values: Sequence[Shaped], *, of_indices: bool) -> None:
    """Every item must be 1-D. With `of_indices`, it must also be int32 or int64."""
    for position, value in enumerate(values):
        if value.ndim != 1:
            require_rank(f"{name}[{position}]", value, 1)
        if of_indices and value.dtype not in INDEX_DTYPES:
            require_index(f"{name}[{position}]", value)


def as_int(name: str, value: Any) -> int:
    """`value` as a plain int. NumPy's integers are accepted, but bools and floats are not."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    return operator.index(value)


def wrap_dim(dim: int, rank: int, name: str = "dim") -> int:
    """Check a dimension, and turn a negative one into its positive form. As in torch, a 0-D tensor accepts 0 and -1."""
    if type(dim) is int and 0 <= dim < rank:
        return dim
    dim = as_int(name, dim)
    bound = max(rank, 1)
    if not -bound <= dim < bound:
        raise IndexError(f"{name} must be in [{-bound}, {bound - 1}] for a {rank}-D tensor, but is {dim}")
    return int(dim) % bound


# Arithmetic on sizes


def is_unknown(size: int) -> bool:
    """Whether a size is `UNKNOWN`. A symbolic size never is."""
    return type(size) is int and size == UNKNOWN


def merge(first: int, second: int, error: type[Exception], message: Callable[[], str]) -> int:
    """Require two sizes to be equal, and return that size. If one of them is unknown, return the other."""
    if is_unknown(first):
        return second
    if first is not second and not is_unknown(second):
        require(first == second, error, message)
    return first


def total(sizes: Iterable[int]) -> int:
    """The sum of the sizes. It is unknown if any of them is."""
    result = 0
    for size in sizes:
        if is_unknown(size):
            return UNKNOWN
        result = result + size
    return result


def product(sizes: Iterable[int]) -> int:
    """The product of the sizes. As in Paddle, it is unknown if any of them is, even if another is 0."""
    result = 1
    for size in sizes:
        if is_unknown(size):
            return UNKNOWN
        result = result * size
    return result


# Calls with `out=`


def written_to(out: Shaped, result: TensorMeta, *, casts: bool = False) -> TensorMeta:
    """Describe `out` after a call has written `result` to it.

    Args:
        casts: The op converts its result to the dtype of `out`. Otherwise the two dtypes must be the same.
    """
    require_tensor("out", out)
    if casts and not torch.can_cast(result.dtype, out.dtype):
        raise TypeError(f"a result of {result.dtype} cannot be cast to out, which is {out.dtype}")
    if not casts and out.dtype != result.dtype:
        raise RuntimeError(f"out must be {result.dtype}, not {out.dtype}")

    # If `out` has another shape, torch resizes it, and it loses its own strides.
    keeps_strides = tuple(out.shape) == result.shape
    layout = layout_of(out) if keeps_strides else result.layout
    return TensorMeta(result.shape, out.dtype, layout)
