"""The memory bookkeeping that the simulator and the executor share, and the errors that both raise.

They track which bytes a kernel may touch, and which bytes of its outputs it has written. A new output is first
*poisoned*: it is filled with a marker value, so that an element that nothing writes can be recognised.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tkernels.core.devices import DeviceAssertError
from tkernels.core.measuring.agreement import poison

Addresses = NDArray[np.int64]


class SimulationError(AssertionError):
    """A kernel did what would be undefined on a GPU. The message names the kernel, the program and the seed."""


class UnwrittenError(SimulationError):
    """No program wrote some element of an output."""


class KernelAssertError(SimulationError, DeviceAssertError):
    """A `tl.device_assert` failed."""


class Region:
    """The bytes that belong to one tensor. The gaps between the rows of a strided view do not belong to it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.itemsize = tensor.itemsize
        self.start = tensor.data_ptr()

        dims = sorted(
            (stride * self.itemsize, size)
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            if size > 1 and stride > 0
        )
        extent = self.itemsize  # The bytes that the dimensions so far span.
        has_gaps = False
        overlaps = False
        for step, size in dims:
            has_gaps |= step > extent
            overlaps |= step < extent
            extent += step * (size - 1)
        self.end = self.start + extent

        # The step in bytes and the size of each dimension, widest first. It is empty if only the ends are checked.
        # That is so for a view that overlaps itself too, because an address in it does not map to a single index.
        self.dims = dims[::-1] if has_gaps and not overlaps else []

    def holds(self, addresses: Addresses) -> NDArray[np.bool_]:
        """Whether each address is a byte of one of the tensor's elements."""
        inside = (addresses >= self.start) & (addresses < self.end)
        if self.dims:
            remainder = addresses - self.start
            for step, size in self.dims:
                index = np.minimum(remainder // step, size - 1)
                remainder = remainder - index * step
            inside &= remainder < self.itemsize
        return inside


def regions_of(tensors: Iterable[torch.Tensor]) -> list[Region]:
    return [Region(tensor) for tensor in tensors if tensor.numel()]


def out_of_bounds(regions: list[Region], addresses: Addresses, width: int) -> Addresses:
    """The addresses at which an access of `width` bytes lies in no region."""
    if not addresses.size:
        return addresses
    low, high = addresses.min(), addresses.max()
    for region in regions:
        if addresses.size and region.start <= high and low < region.end:
            is_inside = region.holds(addresses) & region.holds(addresses + (width - 1))
            addresses = addresses[~is_inside]
    return addresses


class Output:
    """A dense tensor of which every byte must be written. `written` has one flag for each byte."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.written = np.zeros(tensor.nbytes, dtype=np.bool_)

    def note_store(self, addresses: Addresses, width: int) -> None:
        """Mark `width` bytes as written at each of the addresses that lie in this tensor."""
        offsets = addresses - self.tensor.data_ptr()
        offsets = offsets[(offsets >= 0) & (offsets + width <= self.written.size)]
        self.written[(offsets[:, None] + np.arange(width)).ravel()] = True

    def missed_elements(self) -> NDArray[np.int64]:
        """The positions of the elements that no kernel wrote and that still hold poison.

        The second condition is needed because a launcher may also fill an output with torch.
        """
        if self.written.all():
            return np.empty(0, np.int64)
        is_written = self.written.reshape(-1, self.tensor.itemsize).all(axis=1)
        unwritten = np.flatnonzero(~is_written)
        poison_bytes = _bytes_of(poison(torch.empty(1, dtype=self.tensor.dtype)))
        holds_poison = (_bytes_of(self.tensor)[unwritten] == poison_bytes).all(axis=1)
        return np.asarray(unwritten[holds_poison])


def _bytes_of(dense: torch.Tensor) -> NDArray[np.uint8]:
    """The bytes of a dense tensor, with one row for each element, in the order of memory."""
    flat = dense.detach().as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).numpy().reshape(dense.numel(), -1)


class Watcher:
    """A base of the simulator's and the executor's devices. It tracks the accessible tensors and the outputs."""

    seed: int
    # The tensors that a kernel may access, besides its own arguments.
    tensors: list[torch.Tensor]
    # Chooses the programs to run. If it is not None, outputs may stay incomplete, and so they are not checked.
    programs: Any
    launches: list[Any]
    _outputs: list[Output]

    def output(self, tensor: torch.Tensor) -> torch.Tensor:
        """Poison a new, dense tensor, and fail at the end unless kernels wrote all of it. Ops need not call this."""
        if self.programs is None:
            self._outputs.append(Output(poison(tensor)))
        return tensor

    def reach(self, tensor: torch.Tensor) -> None:
        """Allow kernels to access a tensor that is not among their arguments."""
        self.tensors.append(tensor)

    def check_outputs(self) -> None:
        """Raise `UnwrittenError` if an element of an output was never written."""
        for output in self._outputs:
            missed = output.missed_elements()
            if missed.size:
                kernel_name = self.launches[-1].name if self.launches else "no kernel"
                raise UnwrittenError(
                    f"{kernel_name}, seed {self.seed}: no program wrote "
                    f"{missed.size} of the {output.tensor.numel()} elements of an output, the first at {missed[0]}"
                )

    @contextmanager
    def _memory_of_call(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """Allow access to `tensors` during one call of an op. If it launches a kernel, check its outputs at the end."""
        outer_tensors, outer_outputs = self.tensors, self._outputs
        launches_before = len(self.launches)
        self.tensors = [*outer_tensors, *tensors]
        self._outputs = []
        try:
            yield
            if len(self.launches) > launches_before:
                self.check_outputs()
        finally:
            self.tensors, self._outputs = outer_tensors, outer_outputs
