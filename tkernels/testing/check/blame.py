"""What an error in a check means: the op is wrong, the op refuses its arguments, or this machine cannot tell."""

import inspect
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from tkernels.testing.memory import SimulationError

_ASKS_FOR_GPU = re.compile(r"cuda|driver\.active|n_regs")


class WrongError(AssertionError):
    """The op is wrong, as opposed to refusing a size."""


def _frames(error: BaseException) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)


def passed_through(error: BaseException, path: str) -> bool:
    return any(path in frame.filename for frame in _frames(error))


def one_line(error: BaseException) -> str:
    while error.__cause__ is not None and type(error).__module__.startswith("triton."):
        error = error.__cause__  # Triton wraps the cause in a listing of each function on the way to it.
    lines = (getattr(error, "error_message", None) or str(error)).strip().splitlines()
    lines = lines or [_frames(error)[-1].line or ""]  # A bare `assert`.
    if isinstance(error, (AssertionError, NotImplementedError)) and lines[0]:
        return lines[0].removeprefix("cannot be checked here: ")
    return f"{type(error).__name__}: {lines[0]}"


def is_beyond_this_machine(error: Exception) -> bool:
    """An instruction that nothing here can run, or the op's own code asking for a real GPU."""
    if isinstance(error, (NotImplementedError, MemoryError, torch.OutOfMemoryError)):
        return True
    *_, (last, _) = traceback.walk_tb(error.__traceback__)
    if torch.cuda.is_available() or last.f_globals.get("__name__", "").startswith(("tkernels.", "triton.")):
        return False
    if passed_through(error, "/torch/cuda/"):
        return True
    with suppress(OSError):
        return bool(_ASKS_FOR_GPU.search(inspect.getsource(last.f_code)))
    return False


def is_finding(error: Exception) -> bool:
    """Whether the tools found a fault. An `assert` in the op's own code is its way to refuse."""
    is_ours = isinstance(error, SimulationError) or "/tkernels/testing/" in _frames(error)[-1].filename
    return is_ours and isinstance(error, AssertionError) and not isinstance(error, WrongError)


@contextmanager
def as_failure() -> Iterator[None]:
    """The op has taken these arguments once, so an error is no refusal of them."""
    try:
        yield
    except Exception as error:
        # A space may hold configs that suit other GPUs or other sizes, and the tuner drops those.
        if is_beyond_this_machine(error) or type(error).__name__ in ("OutOfResources", "CompileTimeAssertionFailure"):
            raise
        raise AssertionError(one_line(error)) from error
