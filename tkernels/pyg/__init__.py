"""PyG's neighbour loaders on tkernels' sampler, with no compiled extension. See docs/guides/graphs.md.

loaders         the two loaders, which are subclasses of PyG's
sampler         the sampler that they call for each batch
bidirectional   a sampler that follows edges in both directions
relations       indexes a `Data` or a `HeteroData` for sampling
stores          reads a `(FeatureStore, GraphStore)` pair
adjacency       handles edges that are stored as a sparse matrix
type_options    checks the options that name node types and edge types
labels          finds the edges that `exclude_labels` hides
batches         builds a `HeteroData`'s batch quickly
"""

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
