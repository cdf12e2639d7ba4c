"""Cutting each node's column down to the edges that are early enough."""

from numba.types import boolean, int64

from tkernels.cpu.compiling import loop
from tkernels.cpu.memory import VECTOR, Vector, as_dense, prefetch

_AHEAD = 8


@loop(VECTOR, int64, VECTOR, VECTOR, boolean, VECTOR, int64, VECTOR, VECTOR)
def cut_to_windows(
    frontier: Vector,
    node_bits: int,
    seed_time: Vector,
    times: Vector,
    are_of_nodes: bool,
    row: Vector,
    latest: int,
    starts: Vector,
    degrees: Vector,
) -> bool:
    """Keep at most the `latest` edges, unless that is -1. False if `row` holds a node that has no time."""
    frontier, starts, degrees = as_dense(frontier), as_dense(starts), as_dense(degrees)
    for at in range(len(frontier)):
        if at + _AHEAD < len(frontier):
            prefetch(row if are_of_nodes else times, starts[at + _AHEAD] + degrees[at + _AHEAD] // 2)
        limit, start = seed_time[frontier[at] >> node_bits], starts[at]
        low, end = start, start + degrees[at]
        while low < end:
            middle = (low + end) >> 1
            entry = row[middle] if are_of_nodes else middle
            if not 0 <= entry < len(times):
                return False
            if times[entry] <= limit:
                low = middle + 1
            else:
                end = middle
        start = start if latest < 0 else max(start, end - latest)
        starts[at] = start
        degrees[at] = end - start
    return True
