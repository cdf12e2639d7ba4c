"""What a call of an op must give, and what it must leave alone. `check` and the tuner both ask here."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from tkernels.bridge.op import Op
from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.inference import listed
from tkernels.core.private.torch_internals import TorchDispatchMode
from tkernels.testing.comparing import assert_same, copy_of

# A kernel that adds in another order may be this many times further from the exact result than the reference is.
_ERROR_RATIO = 4


def in_float64(args: Sequence[Any]) -> tuple[Any, ...]:
    return map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor.clone(), args)


class _WithoutFloat32(TorchDispatchMode):
    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **(kwargs | {"dtype": torch.float64} if kwargs.get("dtype") == torch.float32 else kwargs))
        is_by_default = isinstance(result, torch.Tensor) and result.dtype == torch.float32 and not tensors_in(args)
        return result.double() if is_by_default else result


def call_in_float64(reference: Callable[..., Any], *args: Any) -> Any:
    """A reference that asks for float32, as in `x.float().sum()`, means high precision, and here it gets float64."""
    with _WithoutFloat32():  # type: ignore[no-untyped-call]
        return reference(*args)


def assert_as_exact(
    actual: torch.Tensor, expected: torch.Tensor, exact: torch.Tensor, name: str, atol: float, rtol: float
) -> None:
    """Raise unless `actual` is about as near to a result in float64 as `expected` is."""
    own_error = (expected.double() - exact).nan_to_num(0, 0, 0).abs().max().item()
    assert_same(actual, exact.to(expected.dtype), name=name, atol=atol + _ERROR_RATIO * own_error, rtol=rtol)


class Oracle:
    """The reference's answer for `args`. Give those to no kernel, but run each on a copy."""

    def __init__(self, op: Op, args: Sequence[Any]) -> None:
        self.op, self.args = op, args
        self.expected = {} if op.verify is not None else self._from(op.reference, copy_of(args))

    def _argument_tensors(self, args: Sequence[Any], *, mutated: bool) -> Iterator[tuple[str, torch.Tensor]]:
        for at, (name, arg) in enumerate(zip(self.op.parameters.names_for(args), args, strict=True)):
            if (at in self.op.mutated) == mutated:
                for item, tensor in enumerate(tensors_in([arg])):
                    yield f"the argument {name}" + ("" if tensor is arg else f"[{item}]"), tensor

    def _written(self, result: Any, args: Sequence[Any]) -> dict[str, torch.Tensor]:
        outputs = {f"output {at}": output for at, output in enumerate(listed(result))}
        named = {"the result": result} if isinstance(result, torch.Tensor) else outputs
        return named | dict(self._argument_tensors(args, mutated=True))

    def _from(self, reference: Callable[..., Any], args: Sequence[Any]) -> dict[str, torch.Tensor]:
        with torch.no_grad():
            return self._written(reference(*args), args)

    @cached_property
    def _exact(self) -> dict[str, torch.Tensor]:
        try:
            return self._from(partial(call_in_float64, self.op.reference), in_float64(self.args))
        except Exception:  # The reference need not take float64.
            return {}

    def assert_right(self, result: Any, args_after: Sequence[Any]) -> None:
        """Raise AssertionError unless a call on a copy of the arguments did what the reference does, and no more."""
        before = dict(self._argument_tensors(self.args, mutated=False))
        for name, tensor in self._argument_tensors(args_after, mutated=False):
            assert_same(tensor, before[name], name=f"{name} is not in mutates=, but after the call it")
        if self.op.verify is not None:
            try:
                self.op.verify(result, *args_after)
            except Exception as error:
                raise AssertionError(f"verify= raised {type(error).__name__}: {error}") from error
            return
        written = self._written(result, args_after)
        if written.keys() != self.expected.keys():
            raise AssertionError(f"it gives {list(written)}, but the reference gives {list(self.expected)}")
        for name, actual in written.items():
            self._assert_close(name, actual)

    def _assert_close(self, name: str, actual: torch.Tensor) -> None:
        expected = self.expected[name]
        atol, rtol = self.op.tolerances_for(expected.dtype)
        try:
            assert_same(actual, expected, name=name, atol=atol, rtol=rtol)
        except AssertionError:
            # Where no tolerance is declared, the reference's own rounding must not count against the kernel.
            if (atol, rtol) == (self.op.atol, self.op.rtol) or expected.is_complex() or name not in self._exact:
                raise
            assert_as_exact(actual, expected, self._exact[name], name, atol, rtol)

    def lenient_towards(self) -> list[str]:
        """The results for which the declared `atol` would let zeros pass."""
        return [
            name
            for name, tensor in self.expected.items()
            if tensor.is_floating_point() and tensor.numel() and 0 < tensor.float().abs().max() <= self.op.atol
        ]
