"""Rows of a table that is larger than one device, on `torch.distributed`."""

from tkernels import pickling
from tkernels.distributed.embedding import ShardedEmbedding
from tkernels.distributed.lookup import gather_rows

__all__ = ["ShardedEmbedding", "gather_rows"]

pickling.publish(__name__)
