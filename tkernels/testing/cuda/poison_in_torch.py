"""Keeps unwritten memory recognisable where it passes through torch's own ops, and not through a kernel."""

import torch

from tkernels.core.dtypes import as_signed
from tkernels.core.measuring.agreement import poison
from tkernels.testing.cuda.watching import TorchCall

# A larger tensor takes memory only for the pages that are written, which must stay so.
_LARGEST_BYTES = 2**26


def keep_poison(call: TorchCall) -> None:
    for tensor in call.allocated:
        if tensor.dtype == torch.bool and tensor.nbytes < _LARGEST_BYTES:
            _mix_in_false(tensor)

    # A cast or a negation turns poison into another NaN, which the executor would take for the program's own.
    for tensor in filter(_can_hold_poison, call.written):
        is_nan = tensor.isnan()
        if is_nan.any() and any(map(_holds_poison, filter(_can_hold_poison, call.read))):
            as_signed(tensor.data).masked_fill_(is_nan, _poison_bits(tensor.dtype))


def _mix_in_false(tensor: torch.Tensor) -> None:
    """All of poison reads as True, which would pass a test of `all()`. So every second group of four is cleared."""
    flat = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    for place in range(4, 8):
        flat[place::8] = 0


def _can_hold_poison(tensor: torch.Tensor) -> bool:
    is_wide_float = tensor.is_floating_point() and tensor.itemsize > 1
    return is_wide_float and tensor.nbytes < _LARGEST_BYTES and not tensor.is_neg()


def _holds_poison(tensor: torch.Tensor) -> bool:
    return bool((as_signed(tensor.detach()) == _poison_bits(tensor.dtype)).any())


def _poison_bits(dtype: torch.dtype) -> int:
    return int(as_signed(poison(torch.empty(1, dtype=dtype, device="cpu"))))
