"""Proposes the next config to try.

A search starts with an *opening*, which no result can change, so that its configs can be compiled side by side:

- If the budget covers the whole space, all of it.
- With earlier studies, the configs that the caller gives, and then those studies' *favourite*.
- Otherwise the given configs, a few steps in one parameter from the first of them, and the middle of the space.
- If no config is given, the middle of the space and a few random configs.

After that, the models in `models.py` score some of the untried points, and the most promising is proposed.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tkernels.autotune.searching.features import Features, nearest_point
from tkernels.autotune.searching.gaussian_process import Array
from tkernels.autotune.searching.models import (
    FreshModel,
    KnownConfigs,
    StudyModel,
    TransferModel,
    chance_to_pass,
    speeds_of,
)
from tkernels.autotune.searching.openings import middle_row, step_rows
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.core.space import Config, Point, Space, config_at, point_of

# The cost of each point that was tried, or None where it failed.
Costs: TypeAlias = Mapping[Point, float | None]

# With no earlier study to rely on, a model needs this many results before it is worth asking.
OPENING_TRIALS = 5
# A grid with more combinations than this is sampled, and not listed.
LARGEST_LISTED_GRID = 2**17

# A model scores this many points near the best so far, from anywhere, and from the earlier studies' favourites.
_NEARBY_POINTS = 300
_RANDOM_POINTS = 600
_FAVOURITE_POINTS = 400
# In a sampled grid, the best point's neighbours reach this far along each parameter.
_REACH = 8

# The earlier studies may never have been near this search's optimum. So after this many trials, every second trial
# ignores them, and the others look only for a large gain in merit.
_TRUSTING_TRIALS = 20
_LARGE_GAIN = 1.25

# A given config is usually good, so a search that has one stays near its best at first. After this many trials, moving
# one feature across its whole range divides a point's promise by e. The pull fades with the cube of the trials.
_PULLED_TRIALS = 10
# A trial tells much about the points whose features differ from its own by less than this in all.
_SETTLED_DISTANCE = 0.3

# The favourite is confirmed if it is within a tolerance of the best: in some of the earlier studies, and in this one
# once a share of the budget has been timed.
_CONFIRMING_TOLERANCE = 1.02
_CONFIRMING_SHARE = 0.5
_LEAST_CONFIRMING_TRIALS = 6
_LEAST_CONFIRMING_STUDIES = 2


@dataclass(frozen=True)
class EarlierStudy:
    """A study of the same kernel at another size or on another GPU. Only the ratios of its costs are used."""

    trials: Sequence[TrialSummary]
    weight: float = 1.0


class Proposer:
    """Proposes the points of one search, starting with the legal configs in `first`.

    It keeps no results of its own and is given them for each proposal. So they may come from an earlier run, or from
    other processes.
    """

    def __init__(self, space: Space, budget: int, seed: int, first: Sequence[Config] = ()) -> None:
        self.space = space
        self._random = np.random.default_rng(seed)
        self._grid_shape = [len(values) for values in space.choices.values()]
        self._is_listed = space.listed is not None or math.prod(self._grid_shape) <= LARGEST_LISTED_GRID

        legal = self._legal_points()
        self._first = list(dict.fromkeys(point_of(space, config) for config in first if config in space))
        if not legal and not self._first:
            raise ValueError(f"no legal config was found in {space}")

        self._features = Features(space)
        self._fresh = FreshModel(self._features.count)
        self._transfer: TransferModel | None = None
        self._favourite: Point | None = None
        self._confirming_trials = max(_LEAST_CONFIRMING_TRIALS, _CONFIRMING_SHARE * budget)

        # The pool of points to choose from. A point's *row* is its position in `_points`, in `_coordinates`, which
        # holds the same as an array, and in `_merits`, which has a column for each earlier study.
        self._points: list[Point] = []
        self._row_of: dict[Point, int] = {}
        self._coordinates = np.empty((0, len(self._grid_shape)), dtype=np.int32)
        self._merits = np.empty((0, 0))
        # The rows that the earlier studies rate best, and a cache of the rows near each point that has been the best.
        self._favourite_rows = np.empty(0, dtype=np.intp)
        self._nearby_rows: dict[Point, NDArray[np.intp]] = {}
        # The rows that the last proposal of a model was preferred to, the most promising first.
        self._runners_up = np.empty(0, dtype=np.intp)

        # The pool is shuffled, so taking its next untried point is a random draw.
        shuffled = [legal[at] for at in self._random.permutation(len(legal))]
        self._add_to_pool([*self._first, *shuffled])
        self.size = len(self._points)
        self._is_exhaustive = self.size <= budget
        self._opening = list(self._points) if self._is_exhaustive else self._fresh_opening()

    def _fresh_opening(self) -> list[Point]:
        opening = list(self._first)
        if opening:
            self._add_neighbours(opening[0])
            steps = [self._points[row] for row in step_rows(self._coordinates, self._grid_shape, opening[0])]
            opening = list(dict.fromkeys([*opening, *steps]))[: max(OPENING_TRIALS, len(opening))]
        # The middle is the way out if the given config is poor, as the first of a list of all combinations is.
        opening.append(self._points[middle_row(self._coordinates, self._grid_shape)])

        with_random_points = list(dict.fromkeys([*opening, *self._points[:OPENING_TRIALS]]))
        return with_random_points[: max(OPENING_TRIALS, len(set(opening)))]

    # Proposing

    def propose(self, costs: Costs, busy: Collection[Point] = ()) -> Point:
        """Return a legal point that is neither tried nor `busy` in another process. At least one must be left."""
        taken = {*costs, *busy}
        opening = self.certain(taken)
        if opening:
            return opening[0]

        self._add_to_pool(sorted(taken))  # In a sampled grid, other processes may have tried points that we lack.
        random_point = next(point for point in self._points if point not in taken)
        if self._transfer is not None and len(taken) == len(self._opening) + 1:
            return random_point  # One early random trial shows whether the earlier studies mislead.

        if any(cost is not None for cost in costs.values()):
            return self._most_promising(costs, taken, random_point)

        # No config has passed yet, so there is nothing to fit a model to.
        if len(costs) < OPENING_TRIALS:
            for row in self._favourite_rows:
                if self._points[row] not in taken:
                    return self._points[int(row)]
        return random_point

    def _most_promising(self, costs: Costs, taken: Collection[Point], random_point: Point) -> Point:
        random_rows = self._random.integers(len(self._points), size=_RANDOM_POINTS)
        # The random point ensures that at least one of these is untried.
        considered = np.r_[self._rows_near_best(costs), self._favourite_rows, random_rows, self._row_of[random_point]]
        untried_rows = np.setdiff1d(considered, [self._row_of[point] for point in taken])
        tried_rows = [self._row_of[point] for point in costs]

        speeds = speeds_of(list(costs.values()))
        tried_features = self._features(self._coordinates[tried_rows])
        untried_features = self._features(self._coordinates[untried_rows])

        transfer = self._transfer
        is_trusting = len(taken) < _TRUSTING_TRIALS
        is_transfers_turn = is_trusting or len(taken) % 2 == 1
        if transfer is not None and is_transfers_turn and transfer.is_informative(self._merits[tried_rows], speeds):
            tried = KnownConfigs(tried_features, self._merits[tried_rows])
            untried = KnownConfigs(untried_features, self._merits[untried_rows])
            promise = transfer.promise(tried, speeds, untried, goal=1.0 if is_trusting else _LARGE_GAIN)
        elif transfer is not None and len(taken) <= OPENING_TRIALS:
            return random_point  # The earlier studies are no help, so make up for the opening that they cut short.
        else:
            promise = self._fresh.promise(tried_features, speeds, untried_features)
            if self._first:
                distances = np.abs(untried_features - tried_features[speeds.argmax()]).sum(axis=1)
                promise *= np.exp(-distances * (_PULLED_TRIALS / max(len(costs), OPENING_TRIALS)) ** 3)

        promise *= chance_to_pass(tried_features, speeds > 0, untried_features)
        chosen = promise.argmax()

        # The chosen point's result will settle most of the doubt about its neighbours, so they are poor guesses.
        gaps = np.abs(untried_features - untried_features[chosen]).sum(axis=1)
        promise_after = promise * (1 - np.exp(-((gaps / _SETTLED_DISTANCE) ** 2)))
        order = np.argsort(-promise_after, kind="stable")
        self._runners_up = untried_rows[order[order != chosen][:_NEARBY_POINTS]]
        return self._points[int(untried_rows[chosen])]

    def is_confirmed(self, costs: Costs) -> bool:
        """Whether the earlier studies' favourite has stood up to enough rivals here for the search to end early."""
        if self._favourite is None:
            return False
        merits = self._merits[self._row_of[self._favourite]]
        if np.count_nonzero(merits >= _CONFIRMING_TOLERANCE**-2) < _LEAST_CONFIRMING_STUDIES:
            return False
        passed = [cost for cost in costs.values() if cost is not None]
        favourites_cost = costs.get(self._favourite)
        if favourites_cost is None or len(passed) < self._confirming_trials:
            return False
        return favourites_cost <= _CONFIRMING_TOLERANCE * min(passed)

    # Looking ahead, so that configs can be compiled before they are proposed

    def certain(self, taken: Collection[Point]) -> list[Point]:
        """The next proposals that no result can change, which is what is left of the opening."""
        return [point for point in self._opening if point not in taken]

    def likely(self, costs: Costs, count: int) -> list[Point]:
        """Up to `count` untried points that may well be proposed later, the likeliest first.

        They are the runners-up of the last proposal. Before a model has made one, they are near the best so far.
        """
        if self._is_exhaustive:
            return []
        rows = self._runners_up
        if not len(rows):
            rows = self._favourite_rows if self._transfer is not None else self._rows_near_best(costs)
        points = (self._points[row] for row in rows)
        untried = dict.fromkeys(point for point in points if point not in costs and point not in self._opening)
        return list(itertools.islice(untried, count))

    # Earlier studies

    def learn_from(self, earlier: Iterable[EarlierStudy]) -> None:
        """Let earlier studies guide the proposals. Call it once, before the first proposal."""
        if self._is_exhaustive:
            return
        studies = [study for study in earlier if any(trial.cost is not None for trial in study.trials)]
        if not studies:
            return

        models = []
        measured_speeds = []
        for study in studies:
            points = [nearest_point(self.space, trial.config) for trial in study.trials]
            speeds = speeds_of([trial.cost for trial in study.trials])
            models.append(StudyModel(self._features(np.array(points)), speeds))
            # Several of its configs may fall on one point of this space. The fastest comes last, and so is kept.
            measured_speeds.append({points[at]: speeds[at] for at in speeds.argsort() if self._is_legal(points[at])})
        self._add_to_pool(itertools.chain(*measured_speeds))

        weights = np.array([study.weight for study in studies])
        self._transfer = TransferModel(models, weights / weights.sum())
        self._merits = self._predict_merits(self._transfer, self._coordinates)
        for column, speed_of in enumerate(measured_speeds):  # A measurement overrides the prediction.
            rows = [self._row_of[point] for point in speed_of]
            self._merits[rows, column] = np.square(list(speed_of.values()))

        # Rank the points by the blend of the studies, and by each study alone. The favourites are the first of every
        # ranking, then the second of every ranking, and so on.
        scores = np.column_stack([self._merits @ weights, self._merits])
        rankings = np.argsort(-scores, axis=0, kind="stable")
        self._favourite_rows = rankings.ravel()[:_FAVOURITE_POINTS]
        self._favourite = self._points[self._favourite_rows[0]]
        self._opening = list(dict.fromkeys([*self._first, self._favourite]))

    def _predict_merits(self, transfer: TransferModel, coordinates: NDArray[np.int32]) -> Array:
        features = self._features(coordinates)
        return np.column_stack([study.merits(features) for study in transfer.studies])

    # The pool

    def _legal_points(self) -> list[Point]:
        """All of the space's points, or for a large grid a random sample, which may hold repeats."""
        if self._is_listed:
            return [point_of(self.space, config) for config in self.space]
        drawn = self._random.integers(self._grid_shape, size=(LARGEST_LISTED_GRID, len(self._grid_shape)))
        return [point for point in map(tuple, drawn.tolist()) if self._is_legal(point)]

    def _is_legal(self, point: Point) -> bool:
        return self.space.where is None or bool(self.space.where(config_at(self.space, point)))

    def _add_to_pool(self, points: Iterable[Point]) -> None:
        new = [point for point in dict.fromkeys(points) if point not in self._row_of]
        if not new:
            return
        self._row_of.update(zip(new, itertools.count(len(self._points))))
        self._points += new

        coordinates = np.array(new, dtype=np.int32)
        self._coordinates = np.vstack([self._coordinates, coordinates])
        if self._transfer is not None:
            self._merits = np.vstack([self._merits, self._predict_merits(self._transfer, coordinates)])

    def _rows_near_best(self, costs: Costs) -> NDArray[np.intp]:
        """The rows of the points that differ from the best in the fewest parameters. Ties are in the pool's order."""
        passed = {point: cost for point, cost in costs.items() if cost is not None}
        best = min(passed, key=lambda point: passed[point], default=self._opening[0])

        if best not in self._nearby_rows:
            self._add_neighbours(best)
            differences = (self._coordinates != best).sum(axis=1)
            # The copy lets the rest of the sorted array be freed.
            self._nearby_rows[best] = np.argsort(differences, kind="stable")[:_NEARBY_POINTS].copy()
        return self._nearby_rows[best]

    def _add_neighbours(self, point: Point) -> None:
        if not self._is_listed:  # A sample of a large grid has hardly any of a point's neighbours.
            self._add_to_pool(filter(self._is_legal, self._neighbours_of(point)))

    def _neighbours_of(self, point: Point) -> Iterator[Point]:
        """Yield the points that differ from `point` in at most one parameter, and by at most `_REACH` positions."""
        for parameter, value_count in enumerate(self._grid_shape):
            start = max(point[parameter] - _REACH, 0)
            stop = min(point[parameter] + _REACH + 1, value_count)
            for position in range(start, stop):
                yield (*point[:parameter], position, *point[parameter + 1 :])
