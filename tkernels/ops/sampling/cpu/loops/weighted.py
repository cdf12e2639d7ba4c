"""Sampling by weight, as `sampling.weight_sums` describes it. A node costs memory in proportion to its count."""

from math import exp, expm1, inf, log, log1p
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.types import boolean, int64

from tkernels.cpu.compiling import inlined, loop, stage
from tkernels.cpu.memory import VECTOR, Vector, as_dense, real_at
from tkernels.ops.sampling.cpu.loops.draws import step, uniform
from tkernels.ops.sampling.cpu.loops.items import (
    COUNT,
    DEGREE,
    HIDDEN,
    MATRIX,
    START,
    STATE,
    TO_POSITION,
    TOO_MANY,
    Array,
    bounds_of,
    edges_taken,
    skipped_before,
)
from tkernels.ops.sampling.indexing.weight_sums import BRANCH_BITS, BRANCHES, HUB_EDGES_A_DRAW, LEVEL_SHIFT
from tkernels.ops.sampling.rules import FANOUT, IS_WEIGHTED

# `keys` and `items` together are a heap with the largest key first.
Keys = Any


@inlined
def _replace_largest(keys: Keys, items: Array, size: int, key: float, item: int) -> None:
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
def _sort_heap(keys: Keys, items: Array, size: int) -> None:
    for last in range(size - 1, 0, -1):
        key, item = keys[last], items[last]
        keys[last], items[last] = keys[0], items[0]
        _replace_largest(keys, items, last, key, item)


@stage
def _race(weights: Vector, state: Any, start: int, end: int, keys: Keys, items: Array, count: int) -> None:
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
    weights: Vector, start: int, end: int, keys: Keys, items: Array, count: int, places: Vector, first: int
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


@inlined
def _log_weight(weights: Vector, sums: Vector, level: int, block: int) -> float:
    if level == 0:
        return log(real_at(weights, block))
    for lower in range(1, level):
        block += len(weights) >> lower * BRANCH_BITS
    return float(real_at(sums, block))


@stage
def _race_down(
    weights: Vector, sums: Vector, state: Any, start: int, end: int, keys: Keys, items: Array, count: int
) -> None:
    """`_race` for a hub. The heap is the first `count` of `keys` and `items`, and the rest is scratch."""
    top, waits = 0, keys[2 * count :]
    while (end - start) >> (top + 1) * BRANCH_BITS:
        top += 1
    for level in range(top, -1, -1):
        low, high = -(-start >> level * BRANCH_BITS), end >> level * BRANCH_BITS
        inner_low, inner_high = -(-low // BRANCHES) * BRANCHES, high // BRANCHES * BRANCHES
        if level == top or inner_low >= inner_high:
            inner_low = inner_high = high
        for entry in range(count):
            keys[count + entry], items[count + entry] = keys[entry], items[entry]
            keys[entry], items[entry] = inf, start
        first_word = (level << LEVEL_SHIFT) - low
        for parent in range(count, 2 * count):
            if keys[parent] == inf:
                continue
            first, least = items[parent] * BRANCHES, inf
            for part in range(BRANCHES):
                wait = log(-log(uniform(step(state, first_word + first + part))))
                waits[part] = wait - _log_weight(weights, sums, level, first + part)
                least = min(least, waits[part])
            for part in range(BRANCHES):
                delay = waits[part] + log(-expm1(least - waits[part]))
                if delay < keys[0]:
                    key = max(keys[parent], delay) + log1p(exp(-abs(keys[parent] - delay)))
                    if key < keys[0]:
                        _replace_largest(keys, items, count, key, first + part)
        for outer in range(low, high - (inner_high - inner_low)):
            block = outer if outer < inner_low else outer + inner_high - inner_low
            key = log(-log(uniform(step(state, first_word + block)))) - _log_weight(weights, sums, level, block)
            if key < keys[0]:
                _replace_largest(keys, items, count, key, block)


@inlined
def _next_positive(weights: Vector, sums: Vector, place: int, end: int) -> int:
    """`end` if there is none. It skips whole blocks of zeros."""
    while place < end and not real_at(weights, place) > 0:
        level, size = 0, BRANCHES
        while len(sums) and place % size == 0 and place + size <= end:
            if _log_weight(weights, sums, level + 1, place // size) > -inf:
                break
            level, size = level + 1, size * BRANCHES
        place += size // BRANCHES
    return place


@inlined
def _choose_for_item(
    weights: Vector,
    sums: Vector,
    state: Any,
    start: int,
    end: int,
    fanout: int,
    replace: bool,
    keys: Keys,
    heap: Array,
    places: Vector,
    first: int,
    count: int,
) -> None:
    if fanout < 0:
        for edge in range(first, first + count):
            places[edge] = min(_next_positive(weights, sums, start, end), end - 1)
            start = places[edge] + 1
        return
    is_hub = len(sums) > 0 and end - start > HUB_EDGES_A_DRAW * fanout
    # With replacement, a hub runs a race with one winner for each draw.
    races, winners = (count, 1) if is_hub and replace else (1, count)
    for race in range(races):
        for entry in range(winners):
            keys[entry], heap[entry] = inf, start
        if is_hub:
            _race_down(weights, sums, step(state, race) if replace else state, start, end, keys, heap, winners)
        elif replace:
            for draw in range(count):
                _replace_largest(keys, heap, count, uniform(step(state, draw)), draw)
        else:
            _race(weights, state, start, end, keys, heap, count)
        _sort_heap(keys, heap, winners)
        if replace and not is_hub:
            _meet_points(weights, start, end, keys, heap, count, places, first)
        else:
            for entry in range(winners):
                places[first + race + entry] = heap[entry]


class Weights(NamedTuple):
    """A graph's weights and their sums, a call's hidden keys, and room for the weights that those leave to one item."""

    of_edges: Vector
    sums: Vector
    hidden: Vector
    tree_stride: int
    room: Vector
    nothing: Vector


_WEIGHTS = types.NamedTuple([VECTOR, VECTOR, VECTOR, int64, VECTOR, VECTOR], Weights)


@inlined
def _window(given: Weights, items: Array, at: int) -> tuple[Vector, Vector, int, int]:
    """The weights to draw from, their sums, and where the item's begin and end. With hidden edges they are a copy."""
    start, degree = items[START, at], items[DEGREE, at]
    if not (len(given.hidden) and items[HIDDEN, at]):
        return given.of_edges, given.sums, start, start + degree
    room = given.room
    for offset in range(degree):
        place = start + offset + skipped_before(items, at, offset, given.hidden, given.tree_stride)
        room[offset] = np.float64(real_at(given.of_edges, place)).view(np.int64)
    return room, given.nothing, 0, degree


@loop(_WEIGHTS, MATRIX, MATRIX, MATRIX, boolean)
def count_edges(given: Weights, items: Array, spans: Array, rules: Array, replace: bool) -> int:
    """Leave the edges of weight 0 out of the items' counts, and return their sum."""
    total = 0
    for rule in range(len(rules)):
        for at in range(*bounds_of(spans[rule])):
            if rules[rule, IS_WEIGHTED]:
                weights, sums, place, end = _window(given, items, at)
                positive = 0
                while positive < items[COUNT, at] and place < end:
                    place = _next_positive(weights, sums, place, end) + 1
                    positive += place <= end
                items[COUNT, at] = edges_taken(positive, rules[rule, FANOUT], replace)
            total = min(total + items[COUNT, at], TOO_MANY)
    return total


@loop(_WEIGHTS, MATRIX, MATRIX, MATRIX, boolean, VECTOR)
def choose_places(given: Weights, items: Array, spans: Array, rules: Array, replace: bool, places: Vector) -> None:
    """Those of the weighted items. Each is in its item's window even if the weights change meanwhile."""
    places, following = as_dense(places), 0
    for rule in range(len(rules)):
        fanout, most = rules[rule, FANOUT], 0
        for at in range(*bounds_of(spans[rule])):
            most = max(most, min(items[COUNT, at], fanout))
        keys, heap = np.empty(2 * most + BRANCHES, np.float64), np.empty(2 * most, np.int64)
        for at in range(*bounds_of(spans[rule])):
            count = items[COUNT, at]
            state, first, following = (
                step(spans[rule, STATE], at + spans[rule, TO_POSITION]),
                following,
                following + count,
            )
            if count == 0 or not rules[rule, IS_WEIGHTED]:
                continue
            weights, sums, start, end = _window(given, items, at)
            _choose_for_item(weights, sums, state, start, end, fanout, replace, keys, heap, places, first, count)
            for edge in range(first, following):
                places[edge] += items[START, at] - start
