"""PyG's sampler that follows edges in both directions, built on two of tkernels' samplers."""

import functools
from typing import Any

from torch_geometric import sampler

from tkernels.pyg.sampler import NeighborSampler


class BidirectionalNeighborSampler(sampler.BidirectionalNeighborSampler):  # type: ignore[misc]
    """A drop-in for `torch_geometric.sampler.BidirectionalNeighborSampler`.

    tkernels samples each direction, and PyG's own code joins the two, hop by hop.
    """

    # PyG's constructor is not called, because it would build PyG's own samplers. Only its signature is borrowed.
    @functools.wraps(sampler.BidirectionalNeighborSampler.__init__, assigned=())  # type: ignore[misc]
    def __init__(
        self, data: Any, num_neighbors: Any, subgraph_type: Any = "directional", *args: Any, **kwargs: Any
    ) -> None:
        # The fanouts may be a dict, or a `NumNeighbors` whose `values` are one.
        if isinstance(num_neighbors, dict) or isinstance(getattr(num_neighbors, "values", None), dict):
            raise RuntimeError("BidirectionalNeighborSampler takes one list of fanouts, not one for each edge type")

        make_sampler: Any = functools.partial(NeighborSampler, data, num_neighbors, subgraph_type, *args, **kwargs)
        self.forward_sampler = make_sampler()
        self.backward_sampler = make_sampler(sample_direction="backward")
        self.num_neighbors = num_neighbors
        self.subgraph_type = subgraph_type
        self.num_nodes = self.forward_sampler.num_nodes
        self.node_time = self.forward_sampler.node_time
