"""The rule of neighbour sampling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tkernels.shapes.graphs import MAX_IDS
from tkernels.shapes.sizes import UNKNOWN, as_int, is_unknown, merge, product, require_index, require_rank
from tkernels.shapes.symbolic import is_certain
from tkernels.shapes.tensor_meta import Shaped, TensorMeta

EVERY_EDGE = -1
TEMPORAL_STRATEGIES = ("uniform", "last")


class SampleMetas(NamedTuple):
    nodes: TensorMeta
    src: TensorMeta
    dst: TensorMeta
    edges: TensorMeta
    tree: TensorMeta | None


def require_sample_fits(ids: int) -> None:
    """`ids` counts a sample's seeds and edges."""
    if is_certain(ids > MAX_IDS):
        raise ValueError(f"a sample holds at most 2^31 - 2 seeds and edges together, but this one needs {ids} or more")


def checked_fanout(name: str, fanout: Any) -> int:
    """One that no sample could hold is cut down to the smallest such, so that sums of fanouts cannot overflow."""
    count = as_int(name, fanout)
    if count < EVERY_EDGE:
        raise ValueError(f"{name} must be a count, or -1 for every edge, but is {count}")
    return min(count, MAX_IDS + 1)


def checked_fanouts(fanouts: Any) -> tuple[int, ...]:
    listed = fanouts.tolist() if hasattr(fanouts, "tolist") else fanouts
    if not isinstance(listed, (list, tuple, range)):
        raise TypeError(f"fanouts must be a list with an int for each hop, not {type(listed).__name__}")
    return tuple([checked_fanout("each of fanouts", fanout) for fanout in listed])


def check_seeds(seeds: Shaped, seed_time: Shaped | None) -> None:
    require_index("seeds", seeds)
    require_rank("seeds", seeds, 1)
    require_sample_fits(seeds.shape[0])
    if seed_time is not None:
        require_index("seed_time", seed_time)
        require_rank("seed_time", seed_time, 1)
        times, count = seed_time.shape[0], seeds.shape[0]
        merge(times, count, ValueError, lambda: f"seed_time has {times} entries, but there are {count} seeds")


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
    """Of `graph`, only whether `edge_time` and `node_time` are None is read."""
    check_seeds(seeds, seed_time)
    hops = checked_fanouts(fanouts)
    if random_seed is not None:
        as_int("random_seed", random_seed)
    has_times = check_times(graph, seed_time, temporal_strategy)
    nodes, edges = (TensorMeta((UNKNOWN if hops else size,), torch.int64) for size in (seeds.shape[0], 0))
    return SampleMetas(nodes, edges, edges, edges, nodes if disjoint or has_times else None)


def largest_sample(seeds: Shaped, fanouts: Sequence[int], *, disjoint: bool = False) -> SampleMetas:
    """Upper bounds of `sample_neighbors` on any graph: every node has a full fanout, and no two edges reach one node.

    A fanout of -1 has no bound, and gives -1. Temporal sampling is `disjoint`.
    """
    check_seeds(seeds, None)
    frontier, edge_count = seeds.shape[0], 0
    for fanout in checked_fanouts(fanouts):
        if fanout == 0:
            break
        frontier = UNKNOWN if fanout == EVERY_EDGE else product([frontier, fanout])
        edge_count = UNKNOWN if is_unknown(frontier) else edge_count + frontier
    node_count = UNKNOWN if is_unknown(frontier) else seeds.shape[0] + edge_count
    nodes, edges = (TensorMeta((count,), torch.int64) for count in (node_count, edge_count))
    return SampleMetas(nodes, edges, edges, edges, nodes if disjoint else None)


def check_times(graph: Any, seed_time: Shaped | None, temporal_strategy: str) -> bool:
    """Whether the sampling is temporal."""
    if temporal_strategy not in TEMPORAL_STRATEGIES:
        raise ValueError(f"temporal_strategy must be 'uniform' or 'last', not {temporal_strategy!r}")
    if graph.edge_time is None and graph.node_time is None:
        if seed_time is not None or temporal_strategy == "last":
            given = "temporal_strategy='last'" if seed_time is None else "seed_time"
            raise ValueError(f"{given} needs a graph with edge_time or node_time")
        return False
    if seed_time is None and graph.node_time is None:
        raise ValueError("a graph with edge_time needs seed_time, the latest time that each seed may see")
    return True
