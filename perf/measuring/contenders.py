"""The calls that are timed against one another in a row: our own variants, torch, and other libraries."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tkernels.core.context import context_with
from tkernels.perf.results import AUTO, DEFAULT, TUNED
from tkernels.perf.workloads.cases import Case

# The call context in which each of our variants runs.
OUR_VARIANTS: dict[str, dict[str, Any]] = {
    AUTO: {"backend": "auto"},
    DEFAULT: {"backend": "triton", "choose_config": lambda op, key: op.default_for(key)},
    TUNED: {"backend": "triton"},
}

# Takes a contender's result and the expected one, and returns both as tensors that should be equal.
ToComparable = Callable[[Any, Any], tuple[Any, Any]]


def unconverted(result: Any, expected: Any) -> tuple[Any, Any]:
    return result, expected


@dataclass(frozen=True)
class Contender:
    """One call to time. Its arguments are converted beforehand and its result afterwards, so neither is timed."""

    call: Callable[[], Any]
    to_comparable: ToComparable = unconverted


def our_variant(case: Case, name: str) -> Contender:
    """Return our call for the case. Its context is made once, here, so that choosing the backend is not timed."""
    with context_with(**OUR_VARIANTS[name]):
        context = contextvars.copy_context()
    return Contender(partial(context.run, case.function, *case.args))
