"""Which config to try next."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tkernels.core.space import Config, Point, Space, config_at, point_of

if TYPE_CHECKING:
    from tkernels.autotune.searching.sampler import CandidateSampler

# The cost of each point tried, or None where it failed.
Costs: TypeAlias = Mapping[Point, float | None]

# The sampler's model needs this many results before it is worth asking.
OPENING_TRIALS = 10
# A grid with more combinations is sampled, not listed.
LARGEST_LISTED_GRID = 2**17
# The sampler chooses among this many points near the best, and this many from anywhere.
_NEAR_CANDIDATES, _DRAWN_CANDIDATES = 400, 1200
# In a sampled grid, how far along one parameter the best point's neighbours are taken.
_REACH = 8
_SHORT_LIST = 4


class Proposer:
    """Proposes `first`, then a random opening, then what Optuna's Gaussian-process sampler expects most from.

    It keeps no results of its own, so they may come from an earlier run or from other workers.
    """

    def __init__(self, space: Space, budget: int, seed: int, first: Sequence[Config] = ()) -> None:
        self.space, self._seed = space, seed
        self._sizes = [len(values) for values in space.choices.values()]
        self._is_listed = space.listed is not None or math.prod(self._sizes) <= LARGEST_LISTED_GRID
        self._sampler: CandidateSampler | None = None
        self._traits = [(axis, trait) for axis, each in enumerate(space.choices.values()) for trait in _traits(each)]
        random = self._random = np.random.default_rng(seed)
        if space.listed is not None:
            grid = [point_of(space, config) for config in space.listed]
        elif self._is_listed:
            grid = list(itertools.product(*map(range, self._sizes)))
        else:
            grid = list(map(tuple, random.integers(self._sizes, size=(LARGEST_LISTED_GRID, len(self._sizes))).tolist()))
        shuffled = (grid[at] for at in random.permutation(len(grid)))
        given = [point_of(space, config) for config in first if config in space]
        self._points = list(dict.fromkeys([*given, *filter(self._is_legal, shuffled)]))
        if not self._points:
            raise ValueError(f"no legal config was found in {space}")
        self.size = len(self._points)
        self._coordinates = np.array(self._points, dtype=np.int32)
        self._opening = self._points[: budget if len(self._points) <= budget else min(budget, OPENING_TRIALS)]

    def _is_legal(self, point: Point) -> bool:
        return self.space.where is None or bool(self.space.where(config_at(self.space, point)))

    def propose(self, costs: Costs, busy: Collection[Point] = ()) -> Point | None:
        """A legal point that is neither tried nor `busy`, or None if there is none left."""
        taken = {*costs, *busy}
        if opening := self.certain(taken):
            return opening[0]
        untaken = next((point for point in self._points if point not in taken), None)
        if untaken is None or all(cost is None for cost in costs.values()):
            return untaken
        if self._sampler is None:
            from tkernels.autotune.searching.sampler import CandidateSampler

            self._sampler = CandidateSampler(self._seed)
        candidates = self._candidates(costs, taken) or [untaken]
        return candidates[self._sampler.choose(self._features([*costs]), [*costs.values()], self._features(candidates))]

    def certain(self, taken: Collection[Point]) -> list[Point]:
        """The next proposals, as far as no result can change them."""
        return [point for point in self._opening if point not in taken]

    def likely(self, costs: Costs, count: int) -> list[Point]:
        """Untried points that may well be proposed later: those nearest to the best so far."""
        return list(itertools.islice((point for point in self._around_best(costs) if point not in costs), count))

    def _around_best(self, costs: Costs) -> Iterator[Point]:
        """The legal points, from those that differ from the best in the fewest parameters. Ties are in random order."""
        passed = {point: cost for point, cost in costs.items() if cost is not None}
        best = min(passed, key=passed.__getitem__, default=self._points[0])
        if not self._is_listed:
            for axis, size in enumerate(self._sizes):
                positions = range(max(best[axis] - _REACH, 0), min(best[axis] + _REACH + 1, size))
                yield from filter(self._is_legal, ((*best[:axis], at, *best[axis + 1 :]) for at in positions))
        for at in np.argsort((self._coordinates != best).sum(axis=1), kind="stable"):
            yield self._points[at]

    def _candidates(self, costs: Costs, taken: Collection[Point]) -> list[Point]:
        near = itertools.islice(self._around_best(costs), _NEAR_CANDIDATES)
        drawn = self._random.choice(self.size, min(self.size, _DRAWN_CANDIDATES), replace=False)
        return [point for point in dict.fromkeys([*near, *(self._points[at] for at in drawn)]) if point not in taken]

    def _features(self, points: Sequence[Point]) -> NDArray[np.float64]:
        positions = np.array(points)
        return np.column_stack([trait[positions[:, axis]] for axis, trait in self._traits])


def _traits(values: Sequence[Any]) -> Iterator[NDArray[np.float64]]:
    """What the model is told of each of a parameter's choices, from 0 to 1."""
    traits = [list(range(len(values)))]
    # To a GPU, 64 is more like 128 than like 72, so a long list of sizes also gets each one's largest factor of two.
    sizes = [
        int(value) for value in values if isinstance(value, (int, float, np.integer)) and value > 0 and value % 1 == 0
    ]
    if len(sizes) == len(values) > _SHORT_LIST and any(size.bit_count() > 1 for size in sizes):
        traits.append([(size & -size).bit_length() for size in sizes])
    for trait in traits:
        if max(trait) > min(trait):
            yield (np.array(trait, dtype=np.float64) - min(trait)) / (max(trait) - min(trait))
