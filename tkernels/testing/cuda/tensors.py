"""Turns "cuda" into the CPU in each call of torch, and tracks which tensors count as being on the GPU.

All memory is the CPU's. A library's tensor counts as on the GPU unless it is known to be *on the host*: a library made
it or moved it there, or it was computed from such tensors alone. This keeps a test's CPU reference off the kernel that
it is compared with. The mark is on the storage, so views share it.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tkernels.core.private import torch_internals
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.cuda.autocast import with_cuda_dtypes
from tkernels.testing.cuda.callers import is_library, works_for_tkernels
from tkernels.testing.private import cuda_internals

if HAS_TRITON:
    from tkernels.core.private.triton_internals import replaced

GPU = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_MARK = "_tkernels_place"


class _Place(Enum):
    GPU = auto()
    HOST = auto()
    PINNED = auto()


class _Running(threading.local):
    # Whether the innermost call of torch is work for the CPU. The ops that it calls in turn are then that too.
    is_host_call = False
    # Where the result of that call would be, if that is known.
    place: _Place | None = None


running = _Running()
_places_used: set[_Place] = set()
# It is given a function of torch's with its arguments, and returns a function that is then given the result.
CallWatcher = Callable[[Any, Sequence[Any], dict[str, Any]], Callable[[object], None]]
_call_watchers: list[CallWatcher] = []


# Where a tensor counts as being


def _marked_place(tensor: torch.Tensor) -> _Place | None:
    return getattr(cuda_internals.storage_of(tensor), _MARK, None)


def is_on_host(tensor: torch.Tensor) -> bool:
    return _marked_place(tensor) in (_Place.HOST, _Place.PINNED)


def is_out_of_reach(tensor: torch.Tensor) -> bool:
    """Whether a GPU could not use a tensor's address. It can use that of pinned memory."""
    return _marked_place(tensor) is _Place.HOST and tensor.numel() > 0


def has_used_gpu() -> bool:
    """Whether this process has put any tensor on the GPU."""
    return _Place.GPU in _places_used


def _mark(result: object, place: _Place) -> None:
    _places_used.add(place)
    for tensor in tensors_among([result]):
        storage = cuda_internals.storage_of(tensor)
        if storage is not None and not hasattr(storage, _MARK):
            setattr(storage, _MARK, place)


def tensors_among(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from tensors_among(value)


def is_cuda(device: object) -> bool:
    if type(device) is int:  # torch takes a bare number for a GPU's index.
        return True
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return isinstance(device, str) and device.startswith("cuda")


def _is_cuda_type(value: object) -> bool:
    """Whether a value is one of the legacy types such as `torch.cuda.FloatTensor`."""
    return isinstance(value, type) and getattr(value, "is_cuda", False) is True


def on_cpu(device: Any) -> Any:
    return "cpu" if is_cuda(device) else device


# Calls of torch


class _CudaOnCpu(TorchFunctionMode):
    """Rewrites each request for a CUDA device into one for the CPU, and marks the result with its place."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # Dynamo traces this method, and cannot trace frames or storages.
            return _call_on_cpu(func, args, kwargs)
        if func in cuda_internals.DEVICE_PARSERS:
            return func(*args, **kwargs)

        caller = sys._getframe(1)
        while _is_handler_of_mode(caller) and caller.f_back:  # Another mode has passed the call on.
            caller = caller.f_back
        place = _place_of_result(func, args, kwargs, caller)
        is_host_call = place in (_Place.HOST, _Place.PINNED)
        if not is_host_call:
            args = with_cuda_dtypes(func, args, kwargs)

        outer = running.is_host_call, running.place
        is_ours = works_for_tkernels(caller)
        running.is_host_call, running.place = is_host_call or is_ours, place
        is_watched = not (is_ours or torch_internals.is_traced())
        finishers = [watch(func, args, kwargs) for watch in _call_watchers if is_watched]
        try:
            result = _call_on_cpu(func, args, kwargs)
            if func in _MOVES and args and result is args[0] and _needs_copy(result, place):
                # A tensor subclass that can be moved may not implement `clone`.
                result = torch.Tensor.to(result, _CPU, copy=True)
        finally:
            running.is_host_call, running.place = outer

        is_an_argument = bool(args) and result is args[0]
        if place is not None and not is_an_argument:
            _mark(result, place)
        running.is_host_call = True  # A watcher's own ops must not reach a library's kernels for CUDA.
        try:
            for finish in finishers:
                finish(result)
        finally:
            running.is_host_call = outer[0]
        return result


torch_internals.placing_modes.add(_CudaOnCpu)


@contextmanager
def around_each_call(watcher: CallWatcher) -> Iterator[None]:
    """Tell `watcher` of each call that a library makes of torch, outside compiled code."""
    _call_watchers.append(watcher)
    try:
        yield
    finally:
        _call_watchers.remove(watcher)


def _is_handler_of_mode(frame: FrameType) -> bool:
    """A tensor subclass has a method of the same name, but the calls that it makes are its own."""
    code = frame.f_code
    if code.co_name != "__torch_function__":
        return False
    return not (code.co_argcount and isinstance(frame.f_locals.get(code.co_varnames[0]), type))


_MOVES = (
    torch.Tensor.to,
    torch.Tensor.cuda,
    torch.Tensor.cpu,
    torch.Tensor.pin_memory,
    torch.Tensor.type,
    torch.Tensor.type_as,
    torch.as_tensor,
    torch.asarray,
)


def _call_on_cpu(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
        return args[0]
    if func is torch.Tensor.type and _is_cuda_type(args[-1]):
        return args[0].to(args[-1].dtype)
    if func is torch.Tensor.record_stream:
        return None
    if func is torch.Tensor.to and len(args) > 1:
        args = (args[0], on_cpu(args[1]), *args[2:])
    if "device" in kwargs:
        kwargs = {**kwargs, "device": _CPU if is_cuda(kwargs["device"]) else kwargs["device"]}
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    return func(*args, **kwargs)


def _place_of_result(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], caller: FrameType
) -> _Place | None:
    """Where the result of a call would be on a machine with a GPU, or None if that is not known."""
    device = kwargs.get("device")
    if func in (torch.Tensor.to, torch.Tensor.type_as) and len(args) > 1 and not isinstance(args[1], torch.dtype):
        device = args[1]

    if func is torch.Tensor.cuda or is_cuda(device) or (func is torch.Tensor.type and _is_cuda_type(args[-1])):
        return _Place.GPU
    if func is torch.Tensor.pin_memory or kwargs.get("pin_memory"):
        return _Place.PINNED
    if func is torch.Tensor.cpu:
        return None if works_for_tkernels(caller) else _Place.HOST
    if isinstance(device, torch.Tensor):
        return _Place.HOST if is_on_host(device) else _Place.GPU
    if device is not None:
        # torch and tkernels see every tensor on the CPU, so their "cpu" may stand for either place.
        return _Place.HOST if is_library(caller) and str(device).startswith("cpu") else None

    inputs = list(tensors_among([*args, *kwargs.values()]))
    if inputs:
        return _Place.HOST if all(map(is_on_host, inputs)) else None
    if cuda_internals.is_factory(func) and is_library(caller):
        return _Place.GPU if is_cuda(cuda_internals.default_device()) else _Place.HOST
    return None


def _needs_copy(tensor: torch.Tensor, place: _Place | None) -> bool:
    if place is _Place.PINNED:
        return _marked_place(tensor) is not place
    return place is not None and is_on_host(tensor) != (place is _Place.HOST)


# Keeping the mode on. torch turns a mode off while it handles a call, and a new thread starts with none.


def _is_mode_on() -> bool:
    return any(isinstance(mode, _CudaOnCpu) for mode in cuda_internals.function_modes())


def _mode_on() -> AbstractContextManager[object]:
    return nullcontext() if _is_mode_on() else _CudaOnCpu()


def with_mode_on(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function through which torch calls back into a library."""

    @cuda_internals.skipped_by_dynamo
    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _mode_on():
            return function(*args, **kwargs)

    return wrapper


def _as_on_gpu(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a tensor subclass's handler of calls. It is given "cuda" again where that was turned into the CPU.

    It would otherwise pass the CPU on, which from a library means a move to the host.
    """

    @cuda_internals.skipped_by_dynamo
    @wraps(handler)
    def wrapper(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and _is_mode_on() and _is_call_for_gpu(args):
            if func is torch.Tensor.to and len(args) > 1:
                args = (args[0], _on_gpu(args[1]), *args[2:])
            if "device" in kwargs:
                kwargs = {**kwargs, "device": _on_gpu(kwargs["device"])}
        return handler(cls, func, types, args, kwargs)

    return with_mode_on(wrapper)


def _is_call_for_gpu(args: Sequence[Any]) -> bool:
    if running.place is not None:
        return running.place is _Place.GPU
    return not running.is_host_call and not all(map(is_on_host, tensors_among(args)))


def _on_gpu(device: Any) -> Any:
    return GPU if isinstance(device, (str, torch.device)) and str(device) == "cpu" else device


@contextmanager
def tensors_on_gpu(left_out: Callable[[str], None]) -> Iterator[None]:
    """Let libraries ask for tensors on "cuda", and tell them that those are there."""
    real_start = threading.Thread.start
    real_load = torch.load
    real_nested_tensor = torch.nested.nested_tensor

    def counts_as_on_gpu(tensor: torch.Tensor, caller: FrameType) -> bool:
        return is_library(caller) and cuda_internals.real_device(tensor) == _CPU and not is_on_host(tensor)

    def device(tensor: torch.Tensor) -> torch.device:
        caller = sys._getframe(1)
        if counts_as_on_gpu(tensor, caller):
            if _is_mode_on():
                return GPU
            # With the mode off, torch would fail if it were handed the GPU's device.
            left_out(f"{caller.f_globals.get('__name__')}.{caller.f_code.co_name} saw the device cpu in place of cuda")
        return cuda_internals.real_device(tensor)

    def is_cpu(tensor: torch.Tensor) -> bool:
        return cuda_internals.real_device(tensor) == _CPU and not counts_as_on_gpu(tensor, sys._getframe(1))

    def get_device(tensor: torch.Tensor) -> int:
        return 0 if counts_as_on_gpu(tensor, sys._getframe(1)) else -1

    def start(thread: threading.Thread) -> None:
        run = thread.run

        def run_with_mode_on() -> None:
            del thread.run  # It would keep the thread in a cycle.
            with _mode_on():
                run()

        thread.run = run_with_mode_on  # type: ignore[method-assign]
        real_start(thread)

    @wraps(real_load)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return real_load(f, on_cpu(map_location), *args, **kwargs)

    @wraps(real_nested_tensor)
    def nested_tensor(tensors: Any, *, device: Any = None, **kwargs: Any) -> Any:  # No mode sees this call.
        return real_nested_tensor(tensors, device=on_cpu(device), **kwargs)

    with (
        _CudaOnCpu(),
        replaced(torch.nested, "nested_tensor", nested_tensor),
        replaced(torch.Tensor, "device", property(device)),
        replaced(torch.Tensor, "is_cuda", property(lambda tensor: counts_as_on_gpu(tensor, sys._getframe(1)))),
        replaced(torch.Tensor, "is_cpu", property(is_cpu)),
        replaced(torch.Tensor, "get_device", get_device),
        replaced(torch.Tensor, "is_pinned", lambda tensor, device=None: _marked_place(tensor) is _Place.PINNED),
        replaced(threading.Thread, "start", start),
        replaced(torch, "load", load),
        cuda_internals.backward_wrapped(with_mode_on),
        cuda_internals.subclasses_wrapped(_as_on_gpu, with_mode_on, on_cpu),
        cuda_internals.default_device_wrapped(with_mode_on),
    ):
        yield
