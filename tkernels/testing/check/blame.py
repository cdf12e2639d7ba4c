"""Decides what an error during a check means.

An error can mean that the op is wrong, that the op refuses its arguments, or that this machine cannot run the check.
Only the first is a failure. The functions here tell them apart by the error's type and by where it was raised.
"""

import inspect
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tkernels.testing.memory import SimulationError

# Signs, in a function's source, that it needs a real GPU.
_ASKS_FOR_GPU = re.compile(r"cuda|driver\.active|n_regs")
# Triton's errors for a config that suits other GPUs or other sizes. A space may hold these: the tuner drops them.
_UNSUITABLE_CONFIG_ERRORS = ("OutOfResources", "CompileTimeAssertionFailure")


class WrongError(AssertionError):
    """The check has concluded that the op is wrong."""


def is_finding(error: Exception) -> bool:
    """Whether the test tools have just found a fault. An `assert` in the op's own code is a refusal, not a fault."""
    if isinstance(error, WrongError) or not isinstance(error, AssertionError):
        return False
    return isinstance(error, SimulationError) or "/tkernels/testing/" in _frames(error)[-1].filename


def is_beyond_this_machine(error: Exception) -> bool:
    """Whether an error comes from a missing feature, from too little memory, or from the op's need for a real GPU."""
    if isinstance(error, (NotImplementedError, MemoryError, torch.OutOfMemoryError)):
        return True
    if torch.cuda.is_available():
        return False

    innermost_frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    if innermost_frame.f_globals.get("__name__", "").startswith(("tkernels.", "triton.")):
        return False
    if passed_through(error, "/torch/cuda/"):
        return True
    try:
        source = inspect.getsource(innermost_frame.f_code)
    except OSError:
        return False
    return bool(_ASKS_FOR_GPU.search(source))


@contextmanager
def errors_are_findings() -> Iterator[None]:
    """Turn an error into a finding. Use it where the op has already accepted the arguments, and so cannot refuse."""
    try:
        yield
    except Exception as error:
        if is_beyond_this_machine(error) or type(error).__name__ in _UNSUITABLE_CONFIG_ERRORS:
            raise
        raise AssertionError(describe_for_report(error)) from error


def passed_through(error: BaseException, path: str) -> bool:
    """Whether the traceback has a frame in a file whose path contains `path`."""
    return any(path in frame.filename for frame in _frames(error))


def root_cause(error: BaseException) -> BaseException:
    """Triton wraps the cause of an error in one more error for each function on the way to it. This unwraps it."""
    while error.__cause__ is not None and type(error).__module__.startswith("triton."):
        error = error.__cause__
    return error


def describe_for_report(error: BaseException) -> str:
    """Describe an error in one line, for the report."""
    error = root_cause(error)
    message = getattr(error, "error_message", None) or str(error)
    lines = message.strip().splitlines()
    # An error with no message, such as that of a bare `assert`, is described by its line of source.
    line = lines[0] if lines else _frames(error)[-1].line or ""
    if isinstance(error, (AssertionError, NotImplementedError)) and line:
        return line.removeprefix("cannot be checked here: ")
    return f"{type(error).__name__}: {line}"


def _frames(error: BaseException) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)
