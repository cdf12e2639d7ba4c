"""Tells a library's calls from those of torch and tkernels, which would go on to use a GPU that they were told of."""

import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

from tkernels.testing.private import cuda_internals


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    """Whether a frame belongs to any code outside torch and tkernels, or to torch's helpers for test suites."""
    return _package_of(frame) not in ("torch", "tkernels") or cuda_internals.is_test_helper(frame)


def works_for_tkernels(frame: FrameType | None) -> bool:
    """Whether a frame is tkernels' own, or one of torch's that tkernels called. This package only passes calls on."""
    while frame is not None and (_package_of(frame) == "torch" or frame.f_globals.get("__package__") == __package__):
        frame = frame.f_back
    return frame is not None and _package_of(frame) == "tkernels"


def for_libraries(real: Callable[..., Any], made_up: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `made_up` for a library, and `real` for any other caller."""

    @wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        is_for_library = is_library(caller) or cuda_internals.is_folding_a_call(caller)
        return (made_up if is_for_library else real)(*args, **kwargs)

    return function


def returning(answer: object) -> Callable[..., Any]:
    """A function that takes any arguments, and returns `answer`."""
    return lambda *args, **kwargs: answer
