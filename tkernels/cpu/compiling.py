"""How a loop is compiled: once, for one signature, without the GIL, and into numba's cache if there is room for one."""

import hashlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

if numba.config.DISABLE_JIT:
    raise RuntimeError("the CPU loops need numba's compiler: unset NUMBA_DISABLE_JIT, or use backend('torch')")


def _digest(files: Iterable[Path]) -> bytes:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).digest()


_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCE_HASH = _digest([*Path(__file__).parent.glob("*.py"), *Path(__file__).parents[1].glob("ops/**/loops/*.py")])
_dispatchers: list[Any] = []  # They own the machine code.


def inlined(function: Function) -> Function:
    """A function that only loops call."""
    compiled: Function = numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return compiled


def stage(function: Function) -> Function:
    """A long step of a loop. Left a function of its own, it has the registers to itself."""
    compiled: Function = numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)
    return compiled


def vectorised(function: Function) -> Function:
    """`inlined` before it is optimised, so that its loops are vectorised for the caller's `as_dense` vectors."""
    compiled: Function = numba.njit(function, inline="always", **_OPTIONS)
    return compiled


def _compile_with_cache(dispatcher: Any, argument_types: tuple[Any, ...]) -> Any:
    """numba trusts its files, and a damaged one raises or crashes in every run. So their checksum lies beside them."""
    folder, name = Path(dispatcher.stats.cache_path), dispatcher.py_func.__qualname__
    checksum, files = folder / f"{name}.sha256", f"*.{name}-*.nb[ic]"
    if not checksum.exists() or checksum.read_bytes() != _digest(folder.glob(files)):
        dispatcher.recompile()  # With nothing compiled yet, this only empties the cache.
    entry = dispatcher.compile(argument_types)
    if dispatcher.stats.cache_misses:
        checksum.write_bytes(_digest(folder.glob(files)))
    return entry


def loop(*argument_types: Any) -> Callable[[Function], Function]:
    """A function that Python calls. Its arguments must have these types, which are not checked."""

    def compile_now(function: Function) -> Function:
        # numba names a cache file after the function. It would not notice a change in another file that it calls, and
        # two processes that compile it for different types at once could each get the other's code.
        variant = hashlib.sha256(repr((_SOURCE_HASH, sys.version, argument_types)).encode()).hexdigest()[:12]
        function.__qualname__ = f"{function.__name__}_{variant}"
        try:
            dispatcher = numba.njit(function, cache=True, **_OPTIONS)
            entry: Function = _compile_with_cache(dispatcher, argument_types)
        except (RuntimeError, OSError):  # No folder for the cache can be written, or the disk is full.
            dispatcher = numba.njit(function, **_OPTIONS)
            entry = dispatcher.compile(argument_types)
        _dispatchers.append(dispatcher)
        return entry

    return compile_now
