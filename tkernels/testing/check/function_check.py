"""Lists every way in which users can call an op, and compares each with the op's reference."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

# Importing the dialects declares their functions on the built-in ops.
from tkernels import onnx, paddle, popart  # noqa: F401
from tkernels.bridge.explain import explain
from tkernels.bridge.op import Op
from tkernels.bridge.public import PublicFunction
from tkernels.testing.check.blame import FaultError
from tkernels.testing.check.gradient_check import GradientCheck
from tkernels.testing.check.oracle import Oracle
from tkernels.testing.comparing import are_same, copy_of


@dataclass
class WayToCall:
    """A public function of an op, or that function's entry in `torch.ops`. It is called with the op's arguments."""

    op: Op
    function: PublicFunction
    callee: Callable[..., Any]

    def __str__(self) -> str:
        if self.callee is self.function.entry:
            return f"torch.ops.{self.callee}".removesuffix(".default")
        if self.is_override:
            return f"aten::{min(self.function.aten)}"
        return f"{self.callee.__module__}.{self.callee.__name__}"

    @property
    def is_override(self) -> bool:
        """Whether `enable()` puts the callee in place of an aten op.

        Such a function is called only to reach the kernels, and torch supplies its gradient.
        """
        return self.callee in self.function.aten.values()

    @property
    def is_drop_in(self) -> bool:
        return self.function.like is not None and self.callee is self.function.call

    def __call__(self, *args: Any) -> Any:
        if self.function.checked_as is not None:
            return self.function.checked_as(self.callee, *args)
        positional, named = self.op.parameters.split(args)
        return self.callee(*positional, **named)

    def compare(self, oracle: Oracle, gradient: GradientCheck | None) -> None:
        """Raise AssertionError if the result is wrong, or if `gradient` is given and the gradient is wrong."""
        # A `checked_as` may judge the function itself, and it then returns None.
        may_judge_itself = self.function.checked_as is not None
        result = oracle.check_call(self, none_passes=may_judge_itself)
        has_judged_itself = may_judge_itself and result is None
        if has_judged_itself or gradient is None or self.is_override:
            return

        missing = gradient.run(self)
        if missing and self.op.is_built_in:
            raise FaultError(f"it gives no gradient of {missing[0]}")

    def compare_saved_tensors(self, gradient: GradientCheck) -> None:
        """A drop-in must save what torch's function saves, because a checkpoint may recompute the call with either."""
        assert self.function.like is not None
        ours = gradient.tensors_saved_by(self)
        torchs = gradient.tensors_saved_by(replace(self, callee=self.function.like))
        if not are_same(ours, torchs):
            shapes, torchs_shapes = ([list(tensor.shape) for tensor in saved] for saved in (ours, torchs))
            raise FaultError(
                f"it saves other tensors for the backward pass ({shapes}) than torch's function ({torchs_shapes}), "
                "which would break activation checkpointing"
            )

    def route(self, args: Sequence[Any]) -> str:
        """The route that a call takes, as `tkernels.explain` names it."""
        return explain(self, *copy_of(args)).route


def ways_to_call(op: Op) -> Iterator[WayToCall]:
    for function in op.functions:
        yield WayToCall(op, function, callee=function.call)
        # The entry of a user's op is skipped. It adds no code of its own, and its schema comes from annotations,
        # which need not fit the example.
        if function.entry is not None and op.is_built_in:
            yield WayToCall(op, function, callee=function.entry)


def overridden_ops(op: Op) -> Iterator[tuple[str, list[WayToCall]]]:
    """The name of each op of torch's whose calls `enable()` sends to this op, with those of its overloads."""
    for function in op.functions:
        by_name = defaultdict(list)
        for overload in function.aten:
            name, _, variant = overload.partition(".")
            callee = getattr(getattr(torch.ops.aten, name), variant or "default")
            by_name[name].append(WayToCall(op, function, callee))
        yield from by_name.items()


def compare_overloads(overloads: Sequence[WayToCall], oracle: Oracle) -> None:
    """One of them must take the op's arguments, and each that does must compute what the op does."""
    refusals = []
    for overload in overloads:
        try:
            overload.compare(oracle, gradient=None)
        except RuntimeError as error:
            refusals.append(error)
    if len(refusals) == len(overloads):
        raise refusals[0]
