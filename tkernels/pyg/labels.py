"""The edges that would give a batch's labels away: its own links, and their reverses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.sampling.hiding import Hidden
from tkernels.ops.sampling.ragged import spread
from tkernels.pyg.relations import EDGE, Relations


class Labels:
    """Finds them for each batch of one loader. A plain graph's edge type is None.

    Args:
        source: The loader's data, if its links are that data's own edges of that type, in their order. Else None.
    """

    def __init__(self, relations: Relations, link_type: Any, reverse_types: Sequence[Any], source: Any) -> None:
        self._relations = relations
        # Each edge type that may hold a label, and whether it runs against the links.
        directed = [(link_type, False), *((name, True) for name in reverse_types)]
        named = [(name or EDGE, is_reverse) for name, is_reverse in directed]
        self._holders = [(name, is_reverse) for name, is_reverse in named if name in relations.graph.edge_types]
        self._indexes = {name: relations.graph.link_index(name) for name, _ in self._holders}
        self._own_times = None if source is None else relations.edge_times_in(source, link_type or EDGE)

    def _edges_of(self, links: Any) -> tuple[Tensor, Tensor]:
        """For each edge to hide: the position of its link in the batch, and its place."""
        relations, device = self._relations, self._relations.device
        ends = [each.to(device, torch.int64) for each in (links.row, links.col)]
        times = links.time if self._own_times is None else self._own_times[links.input_id]
        found = [(ends[0][:0], ends[0][:0])]
        for name, is_reverse in self._holders:
            link, places = self._indexes[name].find(*ends[:: -1 if is_reverse != relations.is_backward else 1])
            if name in relations.edge_time and times is not None:  # Earlier edges between the same ends are history.
                edge_time = relations.graph.graph.edge_time
                assert edge_time is not None
                is_the_link = edge_time[places] == times.to(device)[link]
                link, places = link[is_the_link], places[is_the_link]
            found.append((link, places))
        link, places = map(torch.cat, zip(*found, strict=True))
        return link, places

    def of_all_trees(self, links: Any) -> Hidden:
        return Hidden.of(self._edges_of(links)[1], None, self._relations.graph.graph.num_edges)

    def of_each_tree(self, links: Any, link_of_tree: Tensor) -> Hidden:
        """Each tree loses its own link only. One whose link is -1 loses none."""
        link, places = self._edges_of(links)
        ascending, trees = link_of_tree.to(link.device).sort()
        first = torch.searchsorted(ascending, link)
        edge, number = spread(torch.searchsorted(ascending, link, right=True) - first)
        return Hidden.of(places[edge], trees[first[edge] + number], self._relations.graph.graph.num_edges)
