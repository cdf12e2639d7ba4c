"""The private APIs of torch that the stand-in for CUDA uses."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
import torch.utils._device
import torch.utils._triton
from torch.library import Library

from tkernels.core.private.optional_triton import HAS_TRITON

if HAS_TRITON:
    from tkernels.core.private.triton_internals import replaced

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

# The functions that take a device and make no tensor.
DEVICE_PARSERS = (torch.device, torch._C._nn._parse_to)


def is_test_helper(frame: FrameType) -> bool:
    """Whether a frame belongs to the helpers with which a suite decides for which devices it makes its tests."""
    return str(frame.f_globals.get("__name__")).startswith("torch.testing._internal.")


# Tensors and modes


def real_device(tensor: torch.Tensor) -> torch.device:
    with torch._C.DisableTorchFunction():
        return super(torch.Tensor, tensor).device


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """A tensor's storage. Sparse tensors and those inside `vmap` have none."""
    with torch._C.DisableTorchFunction():
        try:
            return torch._C.TensorBase.untyped_storage(tensor)
        except RuntimeError:
            return None


def function_modes() -> list[Any]:
    """The torch function modes that would see a call now."""
    is_enabled = torch._C._is_torch_function_mode_enabled()
    return torch.overrides._get_current_function_mode_stack() if is_enabled else []


def is_factory(func: Callable[..., Any]) -> bool:
    """Whether a function makes its tensor on the default device."""
    return func in torch.utils._device._device_constructors()


def default_device() -> torch.device | None:
    """What `torch.set_default_device` or `with torch.device(...)` has chosen."""
    devices = [mode.device for mode in function_modes() if isinstance(mode, torch.utils._device.DeviceContext)]
    return devices[-1] if devices else None


@contextmanager
def default_device_wrapped(wrap: Wrap) -> Iterator[None]:
    """Wrap the calls to which torch adds the default device. Its mode may be below ours, and so come after it."""
    context = torch.utils._device.DeviceContext
    real = context.__torch_function__
    wrapped = wrap(real)

    def __torch_function__(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gets_device = is_factory(func) and (kwargs or {}).get("device") is None and mode.device.type == "cuda"
        return (wrapped if gets_device else real)(mode, func, types, args, kwargs)

    with replaced(context, "__torch_function__", __torch_function__):
        yield


@contextmanager
def backward_wrapped(wrap: Wrap) -> Iterator[None]:
    """Wrap the start of autograd's engine, which hands the modes of that moment to every backward function."""
    with replaced(torch.autograd, "_engine_run_backward", wrap(vars(torch.autograd)["_engine_run_backward"])):
        yield


@contextmanager
def subclasses_wrapped(wrap_handler: Wrap, wrap_method: Wrap, device_for: Callable[[Any], Any]) -> Iterator[None]:
    """Wrap the methods of a library's tensor subclass at its first instance, and change each instance's device.

    `wrap_handler` is for its handlers of calls, and `wrap_method` for those that the compiler calls.
    """
    real_make = torch.Tensor._make_wrapper_subclass
    wrapped: set[type] = set()

    def make(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls not in wrapped and not cls.__module__.startswith("torch."):
            wrapped.add(cls)
            for name in ("__torch_dispatch__", "__torch_function__"):
                handler = getattr(getattr(cls, name), "__func__", None)
                if handler is not None and handler is not vars(torch.Tensor)["__torch_function__"].__func__:
                    setattr(cls, name, classmethod(wrap_handler(handler)))
            for name in ("__tensor_unflatten__", "__repr__"):
                method = inspect.getattr_static(cls, name, None)
                if isinstance(method, (classmethod, staticmethod)):
                    setattr(cls, name, type(method)(wrap_method(method.__func__)))
                elif inspect.isfunction(method) and method is not torch.Tensor.__repr__:
                    setattr(cls, name, wrap_method(method))
        if "device" in kwargs:
            kwargs["device"] = device_for(kwargs["device"])
        return real_make(cls, *args, **kwargs)

    with replaced(torch.Tensor, "_make_wrapper_subclass", staticmethod(make)):
        yield


@contextmanager
def switching_ignored() -> Iterator[None]:
    """Make the functions behind torch's guards of a device or a stream do nothing. Libraries call some directly."""
    functions = {
        torch.cuda: ("_exchange_device", "_maybe_exchange_device"),
        torch._C: (
            "_accelerator_exchangeDevice",
            "_accelerator_maybeExchangeDevice",
            "_cuda_getCurrentRawStream",
            "_cuda_setDevice",
            "_cuda_setStream",
        ),
    }
    with ExitStack() as stack:
        for owner, names in functions.items():
            for name in names:
                stack.enter_context(replaced(owner, name, lambda *args, **kwargs: 0))
        yield


# The dispatcher


def qualified_name(library: Library, op: Any) -> str:
    """The `namespace::name.overload` of an op, as `Library.impl` takes it."""
    name = op if isinstance(op, str) else op.name()
    return name if "::" in name else f"{library.ns}::{name}"


def registered(op: str, key: str, kernel: Callable[..., Any]) -> Library:
    """A new library that holds one kernel, which takes the key set first. It covers the op's kernel for that key."""
    library = Library(op.partition("::")[0], "IMPL")
    handle: Any = library.m
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden.
        handle.impl(op, key, kernel, True)
    return library


def destroy(library: Library) -> None:
    library._destroy()


def destroy_with(library: Library, registration: Any) -> None:
    """Call `registration.destroy()` when a library is destroyed or freed."""
    library._registration_handles.append(registration)


def call_kernel(kernel: Any, op: str, keyset: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call what `torch.library.get_kernel` gave, with the arguments that a Python kernel of `op` received."""
    schema = torch._library.utils.lookup_op(op)._schema
    # A number in the place of a tensor, as in `x + 1`, reaches a Python kernel as a number again.
    first = next((value for value in args if isinstance(value, torch.Tensor)), None)
    given = list(args)
    for at, (parameter, value) in enumerate(zip(schema.arguments, args, strict=False)):
        if isinstance(parameter.type, torch.TensorType) and isinstance(value, (int, float, complex)):
            with torch._C.DisableTorchFunction():
                given[at] = torch.tensor(value, dtype=None if first is None else torch.result_type(first, value))
    return kernel.call_boxed(keyset, *given, **kwargs)


# Autocast


@contextmanager
def cuda_autocast_allowed() -> Iterator[None]:
    """Keep torch from turning CUDA's autocast off for lack of a GPU, and let `custom_fwd` cast CPU tensors for it."""
    module = torch.amp.autocast_mode
    real_cast = module._cast

    def cast(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return real_cast(value, "cpu" if device_type == "cuda" else device_type, dtype)

    with (
        replaced(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        replaced(torch.cuda, "is_bf16_supported", lambda including_emulation=True: True),
        replaced(module, "_cast", cast),
    ):
        yield


# torch.compile


def skipped_by_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo from compiling a function's own frame. It still compiles those that the function calls."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_folding_a_call(frame: FrameType) -> bool:
    """Whether a frame is the one in which Dynamo makes a call for the function that it traces, to get a constant."""
    return frame.f_globals.get("__name__") == "torch._dynamo.variables.torch"
