"""The gathers, which pick whole slices, single elements or slices named by index tuples. They share one kernel."""

# No public function lives in `indexing`. It is imported so that it declares its override of `x[index]`.
from tkernels.ops.gathers import indexing as indexing
