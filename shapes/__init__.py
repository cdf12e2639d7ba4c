"""Output shapes, dtypes and layouts without data. `NAME` here is the rule of `tkernels.NAME`."""

from tkernels.shapes import infermeta
from tkernels.shapes.concats import cat, gather_cat, stack
from tkernels.shapes.gathers import embedding, gather, gather_nd, index_select, take_along_dim
from tkernels.shapes.graphs import factorize, reindex, reindex_padded
from tkernels.shapes.reductions import embedding_bag, gather_reduce
from tkernels.shapes.sampling import largest_sample, sample_neighbors
from tkernels.shapes.searches import bucketize, bucketize_columns, searchsorted
from tkernels.shapes.tensor_meta import Layout, TensorMeta

concat = concatenate = cat

__all__ = [
    "Layout",
    "TensorMeta",
    "bucketize",
    "bucketize_columns",
    "cat",
    "concat",
    "concatenate",
    "embedding",
    "embedding_bag",
    "factorize",
    "gather",
    "gather_cat",
    "gather_nd",
    "gather_reduce",
    "index_select",
    "infermeta",
    "largest_sample",
    "reindex",
    "reindex_padded",
    "sample_neighbors",
    "searchsorted",
    "stack",
    "take_along_dim",
]
