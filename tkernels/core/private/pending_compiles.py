"""The private Triton APIs through which a fork of a live program compiles a kernel for it.

tests/triton/test_forked_compiles.py fails when one changes. Import this module only where Triton is installed.
"""

import copy
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

import triton
from triton.compiler.compiler import compile as unwatched_compile
from triton.runtime.errors import PTXASError
from triton.runtime.jit import JITCallable, JITFunction

from tkernels.core.private.autotuner_internals import compile_config
from tkernels.core.private.compile_internals import Compile, compile_watchers, layers_of, miss_watchers


class _NotCached(Exception):
    pass


class PendingCompile:
    """A compile that a launch needs, unless it is in the cache on disk. It holds no tensor."""

    def __init__(self, kernel: Any, variant: str, device: Any, source: Any, options: Any) -> None:
        self._loaded, _, self._target, _, _ = kernel.device_caches[device]
        self._source = source
        self._options = options
        # It is the same for configs that share their compiled code.
        self.variant = variant
        # Whether `run_in_fork` has turned the source code into IR, which leaves only the passes and the assembler.
        self.has_made_ir = False

    def _compile(self, make_ir: Callable[..., Any]) -> None:
        source = copy.copy(self._source)
        source.make_ir = make_ir
        unwatched_compile(source, target=self._target, options=vars(self._options))

    def is_cached(self) -> bool:
        """Look in the cache on disk. Triton then also holds the hashes that each fork would have to compute."""

        def stop(*args: Any) -> NoReturn:
            raise _NotCached

        try:
            self._compile(stop)
        except _NotCached:
            return False
        return True

    def run_in_fork(self) -> None:
        """Compile into the cache on disk. This leaves Triton unfit for anything else, so only a fork may call it."""
        # Some of Triton's builtins ask the driver for the target, and the real driver would ask CUDA.
        triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: self._target))
        # Each function has such a lock, which a thread that the fork lacks may hold.
        JITCallable._hash_lock = property(lambda function: nullcontext(), lambda function, lock: None)
        triton.knobs.compilation.listener = None
        miss_watchers.clear()

        def make_ir(*args: Any) -> Any:
            module = self._source.make_ir(*args)
            self.has_made_ir = True
            return module

        self._compile(make_ir)

    def tell_watchers(self, seconds: float) -> None:
        """Report a fork's compile, for which this process has waited so long, as if it had been made here."""
        for on_miss in list(miss_watchers):
            on_miss(self._source, self._options)
        for after in list(compile_watchers):
            after(Compile(self._source, None, False, seconds))

    def forbid(self, cause: str) -> None:
        """Keep this process from ever making the compile. A launch that needs it raises `ForbiddenCompile`."""
        self._loaded[self.variant] = _Forbidden(cause)


class ForbiddenCompile(PTXASError):  # type: ignore[misc]
    """A launch needs a compile that has failed in a fork. The base class is one that Triton's autotuner catches."""

    def __str__(self) -> str:
        return str(self.error_message)


class _Forbidden:
    """Takes the place of a compiled kernel in Triton's memory."""

    def __init__(self, cause: str) -> None:
        self.cause = cause

    def launch_metadata(self, *args: Any) -> NoReturn:
        raise ForbiddenCompile(self.cause)

    run = _init_handles = __getitem__ = launch_metadata


def why_forbidden(compiled: object) -> str | None:
    """The cause that `forbid` was given, if a warm-up has returned what that left in place of a kernel."""
    return compiled.cause if isinstance(compiled, _Forbidden) else None


def pending_compile(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PendingCompile | None:
    """The compile that `compile_config` would start, or None if this process has the kernel or interprets it.

    Unlike `compiles_put_off` it works on copies of the kernel's layers, so other threads notice nothing.
    """
    pending = []
    layers = list(layers_of(tuner))
    kernel = layers[-1]
    if not isinstance(kernel, JITFunction):
        return None

    def put_off(variant: str, signature: Any, device: Any, constexprs: Any, options: Any, attrs: Any, *_: Any) -> None:
        source = kernel.ASTSource(kernel, signature, constexprs, attrs)
        pending.append(PendingCompile(kernel, variant, device, source, options))

    twin = copy.copy(kernel)
    twin._do_compile = put_off
    for layer in reversed(layers[:-1]):
        inner, twin = twin, copy.copy(layer)
        twin.fn = inner
    compile_config(twin, config, args, kwargs)
    return pending[0] if pending else None


def is_another_thread_compiling() -> bool:
    """Whether a fork that was made now could inherit one of LLVM's locks while it is held."""
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    return any(frame.f_code is unwatched_compile.__code__ for top in others for frame, _ in traceback.walk_stack(top))
