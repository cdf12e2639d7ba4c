"""`Oracle`, the one place that runs a call on copies of its arguments and compares it with the op's reference.

`tkernels check`, the tuner and the benchmarks all use it, so they agree on what a right result is.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from tkernels.bridge.op import Op
from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.inference import listed
from tkernels.core.private.torch_internals import TorchDispatchMode
from tkernels.testing.check.blame import CannotCheckError, differences_are_findings
from tkernels.testing.comparing import assert_same, copy_of

# A kernel that adds in another order may be this many times further from the exact result than the reference is.
_ERROR_RATIO = 4
# A `verify` function may test statistics. It suits some arguments if it passes this many of the reference's results.
_REFERENCE_DRAWS = 200

# The tensors that a call returned or wrote in place, by the names that messages use for them.
NamedResults = dict[str, torch.Tensor]


class Oracle:
    """Knows what a call of `op` with `args` must return, what it must write, and what it must leave alone.

    `args` must stay unchanged, so never give them to a kernel. `check_call` makes copies.

    Args:
        is_derived: The arguments are not an example's own, so the op's `verify` function may not suit them.
        is_lenient: The op's tolerances were not chosen for these values. Only a gross error then counts.
    """

    def __init__(self, op: Op, args: Sequence[Any], *, is_derived: bool = False, is_lenient: bool = False) -> None:
        self.op = op
        self.is_derived = is_derived
        self.is_lenient = is_lenient
        self.args = args
        # An op that has a `verify` function is judged by that, and not by its reference.
        self.expected = {} if op.verify is not None else self._results_of(op.reference, copy_of(args))

    def check_call(self, function: Callable[..., Any], *, context: str | None = None, none_passes: bool = False) -> Any:
        """Call `function(*copies_of_args)` and return its result. Raise AssertionError if the call is wrong.

        Args:
            context: Begins the message of a failed comparison. An error of `function` itself is left as it is.
            none_passes: Compare nothing if `function` returns None.
        """
        copies = copy_of(self.args)
        result = function(*copies)
        if result is None and none_passes:
            return None
        with differences_are_findings(context):
            self.assert_right(result, copies)
        return result

    def assert_right(self, result: Any, args_after: Sequence[Any]) -> None:
        """Raise AssertionError unless a call did what the reference does, and no more.

        `args_after` are the copies of the arguments that the call was given, as it left them.
        """
        before = dict(self._argument_tensors(self.args, mutated=False))
        for name, tensor in self._argument_tensors(args_after, mutated=False):
            assert_same(tensor, before[name], name=f"{name} is not in mutates=, but after the call it")

        if self.op.verify is not None:
            self._assert_verified(self.op.verify, result, args_after)
            return

        results = self._named_results(result, args_after)
        if results.keys() != self.expected.keys():
            raise AssertionError(f"it gives {list(results)}, but the reference gives {list(self.expected)}")
        for name, actual in results.items():
            self._assert_close(name, actual)

    def results_within_atol_of_zero(self) -> list[str]:
        """The names of the results that are so small that the op's `atol` would let zeros pass for them."""
        return [
            name
            for name, tensor in self.expected.items()
            if tensor.is_floating_point() and tensor.numel() and 0 < tensor.float().abs().max() <= self.op.atol
        ]

    def _assert_verified(self, verify: Callable[..., object], result: Any, args_after: Sequence[Any]) -> None:
        try:
            verify(result, *args_after)
        except Exception as error:
            message = f"verify= raised {type(error).__name__}: {error}"
            if self.is_derived and not self._passes_the_reference(verify):
                raise CannotCheckError(f"{message}, but it rejects a result of the reference there too") from error
            raise AssertionError(message) from error

    def _passes_the_reference(self, verify: Callable[..., object]) -> bool:
        try:
            with torch.no_grad(), torch.random.fork_rng():
                for seed in range(_REFERENCE_DRAWS):
                    torch.manual_seed(seed)
                    args = copy_of(self.args)
                    verify(self.op.reference(*args), *args)
        except Exception:
            return False
        return True

    def _assert_close(self, name: str, actual: torch.Tensor) -> None:
        expected = self.expected[name]
        atol, rtol = self.op.tolerances_for(expected.dtype)
        is_declared_tolerance = (atol, rtol) == (self.op.atol, self.op.rtol) and not self.is_lenient
        if self.is_lenient and expected.is_floating_point():
            rtol = max(rtol, gross_error(expected.dtype))
            atol = max(atol, rtol * root_mean_square(expected))
        try:
            assert_same(actual, expected, name=name, atol=atol, rtol=rtol)
        except AssertionError:
            # Where the op declares no tolerance, the reference's own rounding must not count against the kernel.
            if is_declared_tolerance or expected.is_complex() or name not in self._results_in_float64:
                raise
            assert_as_accurate(actual, expected, self._results_in_float64[name], name=name, atol=atol, rtol=rtol)

    @cached_property
    def _results_in_float64(self) -> NamedResults:
        try:
            return self._results_of(partial(call_in_float64, self.op.reference), in_float64(self.args))
        except Exception:  # The reference need not take float64.
            return {}

    def _results_of(self, reference: Callable[..., Any], args: Sequence[Any]) -> NamedResults:
        with torch.no_grad():
            return self._named_results(reference(*args), args)

    def _named_results(self, result: Any, args: Sequence[Any]) -> NamedResults:
        if isinstance(result, torch.Tensor):
            returned = {"the result": result}
        else:
            returned = {f"output {position}": output for position, output in enumerate(listed(result))}
        return returned | dict(self._argument_tensors(args, mutated=True))

    def _argument_tensors(self, args: Sequence[Any], *, mutated: bool) -> Iterator[tuple[str, torch.Tensor]]:
        """The names and tensors of the arguments that the op writes in place, or of those that it does not."""
        names = self.op.parameters.names_for(args)
        for position, (name, arg) in enumerate(zip(names, args, strict=True)):
            if (position in self.op.mutated) != mutated:
                continue
            for index, tensor in enumerate(tensors_in([arg])):
                subscript = "" if tensor is arg else f"[{index}]"
                yield f"the argument {name}{subscript}", tensor


def gross_error(dtype: torch.dtype) -> float:
    """A relative error that rounding does not explain, even that of a product in TF32."""
    return max(1e-2, 4 * torch.finfo(dtype).eps)


def root_mean_square(tensor: torch.Tensor) -> float:
    """The typical magnitude of a tensor's elements. Those that are not finite count as zero."""
    magnitudes = tensor.abs().double() if tensor.is_complex() else tensor.double()
    return magnitudes.nan_to_num(0, 0, 0).square().mean().sqrt().item() if tensor.numel() else 0.0


# Running the reference in float64, to tell a kernel's error from the reference's own rounding


def assert_as_accurate(
    actual: torch.Tensor, expected: torch.Tensor, exact: torch.Tensor, *, name: str, atol: float, rtol: float
) -> None:
    """Raise AssertionError unless `actual` is about as near to `exact`, a result in float64, as `expected` is."""
    reference_error = (expected.double() - exact).nan_to_num(0, 0, 0).abs().max().item()
    assert_same(actual, exact.to(expected.dtype), name=name, atol=atol + _ERROR_RATIO * reference_error, rtol=rtol)


def in_float64(args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments with every float tensor converted to float64, and every other tensor copied."""
    return map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor.clone(), args)


def call_in_float64(reference: Callable[..., Any], *args: Any) -> Any:
    """Call a reference, and give it float64 wherever it asks for float32.

    A reference that asks for float32, as in `x.float().sum()`, does so for the sake of precision.
    """
    with _Float32AsFloat64():  # type: ignore[no-untyped-call]
        return reference(*args)


class _Float32AsFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") == torch.float32:
            kwargs = kwargs | {"dtype": torch.float64}
        result = func(*args, **kwargs)

        # A factory such as `torch.zeros` makes float32 by default.
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and not tensors_in(args):
            return result.double()
        return result
