"""Decides what an error during a check means.

An error can mean that the op is wrong, that the op refuses its arguments, or that this machine cannot run the check.
Only the first is a failure. The functions here tell them apart by the error's type and by the call that raised it.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.memory import SimulationError

if HAS_TRITON:
    from tkernels.core.private import compile_internals


class FaultError(AssertionError):
    """A comparison has found a fault. An `Examiner` adds the circumstances, and raises `WrongError`."""


class WrongError(AssertionError):
    """The check has concluded that the op is wrong."""


class CannotCheckError(NotImplementedError):
    """The test tools cannot do this on this machine. A plain NotImplementedError may be the op's own refusal."""


def is_finding(error: Exception) -> bool:
    """Whether the test tools have just found a fault. An `assert` in the op's own code is a refusal, not a fault."""
    return isinstance(error, (FaultError, SimulationError))


def is_beyond_this_machine(error: Exception) -> bool:
    """Whether an error comes from a gap in the test tools, from too little memory, or from a use of a missing GPU."""
    if isinstance(error, (CannotCheckError, MemoryError, torch.OutOfMemoryError)):
        return True
    return _lacks_a_gpu(error)


def _lacks_a_gpu(error: BaseException) -> bool:
    """With no GPU, torch raises a plain AssertionError or RuntimeError from `torch.cuda` itself."""
    is_from_torch_cuda = any(frame.f_globals is vars(torch.cuda) for frame, _ in traceback.walk_tb(error.__traceback__))
    return is_from_torch_cuda and not torch.cuda.is_available()


def gives_no_verdict(error: Exception) -> bool:
    """Whether an error leaves a call unchecked, and not failed, even though the op had to accept that call."""
    return isinstance(error, NotImplementedError) or is_beyond_this_machine(error)


@contextmanager
def errors_are_findings() -> Iterator[None]:
    """Turn an error into a finding. Use it where the op has already accepted the arguments, and so cannot refuse."""
    try:
        yield
    except Exception as error:
        # A space may hold configs that suit other GPUs or other sizes: the tuner drops them.
        if gives_no_verdict(error) or isinstance(error, compile_internals.NOT_VIABLE):
            raise
        raise FaultError(describe_for_report(error)) from error


@contextmanager
def differences_are_findings(context: str | None = None) -> Iterator[None]:
    """Turn the AssertionError of a comparison into a finding, whose message begins with `context`."""
    try:
        yield
    except AssertionError as error:
        raise FaultError(str(error) if context is None else f"{context}, {error}") from error


def raised_during(function: Callable[..., Any], error: BaseException) -> bool:
    """Whether the error came out of a call of `function`."""
    return any(frame.f_code is function.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def root_cause(error: BaseException) -> BaseException:
    """Triton wraps the cause of an error in one more error for each function on the way to it. This unwraps it."""
    while error.__cause__ is not None and type(error).__module__.startswith("triton."):
        error = error.__cause__
    return error


def describe_for_report(error: BaseException) -> str:
    """Describe an error in one line, for the report."""
    error = root_cause(error)
    if _lacks_a_gpu(error):
        return "it asks torch for a GPU; use the device that an example is given, or that of the arguments"
    message = getattr(error, "error_message", None) or str(error)
    lines = message.strip().splitlines()
    # An error with no message, such as that of a bare `assert`, is described by its line of source.
    line = lines[0] if lines else traceback.extract_tb(error.__traceback__)[-1].line or ""
    if isinstance(error, (AssertionError, NotImplementedError)) and line:
        return line.removeprefix("cannot be checked here: ")
    return f"{type(error).__name__}: {line}"
