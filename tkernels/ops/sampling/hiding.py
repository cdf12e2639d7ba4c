"""Edges that one sample must not see, such as the links that it is to predict.

A sample is drawn as if these edges were not in the graph: they count towards no degree, and the strategy "last" reaches
past them. So a sampler draws *ranks*, which number only the visible edges, and then turns each rank into its place.
For example, if place 1 is hidden, the ranks 0, 1, 2 stand for the places 0, 2, 3.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.core.dispatch import Routes
from tkernels.ops.sampling.ragged import positions_in, spread
from tkernels.ops.searches import on_cpu

# A batch has few links, but the index is too large for the cache. Our CPU loop overlaps the searches' cache misses.
_SEARCH = Routes(name="LinkIndex", reference=torch.searchsorted, cpu=on_cpu.searchsorted)


class Hidden(NamedTuple):
    """The hidden edges of one sample.

    Attributes:
        keys: `tree * tree_stride + place` for each hidden edge, sorted and with no repeats.
        tree_stride: 0 if the same edges are hidden from every tree.
    """

    keys: Tensor
    tree_stride: int

    @classmethod
    def of(cls, places: Tensor, trees: Tensor | None, num_edges: int) -> "Hidden":
        """Hide `places[i]` from the tree `trees[i]`, or from the whole sample if `trees` is None."""
        if trees is None:
            return cls(places.unique(), tree_stride=0)
        tree_stride = num_edges + 1
        return cls((trees * tree_stride + places).unique(), tree_stride)

    def ranks_after(self) -> Tensor:
        """For each hidden edge, the rank of the next visible edge."""
        return self.keys - positions_in(self.keys)

    def ranks_of(self, places: Tensor, trees: Tensor) -> Tensor:
        """The rank of each place in its tree. A hidden place gets the rank of the next visible one."""
        keys = trees * self.tree_stride + places
        return keys - torch.searchsorted(self.keys, keys)

    def places_of(self, ranks: Tensor, trees: Tensor) -> Tensor:
        """The inverse of `ranks_of`."""
        hidden_before = torch.searchsorted(self.ranks_after(), ranks, right=True)
        return ranks + hidden_before - trees * self.tree_stride


class LinkIndex:
    """Finds the edges of one edge type by their source and target. It takes up to 16 bytes for each edge.

    Args:
        colptr: The part of the graph's `colptr` that holds this type's columns.
        row: The graph's whole `row`.
        first_source: The first id of the sources' node type, in the numbering that `row` uses.
        num_sources: How many nodes the sources' type has.
    """

    def __init__(self, colptr: Tensor, row: Tensor, first_source: int, num_sources: int) -> None:
        self._num_sources = num_sources
        self._num_targets = len(colptr) - 1
        if num_sources * self._num_targets >= 2**63:
            raise ValueError(f"cannot exclude links among {num_sources} sources and {self._num_targets} targets")

        # Each edge's two ends become one integer, `target * num_sources + source`, so that they can be sorted.
        first, end = int(colptr[0]), int(colptr[-1])
        targets = torch.repeat_interleave(colptr.diff().long(), output_size=end - first)
        self._pairs, order = targets.mul_(num_sources).add_(row[first:end]).sub_(first_source).sort()
        self._places = order.add_(first).to(torch.int32 if end < 2**31 else torch.int64)

        # One search now loads the CPU loop, before a loader forks its workers.
        _SEARCH.without_kernels((self._pairs, self._pairs[:1]))

    def holds(self, sources: Tensor, targets: Tensor) -> Tensor:
        """For each i, whether some edge runs from `sources[i]` to `targets[i]`."""
        _, counts = self._runs(sources, targets)
        return counts > 0

    def find(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Find every edge from some `sources[i]` to `targets[i]`. Return each one's i, and its place."""
        first, counts = self._runs(sources, targets)
        link, number = spread(counts)
        return link, self._places[first[link] + number].long()

    def _runs(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Where the edges between each pair of nodes begin among the sorted edges, and how many there are."""
        pairs = targets * self._num_sources + sources
        first, end = _SEARCH.without_kernels((self._pairs, torch.stack([pairs, pairs + 1])))
        return first, end - first
