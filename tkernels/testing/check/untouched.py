"""Tensors of any size at no cost: their memory is mapped but never touched, so it reads as zeros."""

import mmap
from collections.abc import Callable
from typing import Any

import torch

from tkernels.core.arguments import map_tensors, span, tensors_in
from tkernels.core.private.torch_internals import TorchDispatchMode, mutates_data, only_views

_LARGE_BYTES = 2**20
# An op that needs the data is really run on up to this much.
_AFFORDABLE_BYTES = 2**28
# Linux's MAP_NORESERVE, which Python names only from 3.13 on. Without it no more than the machine has can be mapped.
_NO_RESERVE = 0x4000


def _zeros_like(meta: torch.Tensor) -> torch.Tensor:
    memory = mmap.mmap(-1, max(span(meta), 16), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    return torch.frombuffer(memory, dtype=meta.dtype).as_strided(meta.shape, meta.stride())


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class LargeTensorsUntouched(TorchDispatchMode):
    """In this block a torch op that reads or makes a large tensor computes nothing, and its results are zeros."""

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in([*args, *kwargs.values()])
        if only_views(func) or str(kwargs.get("device")) == "meta" or any(tensor.is_meta for tensor in given):
            return func(*args, **kwargs)
        largest = max((tensor.nbytes for tensor in given), default=0)
        if mutates_data(func):
            return func(*args, **kwargs) if largest < _LARGE_BYTES else kwargs.get("out", args[0])
        options = dict(zip(kwargs, map_tensors(_without_data, [*kwargs.values()]), strict=True))
        options |= {name: value for name, value in (("device", "meta"), ("generator", None)) if name in kwargs}
        try:
            metas = func(*map_tensors(_without_data, args), **options)
        except RuntimeError:  # Its result's shape depends on the data, or it is a wrong call.
            if largest > _AFFORDABLE_BYTES:
                raise NotImplementedError(f"{func} needs the data of a tensor of {largest:,} bytes") from None
            return func(*args, **kwargs)
        if not tensors_in([metas]) or max(largest, *(meta.nbytes for meta in tensors_in([metas]))) < _LARGE_BYTES:
            return func(*args, **kwargs)
        return _zeros_like(metas) if isinstance(metas, torch.Tensor) else type(metas)(map(_zeros_like, metas))
