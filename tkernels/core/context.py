"""What steers a call besides its arguments, such as the backend. Each thread and asyncio task has its own."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from tkernels.core.devices import Device
from tkernels.core.keys import Key
from tkernels.core.replay import Trace
from tkernels.core.space import Config

BACKENDS = ("auto", "triton", "torch")


class CallContext(NamedTuple):
    backend: str
    # Set by `explain`: end the call as soon as its route is known.
    explains: bool = False
    # Set by the tuner and the checks: take the config from this function of `(op, key)`, not from the tables.
    choose_config: Callable[[Any, Key], Config] | None = None
    # Set while torch computes an op's result. The torch calls made then must not be routed or recorded again.
    is_nested: bool = False
    # Set while a launcher runs: the device that it launches on, and the record of its launches, if one is being made.
    device: Device | None = None
    trace: Trace | None = None
    # Set by `run --execute`, which takes the `triton` backend for a program that has not asked for it. A call that the
    # kernels cannot serve then goes to torch, and does not raise.
    falls_back: bool = False

    @property
    def demands_kernels(self) -> bool:
        return self.backend == "triton" and not self.falls_back

    @property
    def is_steered(self) -> bool:
        """Whether a tool needs the call to go through the whole of the routing."""
        return self.explains or self.choose_config is not None


_OUTERMOST = CallContext(os.environ.get("TKERNELS_BACKEND") or "auto")
_context = ContextVar("tkernels_call", default=_OUTERMOST)
current_context, enter_context, leave_context = _context.get, _context.set, _context.reset

# Functions of `(op, args)` that are told of every call, on any route and in any thread. `tkernels record` adds one.
observers: list[Callable[[Any, Sequence[Any]], None]] = []


@contextmanager
def context_with(**changes: Any) -> Iterator[None]:
    """Run the block with these fields of the context changed."""
    token = enter_context(current_context()._replace(**changes))
    try:
        yield
    finally:
        leave_context(token)


@lru_cache(maxsize=8)
def _nested(backend: str, falls_back: bool) -> CallContext:
    return CallContext(backend, is_nested=True, falls_back=falls_back)


def call_nested(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call torch on behalf of an op, unseen by observers and by `enable()`."""
    context = current_context()
    token = enter_context(_nested(context.backend, context.falls_back))
    try:
        return function(*args, **kwargs)
    finally:
        leave_context(token)


def current_backend() -> str:
    return current_context().backend


def check_backend(name: str, origin: str = "TKERNELS_BACKEND") -> None:
    if name not in BACKENDS:
        raise ValueError(f"{origin} must be one of {', '.join(BACKENDS)}, not {name!r}")


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run the block on `"auto"` (kernels or torch), `"triton"` (always the kernels) or `"torch"` (never)."""
    check_backend(name, "the backend")
    with context_with(backend=name, falls_back=False):
        yield
