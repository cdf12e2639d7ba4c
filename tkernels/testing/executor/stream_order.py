"""Finds launches on different streams that share memory with no wait between them.

Here each launch ends before the next starts, so such a pair gives the right result, which on a GPU it may not. It is
not certain to be a fault, because a call such as `tensor.item()` also waits, and those calls are not followed.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from tkernels.testing import memory
from tkernels.testing.cuda import streams


class _Use(NamedTuple):
    """The range of addresses of a kernel's argument, and whether the kernel wrote there."""

    start: int
    end: int
    is_write: bool

    def conflicts_with(self, other: "_Use") -> bool:
        return (self.is_write or other.is_write) and self.start < other.end and other.start < self.end


class _Launch(NamedTuple):
    kernel: str
    number: int


class StreamOrder:
    """Remembers each stream's latest launch for each use of a live storage."""

    def __init__(self) -> None:
        self._uses: WeakKeyDictionary[torch.UntypedStorage, dict[int, dict[_Use, _Launch]]] = WeakKeyDictionary()

    def add(self, kernel: str, tensors: Sequence[torch.Tensor], written: Sequence[range]) -> set[str]:
        """Note a launch on the current stream. Return the kernels that it conflicts with and has not waited for."""
        stream = streams.current_stream()
        progress = stream.count_launch()
        unordered = set()
        for tensor in tensors:
            if not tensor.numel():
                continue
            region = memory.Region(tensor)
            is_write = any(span.start < region.end and region.start < span.stop for span in written)
            use = _Use(region.start, region.end, is_write)

            uses_by_stream = self._uses.setdefault(tensor.untyped_storage(), {})
            for other_stream, uses in list(uses_by_stream.items()):
                if other_stream != stream.number:
                    awaited = progress.get(other_stream, 0)
                    unordered |= {
                        launch.kernel
                        for earlier, launch in list(uses.items())
                        if launch.number > awaited and use.conflicts_with(earlier)
                    }
            uses_by_stream.setdefault(stream.number, {})[use] = _Launch(kernel, progress[stream.number])
        return unordered
