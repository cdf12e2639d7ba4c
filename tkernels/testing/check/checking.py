"""`check`, which decides at which sizes, layouts and configs each example of an op is compared with its reference.

An example is either a key, from which the op makes arguments, or a function that returns arguments. Its check has three
steps, and `_ExampleCheck` has a section for each:

1. Compile the example at its declared size.
2. Run the default config on the *main* arguments, and then on arguments that are *derived* from the example: other
   sizes and other layouts. The main arguments are the example's own, but on a CPU a key is first shrunk.
3. Run other configs on the arguments that the op accepted.

An `Examiner` makes the comparisons themselves.
"""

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
from tkernels.testing.check.examiner import ArgumentMaker, Examiner
from tkernels.testing.check.forking import in_processes
from tkernels.testing.check.outcome import ExampleOutcome
from tkernels.testing.check.untouched import LargeTensorsUntouched
from tkernels.testing.memory import SimulationError, UnwrittenError
from tkernels.testing.standin.device import compile_for

# An example that is a function cannot be shrunk. A CPU runs it only up to this many bytes of arguments and results.
LARGEST_EXECUTED = 2**28
# The limit for a search for races is lower, because the search takes about thirty times the memory of the data.
LARGEST_RACED = 2**26


def check(
    op: Op | Sequence[Op],
    target: str | None = None,
    seed: int = 0,
    *,
    configs: int | Literal["all"] | None = None,
    processes: int = 1,
    progress: Callable[[str], None] = lambda step: None,
) -> Iterator[ExampleOutcome]:
    """Check each example of one op or of several, and yield its outcome.

    Args:
        target: The architecture to compile for. With no GPU it is sm_90 by default.
        seed: Fixes the inputs, the configs that are tried, and the schedules of the programs.
        configs: The most configs to run of each list. By default, a long list is sampled.
        processes: How many processes may work at once. The outcomes do not depend on it.
        progress: Is told of each step, by whichever process makes it.
    """
    examples: list[tuple[Op, Example | None]] = []
    for each_op in [op] if isinstance(op, Op) else op:
        if not each_op.examples:
            examples.append((each_op, None))
        examples += [(each_op, example) for example in each_op.examples]

    # CUDA does not survive a fork, so with a GPU the examples take turns.
    examples_at_once = 1 if torch.cuda.is_available() else max(min(processes, len(examples)), 1)
    options = _CheckOptions(
        target=target,
        seed=seed,
        config_limit=math.inf if configs == "all" else configs,
        processes=math.ceil(processes / examples_at_once),
        progress=progress,
    )
    jobs = [partial(_check_example, each_op, example, options) for each_op, example in examples]
    with in_processes(jobs, examples_at_once) as outcomes:
        yield from outcomes


@dataclass(frozen=True)
class _CheckOptions:
    """The arguments of `check`, as they apply to one example."""

    target: str | None
    seed: int
    config_limit: float | None
    processes: int
    progress: Callable[[str], None]


def _check_example(op: Op, example: Example | None, options: _CheckOptions) -> ExampleOutcome:
    if example is None:
        return ExampleOutcome(op.name, key={}, failure="it declares no examples= to check")
    return _ExampleCheck(op, example, options).run()


class _Derived(NamedTuple):
    """Another size or layout to try."""

    name: str
    # In order of preference, because the op may refuse some.
    makers: Sequence[ArgumentMaker]
    # The even length that was cut by one, if that is how the arguments were derived.
    cut_length: int | None = None


@dataclass(eq=False)
class _Accepted:
    """Arguments that the op accepted, and that its default config got right."""

    name: str | None  # None for the main arguments.
    make_arguments: ArgumentMaker
    coverage: Coverage  # The configs that are legal for these arguments, and those that have run on them.


class _ConfigRun(NamedTuple):
    """One run of step 3."""

    arguments: _Accepted
    # A config of the op's own space. It is None if the candidates are configs of `triton.autotune` kernels.
    config: Config | None
    candidates: list[Candidate]


class _ExampleCheck:
    """The check of one example."""

    def __init__(self, op: Op, example: Example, options: _CheckOptions) -> None:
        self.op = op
        self.example = example
        self.options = options
        self.seed = options.seed
        # The key of a function is not known until it has made its arguments.
        self.outcome = ExampleOutcome(op.name, key={} if callable(example) else example)
        self.examiner = Examiner(op, self.outcome, options.target, self.seed, schedule_seed=1000 * self.seed)
        self.on_gpu = self.examiner.on_gpu

    def run(self) -> ExampleOutcome:
        outcome = self.outcome
        self.options.progress(f"{self.op.name}: the default config")
        with self.examiner.recording_failure():
            can_run = True
            # A GPU runs the example at its declared size in any case, so step 1 is then only for another target.
            if not self.on_gpu or self.options.target is not None:
                example_bytes = self._check_declared_size()
                can_run = self._limit_work_to_memory(example_bytes)
            if can_run and (accepted := self._run_default_config()):
                self._run_other_configs(accepted)

            if self.op.cpu is not None and outcome.calls and not outcome.ran_cpu:
                outcome.unchecked["cpu="] = "it left every call to torch; add an example that it takes"
            if outcome.most_programs == 1:
                outcome.unchecked["several programs"] = "every launch had one; add a larger example"
        return outcome

    def _in_parallel(self, what: str, tasks: Sequence[Callable[[Examiner], Any]]) -> list[tuple[ExampleOutcome, Any]]:
        """Give each task an examiner of its own, perhaps in another process. Return each one's outcome and result.

        The outcomes are also added to the example's. `what` names the tasks in the lines of progress.
        """

        def run_task(position: int) -> tuple[ExampleOutcome, Any]:
            outcome = ExampleOutcome(self.op.name, self.outcome.key)
            examiner = replace(self.examiner, outcome=outcome, schedule_seed=self.examiner.schedule_seed + position)
            result = None
            with examiner.recording_failure():
                result = tasks[position](examiner)
            return outcome, result

        finished = []
        jobs = [partial(run_task, position) for position in range(len(tasks))]
        with in_processes(jobs, 1 if self.on_gpu else self.options.processes) as results:
            for outcome, result in results:
                self.outcome.add(outcome)
                if outcome.failure is not None:
                    raise WrongError(outcome.failure)
                finished.append((outcome, result))
                self.options.progress(f"{self.op.name}: {len(finished)} of {len(tasks)} {what}")
        self.examiner.schedule_seed += len(tasks)
        return finished

    # 1. The declared size

    def _check_declared_size(self) -> int:
        """Compile the example, and check its offsets past 2^31. Return its size in bytes, or 0 if that is unknown."""
        op, examiner = self.op, self.examiner
        example_bytes = 0
        # Large arguments are zeros here, and no kernel runs. The op's own code need not survive that.
        with examiner.optional_part("the declared size"), LargeTensorsUntouched():  # type: ignore[no-untyped-call]
            args = op.example_arguments(self.example, torch.device("cpu"), self.seed)
            if callable(self.example):
                self.outcome.key = op.key(*args)
            config = op.default_for(op.key(*args))
            example_bytes = bytes_of_each_tensor(args, op.meta(*args))

            with examiner.findings_fail(f"at the declared size, with {keys.describe(config)}"):
                self._compile(config, args)
                if not self.on_gpu and full_size.exceeds_int32(op, args):
                    with examiner.optional_part("offsets past 2^31", fails_on=SimulationError):
                        full_size.check_offsets(op, config, args)
        return example_bytes

    def _compile(self, config: Config, args: Sequence[Any]) -> None:
        target = self.options.target or running.DEFAULT_TARGET
        try:
            self.outcome.facts = compile_for(target, self.op.kernels.run_config, config, args)
        except Exception as error:
            if not blame.passed_through(error, "/triton/compiler/"):
                raise
            raise AssertionError(f"it does not compile: {blame.describe_for_report(error)}") from error

    def _limit_work_to_memory(self, example_bytes: int) -> bool:
        """Give up the search for races if a CPU lacks the memory for it. Return whether the example can run at all."""
        can_shrink = not callable(self.example)
        if can_shrink or self.on_gpu or example_bytes <= LARGEST_RACED:
            return True

        can_run = example_bytes <= LARGEST_EXECUTED
        part = "races" if can_run else "the results"
        self.outcome.unchecked[part] = f"{example_bytes:,} bytes are too many for a CPU; add a smaller example"
        self.examiner.looks_for_races = False
        return can_run

    # 2. The default config, at each size and layout

    def _run_default_config(self) -> list[_Accepted]:
        """Return the arguments that the op accepted, with the main ones first."""
        accepted = []
        main = self._run_main_arguments()
        derived = list(self._long_sizes())
        if main is not None:
            accepted.append(main)
            derived += self._variants_of(main.make_arguments)

        results = self._in_parallel("sizes and layouts", [partial(self._run_derived, each) for each in derived])
        for each, (outcome, position) in zip(derived, results, strict=True):
            if position is not None:
                accepted.append(_Accepted(each.name, each.makers[position], outcome.coverage))
        return accepted

    def _run_main_arguments(self) -> _Accepted | None:
        is_shrunk = not self.on_gpu and not callable(self.example)
        # If the declared size has compiled, an error at a smaller size is only the op's way of refusing that size.
        may_refuse = is_shrunk and bool(self.outcome.facts)
        with self.examiner.optional_part("the results", fails_on=None if may_refuse else Exception):
            makers = self._makers_of(sizes.balanced(self.outcome.key) if is_shrunk else [self.example])
            position = self.examiner.check_default_config(makers, is_main=True)
            return _Accepted(name=None, make_arguments=makers[position], coverage=copy.deepcopy(self.outcome.coverage))
        return None

    def _makers_of(self, examples: Sequence[Example]) -> list[ArgumentMaker]:
        device = torch.device("cuda" if self.on_gpu else "cpu")
        return [partial(self.op.example_arguments, example, device) for example in examples]

    def _long_sizes(self) -> Iterator[_Derived]:
        if callable(self.example):
            return
        for name, candidates in sizes.long_in_turn(self.example):
            yield _Derived(f"a long {name}", self._makers_of(candidates))

    def _variants_of(self, make_main: ArgumentMaker) -> Iterator[_Derived]:
        def changed_by(change: Callable[[Sequence[Any]], Sequence[Any]]) -> list[ArgumentMaker]:
            return [lambda seed: change(make_main(seed))]

        args = make_main(self.seed)
        if callable(self.example):  # A key gets its odd sizes from `_long_sizes`.
            for length in variants.even_lengths(args):
                cut = partial(variants.cut_by_one, self.op.reference, length)
                yield _Derived(f"the size {length - 1} in place of {length}", changed_by(cut), cut_length=length)
        if self.op.strided:  # The launcher of any other op is given contiguous copies.
            for name, layout in variants.layouts_for(args).items():
                yield _Derived(name, changed_by(layout))

    def _run_derived(self, derived: _Derived, examiner: Examiner) -> int | None:
        """Return the position of the maker whose arguments the op got right, or None if there is none."""
        with examiner.refusable_part(derived.name):
            try:
                return examiner.check_default_config(derived.makers, is_main=False)
            except WrongError as error:
                # A wrong result at an odd size is excused if the launcher was written for fixed sizes.
                length = derived.cut_length
                if length is None or isinstance(error.__cause__, UnwrittenError) or self._launches_depend_on(length):
                    raise
                advice = f"the launcher is written for sizes such as {length}, and should refuse other sizes"
                examiner.outcome.unchecked[derived.name] = f"{advice}: it is wrong {error}"
        return None

    def _launches_depend_on(self, length: int) -> bool:
        """Whether one more element changes a grid or a scalar. If not, the kernels were never meant for odd sizes."""
        args = self.op.example_arguments(self.example, torch.device("cpu"), self.seed)
        longer_args = variants.with_length(args, length, length + 1)
        run = partial(self.op.kernels.run_config, self.op.default_for(self.outcome.key))
        target = running.executed_target(self.options.target)

        launches = running.launches_of(partial(run, args), target)
        longer_launches = running.launches_of(partial(run, longer_args), target)
        return launches is None or launches != longer_launches

    # 3. Other configs

    def _run_other_configs(self, accepted: list[_Accepted]) -> None:
        op, coverage = self.op, self.outcome.coverage
        coverage.legal.update(map(candidate_of, op.space_for(self.outcome.key)))
        plan = config_coverage.plan(
            coverage,
            at_sizes=[arguments.coverage for arguments in accepted],
            winners=config_coverage.stored_winners(op),
            limit=self.options.config_limit,
            seed=self.seed,
        )
        own_configs = {candidate_of(config): config for config in op.space}
        runs = [_ConfigRun(accepted[size], own_configs.get(candidates[0]), candidates) for size, candidates in plan]

        if self.on_gpu and self.options.processes > 1:
            self._compile_ahead(runs, running.this_gpu().arch)
        self._in_parallel("runs of other configs", [partial(self._run_config, run) for run in runs])
        self._note_configs_left(runs, accepted)

    def _run_config(self, run: _ConfigRun, examiner: Examiner) -> None:
        is_main = run.arguments.name is None
        name = " and ".join(map(str, run.candidates))
        if not is_main:
            name += f" with {run.arguments.name}"
        with examiner.refusable_part(name):
            examiner.check_other_config(run.arguments.make_arguments, run.config, run.candidates, is_main=is_main)

    def _note_configs_left(self, runs: Sequence[_ConfigRun], accepted: Sequence[_Accepted]) -> None:
        """If some legal configs did not run, say so, and say whether a higher limit would help."""
        outcome = self.outcome
        left = outcome.coverage.legal - outcome.coverage.ran
        if not left:
            return
        tried = {candidate for run in runs for candidate in run.candidates}
        legal_at_some_size = {candidate for arguments in accepted for candidate in arguments.coverage.legal}
        if (left - tried) & legal_at_some_size:
            advice = "--configs all runs the rest"
        else:
            advice = f"{min(left)} cannot run at these sizes here"
        outcome.unchecked["some configs"] = f"{outcome.configs} of {outcome.legal_configs} ran; {advice}"

    def _compile_ahead(self, runs: Sequence[_ConfigRun], arch: str) -> None:
        """Fill Triton's cache from several processes. They cannot run the kernels too: CUDA does not survive a fork."""
        op = self.op
        blank_args = {
            accepted: running.blank_copy_of(accepted.make_arguments(self.seed))
            for accepted in {run.arguments for run in runs}
        }

        def launch(run: _ConfigRun) -> None:
            args = blank_args[run.arguments]
            with autotuners_steered(run.candidates, Coverage()):
                op.kernels.run_config(run.config or op.default_for(op.key(*args)), args)

        def compile_one(run: _ConfigRun) -> None:
            running.launches_of(partial(launch, run), arch)

        jobs = [partial(compile_one, run) for run in runs]
        with suppress(BrokenExecutor), in_processes(jobs, self.options.processes) as results:
            for done, _ in enumerate(results, start=1):
                self.options.progress(f"{op.name}: {done} of {len(jobs)} compiled")
