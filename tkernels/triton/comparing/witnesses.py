"""Picks the witnesses of a config: configs whose tilings are so unlike its own that they should share no fault.

Here a tiling is a *point*. For each constant, the point holds the position of its value among that constant's values.
"""

from collections.abc import Sequence
from typing import TypeAlias

from tkernels.core.space import Config, Point, listed_space, point_of
from tkernels.triton.calls import KernelCall

# Each witness costs a compile. One or two are enough where the configs are every combination of some values.
_MOST_WITNESSES = 3

# One constant at one value: the position of the constant in a point, and the position of the value.
_Coordinate: TypeAlias = tuple[int, int]


def witnesses_of(
    call: KernelCall, config: Config, agreed: Sequence[Config], listed: Sequence[Config] = ()
) -> list[Config]:
    """Return the config with the furthest tiling, and then others until each constant's extremes are covered.

    A block can be wrong by being too small or too large, and a witness on the same side may be wrong in the same way.
    So the config and its witnesses should together have the least and the greatest value of every constant.

    Args:
        agreed: The configs that are known to agree with `config`. They are preferred.
        listed: Further configs. They matter where `agreed` has no other value of some constant.
    """
    others = [other for other in (*agreed, *listed) if call.tiling(other) != call.tiling(config)]
    if not others:
        return []

    tilings = [dict(call.tiling(each)) for each in (config, *others)]
    space = listed_space(tilings)
    origin, *points = [point_of(space, tiling) for tiling in tilings]
    agreed_points = [point for other, point in zip(others, points, strict=True) if other in agreed]

    # Dividing by these makes each constant count the same, however many values it has.
    spans = [max(len(values) - 1, 1) for values in space.choices.values()]

    def distance(point: Point) -> float:
        return sum(abs(theirs - ours) / span for ours, theirs, span in zip(origin, point, spans, strict=True))

    furthest = max(agreed_points or points, key=distance)
    chosen = [furthest]
    missing = _extremes(origin, points, agreed_points) - _coordinates(origin) - _coordinates(furthest)
    while missing and len(chosen) < _MOST_WITNESSES:
        covers_most = max(points, key=lambda point: (len(missing & _coordinates(point)), point in agreed_points))
        chosen.append(covers_most)
        missing -= _coordinates(covers_most)
    return [others[points.index(point)] for point in chosen]


def _coordinates(point: Point) -> set[_Coordinate]:
    return set(enumerate(point))


def _extremes(origin: Point, points: Sequence[Point], agreed_points: Sequence[Point]) -> set[_Coordinate]:
    """Each constant's least and greatest value, over the agreed points if it varies there, or else over all."""
    extremes = set()
    for constant, own_value in enumerate(origin):
        values = {point[constant] for point in agreed_points} - {own_value}
        if not values:
            values = {point[constant] for point in points}
        values.add(own_value)
        extremes.add((constant, min(values)))
        extremes.add((constant, max(values)))
    return extremes
