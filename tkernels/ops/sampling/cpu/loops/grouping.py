"""The reordering of `tkernels.ops.sampling.grouping`, in one pass over the nodes and one over the edges."""

import numpy as np
from numba.types import int64

from tkernels.cpu.compiling import inlined, loop
from tkernels.cpu.memory import VECTOR, Vector, as_dense
from tkernels.ops.sampling.cpu.loops.items import MATRIX, Array


@inlined
def _run_starts(counts: Array) -> Array:
    """Where the entries of each hop and type begin in a flat sample."""
    starts = np.empty(counts.shape, np.int64)
    total = 0
    for hop in range(counts.shape[0]):
        for kind in range(counts.shape[1]):
            starts[hop, kind] = total
            total += counts[hop, kind]
    return starts


@loop(int64[::1], MATRIX, MATRIX, *[VECTOR] * 6)
def group(
    first_nodes: Array,
    node_counts: Array,
    edge_counts: Array,
    nodes: Vector,
    src: Vector,
    dst: Vector,
    edges: Vector,
    tree: Vector,
    out: Vector,
) -> None:
    """Write the five vectors into `out`, end to end, each in order of type.

    All the vectors are contiguous int64. `tree` is empty if the sample has no trees.
    """
    nodes, src, dst, edges = as_dense(nodes), as_dense(src), as_dense(dst), as_dense(edges)
    tree, out = as_dense(tree), as_dense(out)
    position_in_type = np.empty(len(nodes), np.int64)
    at = 0

    starts = _run_starts(node_counts)
    for kind in range(node_counts.shape[1]):
        first_of_type = at
        for hop in range(len(node_counts)):
            for node in range(starts[hop, kind], starts[hop, kind] + node_counts[hop, kind]):
                out[at] = nodes[node] - first_nodes[kind]
                position_in_type[node] = at - first_of_type
                if len(tree):
                    out[len(nodes) + 3 * len(edges) + at] = tree[node]
                at += 1

    starts = _run_starts(edge_counts)
    for kind in range(edge_counts.shape[1]):
        for hop in range(len(edge_counts)):
            for edge in range(starts[hop, kind], starts[hop, kind] + edge_counts[hop, kind]):
                # An unsigned index spares numba's check for one that counts from the end.
                source = position_in_type[np.uint64(src[edge])]
                target = position_in_type[np.uint64(dst[edge])]
                out[at] = source
                out[at + len(edges)] = target
                out[at + 2 * len(edges)] = edges[edge]
                at += 1
