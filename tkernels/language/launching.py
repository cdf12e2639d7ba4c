"""Launching a kernel, and allocating memory inside a launcher.

A launcher that uses only these functions can be replayed, because each of them reports to the call's trace.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch

from tkernels.core.context import CallContext, current_context
from tkernels.core.devices import Device
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.private.triton_mend import mended
from tkernels.core.replay import TracedAddress, holds_addresses
from tkernels.shapes import TensorMeta

if HAS_TRITON:
    from tkernels.core.private import triton_internals

Options = dict[str, Any]

# An address is passed as 2 * address + ADDRESS_BIAS. That is always odd and 64-bit, so Triton never specialises on it.
ADDRESS_BIAS = 2**62 + 1
MAX_SHORTCUTS = 1024

# `debug` keeps device asserts. Triton fuses multiplies and adds by default, but warns unless that is asked for.
_OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": True}
_NEVER_LAUNCHED: tuple[Any, Any] = (None, None)
_NOT_TRACED = nullcontext()


def _device_in(context: CallContext) -> Device:
    if context.device is None:
        raise RuntimeError("this function of tkernels.language works only inside the launcher of a tkernels.op")
    return context.device


def current_device() -> Device:
    return _device_in(current_context())


def _unwatched(context: CallContext) -> AbstractContextManager[object]:
    """A block whose torch calls the trace ignores, since tkernels reports their effect itself."""
    return _NOT_TRACED if context.trace is None else context.trace.paused()


def address(tensor: torch.Tensor, offset: int = 0) -> int:
    """The address of `tensor`, moved by `offset` elements, as a kernel argument or an item of a tuple of addresses.

    Unlike a tensor, it tells Triton neither a dtype nor an alignment, and so needs no compile for each of them. In the
    kernel, `pointer` and `vector_ptrs` take it.
    """
    value = 2 * (tensor.data_ptr() + (offset and offset * tensor.itemsize)) + ADDRESS_BIAS
    trace = current_context().trace
    return value if trace is None else trace.note_address(tensor, value)


def scratch(length: int, dtype: torch.dtype, like: torch.Tensor) -> torch.Tensor:
    """An uninitialised vector on the device of `like`, which lives until the call's launches have run."""
    context, meta = current_context(), TensorMeta((length,), dtype)
    device = _device_in(context)
    if context.trace is None:
        return device.empty(meta, like.device, scratch=True)
    with context.trace.paused():
        tensor = device.empty(meta, like.device, scratch=True)
    context.trace.note_allocation(tensor, meta)
    return tensor


def zeroed(tensor: torch.Tensor) -> torch.Tensor:
    """Set an output or `scratch` to zero, and return it. Unlike `tensor.zero_()`, it lets the call be replayed."""
    context = current_context()
    if context.trace is not None:
        context.trace.note_zeroing(tensor)
    with _unwatched(context):
        return tensor.zero_()


def temporary(tensor: torch.Tensor) -> torch.Tensor:
    """Declare a tensor that a launcher made with torch and will pass by `address`, so that checks know of it."""
    context = current_context()
    with _unwatched(context):
        _device_in(context).reach(tensor)
    return tensor


def launch(
    kernel: Any, grid: int | Sequence[int], *args: Any, num_warps: int = 4, **named: Any
) -> Callable[..., None] | None:
    """`kernel[grid](*args, **named)` at less cost to the host, with `tl.device_assert` on.

    Args:
        kernel: A `triton.jit` function, or a `kernel`.
        grid: The number of programs, or up to three of them.
        named: The kernel's remaining arguments, and Triton's options, such as `num_stages`.

    Returns:
        On a GPU, the compiled launcher.
    """
    context = current_context()
    if named or len(args) != len(kernel.arg_names):
        args, named = _all_by_position(kernel, args, named)
    sizes = (grid,) if isinstance(grid, int) else tuple(grid)
    if context.trace is None:
        return _launch(_device_in(context), kernel, sizes, args, num_warps, named)
    plain = tuple(map(_without_trace_marks, args))
    with context.trace.paused():
        run = _launch(_device_in(context), kernel, sizes, plain, num_warps, named)
        if run is not None:
            context.trace.note_launch(run, sizes[0], args)
    return run


def _without_trace_marks(arg: Any) -> Any:
    """Triton takes only plain ints, not the `TracedAddress` that `address` returns under a trace."""
    if holds_addresses(arg):
        return tuple(map(int, arg))
    return int(arg) if type(arg) is TracedAddress else arg


def _all_by_position(kernel: Any, args: tuple[Any, ...], named: Options) -> tuple[tuple[Any, ...], Options]:
    """All of the kernel's arguments in order, and what is left of `named`, which are Triton's options."""
    # Hashing a kernel is slow, so this is cached on the kernel itself.
    parameters = getattr(kernel, "tkernels_parameters", None) or _parameters_of(kernel)
    pick = parameters.pickers.get(len(args))
    if pick is not None:
        try:
            rest = pick(named)
        except KeyError:  # An argument is left at its default, or is missing.
            pass
        else:
            if len(rest) == len(named):
                return args + rest, {}
            options = {name: named[name] for name in sorted(named.keys() - parameters.names)}
            if len(rest) + len(options) == len(named):  # Otherwise an argument is given twice.
                return args + rest, options

    options = {name: value for name, value in named.items() if name not in parameters.names}
    return tuple(triton_internals.bound_arguments(kernel, args, named).values()), options


class _KernelParameters(NamedTuple):
    names: frozenset[str]
    # For each count of positional arguments, a function that picks the remaining ones out of a dict, in order.
    pickers: dict[int, Callable[[Options], tuple[Any, ...]]]


def _parameters_of(kernel: Any) -> _KernelParameters:
    if triton_internals.python_function(kernel) is None:
        raise TypeError("launch takes a plain Triton kernel; launch one with heuristics as kernel[grid](...)")
    names = kernel.arg_names
    # For a single name, `itemgetter` would not give a tuple.
    pickers: dict[int, Any] = {given: itemgetter(*names[given:]) for given in range(len(names) - 1)}
    parameters = kernel.tkernels_parameters = _KernelParameters(frozenset(names), pickers)
    return parameters


def _launch(
    device: Device, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], num_warps: int, options: Options
) -> Callable[..., None] | None:
    # The cache is keyed on Triton's own specialisation of the arguments, so a hit is the kernel that Triton would pick.
    identity = (id(kernel), num_warps, *options.items()) if options else (id(kernel), num_warps)
    specialise, variants = device.compiled.get(identity, _NEVER_LAUNCHED)
    run: Callable[..., None] | None = variants.get(specialise(args)) if variants else None
    is_cached = run is not None
    if run is None:
        with mended:  # Triton compiles if it must, and launches.
            compiled = kernel.run(*args, grid=grid, warmup=False, num_warps=num_warps, **(_OPTIONS | options))
        if compiled is None or not device.is_gpu:
            return None
        specialise, variants = device.compiled.setdefault(identity, (triton_internals.specialiser(kernel), {}))
        run = variants[specialise(args)] = triton_internals.launcher_of(compiled)
    if len(grid) > 1:
        run = partial(run, rows=grid[1], layers=(*grid, 1)[2])
    if is_cached:
        run(grid[0], device.stream(), args)
    return run


@dataclass(frozen=True, eq=False, slots=True)
class Geometry:
    """A kernel's last arguments, which stay the same from batch to batch, such as strides and block sizes.

    `launch_over` recognises a geometry by its identity, so make it in a cached function.
    """

    args: tuple[Any, ...]

    @classmethod
    def of(cls, kernel: Any, **named: Any) -> Self:
        """From the kernel's last arguments, by name."""
        return cls(tuple([named[name] for name in kernel.arg_names[-len(named) :]]))


def launch_over(geometry: Geometry, kernel: Any, programs: int, leading: tuple[Any, ...], num_warps: int) -> None:
    """A faster `launch` of a `language.kernel`, for a call whose length is new but whose geometry is not.

    It skips Triton's specialisation of the arguments. That is right because such a kernel is specialised only on the
    dtypes and the integer widths of the `leading` arguments, which must be tensors, or ints below 2^63.
    """
    context = current_context()
    device, args = _device_in(context), leading + geometry.args
    if not device.replays or context.trace is not None:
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
