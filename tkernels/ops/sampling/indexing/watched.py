"""Tensors whose every write is counted, so that a graph can tell when it must check itself again.

torch counts the writes to a tensor in its version counter, but misses those through `.data`, NumPy, DLPack and a few
methods. `Watched` closes these gaps: it counts such a write, or hands out a copy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.core.private.torch_internals import detached_as, shares_memory, without_subclass_functions

_UNCOUNTED_WRITES = (Tensor.apply_, Tensor.map_, Tensor.map2_)


class Watched(Tensor):
    """An alias of a tensor. Its views are watched too, but whatever is computed from it is a plain tensor."""

    @property
    def data(self) -> Tensor:
        # Unlike torch's `.data`, the result of `detach` shares the version counter.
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
            """The result, in a form through which no write can reach the tensor uncounted."""
            if isinstance(result, np.ndarray):
                # The flag tells the user that a write would be lost. Some libraries ignore it, hence the copy.
                copied = result.copy()
                copied.flags.writeable = False
                return copied
            if type(result) is Tensor and any(type(arg) is cls and shares_memory(arg, result) for arg in args):
                return detached_as(cls, result)
            if type(result) in (tuple, list):
                return type(result)(map(guarded, result))
            return result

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
    """Copy a tensor or a NumPy array into a tensor that has a version counter.

    Any other value is returned as it is, so that a later check can name what is wrong with it.
    """
    with torch.inference_mode(False):
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value.copy())
        return value.detach().clone() if isinstance(value, Tensor) else value
