"""Numbering ids with torch's own ops: the reference of `reindex` and `factorize`.

It sorts the ids. No shape in it depends on the data, so it never waits for the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Numbering(NamedTuple):
    seed_codes: Tensor
    codes: Tensor
    uniques: Tensor  # In order of first appearance, and padded with zeros to the number of ids.
    found: Tensor  # The number of unique ids, as a 0-D tensor.


def number(seeds: Tensor, rest: Tensor) -> Numbering:
    """Number `seeds` and then `rest`, as one sequence. Both are vectors of one dtype."""
    ids = torch.cat([seeds, rest])

    # The sort is stable, so each run of equal ids starts with the one that appears first.
    ordered, order = ids.sort(stable=True)
    run_starts = torch.searchsorted(ordered, ordered)
    first_position = torch.empty_like(order).scatter_(0, order, order[run_starts])

    # An id's code is the number of first appearances before its own.
    is_first = first_position == torch.arange(ids.shape[0], device=ids.device)
    codes = is_first.cumsum(0).sub_(1).index_select(0, first_position)
    # All copies of an id write the same value to the same place, so the order of the writes does not matter.
    uniques = torch.zeros_like(ids).scatter_(0, codes, ids)

    return Numbering(
        seed_codes=codes[: seeds.shape[0]].to(ids.dtype),
        codes=codes[seeds.shape[0] :].to(ids.dtype, copy=True),
        uniques=uniques,
        found=is_first.sum(dtype=ids.dtype),
    )
