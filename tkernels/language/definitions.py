"""Defining kernels and device functions, in modules that also import where Triton is not installed."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from tkernels.core.private.optional_triton import HAS_TRITON, tl

TRITON_DTYPES: dict[torch.dtype, Any] = {}
if HAS_TRITON:
    import triton

    _NUMBERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
    _NUMBERS_AND_FLOATS = (*_NUMBERS, "float16", "bfloat16", "float32", "float64")
    TRITON_DTYPES = {getattr(torch, name): getattr(tl, name) for name in _NUMBERS_AND_FLOATS}
    TRITON_DTYPES[torch.bool] = tl.uint8

# Annotations for a kernel's parameters. `Value` is a scalar or a block, and `Values` a tuple of them. Triton evaluates
# annotations and accepts only its own types, of which mypy knows nothing.
if TYPE_CHECKING or not HAS_TRITON:
    Value: TypeAlias = Any
    Values: TypeAlias = Any
else:
    Value, Values = tl.tensor, tl.tuple


def device_function(function: Callable[..., Any]) -> Any:
    """As `triton.jit`, for a function that kernels call. Where Triton is not installed, it does nothing."""
    return triton.jit(function) if HAS_TRITON else function


def kernel(function: Callable[..., None]) -> Any:
    """As `triton.jit`, but the kernel is not compiled again for a new size or alignment. Constexprs still count."""
    if not HAS_TRITON:
        return function
    parameters = inspect.signature(function).parameters.values()
    at_run_time = [parameter.name for parameter in parameters if "constexpr" not in str(parameter.annotation)]
    return triton.jit(function, do_not_specialize=at_run_time)
