"""An op's gradient against the one that autograd finds for its reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from tkernels.bridge.op import Op
from tkernels.core.arguments import tensors_in
from tkernels.core.inference import listed
from tkernels.testing.check.oracle import assert_as_exact, call_in_float64, in_float64
from tkernels.testing.comparing import assert_same, copy_of

# A gradient is a sum in an order of its own, so even an op that is exact gets these, as shares of a typical element.
_LEAST_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 3e-5, torch.float64: 1e-10}

Gradients = list[torch.Tensor | None]


@dataclass
class GradientCheck:
    """Of the tensors that require a gradient in `args`, or if none does, of all the floats."""

    op: Op
    args: Sequence[Any]
    seed: int

    @cached_property
    def _is_chosen(self) -> bool:
        return any(tensor.requires_grad for tensor in tensors_in(self.args))

    @cached_property
    def names(self) -> dict[int, str]:
        """Of the tensors to differentiate by, under their places among all the tensors."""
        named = zip(self.op.parameters.names_for(self.args), self.args, strict=True)
        tensors = list(enumerate((name, tensor) for name, arg in named for tensor in tensors_in([arg])))
        if self._is_chosen:
            return {at: name for at, (name, tensor) in tensors if tensor.requires_grad}
        # What is written beside a result is taken for a buffer, as batch norm's running mean is.
        buffers = {id(each) for each in self.op.written_by(self.args)} if listed(self.op.meta(*self.args)) else set()
        return {at: name for at, (name, each) in tensors if each.dtype in _LEAST_TOLERANCES and id(each) not in buffers}

    def _gradients(self, function: Callable[..., Any], args: Sequence[Any]) -> Gradients:
        leaves = [tensors_in(args)[at].requires_grad_() for at in self.names]
        generator = torch.Generator().manual_seed(self.seed)
        with torch.enable_grad():
            # autograd lets nothing write a leaf.
            args = self.op.with_written_copied(args)
            outputs = [*listed(function(*args)), *self.op.written_by(args)]
            # bfloat16 values, so that they are the same in every dtype.
            weights = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in outputs]
            pairs = [pair for pair in zip(outputs, weights, strict=True) if pair[0].requires_grad]
            if not pairs:
                return [None] * len(leaves)
            found = torch.autograd.grad(
                [out for out, _ in pairs], leaves, [weight for _, weight in pairs], allow_unused=True
            )
        return [None if each is None else each.to_dense() for each in found]

    @cached_property
    def expected(self) -> Gradients:
        return self._gradients(self.op.reference, copy_of(self.args))

    def run(self, function: Callable[..., Any] | None = None) -> list[str]:
        """Raise AssertionError for a wrong gradient. Return the arguments for which the op gives none."""
        left_out = []
        gradients = self._gradients(function or self.op.apply, copy_of(self.args))
        found = zip(self.names.values(), gradients, self.expected, strict=True)
        for at, (name, actual, expected) in enumerate(found):
            if actual is not None:
                self._compare(at, name, actual, torch.zeros_like(actual) if expected is None else expected)
            elif expected is not None and self._is_chosen:
                raise AssertionError(f"{name} requires a gradient, and the backward gives none")
            elif expected is not None:
                left_out.append(name)
        return left_out

    def _compare(self, at: int, name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        rtol = max(self.op.rtol, _LEAST_TOLERANCES.get(expected.dtype, 0.0))
        # `op.atol` suits the size of the results, which is not that of the gradients.
        atol = max(rtol, self.op.atol) * expected.abs().double().nan_to_num(0, 0, 0).square().mean().sqrt().item()
        name = f"the gradient of {name}"
        try:
            assert_same(actual, expected, name=name, atol=atol or self.op.atol, rtol=rtol)
        except AssertionError as difference:
            try:
                reference = partial(call_in_float64, self.op.reference)
                exact = self._gradients(reference, in_float64(copy_of(self.args)))[at]
            except Exception:  # The reference need not take float64.
                exact = None
            if exact is None or exact.is_complex():
                raise difference from None
            assert_as_exact(actual, expected, exact, name, atol, rtol)
