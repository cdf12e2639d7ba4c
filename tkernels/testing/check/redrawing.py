"""Makes an example's arguments again, at other sizes or from other random numbers.

The change is made where the example draws its tensors, and not to the finished arguments. So whatever the example does
next still holds: its probabilities add up to one, its values are sorted, and its indices are in range.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tkernels.core.arguments import tensors_in
from tkernels.core.private.torch_internals import TorchDispatchMode
from tkernels.testing.check import variants

# Makes the arguments of a call from a seed.
ArgumentMaker = Callable[[int], Sequence[Any]]

_aten = torch.ops.aten
# Their lists of ints are not sizes.
_NOT_RESIZED = (_aten.as_strided, _aten.permute, _aten.empty_strided)


def resized(make_arguments: ArgumentMaker, lengths: Mapping[int, int], *, may_make_whole: bool = True) -> ArgumentMaker:
    """A maker of the same arguments, in which each size among `lengths` is replaced by the shorter one that it maps to.

    What cannot be drawn at the new size is made whole and then cut, unless `may_make_whole` is False.
    """

    def make_resized(seed: int) -> Sequence[Any]:
        try:
            with _Resizing(lengths):
                args = make_arguments(seed)
        except Exception:  # The example may compute one size from another.
            if not may_make_whole:
                raise
            args = make_arguments(seed)
        return variants.with_lengths(args, lengths)

    return make_resized


def one_sided(make_arguments: ArgumentMaker, sign: int) -> ArgumentMaker:
    """A maker of the same arguments, in which all random numbers that were drawn around zero have the given sign.

    A padding lane holds zero. It changes a mean, a variance or a maximum only if the real values lie away from zero.
    """

    def make_one_sided(seed: int) -> Sequence[Any]:
        with _OneSided(sign, shifts_rand=False):
            args = make_arguments(seed)
        if not count_two_sided(args):
            return args
        # Numbers from `rand` often make masks or shares. They are moved only if that helps, as in `rand() * 2 - 1`.
        with _OneSided(sign, shifts_rand=True):
            shifted = make_arguments(seed)
        return shifted if count_two_sided(shifted) < count_two_sided(args) else args

    return make_one_sided


def count_two_sided(args: Sequence[Any]) -> int:
    """How many float tensors hold both negative and positive values."""
    floats = [tensor.float() for tensor in tensors_in(args) if tensor.is_floating_point()]
    return sum(bool((tensor < 0).any() and (tensor > 0).any()) for tensor in floats)


class _Resizing(TorchDispatchMode):
    def __init__(self, lengths: Mapping[int, int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._lengths = lengths

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _NOT_RESIZED:
            return func(*args, **kwargs or {})

        # A factory's first ints are sizes or bounds, as in `randperm(n)` and `randint(low, high)`. A third is a step.
        sized_ints = 0 if tensors_in(args) else 2
        new_args = [
            variants.with_ints_replaced(arg, self._lengths) if position < sized_ints or type(arg) is not int else arg
            for position, arg in enumerate(args)
        ]
        return func(*new_args, **kwargs or {})


class _OneSided(TorchDispatchMode):
    def __init__(self, sign: int, *, shifts_rand: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sign = sign
        self._shifts_rand = shifts_rand

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        op = func.overloadpacket

        # Each new value is one that the same call could have drawn, and none is near zero. Extreme values stay as rare
        # as they were, so that a maximum does not become a tie.
        if (deviation := _deviation_around_zero(op, args)) and result.is_floating_point():
            result.div_(3 * deviation).exp_().mul_(self._sign * deviation)
        elif op in (_aten.uniform_, _aten.rand, _aten.rand_like):
            low, high = _with_defaults(args[1:] if op is _aten.uniform_ else (), (0, 1))
            if low == -high or self._shifts_rand:  # Squeeze the numbers into one half of their range.
                middle, reach = (low + high) / 2, (high - low) / 2
                result.sub_(middle).mul_(0.375).add_(0.6 * reach).mul_(self._sign).add_(middle)
        return result


def _deviation_around_zero(op: Any, args: Sequence[Any]) -> float | None:
    """The standard deviation, if a torch op draws from one normal distribution whose mean is zero."""
    if op in (_aten.randn, _aten.randn_like):
        return 1.0
    if op not in (_aten.normal, _aten.normal_):
        return None
    mean, deviation = _with_defaults(args[1:] if op is _aten.normal_ else args[:2], (0, 1))
    return None if tensors_in([mean, deviation]) or mean != 0 else float(deviation)


def _with_defaults(args: Sequence[Any], defaults: Sequence[Any]) -> tuple[Any, ...]:
    """torch leaves out the trailing arguments that equal their defaults."""
    return (*args, *defaults[len(args) :])
