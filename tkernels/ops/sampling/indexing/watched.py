"""Tensors that cannot be written unnoticed. torch counts writes, but not those through `.data` or NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.core.private.torch_internals import detached_as, shares_memory, without_subclass_functions

_UNCOUNTED_WRITES = (Tensor.apply_, Tensor.map_, Tensor.map2_)


class Watched(Tensor):
    """Another name for a tensor. Its views are watched too, and what is computed from it is a plain tensor."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise ValueError("`.data` of a graph's tensor keeps its shape, dtype and device; set the attribute instead")
        self.copy_(value)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def guarded(result: Any) -> Any:
            if isinstance(result, np.ndarray):  # Some writers ignore the flag, which only tells the others.
                result = result.copy()
                result.flags.writeable = False
            elif type(result) is Tensor and any(type(arg) is cls and shares_memory(arg, result) for arg in args):
                return detached_as(cls, result)
            return type(result)(map(guarded, result)) if type(result) in (tuple, list) else result

        with without_subclass_functions():
            if func in _UNCOUNTED_WRITES:
                torch.autograd.graph.increment_version(args[0])
            return guarded(func(*args, **(kwargs or {})))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach()

    def __dlpack__(self, **options: Any) -> Any:
        return self.clone().__dlpack__(**options)

    def __format__(self, format_spec: str) -> str:
        return format(self.as_subclass(Tensor), format_spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def private_copy(value: Any) -> Any:
    """Of a tensor or an array, as a tensor whose writes are counted. Anything else is left for its own check."""
    with torch.inference_mode(False):
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value.copy())
        return value.detach().clone() if isinstance(value, Tensor) else value
