"""Looking up rows of a table that is too large for one device, on `torch.distributed`.

The table's rows are split among the ranks of a 1-D mesh, and a rank's own rows are its *shard*. `gather_rows` looks
rows up in a `DTensor`, and `ShardedEmbedding` is a module that owns its table.
"""

from tkernels import pickling
from tkernels.distributed.embedding import ShardedEmbedding
from tkernels.distributed.lookup import gather_rows

__all__ = ["ShardedEmbedding", "gather_rows"]

pickling.publish(__name__)
