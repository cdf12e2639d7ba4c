"""Lists of different lengths in plain torch: their entries end to end, each with the number of its list, its owner."""

import torch
from torch import Tensor

from tkernels.shapes.sampling import require_sample_fits


def positions_in(values: Tensor) -> Tensor:
    return torch.arange(len(values), device=values.device)


def spread(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For `counts[i]` entries of each owner i: each entry's owner, and its number among the owner's."""
    total = int(counts.sum())
    require_sample_fits(total)
    owner = torch.repeat_interleave(counts, output_size=total)
    return owner, positions_in(owner) - (counts.cumsum(0) - counts)[owner]


def merged(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Pairs of owners and entries as one, in order of owner."""
    owners, entries = map(torch.cat, zip(*parts, strict=True))
    owners, order = owners.sort(stable=True)
    return owners, entries[order]
