"""Finds the live tensors that a kernel reaches through a table of addresses, as a grouped matrix product does.

Being alive is not enough, or an overrun into a neighbour would pass. The kernel must have been given the address.
"""

import gc
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import torch

from tkernels.testing.memory import Addresses, Region

# A table is a tensor of 64-bit integers, or of the bytes of structs.
_TABLE_TYPES = (torch.int64, torch.uint64, torch.uint8, torch.int8)
# A larger tensor is taken for data. Reading it would touch all the pages of one that was meant to stay untouched.
_MAX_TABLE_BYTES = 2**26


class AddressTables:
    """The addresses that one launch was given: those in its tensors, and those among its integer arguments."""

    def __init__(self, tensors: Iterable[torch.Tensor], integers: Iterable[int]) -> None:
        self._tensors = list(tensors)
        self._integers = [integer for integer in integers if 0 < integer < 2**63]

    def follow(self) -> list[torch.Tensor]:
        """The further tensors that the addresses point to. These may be tables too, which the next call follows.

        An address stands for the tensors that start at it. If none does, it stands for those that it lies in.
        """
        addresses = np.unique(np.concatenate([np.array(self._integers, np.int64), *map(_words, self._tensors)]))
        if not addresses.size:
            return []
        starts = np.array([region.start for _, region in self._live], np.int64)
        is_named = np.isin(starts, addresses)
        inner = np.setdiff1d(addresses, starts)

        known = set(map(id, self._tensors))
        found = []
        for (tensor, region), named in zip(self._live, is_named, strict=True):
            first, last = np.searchsorted(inner, (region.start, region.end))
            if id(tensor) not in known and (named or region.holds(inner[first:last]).any()):
                found.append(tensor)
        self._tensors += found
        return found

    @cached_property
    def _live(self) -> list[tuple[torch.Tensor, Region]]:
        return list(_live_tensors())


def _words(tensor: torch.Tensor) -> Addresses:
    """The aligned 64-bit words of a tensor that may be a table."""
    if tensor.dtype not in _TABLE_TYPES or not 8 <= tensor.nbytes <= _MAX_TABLE_BYTES:
        return np.empty(0, np.int64)
    data = np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)
    data = data[-tensor.data_ptr() % 8 :]
    return data[: data.size // 8 * 8].view(np.int64)


def _live_tensors() -> Iterator[tuple[torch.Tensor, Region]]:
    """Every tensor of this process that has memory on the CPU."""
    for each in gc.get_objects():
        kind = type(each)  # `isinstance` would ask for `__class__`, which wakes lazy modules and proxies.
        if not issubclass(kind, torch.Tensor) or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            continue
        try:
            if not each.is_cpu or not each.numel():
                continue
            region, storage = Region(each), each.untyped_storage()
            start, size = storage.data_ptr(), storage.nbytes()
        except (RuntimeError, ValueError):  # It has no plain memory: it is sparse, nested or lazy, for example.
            continue
        if start and region.end <= start + size:  # A storage can be shrunk under its tensors.
            yield each, region
