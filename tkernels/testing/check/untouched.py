"""Lets an op make tensors of any size at no cost. Their memory is mapped but never touched, so it reads as zeros."""

from collections.abc import Callable
from typing import Any

import torch

from tkernels.core.arguments import map_tensors, span, tensors_in
from tkernels.core.private.torch_internals import TorchDispatchMode, mutates_data, only_views
from tkernels.testing.blanks import TensorOutline

_LARGE_BYTES = 2**20
# A torch op that cannot do without its data is really run, if no input is larger than this.
_AFFORDABLE_BYTES = 2**28


class LargeTensorsUntouched(TorchDispatchMode):
    """In this block, a torch op that reads or makes a large tensor computes nothing, and its results are zeros."""

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in([*args, *kwargs.values()])
        is_on_meta = str(kwargs.get("device")) == "meta" or any(tensor.is_meta for tensor in inputs)
        if only_views(func) or is_on_meta:
            return func(*args, **kwargs)

        largest_input = max((tensor.nbytes for tensor in inputs), default=0)
        if mutates_data(func):
            if largest_input < _LARGE_BYTES:
                return func(*args, **kwargs)
            return kwargs.get("out", args[0])

        try:
            meta_result = _call_on_meta(func, args, kwargs)
        except RuntimeError:  # The result's shape depends on the data, or the call is wrong.
            if largest_input > _AFFORDABLE_BYTES:
                raise NotImplementedError(f"{func} needs the data of a tensor of {largest_input:,} bytes") from None
            return func(*args, **kwargs)

        output_bytes = [tensor.nbytes for tensor in tensors_in([meta_result])]
        if not output_bytes or max(largest_input, *output_bytes) < _LARGE_BYTES:
            return func(*args, **kwargs)
        if isinstance(meta_result, torch.Tensor):
            return _mapped_zeros_like(meta_result)
        return type(meta_result)(map(_mapped_zeros_like, meta_result))


class LargestTensor(TorchDispatchMode):
    """Notes the size of the largest tensor that a torch op returns in the block."""

    nbytes = 0

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.nbytes = max([self.nbytes, *map(span, tensors_in([result]))])
        return result


def _call_on_meta(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch op on the meta device, which gives the shapes of its results and computes nothing."""
    meta_kwargs = dict(zip(kwargs, map_tensors(_on_meta, list(kwargs.values())), strict=True))
    if "device" in kwargs:
        meta_kwargs["device"] = "meta"
    if "generator" in kwargs:
        meta_kwargs["generator"] = None
    return func(*map_tensors(_on_meta, args), **meta_kwargs)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _mapped_zeros_like(meta: torch.Tensor) -> torch.Tensor:
    return TensorOutline(dtype=meta.dtype, shape=tuple(meta.shape), strides=meta.stride()).blank()
