"""Calls that differ from an example in a flag, a `dim`, or the number of dimensions.

Nothing says what an argument means, so that is learnt from how the op's reference responds to it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import combinations
from typing import Any, NamedTuple

import torch

from tkernels.bridge.op import Op
from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.inference import listed
from tkernels.testing.check import variants
from tkernels.testing.check.gradient_check import GradientCheck
from tkernels.testing.check.redrawing import ArgumentMaker
from tkernels.testing.comparing import are_same, copy_of

# New values of some arguments, by their positions.
Changes = dict[int, int]
# What the reference returns and writes, or None if it or the shape rule refuses the call.
Results = list[torch.Tensor] | None


class OtherCall(NamedTuple):
    name: str
    make_arguments: ArgumentMaker
    # Along another dimension, sums have lengths that the op's tolerances were not chosen for.
    is_lenient: bool


def other_calls(op: Op, make_arguments: ArgumentMaker, seed: int) -> Iterator[OtherCall]:
    """Yield each other call that is valid for the op: with one or two flags turned over, or with another `dim`."""
    args = make_arguments(seed)
    names = op.parameters.names_for(args)
    flags = [position for position in range(len(args)) if _is_flag(op, args, position)]
    changes: list[Changes] = [
        {position: not args[position] for position in positions}
        for count in (1, 2)
        for positions in combinations(flags, count)
    ]
    changes += [{position: dim} for position in range(len(args)) for dim in _other_dims(op, args, position)]

    for change in changes:
        if _results(op, _changed(args, change)) is not None:
            name = " and ".join(f"{names[at]}={value} in place of {args[at]}" for at, value in change.items())
            is_lenient = any(at not in flags for at in change)
            yield OtherCall(name, partial(_make_changed, make_arguments, change), is_lenient)

    # A built-in op must serve all that its shape rule accepts. A user's op may be meant for one rank, and not say so.
    if op.is_built_in and _is_valid_maker(op, make_batched := partial(_make_batched, make_arguments), seed):
        yield OtherCall("one more dimension", make_batched, is_lenient=True)


def _make_changed(make_arguments: ArgumentMaker, changes: Changes, seed: int) -> Sequence[Any]:
    return _changed(make_arguments(seed), changes)


def _changed(args: Sequence[Any], changes: Changes) -> Sequence[Any]:
    return tuple(changes.get(position, arg) for position, arg in enumerate(args))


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


def _is_flag(op: Op, args: Sequence[Any], position: int) -> bool:
    """A bool that changes neither the results nor the gradients may be a promise, such as that the data is sorted."""
    if not isinstance(args[position], bool):
        return False
    turned_over = _changed(args, {position: not args[position]})
    own, other = _results(op, args), _results(op, turned_over)
    if other is None or not _agree(own, _results(op, args)):  # A random reference tells nothing.
        return False
    if not _agree(own, other):
        return True
    return op.is_differentiable and not are_same(_gradients(op, args), _gradients(op, turned_over))


def _other_dims(op: Op, args: Sequence[Any], position: int) -> list[int]:
    """If an argument is a `dim`, return it counted from the other end, and the other dimensions."""
    value = args[position]
    most_dims = max((tensor.ndim for tensor in tensors_in(args)), default=0)
    if type(value) is not int or abs(value) > most_dims + 1:
        return []

    @cache
    def results_with(dim: int) -> Results:
        return _results(op, _changed(args, {position: dim}))

    # As in `torch.stack`, a `dim` may count the dimensions of a result that has one more.
    for ndim in (most_dims, most_dims + 1):
        from_other_end = value - ndim if value >= 0 else value + ndim
        if not -ndim <= value < ndim or not _agree(results_with(value), results_with(from_other_end)):
            continue
        others = [dim for dim in range(ndim) if dim != value % ndim]
        # An int that the reference ignores has come this far too. A `dim` is refused out of range, or has an effect.
        if results_with(ndim) is None or not all(_agree(results_with(value), results_with(dim)) for dim in others):
            return [from_other_end, *others]
    return []


def _agree(results: Results, others: Results) -> bool:
    return results is not None and others is not None and are_same(results, others)


def _gradients(op: Op, args: Sequence[Any]) -> list[torch.Tensor]:
    with suppress(Exception):  # The reference need not be differentiable at these arguments.
        return [gradient for gradient in GradientCheck(op, args, seed=0).expected if gradient is not None]
    return []


def _results(op: Op, args: Sequence[Any]) -> Results:
    try:
        op.meta(*args)
        variants.try_indices_on_cpu(op.reference, args)
        copies = copy_of(args)
        with torch.no_grad():
            return [*listed(op.reference(*copies)), *op.written_by(copies)]
    except Exception:
        return None
