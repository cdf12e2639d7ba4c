"""`tkernels check`: the sizes, layouts and configs at which each example of an op is compared with its reference."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.declaration import Example
from tkernels.core.inference import bytes_of_each_tensor
from tkernels.core.space import Config
from tkernels.testing.check import blame, config_coverage, full_size, running, sizes, variants
from tkernels.testing.check.blame import WrongError
from tkernels.testing.check.config_coverage import Candidate, Coverage, autotuners_steered, candidate_of
from tkernels.testing.check.examiner import Draw, Examiner
from tkernels.testing.check.forking import in_processes
from tkernels.testing.check.outcome import Outcome
from tkernels.testing.check.untouched import LargeTensorsUntouched
from tkernels.testing.memory import SimulationError, UnwrittenError
from tkernels.testing.standin.device import compile_for

# The most bytes, of arguments and results together, of an example that a CPU runs at its own size.
LARGEST_EXECUTED = 2**28
# Looking for races takes some thirty times the memory of the data.
LARGEST_RACED = 2**26


@dataclass(frozen=True)
class _Settings:
    target: str | None
    seed: int
    limit: float | None
    processes: int
    progress: Callable[[str], None]


class _Derived(NamedTuple):
    """Arguments in order of preference, as the op may refuse some. `cut` is the length that was made odd."""

    name: str
    draws: Sequence[Draw]
    cut: int | None = None


@dataclass(eq=False)
class _Size:
    """Arguments that the default config got right. The example's own have no name."""

    name: str | None
    draw: Draw
    coverage: Coverage


class _Run(NamedTuple):
    size: _Size
    config: Config | None
    picks: list[Candidate]


class _Check:
    def __init__(self, op: Op, example: Example, settings: _Settings) -> None:
        self.op, self.example, self.settings, self.seed = op, example, settings, settings.seed
        self.outcome = Outcome(op.name, {} if callable(example) else example)
        self.examiner = Examiner(op, self.outcome, settings.target, self.seed, schedule=1000 * self.seed)
        self.on_gpu = self.examiner.on_gpu

    def run(self) -> Outcome:
        self.settings.progress(f"{self.op.name}: the default config")
        with self.examiner.failing():
            is_runnable = (self.on_gpu and self.settings.target is None) or self._at_full_size()
            if is_runnable and (accepted := self._at_each_size()):
                self._with_other_configs(accepted)
            if self.op.cpu is not None and self.outcome.calls and not self.outcome.ran_cpu:
                self.outcome.unchecked["cpu="] = "it left every call to torch; add an example that it takes"
            if self.outcome.most_programs == 1:
                self.outcome.unchecked["several programs"] = "every launch had one; add a larger example"
        return self.outcome

    def _side_by_side(self, what: str, works: Sequence[Callable[[Examiner], Any]]) -> list[tuple[Outcome, Any]]:
        """Give each an examiner of its own, perhaps in another process. Return what each found, and returned."""

        def apart(at: int) -> tuple[Outcome, Any]:
            outcome, result = Outcome(self.op.name, self.outcome.key), None
            examiner = replace(self.examiner, outcome=outcome, schedule=self.examiner.schedule + at)
            with examiner.failing():
                result = works[at](examiner)
            return outcome, result

        found, jobs = [], [partial(apart, at) for at in range(len(works))]
        with in_processes(jobs, 1 if self.on_gpu else self.settings.processes) as results:
            for outcome, result in results:
                self.outcome.add(outcome)
                if outcome.failure is not None:
                    raise WrongError(outcome.failure)
                found.append((outcome, result))
                self.settings.progress(f"{self.op.name}: {len(found)} of {len(works)} {what}")
        self.examiner.schedule += len(works)
        return found

    def _at_full_size(self) -> bool:
        """Compile the example, and follow its far offsets. False if it is too large to run and cannot be shrunk."""
        op, examiner, size = self.op, self.examiner, 0
        # The large arguments are zeros here and no kernel runs, which the op's own code need not survive.
        with examiner.part("the declared size"), LargeTensorsUntouched():  # type: ignore[no-untyped-call]
            args = op.example_arguments(self.example, torch.device("cpu"), self.seed)
            if callable(self.example):
                self.outcome.key = op.key(*args)
            size, config = bytes_of_each_tensor(args, op.meta(*args)), op.default_for(op.key(*args))
            with examiner.judging(f"at the declared size, with {keys.describe(config)}"):
                try:
                    self.outcome.facts = compile_for(
                        self.settings.target or "sm_90", op.kernels.run_config, config, args
                    )
                except Exception as error:
                    if not blame.passed_through(error, "/triton/compiler/"):
                        raise
                    raise AssertionError(f"it does not compile: {blame.one_line(error)}") from error
                if not self.on_gpu and full_size.passes_int32(op, args):
                    with examiner.part("offsets past 2^31", lambda error: isinstance(error, SimulationError)):
                        full_size.check_offsets(op, config, args)
        if callable(self.example) and size > LARGEST_RACED and not self.on_gpu:
            part = "the results" if size > LARGEST_EXECUTED else "races"
            self.outcome.unchecked[part] = f"{size:,} bytes are too many for a CPU; add a smaller example"
            examiner.seeks_races = False
            return size <= LARGEST_EXECUTED
        return True

    def _draws(self, examples: Sequence[Example]) -> list[Draw]:
        where = torch.device("cuda" if self.on_gpu else "cpu")
        return [partial(self.op.example_arguments, example, where) for example in examples]

    def _at_each_size(self) -> list[_Size]:
        """Run the default config, and return the sizes that the op took."""
        is_whole, accepted = self.on_gpu or callable(self.example), []
        # Where the declared size compiles, an error at another is the op's way of refusing it.
        with self.examiner.part("the results", lambda error: is_whole or not self.outcome.facts):
            draws = self._draws([self.example] if is_whole else sizes.balanced(self.outcome.key))
            at = self.examiner.default_config(draws, is_main=True)
            accepted.append(_Size(None, draws[at], copy.deepcopy(self.outcome.coverage)))
        derived = [*self._long_sizes(), *(self._variants_of(accepted[0].draw) if accepted else ())]
        found = self._side_by_side("sizes and layouts", [partial(self._at_derived, each) for each in derived])
        for each, (outcome, place) in zip(derived, found, strict=True):
            if place is not None:
                accepted.append(_Size(each.name, each.draws[place], outcome.coverage))
        return accepted

    def _long_sizes(self) -> Iterator[_Derived]:
        for name, candidates in () if callable(self.example) else sizes.long_in_turn(self.example):
            yield _Derived(f"a long {name}", self._draws(candidates))

    def _variants_of(self, main: Draw) -> Iterator[_Derived]:
        def changed(change: Callable[[Sequence[Any]], Sequence[Any]]) -> list[Draw]:
            return [lambda seed: change(main(seed))]

        args = main(self.seed)
        for length in variants.even_lengths(args) if callable(self.example) else ():
            cut = partial(variants.cut_by_one, self.op.reference, length)
            yield _Derived(f"the size {length - 1} in place of {length}", changed(cut), length)
        # Any other launcher is given contiguous copies.
        for name, layout in (variants.layouts_for(args) if self.op.strided else {}).items():
            yield _Derived(name, changed(layout))

    def _at_derived(self, derived: _Derived, examiner: Examiner) -> int | None:
        with examiner.refusable(derived.name):
            try:
                return examiner.default_config(derived.draws, is_main=False)
            except WrongError as error:
                if derived.cut is None or isinstance(error.__cause__, UnwrittenError) or self._heeds(derived.cut):
                    raise
                advice = f"the launcher is written for {derived.cut} or its like, and should refuse other sizes"
                examiner.outcome.unchecked[derived.name] = f"{advice}: it is wrong {error}"
        return None

    def _heeds(self, length: int) -> bool:
        """Whether one more element changes a grid or a scalar. If not, the kernels were never meant for odd sizes."""
        args = self.op.example_arguments(self.example, torch.device("cpu"), self.seed)
        run = partial(self.op.kernels.run_config, self.op.default_for(self.outcome.key))
        given, longer = (
            running.launches_of(partial(run, each), running.executed_target(self.settings.target))
            for each in (args, variants.with_length(args, length, length + 1))
        )
        return given is None or given != longer

    def _with_other_configs(self, accepted: list[_Size]) -> None:
        op, outcome, coverage = self.op, self.outcome, self.outcome.coverage
        coverage.legal.update(map(candidate_of, op.space_for(outcome.key)))
        at_sizes, configs = [size.coverage for size in accepted], {candidate_of(each): each for each in op.space}
        plan = config_coverage.plan(
            coverage, at_sizes, config_coverage.stored_winners(op), self.settings.limit, self.seed
        )
        runs = [_Run(accepted[at], configs.get(picks[0]), picks) for at, picks in plan]
        if self.on_gpu and self.settings.processes > 1:
            self._compile_ahead(runs, running.this_gpu().arch)
        self._side_by_side("runs of other configs", [partial(_make, run) for run in runs])
        if left := coverage.legal - coverage.ran:
            passed_over = left.difference(*(run.picks for run in runs)) & set().union(*(at.legal for at in at_sizes))
            rest = "--configs all runs the rest" if passed_over else f"{min(left)} cannot run at these sizes here"
            outcome.unchecked["some configs"] = f"{outcome.configs} of {outcome.legal_configs} ran; {rest}"

    def _compile_ahead(self, runs: Sequence[_Run], arch: str) -> None:
        """CUDA does not survive a fork, so beside a GPU the other cores can only fill Triton's cache."""
        op, blanks = self.op, {size: running.blank_copy_of(size.draw(self.seed)) for size in {run.size for run in runs}}

        def launch(run: _Run) -> None:
            with autotuners_steered(run.picks, Coverage()):
                op.kernels.run_config(run.config or op.default_for(op.key(*blanks[run.size])), blanks[run.size])

        def compile_one(run: _Run) -> None:
            running.launches_of(partial(launch, run), arch)

        jobs = [partial(compile_one, run) for run in runs]
        with suppress(BrokenExecutor), in_processes(jobs, self.settings.processes) as results:
            for done, _ in enumerate(results, 1):
                self.settings.progress(f"{op.name}: {done} of {len(jobs)} compiled")


def _make(run: _Run, examiner: Examiner) -> None:
    name = " and ".join(map(str, run.picks)) + (f" with {run.size.name}" if run.size.name else "")
    with examiner.refusable(name):
        examiner.other_config(run.size.draw, run.config, run.picks, is_main=run.size.name is None)


def _check_example(op: Op, example: Example | None, settings: _Settings) -> Outcome:
    if example is None:
        return Outcome(op.name, {}, failure="it declares no examples= to check")
    return _Check(op, example, settings).run()


def check(
    op: Op | Sequence[Op],
    target: str | None = None,
    seed: int = 0,
    *,
    configs: int | Literal["all"] | None = None,
    processes: int = 1,
    progress: Callable[[str], None] = lambda step: None,
) -> Iterator[Outcome]:
    """An outcome for each example of one op or several. docs/reference/checks.md says what it tries.

    `configs` is the most to run of each list. The outcomes do not depend on `processes`; any of them calls `progress`.
    """
    examples = [(each, example) for each in ([op] if isinstance(op, Op) else op) for example in each.examples or [None]]
    at_once = 1 if torch.cuda.is_available() else max(min(processes, len(examples)), 1)
    limit = math.inf if configs == "all" else configs
    settings = _Settings(target, seed, limit, math.ceil(processes / at_once), progress)
    with in_processes([partial(_check_example, *each, settings) for each in examples], at_once) as outcomes:
        yield from outcomes
