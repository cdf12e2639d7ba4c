"""Edges that one sample must not see, such as the links that it is to predict.

A sample is drawn as if they were not in the graph: they count for no degree, and "last" reaches past them. So every
backend draws *ranks*, which number the places that are left, and then turns each rank into its place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.core.dispatch import Routes
from tkernels.ops.sampling.ragged import positions_in, spread
from tkernels.ops.searches import on_cpu

# A batch has few links, but the index is too large for the cache, and the CPU loop overlaps their misses.
_SEARCH = Routes(name="LinkIndex", reference=torch.searchsorted, cpu=on_cpu.searchsorted)


class Hidden(NamedTuple):
    """`keys` are distinct and rise. Each is `tree * tree_stride + place`, so a stride of 0 is for all trees."""

    keys: Tensor
    tree_stride: int

    @classmethod
    def of(cls, places: Tensor, trees: Tensor | None, num_edges: int) -> "Hidden":
        if trees is None:
            return cls(places.unique(), 0)
        return cls((trees * (num_edges + 1) + places).unique(), num_edges + 1)

    def ranks_after(self) -> Tensor:
        """For each key, the rank of the first one after it that is not hidden."""
        return self.keys - positions_in(self.keys)

    def ranks_of(self, places: Tensor, trees: Tensor) -> Tensor:
        keys = trees * self.tree_stride + places
        return keys - torch.searchsorted(self.keys, keys)

    def places_of(self, ranks: Tensor, trees: Tensor) -> Tensor:
        return ranks + torch.searchsorted(self.ranks_after(), ranks, right=True) - trees * self.tree_stride


class LinkIndex:
    """Finds one edge type's edges by their ends. It takes up to 16 bytes an edge.

    Args:
        colptr: The part of a graph's `colptr` that has the type's columns.
        row: All of the graph's.
        first_source: What `row` adds to the ids of the type's sources, of which there are `num_sources`.
    """

    def __init__(self, colptr: Tensor, row: Tensor, first_source: int, num_sources: int) -> None:
        self._num_sources, self._num_targets = num_sources, len(colptr) - 1
        if num_sources * self._num_targets >= 2**63:
            raise ValueError(f"{num_sources} sources and {self._num_targets} targets are too many to exclude links of")
        first, end = int(colptr[0]), int(colptr[-1])
        targets = torch.repeat_interleave(colptr.diff().long(), output_size=end - first)
        self._pairs, order = targets.mul_(num_sources).add_(row[first:end]).sub_(first_source).sort()
        self._places = order.add_(first).to(torch.int32 if end < 2**31 else torch.int64)
        _SEARCH.without_kernels((self._pairs, self._pairs[:1]))  # Loads the loop before a loader forks its workers.

    def _runs(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Where each pair's edges begin among the sorted ones, and how many they are."""
        pairs = targets * self._num_sources + sources
        first, end = _SEARCH.without_kernels((self._pairs, torch.stack([pairs, pairs + 1])))
        return first, end - first

    def holds(self, sources: Tensor, targets: Tensor) -> Tensor:
        return self._runs(sources, targets)[1] > 0

    def find(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For every edge from some `sources[i]` to `targets[i]`: that i, and the edge's place."""
        first, counts = self._runs(sources, targets)
        link, number = spread(counts)
        return link, self._places[first[link] + number].long()
