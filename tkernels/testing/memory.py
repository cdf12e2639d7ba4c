"""The memory that a simulated kernel may touch, and which of its outputs' bytes it has written."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tkernels.core.measuring.agreement import poison

Addresses = NDArray[np.int64]


class SimulationError(AssertionError):
    """A kernel did what would be undefined on a GPU. The message names the kernel, the program and the seed."""


class UnwrittenError(SimulationError):
    """No program wrote some element of an output."""


class Region:
    """The bytes of one tensor. Those between the rows of a strided view are not its own."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.itemsize = tensor.itemsize
        self.start = tensor.data_ptr()
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        dims = sorted((stride * self.itemsize, size) for size, stride in pairs if size > 1 and stride > 0)
        extent, has_gaps, overlaps = self.itemsize, False, False
        for step, size in dims:
            has_gaps |= step > extent
            overlaps |= step < extent
            extent += step * (size - 1)
        self.end = self.start + extent
        # An address in a view that overlaps itself has many readings, so only its ends are checked.
        self.dims = dims[::-1] if has_gaps and not overlaps else []

    def holds(self, addresses: Addresses) -> NDArray[np.bool_]:
        inside = (addresses >= self.start) & (addresses < self.end)
        if self.dims:
            rest = addresses - self.start
            for step, size in self.dims:
                rest = rest - np.minimum(rest // step, size - 1) * step
            inside &= rest < self.itemsize
        return inside


def regions_of(tensors: Iterable[torch.Tensor]) -> list[Region]:
    return [Region(tensor) for tensor in tensors if tensor.numel()]


def strays(regions: list[Region], addresses: Addresses, width: int) -> Addresses:
    """The accesses of `width` bytes that lie in no region."""
    low, high = (addresses.min(), addresses.max()) if addresses.size else (0, -1)
    for region in regions:
        if addresses.size and region.start <= high and low < region.end:
            addresses = addresses[~(region.holds(addresses) & region.holds(addresses + (width - 1)))]
    return addresses


class Output:
    """A dense tensor of which every byte must be written."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.written = np.zeros(tensor.nbytes, dtype=np.bool_)

    def note_store(self, addresses: Addresses, width: int) -> None:
        offsets = addresses - self.tensor.data_ptr()
        offsets = offsets[(offsets >= 0) & (offsets + width <= self.written.size)]
        self.written[(offsets[:, None] + np.arange(width)).ravel()] = True

    def unwritten_elements(self) -> Addresses:
        return np.flatnonzero(~self.written.reshape(-1, self.tensor.itemsize).all(axis=1))

    def missed_elements(self) -> Addresses:
        """Those that no kernel wrote and that still hold poison: a launcher may also fill an output with torch."""
        if self.written.all():
            return np.empty(0, np.int64)
        unwritten = self.unwritten_elements()
        pattern = _bytes_of(poison(torch.empty(1, dtype=self.tensor.dtype)))
        return np.asarray(unwritten[(_bytes_of(self.tensor)[unwritten] == pattern).all(axis=1)])


def _bytes_of(dense: torch.Tensor) -> NDArray[np.uint8]:
    return dense.detach().as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().reshape(dense.numel(), -1)


class Watcher:
    """What the simulator and the executor both keep track of: the tensors in reach, and the outputs to be written."""

    seed: int
    tensors: list[torch.Tensor]
    programs: Any
    launches: list[Any]
    _outputs: list[Output]

    def output(self, tensor: torch.Tensor) -> torch.Tensor:
        """Poison a new, dense tensor, and fail at the end unless kernels wrote all of it. Ops need not call this."""
        if self.programs is None:
            self._outputs.append(Output(poison(tensor)))
        return tensor

    def reach(self, tensor: torch.Tensor) -> None:
        self.tensors.append(tensor)

    @contextmanager
    def _memory_of_call(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        outer_tensors, outer_outputs, launched = self.tensors, self._outputs, len(self.launches)
        self.tensors, self._outputs = [*outer_tensors, *tensors], []
        try:
            yield
            if len(self.launches) > launched:
                self.check_outputs()
        finally:
            self.tensors, self._outputs = outer_tensors, outer_outputs

    def check_outputs(self) -> None:
        for output in self._outputs:
            if (missed := output.missed_elements()).size:
                raise UnwrittenError(
                    f"{self.launches[-1].name if self.launches else 'no kernel'}, seed {self.seed}: no program wrote "
                    f"{missed.size} of the {output.tensor.numel()} elements of an output, the first at {missed[0]}"
                )
