"""Sampling by weight, by the race that `tkernels.ops.sampling.indexing.weight_sums` describes.

The leaders of a race are kept in a heap, so an item needs memory only for the edges that it gets, whatever its degree.
The heap is two arrays, `keys` and `values`, and has the largest key first.

A `@loop` is compiled where it is defined, so the two that Python calls come last.
"""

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
from tkernels.ops.sampling.indexing.weight_sums import BRANCH_BITS, BRANCHES, HUB_EDGES_PER_DRAW, LEVEL_SHIFT
from tkernels.ops.sampling.rules import FANOUT, IS_WEIGHTED


class Weights(NamedTuple):
    """A graph's weights, and what is needed to leave out those of hidden edges."""

    of_edges: Vector
    sums: Vector  # The graph's `log_weight_sums`. It is empty if the graph has none.
    hidden: Vector
    tree_stride: int
    visible_copy: Vector  # Scratch for the visible weights of one item, as the bits of float64 numbers.
    no_sums: Vector  # An empty vector, which stands for the sums of that copy.


_WEIGHTS = types.NamedTuple([VECTOR, VECTOR, VECTOR, int64, VECTOR, VECTOR], Weights)


# The heap


@inlined
def _replace_largest(keys: Array, values: Array, size: int, key: float, value: int) -> None:
    """Drop the heap's largest entry, and add this one."""
    parent = 0
    while 2 * parent + 1 < size:
        left = 2 * parent + 1
        child = left + 1 if left + 1 < size and keys[left + 1] > keys[left] else left
        if keys[child] <= key:
            break
        keys[parent], values[parent] = keys[child], values[child]
        parent = child
    keys[parent], values[parent] = key, value


@inlined
def _sort_heap(keys: Array, values: Array, size: int) -> None:
    """Turn the heap into a list with the smallest key first."""
    for last in range(size - 1, 0, -1):
        key, value = keys[last], values[last]
        keys[last], values[last] = keys[0], values[0]
        _replace_largest(keys, values, last, key, value)


# Drawing from the window from `start` to `end`


@stage
def _race(weights: Vector, state: Any, start: int, end: int, keys: Array, values: Array, count: int) -> None:
    """Run the race over every edge. The heap keeps the first `count` places to arrive, by the log of their wait."""
    longest_wait = inf
    for place in range(start, end):
        weight = real_at(weights, place)
        chance = uniform(step(state, place - start))
        # The wait is -log(chance) / weight, and 1 - chance is below -log(chance). So most edges of a long window are
        # ruled out without a logarithm.
        if weight > 0 and 1 - chance <= weight * longest_wait:
            key = log(-log(chance)) - log(weight)
            if key < keys[0]:
                _replace_largest(keys, values, count, key, place)
                longest_wait = exp(keys[0])


@inlined
def _draw_by_running_sum(
    weights: Vector, start: int, end: int, shares: Array, draws: Array, count: int, places: Vector, first: int
) -> None:
    """Draw with replacement, in one walk along the running sum of the weights.

    The draw `draws[i]` takes the edge at which that sum passes `shares[i]` of the total. The shares must be sorted.
    """
    # The weights are scaled by the largest, so that their sum is finite.
    largest = total = running = 0.0
    for place in range(start, end):
        largest = max(largest, real_at(weights, place))
    for place in range(start, end):
        total += real_at(weights, place) / largest

    last_positive = start
    place = start
    for at in range(count):
        while place < end and running <= shares[at] * total:
            running += real_at(weights, place) / largest
            last_positive = place if real_at(weights, place) > 0 else last_positive
            place += 1
        places[first + draws[at]] = last_positive


@inlined
def _log_weight(weights: Vector, sums: Vector, level: int, block: int) -> float:
    """The logarithm of a block's sum. A block of level 0 is one edge."""
    if level == 0:
        return log(real_at(weights, block))
    for lower in range(1, level):  # `sums` holds the levels end to end.
        block += len(weights) >> lower * BRANCH_BITS
    return float(real_at(sums, block))


@stage
def _race_down(
    weights: Vector, sums: Vector, state: Any, start: int, end: int, keys: Array, values: Array, count: int
) -> None:
    """`_race` for a hub, from the largest blocks down to the edges.

    The heap is the first `count` entries of `keys` and `values`. The next `count` hold the winners of the level above,
    and the rest of `keys` holds the waits of one block's parts.
    """
    waits = keys[2 * count :]
    top = 0
    while (end - start) >> (top + 1) * BRANCH_BITS:
        top += 1

    for level in range(top, -1, -1):
        # The blocks from `low` up to `high` lie wholly inside the window. So do the parents of the inner ones.
        bits = level * BRANCH_BITS
        low, high = -(-start >> bits), end >> bits
        inner_low = -(-low // BRANCHES) * BRANCHES
        inner_high = high // BRANCHES * BRANCHES
        if level == top or inner_low >= inner_high:
            inner_low = inner_high = high
        first_word = (level << LEVEL_SHIFT) - low

        # Set the last level's winners aside, and empty the heap.
        for entry in range(count):
            keys[count + entry], values[count + entry] = keys[entry], values[entry]
            keys[entry], values[entry] = inf, start

        # Split each winner into its parts, and shift their times so that the earliest arrives when the winner did.
        for parent in range(count, 2 * count):
            if keys[parent] == inf:
                continue
            first_part = values[parent] * BRANCHES
            least = inf
            for part in range(BRANCHES):
                wait = log(-log(uniform(step(state, first_word + first_part + part))))
                waits[part] = wait - _log_weight(weights, sums, level, first_part + part)
                least = min(least, waits[part])
            for part in range(BRANCHES):
                # With times kept as logarithms, these are `wait - least` and `parent + delay`.
                delay = waits[part] + log(-expm1(least - waits[part]))
                if delay < keys[0]:
                    key = max(keys[parent], delay) + log1p(exp(-abs(keys[parent] - delay)))
                    if key < keys[0]:
                        _replace_largest(keys, values, count, key, first_part + part)

        # The blocks on either side of the inner ones have no parent in the race, and join it now.
        num_inner = inner_high - inner_low
        for outer in range(low, high - num_inner):
            block = outer if outer < inner_low else outer + num_inner
            key = log(-log(uniform(step(state, first_word + block)))) - _log_weight(weights, sums, level, block)
            if key < keys[0]:
                _replace_largest(keys, values, count, key, block)


@inlined
def _next_positive(weights: Vector, sums: Vector, place: int, end: int) -> int:
    """The first place from `place` on whose weight is above 0, or `end` if there is none."""
    while place < end and not real_at(weights, place) > 0:
        # Skip the largest block that starts here and holds only zeros, or else this one edge.
        level, size = 0, BRANCHES
        while len(sums) and place % size == 0 and place + size <= end:
            if _log_weight(weights, sums, level + 1, place // size) > -inf:
                break
            level += 1
            size *= BRANCHES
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
    keys: Array,
    values: Array,
    places: Vector,
    first: int,
    count: int,
) -> None:
    """Write one item's `count` places, from `places[first]` on. `keys` and `values` are scratch for the heap."""
    if fanout < 0:
        for edge in range(first, first + count):
            places[edge] = min(_next_positive(weights, sums, start, end), end - 1)
            start = places[edge] + 1
        return

    is_hub = len(sums) > 0 and end - start > HUB_EDGES_PER_DRAW * fanout
    # With replacement, each of a hub's draws is a race of its own, with one winner.
    races, winners = (count, 1) if is_hub and replace else (1, count)
    for race in range(races):
        for entry in range(winners):
            keys[entry], values[entry] = inf, start

        if is_hub:
            race_state = step(state, race) if replace else state
            _race_down(weights, sums, race_state, start, end, keys, values, winners)
        elif replace:  # The heap only serves to sort the draws' random shares.
            for draw in range(count):
                _replace_largest(keys, values, count, uniform(step(state, draw)), draw)
        else:
            _race(weights, state, start, end, keys, values, count)
        _sort_heap(keys, values, winners)

        if replace and not is_hub:
            _draw_by_running_sum(weights, start, end, keys, values, count, places, first)
        else:
            for entry in range(winners):
                places[first + race + entry] = values[entry]


# A hop's items


@inlined
def _window(given: Weights, items: Array, at: int) -> tuple[Vector, Vector, int, int]:
    """The weights that an item draws from, their sums, and the start and end of its window in them.

    An item with hidden edges gets a copy of its visible weights.
    """
    start, degree = items[START, at], items[DEGREE, at]
    if not (len(given.hidden) and items[HIDDEN, at]):
        return given.of_edges, given.sums, start, start + degree

    copy = given.visible_copy
    for offset in range(degree):
        place = start + offset + skipped_before(items, at, offset, given.hidden, given.tree_stride)
        copy[offset] = np.float64(real_at(given.of_edges, place)).view(np.int64)
    return copy, given.no_sums, 0, degree


@loop(_WEIGHTS, MATRIX, MATRIX, MATRIX, boolean)
def count_edges(given: Weights, items: Array, spans: Array, rules: Array, replace: bool) -> int:
    """Correct the items' counts, because an edge of weight 0 is never taken. Return the hop's count of edges."""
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
    """Write the places of the weighted rules' edges, and leave room for those of the other rules.

    Each place lies in its item's window, even if another thread changes the weights meanwhile.
    """
    places = as_dense(places)
    taken = 0
    for rule in range(len(rules)):
        fanout = rules[rule, FANOUT]
        heap_size = 0
        for at in range(*bounds_of(spans[rule])):
            heap_size = max(heap_size, min(items[COUNT, at], fanout))
        # `_race_down` needs the room after the heap.
        keys = np.empty(2 * heap_size + BRANCHES, np.float64)
        values = np.empty(2 * heap_size, np.int64)

        for at in range(*bounds_of(spans[rule])):
            count = items[COUNT, at]
            first = taken
            taken += count
            if count == 0 or not rules[rule, IS_WEIGHTED]:
                continue
            state = step(spans[rule, STATE], at + spans[rule, TO_POSITION])
            weights, sums, start, end = _window(given, items, at)
            _choose_for_item(weights, sums, state, start, end, fanout, replace, keys, values, places, first, count)
            # A copy of the weights starts at 0, so its places are moved back into the item's window.
            for edge in range(first, taken):
                places[edge] += items[START, at] - start
