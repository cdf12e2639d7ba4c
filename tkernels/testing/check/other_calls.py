"""Calls that differ from an example in a flag, a `dim`, or the number of dimensions.

Nothing says what an argument means, so that is learnt from how the op's reference responds to it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from tkernels.bridge.op import Op
from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.inference import listed
from tkernels.testing.check import variants
from tkernels.testing.check.redrawing import ArgumentMaker
from tkernels.testing.comparing import are_same, copy_of


def other_calls(op: Op, make_arguments: ArgumentMaker, seed: int) -> Iterator[tuple[str, ArgumentMaker]]:
    """Yield a description and a maker of each other call that is valid for the op."""
    args = make_arguments(seed)
    for position, (name, arg) in enumerate(zip(op.parameters.names_for(args), args, strict=True)):
        for value in _other_values(op, args, position):
            yield f"{name}={value} in place of {arg}", partial(_make_with, make_arguments, position, value)

    # A built-in op must serve all that its shape rule accepts. A user's op may be meant for one rank, and not say so.
    if op.is_built_in and _is_valid_maker(op, make_batched := partial(_make_batched, make_arguments), seed):
        yield "one more dimension", make_batched


def _make_with(make_arguments: ArgumentMaker, position: int, value: object, seed: int) -> Sequence[Any]:
    return _with(make_arguments(seed), position, value)


def _with(args: Sequence[Any], position: int, value: object) -> Sequence[Any]:
    return (*args[:position], value, *args[position + 1 :])


def _make_batched(make_arguments: ArgumentMaker, seed: int) -> Sequence[Any]:
    """Stack two draws of each tensor that has the most dimensions."""
    args = make_arguments(seed)
    most_dims = max(tensor.ndim for tensor in tensors_in(args))
    second_draws = iter(tensors_in(make_arguments(seed + 1)))

    def batched(tensor: torch.Tensor) -> torch.Tensor:
        second = next(second_draws)
        return torch.stack([tensor, second]) if tensor.ndim == most_dims else tensor

    return map_tensors(batched, args)


def _is_valid_maker(op: Op, make_arguments: ArgumentMaker, seed: int) -> bool:
    try:
        args = make_arguments(seed)
    except RuntimeError:  # The two draws have different shapes.
        return False
    return _results(op, args) is not None


def _other_values(op: Op, args: Sequence[Any], position: int) -> list[bool] | list[int]:
    value = args[position]
    most_dims = max((tensor.ndim for tensor in tensors_in(args)), default=0)
    if not isinstance(value, int) or abs(value) > most_dims + 1:
        return []

    def results_with(other: int) -> list[torch.Tensor] | None:
        return _results(op, _with(args, position, other))

    own = results_with(value)

    def gives_own_results(other: int) -> bool:
        results = results_with(other)
        return own is not None and results is not None and are_same(results, own)

    if isinstance(value, bool):
        # A flag that leaves the results alone may be a promise about the data, such as that it is sorted.
        has_effect = gives_own_results(value) and not gives_own_results(not value)
        return [not value] if has_effect and results_with(not value) is not None else []

    # A `dim` means the same when it is counted from the end, and is refused out of range. As in `torch.stack`, it may
    # count the dimensions of a result that has one more.
    for ndim in (most_dims, most_dims + 1):
        from_other_end = value - ndim if value >= 0 else value + ndim
        if -ndim <= value < ndim and results_with(ndim) is None and gives_own_results(from_other_end):
            others = [dim for dim in range(ndim) if dim != value % ndim and results_with(dim) is not None]
            return [from_other_end, *others]
    return []


def _results(op: Op, args: Sequence[Any]) -> list[torch.Tensor] | None:
    """What the reference returns and writes, or None if it or the shape rule refuses the call."""
    try:
        op.meta(*args)
        variants.try_indices_on_cpu(op.reference, args)
        copies = copy_of(args)
        with torch.no_grad():
            return [*listed(op.reference(*copies)), *op.written_by(copies)]
    except Exception:
        return None
