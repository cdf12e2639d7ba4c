"""Which configs another is compared with. A *witness* is as unlike it as can be, so that the two share no fault."""

from collections.abc import Sequence

from tkernels.core.space import Config, Point, listed_space, point_of
from tkernels.triton.calls import Call

# Each costs a compile. One or two are enough where the configs are every combination of some values.
_MOST_WITNESSES = 3


def witnesses_of(call: Call, config: Config, agreed: Sequence[Config], listed: Sequence[Config] = ()) -> list[Config]:
    """The tiling that is furthest from the config's, and those that add the least or greatest value of some constant.

    A block can be wrong by being too small or too large, and a witness on the same side may be wrong in the same way.
    They come from `agreed`. `listed` is only for a constant that has one value in all of those.
    """
    others = [other for other in (*agreed, *listed) if call.tiling(other) != call.tiling(config)]
    if not others:
        return []
    space = listed_space(dict(call.tiling(each)) for each in (config, *others))
    origin, *points = (point_of(space, dict(call.tiling(each))) for each in (config, *others))
    agreed_points = [point for other, point in zip(others, points, strict=True) if other in agreed]
    ranges = [max(len(values) - 1, 1) for values in space.choices.values()]

    def distance(point: Point) -> float:
        return sum(abs(to - at) / size for at, to, size in zip(origin, point, ranges, strict=True))

    # Each as the position of a constant, and of its value.
    extremes: set[tuple[int, int]] = set()
    for constant, own in enumerate(origin):
        values = {point[constant] for point in agreed_points} - {own} or {point[constant] for point in points}
        extremes |= {(constant, min(own, *values)), (constant, max(own, *values))}

    chosen = [max(agreed_points or points, key=distance)]
    while (missing := extremes.difference(*map(enumerate, (origin, *chosen)))) and len(chosen) < _MOST_WITNESSES:
        chosen.append(max(points, key=lambda point: (len(missing & set(enumerate(point))), point in agreed_points)))
    return [others[points.index(point)] for point in chosen]
