"""Three ways to evaluate a comparison of sizes that may be symbolic.

Under a tracer a size may be a `SymInt`, and comparing it gives a `SymBool`. Most symbolic sizes have an example value.
Branching on one adds a *guard*, which limits the compiled code to the sizes that give the same answer. A size that
depends on a tensor's data has no example value, and cannot be branched on at all.

Dynamo reports the type of a `SymBool` as `bool`, so a plain bool is recognised by identity with True or False. torch's
symbolic helpers load sympy, so they are imported only once a size really is symbolic.
"""

from typing import Any

import torch


def holds(condition: Any) -> bool:
    """Whether a requirement is met. If only the data can tell, it is taken as met and asserted at run time."""
    if not decide(condition, default=True):
        return False
    is_symbolic = condition is not True and not isinstance(condition, torch.Tensor)
    if is_symbolic:
        torch._check(condition)
    return True


def decide(condition: Any, default: bool) -> bool:
    """Which way to take a branch. This may add a guard. If only the data can tell, it returns `default`."""
    if condition is True or condition is False:
        return condition
    if isinstance(condition, torch.Tensor):  # Under `torch.jit.trace`, sizes are tensors.
        return bool(condition)

    from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

    return guard_or_true(condition) if default else guard_or_false(condition)


def is_certain(condition: Any) -> bool:
    """Whether the condition is true for every value that its sizes may take.

    Use this to test a limit. It never adds a guard, which would narrow the range of a dynamic size.
    """
    if condition is True or condition is False:
        return condition
    if isinstance(condition, torch.Tensor):
        return bool(condition)

    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
