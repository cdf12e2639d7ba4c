"""Which config to try next."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tkernels.autotune.searching.features import Features, nearest_point
from tkernels.autotune.searching.gaussian_process import Array
from tkernels.autotune.searching.models import FreshModel, StudyModel, TransferModel, speeds_of
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.core.space import Config, Point, Space, config_at, point_of

# The cost of each point tried, or None where it failed.
Costs: TypeAlias = Mapping[Point, float | None]

# With no earlier study to trust, a model needs this many results before it is worth asking.
OPENING_TRIALS = 5
# A grid with more combinations is sampled, not listed.
LARGEST_LISTED_GRID = 2**17
# A model chooses among this many points near the best, from anywhere, and of the earlier studies' favourites.
_NEAR, _DRAWN, _FAVOURITES = 300, 600, 400
# In a sampled grid, how far along one parameter the best point's neighbours are taken.
_REACH = 8
# The earlier studies may never have been near this optimum. So after this many trials every other one ignores them,
# and the rest look only for a large gain.
_TRUSTING_TRIALS, _LARGE_GAIN = 20, 1.25


@dataclass(frozen=True)
class Earlier:
    """A study of the same kernel at another size or on another GPU. Only the ratios of its costs are used."""

    trials: Sequence[TrialSummary]
    weight: float = 1.0


class Proposer:
    """Proposes `first`, then an opening, then what a model expects most from.

    It keeps no results of its own, so they may come from an earlier run or from other workers.
    """

    def __init__(self, space: Space, budget: int, seed: int, first: Sequence[Config] = ()) -> None:
        self.space, self._random = space, np.random.default_rng(seed)
        self._sizes = [len(values) for values in space.choices.values()]
        self._is_listed = space.listed is not None or math.prod(self._sizes) <= LARGEST_LISTED_GRID
        if self._is_listed:
            legal = [point_of(space, config) for config in space]
        else:
            drawn = self._random.integers(self._sizes, size=(LARGEST_LISTED_GRID, len(self._sizes)))
            legal = list(filter(self._is_legal, map(tuple, drawn.tolist())))
        self._given = [*dict.fromkeys(point_of(space, config) for config in first if config in space)]
        if not legal and not self._given:
            raise ValueError(f"no legal config was found in {space}")
        self._features = Features(space)
        self._fresh = FreshModel(self._features.count)
        self._transfer: TransferModel | None = None
        # The points to choose from, in random order, and for each a row of `_coordinates` and of `_merits`.
        self._points: list[Point] = []
        self._rows: dict[Point, int] = {}
        self._coordinates = np.empty((0, len(self._sizes)), dtype=np.int32)
        self._merits = np.empty((0, 0))
        self._favourites = np.empty(0, dtype=np.intp)
        self._nearby: dict[Point, NDArray[np.intp]] = {}
        self._add([*self._given, *(legal[at] for at in self._random.permutation(len(legal)))])
        self.size = len(self._points)
        self._is_exhaustive = self.size <= budget
        self._opening = self._points[: self.size if self._is_exhaustive else max(OPENING_TRIALS, len(self._given))]

    def _is_legal(self, point: Point) -> bool:
        return self.space.where is None or bool(self.space.where(config_at(self.space, point)))

    def _add(self, points: Iterable[Point]) -> None:
        if new := [point for point in dict.fromkeys(points) if point not in self._rows]:
            self._rows.update(zip(new, itertools.count(len(self._points))))
            self._points += new
            coordinates = np.array(new, dtype=np.int32)
            self._coordinates = np.vstack([self._coordinates, coordinates])
            if self._transfer is not None:
                self._merits = np.vstack([self._merits, self._guess(self._transfer, coordinates)])

    def _guess(self, transfer: TransferModel, coordinates: NDArray[np.int32]) -> Array:
        x = self._features(coordinates)
        return np.column_stack([study.merits(x) for study in transfer.studies])

    def learn_from(self, earlier: Iterable[Earlier]) -> None:
        """Let earlier studies guide the proposals. Call it once, before the first."""
        useful = (
            [] if self._is_exhaustive else [each for each in earlier if any(t.cost is not None for t in each.trials)]
        )
        if not useful:
            return
        models, measured = [], []
        for study in useful:
            points = [nearest_point(self.space, trial.config) for trial in study.trials]
            speeds = speeds_of([trial.cost for trial in study.trials])
            models.append(StudyModel(self._features(np.array(points)), speeds))
            # Of configs that fall on one point here, the fastest counts.
            measured.append({points[at]: speeds[at] for at in speeds.argsort() if self._is_legal(points[at])})
        self._add(itertools.chain(*measured))
        weights = np.array([study.weight for study in useful])
        self._transfer = TransferModel(models, weights / weights.sum())
        self._merits = self._guess(self._transfer, self._coordinates)
        for column, known in zip(self._merits.T, measured, strict=True):
            column[[self._rows[point] for point in known]] = np.square([*known.values()])
        rankings = np.argsort(-np.column_stack([self._merits @ weights, self._merits]), axis=0, kind="stable")
        self._favourites = rankings.ravel()[:_FAVOURITES]
        self._opening = [*dict.fromkeys([*self._given, self._points[self._favourites[0]]])]

    def certain(self, taken: Collection[Point]) -> list[Point]:
        """The next proposals, as far as no result can change them."""
        return [point for point in self._opening if point not in taken]

    def likely(self, costs: Costs, count: int) -> list[Point]:
        """Untried points that may well be proposed later: those nearest to the best so far."""
        near = (self._points[row] for row in self._around_best(costs))
        return list(itertools.islice((point for point in near if point not in costs), count))

    def propose(self, costs: Costs, busy: Collection[Point] = ()) -> Point:
        """A legal point that is neither tried nor `busy`. One must be left."""
        taken = {*costs, *busy}
        if opening := self.certain(taken):
            return opening[0]
        self._add(sorted(taken))
        at_random = next(point for point in self._points if point not in taken)
        # One random trial shows up earlier studies that mislead.
        if self._transfer is not None and len(taken) == len(self._opening) + 1:
            return at_random
        if all(cost is None for cost in costs.values()):
            favourites = (self._points[row] for row in self._favourites if len(costs) < OPENING_TRIALS)
            return next((point for point in favourites if point not in taken), at_random)
        drawn = self._random.integers(len(self._points), size=_DRAWN)
        considered = np.r_[self._around_best(costs), self._favourites, drawn, self._rows[at_random]]
        untried = np.setdiff1d(considered, [self._rows[point] for point in taken])
        tried, speeds = [self._rows[point] for point in costs], speeds_of([*costs.values()])
        x, new = (self._features(self._coordinates[rows]) for rows in (tried, untried))
        has_turn, goal = (True, 1.0) if len(taken) < _TRUSTING_TRIALS else (len(taken) % 2 == 1, _LARGE_GAIN)
        if self._transfer is not None and has_turn and self._transfer.is_telling(self._merits[tried], speeds):
            promise = self._transfer.promise(x, self._merits[tried], speeds, new, self._merits[untried], goal)
        elif self._transfer is not None and len(taken) <= OPENING_TRIALS:
            return at_random
        else:
            promise = self._fresh.promise(x, speeds, new)
        return self._points[int(untried[promise.argmax()])]

    def _around_best(self, costs: Costs) -> NDArray[np.intp]:
        """The rows of the points that differ from the best in the fewest parameters. Ties are in random order."""
        passed = {point: cost for point, cost in costs.items() if cost is not None}
        best = min(passed, key=passed.__getitem__, default=self._opening[-1])
        if best not in self._nearby:
            if not self._is_listed:
                self._add(filter(self._is_legal, self._steps_from(best)))
            self._nearby[best] = np.argsort((self._coordinates != best).sum(axis=1), kind="stable")[:_NEAR].copy()
        return self._nearby[best]

    def _steps_from(self, point: Point) -> Iterator[Point]:
        for axis, size in enumerate(self._sizes):
            for at in range(max(point[axis] - _REACH, 0), min(point[axis] + _REACH + 1, size)):
                yield (*point[:axis], at, *point[axis + 1 :])
