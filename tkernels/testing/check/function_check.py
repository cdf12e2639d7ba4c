"""Every way in which users can call an op, against the op's reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

# The dialects declare their functions on the built-in ops.
from tkernels import onnx, paddle, popart  # noqa: F401
from tkernels.bridge.explain import explain
from tkernels.bridge.op import Op
from tkernels.bridge.public import PublicFunction
from tkernels.testing.check.gradient_check import GradientCheck
from tkernels.testing.check.oracle import Oracle
from tkernels.testing.comparing import copy_of


@dataclass
class Way:
    """A public function or its entry in `torch.ops`, called with the op's arguments."""

    op: Op
    function: PublicFunction
    callee: Callable[..., Any]

    def __str__(self) -> str:
        if self.callee is self.function.entry:
            return f"torch.ops.{self.callee}".removesuffix(".default")
        return (
            f"aten::{min(self.function.aten)}"
            if self.is_override
            else f"{self.callee.__module__}.{self.callee.__name__}"
        )

    @property
    def is_override(self) -> bool:
        """If so, it is called for the kernels alone, and the gradient is torch's."""
        return self.callee in self.function.aten.values()

    def __call__(self, *args: Any) -> Any:
        if self.function.checked_as is not None:
            return self.function.checked_as(self.callee, *args)
        positional, named = self.op.parameters.split(args)
        return self.callee(*positional, **named)

    def compare(self, oracle: Oracle, gradient: GradientCheck | None) -> None:
        scratch = copy_of(oracle.args)
        result = self(*scratch)
        if result is None and self.function.checked_as is not None:  # It has judged the function itself.
            return
        oracle.assert_right(result, scratch)
        if gradient is not None and not self.is_override and (left_out := gradient.run(self)) and self.op.is_built_in:
            raise AssertionError(f"it gives no gradient of {left_out[0]}")

    def route(self, args: Sequence[Any]) -> str:
        return explain(self, *copy_of(args)).route


def ways_to_call(op: Op) -> Iterator[Way]:
    for function in op.functions:
        yield Way(op, function, function.call)
        # A user's entry follows annotations, which need not fit the example. It adds no code to the op.
        if function.entry is not None and op.is_built_in:
            yield Way(op, function, function.entry)
