"""Finds work on different streams that shares memory with no wait in between.

Here each launch and each call of torch ends before the next starts, so such a pair gives the right result, which on a
GPU it may not. It is not certain to be a fault, because torch waits inside more calls than those that are listed here.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tkernels.core.private import torch_internals
from tkernels.testing import memory
from tkernels.testing.cuda import streams
from tkernels.testing.cuda.tensors import is_on_host, tensors_among
from tkernels.testing.private import cuda_internals


def _torch_functions(*names: str) -> frozenset[object]:
    """The functions and the methods of tensors that have these names."""
    return frozenset(getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name))


_ALLOCATE_ONLY = _torch_functions("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_USE_ONLY_A_SHAPE = _torch_functions(
    *(f"{name}_like" for name in ("zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{name}" for name in ("zeros", "ones", "full", "tensor")),
)
# These hand the host a value or a length that depends on the data.
_WAIT = _torch_functions(
    *("item", "tolist", "equal", "allclose", "nonzero", "unique", "masked_select", "tensor"),
    *("__bool__", "__int__", "__float__", "__index__"),
)


class _Use(NamedTuple):
    """The range of addresses of a tensor, and whether the work wrote there."""

    start: int
    end: int
    is_write: bool

    def conflicts_with(self, other: "_Use") -> bool:
        return (self.is_write or other.is_write) and self.start < other.end and other.start < self.end


class _Work(NamedTuple):
    """A launch, or a call of torch."""

    name: str
    number: int


class StreamOrder:
    """Remembers each stream's latest work for each use of a live storage. `left_out` is told of each unordered pair."""

    def __init__(self, left_out: Callable[[str], None]) -> None:
        self._left_out = left_out
        self._uses: WeakKeyDictionary[torch.UntypedStorage, dict[int, dict[_Use, _Work]]] = WeakKeyDictionary()

    def add_launch(self, kernel: str, tensors: Sequence[Tensor], written: Sequence[range]) -> None:
        def is_written(tensor: Tensor) -> bool:
            region = memory.Region(tensor)
            return any(span.start < region.end and region.start < span.stop for span in written)

        self._add(kernel, [(tensor, is_written(tensor)) for tensor in tensors if tensor.numel()])

    def watch_call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[object], None]:
        """Call this before a call of torch, and what it returns with the result."""
        inputs = _with_memory([*args, *kwargs.values()])
        versions = [torch_internals.version_of(tensor) for tensor in inputs]

        def finish(result: object) -> None:
            storages = [tensor.untyped_storage() for tensor in inputs]
            new = [tensor for tensor in _with_memory([result]) if tensor.untyped_storage() not in storages]
            changed = [torch_internals.version_of(each) != old for each, old in zip(inputs, versions, strict=True)]
            if func in _ALLOCATE_ONLY or not (new or any(changed) or func in _WAIT):  # Such as a view, or a size.
                return
            used = [] if func in _USE_ONLY_A_SHAPE else list(zip(inputs, changed, strict=True))
            used += [(tensor, True) for tensor in new]
            on_gpu = [(tensor, is_write) for tensor, is_write in used if not is_on_host(tensor)]
            if not on_gpu:
                return
            self._add(f"torch's {getattr(func, '__name__', func)}", on_gpu)

            is_transfer = any(is_on_host(tensor) and (is_write or tensor.ndim) for tensor, is_write in used)
            is_non_blocking = kwargs.get("non_blocking") or any(arg is True for arg in args)
            if func in _WAIT or (is_transfer and not is_non_blocking):
                streams.current_stream().synchronize()

        return finish

    def _add(self, name: str, used: Sequence[tuple[Tensor, bool]]) -> None:
        """Note work on the current stream. Each tensor comes with whether it was written."""
        stream = streams.current_stream()
        progress = stream.count_launch()
        unordered = set()
        for tensor, is_write in used:
            region = memory.Region(tensor)
            use = _Use(region.start, region.end, is_write)
            uses_by_stream = self._uses.setdefault(tensor.untyped_storage(), {})
            for other_stream, uses in list(uses_by_stream.items()):
                if other_stream != stream.number:
                    awaited = progress.get(other_stream, 0)
                    unordered |= {
                        work.name
                        for earlier, work in list(uses.items())
                        if work.number > awaited and use.conflicts_with(earlier)
                    }
            uses_by_stream.setdefault(stream.number, {})[use] = _Work(name, progress[stream.number])

        for other in unordered:
            self._left_out(
                f"the order of {other} and {name}: they share memory that one of them writes, "
                "on different streams, and no wait was seen between them"
            )


def _with_memory(values: Sequence[object]) -> list[Tensor]:
    """The plain, dense tensors among these that hold something."""
    plain = [each for each in tensors_among(values) if type(each) in (Tensor, torch.nn.Parameter)]
    dense = [each for each in plain if cuda_internals.storage_of(each) is not None and not each.is_nested]
    return [each for each in dense if each.is_cpu and each.numel()]
