"""How a loop is compiled: once, for one signature, without the GIL, and into numba's cache if there is room for one."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

if numba.config.DISABLE_JIT:
    raise RuntimeError("the graph ops need numba's compiler on a CPU: unset NUMBA_DISABLE_JIT, or use backend('torch')")

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = sorted([*Path(__file__).parent.glob("*.py"), *Path(__file__).parents[1].glob("ops/*/loops/*.py")])
_SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]
_dispatchers: list[Any] = []  # They own the machine code.


def inlined(function: Function) -> Function:
    """A function that only loops call."""
    compiled: Function = numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return compiled


def vectorised(function: Function) -> Function:
    """`inlined` before it is optimised, so that its loops are vectorised for the caller's `as_dense` vectors."""
    compiled: Function = numba.njit(function, inline="always", **_OPTIONS)
    return compiled


def loop(*argument_types: Any) -> Callable[[Function], Function]:
    """A function that Python calls. Its arguments must have these types, which are not checked."""

    def compile_now(function: Function) -> Function:
        # numba names a cache file after the function, and would not notice a change in another file that it calls.
        function.__qualname__ += f"_{_SOURCE_HASH}"
        try:
            dispatcher = numba.njit(function, cache=True, **_OPTIONS)
            entry: Function = dispatcher.compile(argument_types)
        except (RuntimeError, OSError):  # No folder for the cache can be written, or the disk is full.
            dispatcher = numba.njit(function, **_OPTIONS)
            entry = dispatcher.compile(argument_types)
        _dispatchers.append(dispatcher)
        return entry

    return compile_now
