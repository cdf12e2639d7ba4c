"""Gather, concat, bucketize and graph reindex as autotuned Triton kernels that drop in for torch's."""

import importlib
from types import ModuleType

from tkernels import language as language
from tkernels import pickling
from tkernels import shapes as shapes
from tkernels.bridge.declaring import op as op
from tkernels.bridge.explain import explain as explain
from tkernels.bridge.override import disable as disable
from tkernels.bridge.override import enable as enable
from tkernels.bridge.override import enabled as enabled
from tkernels.core.context import backend as backend
from tkernels.core.keys import bucket as bucket
from tkernels.core.space import Space as Space
from tkernels.core.version import __version__ as __version__
from tkernels.ops.concats.cat import cat as cat
from tkernels.ops.concats.cat import concat as concat
from tkernels.ops.concats.cat import concatenate as concatenate
from tkernels.ops.concats.gather_cat import gather_cat as gather_cat
from tkernels.ops.concats.stack import stack as stack
from tkernels.ops.gathers.embedding import embedding as embedding
from tkernels.ops.gathers.gather import gather as gather
from tkernels.ops.gathers.gather_nd import gather_nd as gather_nd
from tkernels.ops.gathers.index_select import index_select as index_select
from tkernels.ops.gathers.take_along_dim import take_along_dim as take_along_dim
from tkernels.ops.numbering.factorize import factorize as factorize
from tkernels.ops.numbering.reindex import reindex as reindex
from tkernels.ops.numbering.reindex import reindex_padded as reindex_padded
from tkernels.ops.pooling import embedding_bag_aten as _embedding_bag_aten  # noqa: F401 (It declares overrides.)
from tkernels.ops.pooling.embedding_bag import embedding_bag as embedding_bag
from tkernels.ops.pooling.gather_reduce import gather_reduce as gather_reduce
from tkernels.ops.sampling import sample_typed as _sample_typed  # noqa: F401 (It declares the op of tk.pyg's loaders.)
from tkernels.ops.sampling.graph import Graph as Graph
from tkernels.ops.sampling.sample_neighbors import sample_neighbors as sample_neighbors
from tkernels.ops.sampling.samples import Sample as Sample
from tkernels.ops.searches.bucketize import bucketize as bucketize
from tkernels.ops.searches.bucketize_columns import bucketize_columns as bucketize_columns
from tkernels.ops.searches.searchsorted import searchsorted as searchsorted
from tkernels.ops.updates import sparse_update as _sparse_update  # noqa: F401 (It declares the op of tk.optim.)

__all__ = ["__version__", "language", "shapes"]
__all__ += [name for name, value in globals().items() if callable(value) and value is not ModuleType]

for _package in (shapes.__name__, language.__name__, __name__):
    pickling.publish(_package)

_LOADED_ON_USE = ("autotune", "distributed", "onnx", "optim", "paddle", "perf", "popart", "pyg", "testing", "triton")


def __getattr__(name: str) -> ModuleType:
    if name in _LOADED_ON_USE:
        return importlib.import_module(f"tkernels.{name}")
    raise AttributeError(f"module 'tkernels' has no attribute {name!r}")
