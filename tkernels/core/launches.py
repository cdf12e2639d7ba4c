"""Launching a kernel, and replaying the launches of an earlier call on new tensors.

Replay skips the shape rule, the routing, the launcher and Triton's argument binder, which are most of a call's host
time. It is sound because it is keyed on the call's exact signature, and the kernels are the ones Triton returned.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tkernels.core.devices import Device
from tkernels.core.language import HAS_TRITON
from tkernels.shapes import TensorMeta

if HAS_TRITON:
    from tkernels.core import triton_internals

# An address travels as 2 * address + ADDRESS_BIAS: always odd and always 64-bit, so Triton never specialises on it.
ADDRESS_BIAS = 2**62 + 1

# `debug` keeps device asserts. No kernel does float arithmetic, but Triton warns unless fusion is chosen explicitly.
_OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False}
_NEVER_LAUNCHED: tuple[Any, Any] = (None, None)
MAX_SHORTCUTS = 1024


class _TracedAddress(int):
    tensor: torch.Tensor


@dataclass
class _Launch:
    run: Callable[..., None]
    programs: int
    args: list[Any]
    # Which arguments to fill in, from which numbered tensor, and for an address with what bias.
    tensors: list[tuple[int, int]] = field(default_factory=list)
    addresses: list[tuple[int, int, int]] = field(default_factory=list)
    address_tuples: list[tuple[int, list[tuple[int, int]]]] = field(default_factory=list)


class Trace:
    """The allocations and launches of one call. Tensors are numbered: arguments, then outputs, then scratch."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._alive = list(tensors)
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self.allocations: list[TensorMeta] = []
        self.launches: list[_Launch] = []
        self.is_complete = True

    def note_allocation(self, tensor: torch.Tensor, meta: TensorMeta) -> None:
        self._numbers[id(tensor)] = len(self._alive)
        self._alive.append(tensor)
        self.allocations.append(meta)

    def _number(self, tensor: torch.Tensor) -> int:
        # A tensor that the launcher made by itself cannot be made again on replay.
        self.is_complete &= id(tensor) in self._numbers
        return self._numbers.get(id(tensor), 0)

    def _place(self, value: _TracedAddress) -> tuple[int, int]:
        return self._number(value.tensor), value - 2 * value.tensor.data_ptr()

    def note_launch(self, run: Callable[..., None], programs: int, args: Sequence[Any]) -> None:
        noted = _Launch(run, programs, list(args))
        for at, arg in enumerate(args):
            if isinstance(arg, torch.Tensor):
                noted.tensors.append((at, self._number(arg)))
            elif type(arg) is _TracedAddress:
                noted.addresses.append((at, *self._place(arg)))
            elif _holds_addresses(arg):
                noted.address_tuples.append((at, [self._place(value) for value in arg]))
            else:
                continue
            noted.args[at] = None
        self.launches.append(noted)


class Replay:
    """What is kept of a trace. It holds no tensor."""

    def __init__(self, trace: Trace, outputs: int, where: torch.device) -> None:
        self._allocations = [(meta.shape, meta.dtype, meta.memory_format) for meta in trace.allocations]
        self._launches = trace.launches
        self._outputs = outputs
        self._where = where

    def __call__(self, pointers: list[int], stream: int) -> list[torch.Tensor]:
        allocated = []
        for shape, dtype, memory_format in self._allocations:
            tensor = torch.empty(size=shape, dtype=dtype, device=self._where, memory_format=memory_format)
            allocated.append(tensor)
            pointers.append(tensor.data_ptr())
        for noted in self._launches:
            args = noted.args.copy()
            for at, number in noted.tensors:
                args[at] = pointers[number]
            for at, number, bias in noted.addresses:
                args[at] = 2 * pointers[number] + bias
            for at, places in noted.address_tuples:
                args[at] = tuple([2 * pointers[number] + bias for number, bias in places])
            noted.run(noted.programs, stream, args)
        return allocated[: self._outputs]


class _Call(threading.local):
    device: Device
    trace: Trace | None = None


current_call = _Call()


def _holds_addresses(arg: object) -> bool:
    return type(arg) is tuple and len(arg) > 0 and type(arg[0]) is _TracedAddress


def address(tensor: torch.Tensor, offset: int = 0) -> int:
    """The address of `tensor`, moved by `offset` elements, as a kernel argument or an item of a tuple of addresses.

    Unlike a tensor, it tells Triton neither a dtype nor an alignment, and so needs no compile for each of them.
    """
    value = 2 * (tensor.data_ptr() + (offset and offset * tensor.itemsize)) + ADDRESS_BIAS
    if current_call.trace is None:
        return value
    traced = _TracedAddress(value)
    traced.tensor = tensor
    return traced


def scratch(length: int, dtype: torch.dtype, like: torch.Tensor) -> torch.Tensor:
    """Uninitialised memory that lives until the call's launches have run."""
    meta = TensorMeta((length,), dtype)
    tensor = current_call.device.empty(meta, like.device, scratch=True)
    if current_call.trace is not None:
        current_call.trace.note_allocation(tensor, meta)
    return tensor


def temporary(tensor: torch.Tensor) -> torch.Tensor:
    """Declare a tensor that a launcher made with torch and will pass by address."""
    current_call.device.reach(tensor)
    return tensor


def launch(kernel: Any, programs: int, *args: Any, num_warps: int) -> Callable[..., None] | None:
    """Launch `programs` programs, with every argument given by position. On a GPU, return the compiled launcher."""
    device, trace = current_call.device, current_call.trace
    plain = args
    if trace is not None:
        plain = tuple(
            int(arg) if type(arg) is _TracedAddress else tuple(map(int, arg)) if _holds_addresses(arg) else arg
            for arg in args
        )
    # Keyed on what Triton's own binder says of the arguments, so a hit is the kernel that Triton would pick.
    specialise, variants = device.compiled.get((id(kernel), num_warps), _NEVER_LAUNCHED)
    run: Callable[..., None] | None = variants.get(specialise(plain)) if variants else None
    if run is not None:
        run(programs, device.stream(), plain)
    else:
        compiled = kernel.run(*plain, grid=(programs,), warmup=False, num_warps=num_warps, **_OPTIONS)
        if device.is_gpu:
            first: tuple[Any, Any] = (triton_internals.specialiser(kernel), {})
            specialise, variants = device.compiled.setdefault((id(kernel), num_warps), first)
            run = variants[specialise(plain)] = triton_internals.launcher_of(compiled)
    if trace is not None and run is not None:
        trace.note_launch(run, programs, args)
    return run


@dataclass(frozen=True, eq=False, slots=True)
class Geometry:
    """The last arguments of one kernel, which batches of many lengths share. It is known by identity, so cache it."""

    args: tuple[Any, ...]


def launch_over(geometry: Geometry, kernel: Any, programs: int, leading: tuple[Any, ...], num_warps: int) -> None:
    """`launch`, without asking Triton about `geometry` again. `leading` holds tensors and ints below 2^63.

    Of these a `language.kernel` is specialised on dtypes and integer widths alone, wherever a device replays.
    """
    device, args = current_call.device, leading + geometry.args
    if not device.replays or current_call.trace is not None:
        launch(kernel, programs, *args, num_warps=num_warps)
        return
    identity = [geometry, num_warps]
    for arg in leading:
        identity.append(-(2**31) <= arg < 2**31 if type(arg) is int else arg.dtype)
    run = device.shortcuts.get(tuple(identity))
    if run is not None:
        run(programs, device.stream(), args)
        return
    if len(device.shortcuts) >= MAX_SHORTCUTS:
        device.shortcuts.clear()
    device.shortcuts[tuple(identity)] = launch(kernel, programs, *args, num_warps=num_warps)
