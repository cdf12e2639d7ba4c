"""Offsets on the torch route: their checks, and the bag that each place of an index lies in."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.core.private import torch_internals
from tkernels.core.private.torch_internals import is_traced


def check_on_host(offsets: Tensor, count: int, name: str = "offsets", error: type[Exception] = ValueError) -> slice:
    """Raise unless plain CPU offsets rise within `[0, count]`. Returns the places of the index that lie in a bag."""
    # `offsets.numpy()` would forbid the caller ever to resize it. A copy of a few costs less than DLPack.
    values: Any = offsets.clone().numpy() if offsets.numel() < 2**12 else np.from_dlpack(offsets.resolve_neg())
    first, last = values.item(0), values.item(-1)
    if first >= 0 and last <= count and not (values[1:] < values[:-1]).any():
        return slice(first, last)
    if values[at := values.argmin()] < 0:
        raise error(f"{name} must not be negative, but {name}[{at}] is {values[at]}")
    if values[at := values.argmax()] > count:
        raise error(f"{name} overrun the index: {name}[{at}] is {values[at]}, but there are {count} indices")
    at = (values[1:] < values[:-1]).argmax()
    raise error(f"{name} must not fall, but {name}[{at}] is {values[at]} and the next is {values[at + 1]}")


def check(offsets: Tensor, count: int, name: str = "offsets", error: type[Exception] = ValueError) -> slice | None:
    """`check_on_host` where the values are at hand. Elsewhere it asserts on the device, and returns None."""
    if not torch.compiler.is_dynamo_compiling():
        if type(offsets) is Tensor and offsets.is_cpu and offsets.numel() and not is_traced():
            return check_on_host(offsets, count, name, error)
        if torch_internals.is_exporting_for_another_runtime():  # Its graph could not hold an assert.
            return None
    faults = {
        "must not be negative": offsets < 0,
        "overrun the index": offsets > count,
        "must not fall": offsets[1:] < offsets[:-1],
    }
    for cause, is_wrong in faults.items():
        if not torch.compiler.is_dynamo_compiling():  # `vmap` has no rule for an assert, so it gets the whole batch.
            is_wrong = torch.func.debug_unwrap(is_wrong)
        torch_internals.assert_on_device(~is_wrong.any(), f"offsets {cause}")
    return None


def is_for_another_runtime() -> bool:
    return not torch.compiler.is_dynamo_compiling() and torch_internals.is_exporting_for_another_runtime()


def bag_of_each(offsets: Tensor, count: int) -> Tensor:
    """For each place of an index, its bag: -1 before the first offset, and the number of bags from the last on."""
    if is_for_another_runtime():  # ONNX has no search, so count the offsets up to each place.
        at = offsets.long()
        return at.new_zeros(count + 1).scatter_add(0, at, torch.ones_like(at)).cumsum(0)[:-1] - 1
    places = torch.arange(count, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), places, right=True) - 1


def in_a_bag(bag: Tensor, offsets: Tensor) -> Tensor:
    return (bag >= 0) & (bag < offsets.shape[0] - 1)
