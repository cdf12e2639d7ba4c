"""What a sampler is asked for and what it gives back, on every route."""

from typing import NamedTuple

from torch import Tensor

from tkernels.ops.sampling.hiding import Hidden


class Request(NamedTuple):
    """The arguments of a call, with their types and shapes checked. Tensors are contiguous int64 vectors.

    The values in `seeds` may still be out of range. Each route checks them as it reads them.
    """

    seeds: Tensor
    fanouts: tuple[int, ...]  # Each is from -1 to 2^31 - 1. The typed sampler reads its `Rules` instead.
    random_seed: int  # An int64, whose bits are read as unsigned.
    replace: bool = False
    disjoint: bool = False  # True whenever the graph has times.
    seed_time: Tensor | None = None  # Given if, and only if, the graph has times.
    latest: bool = False  # The temporal strategy is "last".
    hidden: Hidden | None = None  # Only the typed sampler takes hidden edges.


class Sample(NamedTuple):
    """The result of `sample_neighbors`. Every tensor is an int64 vector.

    Attributes:
        nodes: Global ids: the seeds as given, with any repeats, and then the new nodes in order of first appearance.
        src: For each edge, the position in `nodes` of the in-neighbour. For a repeated seed, it is the first position.
        dst: For each edge, the position in `nodes` of the node that was expanded. It is sorted.
        edges: Each edge's column in `edge_index`, or its position in `row` after `Graph.from_csc`.
        nodes_per_hop: The number of seeds, and then how many nodes each hop added.
        edges_per_hop: How many edges each hop added.
        tree: With `disjoint` or times, the position of each node's seed. Otherwise None.
    """

    nodes: Tensor
    src: Tensor
    dst: Tensor
    edges: Tensor
    nodes_per_hop: list[int]
    edges_per_hop: list[int]
    tree: Tensor | None


class Hop(NamedTuple):
    """The result of `sample_hop`, in int64 vectors. The edges are grouped by node, in the order of the frontier."""

    counts: Tensor  # How many edges each node of the frontier got.
    neighbors: Tensor  # Each edge's source, as a global id.
    edges: Tensor  # As in `Sample`.
