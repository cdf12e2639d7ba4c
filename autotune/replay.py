"""Benchmark the autotuner's search, by replaying it on spaces in which every config has been measured already.

    python -m tkernels.autotune.replay [--seeds N] [--first VALUES] [--transfer] FILE.csv ...

It needs no GPU. Each file is one space. It has a column for each parameter and then a column `time_ms`, which is empty
where the config failed. A combination of values that has no row is illegal.

Each figure is the best time found within some number of trials, divided by the best time in the file, so 1.000 is
perfect. It is the median over the seeds. The columns name these strategies:

    search      the autotuner's search, starting from nothing, or from the config that --first gives
    free        the same search, with failed configs free of the budget, as those that do not compile are in tuning
    random      configs drawn at random, as a baseline

Files with the same columns are a family: one kernel on several GPUs, or at several sizes. With --transfer, `search` is
compared with searches that start from the studies of the rest of the family:

    earlier     those studies as they are
    shuffled    those studies with their times given to random configs, so that they say nothing
    reversed    those studies with their ranking reversed, so that they mislead
"""

import argparse
import csv
import math
import random
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tkernels.autotune.searching.search import SearchResult, search
from tkernels.autotune.storing.progress import FREE_UNFIT_PER_CONFIG, budget_used
from tkernels.core.space import Config, listed_space

BUDGETS = (20, 40, 80)
# For each strategy, the numbers of trials after which it is scored.
FROM_NOTHING = {"search": BUDGETS, "free": BUDGETS[:1], "random": BUDGETS}
TRANSFER = {"earlier": (5, 10, 20, 80), "search": (10, 20, 40, 80), "shuffled": (20, 40), "reversed": (20, 40)}
# Added to the seed of a search that starts from other studies. With their seed, it would repeat their draws.
_TRANSFER_SEED_OFFSET = 2**16


class _AtOptimum(BaseException):
    """Ends a search whose score no further trial can change. An `Exception` would count as a failed trial."""


class Landscape:
    """One file: a space, and the time of each of its configs. The time of a config that failed is infinite."""

    def __init__(self, path: Path, first: Sequence[float] = ()) -> None:
        with path.open(newline="", encoding="utf-8-sig") as file:
            lines = [line for line in csv.reader(file) if line]
        if len(lines) < 2:
            raise ValueError(f"{path}: it must have a header, and then a row for each config")
        (*parameters, last_column), *rows = lines
        if last_column != "time_ms":
            raise ValueError(f"{path}: the last column must be time_ms, not {last_column}")

        self.name = path.stem
        self.times: dict[tuple[float, ...], float] = {}
        try:
            for *values, time in rows:
                self.times[tuple(map(float, values))] = float(time) if time else math.inf
        except ValueError as error:
            raise ValueError(f"{path}: every cell must be a number ({error})") from None
        self.space = listed_space(dict(zip(parameters, values, strict=False)) for values in self.times)
        self.optimum = min(self.times.values())
        if first and tuple(first) not in self.times:
            raise ValueError(f"{path}: it has no row for the first config, whose values are for {','.join(parameters)}")
        self._first = [dict(zip(parameters, first, strict=True))] if first else []
        self._studies: dict[int, SearchResult] = {}

    def measure(self, config: Config) -> float:
        return self.times[tuple(config.values())]

    # A *run* is the list of the times that a strategy met, in order.

    def searched(self, seed: int, budget: int = max(BUDGETS), earlier: Sequence[SearchResult] = ()) -> list[float]:
        """Return a run of the search. Proposals do not depend on the budget, so it also stands for shorter runs."""
        times: list[float] = []

        def measure(config: Config) -> float:
            time = self.measure(config)
            times.append(time)
            if time == self.optimum:
                raise _AtOptimum
            return time

        with suppress(_AtOptimum):
            search(self.space, measure, budget=budget, seed=seed, first=self._first, earlier=earlier)
        return times

    def drawn(self, seed: int) -> list[float]:
        """Return a run of random configs."""
        times = list(self.times.values())
        return random.Random(seed).sample(times, min(max(BUDGETS), len(times)))

    def ratios(self, runs: Sequence[list[float]], budgets: Sequence[int] = BUDGETS) -> list[float]:
        """For each budget, take the median over the runs of the best time found, and divide it by the optimum."""
        ratios = []
        for budget in budgets:
            best_times = [min(run[:budget]) for run in runs]
            ratios.append(statistics.median(best_times) / self.optimum)
        return ratios

    # The studies that the rest of the family starts from.

    def study(self, seed: int) -> SearchResult:
        """Return a search with the full budget. It is cached."""
        if seed not in self._studies:
            self._studies[seed] = search(self.space, self.measure, budget=max(BUDGETS), seed=seed, first=self._first)
        return self._studies[seed]

    def shuffled(self, seed: int) -> SearchResult:
        """Return the study with its times given to random configs, so that not even its choice of configs is a hint."""
        study = self.study(seed)
        configs = random.Random(f"{self.name} {seed}").sample(self.space.listed or [], len(study.trials))
        trials = [replace(trial, config=config) for trial, config in zip(study.trials, configs, strict=True)]
        return replace(study, trials=trials)

    def reversed(self, seed: int) -> SearchResult:
        """Return the study with the fastest config's time given to the slowest, and so on."""
        study = self.study(seed)
        ranked = sorted(study.trials, key=lambda trial: trial.cost or math.inf)
        trials = [replace(trial, config=opposite.config) for trial, opposite in zip(ranked, ranked[::-1], strict=True)]
        return replace(study, trials=trials)


_EARLIER_STUDY = {"earlier": Landscape.study, "shuffled": Landscape.shuffled, "reversed": Landscape.reversed}


def _run(strategy: str, landscape: Landscape, family: Sequence[Landscape], *, budget: int, seed: int) -> list[float]:
    if strategy == "random":
        return landscape.drawn(seed)
    if strategy == "free":
        return _without_free_failures(landscape.searched(seed, (1 + FREE_UNFIT_PER_CONFIG) * budget), budget)
    if strategy == "search" and family:  # The rest of the family needs this study in full anyway.
        return [landscape.measure(trial.config) for trial in landscape.study(seed).trials]
    if strategy == "search":
        return landscape.searched(seed)

    earlier = [_EARLIER_STUDY[strategy](other, seed) for other in family]
    return landscape.searched(seed + _TRANSFER_SEED_OFFSET, budget, earlier)


def _without_free_failures(run: list[float], budget: int) -> list[float]:
    """The times that tuning would have measured before it had used its budget."""
    tried: list[float] = []
    for time in run:
        if budget_used(len(tried), unfit=tried.count(math.inf)) < budget:
            tried.append(time)
    return [time for time in tried if time < math.inf] or [math.inf]


def _family_of(landscape: Landscape, landscapes: Sequence[Landscape]) -> list[Landscape]:
    parameters = landscape.space.choices.keys()
    return [other for other in landscapes if other is not landscape and other.space.choices.keys() == parameters]


def _print_row(name: str, cells: Sequence[str]) -> None:
    print(f"{name:24}", *(f"{cell:>11}" for cell in cells), flush=True)


def _numbers(text: str) -> list[float]:
    return [float(value) for value in text.split(",")]


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tkernels.autotune.replay",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.csv", help="a space with the time of each config")
    parser.add_argument("--seeds", type=int, default=30, metavar="N", help="the runs of each strategy (default: 30)")
    parser.add_argument(
        "--first", type=_numbers, default=(), metavar="VALUES", help="a config to start from, such as 128,64,4"
    )
    parser.add_argument("--transfer", action="store_true", help="start each search from its family's studies")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _argument_parser()
    options = parser.parse_args(argv)
    if options.seeds < 1:
        parser.error(f"--seeds must be at least 1, not {options.seeds}")
    try:
        landscapes = [Landscape(path, options.first) for path in options.files]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    strategies = TRANSFER if options.transfer else FROM_NOTHING
    headings = [f"{strategy} {budget}" for strategy, budgets in strategies.items() for budget in budgets]
    _print_row("best found / optimum", headings)

    rows = []
    for landscape in landscapes:
        family = _family_of(landscape, landscapes) if options.transfer else []
        if options.transfer and not family:
            parser.error(f"--transfer needs another file with the same columns as {landscape.name}")

        row = []
        for strategy, budgets in strategies.items():
            runs = [_run(strategy, landscape, family, budget=max(budgets), seed=seed) for seed in range(options.seeds)]
            row += landscape.ratios(runs, budgets)
        _print_row(landscape.name, [f"{ratio:.3f}" for ratio in row])
        rows.append(row)

    means = [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]
    _print_row("geometric mean", [f"{mean:.3f}" for mean in means])


if __name__ == "__main__":
    main()
