"""Checks and arithmetic on sizes that may be unknown (-1) or symbolic."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tkernels.shapes.symbolic import holds
from tkernels.shapes.tensor_meta import Shaped, TensorMeta, layout_of

UNKNOWN = -1
INDEX_DTYPES = (torch.int32, torch.int64)
_SHAPED = (torch.Tensor, TensorMeta)


def is_unknown(size: int) -> bool:
    return type(size) is int and size == UNKNOWN


def require(condition: Any, error: type[Exception], message: Callable[[], str]) -> None:
    """Raise unless `condition` holds. A symbolic condition becomes a guard or a runtime assert."""
    if condition is not True and not holds(condition):
        raise error(message())


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, _SHAPED):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def require_tensors(name: str, values: object) -> None:
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name} must be a list or tuple of tensors, not {type(values).__name__}")
    for position, value in enumerate(values):
        if not isinstance(value, _SHAPED):
            require_tensor(f"{name}[{position}]", value)


def require_rank(name: str, value: Shaped, rank: int) -> None:
    if value.ndim != rank:
        raise ValueError(f"{name} must be {rank}-D, but has shape {tuple(value.shape)}")


def require_index(name: str, value: Shaped, error: type[Exception] = TypeError) -> None:
    if not isinstance(value, _SHAPED) or value.dtype not in INDEX_DTYPES:
        require_tensor(name, value)
        raise error(f"{name} must be int32 or int64, not {value.dtype}")


def require_vectors(name: str, values: Sequence[Shaped], *, of_indices: bool) -> None:
    """`require_rank` and `require_index` for a list, with no name built for an item that is right."""
    for position, value in enumerate(values):
        if value.ndim != 1:
            require_rank(f"{name}[{position}]", value, 1)
        if of_indices and value.dtype not in INDEX_DTYPES:
            require_index(f"{name}[{position}]", value)


def as_int(name: str, value: Any) -> int:
    """Takes NumPy's integers too, but neither a bool nor a float."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    return operator.index(value)


def wrap_dim(dim: int, rank: int, name: str = "dim") -> int:
    """`dim` counted from the front. As in torch, a 0-D tensor takes 0 and -1."""
    if type(dim) is int and 0 <= dim < rank:
        return dim
    dim = as_int(name, dim)
    bound = rank or 1
    if not -bound <= dim < bound:
        raise IndexError(f"{name} must be in [{-bound}, {bound - 1}] for a {rank}-D tensor, but is {dim}")
    return int(dim) % bound


def merge(first: int, second: int, error: type[Exception], message: Callable[[], str]) -> int:
    """The size that two sizes must share; a known one fills in for an unknown one."""
    if is_unknown(first):
        return second
    if first is not second and not is_unknown(second):
        require(first == second, error, message)
    return first


def total(sizes: Iterable[int]) -> int:
    result = 0
    for size in sizes:
        if is_unknown(size):
            return UNKNOWN
        result = result + size
    return result


def product(sizes: Iterable[int]) -> int:
    """Unknown if any size is, even beside a 0, as in Paddle."""
    result = 1
    for size in sizes:
        if is_unknown(size):
            return UNKNOWN
        result = result * size
    return result


def written_to(out: Shaped, result: TensorMeta, *, casts: bool = False) -> TensorMeta:
    """The result of a call with `out=`, which is resized to fit. With `casts`, it may have another dtype."""
    require_tensor("out", out)
    if casts and not torch.can_cast(result.dtype, out.dtype):
        raise TypeError(f"a result of {result.dtype} cannot be cast to out, which is {out.dtype}")
    if not casts and out.dtype != result.dtype:
        raise RuntimeError(f"out must be {result.dtype}, not {out.dtype}")
    keeps_strides = tuple(out.shape) == result.shape
    return TensorMeta(result.shape, out.dtype, layout_of(out) if keeps_strides else result.layout)
