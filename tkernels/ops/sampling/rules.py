"""What each hop takes of each edge type, in the one form that every route reads.

A *rule* is a row of integers that describes one edge type in one hop. A plain graph counts as having one node type and
one edge type, so the CPU loops and the reference need only one sampler each.

The node types share one numbering: the ids of the first type come first, then those of the second, and so on. The edge
types share one `Graph`, in which each type has a column for every node of its target type.

A hop has one *item* of work for each node of its frontier and each edge type that leads to that node. The rules are
sorted by source type, so a hop finds its new nodes in the order of their types too.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.samples import Request, Sample

Int64Array = NDArray[np.int64]

# The fields of a rule.
SOURCE = 0  # The number of the sources' node type.
TARGET = 1  # The number of the targets' node type.
SHIFT = 2  # Added to a target's id, it gives the target's column for this edge type.
STREAM = 3  # The stream of random numbers, as `draws` defines it.
FANOUT = 4
IS_TIMED = 5
IS_WEIGHTED = 6
MAX_DEGREE = 7
FIELDS = 8


class Rules(NamedTuple):
    """The rules of every hop, and the numbering of the nodes that they refer to."""

    first_nodes: Int64Array  # The first id of each node type, and then the number of nodes in all.
    table: Int64Array  # `[hops, edge types, FIELDS]`


class FlatSample(NamedTuple):
    """A sample of all types together, in the shared numbering. Nodes and edges are ordered by hop, and then by type.

    The tensors mean what they do in `Sample`.
    """

    nodes: Tensor
    src: Tensor
    dst: Tensor
    edges: Tensor
    tree: Tensor | None
    node_counts: Int64Array  # `[hops + 1, node types]`. The first row counts the seeds.
    edge_counts: Int64Array  # `[hops, edge types]`

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        return self[:5]

    def as_sample(self) -> Sample:
        """The same sample in its public form. The graph must be plain."""
        nodes_per_hop = self.node_counts.ravel().tolist()
        edges_per_hop = self.edge_counts.ravel().tolist()
        return Sample(self.nodes, self.src, self.dst, self.edges, nodes_per_hop, edges_per_hop, self.tree)


def plain_rules(graph: Graph, request: Request, first_stream: int = 0) -> Rules:
    """The rules of a request to a plain graph: one for each hop."""
    source = target = shift = 0
    is_timed = graph.has_times
    is_weighted = graph.edge_weight is not None
    numbers = [0, graph.num_nodes]  # Both arrays are cut from one flat list, which NumPy converts fastest.
    for stream, fanout in enumerate(request.fanouts, first_stream):
        numbers += (source, target, shift, stream, fanout, is_timed, is_weighted, graph.max_degree)
    both = np.array(numbers, np.int64)
    return Rules(first_nodes=both[:2], table=both[2:].reshape(-1, 1, FIELDS))


def on_device(array: Int64Array, device: torch.device) -> Tensor:
    """Copy an array to `device` without waiting for it. On a CPU, the result shares the array's memory."""
    return torch.from_numpy(array).to(device, non_blocking=True)
