"""PyG's neighbour loaders on tkernels' sampler, with no compiled extension. See docs/guides/graphs.md."""

import importlib.util

if importlib.util.find_spec("torch_geometric") is None:
    raise ModuleNotFoundError(
        "tkernels.pyg needs PyTorch Geometric: pip install 'tkernels[pyg]'", name="torch_geometric"
    )

from tkernels import pickling
from tkernels.pyg.bidirectional import BidirectionalNeighborSampler
from tkernels.pyg.loaders import LinkNeighborLoader, NeighborLoader
from tkernels.pyg.sampler import NeighborSampler

__all__ = ["BidirectionalNeighborSampler", "LinkNeighborLoader", "NeighborLoader", "NeighborSampler"]

pickling.publish(__name__)
