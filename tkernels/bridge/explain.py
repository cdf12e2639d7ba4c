"""Why a call takes the route that it takes."""

from collections.abc import Callable
from typing import Any

from tkernels.core.context import context_with
from tkernels.core.routing import Decided, Decision


def explain(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Decision:
    """The route and config that `op(*args, **kwargs)` would take, where they come from and why. Launches nothing."""
    try:
        with context_with(explains=True):
            op(*args, **kwargs)
    except Decided as decided:
        return decided.decision
    raise TypeError(f"op must be a function of tkernels, such as tkernels.cat, or one made by tkernels.op, not {op!r}")
