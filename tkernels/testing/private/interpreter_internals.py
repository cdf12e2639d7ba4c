"""The private APIs of Triton's interpreter, on which the simulator is built."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import triton.language as tl

# This import must not be delayed. If the module is loaded while the language is patched, it drops `tl.static_assert`.
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tkernels.core.private.triton_internals import interpreter_asserts, replaced

# The interpreter performs every operation by calling a method of this object. The simulator replaces those methods.
builder = interpreter.interpreter_builder
# A value in the interpreter: a numpy array in `.data`, and a Triton type in `.dtype`.
Handle = interpreter.TensorHandle

numpy_dtype = interpreter._get_np_dtype

# These take an array of addresses, and check none of them.
raw_load = interpreter._interpreter.load
raw_store = interpreter._interpreter.store

# Triton 3.6 makes a tensor of every number that a function returns. Later versions keep a constant as it is.
RETURNS_CONSTANTS = hasattr(CodeGenerator, "decide_return_type")

_KERNEL_TYPES = (JITFunction, interpreter.InterpretedFunction)


class StaticAssertError(CompileTimeAssertionFailure, AssertionError):  # type: ignore[misc]
    """A `tl.static_assert` failed in the simulator. It is the compiler's error, so an autotuner drops the config."""


# Values


def scalar(number: float, dtype: Any) -> Any:
    """A number as a scalar tensor of the given type."""
    return interpreter.interpreter_semantic.scalar_constant(number, dtype)


def as_tensor(value: Any) -> Any:
    """Convert a number to a tensor, as an assignment in a kernel does.

    A tuple is converted item by item. Anything else is returned as it is.
    """
    if isinstance(value, tl.tensor):
        return value
    if isinstance(value, (tuple, list, tl.tuple)):
        return _tuple_like(value, [as_tensor(item) for item in value])
    return interpreter.interpreter_semantic.to_tensor(value, False)


def _tuple_like(original: Any, items: list[Any]) -> Any:
    is_named_tuple = hasattr(type(original), "_fields")
    return type(original)(*items) if is_named_tuple else tuple(items)


def _typed_argument(argument: Any, annotation: object = None) -> Any:
    """An argument of a launch, with the type that the compiler would give it."""
    if isinstance(argument, tuple):
        return _tuple_like(argument, [_typed_argument(item) for item in argument])
    if not isinstance(argument, (int, float)):
        return interpreter._implicit_cvt(argument)

    if isinstance(annotation, tl.dtype):
        dtype = annotation
    elif isinstance(argument, float):
        dtype = tl.float32
    elif 2**31 <= argument < 2**32:  # As a literal in a kernel, this would be a uint32.
        dtype = tl.int64
    else:
        dtype = as_tensor(argument).dtype
    return scalar(argument, dtype)


# Functions of the language


def combiner_name(function: Any) -> str:
    """The name of a reduction's or scan's combining function if it is one of Triton's own, and otherwise ""."""
    return str(function.fn.__name__) if function.fn.__module__ == tl.standard.__name__ else ""


def interpreted_form(value: Any) -> Any:
    """The patched version of a function of `triton.language`. Any other value is returned as it is.

    The interpreter patches modules, so a function that was imported by name is still the unpatched one.
    """
    module = sys.modules.get(value.__module__) if inspect.isfunction(value) else None
    if module is None or not module.__name__.startswith("triton.language"):
        return value
    return getattr(module, value.__name__, value)


# Running a kernel


@contextmanager
def interpreted(
    kernel: Any, arguments: dict[str, Any], as_python: Callable[[Any], Callable[..., Any]]
) -> Iterator[Callable[[], None]]:
    """Yield a function that runs one program of `kernel`, with or without TRITON_INTERPRET.

    Triton's interpreter leaves the language patched after a nested call, which breaks the compiler. Here the language
    is patched once and then restored, so one process can both interpret and compile.

    Args:
        arguments: The kernel's arguments by name.
        as_python: Rewrites the Python function of the kernel, and that of each device function that it calls.
    """
    rewritten = cache(as_python)

    def call(device_function: Any, *args: Any, **kwargs: Any) -> Any:
        return rewritten(device_function.fn)(*args, **kwargs)

    def as_method(device_function: Any, owner: Any, owner_type: type | None = None) -> Any:
        return partial(device_function, owner) if isinstance(owner, tl.core.base_value) else device_function

    constexprs = interpreter.GridExecutor(kernel.fn, kernel.arg_names, None).constexprs
    annotations = inspect.get_annotations(kernel.fn)
    with ExitStack() as stack:
        stack.enter_context(_language_patched())
        stack.enter_context(interpreter_asserts())
        for kernel_type in _KERNEL_TYPES:
            stack.enter_context(replaced(kernel_type, "__call__", call))
            stack.enter_context(replaced(kernel_type, "__get__", as_method))

        values = {
            name: value if name in constexprs else _typed_argument(value, annotations.get(name))
            for name, value in arguments.items()
        }
        yield lambda: rewritten(kernel.fn)(**values)


# The interpreter patches the language modules that it finds among a function's globals. This puts `tl.core` among ours.
_core = tl.core


def _function_with_our_globals() -> None:
    pass


@contextmanager
def _language_patched() -> Iterator[None]:
    """Apply the interpreter's patches to `triton.language`, and add those that it lacks."""
    patches = interpreter._patch_lang(_function_with_our_globals)
    try:
        # Triton 3.6 converts an array of one element with `int`, which numpy 2.4 refuses.
        patches.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))

        for name, function in vars(cuda_libdevice).copy().items():
            if tl.core.is_builtin(function):
                for module in (libdevice, cuda_libdevice):
                    patches.set_attr(module, name, partial(function, _semantic=interpreter.interpreter_semantic))

        # Methods such as `x.exp()` are not marked as built in, so the interpreter misses them.
        for name, function in vars(tl.math).items():
            if inspect.isfunction(function) and inspect.isfunction(getattr(tl.tensor, name, None)):
                patches.set_attr(tl.tensor, name, function)
        yield
    finally:
        patches.restore()
