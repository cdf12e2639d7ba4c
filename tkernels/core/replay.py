"""Replay: repeating the launches of an earlier call, on new tensors.

It skips the shape rule, the routing, the launcher and Triton's argument binder, which are most of a call's host time.
A `Trace` watches the launcher run once, and a `Replay` repeats what it saw. That is right because:

- a replay serves only calls with exactly the same signature;
- it launches the compiled kernels that Triton itself picked;
- the op has promised that its launcher depends on its arguments alone;
- a launcher that does anything else with a tensor, such as calling a torch op, is not replayed.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tkernels.core.devices import Device
from tkernels.shapes import TensorMeta

# What a launcher may ask of torch and still be replayed: the answers follow from the call's signature.
_SIGNATURE_QUERIES = frozenset(
    """shape dtype device ndim itemsize nbytes is_cuda is_cpu size stride numel nelement dim element_size __len__
    is_contiguous is_floating_point is_complex result_type promote_types""".split()  # noqa: SIM905
)
# tkernels' own launchers read these only for their alignment, and to choose the width of an argument.
_MEMORY_QUERIES = frozenset(("data_ptr", "untyped_storage"))


class TracedAddress(int):
    """What `language.address` returns under a trace: the usual number, which also remembers its tensor."""

    tensor: torch.Tensor


def holds_addresses(arg: object) -> bool:
    return type(arg) is tuple and len(arg) > 0 and type(arg[0]) is TracedAddress


@dataclass
class _Launch:
    """One recorded launch. The arguments that depend on a tensor's address are blanks, which a replay fills in."""

    run: Callable[..., None]
    programs: int
    args: list[Any]
    # (the argument's position, the tensor's number)
    tensors: list[tuple[int, int]] = field(default_factory=list)
    # (the argument's position, the tensor's number, what `address` adds to twice the tensor's pointer)
    addresses: list[tuple[int, int, int]] = field(default_factory=list)
    # (the argument's position, a number and an addend for each address in the tuple)
    address_tuples: list[tuple[int, list[tuple[int, int]]]] = field(default_factory=list)

    def facts(self) -> tuple[Any, ...]:
        """A value that is equal for two launches that do the same. Scalars are text, so that a NaN equals itself."""
        run = (self.run.func, self.run.keywords) if isinstance(self.run, partial) else self.run
        return run, self.programs, repr(self.args), self.tensors, self.addresses, self.address_tuples


class Trace(torch.overrides.TorchFunctionMode):
    """The allocations and launches of one call. Tensors are numbered: arguments, then outputs, then scratch."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._alive = list(tensors)
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self._arguments = len(tensors)
        self._unused_addresses: dict[int, TracedAddress] = {}
        self._is_watching = False
        self.allocations: list[TensorMeta] = []
        # A step is a launch, or the position among `allocations` of a tensor to set to zero.
        self.steps: list[_Launch | int] = []
        # It becomes False as soon as the launcher does something that a replay could not repeat.
        self.is_complete = True

    @property
    def can_be_replayed(self) -> bool:
        return self.is_complete and bool(self.steps) and not self._unused_addresses

    @contextmanager
    def watching(self, outputs: Sequence[torch.Tensor], metas: Sequence[TensorMeta]) -> Iterator[None]:
        for output, meta in zip(outputs, metas, strict=True):
            self.note_allocation(output, meta)
        self._is_watching = True
        with self:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop watching torch calls, while tkernels does work that it reports to the trace itself."""
        self._is_watching = False
        try:
            yield
        finally:
            self._is_watching = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self._is_watching and self.is_complete:
            name = _name_of(function)
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith("triton."):  # A bare `kernel[grid](...)`.
                self.is_complete = False
            elif name in _MEMORY_QUERIES:
                self.is_complete = caller.startswith("tkernels.")
            elif name not in _SIGNATURE_QUERIES:
                self.is_complete = name in ("contiguous", "to") and result is args[0]
        return result

    def note_allocation(self, tensor: torch.Tensor, meta: TensorMeta) -> None:
        self._numbers[id(tensor)] = len(self._alive)
        self._alive.append(tensor)
        self.allocations.append(meta)

    def note_address(self, tensor: torch.Tensor, value: int) -> int:
        """Return `value` in a form that `note_launch` can recognise.

        If it never reaches a launch, the launcher may have computed another address from it, so there is no replay.
        """
        traced = TracedAddress(value)
        traced.tensor = tensor
        self._unused_addresses[id(traced)] = traced
        return traced

    def note_zeroing(self, tensor: torch.Tensor) -> None:
        place = self._number(tensor) - self._arguments
        self.is_complete &= place >= 0
        self.steps.append(place)

    def _number(self, tensor: torch.Tensor) -> int:
        # A tensor that the launcher made by itself cannot be made again on replay.
        self.is_complete &= id(tensor) in self._numbers
        return self._numbers.get(id(tensor), 0)

    def _place(self, value: TracedAddress) -> tuple[int, int]:
        self._unused_addresses.pop(id(value), None)
        return self._number(value.tensor), value - 2 * value.tensor.data_ptr()

    def note_launch(self, run: Callable[..., None], programs: int, args: Sequence[Any]) -> None:
        noted = _Launch(run, programs, list(args))
        for at, arg in enumerate(args):
            if isinstance(arg, torch.Tensor):
                noted.tensors.append((at, self._number(arg)))
            elif type(arg) is TracedAddress:
                noted.addresses.append((at, *self._place(arg)))
            elif holds_addresses(arg) and all(type(value) is TracedAddress for value in arg):
                noted.address_tuples.append((at, [self._place(value) for value in arg]))
            else:
                self.is_complete &= not _holds_memory(arg)
                continue
            noted.args[at] = None
        self.steps.append(noted)


def _name_of(function: Any) -> str:
    """The name of a torch function, or of the attribute that it gets. A stand-in for CUDA makes some properties."""
    if function.__name__ != "__get__":
        return str(function.__name__)
    descriptor = function.__self__
    return str(getattr(descriptor, "fget", descriptor).__name__)


def _holds_memory(arg: object) -> bool:
    if isinstance(arg, (tuple, list)):
        return any(map(_holds_memory, arg))
    # Triton's tensor descriptors and `reinterpret` keep their tensor as `base`.
    return isinstance(arg, (torch.Tensor, TracedAddress)) or isinstance(getattr(arg, "base", None), torch.Tensor)


class Replay:
    """The steps of a trace, ready to repeat. It holds no tensor, so it keeps no memory alive."""

    def __init__(self, trace: Trace, outputs: int, where: torch.device) -> None:
        self._allocations = [(meta, at >= outputs) for at, meta in enumerate(trace.allocations)]
        self._steps = trace.steps
        self._outputs = outputs
        self._where = where

    def does_the_same_as(self, other: "Replay") -> bool:
        return self._facts() == other._facts() and self._allocations == other._allocations

    def _facts(self) -> list[Any]:
        return [step if isinstance(step, int) else step.facts() for step in self._steps]

    def __call__(self, device: Device, pointers: list[int]) -> list[torch.Tensor]:
        """Allocate and launch, and return the outputs. `pointers` has the addresses of the call's tensors."""
        allocated, stream = [], device.stream()
        for meta, is_scratch in self._allocations:
            tensor = device.empty(meta, self._where, scratch=is_scratch)
            allocated.append(tensor)
            pointers.append(tensor.data_ptr())
        for step in self._steps:
            if isinstance(step, int):
                allocated[step].zero_()
                continue
            args = step.args.copy()
            for at, number in step.tensors:
                args[at] = pointers[number]
            for at, number, bias in step.addresses:
                args[at] = 2 * pointers[number] + bias
            for at, places in step.address_tuples:
                args[at] = tuple([2 * pointers[number] + bias for number, bias in places])
            step.run(step.programs, stream, args)
        return allocated[: self._outputs]
