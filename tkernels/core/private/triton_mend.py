"""A workaround for a miscompile in Triton. It applies only inside `with mended:`, and only to that thread.

Triton compiles one body for each mangled name of a device function, but two different calls can get the same name:

- Triton 3.6 flattens tuples, so a call with `((a, b), (c,))` runs the body compiled for `((a,), (b, c))`.
- Every version confuses two functions that one factory made.

The workaround adds a digest of the call to the name. The result gets cache keys of its own, in memory and on disk.
"""

import copy
import hashlib
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from tkernels.core.private.optional_triton import HAS_TRITON, tl
from tkernels.core.processes.forks import at_fork


def _structure(value: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """All that the body of a device function can depend on in one argument, nesting included."""
    if isinstance(value, (tl.tuple, tuple, list)):
        names = value.type.fields if isinstance(value, tl.tuple) else getattr(value, "_fields", None)
        return names, [_structure(item, enclosing) for item in value]
    if isinstance(value, tl.constexpr):
        return _structure(value.value, enclosing)
    if hasattr(value, "cache_key") and hasattr(value, "fn"):
        # Its cache key leaves out captured values other than constexprs and functions.
        captured = [cell.cell_contents for cell in value.fn.__closure__ or ()]
        return value.cache_key, None if value.fn in enclosing else _structure(captured, (*enclosing, value.fn))
    if isinstance(value, tl.core.base_value):
        members = value.type.fields if hasattr(value.type, "base_cls") else []  # Those of an aggregate.
        return value.type.mangle(), [_structure(getattr(value, name), enclosing) for name, _ in members]
    return repr(value)


def _under_own_name(
    original: Any, generator: Any, function: Any, args: Any, kwargs: Any, *rest: Any, **named: Any
) -> Any:
    if not function.__module__.startswith("triton."):
        call = _structure(function), _structure(args), [(name, _structure(kwargs[name])) for name in sorted(kwargs)]
        function = copy.copy(function)
        function.__qualname__ += f"_{hashlib.sha256(repr(call).encode()).hexdigest()[:16]}"
    return original(generator, function, args, kwargs, *rest, **named)


def _key_of_its_own(original: Any, *args: Any) -> str:
    return f"{original(*args)}-tkernels"


@cache
def _replacements() -> list[tuple[Any, str, Any, Any]]:
    """For each function to replace: the class or module that has it, its name, Triton's version and ours."""
    from triton.compiler.code_generator import CodeGenerator
    from triton.compiler.compiler import ASTSource
    from triton.runtime import jit

    def replacement(owner: Any, name: str, mend: Any) -> tuple[Any, str, Any, Any]:
        original = getattr(owner, name)

        def either(*args: Any, **kwargs: Any) -> Any:
            return mend(original, *args, **kwargs) if mended.is_active else original(*args, **kwargs)

        return owner, name, original, either

    return [
        replacement(CodeGenerator, "call_JitFunction", _under_own_name),
        replacement(ASTSource, "hash", _key_of_its_own),
        replacement(jit, "compute_cache_key", _key_of_its_own),
    ]


class _Mended:
    """The first thread to enter puts the replacements in, and the last to leave takes them out."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.threads: list[int] = []

    @property
    def is_active(self) -> bool:
        """Whether this thread is inside."""
        return threading.get_ident() in self.threads

    def __enter__(self) -> None:
        with self.lock:
            if HAS_TRITON and not self.threads:
                for owner, name, _, ours in _replacements():
                    setattr(owner, name, ours)
            self.threads.append(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.threads.remove(threading.get_ident())
            if HAS_TRITON and not self.threads:
                for owner, name, tritons, _ in _replacements():
                    setattr(owner, name, tritons)


mended = _Mended()
at_fork(after_in_child=lambda: setattr(mended, "lock", threading.Lock()))


def mending(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, run inside `with mended:`."""

    @wraps(function)
    def inside(*args: Any, **kwargs: Any) -> Any:
        with mended:
            return function(*args, **kwargs)

    return inside
