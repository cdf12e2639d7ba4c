"""PyG's sampler that follows edges both ways, on two of ours."""

import functools
from typing import Any

from torch_geometric import sampler

from tkernels.pyg.sampler import NeighborSampler


class BidirectionalNeighborSampler(sampler.BidirectionalNeighborSampler):  # type: ignore[misc]
    """`torch_geometric.sampler.BidirectionalNeighborSampler`. PyG joins the two directions, hop by hop."""

    @functools.wraps(sampler.BidirectionalNeighborSampler.__init__, assigned=())  # type: ignore[misc]
    def __init__(
        self, data: Any, num_neighbors: Any, subgraph_type: Any = "directional", *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(num_neighbors, dict) or isinstance(getattr(num_neighbors, "values", None), dict):
            raise RuntimeError("BidirectionalNeighborSampler takes one list of fanouts, not one for each edge type")
        sampler_of: Any = functools.partial(NeighborSampler, data, num_neighbors, subgraph_type, *args, **kwargs)
        self.forward_sampler, self.backward_sampler = sampler_of(), sampler_of(sample_direction="backward")
        self.num_neighbors, self.subgraph_type = num_neighbors, subgraph_type
        self.num_nodes, self.node_time = self.forward_sampler.num_nodes, self.forward_sampler.node_time
