"""Lists of different lengths, in plain torch.

The entries of all the lists lie end to end in one vector. A second vector gives each entry's *owner*, which is the
number of the list that it belongs to.
"""

import torch
from torch import Tensor

from tkernels.shapes.sampling import require_sample_fits


def positions_in(values: Tensor) -> Tensor:
    """0, 1, ..., with one number for each of `values`, on their device."""
    return torch.arange(len(values), device=values.device)


def spread(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Lay out lists of these lengths, and return each entry's owner and its index in the owner's list.

    For example, `[2, 0, 3]` gives `[0, 0, 2, 2, 2]` and `[0, 1, 0, 1, 2]`.
    """
    total = int(counts.sum())
    require_sample_fits(total)
    owner = torch.repeat_interleave(counts, output_size=total)
    starts = counts.cumsum(0) - counts
    return owner, positions_in(owner) - starts[owner]


def merged(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Join several `(owners, entries)` pairs into one, in a stable order of owner."""
    owners = torch.cat([owners for owners, _ in parts])
    entries = torch.cat([entries for _, entries in parts])
    owners, order = owners.sort(stable=True)
    return owners, entries[order]
