"""What a sampler is asked for and what it gives back, on every backend."""

from typing import NamedTuple

from torch import Tensor

from tkernels.ops.sampling.hiding import Hidden


class Request(NamedTuple):
    """The arguments of a call, with their types and shapes checked. Tensors are contiguous int64 vectors.

    The values in `seeds`, `colptr` and `row` are not checked yet.
    """

    seeds: Tensor
    fanouts: tuple[int, ...]  # Each from -1 to 2^31 - 1.
    random_seed: int  # An int64, whose bits are read as unsigned.
    replace: bool
    disjoint: bool  # True whenever the graph has times.
    seed_time: Tensor | None  # Given just if the graph has times.
    latest: bool  # The temporal strategy is "last".
    hidden: Hidden | None = None  # Only the typed sampler takes it.


class Sample(NamedTuple):
    """The result of `sample_neighbors`. Every tensor is an int64 vector.

    Attributes:
        nodes: Global ids: the seeds as given, repeats kept, then new nodes in order of first appearance.
        src: For each edge, the position in `nodes` of the in-neighbour; of a repeated seed, its first position.
        dst: For each edge, the position in `nodes` of the node that was expanded. It never falls.
        edges: Each edge's column in `edge_index`, or its position in `row` after `Graph.from_csc`.
        nodes_per_hop: The number of seeds, then how many nodes each hop added.
        edges_per_hop: How many edges each hop added.
        tree: With `disjoint` or times, the position of each node's seed; else None.
    """

    nodes: Tensor
    src: Tensor
    dst: Tensor
    edges: Tensor
    nodes_per_hop: list[int]
    edges_per_hop: list[int]
    tree: Tensor | None


class Hop(NamedTuple):
    """One hop's edges, not numbered, in int64 vectors. The first node's edges come first, and so on."""

    counts: Tensor  # For each node of the frontier.
    neighbors: Tensor  # Global ids.
    edges: Tensor
