"""CUDA's autocast. The CPU's is turned on with it, and lowers the same products. `_IN_FLOAT32` adds what it lacks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.private import cuda_internals

if HAS_TRITON:
    from tkernels.core.private.triton_internals import replaced

# The ops that CUDA's autocast runs in float32, and the CPU's does not. torch lists them in ATen/autocast_mode.h.
_NAMES = """
    __pow__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm
    layer_norm log log10 log1p log2 log_softmax logsumexp norm normalize pdist pow reciprocal renorm rsqrt sinh
    softmax softmin softplus sum tan
"""
_IN_FLOAT32 = {
    getattr(owner, name)
    for owner in (torch, torch.Tensor, torch.nn.functional)
    for name in _NAMES.split()
    if hasattr(owner, name)
}


def with_cuda_dtypes(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    """Widen the arguments of a call that CUDA's autocast would run in float32. `kwargs` is changed in place."""
    if not torch.is_autocast_enabled("cuda") or func not in _IN_FLOAT32:
        return args
    if kwargs.get("dtype") is not None or kwargs.get("out") is not None:
        return args

    def widened(value: Any) -> Any:
        is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_half else value

    kwargs.update({name: widened(value) for name, value in kwargs.items()})
    return [widened(value) for value in args]


class _CpuStates(threading.local):
    """Whether the CPU's autocast was on, and its dtype, before each CUDA autocast that a thread is inside."""

    def __init__(self) -> None:
        self.stack: list[tuple[bool, torch.dtype]] = []


@contextmanager
def autocast_served() -> Iterator[None]:
    """Make `torch.autocast("cuda")` act on CPU tensors."""
    real_enter: Callable[..., Any] = torch.autocast.__enter__
    real_exit = torch.autocast.__exit__
    states = _CpuStates()

    def set_for_cpu(is_enabled: bool, dtype: torch.dtype) -> None:
        torch.set_autocast_enabled("cpu", is_enabled)
        torch.set_autocast_dtype("cpu", dtype)

    def enter(context: torch.autocast) -> Any:
        entered = real_enter(context)
        if context.device == "cuda":
            states.stack.append((torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")))
            set_for_cpu(torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))
        return entered

    def leave(context: torch.autocast, *error: Any) -> Any:
        if context.device == "cuda":
            set_for_cpu(*states.stack.pop())
        return real_exit(context, *error)

    with (
        replaced(torch.autocast, "__enter__", enter),
        replaced(torch.autocast, "__exit__", leave),
        cuda_internals.cuda_autocast_allowed(),
    ):
        yield
