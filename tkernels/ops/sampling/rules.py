"""What each hop takes of each edge type, in the one form that every backend reads. A plain graph has one of each type.

Node types share one numbering, one type after another. Edge types share one `Graph`, in which each has a column for
every node of its target type. A hop's *items* are the pairs of an edge type and a node of the frontier that it leads
to. Edge types are in the order of their source types, so a hop finds its new nodes in the order of their types too.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.samples import Request, Sample

Table = NDArray[np.int64]

# The fields of a rule. `SHIFT` is a node's column less its id, and `STREAM` is that of `draws`.
SOURCE, TARGET, SHIFT, STREAM, FANOUT, IS_TIMED, IS_WEIGHTED, MAX_DEGREE = range(FIELDS := 8)


class Rules(NamedTuple):
    first_nodes: Table  # The first id of each node type, and the end of the last.
    table: Table  # `[hops, edge types, FIELDS]`


class Found(NamedTuple):
    """The fields of a `Sample` in the shared numbering. Nodes and edges are in order of hop, and then of type."""

    nodes: Tensor
    src: Tensor
    dst: Tensor
    edges: Tensor
    tree: Tensor | None
    node_counts: Table  # `[hops + 1, node types]`
    edge_counts: Table  # `[hops, edge types]`

    def as_sample(self) -> Sample:
        """Of a plain graph."""
        return Sample(*self[:4], self.node_counts.ravel().tolist(), self.edge_counts.ravel().tolist(), self.tree)


def on_device(table: Table, device: torch.device) -> Tensor:
    """With no wait for the device. On a CPU it shares the table's memory."""
    return torch.from_numpy(table).to(device, non_blocking=True)


def plain_rules(graph: Graph, request: Request, first_stream: int = 0) -> Rules:
    of_graph = graph.has_times, graph.edge_weight is not None, graph.max_degree
    table = [(0, 0, 0, stream, fanout, *of_graph) for stream, fanout in enumerate(request.fanouts, first_stream)]
    return Rules(np.array([0, graph.num_nodes], np.int64), np.array(table, np.int64).reshape(-1, 1, FIELDS))
