"""Numbering ids in order of first appearance, in torch's own ops: the reference of `reindex` and `factorize`.

It sorts, in ops whose shapes never depend on the data, so that the device is not waited for.
"""

import torch
from torch import Tensor


def number(seeds: Tensor, rest: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes of `seeds`, those of `rest`, the unique ids padded with zeros, and how many they are.

    Both are vectors of one dtype.
    """
    ids = torch.cat([seeds, rest])
    ordered, order = ids.sort(stable=True)
    first = torch.empty_like(order).scatter_(0, order, order[torch.searchsorted(ordered, ordered)])
    is_first = first == torch.arange(ids.shape[0], device=ids.device)
    codes = is_first.cumsum(0).sub_(1).index_select(0, first)
    # The copies of an id all write the same value to the same place.
    uniques = torch.zeros_like(ids).scatter_(0, codes, ids)
    seed_codes, codes = codes[: seeds.shape[0]], codes[seeds.shape[0] :]
    return seed_codes.to(ids.dtype), codes.to(ids.dtype, copy=True), uniques, is_first.sum(dtype=ids.dtype)
