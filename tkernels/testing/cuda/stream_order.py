"""Finds work on different streams that shares memory with no wait in between.

Here each launch and each call of torch ends before the next starts, so such a pair gives the right result, which on a
GPU it may not. It is not certain to be a fault, because torch waits inside more calls than those that we know of.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tkernels.testing import memory
from tkernels.testing.cuda import streams
from tkernels.testing.cuda.tensors import is_on_host, is_out_of_reach
from tkernels.testing.cuda.watching import TorchCall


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
        # The host's own work counts as one more stream, for which the host always waits.
        self._host = streams.Stream()

    def add_launch(self, kernel: str, tensors: Sequence[Tensor], written: Sequence[range]) -> None:
        def is_written(tensor: Tensor) -> bool:
            region = memory.Region(tensor)
            return any(span.start < region.end and region.start < span.stop for span in written)

        self._add(
            kernel, streams.current_stream(), [(tensor, is_written(tensor)) for tensor in tensors if tensor.numel()]
        )

    def add_call(self, call: TorchCall) -> None:
        name = f"torch's {call.name}"
        used = [(tensor, False) for tensor in call.read] + [(tensor, True) for tensor in call.written]
        on_gpu = [(tensor, is_write) for tensor, is_write in used if not is_on_host(tensor)]
        # An op reads a 0-D host tensor as it would a number.
        on_host = [(tensor, is_write) for tensor, is_write in used if is_on_host(tensor) and (is_write or tensor.ndim)]
        if not on_gpu:
            self._add(name, self._host, used)
            self._host.synchronize()
            return

        stream = streams.current_stream()
        # CUDA copies from pageable memory before it returns, even if it is asked not to wait.
        in_flight = [(tensor, is_write) for tensor, is_write in on_host if is_write or not is_out_of_reach(tensor)]
        self._add(name, stream, on_gpu + in_flight)
        if call.waits or (on_host and not call.is_non_blocking):
            stream.synchronize()

    def _add(self, name: str, stream: streams.Stream, used: Sequence[tuple[Tensor, bool]]) -> None:
        """Note some work. Each tensor comes with whether it was written."""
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
                "and no wait between their streams was seen"
            )
