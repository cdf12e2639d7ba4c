"""The private Triton APIs that ops use. Each is looked up when it is needed, so no release of Triton breaks an import.

tests/core/test_triton_internals.py fails when one changes. Import this module only where Triton is installed.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import triton
import triton.language as tl

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def interprets() -> bool:
    """Whether Triton was imported under TRITON_INTERPRET=1."""
    return not isinstance(tl.zeros, triton.JITFunction)


def python_function(candidate: object) -> Callable[..., Any] | None:
    """The function under `@triton.jit`, or None for any other object."""
    function = getattr(candidate, "fn", None) if isinstance(candidate, triton.KernelInterface) else None
    return function if inspect.isfunction(function) else None


@contextmanager
def interpreter_asserts() -> Iterator[None]:
    """Make the interpreter evaluate `tl.device_assert`, which it skips by default."""
    from triton.runtime.interpreter import interpreter_builder as builder

    with replaced(builder, "options", dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)):
        yield


def specialiser(kernel: Any) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """From a launch's arguments to all that Triton specialises on, on the current device."""
    binder = kernel.device_caches[triton.runtime.driver.active.get_current_device()][4]
    return lambda args: tuple(binder(*args)[1])


def launcher_of(compiled: Any) -> Callable[..., None]:
    """`compiled[(programs, 1, 1)](*args, stream=stream)`, less the metadata that only a profiler's hooks read."""
    run, function, metadata, runtime = compiled.run, compiled.function, compiled.packed_metadata, triton.knobs.runtime

    def launch(programs: int, stream: int, args: Sequence[Any], rows: int = 1, layers: int = 1) -> None:
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            compiled[(programs, rows, layers)](*args, stream=stream)
        else:
            run(programs, rows, layers, stream, function, metadata, None, None, None, *args)

    return launch


def bound_arguments(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A launch's arguments by parameter name, without options such as `num_warps`."""
    bound = _signature(kernel.fn).bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
    bound.apply_defaults()
    return dict(bound.arguments)


_signature = cache(inspect.signature)
