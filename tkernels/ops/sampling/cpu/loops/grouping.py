"""`grouping.grouped_by_type` in one pass."""

import numpy as np
from numba.types import int64

from tkernels.cpu.compiling import inlined, loop
from tkernels.cpu.memory import VECTOR, Vector, as_dense
from tkernels.ops.sampling.cpu.loops.items import MATRIX, Array


@inlined
def _begins(counts: Array) -> Array:
    begins, total = np.empty(counts.shape, np.int64), 0
    for hop in range(counts.shape[0]):
        for kind in range(counts.shape[1]):
            begins[hop, kind] = total
            total += counts[hop, kind]
    return begins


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
    """`out` gets the five vectors end to end. All are contiguous int64, and `tree` may be empty."""
    nodes, src, dst, edges = as_dense(nodes), as_dense(src), as_dense(dst), as_dense(edges)
    tree, out, within_type = as_dense(tree), as_dense(out), np.empty(len(nodes), np.int64)
    begins, at = _begins(node_counts), 0
    for kind in range(node_counts.shape[1]):
        first = at
        for hop in range(len(node_counts)):
            for node in range(begins[hop, kind], begins[hop, kind] + node_counts[hop, kind]):
                out[at], within_type[node] = nodes[node] - first_nodes[kind], at - first
                if len(tree):
                    out[len(nodes) + 3 * len(edges) + at] = tree[node]
                at += 1
    begins = _begins(edge_counts)
    for kind in range(edge_counts.shape[1]):
        for hop in range(len(edge_counts)):
            for edge in range(begins[hop, kind], begins[hop, kind] + edge_counts[hop, kind]):
                out[at], out[at + len(edges)] = within_type[np.uint64(src[edge])], within_type[np.uint64(dst[edge])]
                out[at + 2 * len(edges)] = edges[edge]
                at += 1
