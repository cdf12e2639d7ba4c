"""Checks that a call gives the right result, because the time of a wrong result means nothing.

A direct call of an op is checked by the op's `Oracle`, as in `tkernels check` and in the tuner. Any other call, such
as a public function or several ops in a row, has no declared reference. It is checked by a `RivalCheck`.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry
from tkernels.core.context import context_with
from tkernels.core.devices import Device
from tkernels.perf.measuring.contenders import OUR_VARIANTS, Contender, ToComparable, unconverted
from tkernels.perf.workloads.cases import Case
from tkernels.testing.check.oracle import Oracle
from tkernels.testing.check.running import poisoned_outputs
from tkernels.testing.comparing import assert_same

# The second call with a signature records a replay. The third runs that replay, as every timed call will.
_CHECKED_CALLS = ("result", "second result", "third result")


class RivalCheck:
    """Calls a rival once, and then compares results with the rival's. By default every bit must agree."""

    def __init__(self, rival: Callable[[], Any], *, atol: float = 0.0, rtol: float = 0.0) -> None:
        self._expected = rival()
        self._atol = atol
        self._rtol = rtol

    def assert_right(self, result: Any, name: str = "the result", to_comparable: ToComparable = unconverted) -> None:
        """Raise AssertionError unless `result` agrees. `name` is what the message calls it."""
        actual, expected = to_comparable(result, self._expected)
        assert_same(actual, expected, name=name, atol=self._atol, rtol=self._rtol)


def check_case(case: Case, contenders: Mapping[str, Contender], gpu: Device | None) -> None:
    """Raise AssertionError if a contender's result for the case is wrong."""
    op = registry[case.op]
    # A function that only writes in place gives no result to compare. It has the op's arguments, as the oracle needs.
    is_in_place = op.is_built_in and op.mutated and not any(function.checked_as for function in op.functions)
    if case.function == op.apply or is_in_place:
        _check_with_oracle(op, case, [name for name in contenders if name in OUR_VARIANTS], gpu)
        if is_in_place:
            Oracle(op, case.args).check_call(case.baseline, context="torch's baseline")
        return

    check = RivalCheck(lambda: case.baseline(*case.args), atol=op.tolerance, rtol=op.tolerance)
    for name, contender in contenders.items():
        calls = _CHECKED_CALLS if name in OUR_VARIANTS else _CHECKED_CALLS[:1]
        for call in calls:
            with _poisoning(gpu):
                check.assert_right(contender.call(), f"the {call} of {name}", contender.to_comparable)


def _check_with_oracle(op: Op, case: Case, variants: list[str], gpu: Device | None) -> None:
    oracle = Oracle(op, case.args)
    for name in variants:
        for _ in _CHECKED_CALLS:
            oracle.check_call(partial(_call_as_variant, op, name, gpu))


def _call_as_variant(op: Op, variant: str, gpu: Device | None, *args: Any) -> Any:
    with context_with(**OUR_VARIANTS[variant]), _poisoning(gpu):
        return op.apply(*args)


def _poisoning(gpu: Device | None) -> AbstractContextManager[object]:
    """Fill new outputs with a marker, so that an element that a kernel skips cannot hold an earlier right answer."""
    return nullcontext() if gpu is None else poisoned_outputs(gpu)
