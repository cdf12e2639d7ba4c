"""Benchmark the search on spaces that were measured in full: `python -m tkernels.autotune.replay FILE.csv ...`.

A file has a column for each parameter and then `time_ms`, empty where the config failed. A combination with no row is
illegal. Files with the same columns are a family: one kernel on several GPUs, or at several sizes.
"""

import argparse
import csv
import math
import random
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from tkernels.autotune.searching.search import SearchResult, search
from tkernels.core.space import Config, listed_space

BUDGETS = (20, 40, 80)
# For each way to search, the numbers of configs after which it is scored.
FROM_NOTHING = {"search": BUDGETS, "random": BUDGETS}
TRANSFER = {"earlier": (5, 10, 20, 80), "search": (10, 20, 40, 80), "shuffled": (20, 40), "reversed": (20, 40)}


class _AtOptimum(BaseException):
    """Ends a search whose score no further trial can change."""


class Landscape:
    def __init__(self, path: Path) -> None:
        with path.open(newline="", encoding="utf-8-sig") as file:
            header, *rows = filter(None, csv.reader(file))
        if header[-1] != "time_ms":
            raise ValueError(f"{path}: the last column must be time_ms, not {header[-1]}")
        self.name = path.stem
        self.times = {tuple(map(float, row[:-1])): float(row[-1] or math.inf) for row in rows}
        self.space = listed_space(dict(zip(header, values, strict=False)) for values in self.times)
        self.optimum = min(self.times.values())
        self.study = cache(lambda seed: search(self.space, self.measure, budget=max(BUDGETS), seed=seed))

    def measure(self, config: Config) -> float:
        return self.times[tuple(config.values())]

    def searched(self, seed: int, budget: int = max(BUDGETS), earlier: Sequence[SearchResult] = ()) -> list[float]:
        # The proposals do not depend on the budget, so a short search is the start of a long one.
        times: list[float] = []

        def measure(config: Config) -> float:
            times.append(self.measure(config))
            if times[-1] == self.optimum:
                raise _AtOptimum
            return times[-1]

        with suppress(_AtOptimum):
            search(self.space, measure, budget=budget, seed=seed, earlier=earlier)
        return times

    def drawn(self, seed: int) -> list[float]:
        return random.Random(seed).sample(list(self.times.values()), min(max(BUDGETS), len(self.times)))

    def shuffled(self, seed: int) -> SearchResult:
        """Its study with the times given to random configs, so that not even the choice of configs is a hint."""
        study = self.study(seed)
        configs = random.Random(f"{self.name} {seed}").sample(self.space.listed or [], len(study.trials))
        return replace(study, trials=[replace(t, config=c) for t, c in zip(study.trials, configs, strict=True)])

    def reversed(self, seed: int) -> SearchResult:
        """Its study with the slowest config's time given to the fastest, and so on."""
        study = self.study(seed)
        ranked = sorted(study.trials, key=lambda trial: trial.cost or math.inf)
        return replace(study, trials=[replace(t, config=o.config) for t, o in zip(ranked, ranked[::-1], strict=True)])

    def ratios(self, runs: Sequence[list[float]], budgets: Sequence[int] = BUDGETS) -> list[float]:
        """For each budget, the median over the runs of the best time found over the best there is."""
        return [statistics.median(min(times[:budget]) for times in runs) / self.optimum for budget in budgets]


def _run(way: str, budget: int, landscape: Landscape, family: Sequence[Landscape], seed: int) -> list[float]:
    if way == "random":
        return landscape.drawn(seed)
    if way == "search" and family:  # The others need this study in full anyway.
        return [landscape.measure(trial.config) for trial in landscape.study(seed).trials]
    if way == "search":
        return landscape.searched(seed)
    earlier = [getattr(other, "study" if way == "earlier" else way)(seed) for other in family]
    # With the same seed it would draw the very configs that they drew.
    return landscape.searched(seed + 2**16, budget, earlier)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--transfer", action="store_true", help="start each search from its family's studies")
    options = parser.parse_args(argv)

    def show(name: str, cells: Sequence[object]) -> None:
        print(f"{name:24}", *(f"{cell:>11}" for cell in cells), flush=True)

    ways = TRANSFER if options.transfer else FROM_NOTHING
    show("best found / optimum", [f"{way} {budget}" for way, budgets in ways.items() for budget in budgets])
    landscapes, rows = [*map(Landscape, options.files)], list[list[float]]()
    for landscape in landscapes:
        names = landscape.space.choices.keys()
        family = [other for other in landscapes if other is not landscape and other.space.choices.keys() == names]
        if options.transfer and not family:
            parser.error(f"no other file has the columns of {landscape.name}")
        rows.append([])
        for way, budgets in ways.items():
            runs = [_run(way, max(budgets), landscape, family * options.transfer, s) for s in range(options.seeds)]
            rows[-1] += landscape.ratios(runs, budgets)
        show(landscape.name, [f"{ratio:.3f}" for ratio in rows[-1]])
    show("geometric mean", [f"{statistics.geometric_mean(column):.3f}" for column in zip(*rows, strict=True)])


if __name__ == "__main__":
    main()
