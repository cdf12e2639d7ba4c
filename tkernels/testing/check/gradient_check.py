"""Compares an op's gradient with the one that autograd computes for its reference.

A backward pass must also leave alone what it is given, and take its incoming gradients in any layout.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from tkernels.bridge.op import Op
from tkernels.core.arguments import tensors_in
from tkernels.core.inference import listed
from tkernels.testing.check.blame import FaultError, differences_are_findings, is_finding
from tkernels.testing.check.oracle import assert_as_accurate, call_in_float64, gross_error, in_float64, root_mean_square
from tkernels.testing.check.variants import Layout
from tkernels.testing.comparing import assert_same, copy_of

# A backward pass adds its terms in an order of its own. So even an exact op gets at least these relative tolerances.
_LEAST_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 3e-5, torch.float64: 1e-10}

# One for each tensor in `GradientCheck.names`. None means that the tensor received no gradient.
Gradients = list[torch.Tensor | None]


@dataclass
class GradientCheck:
    """Checks the gradients of the tensors in `args` that require one. If none does, it checks those of all floats."""

    op: Op
    args: Sequence[Any]
    seed: int
    is_lenient: bool = False  # As for `Oracle`.
    is_broadcast: bool = False  # Whether each incoming gradient is one number with strides of 0, as after `y.sum()`.

    def run(
        self, function: Callable[..., Any] | None = None, *, layout: Layout = tuple, twice: bool = False
    ) -> list[str]:
        """Raise `FaultError` if a gradient of `function`, which is the op by default, is wrong.

        The incoming gradients are contiguous, unless `layout` rearranges them. With `twice`, a second backward pass
        through the same graph must be right too, or else raise.
        Return the names of the arguments that get a gradient from the reference but none from `function`.
        """
        passes = self._backward_passes(function or self.op.apply, copy_of(self.args), layout, is_watched=True)
        missing = self._compare_all(next(passes))
        if twice:
            try:
                second = next(passes)
            except Exception as error:
                if is_finding(error):
                    raise
                return missing
            with differences_are_findings("in a second backward pass, as with retain_graph=True"):
                self._compare_all(second)
        return missing

    def tensors_saved_by(self, function: Callable[..., Any]) -> list[torch.Tensor]:
        """What a call saves for its backward pass, in order."""
        args = copy_of(self.args)
        for position in self.names:
            tensors_in(args)[position].requires_grad_()
        saved: list[torch.Tensor] = []
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
            function(*args)
        return saved

    def _compare_all(self, gradients: Gradients) -> list[str]:
        missing = []
        for position, name in enumerate(self.names.values()):
            actual, expected = gradients[position], self.expected[position]
            if actual is not None:
                with differences_are_findings():
                    self._compare(position, name, actual, torch.zeros_like(actual) if expected is None else expected)
            elif expected is not None:
                if self._example_requires_grad:
                    raise FaultError(f"{name} requires a gradient, and the backward gives none")
                missing.append(name)
        return missing

    @cached_property
    def names(self) -> dict[int, str]:
        """The tensors to differentiate by. It maps each one's position among all the tensors to its parameter."""
        tensors = []
        for name, arg in zip(self.op.parameters.names_for(self.args), self.args, strict=True):
            tensors += [(name, tensor) for tensor in tensors_in([arg])]
        if self._example_requires_grad:
            return {position: name for position, (name, tensor) in enumerate(tensors) if tensor.requires_grad}

        # If an op has a result and also writes a tensor, that tensor is taken to be a buffer, like a running mean.
        has_result = bool(listed(self.op.meta(*self.args)))
        buffers = {id(tensor) for tensor in self.op.written_by(self.args)} if has_result else set()
        return {
            position: name
            for position, (name, tensor) in enumerate(tensors)
            if tensor.dtype in _LEAST_TOLERANCES and id(tensor) not in buffers
        }

    @cached_property
    def expected(self) -> Gradients:
        """The reference's gradients."""
        return next(self._backward_passes(self.op.reference, copy_of(self.args)))

    @cached_property
    def _usual_magnitudes(self) -> list[float]:
        """Those of the gradients for random incoming ones. A broadcast one may cancel to 0, as in a softmax."""
        usual = replace(self, is_broadcast=False) if self.is_broadcast else self
        return [0.0 if gradient is None else root_mean_square(gradient) for gradient in usual.expected]

    @cached_property
    def _example_requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in tensors_in(self.args))

    def _backward_passes(
        self, function: Callable[..., Any], args: Sequence[Any], layout: Layout = tuple, *, is_watched: bool = False
    ) -> Iterator[Gradients]:
        """Call `function`, and then for each item propagate seeded random gradients back from all that it wrote.

        With `is_watched`, raise `FaultError` if the backward pass changes a tensor that it is given.
        """
        tensors = tensors_in(args)
        leaves = [tensors[position].requires_grad_() for position in self.names]
        generator = torch.Generator().manual_seed(self.seed)

        with torch.enable_grad():
            args = self.op.with_written_copied(args)  # autograd lets nothing write a leaf.
            outputs = []
            output_grads = []
            for output in [*listed(function(*args)), *self.op.written_by(args)]:
                # The values are rounded to bfloat16, so that they are the same in every dtype.
                output_grad = torch.randn(output.shape, generator=generator).bfloat16().to(output)
                if self.is_broadcast:
                    output_grad = output.new_ones(()).expand_as(output)
                if output.requires_grad:
                    outputs.append(output)
                    output_grads.append(output_grad)
        output_grads = list(layout(output_grads))

        while not outputs:
            yield [None] * len(leaves)
        while True:
            watched = self._given_to_backward(args, outputs, output_grads) if is_watched else []
            with torch.enable_grad(), _left_unchanged(watched):
                gradients = torch.autograd.grad(outputs, leaves, output_grads, allow_unused=True, retain_graph=True)
            yield [None if gradient is None else gradient.to_dense() for gradient in gradients]

    def _given_to_backward(
        self, args: Sequence[Any], outputs: Sequence[torch.Tensor], output_grads: Sequence[torch.Tensor]
    ) -> list[tuple[str, torch.Tensor]]:
        """The tensors that a backward pass may share with the rest of a model, each with its name for a message."""
        given = [("its incoming gradient", output_grad) for output_grad in output_grads]
        for name, arg in zip(self.op.parameters.names_for(args), args, strict=True):
            given += [(f"the argument {name}", tensor) for tensor in tensors_in([arg])]
        return given + [("the result", output) for output in outputs]

    def _compare(self, position: int, name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        rtol = max(self.op.rtol, _LEAST_TOLERANCES.get(expected.dtype, 0.0))
        if self.is_lenient:
            rtol = max(rtol, gross_error(expected.dtype))
        # `op.atol` suits the magnitude of the results. A gradient has its own, so the tolerance is scaled to it.
        atol = max(rtol, self.op.atol) * max(root_mean_square(expected), self._usual_magnitudes[position])
        name = f"the gradient of {name}"
        try:
            assert_same(actual, expected, name=name, atol=atol or self.op.atol, rtol=rtol)
        except AssertionError as difference:
            # The difference may be the reference's own rounding error.
            exact = self._gradient_in_float64(position)
            if exact is None or exact.is_complex():
                raise difference from None
            assert_as_accurate(actual, expected, exact, name=name, atol=atol, rtol=rtol)

    def _gradient_in_float64(self, position: int) -> torch.Tensor | None:
        reference = partial(call_in_float64, self.op.reference)
        try:
            return next(self._backward_passes(reference, in_float64(copy_of(self.args))))[position]
        except Exception:  # The reference need not take float64.
            return None


@contextmanager
def _left_unchanged(tensors: Sequence[tuple[str, torch.Tensor]]) -> Iterator[None]:
    """Raise `FaultError` if the block changes a tensor. It compares bits, since autograd sees no kernel's writes."""
    copies = [tensor.detach().clone() for _, tensor in tensors]
    yield
    with differences_are_findings():
        for (name, tensor), before in zip(tensors, copies, strict=True):
            assert_same(tensor, before, name=f"the backward overwrites {name}, which other ops may still read: it")
