"""Finds the edges that `exclude_labels=True` hides from a batch.

A *link* is a pair of nodes for which the model is to predict an edge. If the sample held that edge, or its reverse, it
would give the label away.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.sampling.hiding import Hidden
from tkernels.ops.sampling.ragged import spread
from tkernels.pyg.relations import EDGE, Relations


class Labels:
    """Finds the edges to hide from each batch of one loader. For a `Data`, an edge type is given as None.

    Args:
        link_type: The edge type of the loader's links.
        reverse_types: The edge types that hold the links' reverses.
        source: The loader's data, if the links are that data's own edges of `link_type`, in their order. Otherwise
            None. It gives the time of each link's edge.
    """

    def __init__(self, relations: Relations, link_type: Any, reverse_types: Sequence[Any], source: Any) -> None:
        self._relations = relations
        link_type = link_type or EDGE

        # Each edge type that may hold a label, and whether it runs against the links.
        candidates = [(link_type, False)] + [(name or EDGE, True) for name in reverse_types]
        self._holders = [(name, is_reverse) for name, is_reverse in candidates if name in relations.graph.edge_types]
        self._indexes = {name: relations.graph.link_index(name) for name, _ in self._holders}
        self._own_times = None if source is None else relations.edge_times_in(source, link_type)

    def of_all_trees(self, links: Any) -> Hidden:
        """Hide the edges of all the batch's links from the whole sample. `links` is PyG's `EdgeSamplerInput`."""
        _, places = self._edges_of(links)
        return Hidden.of(places, trees=None, num_edges=self._relations.graph.graph.num_edges)

    def of_each_tree(self, links: Any, link_of_tree: Tensor) -> Hidden:
        """Hide from each tree only the edges of its own link. A tree whose link is -1 loses none."""
        link, places = self._edges_of(links)

        # Pair each edge with every tree of its link.
        sorted_links, trees = link_of_tree.to(link.device).sort()
        first = torch.searchsorted(sorted_links, link)
        end = torch.searchsorted(sorted_links, link, right=True)
        edge, number = spread(end - first)
        return Hidden.of(places[edge], trees[first[edge] + number], self._relations.graph.graph.num_edges)

    def _edges_of(self, links: Any) -> tuple[Tensor, Tensor]:
        """Find the edges to hide. Return the index of each one's link in the batch, and its place in the graph."""
        relations = self._relations
        device = relations.device
        sources = links.row.to(device, torch.int64)
        targets = links.col.to(device, torch.int64)
        times = links.time if self._own_times is None else self._own_times[links.input_id]

        all_links, all_places = [sources[:0]], [sources[:0]]
        for name, is_reverse in self._holders:
            # A backward sampler has indexed every edge the other way round.
            if is_reverse == relations.is_backward:
                link, places = self._indexes[name].find(sources, targets)
            else:
                link, places = self._indexes[name].find(targets, sources)

            # An edge between the same nodes at another time is another event, and stays visible.
            if name in relations.edge_time and times is not None:
                edge_time = relations.graph.graph.edge_time
                assert edge_time is not None
                is_the_link = edge_time[places] == times.to(device)[link]
                link, places = link[is_the_link], places[is_the_link]
            all_links.append(link)
            all_places.append(places)
        return torch.cat(all_links), torch.cat(all_places)
