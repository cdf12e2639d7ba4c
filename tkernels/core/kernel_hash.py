"""A digest of a launcher and the kernels that it reaches, which tells whether a tuned entry is still theirs."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from tkernels.core.optional_triton import HAS_TRITON, tl

# Built-in launchers that were reworded since a release and still launch the same code keep that release's digest.
_AS_RELEASED = {
    "26d8300aec975290": "57102135b8e71597",  # cat
    "d472ea6209dbd256": "83d392c719d4b72e",  # gather
    "8d30baca004138a2": "b303f104159d2549",  # gather_cat
    "290179ab57aa17db": "ce6cf11f5667e6fe",  # gather_nd
    "25b68df9324d2110": "8e937e71361d1785",  # index_select
}


def kernel_hash(launcher: Callable[..., None]) -> str:
    sources = sorted(set(_sources(inspect.unwrap(launcher), set())))
    digest = hashlib.sha256("\n".join(sources).encode()).hexdigest()[:16]
    return _AS_RELEASED.get(digest, digest)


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


def _helper_packages(module: str) -> tuple[str, ...]:
    """Where the Python helpers live that count as part of a function. The launch machinery does not."""
    built_in = ("tkernels.ops.", "tkernels.language.addressing.")
    return built_in if f"{module}.".startswith(built_in) else (f"{module.rpartition('.')[0] or module}.",)


def _sources(function: Callable[..., Any], seen: set[Callable[..., Any]]) -> Iterator[str]:
    """Of `function`, the Triton functions and constants that it names, and its own package's helpers on the way."""
    seen.add(function)
    if not inspect.isfunction(function):
        return
    yield _code_lines(function)
    if not HAS_TRITON:
        return
    import triton

    from tkernels.core.triton_internals import python_function

    packages = _helper_packages(function.__module__)
    for name, value in _named_by(function):
        if isinstance(value, tl.constexpr):
            yield f"{name} = {value.value}"
        elif name.isupper() and isinstance(value, (int, float)):
            yield f"{name} = {value}"
        while isinstance(value, triton.KernelInterface) and python_function(value) is None and hasattr(value, "fn"):
            value = value.fn  # Under `triton.heuristics`.
        if hasattr(value, "cache_clear"):
            value = inspect.unwrap(value)
        is_helper = inspect.isfunction(value) and f"{value.__module__}.".startswith(packages)
        found = value if is_helper else python_function(value)
        if found is not None and found not in seen and not found.__module__.startswith("triton."):
            yield from _sources(found, seen)
