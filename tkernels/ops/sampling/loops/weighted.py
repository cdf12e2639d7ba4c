"""Sampling by weight. A node costs time in proportion to its degree, and memory in proportion to its count."""

from math import exp, inf, log
from typing import Any

from numba.types import boolean, float64, int64

from tkernels.cpu.compiling import inlined, loop
from tkernels.cpu.memory import VECTOR, Vector, as_dense, real_at
from tkernels.ops.sampling.loops.draws import step, uniform

# `keys` and `items` together are a heap with the largest key first.
Keys = Any


@inlined
def _replace_largest(keys: Keys, items: Vector, size: int, key: float, item: int) -> None:
    parent = 0
    while 2 * parent + 1 < size:
        left = 2 * parent + 1
        child = left + 1 if left + 1 < size and keys[left + 1] > keys[left] else left
        if keys[child] <= key:
            break
        keys[parent], items[parent] = keys[child], items[child]
        parent = child
    keys[parent], items[parent] = key, item


@inlined
def _sort_heap(keys: Keys, items: Vector, size: int) -> None:
    for last in range(size - 1, 0, -1):
        key, item = keys[last], items[last]
        keys[last], items[last] = keys[0], items[0]
        _replace_largest(keys, items, last, key, item)


@inlined
def _race(weights: Vector, state: Any, start: int, end: int, keys: Keys, items: Vector, count: int) -> None:
    """Each edge waits an exponential time at the rate of its weight, and the heap keeps the first to arrive."""
    longest_wait = inf
    for place in range(start, end):
        weight, chance = real_at(weights, place), uniform(step(state, place - start))
        # 1 - chance is below -log(chance), so most of a hub's edges need no logarithm.
        if weight > 0 and 1 - chance <= weight * longest_wait:
            key = log(-log(chance)) - log(weight)
            if key < keys[0]:
                _replace_largest(keys, items, count, key, place)
                longest_wait = exp(keys[0])


@inlined
def _meet_points(
    weights: Vector, start: int, end: int, keys: Keys, items: Vector, count: int, places: Vector, first: int
) -> None:
    """Draw `items[i]` takes the edge at which the running sum passes the share `keys[i]`, which rise, of the whole."""
    largest = total = running = 0.0
    for place in range(start, end):
        largest = max(largest, real_at(weights, place))
    for place in range(start, end):
        total += real_at(weights, place) / largest  # Scaled, so that the sum is finite.
    taken, place = start, start
    for point in range(count):
        while place < end and running <= keys[point] * total:
            running += real_at(weights, place) / largest
            taken = place if real_at(weights, place) > 0 else taken
            place += 1
        places[first + items[point]] = taken


@loop(VECTOR, VECTOR, VECTOR, VECTOR)
def count_positive(weights: Vector, starts: Vector, degrees: Vector, positive: Vector) -> None:
    for at in range(len(starts)):
        count = 0
        for place in range(starts[at], starts[at] + degrees[at]):
            count += real_at(weights, place) > 0
        positive[at] = count


@loop(VECTOR, VECTOR, VECTOR, VECTOR, int64, boolean, int64, int64, int64, float64[::1], VECTOR, VECTOR, VECTOR)
def choose_edges(
    weights: Vector,
    starts: Vector,
    degrees: Vector,
    counts: Vector,
    fanout: int,
    replace: bool,
    random_seed: int,
    stream: int,
    first_position: int,
    keys: Keys,
    items: Vector,
    places: Vector,
    owners: Vector,
) -> None:
    """As `sampling.choose_edges`. Unless `fanout` is -1, `keys` and `items` are scratch as long as any count."""
    items, places, owners = as_dense(items), as_dense(places), as_dense(owners)
    stream_state, first = step(step(random_seed, 0), stream), 0
    for at in range(len(starts)):
        start, end, count = starts[at], starts[at] + degrees[at], counts[at]
        state = step(stream_state, first_position + at)
        for edge in range(first, first + count):
            places[edge], owners[edge] = start, first_position + at
        if fanout < 0:
            edge = first
            for place in range(start, end):
                if real_at(weights, place) > 0 and edge < first + count:
                    places[edge] = place
                    edge += 1
        elif count > 0:
            for entry in range(count):
                keys[entry], items[entry] = inf, start
            if replace:
                for draw in range(count):
                    _replace_largest(keys, items, count, uniform(step(state, draw)), draw)
            else:
                _race(weights, state, start, end, keys, items, count)
            _sort_heap(keys, items, count)
            if replace:
                _meet_points(weights, start, end, keys, items, count, places, first)
            else:
                for entry in range(count):
                    places[first + entry] = items[entry]
        first += count
