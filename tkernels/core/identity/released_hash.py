"""The `kernel_hash` of table formats 1 and 2, by which their entries and studies find the kernel that they are for.

It misses many edits, so a match never makes an entry trusted. It must not change: stored files depend on it.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from tkernels.core.private.optional_triton import HAS_TRITON, tl


def released_hash(function: Callable[..., None]) -> str:
    sources = sorted(set(_sources(inspect.unwrap(function), set())))
    return hashlib.sha256("\n".join(sources).encode()).hexdigest()[:16]


def _code_lines(function: Callable[..., Any]) -> str:
    """The source from `def` on, less comment lines and the docstring: rewording them leaves tables fresh."""
    try:
        source = inspect.getsource(function)
    except OSError:  # Typed at a prompt. Triton itself needs a file, so this is never a kernel.
        return function.__qualname__
    lines = [line.rstrip() for line in source.splitlines()]
    start = next((at for at, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)
    prose = {"", *(line.strip() for line in (function.__doc__ or "").splitlines())}
    return "\n".join(line for line in lines[start:] if line.strip().strip('"') not in prose and line.lstrip()[0] != "#")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _named_by(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    """The globals, attributes of modules and enclosing variables that a function's code mentions."""
    names = set(_names(function.__code__))
    named = [(name, function.__globals__.get(name)) for name in names]
    named += [(name, vars(module).get(name)) for _, module in named if inspect.ismodule(module) for name in names]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            named.append((name, cell.cell_contents))
    return named


def _sources(function: Callable[..., Any], seen: set[Callable[..., Any]]) -> Iterator[str]:
    """Of `function`, the Triton functions and constants that it names, and its own package's helpers on the way."""
    seen.add(function)
    if not inspect.isfunction(function):
        return
    yield _code_lines(function)
    if not HAS_TRITON:
        return
    import triton

    from tkernels.core.private.triton_internals import python_function

    package = f"{function.__module__.rpartition('.')[0] or function.__module__}."
    for name, value in _named_by(function):
        if isinstance(value, tl.constexpr):
            yield f"{name} = {value.value}"
        elif name.isupper() and isinstance(value, (int, float)):
            yield f"{name} = {value}"
        while isinstance(value, triton.KernelInterface) and python_function(value) is None and hasattr(value, "fn"):
            value = value.fn  # Under `triton.heuristics`.
        if hasattr(value, "cache_clear"):
            value = inspect.unwrap(value)
        is_helper = inspect.isfunction(value) and f"{value.__module__}.".startswith(package)
        found = value if is_helper else python_function(value)
        if found is not None and found not in seen and not found.__module__.startswith("triton."):
            yield from _sources(found, seen)
