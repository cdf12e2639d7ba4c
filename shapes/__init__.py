"""The shape rules, which give the shape, dtype and layout of an op's result without reading any data.

`tkernels.shapes.NAME` is the rule of `tkernels.NAME`, and has the same parameters. It takes tensors or `TensorMeta`s,
whose sizes may be symbolic or unknown (-1), and it raises if the call is wrong.
"""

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
