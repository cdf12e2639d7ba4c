"""The shape rules of neighbour sampling, and the argument checks that the samplers share.

Sampling starts from the *seeds*, and takes one *hop* for each of the `fanouts`. A hop's fanout is the most in-edges
that it draws for one node.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tkernels.shapes.graphs import MAX_IDS
from tkernels.shapes.sizes import UNKNOWN, as_int, is_unknown, merge, product, require_index, require_rank
from tkernels.shapes.symbolic import is_certain
from tkernels.shapes.tensor_meta import Shaped, TensorMeta

# The fanout that takes all of a node's in-edges.
EVERY_EDGE = -1
TEMPORAL_STRATEGIES = ("uniform", "last")


class SampleMetas(NamedTuple):
    """A `TensorMeta` for each tensor of a sample. `tree` is None unless the sampling is disjoint or temporal."""

    nodes: TensorMeta
    src: TensorMeta
    dst: TensorMeta
    edges: TensorMeta
    tree: TensorMeta | None


def sample_neighbors(
    graph: Any,
    seeds: Shaped,
    fanouts: Sequence[int],
    *,
    random_seed: int | None = None,
    replace: bool = False,
    disjoint: bool = False,
    seed_time: Shaped | None = None,
    temporal_strategy: str = "uniform",
) -> SampleMetas:
    """The shape rule of `tkernels.sample_neighbors`. The lengths depend on the data, so they are unknown.

    The rule asks `graph` only whether its `edge_time` and `node_time` are None.
    """
    check_seeds(seeds, seed_time)
    hops = len(checked_fanouts(fanouts))
    if random_seed is not None:
        as_int("random_seed", random_seed)
    is_temporal = check_times(graph, seed_time, temporal_strategy)

    has_tree = disjoint or is_temporal
    if hops == 0:
        return _sample_metas(node_count=seeds.shape[0], edge_count=0, has_tree=has_tree)
    return _sample_metas(node_count=UNKNOWN, edge_count=UNKNOWN, has_tree=has_tree)


def largest_sample(seeds: Shaped, fanouts: Sequence[int], *, disjoint: bool = False) -> SampleMetas:
    """Upper bounds on the lengths that `sample_neighbors` can return, whatever the graph.

    The bounds are reached if every node has a full fanout and every edge leads to a new node. A fanout of -1 has no
    bound, so it makes the lengths unknown (-1). For temporal sampling, pass `disjoint=True`.
    """
    check_seeds(seeds, seed_time=None)
    frontier = seeds.shape[0]  # The number of nodes that the next hop starts from.
    edge_count = 0
    for fanout in checked_fanouts(fanouts):
        if fanout == 0:
            break
        frontier = UNKNOWN if fanout == EVERY_EDGE else product([frontier, fanout])
        edge_count = UNKNOWN if is_unknown(frontier) else edge_count + frontier

    node_count = UNKNOWN if is_unknown(frontier) else seeds.shape[0] + edge_count
    return _sample_metas(node_count, edge_count, has_tree=disjoint)


def _sample_metas(node_count: int, edge_count: int, *, has_tree: bool) -> SampleMetas:
    per_node = TensorMeta((node_count,), torch.int64)
    per_edge = TensorMeta((edge_count,), torch.int64)
    tree = per_node if has_tree else None
    return SampleMetas(nodes=per_node, src=per_edge, dst=per_edge, edges=per_edge, tree=tree)


# Checks of arguments


def check_seeds(seeds: Shaped, seed_time: Shaped | None) -> None:
    require_index("seeds", seeds)
    require_rank("seeds", seeds, 1)
    seed_count = seeds.shape[0]
    require_sample_fits(seed_count)
    if seed_time is None:
        return

    require_index("seed_time", seed_time)
    require_rank("seed_time", seed_time, 1)
    times = seed_time.shape[0]
    merge(times, seed_count, ValueError, lambda: f"seed_time has {times} entries, but there are {seed_count} seeds")


def require_sample_fits(ids: int) -> None:
    """Raise if a sample is too large to renumber. `ids` is the number of its seeds and edges together."""
    if is_certain(ids > MAX_IDS):
        raise ValueError(f"a sample holds at most 2^31 - 2 seeds and edges together, but this one needs {ids} or more")


def checked_fanouts(fanouts: Any) -> tuple[int, ...]:
    """Check the fanouts, which may also be given as a tensor or an array, and return them as a tuple of ints."""
    listed = fanouts.tolist() if hasattr(fanouts, "tolist") else fanouts
    if not isinstance(listed, (list, tuple, range)):
        raise TypeError(f"fanouts must be a list with an int for each hop, not {type(listed).__name__}")
    return tuple([checked_fanout("each of fanouts", fanout) for fanout in listed])


def checked_fanout(name: str, fanout: Any) -> int:
    """Check one fanout, and return it as an int.

    A huge fanout is capped at `MAX_IDS + 1`. That is still more than any sample can hold, so it behaves the same, but
    sums of fanouts can then not overflow.
    """
    count = as_int(name, fanout)
    if count < EVERY_EDGE:
        raise ValueError(f"{name} must be a count, or -1 for every edge, but is {count}")
    return min(count, MAX_IDS + 1)


def check_times(graph: Any, seed_time: Shaped | None, temporal_strategy: str) -> bool:
    """Check the temporal options against the graph, and return whether the sampling is temporal."""
    if temporal_strategy not in TEMPORAL_STRATEGIES:
        raise ValueError(f"temporal_strategy must be 'uniform' or 'last', not {temporal_strategy!r}")

    if graph.edge_time is None and graph.node_time is None:
        if seed_time is not None:
            raise ValueError("seed_time needs a graph with edge_time or node_time")
        if temporal_strategy == "last":
            raise ValueError("temporal_strategy='last' needs a graph with edge_time or node_time")
        return False

    if seed_time is None and graph.node_time is None:
        raise ValueError("a graph with edge_time needs seed_time, the latest time that each seed may see")
    return True
